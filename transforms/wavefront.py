"""A sweep in which each cell needs the ones above and to its left.

No loop is parallel as written. But the tiles on one anti-diagonal are independent, so each
diagonal becomes a launch.
"""

import numpy as np

import polyfuse as pf

kernel = pf.make_kernel(
    "{[i,j]: 1<=i<n and 1<=j<m}", "a[i,j] = (a[i-1,j] + a[i,j-1] + a[i,j]) / 3", name="sweep"
)
kernel = pf.add_dtypes(kernel, {"a": np.float64})


@pf.recipe(tile=[32, 16, 64, 128])
def by_diagonals(knl, tile):
    knl = pf.tile(knl, "i,j", tile, separate=False)
    knl = pf.skew(knl, "j_outer", "i_outer")
    knl = pf.prioritize_loops(knl, "j_outer,i_outer")
    return pf.tag_inames(knl, "i_outer:g.0")


if __name__ == "__main__":
    pf.auto_test_vs_ref(kernel, by_diagonals(kernel), parameters={"n": 200, "m": 150})
