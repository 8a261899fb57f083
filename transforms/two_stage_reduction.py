"""A sum in two launches: each group reduces a block, and then the blocks' sums are added."""

import numpy as np

import polyfuse as pf

kernel = pf.make_kernel("{[i]: 0<=i<n}", "s = sum(i, x[i]*y[i])", name="dot_product")
kernel = pf.add_dtypes(kernel, {"x,y": np.float32})


@pf.recipe(group=[64, 128, 256], per_item=[16, 4, 64])
def in_two_stages(knl, group, per_item):
    knl = pf.split_iname(knl, "i", group * per_item, outer_tag="g.0")
    return pf.split_iname(knl, "i_inner", group, inner_tag="l.0")


if __name__ == "__main__":
    pf.auto_test_vs_ref(kernel, in_two_stages(kernel), parameters={"n": 100_003})
