"""The NumPy functions that `jit` is timed on, and the same work in each peer's own idiom."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Functions = dict[str, Callable[..., Any]]

SHAPES: dict[str, Callable[[int, int], list[tuple[int, ...]]]] = {
    "bias + GELU": lambda n, m: [(n, m), (m,)],
    "gated SiLU": lambda n, m: [(n, 2 * m)],
    "LSTM cell": lambda n, m: [(n // 2, 4 * m), (n // 2, m)],
    "softmax": lambda n, m: [(n, m)],
    "layer norm": lambda n, m: [(n, m), (m,), (m,)],
    "RMS norm": lambda n, m: [(n, m), (m,)],
    "two-stage blur": lambda n, m: [(n, m)],
    "a + a.T": lambda n, m: [(n // 2, n // 2)],
    "GEMV": lambda n, m: [(n, 4 * m), (4 * m,)],
    "matmul": lambda n, m: [(n // 4, m), (m, m)],
    "dense layer": lambda n, m: [(n // 8, m), (m, 2 * m), (2 * m,)],
}
"""The shapes of each workload's arguments, at a size."""
PRODUCTS = ("GEMV", "matmul", "dense layer")
EPSILON = 1e-5


def costs(name: str, shapes: Sequence[tuple[int, ...]]) -> tuple[int, int]:
    """The elements that a workload writes, and the operations of its matrix product."""
    read = math.prod(shapes[0])
    if name not in PRODUCTS:
        return read // 2 if name in ("gated SiLU", "LSTM cell") else read, 0
    columns = math.prod(shapes[1][1:])
    return shapes[0][0] * columns, 2 * read * columns


def sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def bias_gelu(x: Any, bias: Any) -> Any:
    y = x + bias
    return 0.5 * y * (1 + np.tanh(0.7978845608028654 * (y + 0.044715 * y * y * y)))


def gated_silu(x: Any) -> Any:
    gate, value = np.split(x, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * value


def lstm_cell(gates: Any, cell: Any) -> Any:
    remember, forget, new, output = np.split(gates, 4, axis=-1)
    cell = sigmoid(forget) * cell + sigmoid(remember) * np.tanh(new)
    return sigmoid(output) * np.tanh(cell), cell


def softmax(x: Any) -> Any:
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return centred * (variance + EPSILON) ** -0.5 * weight + bias


def rms_norm(x: Any, weight: Any) -> Any:
    return x * ((x * x).mean(-1, keepdims=True) + EPSILON) ** -0.5 * weight


def blur(x: Any) -> Any:
    rows = (x[:, :-2] + x[:, 1:-1] + x[:, 2:]) / 3
    return (rows[:-2] + rows[1:-1] + rows[2:]) / 3


def symmetrise(a: Any) -> Any:
    return a + a.T


def product(a: Any, b: Any) -> Any:
    return a @ b


def dense(x: Any, weight: Any, bias: Any) -> Any:
    return np.maximum(x @ weight + bias, 0)


def named(*functions: Callable[..., Any]) -> Functions:
    """They are in the order of `SHAPES`, and may stop before the products."""
    return dict(zip(SHAPES, functions))


def with_numpy() -> Functions:
    return named(
        *(bias_gelu, gated_silu, lstm_cell, softmax, layer_norm, rms_norm, blur, symmetrise),
        *(product, product, dense),
    )


def with_numexpr() -> Functions:
    """Its own reductions use one thread, so NumPy does those. Literals would be float64."""
    import numexpr

    numbers = {"half": 0.5, "root": 0.7978845608028654, "cubic": 0.044715}
    constants = {name: np.float32(number) for name, number in numbers.items()}

    def run(text: str, **arrays: Any) -> Any:
        return numexpr.evaluate(text, {**constants, **arrays})

    def lstm(gates: Any, c: Any) -> Any:
        i, f, g, o = np.split(gates, 4, axis=-1)
        c = run("c / (1 + exp(-f)) + tanh(g) / (1 + exp(-i))", c=c, f=f, g=g, i=i)
        return run("tanh(c) / (1 + exp(-o))", c=c, o=o), c

    def soft(x: Any) -> Any:
        e = run("exp(x - top)", x=x, top=x.max(-1, keepdims=True))
        return np.divide(e, e.sum(-1, keepdims=True), out=e)

    def scale(x: Any) -> Any:
        return (np.einsum("ij,ij->i", x, x)[:, None] / x.shape[-1] + EPSILON) ** -0.5

    def layer(x: Any, w: Any, b: Any) -> Any:
        x = run("x - mean", x=x, mean=x.mean(-1, keepdims=True))
        return run("x * s * w + b", x=x, s=scale(x), w=w, b=b)

    def blurred(x: Any) -> Any:
        x = run("(a + b + c) / 3", a=x[:, :-2], b=x[:, 1:-1], c=x[:, 2:])
        return run("(a + b + c) / 3", a=x[:-2], b=x[1:-1], c=x[2:])

    gelu = "half * (x + b) * (1 + tanh(root * (x + b + cubic * (x + b)**3)))"
    return named(
        lambda x, b: run(gelu, x=x, b=b),
        lambda x: run("g / (1 + exp(-g)) * v", **dict(zip("gv", np.split(x, 2, axis=-1)))),
        lstm,
        soft,
        layer,
        lambda x, w: run("x * s * w", x=x, s=scale(x), w=w),
        blurred,
        lambda a: run("a + t", a=a, t=a.T),
    )


def with_torch() -> Functions:
    import torch
    from torch.nn import functional

    def gated(x: Any) -> Any:
        gate, value = x.chunk(2, -1)
        return functional.silu(gate) * value

    def lstm(gates: Any, cell: Any) -> Any:
        remember, forget, new, output = gates.chunk(4, -1)
        cell = forget.sigmoid() * cell + remember.sigmoid() * new.tanh()
        return output.sigmoid() * cell.tanh(), cell

    return named(
        lambda x, bias: functional.gelu(x + bias, approximate="tanh"),
        gated,
        lstm,
        lambda x: torch.softmax(x, -1),
        lambda x, weight, bias: functional.layer_norm(x, x.shape[-1:], weight, bias, EPSILON),
        lambda x, weight: functional.rms_norm(x, x.shape[-1:], weight, EPSILON),
        *(blur, symmetrise, product, product),
        lambda x, weight, bias: torch.addmm(bias, x, weight).relu_(),
    )


def with_jax() -> Functions:
    from jax import nn
    from jax import numpy as jnp

    def gated(x: Any) -> Any:
        gate, value = jnp.split(x, 2, axis=-1)
        return nn.silu(gate) * value

    def lstm(gates: Any, cell: Any) -> Any:
        remember, forget, new, output = jnp.split(gates, 4, axis=-1)
        cell = nn.sigmoid(forget) * cell + nn.sigmoid(remember) * jnp.tanh(new)
        return nn.sigmoid(output) * jnp.tanh(cell), cell

    return named(
        lambda x, bias: nn.gelu(x + bias, approximate=True),
        *(gated, lstm, nn.softmax, layer_norm, rms_norm, blur, symmetrise, product, product),
        lambda x, weight, bias: nn.relu(x @ weight + bias),
    )
