"""The meaning that `make_kernel` gives to a kernel's text."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import islpy as isl
import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from polyfuse.ir.listing import show
from tests.kernel_zoo import loops_of, matmul, softmax

LINE, GRID = "{[i]: 0<=i<n}", "{[i,j]: 0<=i<n and 0<=j<m}"
ROOT = Path(__file__).parents[2]


def run(domain, text, *declarations, **arguments):
    kernel = pf.make_kernel(domain, text, [*declarations, ...])
    return {name: value.tolist() for name, value in interpret(kernel, **arguments).items()}


@pytest.mark.parametrize(
    "text",
    [
        "a*b//c",
        "a*b%c",
        "a*b/c",
        "-a**2",
        "a - (b - c)",
        "1 if not a == b else 0",
        "1 if c < a < b else 0",
        "1 if b < a < c else 0",
        "1 if a & b == 5 else 0",
        "a | b ^ c",
        "a ^ b & c",
        "max(a if a > b else c, b)",
        "min(a, b, c)",
        "a if a > b else b if b > c else c",
    ],
)
def test_expressions_parse_as_in_python(text):
    values = {"a": 7, "b": 5, "c": 3}
    used = {
        name: value
        for name, value in values.items()
        if name in pf.make_kernel("{:}", f"y = {text}").entry.arg_dict
    }
    assert run("{:}", f"y = {text}", **used)["y"] == eval(text, values)


def test_loops_follow_the_blocks_and_then_the_domain():
    domain = "{[t,j,i]: 0<=t,i,j<n}"
    assert loops_of(pf.make_kernel(domain, "y[i,j,t] = 1"), "y") == ("t", "j", "i")
    assert loops_of(pf.make_kernel(domain, "for i \n y[i,j,t] = 1 \n end"), "y") == ("i", "t", "j")


def test_neighbours_share_the_loop_that_they_have_in_common():
    kernel = pf.make_kernel(GRID, "y[i,j] = 1 \n z[j] = 2 \n w[i] = 3")
    assert [s.loops for s in kernel.nest.statements] == [("j", "i"), ("j",), ("i_1",)]


def test_later_copies_are_numbered_in_text_order():
    assert softmax().inames == ("i", "j", "j_1", "j_2")
    assert pf.make_kernel(LINE, "y[i] = i_1*x[i] / sum(i, x[i])").inames == ("i", "i_2")


def test_a_scalar_keeps_its_loop_open_around_a_block():
    text = "<> s = b[i] \n for j \n s = s + a[i,j] \n end \n y[i] = s"
    assert run(GRID, text, a=np.ones((2, 3)), b=np.array([1, 2]))["y"] == [4, 5]


def test_a_statement_follows_its_temporaries_but_not_their_blocks_or_arrays():
    assert run(LINE, "<> t = x[i] \n <> u = 2*t \n y[i] = u", x=np.arange(3))["y"] == [0, 2, 4]
    text = "b[i] = b[i] + x[j] \n s[i] = s[i] + b[i]"
    assert run(GRID, text, b=np.zeros(1), s=np.zeros(1), x=np.ones(3))["s"] == [3]


def test_dep_overrides_text_order():
    text = "y[i] = a[i] {dep=fill} \n z[i] = y[i] \n a[i] = 7 {id=fill}"
    assert run(LINE, text, a=np.zeros(2))["z"] == [7, 7]


def test_a_read_above_the_only_write_warns():
    with pytest.warns(pf.PolyfuseWarning, match="Loopy would run the write first") as caught:
        assert run(LINE, "y[i] = a[i] \n a[i] = 7", a=np.arange(2))["y"] == [0, 1]
    assert caught[0].filename == __file__


def test_a_scalar_that_loopy_would_pull_into_a_reduction_warns():
    with pytest.warns(pf.PolyfuseWarning, match="last value"):
        pf.make_kernel(LINE, "<> t = x[i] \n s = sum(i, t)")


def test_a_condition_is_tested_once():
    text = ["if a[i] > 0", "a[i] = -9 {dep=*}", "y[i] = 1", "elif a[i] < -3", "y[i] = 2"]
    text += ["else", "y[i] = 3", "end"]
    assert run(LINE, text, a=np.array([5, -5, 0])) == {"a": [-9, -5, 0], "y": [1, 2, 3]}


@pytest.mark.parametrize(
    ("domain", "expected"),
    [
        ("{[i,j]: 0<=i<n and 0<=j<i}", [0, 1, 2]),
        ("{[i,j]: 0<=i<n and i<j<n}", [2, 1, 0]),
        ("{[i,j]: 0<=j<=i<n}", [1, 2, 3]),
        ("{[i,j]: (0<=i<n) and (0<=j<n and j != i)}", [2, 2, 2]),
        ("{[i,j]: 0<=i<n and 0<=j<i and exists k: j = 2k}", [0, 1, 1]),
        ("[n] -> {[i,j]: 0<=i<n and 0<=j<0}", [0, 0, 0]),
        (["{[i]: 0<=i<n}", "{[j]: 0<=j<i}"], [0, 1, 2]),
        (isl.BasicSet("[n] -> {[i,j]: 0<=i<n and 0<=j<n}"), [3, 3, 3]),
    ],
)
def test_a_statement_runs_over_its_own_constraints(domain, expected):
    assert run(domain, "y[i] = sum(j, 1)", n=3)["y"] == expected


def test_a_reduction_after_and_or_or_runs_only_where_it_matters():
    text = "y[i] = i > 0 and sum(j, x[i-1,j]) > 0 \n z[i] = i == 0 or sum(j, x[i-1,j]) > 0"
    results = run(GRID, text, lp.GlobalArg("x", shape="n,m"), x=np.array([[1], [-1], [0]]))
    assert results == {"y": [False, True, False], "z": [True, True, False]}


def test_a_kept_condition_hides_no_variable():
    text = "for i \n if a[i] > 0 \n a[i] = 0 \n a[i] = condition_0 \n end \n end"
    assert run(LINE, text, a=np.array([5, -5]), condition_0=7) == {"a": [7, -5]}


def test_kernels_that_isl_would_simplify_alike_differ():
    one, other = (
        pf.make_kernel(f"{{[i,j]: {low}<=i<n and 0<=j<i}}", "y[i] = sum(j, x[j])") for low in (0, 1)
    )
    assert one != other


def test_max_reduces_only_over_an_iname_that_is_otherwise_free():
    x = np.array([[1, 5], [7, 2]])
    assert run(GRID, "y[i] = max(j, x[i,j])", x=x)["y"] == [5, 7]
    assert run(GRID, "y[i,j] = max(j, 3 - x[i,j])", x=x)["y"] == [[2, 1], [0, 1]]
    assert run(GRID, "y[i] = max(j, x[i,j]) - min(j, x[i,j])", x=x)["y"] == [4, 5]


def test_a_reduction_in_an_untaken_branch_reads_nothing():
    text = "y[i] = sum(j, x[i-1,j]) if i > 0 else -1"
    assert run(GRID, text, x=np.ones((2, 3), int))["y"] == [-1, 3, 3]


def test_a_rule_follows_its_loop_to_the_next_copy():
    text = "f := 2*x[i] \n for i \n y[i] = f \n end \n for i \n z[i] = f \n end"
    assert run(LINE, text, x=np.arange(3)) == {"y": [0, 2, 4], "z": [0, 2, 4]}


@pytest.mark.parametrize(
    ("text", "length"),
    [
        ("y[i] = x[i+1]", "n + 1"),
        ("y[i] = x[2*i]", "2*n - 1"),
        ("y[i] = x[i] if i < 2 else 0", "n"),
        ("y[i] = x[i] if i < n-1 else 0", "n"),
        ("y[i] = x[i+1] if i < n-1 else 0", "n"),
        ("y[j] = x[j] if j < n else z[j-n]", "n"),
        ("y[i] = x[z[i]]", "x_shape0"),
    ],
)
def test_inferred_lengths(text, length):
    kernel = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<n+m}", text)
    assert show(kernel.entry.arg_dict["x"].shape[0]) == length


def test_a_write_that_needs_the_read_gives_no_warning():
    assert run(LINE, "b[i] = a[i] + 1 \n a[i] = b[i]", a=np.zeros(2))["a"] == [1, 1]


def test_loopy_s_options():
    kernel = pf.make_kernel(
        GRID,
        [lp.Assignment("y[i,j]", "x[i,j]")],
        name="copy",
        assumptions="n >= 2",
        fixed_parameters={"m": 3},
        loop_priority=frozenset([("j", "i")]),
        default_order="F",
    )
    assert (kernel.name, str(kernel).splitlines()[0]) == ("copy", "for j in range(3):")
    assert kernel.entry.arg_dict["y"].dim_tags[0].stride == 1


@pytest.mark.parametrize(
    ("domain", "text", "message"),
    [
        ("[i]: 0<=i<n", "y[i] = 1", "syntax error in the domain"),
        ("{[i]: 0<=i<n*m}", "y[i] = 1", "at `i < n*m`"),
        ("{[i]: 0<=i<1e3}", "y[i] = 1", "write `1e3` in plain digits"),
        ("{[i]: 0<=i}", "y[i] = 1", "no upper bound"),
        (LINE, "y[i] = 2*", "syntax error in `2*`"),
        (LINE, "y[i] = (x[i]", "never closed"),
        (LINE, "for i \n y[i] = 1", "has no `end`"),
        (LINE, "y[i] = 1 \n end", "no block to end"),
        (LINE, "else \n y[i] = 1", "follows no `if`"),
        (LINE, "for ii \n y[ii] = 1 \n end", "Did you mean 'i'"),
        (LINE, "y = sum(k, x[k])", "no iname 'k'"),
        (LINE, "y[i] = x[i] + x[i,i]", "has 2 indices"),
        (LINE, "y[i] = x[:]", "not allowed"),
        (LINE, "y[i] = x[0][i]", "one bracket"),
        (LINE, "y[i] = x[i](2)", "only a name can be called"),
        (LINE, "y[i] = x[i], 2", "one expression"),
        (LINE, "for i: \n y[i] = 1 \n end", "no colon"),
        (LINE, "y[i][0] = x[i]", "only a name can be indexed"),
        (LINE, "y[i] = x.imag[i]", "only a name can be indexed"),
        (LINE, "y[i] = x[i]/x.shape[0]", "only a name can be indexed"),
        (LINE, "y[i] = np.exp(x[i])", "no `np.exp`"),
        (LINE, "y[i] = x[2i]", "`2i` is not a number"),
        (LINE, "y[i] = x[i]/2n", "`2n` is not a number"),
        (LINE, "y[i] = int(x[i])", "as in int64(x)"),
        (LINE, "y[i] = sqrt(1, 2)", "takes 1 argument"),
        (LINE, "n = 3", "is a size"),
        (LINE, "i = 3", "is an iname"),
        (LINE, "<floaty> t = 1 \n y[i] = t", "unknown type"),
        (LINE, "y[i] = 1 {dep=nope}", "no instruction id 'nope'"),
        (LINE, "y[i] = 1 {id=a,dep=b} \n z[i] = 1 {id=b,dep=a}", "contradict"),
        (LINE, "y[i] = 1 {colour=red}", "colour"),
        (LINE, "f(a) := a[i] \n y[i] = f(x)", "takes only values"),
        (LINE, "f(a, a) := a \n y[i] = f(1, 2)", "two parameters"),
        (LINE, "f := 2 \n <> f = 3 \n y[i] = f", "is a rule's name"),
        (LINE, "f(a) := f(a) \n y[i] = f(i)", "invokes itself"),
    ],
)
def test_errors_are_short_and_name_the_cause(domain, text, message, capsys):
    with pytest.raises(pf.KernelError) as caught:
        pf.make_kernel(domain, text)
    assert message in str(caught.value)
    assert len(str(caught.value)) < 250
    assert capsys.readouterr() == ("", "")


def test_an_undeclared_name_is_named():
    with pytest.raises(pf.KernelError, match="no argument or temporary 'xx'. Did you mean 'x'"):
        pf.make_kernel(LINE, "y[i] = xx[i]", [lp.GlobalArg("x,y", shape="n")])


def test_kernels_are_values():
    kernel = pf.split_iname(matmul(), "i", 4)
    copy = pickle.loads(pickle.dumps(kernel))
    assert (copy, hash(copy), copy.steps, str(copy)) == (
        kernel,
        hash(kernel),
        kernel.steps,
        str(kernel),
    )
    with pytest.raises(AttributeError):
        kernel.loop_order = ()
    variants = [
        pf.make_kernel(LINE, f"y[i] = x[i]*{factor}") for factor in ("2", "2.0", "0.0", "-0.0")
    ]
    assert len(set(variants)) == 4


def test_the_fingerprint_ignores_the_hash_seed():
    script = (
        "from tests.kernel_zoo import *; k = pf.tile(softmax(), 'i', 4);"
        "print(pf.add_prefetch(pf.tag_inames(k, 'i_outer:g.0'), 'x', 'j').fingerprint)"
    )
    prints = {
        subprocess.check_output(
            [sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed}, cwd=ROOT
        )
        for seed in "123"
    }
    assert len(prints) == 1


def test_spellings_that_may_be_mistakes_work_with_a_warning():
    with pytest.warns(pf.PolyfuseWarning, match="letter by letter"):
        kernel = pf.make_kernel("{[i,j]: 0<=i,j<3}", "y[i,j] = 1", loop_priority=["j,i"])
    assert kernel.loop_order == ("j", "i")
    with pytest.warns(pf.PolyfuseWarning, match="C suffix"):
        kernel = pf.make_kernel("{[i]: 0<=i<1}", "y[i] = 2L")
    assert interpret(kernel)["y"] == 2


def test_an_einsum_may_update_an_operand_that_is_indexed_as_its_output():
    scale = pf.make_einsum("i,i->i", "out,b")
    assert interpret(scale, out=np.array([2.0]), b=np.array([3.0]))["out"] == 6
    with pytest.raises(pf.KernelError, match="can't be called 'out'"):
        pf.make_einsum("ik,kj->ij", "out,b")
