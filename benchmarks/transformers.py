"""Two language models in plain NumPy, each with a key-value cache."""

from __future__ import annotations

from typing import Any

import numpy as np


def softmax(x: Any) -> Any:
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def causal_attention(q: Any, k: Any, v: Any) -> Any:
    """The queries are the last of the positions."""
    n, m = q.shape[-2], k.shape[-2]
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return softmax(np.where(np.tri(n, m, m - n, dtype=bool), scores, -np.inf)) @ v


def _heads(x: Any, width: int) -> Any:
    return x.reshape(len(x), -1, width).transpose(1, 0, 2)


def _joined(heads: Any) -> Any:
    return heads.transpose(1, 0, 2).reshape(heads.shape[1], -1)


def _layer_norm(x: Any, w: dict[str, Any], name: str) -> Any:
    normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return normal * w[f"{name}.weight"] + w[f"{name}.bias"]


def _linear(x: Any, w: dict[str, Any], name: str) -> Any:
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def _gelu(x: Any) -> Any:
    return 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))


def gpt2(w: dict[str, Any], tokens: Any, start: int, cache: list[Any]) -> Any:
    """The logits after the tokens. Each layer's keys and values are updated in place."""
    stop = start + len(tokens)
    x = w["wte.weight"][tokens] + w["wpe.weight"][start:stop]
    for layer, (keys, values) in enumerate(cache):
        name = f"h.{layer}"
        qkv = _linear(_layer_norm(x, w, f"{name}.ln_1"), w, f"{name}.attn.c_attn")
        q, k, v = (_heads(part, keys.shape[-1]) for part in np.split(qkv, 3, -1))
        keys[:, start:stop], values[:, start:stop] = k, v
        heads = causal_attention(q, keys[:, :stop], values[:, :stop])
        x = x + _linear(_joined(heads), w, f"{name}.attn.c_proj")
        hidden = _gelu(_linear(_layer_norm(x, w, f"{name}.ln_2"), w, f"{name}.mlp.c_fc"))
        x = x + _linear(hidden, w, f"{name}.mlp.c_proj")
    return _layer_norm(x[-1], w, "ln_f") @ w["wte.weight"].T


def _rms_norm(x: Any, weight: Any) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight


def _rotated(x: Any, angles: Any) -> Any:
    a, b = np.split(x, 2, -1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def llama(w: dict[str, Any], tokens: Any, cache: list[Any]) -> tuple[Any, list[Any]]:
    """The logits after the tokens, and a longer cache. It has grouped heads and a gated MLP."""
    groups, start, width = cache[0][0].shape
    speeds = 1e4 ** -(np.arange(0, width, 2, dtype=np.float32) / width)
    angles = np.outer(np.arange(start, start + len(tokens), dtype=np.float32), speeds)
    x, longer = w["embedding"][tokens], []
    for own, (keys, values) in zip(w["layers"], cache):
        normal = _rms_norm(x, own["norm_1"])
        q, k, v = (_heads(normal @ own[name].T, width) for name in "qkv")
        keys = np.concatenate([keys, _rotated(k, angles)], 1)
        values = np.concatenate([values, v], 1)
        longer.append((keys, values))
        copies = (np.repeat(each, len(q) // groups, 0) for each in (keys, values))
        x = x + _joined(causal_attention(_rotated(q, angles), *copies)) @ own["out"].T
        normal = _rms_norm(x, own["norm_2"])
        gate = normal @ own["gate"].T
        x = x + (gate / (1 + np.exp(-gate)) * (normal @ own["up"].T)) @ own["down"].T
    return _rms_norm(x[-1], w["norm"]) @ w["embedding"].T, longer


def random_llama(layers: int, width: int, head: int, groups: int, words: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)

    def matrix(rows: int, columns: int) -> Any:
        return rng.standard_normal((rows, columns), np.float32) / np.float32(columns**0.5)

    def layer() -> dict[str, Any]:
        rows = {"q": width, "k": groups * head, "v": groups * head, "out": width}
        rows |= {"gate": 8 * width // 3, "up": 8 * width // 3}
        norms = {name: 1 + matrix(1, width)[0] for name in ("norm_1", "norm_2")}
        own = {name: matrix(count, width) for name, count in rows.items()}
        return own | norms | {"down": matrix(width, rows["up"])}

    ends = {"embedding": matrix(words, width), "norm": np.ones(width, np.float32)}
    return ends | {"layers": [layer() for _ in range(layers)]}
