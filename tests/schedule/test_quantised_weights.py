"""Quantised weights are decoded where they are used, however that is written."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import polyfuse as pf

RNG = np.random.default_rng(0)
N, K, GROUP = 269, 1024, 32


def packed(*shape, dtype=np.uint8):
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def floats(*shape):
    return RNG.normal(size=shape).astype("f4")


def scaled(fields, scales):
    return (fields.reshape(N, -1, GROUP) * scales[..., None]).reshape(N, K)


def interleaved(x, q, s):
    return x @ scaled(np.stack([q & 15, q >> 4], -1).astype("f4") - 8, s).T


def split_in_each_group(x, q, s):
    q = q.reshape(N, -1, GROUP // 2)
    return x @ scaled(np.concatenate([q & 15, q >> 4], -1).astype(np.int8) - 8, s.astype("f2")).T


def assigned_with_zero_points(x, q, s):
    w = np.empty_like(q, np.float32, shape=(N, K))
    w[:, 0::2], w[:, 1::2] = q >> 4, q & 15
    return x @ ((w - np.repeat(s * 4, GROUP, 1)) * np.repeat(s, GROUP, 1)).T


def in_words(x, q, s):
    return x @ scaled((q[..., None] >> np.arange(0, 32, 4) & 15).astype("f4"), s).T


def sum_for_each_group(x, q, s):
    w = np.stack([q & 15, q >> 4], -1).reshape(N, -1, GROUP).astype("f4")
    return (np.einsum("ngk,gk->ng", w, x.reshape(-1, GROUP)) * s).sum(-1)


def two_products(x, q, s):
    low, high = (part.astype("f4") * np.repeat(s, GROUP // 2, 1) for part in (q & 15, q >> 4))
    return low @ x[0::2] + high @ x[1::2]


def by_columns(x, q, s):
    w = np.stack([q & 15, q >> 4], 1).reshape(-1, GROUP, N).astype("f4") - 8
    return x @ (w * s[:, None]).reshape(K, N)


def in_bytes(x, q, s):
    return x @ scaled(q, s).T


WEIGHTS = {
    in_words: (packed(N, K // 8, dtype=np.int32), floats(N, K // GROUP)),
    by_columns: (packed(K // 2, N), floats(K // GROUP, N)),
    in_bytes: (packed(N, K, dtype=np.int8), floats(N, K // GROUP)),
}
NIBBLES = packed(N, K // 2), floats(N, K // GROUP)
ON_VECTORS = (interleaved, split_in_each_group, assigned_with_zero_points, in_words, by_columns)


def assert_decoded(found, expected, variant, rule):
    assert_allclose(found, expected, atol=1e-4 * abs(expected).max())
    assert rule in variant.kernel.notes[0].splitlines()[1]


@pytest.mark.parametrize(
    ("function", "rows"),
    [
        *((f, ()) for f in (*ON_VECTORS, sum_for_each_group, two_products, in_bytes)),
        *((f, (rows,)) for f in (interleaved, by_columns) for rows in (3, 21)),
    ],
)
def test_no_decoded_matrix_is_stored(function, rows):
    arguments = floats(*rows, K), *WEIGHTS.get(function, NIBBLES)
    jitted = pf.jit(function, strict=True)
    found, rule = jitted(*arguments), "Joined" if rows > (8,) else "Decoded"
    assert_decoded(found, function(*arguments), jitted.variants[-1], rule)
    assert len(jitted.variants) == 1


@pytest.mark.parametrize(
    ("depth", "value", "device"),
    [
        ("0<=k<m", "sum(k, (float32(q[i,k//2] >> 4*(k%2) & 15) - 8)*s[i,k//32]*x[k])", "cpu"),
        ("0<=k<m", "sum(k, s[i,k//16]*(low(q[i,k])*x[2*k] + low(q[i,k] >> 4)*x[2*k+1]))", "host"),
        (
            "0<=g<m and 0<=k<32",
            "sum(g, s[i,g]*sum(k, x[32*g+k]*low(q[i,16*g+k//2] >> (4 if k%2 == 1 else 0))))",
            "host",
        ),
    ],
)
def test_a_kernel_may_divide_its_depth(depth, value, device):
    domain = f"{{[i,{'g,' * ('g' in depth)}k]: 0<=i<n and {depth}}}"
    jitted = pf.jit(
        pf.make_kernel(domain, f"low(b) := float32(b & 15) - 8\ny[i] = {value}"), device=device
    )
    given = dict(zip("xqs", (floats(K), *NIBBLES)))
    assert_decoded(jitted(**given), interleaved(**given), jitted.variant(**given), "Decoded")


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_fields_in_wide_lanes_still_wrap_and_shift_as_in_numpy(dtype):
    values = ["(q & 15) - 8", "(q >> 4) + 120", "q >> c", "(q >> c) & 7", "q >> 40", "q & -2"]
    text = "\n".join(
        f"y{n}[i] = float32({value}) - 3".replace("q", "q[i]").replace(" c", " c[i]")
        for n, value in enumerate(values)
    )
    q, c = packed(999, dtype=dtype), RNG.integers(-2, 35, 999).astype(dtype)
    kernel = pf.make_kernel("{[i]: 0<=i<n}", text)
    for found, value in zip(pf.jit(kernel)(q=q, c=c), values, strict=True):
        expected = eval(value.replace("-2", "~q.dtype.type(1)"), {"q": q, "c": c})
        assert_array_equal(found, expected.astype("f4") - 3, value)
