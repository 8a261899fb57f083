"""Two products and a softmax are one launch, however they are spelled, with NumPy's results."""

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.schedule.chains import find_product_chain
from polyfuse.schedule.nests import LoopNest
from polyfuse.tracing.function import TracedFunction


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def operands(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def agrees(jitted, *arrays):
    with np.errstate(all="ignore"):
        expected = jitted.__wrapped__(*arrays)
    found = jitted(*arrays)
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5)


def as_written(kernel, signature, target):
    return kernel


def unscheduled(function):
    """Its kernels compile quickly."""
    return TracedFunction(function, None, as_written)


def chains(jitted):
    """The scheduled kernels that have an online softmax."""
    steps = ((x.kernel, {step.transform for step in x.kernel.steps}) for x in jitted.variants)
    return [kernel for kernel, names in steps if {"fuse_reductions", "tile_contraction"} <= names]


def causal(q, k, v):
    n, m = q.shape[-2], k.shape[-2]
    return softmax(np.where(np.tri(n, m, m - n, bool), q @ k.mT / 4, -np.inf)) @ v


def additive(q, k, v):
    n = q.shape[-2]
    return softmax(q * 0.25 @ k.mT + (1 - np.tri(n, dtype=q.dtype)) * -1e10) @ v


def window(q, k, v):
    distance = np.arange(q.shape[-2])[:, None] - np.arange(k.shape[-2])
    return softmax(np.where((distance < 0) | (distance > 20), -1e9, q @ k.mT) * 0.25) @ v


def late_division(q, k, v):
    s = np.einsum("hid,hjd->hij", q, k)
    s += np.triu(np.full_like(s[0], -np.inf), 1)
    s -= s.max(axis=2, keepdims=True)
    np.exp(s, out=s)
    return np.einsum("hij,hje->hie", s, v) / s.sum(2)[..., None]


def repeated_heads(q, k, v):
    k, v = (np.repeat(x[:2], 2, axis=0) for x in (k, v))
    return causal(q, k, v).transpose(1, 0, 2).reshape(q.shape[1], -1)


def broadcast_heads(q, k, v):
    return causal(q.reshape(2, 2, *q.shape[1:]), k[:2, None], v[:2, None]).reshape(4, -1)


def in_float64(q, k, v):
    return softmax(np.tanh(q @ k.mT / np.sqrt(16))) @ v


@pf.jit
def masked(q, k, v, mask, fill):
    return softmax(np.where(mask, q @ k.mT, fill)) @ v


@pytest.mark.parametrize(
    ("function", "is_banded"),
    [
        (additive, True),
        (late_division, True),
        (repeated_heads, True),
        (broadcast_heads, True),
        (in_float64, False),
    ],
)
def test_each_spelling_is_one_nest(function, is_banded):
    jitted = unscheduled(function)
    agrees(jitted, *operands((4, 150, 16), (4, 150, 16), (4, 150, 8)))
    kernel = jitted.kernels[-1]
    chain = find_product_chain(kernel, LoopNest.first(kernel))
    pf.fuse_reductions(kernel, chain.passes)
    assert LoopNest.first(kernel).has_own_range(chain.passes[0]) != is_banded
    assert jitted.program.traced_plan.scratch_bytes < 150 * 150


def test_a_sliding_window_is_tiled():
    jitted = pf.jit(window)
    q, k, v = operands((2, 300, 16), (2, 300, 16), (2, 300, 8))
    agrees(jitted, q, k, v)
    assert len(chains(jitted)) == 1 and jitted.program.has_bands
    for size in (3e38, 1e-36):  # No partial sum leaves the range.
        values = np.full_like(v, size)
        np.testing.assert_allclose(jitted(q, k, values), values, rtol=1e-5)


def test_causal_attention_is_linear_in_memory_at_ragged_lengths():
    jitted = pf.jit(causal)
    for n in (130, 257, 701):
        agrees(jitted, *operands((2, n, 20), (2, n, 20), (2, n, 9)))
    assert len(chains(jitted)) == 1 and jitted.cache_info().misses == 1
    scratch = jitted.program.traced_plan.scratch_bytes
    jitted(*operands((2, 3000, 20), (2, 3000, 20), (2, 3000, 9)))
    assert jitted.program.traced_plan.scratch_bytes <= scratch + 1000


@pytest.mark.parametrize("fill", [-np.inf, -1e9])
def test_fully_masked_rows_are_as_in_numpy(fill):
    mask = np.random.default_rng(1).random((37, 300)) < 0.5
    mask[3], mask[5, :280] = False, False
    agrees(masked, *operands((3, 37, 5), (3, 300, 5), (3, 300, 33)), mask, fill)
    assert len(chains(masked)) == 1


@pytest.mark.parametrize("spoil", ["a NaN among the values", "huge scores"])
def test_hidden_scores_count_where_they_have_weight(spoil):
    jitted = unscheduled(additive)
    q, k, v = operands(*[(2, 140, 4)] * 3)
    for _ in range(3):
        agrees(jitted, q, k, v)
    if spoil == "huge scores":
        q[0, 0], k[0, 100] = 2.0**20, 2.0**20
    else:
        v[1, 139, 2] = np.nan
    agrees(jitted, q, k, v)


@pytest.mark.parametrize("place", [(0, 139), (139, 0)])
def test_a_mask_that_is_given_is_checked_at_each_call(place):
    jitted = unscheduled(lambda q, k, v, mask: softmax(q @ k.mT + mask) @ v)
    arrays = operands(*[(2, 140, 4)] * 3)
    mask = np.triu(np.full((140, 140), -1e9, np.float32), 1)
    for _ in range(3):
        agrees(jitted, *arrays, mask)
    assert jitted.program.has_bands
    mask[place] = 3
    agrees(jitted, *arrays, mask)


def test_probabilities_that_are_needed_elsewhere_are_stored():
    def both(q, k, v):
        p = softmax(q @ k.mT)
        return p @ v + p[..., :4]

    jitted = unscheduled(both)
    agrees(jitted, *operands(*[(2, 9, 4)] * 3))
    assert len(jitted.kernels) > 1
