import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.inputs import random_arguments, small_sizes
from polyfuse.analysis.interpreter import interpret

LINE = "{[i]: 0<=i<n}"


def test_small_sizes_are_varied_and_meet_the_assumptions():
    knl = pf.make_kernel(
        "{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = x[i,j]", assumptions="n mod 4 = 0 and 2<=m<=10"
    )
    choices = small_sizes(knl)
    assert len(choices) >= 5
    assert all(sizes["n"] % 4 == 0 and 2 <= sizes["m"] <= 10 for sizes in choices)
    assert any(sizes["n"] == 0 for sizes in choices)


def test_small_sizes_keep_accesses_in_bounds():
    knl = pf.make_kernel(LINE, "y[i] = x[i]", [lp.GlobalArg("x", shape="m"), ...])
    assert all(sizes["n"] <= sizes["m"] for sizes in small_sizes(knl))


def test_a_kernel_without_sizes_has_one_choice():
    assert small_sizes(pf.make_kernel("{[i]: 0<=i<4}", "y[i] = s*x[i]")) == [{}]


def test_inputs_are_signed_typed_and_seeded():
    knl = pf.make_kernel(LINE, "y[i] = s*x[i] + k[i]", [lp.GlobalArg("k", np.int8, "n"), ...])
    arguments = random_arguments(knl, {"n": 50}, 1)
    assert arguments.keys() == {"n", "s", "x", "k"}
    assert (arguments["x"].dtype, arguments["k"].dtype) == (np.float64, np.int8)
    assert all(arguments[name].min() < 0 < arguments[name].max() for name in "xk")
    np.testing.assert_array_equal(random_arguments(knl, {"n": 50}, 1)["x"], arguments["x"])
    assert (random_arguments(knl, {"n": 50}, 2)["x"] != arguments["x"]).all()


@pytest.mark.parametrize(
    ("text", "low", "high"),
    [
        ("y[i] = x[ix[i]]", 0, 9),
        ("x[ix[i]] = 1", 0, 9),
        ("y[i] = x[2*ix[i] + 1]", 0, 4),
        ("y[i] = x[ix[i] - 1]", 1, 10),
        ("<> j = ix[i]\ny[i] = x[j] + x[j+3]", 0, 6),
    ],
)
def test_index_arrays_cover_exactly_the_valid_indices(text, low, high):
    knl = pf.make_kernel(LINE, text, [lp.GlobalArg("x", shape="m"), ...])
    ix = random_arguments(knl, {"n": 500, "m": 10}, 0)["ix"]
    assert (ix.dtype, ix.min(), ix.max()) == (np.int32, low, high)


@pytest.mark.parametrize(
    ("domain", "text"),
    [
        ("first<=j<stop", "<> first = rows[i]\n<> stop = rows[i+1]\ny[i] = sum(j, v[j]*x[col[j]])"),
        ("0<=j<stop", "<> stop = rows[i+1] - rows[i]\ny[i] = sum(j, v[rows[i] + j])"),
    ],
)
def test_sparse_rows_are_valid_at_every_small_size(domain, text):
    knl = pf.make_kernel(
        [LINE, f"{{[j]: {domain}}}"],
        f"for i\n{text}\nend",
        [lp.GlobalArg("v,col", shape="nnz"), lp.GlobalArg("x", shape="m"), ...],
    )
    for sizes in small_sizes(knl):
        interpret(knl, **random_arguments(knl, sizes, 0))
    rows = random_arguments(knl, {"n": 300, "m": 5, "nnz": 20}, 0)["rows"]
    assert (rows[0], rows[-1]) == (0, 20)
    assert (np.diff(rows) >= 0).all()
