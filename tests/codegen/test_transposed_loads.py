"""Blocks that are transposed in registers."""

import loopy as lp
import numpy as np
import pytest

import polyfuse as pf

ROWS = "{[i,j]: 0<=i<n and 0<=j<m}"


def bundled(text, dtype, copies):
    kernel = pf.add_dtypes(pf.make_kernel(ROWS, text), {"x": dtype})
    kernel = pf.split_iname(kernel, "i", copies, inner_tag="unr")
    return pf.tag_inames(pf.prioritize_loops(kernel, "i_outer,j,i_inner"), "j:vec")


@pytest.mark.parametrize(("dtype", "copies"), [(np.float32, 4), (np.float64, 16), (np.int8, 8)])
def test_every_size_around_a_block(dtype, copies):
    transpose = pf.compile(bundled("y[i,j] = x[j,i]", dtype, copies))
    for shape in [(1, 1), (16, 16), (15, 33), (37, 19)]:
        x = np.random.default_rng(0).integers(-99, 99, shape).astype(dtype)
        np.testing.assert_array_equal(transpose(x=x), x.T, strict=True)
    assert "_transposed_" in transpose.variant(x=x).source


def test_a_read_that_a_condition_keeps_inside_the_array_is_not_made_ahead():
    kernel = pf.make_kernel(
        ROWS,
        "y[i,j] = x[j,i-1] if i > 0 else x[j,n-1]",
        [lp.GlobalArg("x", np.float32, "m,n"), ...],
    )
    assert "_transposed_" not in pf.generate_code(pf.autoschedule(kernel, "cpu"))


def test_jit_transposes_narrow_elements_so():
    symmetric = pf.jit(lambda a: a + a.T)
    a = np.random.default_rng(0).random((301, 301), np.float32)
    np.testing.assert_array_equal(symmetric(a), a + a.T)
    assert "_transposed_" in symmetric.variants[0].source
