"""distilgpt2 in plain NumPy under `pf.jit`: a prompt, and then tokens at ever new lengths.

The weights come from Hugging Face. Every implementation's logits are checked against PyTorch's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

import polyfuse as pf
from benchmarks.comparison import measure
from benchmarks.harness import Options, Row
from benchmarks.transformers import gpt2
from benchmarks.workload import OWN, Check, Workload
from polyfuse.formatting import format_seconds

LAYERS, HEADS, HEAD, LONGEST = 6, 12, 64, 1024
PROMPT, QUICK_PROMPT = 512, 32
FIRST_TOKEN_SECONDS = 15

Model = Callable[[Any, int], Any]
"""From tokens and the position of the first to the logits. It keeps its own cache."""


def weights() -> dict[str, Any]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    stored = load_file(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
    own = (name for name in stored if not name.endswith(".attn.bias"))
    return {name.removeprefix("transformer."): stored[name] for name in own}


def empty_cache(convert: Callable[[Any], Any] = np.asarray) -> list[Any]:
    shape = (HEADS, LONGEST, HEAD)
    return [tuple(convert(np.zeros(shape, np.float32)) for _ in "kv") for _ in range(LAYERS)]


def in_numpy(forward: Callable[..., Any] = gpt2, convert: Any = np.asarray) -> Model:
    w, cache = {name: convert(x) for name, x in weights().items()}, empty_cache()
    return lambda tokens, start: forward(w, tokens, start, cache)


def _torch_gpt2(w: dict[str, Any], tokens: Any, start: int, cache: list[Any]) -> Any:
    from torch.nn import functional

    def norm(x: Any, name: str) -> Any:
        return functional.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])

    def linear(x: Any, name: str) -> Any:
        return w[f"{name}.bias"].addmm(x, w[f"{name}.weight"])

    count = len(tokens)
    x = w["wte.weight"][tokens] + w["wpe.weight"][start : start + count]
    for layer, (keys, values) in enumerate(cache):
        qkv = linear(norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
        q, k, v = qkv.view(count, 3, HEADS, HEAD).permute(1, 2, 0, 3)
        keys[:, start : start + count], values[:, start : start + count] = k, v
        seen = (each[None, :, : start + count] for each in (keys, values))
        heads = functional.scaled_dot_product_attention(q[None], *seen, is_causal=count > 1)[0]
        x = x + linear(heads.transpose(0, 1).reshape(count, -1), f"h.{layer}.attn.c_proj")
        hidden = linear(norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
        x = x + linear(functional.gelu(hidden, approximate="tanh"), f"h.{layer}.mlp.c_proj")
    return w["wte.weight"] @ norm(x[-1], "ln_f")


def in_torch(*, compiled: bool = False) -> Model:
    """It takes several tokens only at the start."""
    import torch

    torch.set_grad_enabled(False)
    w, cache = {n: torch.from_numpy(x) for n, x in weights().items()}, empty_cache(torch.from_numpy)
    forward = torch.compile(_torch_gpt2, fullgraph=True) if compiled else _torch_gpt2
    return lambda tokens, start: forward(w, torch.from_numpy(tokens), start, cache)


def _jax_gpt2(w: dict[str, Any], tokens: Any, start: Any, cache: list[Any]) -> Any:
    """Shapes are fixed, so a token attends to the whole cache under a mask."""
    import jax

    def norm(x: Any, name: str) -> Any:
        return jax.nn.standardize(x, epsilon=1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(x: Any, name: str) -> Any:
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    count, updated = len(tokens), []
    places = start + jax.numpy.arange(count)
    x = w["wte.weight"][tokens] + w["wpe.weight"][places]
    for layer, old in enumerate(cache):
        qkv = linear(norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
        q, *new = qkv.reshape(count, 3, HEADS, HEAD).transpose(1, 2, 0, 3)
        updated.append([jax.lax.dynamic_update_slice_in_dim(*x, start, 1) for x in zip(old, new)])
        k, v = new if count > 1 else updated[-1]
        is_seen = jax.numpy.arange(k.shape[1]) <= places[:, None]
        heads = jax.nn.softmax(q @ k.mT / HEAD**0.5, where=is_seen) @ v
        x = x + linear(heads.transpose(1, 0, 2).reshape(count, -1), f"h.{layer}.attn.c_proj")
        hidden = linear(norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
        x = x + linear(jax.nn.gelu(hidden), f"h.{layer}.mlp.c_proj")
    return w["wte.weight"] @ norm(x[-1], "ln_f"), updated


def in_jax() -> Model:
    import jax

    w, cache = jax.device_put(weights()), [list(x) for x in empty_cache(jax.device_put)]
    forward = jax.jit(_jax_gpt2, donate_argnums=3)

    def model(tokens: Any, start: int) -> Any:
        logits, cache[:] = forward(w, tokens, start, cache)
        return jax.block_until_ready(logits)

    return model


def prompt(make: Callable[[], Model], tokens: Any) -> Callable[[], Any]:
    return partial(make(), tokens, 0)


def token(make: Callable[[], Model], tokens: Any) -> Callable[[], Any]:
    """Its first call takes the last of the tokens. Each later one is a position further."""
    model, last = make(), len(tokens) - 1
    model(tokens[: last - 3], 0)
    for position in range(last - 3, last):
        model(tokens[position : position + 1], position)
    positions = cycle(range(last, LONGEST - 1))
    return lambda: model(tokens[last:], next(positions))


def make_check(tokens: Any) -> Check:
    return partial(_require_close, in_torch()(tokens, 0).numpy())


def _require_close(expected: Any, logits: Any) -> None:
    assert abs(np.asarray(logits) - expected).max() < 1e-5 * abs(expected).max()


def workloads(options: Options) -> list[Workload]:
    length = QUICK_PROMPT if options.quick else PROMPT
    eager = {"NumPy": in_numpy, "PyTorch": in_torch}
    peers = eager | {"torch.compile": partial(in_torch, compiled=True), "JAX": in_jax}

    def workload(name: str, prepare: Any, count: int, convert: Any, others: Any) -> Workload:
        models = {OWN: lambda: in_numpy(pf.jit(gpt2), convert), **others}
        return Workload(
            f"distilgpt2, {name}",
            lambda: [np.random.default_rng(0).integers(50257, size=count)],
            {peer: partial(prepare, make) for peer, make in models.items()},
            make_check,
        )

    return [
        workload(f"a prompt of {length} tokens", prompt, length, pf.constant, peers),
        workload("a token at a new length", token, length + 4, pf.constant, peers),
        workload("a token, without pf.constant", token, length + 4, np.asarray, eager),
    ]


def rows(options: Options) -> Iterator[Row]:
    # Through PyOpenCL each length is traced, which is all that its times would show.
    for each in measure(workloads, replace(options, opencl=False)):
        is_prompt = "prompt" in each.workload.name
        yield each.row(1.0 if is_prompt else 1.2)
        if is_prompt and each.cold_seconds:
            seconds = each.cold_seconds + each.median(OWN)
            name, target = "distilgpt2, the first token with empty caches", FIRST_TOKEN_SECONDS
            yield Row(name, format_seconds(seconds), "", "", f"{target} s", seconds < target)
