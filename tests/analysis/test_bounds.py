import islpy as isl
import loopy as lp
import pytest

import polyfuse as pf
from polyfuse.analysis.bounds import Bounds, out_of_bounds


def nest(text):
    declarations = [lp.GlobalArg("x", shape="m"), lp.GlobalArg("y,ix", shape="n"), ...]
    return pf.make_kernel("{[i]: 0<=i<n}", text, declarations).nest


def test_the_sizes_at_which_an_access_leaves_its_array():
    ((message, sizes),) = out_of_bounds(nest("y[i] = x[i+1] + ix[i]"))
    assert "x[i + 1]" in message
    assert sizes.is_equal(isl.Set("[n, m] -> { : n >= 1 and n >= m}"))


def test_an_affine_condition_protects_an_access():
    assert out_of_bounds(nest("y[i] = x[i-1] + ix[i] if 0 < i <= m else 0")) == []


@pytest.mark.parametrize(
    ("value", "checked"),
    [
        ("x[i] + ix[i]", []),
        ("x[ix[i]]", ["x"]),
        ("x[i*i] + ix[i]", ["x"]),
        ("x[i] if ix[i] > 0 else ix[n-1-i]", ["x"]),
    ],
)
def test_what_the_kernel_must_check(value, checked):
    kernel = nest(f"y[i] = {value}")
    assert [node.aggregate.name for node in Bounds(kernel).checked(kernel.statements[0])] == checked


@pytest.mark.parametrize(
    ("text", "allows_dry_run"),
    [
        ("y[i] = y[i] + x[ix[i]]", True),
        ("ix[i] = i\ny[i] = x[ix[i]]", False),
        ("ix[i] = i\n<> t = ix[i]\ny[i] = x[t]", False),
        ("y[i] = x[ix[i]] if y[0] > 0 else 1", False),
    ],
)
def test_checks_that_depend_on_written_arguments(text, allows_dry_run):
    assert Bounds(nest(text)).allows_dry_run() == allows_dry_run
