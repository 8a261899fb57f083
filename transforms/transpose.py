"""A transpose through a local tile, so that both reads and writes are consecutive."""

import numpy as np

import polyfuse as pf

kernel = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = x[j,i]", name="transpose")
kernel = pf.add_dtypes(kernel, {"x": np.float32})


@pf.recipe(tile=[16, 8])
def through_a_tile(knl, tile):
    knl = pf.split_iname(knl, "i", tile, outer_tag="g.1", inner_tag="l.1")
    knl = pf.split_iname(knl, "j", tile, outer_tag="g.0", inner_tag="l.0")
    # One column of padding puts the elements of a column into different banks.
    return pf.add_prefetch(knl, "x", "i_inner,j_inner", default_tag="l.auto", padding=1)


if __name__ == "__main__":
    pf.auto_test_vs_ref(kernel, through_a_tile(kernel), parameters={"n": 100, "m": 75})
