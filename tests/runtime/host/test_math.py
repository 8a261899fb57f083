"""The bounds that doc/types.md states, over each function's whole range."""

import math

import numpy as np
import pytest

import polyfuse as pf

ULPS = 4
NAMES = """exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan arcsin arccos arctan sinh cosh
    tanh arcsinh arccosh arctanh"""


def samples(dtype, seed):
    """Every exponent, the dense middle, and the special values."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    bits = rng.integers(0, 2**info.bits, 40_000, f"u{info.bits // 8}")
    special = np.array([0, 1, 0.5, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal])
    middle = [rng.uniform(-scale, scale, 10_000) for scale in (1, 10, 100, 800)]
    others = np.concatenate([special, -special, *middle]).astype(dtype)
    return np.concatenate([others, bits.view(dtype)])


def error_in_ulps(found, exact):
    rounded = exact.astype(found.dtype)
    is_same = (found == rounded) | (np.isnan(found) & np.isnan(rounded))
    error = np.where(is_same, 0, abs(found - exact) / np.spacing(abs(rounded)))
    zeros = (found == 0) & (exact == 0)
    assert np.array_equal(np.signbit(found[zeros]), np.signbit(exact[zeros]))
    return float(np.nan_to_num(error, nan=math.inf).max())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_function_is_within_the_bound(dtype):
    def every(x, y):
        unary = {name: getattr(np, name)(x) for name in NAMES.split()}
        return unary | {"pow": x**y, "arctan2": np.arctan2(x, y), "hypot": np.hypot(x, y)}

    with np.errstate(all="ignore"):
        x, y = samples(dtype, 0), np.random.default_rng(1).permutation(samples(dtype, 1))
        run = pf.jit(lambda x, y: every(x, y), device="host")
        # A signalling NaN is quieted by the conversion, and 1**NaN tells the two apart.
        x, y = (np.where(np.isnan(each), np.nan, each) for each in (x, y))
        found, exact = run(x, y), every(x.astype(np.longdouble), y.astype(np.longdouble))
        errors = {name: error_in_ulps(found[name], exact[name]) for name in found}
    assert run.kernels
    assert {name: error for name, error in errors.items() if error > ULPS} == {}
