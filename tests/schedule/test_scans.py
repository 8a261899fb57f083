"""Scans: their transforms, and the rules that use them."""

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.schedule.cpu.scans import PrefixSums, Scan

CORES = pf.Target(cores=4)
LINE, PREFIX = "{[i]: 0<=i<n}", "{[i,j]: 0<=i<n and 0<=j<=i}"
SCANS = {
    "prefix": (PREFIX, "y[i] = sum(j, 2*x[j])"),
    "exclusive": ("{[i,j]: 0<=i<n and 0<=j<i}", "y[i] = x[i] - sum(j, x[j])"),
    "two at once": (PREFIX, "y[i] = max(j, x[j]) - min(j, x[j])"),
    "recurrence": ("{[i]: 1<=i<n}", "y[i] = y[i-1] - x[i]"),
    "in place": ("{[i]: 1<=i<n}", "y[i] = x[i] + y[i-1] + y[i]"),
    "total": (LINE, "<> t = 1\nfor i\n y[i] = t\n <> d = x[i]*x[i]\n t += d\nend\nx[0] = t"),
    "count": (LINE, "<> t = 0\nfor i\n if x[i] > 0\n t += 1\n end\n y[i] = t // 2\nend"),
    "in a rule": (LINE, "f(a) := a + t\n<> t = 0\nfor i\n t += x[i]\n y[i] = f(i)\nend"),
}


def results(kernel, n, dtype):
    x = np.random.default_rng(n).integers(-9, 10, n).astype(dtype)
    arguments = {"x": x, "y": x[::-1].copy()}
    kernel(**arguments)
    return [list(each) for each in arguments.values()]


@pytest.mark.parametrize(
    ("name", "dtype"), list(zip(SCANS, ["f8", "i4", "f4", "i1", "f8", "f8", "i8", "i8"]))
)
def test_blocks_give_what_the_written_loop_gives(name, dtype):
    kernel = pf.make_kernel(*SCANS[name])
    scheduled = pf.autoschedule(kernel, CORES, [PrefixSums, Scan(block=16)])
    assert str(scheduled).count("# g.0") >= 2
    written, blocked = pf.compile(kernel), pf.compile(scheduled)
    for n in (1, 16, 17, 101):
        assert results(blocked, n, dtype) == results(written, n, dtype)


def test_a_running_total_may_bound_a_loop():
    text = "<> t = 0\nfor i\n t += x[i]\n y[i] = sum(k, 1)\nend"
    kernel = pf.split_iname(pf.make_kernel([LINE, "{[k]: 0<=k<t}"], text), "i", 4)
    x = np.arange(11)
    assert (pf.compile(pf.privatize_scan(kernel, "i_outer"))(x=x) == x.cumsum()).all()


def test_a_long_prefix_sum_takes_linear_time_on_any_target():
    kernel = pf.make_kernel(PREFIX, "y[i] = sum(j, x[j])")
    x = np.arange(10**6) % 5
    assert (pf.jit(kernel)(x=x) == x.cumsum()).all()
    assert "j" not in pf.autoschedule(kernel, "gpu").inames


def test_the_prefix_sums_of_rows_are_independent():
    kernel = pf.make_kernel("{[r,i,j]: 0<=r<m and 0<=i<n and 0<=j<=i}", "y[r,i] = sum(j, x[r,j])")
    x, jitted = np.arange(60.0).reshape(4, 15), pf.jit(kernel)
    assert (jitted(x=x) == x.cumsum(1)).all()
    assert "# g.0" in str(jitted.variant(x=x).kernel)


@pytest.mark.parametrize(
    ("domain", "text"),
    [
        (PREFIX, "y[i] = sum(j, x[j] * x[i])"),
        (PREFIX, "x[i] = sum(j, x[j])"),
        ("{[i,j]: 0<=i<n and i-3<=j<=i and j>=0}", "y[i] = sum(j, x[j])"),
        ("{[i,j]: 2<=i<n and 0<=j<=i}", "y[i] = sum(j, x[j])"),
        ("{[i,j]: 0<=i<n and 0<=j<=2*i}", "y[i] = sum(j, x[j])"),
        ("{[i]: 1<=i<n}", "y[i] = 2*y[i-1] + x[i]"),
        ("{[i]: 1<=i<n}", "for i\n y[i] = y[i-1] + x[i]\n y[i] = max(y[i], 0)\nend"),
    ],
)
def test_what_is_no_scan_is_refused(domain, text):
    with pytest.raises(pf.TransformError):
        pf.realize_scan(pf.make_kernel(domain, text), "i")


@pytest.mark.parametrize(
    "body",
    ["t += x[i] * t", "x[i+1] = t\n t += x[i]", "t += x[i]\n t = max(t, 0)", "t += y[i]"],
)
def test_terms_must_be_known_beforehand(body):
    kernel = pf.make_kernel(LINE, f"<> t = 0.0\nfor i\n y[i] = t\n {body}\nend")
    with pytest.raises(pf.TransformError, match="only accumulates"):
        pf.privatize_scan(pf.split_iname(kernel, "i", 4), "i_outer")


def test_a_total_that_truncates_keeps_its_order():
    kernel = pf.make_kernel("{[i]: 1<=i<n}", "y[i] = y[i-1] + x[i]")
    x, expected = np.tile([1.5, -2.75, 1.5], 30_000), np.zeros(90_000, int)
    pf.compile(kernel)(x=x, y=expected)
    assert (pf.jit(kernel)(x=x, y=np.zeros(90_000, int)) == expected).all()


def test_a_float32_distribution_function_is_numpys():
    x = np.random.default_rng(0).random(300_000, np.float32) ** 9
    assert (pf.jit(pf.make_kernel(PREFIX, "y[i] = sum(j, x[j])"))(x=x) == x.cumsum()).all()
    assert (pf.jit(lambda x: np.cumsum(x))(x) == x.cumsum()).all()
