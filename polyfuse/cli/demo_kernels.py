"""The demo's three computations, each as plain loops and as NumPy code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import polyfuse as pf

DOMAIN = "{[i,j]: 0<=i<n and 0<=j<m}"


@dataclass(frozen=True)
class Example:
    name: str
    loops: str
    with_numpy: Callable[..., Any]
    vectors: tuple[str, ...] = ()
    """The inputs beside the matrix `x`. Each has one value per column."""

    def kernel(self) -> pf.Kernel:
        kernel = pf.make_kernel(DOMAIN, self.loops, name=self.name)
        return pf.add_dtypes(kernel, dict.fromkeys(("x", *self.vectors), np.float32))

    def arguments(self, rows: int, columns: int) -> dict[str, Any]:
        shapes = {"x": (rows, columns), **dict.fromkeys(self.vectors, (columns,))}
        normal = np.random.default_rng(0).standard_normal
        return {name: normal(shape, np.float32) for name, shape in shapes.items()}


def _bias_gelu(x: Any, bias: Any) -> Any:
    t = x + bias
    return 0.5 * t * (1 + np.tanh(0.7978845608028654 * (t + 0.044715 * t * t * t)))


def _softmax(x: Any) -> Any:
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def _layer_norm(x: Any, gain: Any, bias: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return centred / np.sqrt(variance + 1e-5) * gain + bias


EXAMPLES = (
    Example(
        "bias_gelu",
        """
        for i, j
            <> t = x[i,j] + bias[j]
            y[i,j] = 0.5*t*(1 + tanh(0.7978845608028654*(t + 0.044715*t*t*t)))
        end
        """,
        _bias_gelu,
        ("bias",),
    ),
    Example(
        "softmax",
        """
        for i
            <> top = max(j, x[i,j])
            <> total = sum(j, exp(x[i,j] - top))
            y[i,j] = exp(x[i,j] - top) / total
        end
        """,
        _softmax,
    ),
    Example(
        "layer_norm",
        """
        for i
            <> mean = sum(j, x[i,j]) / m
            <> variance = sum(j, (x[i,j] - mean)**2) / m
            <> scale = 1 / sqrt(variance + 1e-5)
            y[i,j] = (x[i,j] - mean)*scale*gain[j] + bias[j]
        end
        """,
        _layer_norm,
        ("gain", "bias"),
    ),
)
