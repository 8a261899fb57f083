"""What the GPU suite runs. Each case is a NumPy function, with the same thing for PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import polyfuse as pf
from polyfuse.logits import LogitsPipe, Sample, Softmax, TopP

COPY = "copy bandwidth"
GROUP, HEAD, STEPS, TOP_P = 64, 64, 20, 0.9
Arrays = Sequence[np.ndarray]


@dataclass(frozen=True)
class Case:
    function: Callable[..., Any]
    inputs: Callable[[int], Arrays]
    """For a size, which is the side of a matrix product."""
    with_torch: Callable[..., Any]
    library: str = "PyTorch"
    """Who runs `with_torch`."""
    yardstick: str = COPY
    target: float | None = 0.85
    """The yardstick's time over polyfuse's."""
    tolerance: float = 1e-4
    """A share of the largest result."""
    reference: Callable[..., Any] | None = None
    """For inputs in float64. By default it is `function`."""

    def compiled(self) -> Callable[..., Any]:
        return pf.jit(self.function, device="cuda")

    def error(self, inputs: Arrays, found: np.ndarray) -> float:
        wide = (x if x.dtype == np.uint8 else x.astype(float) for x in inputs)
        expected = (self.reference or self.function)(*wide)
        return float(np.abs(found.astype(float) - expected).max() / np.abs(expected).max())


class Sampling(Case):
    def compiled(self) -> Callable[..., Any]:
        pipe = LogitsPipe([Softmax(), TopP(), Sample()], device="cuda")
        return partial(pipe, top_p=TOP_P, seed=1)

    def error(self, inputs: Arrays, found: np.ndarray) -> float:
        """How far past the nucleus a drawn token lies."""
        weights = softmax(inputs[0].astype(float))
        drawn = np.take_along_axis(weights, found[:, None], 1)
        return max(float((weights * (weights > drawn)).sum(1).max()) - TOP_P, 0.0)


def random(dtype: Any, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    if dtype == "bfloat16":
        from ml_dtypes import bfloat16 as dtype
    if np.dtype(dtype).kind in "iu":
        return [rng.integers(0, 256, shape, np.uint8).view(dtype) for shape in shapes]
    return [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


floats, halves = partial(random, np.float32), partial(random, np.float16)


def _torch() -> Any:
    import torch

    return torch


def product(a: Any, b: Any) -> Any:
    return a @ b


def transposed_product(a: Any, b: Any) -> Any:
    return a @ b.T


def byte_product(a: Any, b: Any) -> Any:
    return a.astype(np.int32) @ b.astype(np.int32).T


def softmax(x: Any) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rms_norm(x: Any, w: Any) -> Any:
    return x * ((x * x).mean(-1, keepdims=True) + 1e-5) ** -0.5 * w


def laplacian(u: Any) -> Any:
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def heat(u: Any) -> Any:
    u = u * 1
    for _ in range(STEPS):
        u[1:-1, 1:-1] += 0.2 * laplacian(u)
    return u


def attention(q: Any, k: Any, v: Any) -> Any:
    q, k, wide = (x.astype(np.float32) for x in (q, k, v))
    weights = softmax(q @ k.swapaxes(-1, -2) * HEAD**-0.5).astype(v.dtype)
    return (weights.astype(np.float32) @ wide).astype(v.dtype)


def with_nibbles(x: Any, packed: Any, scales: Any) -> Any:
    fields = np.stack([packed & 15, packed >> 4], -1).astype(scales.dtype) - 8
    weights = fields.reshape(*scales.shape, GROUP) * scales[..., None]
    return x @ weights.reshape(len(packed), -1).T


def _nibbles_in_torch(x: Any, packed: Any, scales: Any) -> Any:
    fields = _torch().stack([packed & 15, packed >> 4], -1).to(scales.dtype) - 8
    weights = fields.reshape(*scales.shape, GROUP) * scales[..., None]
    return x @ weights.reshape(len(packed), -1).T


def _nibbles(rows: tuple[int, ...], n: int) -> Arrays:
    groups = -(-n // GROUP)
    x, scales = halves((*rows, groups * GROUP), (n, groups))
    return x, *random(np.uint8, (n, groups * GROUP // 2)), scales


def _top_p_by_sorting(logits: Any) -> Any:
    weights, tokens = logits.softmax(-1).sort(descending=True)
    weights = weights * (weights.cumsum(-1) - weights < TOP_P)
    return tokens.gather(1, weights.multinomial(1))[:, 0]


def _matmul(dtype: Any, target: float | None, tolerance: float, function: Any = product) -> Case:
    def inputs(n: int) -> Arrays:
        return random(dtype, (n, n), (n, n))

    return Case(function, inputs, function, "cuBLAS", "cuBLAS", target, tolerance)


_HALF = 4e-3
_versus_cublas = partial(Case, library="cuBLAS", yardstick="cuBLAS", target=None)
_versus_pytorch = partial(Case, yardstick="PyTorch", target=None)
CASES = {
    "float16 matmul": _matmul(np.float16, 0.6, _HALF),
    "float32 matmul": _matmul(np.float32, 0.8, 1e-4),
    "softmax": Case(softmax, lambda n: floats((8 * n, n // 2)), lambda x: x.softmax(-1)),
    "top-p sampling": Sampling(
        softmax,
        lambda n: floats((n // 32 + 1, 32 * n)),
        _top_p_by_sorting,
        "PyTorch",
        "PyTorch",
        10,
    ),
    "GEMV": Case(product, lambda n: floats((2 * n, 2 * n), (2 * n,)), product, "cuBLAS"),
    "sum": Case(lambda x: (x * x).sum(), lambda n: floats((4 * n * n,)), lambda x: x @ x, "cuBLAS"),
    "RMS norm": Case(
        rms_norm,
        lambda n: floats((8 * n, n // 2), (n // 2,)),
        lambda x, w: _torch().nn.functional.rms_norm(x, w.shape, w, 1e-5),
    ),
    "transpose": Case(
        lambda x: x.T.copy(), lambda n: floats((2 * n, 2 * n)), lambda x: x.T.contiguous()
    ),
    "stencil": Case(laplacian, lambda n: floats((2 * n, 2 * n)), laplacian),
    "gated activation": Case(
        lambda x, z: x / (1 + np.exp(-x)) * z,
        lambda n: floats((4 * n * n,), (4 * n * n,)),
        lambda x, z: _torch().nn.functional.silu(x) * z,
    ),
    "transposed GEMV": Case(product, lambda n: floats((2 * n,), (2 * n, 2 * n)), product, "cuBLAS"),
    "attention": _versus_pytorch(
        attention,
        lambda n: halves(*[(n // 512 + 1, n, HEAD)] * 3),
        lambda *x: _torch().nn.functional.scaled_dot_product_attention(*(y[None] for y in x))[0],
        tolerance=_HALF,
    ),
    "bfloat16 matmul, transposed": _matmul("bfloat16", None, 8 * _HALF, transposed_product),
    "int8 matmul": _versus_cublas(
        byte_product,
        lambda n: random(np.int8, (n, n), (n, n)),
        lambda a, b: _torch()._int_mm(a, b.T),
        tolerance=0,
        reference=transposed_product,
    ),
    "deep float16 matmul": _versus_cublas(
        transposed_product,
        lambda n: halves((n // 32 + 8, 16 * n), (n // 32 + 8, 16 * n)),
        transposed_product,
        tolerance=_HALF,
    ),
    "4-bit matmul": _versus_pytorch(
        with_nibbles, lambda n: _nibbles((64,), n), _nibbles_in_torch, tolerance=_HALF
    ),
    "4-bit GEMV": Case(
        with_nibbles, lambda n: _nibbles((), 3 * n), _nibbles_in_torch, tolerance=_HALF
    ),
    "heat steps": _versus_pytorch(heat, lambda n: floats((n // 8 + 4, n // 8 + 4)), heat),
}
"""Those with a target come first, in case time runs out."""
