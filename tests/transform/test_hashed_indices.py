"""Inlining a value into a subscript, where integers are wider."""

import loopy as lp
import numpy as np
import pytest

import polyfuse as pf


@pytest.mark.parametrize(
    ("value", "index"), [("x[i]*1000003", "h % n"), ("(x[i]*1000003) >> 24", "h")]
)
def test_a_hash_that_may_wrap_around_stays_out_of_a_subscript(value, index):
    def hashing(value, index):
        body = f"<> h = {value} \n y[i] = a[{index}] + a[n - 1]"
        return pf.make_kernel("{[i]: 0<=i<m and n>0}", body, [lp.GlobalArg("a", shape="n"), ...])

    kernel = hashing(value, index)
    for narrow in (kernel, pf.add_dtypes(kernel, {"x": np.uint32})):
        with pytest.raises(pf.IllegalTransform, match="may wrap around"):
            pf.assignment_to_subst(narrow, "h")
    neighbours = [hashing("x[i] + 1", plain) for plain in ("h", "h % n")]
    for safe in (pf.add_dtypes(kernel, {"x": np.int64}), *neighbours):
        assert pf.assignment_to_subst(safe, "h").steps[-1].evidence == "proved"
