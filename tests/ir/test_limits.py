"""Past a limit, polyfuse refuses at once."""

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.ir import limits, watchdog
from tests.kernel_zoo import matmul

LINE = "{[i]: 0<=i<n}"


def test_loop_depth():
    names = ",".join(f"i{n}" for n in range(limits.MAX_LOOP_DEPTH + 1))
    with pytest.raises(pf.LimitError, match="loop depth"):
        pf.make_kernel(f"{{[{names}]: 0<={names}<2}}", f"y[{names}] = 1")


def test_statements():
    with pytest.raises(pf.LimitError, match="number of statements"):
        pf.make_kernel(LINE, ["y[i] = 1"] * (limits.MAX_STATEMENTS + 1))


def test_unrolled_size():
    with pytest.raises(pf.LimitError, match="unrolled"):
        pf.split_iname(matmul(), "k", 10**6, inner_tag="unr")


def test_rules_that_double_at_each_level():
    rules = [f"f{n}(a) := f{n + 1}(a) + f{n + 1}(a+1)" for n in range(40)]
    with pytest.raises(pf.LimitError, match="rule invocations"):
        pf.make_kernel(LINE, [*rules, "f40(a) := x[a]", "y[i] = f0(i)"])


@pytest.mark.parametrize("text", ["(" * 2000 + "x[i]" + ")" * 2000, "x[i]" + "*x[i]" * 3000])
def test_expression_depth(text):
    with pytest.raises(pf.LimitError, match="too deeply"):
        pf.make_kernel(LINE, f"y[i] = {text}")


def test_a_long_sum_is_fine():
    kernel = pf.make_kernel(LINE, "y[i] = " + " + ".join(f"x[i+{n}]" for n in range(1200)))
    assert pf.split_iname(kernel, "i", 4).steps[0].evidence == "proved"


def test_analysis_effort(monkeypatch):
    kernel = matmul()
    with monkeypatch.context() as patch:
        patch.setattr(limits, "MAX_ISL_OPERATIONS", 500)
        with pytest.raises(pf.LimitError, match="analysis effort"):
            pf.tile(kernel, "i,j,k", 4)
    assert pf.tile(kernel, "i,j,k", 4).steps[0].evidence == "proved"


@pytest.mark.parametrize("timer", [watchdog._posix_timer, watchdog._python_timer])
def test_analysis_time(monkeypatch, timer):
    kernel = matmul()
    with monkeypatch.context() as patch:
        patch.setattr(limits, "abort_isl_after", timer)
        patch.setattr(limits, "MAX_ANALYSIS_SECONDS", 0.05)
        with pytest.raises(pf.LimitError, match=r"0\.05 s, the limit on analysis effort"):
            pf.checked(lambda unit: [pf.tile(kernel, "i,j,k", 4) for _ in range(10**4)])(kernel)
    assert pf.tile(kernel, "i,j,k", 4).steps[0].evidence == "proved"


def test_the_scheduler_is_stopped_inside_one_call(monkeypatch):
    """Here isl's integers grow, so that a few of its operations take minutes."""
    monkeypatch.setattr(limits, "MAX_OPTIONAL_SECONDS", 0.5)
    stages = {
        4: "t[i,j] = 3*x[i,j] + i",
        2: "u[i,j] = t[i,j+2]*t[i+2,j+2] + t[i,j]",
        0: "x[i,j] = u[i,j+1] - 5*u[i+2,j+2] + u[i,j]",
    }
    kernels = [
        pf.make_kernel(f"{{[i,j]: 0<=i<n+{halo} and 0<=j<m+{halo}}}", text)
        for halo, text in stages.items()
    ]
    x = np.arange(40.0 * 50).reshape(40, 50) % 7
    t = 3 * x + np.arange(40)[:, None]
    u = t[:-2, 2:] * t[2:, 2:] + t[:-2, :-2]
    expected = x.copy()
    expected[:-4, :-4] = u[:-2, 1:-1] - 5 * u[2:, 2:] + u[:-2, :-2]

    fused = pf.jit(pf.fuse_kernels(kernels, temporaries="t,u"))
    fused(x=x)
    np.testing.assert_array_equal(x, expected)
    assert "isl's scheduler exceeded its budget" in pf.explain(fused.variant(x=x).kernel)
