"""Divisions of a `vec` loop's counter, in indices."""

import numpy as np
import pytest

import polyfuse as pf


@pytest.mark.parametrize(("lanes", "gathers"), [(16, False), (24, True)])
def test_a_loop_that_is_split_as_the_array_is_runs_along_memory(lanes, gathers):
    knl = pf.make_kernel("{[i]: 0<=i<75}", "y[i] = x[i // 16, i % 16]")
    knl = pf.split_iname(pf.add_dtypes(knl, {"x": np.float32}), "i", lanes, inner_tag="vec")
    assert ("load_indexed" in pf.generate_code(knl)) == gathers
    x = np.arange(80, dtype=np.float32).reshape(5, 16)
    np.testing.assert_array_equal(pf.compile(knl)(x=x), x.ravel()[:75])
