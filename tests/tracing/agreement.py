"""Comparing a jitted function with the same function on plain NumPy."""

import numpy as np

import polyfuse as pf


def values(shape, dtype=np.float32, seed=0):
    random = np.random.default_rng(seed)
    dtype = np.dtype(dtype)
    if dtype.kind in "fc":
        imaginary = 1j * random.normal(size=shape) if dtype.kind == "c" else 0
        return np.asarray(random.normal(size=shape) + imaginary, dtype)
    return np.asarray(
        random.integers(-9, 10, shape) if dtype.kind != "b" else random.random(shape) < 0.5
    ).astype(dtype)


def assert_same(actual, expected, ulps=64):
    assert type(actual) is type(expected)
    if isinstance(expected, tuple | list):
        for position, pair in enumerate(zip(actual, expected, strict=True)):
            try:
                assert_same(*pair, ulps)
            except AssertionError as error:
                error.add_note(f"In result {position}")
                raise
    elif not isinstance(expected, np.ndarray | np.generic):
        assert actual == expected
    elif expected.dtype.kind in "fc" and ulps:
        tolerance = np.finfo(expected.dtype).eps.item() * (ulps if expected.itemsize > 2 else 2)
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def check(function, *arguments, ulps=64):
    """Results, and arguments afterwards, must agree. Returns the jitted function."""
    jitted = pf.jit(function)
    copies = [x.copy("K") if isinstance(x, np.ndarray) else x for x in arguments]
    with np.errstate(all="ignore"):
        expected = function(*copies)
    assert_same(jitted(*arguments), expected, ulps)
    assert_same(list(arguments), copies, ulps)
    assert not jitted.cache_info().python_calls, pf.explain(jitted)
    return jitted


def launches(jitted):
    return sum(len(variant.generated.schedule) for variant in jitted.variants)
