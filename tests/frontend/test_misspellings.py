"""A typing mistake never gives a kernel that runs, and what only looks like one does."""

import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret

LINE, GRID = "{[i]: 0<=i<n}", "{[i,j]: 0<=i<n and 0<=j<m}"


def refusal(*arguments, **options):
    with pytest.raises(pf.KernelError) as caught:
        pf.make_kernel(*arguments, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("domain", "message"),
    [
        ("{[i,j]: 0<=i<n, 0<=j<m}", "comma"),
        ("{[i,j]: 0<=i<n, i<=j<m}", "comma"),
        ("{[i,j]: lo<=i<n, lo<=j<m}", "comma"),
        ("{[i,j]: 0<=i,j and i<n, j<m}", "comma"),
        ("{[i,j]: i>=0, i<n and 0<=j<m}", "comma"),
        ("{[i,j]: 0<=i<n and 0<=j<i, j<=m}", "comma"),
        ("{[i,j]: (0<=i<n, 0<=j<m) or i=j=0}", "comma"),
        ("{[i,j]: exists (k: 0<=i<n, 0<=j<m and j=2k)}", "comma"),
        ("{[i,j]: (0<=i<n), (0<=j<m)}", "in the domain"),
        ("{[i,j]: 0<=i<n，0<=j<m}", "comma"),  # noqa: RUF001
        ("{[i,j]: 0<=i<n; 0<=j<m}", "write `and` for `;`"),
        ("{[i,j]: 0<=i<n 0<=j<m}", "syntax error"),
        ("{[i,j]: 0<=i<n adn 0<=j<m}", "syntax error"),
        ("{[i,j]: 0=<i<n and 0<=j<m}", "write `<=` for `=<`"),
        ("{[i,j]: 0<=i<n and 0<=j<m", "syntax error"),
        ("{[i,j]: 0<=i<n and 0<=j<ii}", "Did you mean 'i'"),
        ("{[i,j]: 0<=i<n and 0<=jj<m}", "Did you mean 'j'"),
        ("{[i,j]: 0<=i<n and 0<=j<m and i>n}", "empty at all sizes"),
        ("{[i,j]: 0<=i<j and 0<=j<i}", "empty at all sizes"),
        ("{[i,j]: 5<=i<2 and 0<=j<m}", "empty at all sizes"),
    ],
)
def test_in_a_domain(domain, message):
    assert message in refusal(domain, "y[i,j] = 1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y[i] = sum(j, a[i,jj]*x[j])", "no iname 'jj'. Did you mean 'j'"),
        ("y[i] = sum(j, a[i,J]*x[j])", "Did you mean 'j'"),
        ("y[ii] = x[i]", "Did you mean 'i'"),
        ("y[i] = x[ii+1]", "Did you mean 'i'"),
        ("y[i] = ii*x[i]", "Did you mean 'i'"),
        ("y[i] = sum(j, x[j] if j < ii else 0)", "Did you mean 'i'"),
        ("<> temp = x[i] \n y[i] = tmp", "Did you mean 'temp'"),
        ("<> total = 0 \n totl = total + x[i,j] \n y[i] = total", "Did you mean 'total'"),
        ("y[i] = sqr(x[i])", "Did you mean 'sqrt'"),
        ("y[i] = smu(j, x[i,j])", "Did you mean 'sum'"),
        ("y[i] = Exp(x[i])", "Did you mean 'exp'"),
        ("y[i] = flaot32(x[i])", "Did you mean 'float32'"),
        ("y[i] = x[i] + x(i)", "square brackets"),
        ("y[i] = x[i]^2", "`**`"),
        ("y[i] = x[i] ^ 0.5", "`**`"),
        ("y[i] = sin(x[i]) ^ p", "`**`"),
        ("y[i] = 1 if x[i] =< 0 else 0", "is written `<=`"),
        ("y[i] = x[i];", "there is no `;`"),
        ("y[i] = x[i] {id=a; dep=b}", "there is no `;`"),
        ("y[i] = x[i] {id=a dep=b}", "lacks a comma"),
        ("y[i] = x[i] id=a}", "lack their `{`"),
        ("y[i] = x[i] {id=a", "never closed"),
        ("y[i] = x[i] {atomc}", "atomc"),
        ("y[i] = x[i]²", "superscript two"),
    ],
)
def test_in_a_statement(text, message):
    assert message in refusal(GRID, text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"assumptions": "nn >= 1"}, "no size 'nn'. Did you mean 'n'"),
        ({"assumptions": "i >= 1"}, "no size 'i'"),
        ({"assumptions": "n >= 1, m >= 1"}, "comma"),
        ({"asumptions": "n >= 1"}, "Did you mean 'assumptions'"),
        ({"default_order": "Fortran"}, "no default_order"),
        ({"loop_priority": {("jj", "i")}}, "Did you mean 'j'"),
        ({"options": "write_cod"}, "write_cod"),
        ({"kernel_data": [lp.GlobalArg("xx", shape="n,m"), ...]}, "Did you mean 'xx'"),
        ({"kernel_data": [lp.TemporaryVariable("Y"), ...]}, "Did you mean 'Y'"),
    ],
)
def test_in_an_option(options, message):
    assert message in refusal(GRID, "y[i,j] = x[i,j]", **options)


