"""A matrix product for GPUs: each group computes one tile from local copies of its operands."""

import numpy as np

import polyfuse as pf

kernel = pf.make_kernel(
    "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}", "c[i,j] = sum(k, a[i,k]*b[k,j])", name="matmul"
)
kernel = pf.add_dtypes(kernel, {"a,b": np.float32})


@pf.recipe(tile=[16, 8], depth=[16, 8, 32])
def tiled(knl, tile, depth):
    knl = pf.split_iname(knl, "i", tile, outer_tag="g.1", inner_tag="l.1")
    knl = pf.split_iname(knl, "j", tile, outer_tag="g.0", inner_tag="l.0")
    knl = pf.split_iname(knl, "k", depth)
    knl = pf.add_prefetch(knl, "a", "i_inner,k_inner", default_tag="l.auto")
    return pf.add_prefetch(knl, "b", "k_inner,j_inner", default_tag="l.auto")


if __name__ == "__main__":
    pf.auto_test_vs_ref(kernel, tiled(kernel), parameters={"m": 100, "n": 70, "p": 33})
