"""Reductions over rows, at sizes either side of the blocks that the cores share."""

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.schedule.cpu.contraction import ColumnTotals
from tests.kernel_zoo import assert_same_results

ROWS = "{[i,j]: 0<=i<n and 0<=j<m}"
FUNCTIONS = {
    "mean": lambda x: (x * x).mean(0),
    "max": lambda x: x.max(0) - x[0],
    "count": lambda x: (x > 0).sum(0),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_blocks_of_rows_add_up(function, dtype):
    jitted = pf.jit(function)
    for shape in (2, 5), (255, 33), (257, 8), (1027, 100), (2050, 7), (3, 16390):
        x = np.random.default_rng(0).integers(-9, 9, shape).astype(dtype)
        np.testing.assert_allclose(jitted(x), function(x), rtol=1e-6, strict=True)
    assert all("ColumnTotals(" in pf.explain(variant.kernel) for variant in jitted.variants)


def test_a_nan_in_any_block_wins():
    x = np.zeros((600, 20), np.float32)
    x[0, 1] = x[300, 9] = x[599, 19] = np.nan
    np.testing.assert_array_equal(pf.jit(lambda x: x.max(0))(x), x.max(0))


@pytest.mark.parametrize(
    ("domain", "text"),
    [
        (ROWS, "y[j] = y[j] + x[i,j]"),
        ("{[i,j]: 0<=j<=i<n}", "y[j] = min(i, x[i,j])"),
        ("{[i,j,k]: 0<=i<n and 0<=j<m and 0<=k<p}", "y[j] = sum((k,i), x[k,i,j])"),
    ],
)
def test_loops_keep_their_results(domain, text):
    kernel = pf.make_kernel(domain, text)
    shared = pf.autoschedule(kernel, "cpu", [ColumnTotals(block=4, lines=2, width=8)])
    assert "partial_totals" in str(shared.steps)
    assert_same_results(kernel, shared)


@pytest.mark.parametrize(
    ("domain", "text", "reason"),
    [
        (ROWS, "y[i] = sum(j, x[i,j])", "don't lie along memory"),
        (ROWS, "y[j] = sum(i, x[i,j])*max(i, x[i,j])", "several passes"),
        ("{[i,j]: 0<=i<100 and 0<=j<m}", "y[j] = sum(i, x[i,j])", "one block"),
        (ROWS, "y[j] = sum(i, 1j*x[i,j])", "no vectors"),
    ],
)
def test_declines(domain, text, reason):
    kernel = pf.autoschedule(pf.make_kernel(domain, text), "cpu", [ColumnTotals])
    assert reason in pf.explain(kernel)
