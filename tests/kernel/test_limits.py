"""Past a limit, polyfuse refuses at once."""

import pytest

import polyfuse as pf
from polyfuse.kernel import limits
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
