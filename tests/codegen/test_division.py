"""Division of vectors by constants."""

import numpy as np
import pytest

import polyfuse as pf

DIVISORS = (3, 9, 255, 2047, 6, 2.5, -3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_quotients_are_right_in_every_bit(dtype):
    info, bits = np.finfo(dtype), np.dtype(f"u{np.dtype(dtype).itemsize}")
    any_bits = np.random.default_rng(0).integers(0, np.iinfo(bits).max, 1 << 18, bits).view(dtype)
    least = np.arange(5000, dtype=bits).view(dtype)
    x = np.concatenate([any_bits[~np.isnan(any_bits)], least, dtype([info.max, np.inf, np.nan])])
    x = np.concatenate([x, -x])
    lines = [f"y[{n}, i] = x[i] / {divisor}" for n, divisor in enumerate(DIVISORS)]
    function = pf.compile(pf.tag_inames(pf.make_kernel("{[i]: 0<=i<n}", lines), "i:vec"))
    actual, expected = function(x=x), x / dtype(DIVISORS)[:, None]
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert (np.signbit(actual) == np.signbit(expected))[:, ~np.isnan(x)].all()
    assert "pf_divide_by_255_" in function.variant(x=x).source
