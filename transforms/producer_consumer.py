"""A producer fused into its consumer: each block computes just the values that it needs."""

import numpy as np

import polyfuse as pf

kernel = pf.make_kernel(
    "{[i,j]: 0<=i<n+2 and 0<=j<n}",
    """
    <> t[i] = exp(x[i])
    y[j] = (t[j] + t[j+1] + t[j+2]) / 3
    """,
    name="smooth",
)
kernel = pf.add_dtypes(kernel, {"x": np.float32})


@pf.recipe(block=[1024, 256, 4096])
def fused(knl, block):
    knl = pf.assignment_to_subst(knl, "t")
    knl = pf.split_iname(knl, "j", block, outer_tag="g.0")
    knl = pf.precompute(knl, "t_subst", "j_inner", temporary_name="t", default_tag="vec")
    return pf.tag_inames(knl, "j_inner:vec")


if __name__ == "__main__":
    pf.auto_test_vs_ref(kernel, fused(kernel), parameters={"n": 100_003})