def test_a_name_in_a_subscript_is_passed_and_never_solved():
    kernel = pf.make_kernel(LINE, "y[i] = x[i+k] + z[i]")
    x, z = np.arange(5), np.zeros(3, int)
    assert interpret(kernel, x=x, z=z, k=2)["y"].tolist() == [2, 3, 4]
    for same in (kernel, pf.split_iname(kernel, "i", 2)):
        with pytest.raises(pf.ArgumentError, match="'k' is missing"):
            pf.compile(same)(x=x, z=z)
    misspelt = pf.make_kernel("{[i]: 0<=i<size}", "y[i] = x[sise-1-i] + z[i]")
    with pytest.raises(pf.ArgumentError, match="Did the kernel mean 'size'"):
        pf.compile(misspelt)(x=x, z=z)


@pytest.mark.parametrize(
    ("domain", "text"),
    [
        ("{[i,j]: 0<=i,j<n}", "y[i,j] = 1"),
        ("{[i,j]: 0<=i,j,i+j<n,m}", "y[i,j] = 1"),
        ("{[i]: 0<=i,k<n}", "y[i] = 1"),
        ("{[i,j]: 0<=i<min(n,m) and max(0,i-2)<=j<n}", "y[i,j] = 1"),
        ("{[i,j,k]: 0<=i<j,k<n}", "y[i,j,k] = 1"),
        ("{[i]: exists a,b: i=2a+3b and 0<=a,b<n}", "y[i] = 1"),
        ("{[k]: 0<=k<kk}", "y[k] = x[k+K]"),
        ("{[i]: 0<=i<0}", "y[i] = 1"),
        (GRID, "y[ii[i]] = x[jj[j]] + a[i0,j] + b[i,j1]"),
        (GRID, "<> total = sum(j, x[i,j]) \n totals[i] = total"),
        (LINE, "y[i] = x[i^2] ^ 2 {id=a, dep=*, tags=b:c, if=x[i] >= 0 and i != 1}"),
        (LINE, "y[i] = logb(x[i]) + sinpi(x[i]) + mad(x[i], 2, 1) + sinf(x[i]) + own(x[i])"),
    ],
)
def test_what_only_looks_like_a_mistake(domain, text):
    assert pf.make_kernel(domain, text).nest.outputs


def test_pasted_text():
    pasted = pf.make_kernel(
        "\ufeff{[i]\uff1a0 \u2264 i\u00a0< n}",
        "\ufeffy[i] \uff1d 2 \u00d7 x\uff3bi\uff3d \u2212 1\u200b  # \u03b1\r\nz[i] = 0\r\n",
    )
    assert pasted == pf.make_kernel(LINE, "y[i] = 2*x[i] - 1 \n z[i] = 0")


def test_sizes_that_the_shapes_give_only_together():
    kernel = pf.make_kernel(
        "{[i,j]: 0<=i<n+m and 0<=j<n+2m}", "y = sum(i, n*a[i]) + sum(j, m*b[j])"
    )
    assert interpret(kernel, a=np.ones(5), b=np.ones(7))["y"] == 3 * 5 + 2 * 7
    kernel = pf.make_kernel("{[i,j]: 0<=i<n+m and 0<=j<n-m}", "y = sum(i, a[i]) + sum(j, b[j])")
    with pytest.raises(pf.ArgumentError, match="but the kernel needs"):
        interpret(kernel, a=np.ones(5), b=np.ones(2))
