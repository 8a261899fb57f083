"""Functions with repeated layers, and what their kernels' identity depends on."""

import numpy as np
import pytest

import polyfuse as pf
from tests.tracing.agreement import check, values


def norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def transformer(x, layers):
    for w in layers:
        q, k, v = (
            part.reshape(len(x), 2, -1).swapaxes(0, 1)
            for part in np.split(norm(x) @ w["qkv"], 3, -1)
        )
        scores = np.exp(q @ k.mT)
        heads = scores / scores.sum(-1, keepdims=True) @ v
        x = x + heads.swapaxes(0, 1).reshape(x.shape) @ w["out"]
        x = x + np.tanh(norm(x) @ w["up"]) @ w["down"]
    return x


def test_more_layers_of_a_transformer_need_no_more_kernels():
    shapes = {"qkv": (8, 24), "out": (8, 8), "up": (8, 32), "down": (32, 8)}
    layers = [{n: values(s, seed=seed) / 8 for n, s in shapes.items()} for seed in range(5)]
    x = values((1, 8))
    jitted = check(transformer, x, layers[:2])
    kernels, launches = set(jitted.kernels), len(jitted.kernels)
    np.testing.assert_allclose(jitted(x, layers), transformer(x, layers), rtol=1e-5, atol=1e-5)
    assert set(jitted.kernels) == kernels and len(jitted.kernels) == launches // 2 * 5
    assert jitted.cache_info() == (1, 1)


def test_weights_with_other_names_share_a_kernel():
    def network(x, first, second, third):
        return np.tanh(np.tanh(np.tanh(x @ first) @ second) @ third)

    jitted = check(network, *(values((6, 6), seed=seed) for seed in range(4)))
    assert len(jitted.kernels) == 3 and len(set(jitted.kernels)) == 1


def test_a_result_that_others_need_is_stored_once():
    def both(x):
        total = x.sum()
        return total, x / total

    assert len(check(both, values(40) + 3).kernels) == 2


def test_a_renamed_function_finds_its_kernels_on_disk(monkeypatch):
    def before(x):
        return 3 * x + 7

    def after(x):
        return 3 * x + 7

    check(before, values(5))
    monkeypatch.setenv("POLYFUSE_ABORT_ON_CACHE_MISS", "1")
    assert check(after, values(5)).kernels[0].name == "after"
    with pytest.raises(pf.CacheMissError):
        check(lambda x: 3 * x + 8, values(5))
