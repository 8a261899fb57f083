"""The short sizes of a large call, which become constants."""

import numpy as np
import pytest

import polyfuse as pf


@pytest.mark.parametrize(("shape", "is_fixed"), [((60_000, 5), True), ((50, 5), False)])
def test_a_large_call_fixes_its_short_axes(shape, is_fixed):
    kernel = pf.jit(pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i] = max(j, x[i,j])"))
    x = np.random.default_rng(0).random(shape)
    assert (kernel(x=x) == x.max(1)).all()
    assert ("range(5)" in str(kernel.variant(x=x).kernel)) == is_fixed
    assert kernel.variant(x=x[1:]) is kernel.variant(x=x)


def test_sizes_that_keep_changing_stop_being_fixed():
    kernel = pf.jit(pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = x[i,j] + j"))
    variants = {kernel.variant(x=np.zeros((200_000, m), "f4")) for m in range(2, 12)}
    assert len(variants) == 5
