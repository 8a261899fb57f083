"""A five-point stencil: each group copies its tile and the halo around it to local memory."""

import numpy as np

import polyfuse as pf

kernel = pf.make_kernel(
    "{[i,j]: 0<=i<n and 0<=j<m}",
    "y[i,j] = u[i,j+1] + u[i+2,j+1] + u[i+1,j] + u[i+1,j+2] - 4*u[i+1,j+1]",
    name="laplacian",
)
kernel = pf.add_dtypes(kernel, {"u": np.float32})


@pf.recipe(
    rows=[8, 4, 16], columns=[16, 32], constraints=lambda rows, columns: rows * columns <= 256
)
def with_halo(knl, rows, columns):
    knl = pf.split_iname(knl, "i", rows, outer_tag="g.1", inner_tag="l.1")
    knl = pf.split_iname(knl, "j", columns, outer_tag="g.0", inner_tag="l.0")
    return pf.add_prefetch(knl, "u", "i_inner,j_inner", default_tag="l.auto")


if __name__ == "__main__":
    pf.auto_test_vs_ref(kernel, with_halo(kernel), parameters={"n": 100, "m": 75})
