"""The fused NumPy workloads as Numba's users write them: explicit loops, with rows in parallel.

Each takes float32 arrays and returns new ones. A Python literal would make the arithmetic float64.
"""

from __future__ import annotations

import math
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np
from numba import njit, prange
from numpy import float32

from benchmarks.loops.peers import NUMBA_OPTIONS
from benchmarks.numpy_functions import EPSILON, Functions, named

_TILE = 32


@njit(**NUMBA_OPTIONS, inline="always")
def _sigmoid(x: Any) -> Any:
    return float32(1) / (float32(1) + math.exp(-x))


@njit(**NUMBA_OPTIONS, inline="always")
def _tanh(x: Any) -> Any:
    """The C library's `tanhf` takes several times as long as its `expf`."""
    return float32(2) * _sigmoid(float32(2) * x) - float32(1)


def bias_gelu(x: Any, bias: Any) -> Any:
    out = np.empty_like(x)
    for i in prange(x.shape[0]):
        for j in range(x.shape[1]):
            y = x[i, j] + bias[j]
            inner = float32(0.7978845608028654) * (y + float32(0.044715) * y * y * y)
            out[i, j] = y * _sigmoid(float32(2) * inner)
    return out


def gated_silu(x: Any) -> Any:
    n, m = x.shape[0], x.shape[1] // 2
    out = np.empty((n, m), x.dtype)
    for i in prange(n):
        gate, value = x[i, :m], x[i, m:]
        for j in range(m):
            out[i, j] = gate[j] * _sigmoid(gate[j]) * value[j]
    return out


def lstm_cell(gates: Any, cell: Any) -> Any:
    n, m = cell.shape
    hidden, new_cell = np.empty_like(cell), np.empty_like(cell)
    for i in prange(n):
        remember, forget = gates[i, :m], gates[i, m : 2 * m]
        new, output = gates[i, 2 * m : 3 * m], gates[i, 3 * m :]
        for j in range(m):
            state = _sigmoid(forget[j]) * cell[i, j] + _sigmoid(remember[j]) * _tanh(new[j])
            new_cell[i, j] = state
            hidden[i, j] = _sigmoid(output[j]) * _tanh(state)
    return hidden, new_cell


def softmax(x: Any) -> Any:
    out, m = np.empty_like(x), x.shape[1]
    for i in prange(x.shape[0]):
        top, total = x[i, 0], float32(0)
        for j in range(m):
            top = max(top, x[i, j])
        for j in range(m):
            e = math.exp(x[i, j] - top)
            out[i, j] = e
            total += e
        scale = float32(1) / total
        for j in range(m):
            out[i, j] *= scale
    return out


def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    out, m = np.empty_like(x), x.shape[1]
    for i in prange(x.shape[0]):
        total, squares = float32(0), float32(0)
        for j in range(m):
            total += x[i, j]
        mean = total / float32(m)
        for j in range(m):
            squares += (x[i, j] - mean) * (x[i, j] - mean)
        scale = float32(1) / math.sqrt(squares / float32(m) + float32(EPSILON))
        for j in range(m):
            out[i, j] = (x[i, j] - mean) * scale * weight[j] + bias[j]
    return out


def rms_norm(x: Any, weight: Any) -> Any:
    out, m = np.empty_like(x), x.shape[1]
    for i in prange(x.shape[0]):
        squares = float32(0)
        for j in range(m):
            squares += x[i, j] * x[i, j]
        scale = float32(1) / math.sqrt(squares / float32(m) + float32(EPSILON))
        for j in range(m):
            out[i, j] = x[i, j] * scale * weight[j]
    return out


def blur(x: Any) -> Any:
    """With one product for all the divisions, the first stage is not worth keeping."""
    n, m = x.shape[0] - 2, x.shape[1] - 2
    out, ninth = np.empty((n, m), x.dtype), float32(1 / 9)
    for i in prange(n):
        above, level, below = x[i], x[i + 1], x[i + 2]
        for j in range(m):
            first = above[j] + above[j + 1] + above[j + 2]
            second = level[j] + level[j + 1] + level[j + 2]
            third = below[j] + below[j + 1] + below[j + 2]
            out[i, j] = (first + second + third) * ninth
    return out


def symmetrise(a: Any) -> Any:
    out, n = np.empty_like(a), a.shape[0]
    for strip in prange((n + _TILE - 1) // _TILE):
        top = strip * _TILE
        for left in range(0, n, _TILE):
            for i in range(top, min(top + _TILE, n)):
                row, column = a[i, left : left + _TILE], a[left : left + _TILE, i]
                result = out[i, left : left + _TILE]
                for j in range(len(result)):
                    result[j] = row[j] + column[j]
    return out


def gemv(a: Any, x: Any) -> Any:
    out = np.empty(a.shape[0], a.dtype)
    for i in prange(a.shape[0]):
        total = float32(0)
        for j in range(a.shape[1]):
            total += a[i, j] * x[j]
        out[i] = total
    return out


def laplacian(u: Any) -> Any:
    out = np.empty((u.shape[0] - 2, u.shape[1] - 2), u.dtype)
    for i in prange(out.shape[0]):
        above, level, below = u[i], u[i + 1], u[i + 2]
        for j in range(out.shape[1]):
            around = above[j + 1] + below[j + 1] + level[j] + level[j + 2]
            out[i, j] = around - float32(4) * level[j + 1]
    return out


@njit(**NUMBA_OPTIONS)
def _linear(x: Any, weight: Any, bias: Any) -> Any:
    out = np.empty((x.shape[0], len(bias)), x.dtype)
    for i in range(x.shape[0]):
        row = out[i]
        row[:] = bias
        for k in range(x.shape[1]):
            factor = x[i, k]
            for j in range(len(row)):
                row[j] += factor * weight[k, j]
    return out


def perceptron(x: Any, w0: Any, b0: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
    hidden = np.maximum(_linear(x, w0, b0), float32(0))
    return _linear(np.maximum(_linear(hidden, w1, b1), float32(0)), w2, b2)


_FUNCTIONS: Functions = named(
    bias_gelu, gated_silu, lstm_cell, softmax, layer_norm, rms_norm, blur, symmetrise, gemv
) | {"Laplacian": laplacian, "perceptron": perceptron}


@cache
def compiled(name: str, parallel: bool) -> Any:
    """In a serial function `prange` is `range`."""
    function = FunctionType(_FUNCTIONS[name].__code__, globals())
    # Numba's cache tells functions apart by name, and not by their options.
    function.__qualname__ += "_parallel" if parallel else "_serial"
    return njit(function, parallel=parallel, cache=True, **NUMBA_OPTIONS)
