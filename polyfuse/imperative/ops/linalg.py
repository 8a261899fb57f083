"""Factorisations of small matrices, where a call of LAPACK costs more than the arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from polyfuse.imperative.ops.loops import run
from polyfuse.imperative.values.arrays import as_array, broadcast, common_shape
from polyfuse.imperative.values.builder import Unsupported, builder
from polyfuse.imperative.values.symbolic import HANDLERS, Array, handles

_MOST_ROWS, _STRIP = 64, 32
_SMALLEST, _LARGEST = 1e-300, 1e300


def _size(z: Any) -> Any:
    """By which LAPACK chooses a pivot."""
    return abs(z.real) + abs(z.imag) if z.dtype.kind == "c" else abs(z)


def _factor(a: Any, b: Any) -> Any:
    """LU in place by Crout's method, whose row swaps are made in `b` too. Returns their sign.

    `columns` has L transposed, so that each new column and row is a sum of contiguous rows.
    """
    sign, columns = 1.0, np.empty_like(a)
    for k in range(len(a)):
        columns[k, k:] = a[k:, k] - a[:k, k] @ columns[:k, k:]
        pivot, largest = k, _size(columns[k, k])
        for i in range(k + 1, len(a)):
            if _size(columns[k, i]) > largest:
                pivot, largest = i, _size(columns[k, i])
        if pivot != k:
            sign = -sign
            for rows in (a, b, columns[: k + 1].T):
                for j in range(rows.shape[1]):
                    rows[k, j], rows[pivot, j] = rows[pivot, j], rows[k, j]
        a[k, k] = diagonal = columns[k, k]
        if largest != 0:
            columns[k, k + 1 :] /= diagonal
        a[k + 1 :, k] = columns[k, k + 1 :]
        a[k, k + 1 :] -= a[k, :k] @ a[:k, k + 1 :]
    return sign


def _substitute(lu: Any, x: Any) -> None:
    for i in range(1, len(lu)):
        x[i] -= lu[i, :i] @ x[:i]
    for step in range(len(lu)):
        i = len(lu) - 1 - step
        x[i] = (x[i] - lu[i, i + 1 :] @ x[i + 1 :]) / lu[i, i]


def _substitute_whole(lu: Any, order: Any, b: Any, result: Any) -> None:
    for i in range(len(b)):
        result[i] = b[order[i]]
    _substitute(lu, result)


def _substitute_strips(lu: Any, order: Any, b: Any, result: Any) -> None:
    """A strip's totals stay in registers, and its rows in the first cache."""
    for first in range(0, b.shape[1], _STRIP):
        x, width = np.zeros((len(b), _STRIP)), min(_STRIP, b.shape[1] - first)
        for i in range(len(b)):
            for j in range(width):
                x[i, j] = b[order[i], first + j]
        _substitute(lu, x)
        for i in range(len(b)):
            for j in range(width):
                result[i, first + j] = x[i, j]


def _subtract_rows(x: Any, i: Any, factors: Any, rows: Any) -> None:
    """`x[i] -= factors @ rows`, where each row has its real parts before its imaginary parts."""
    half = _STRIP // 2
    by_real, by_imag = factors.real @ rows, factors.imag @ rows
    x[i, :half] -= by_real[:half] - by_imag[half:]
    x[i, half:] -= by_real[half:] + by_imag[:half]


def _substitute_complex_strips(lu: Any, order: Any, b: Any, result: Any) -> None:
    """With real and imaginary parts apart, the products need no shuffles."""
    half = _STRIP // 2
    for first in range(0, b.shape[1], half):
        x, width = np.zeros((len(b), _STRIP)), min(half, b.shape[1] - first)
        for i in range(len(b)):
            for j in range(width):
                z = b[order[i], first + j]
                x[i, j], x[i, half + j] = z.real, z.imag
            _subtract_rows(x, i, lu[i, :i], x[:i])
        for step in range(len(b)):
            i = len(b) - 1 - step
            _subtract_rows(x, i, lu[i, i + 1 :], x[i + 1 :])
            inverse = 1 / lu[i, i]
            for j in range(half):
                z = complex(x[i, j], x[i, half + j]) * inverse
                x[i, j], x[i, half + j] = z.real, z.imag
            for j in range(width):
                result[i, first + j] = complex(x[i, j], x[i, half + j])


def _store_solution(a: Any, b: Any, result: Any, substitute: Callable[..., None]) -> None:
    """Nothing writes to `b`, so every core can keep it cached."""
    lu, order = a.copy(), np.arange(len(a))
    _factor(lu, order[:, None])
    if np.any(np.diagonal(lu) == 0):
        raise np.linalg.LinAlgError("Singular matrix")
    substitute(lu, order, b, result)


def _store_determinant(a: Any, result: Any) -> None:
    lu = a.copy()
    sign, pivots = _factor(lu, np.empty((len(a), 0), a.dtype)), np.diagonal(lu)
    product, is_in_range = a.dtype.type(sign), True
    for pivot in pivots:
        product *= pivot
        is_in_range &= bool((_size(product) > _SMALLEST) & (_size(product) < _LARGEST))
    result[0] = product if is_in_range else _by_logarithms(a.dtype.type(sign), pivots)


def _by_logarithms(sign: Any, pivots: Any) -> Any:
    """NumPy's way, in which no partial product overflows or underflows."""
    exponent = np.float64(0)
    for pivot in pivots:
        if pivot == 0:
            return pivots.dtype.type(0)
        sign *= pivot / abs(pivot) if pivots.dtype.kind == "c" else np.sign(pivot)
        exponent += np.log(abs(pivot))
    return sign * np.exp(exponent)


def _store_cholesky(a: Any, low: Any) -> None:
    for j in range(len(a)):
        square = a[j, j].real - np.vdot(low[j, :j], low[j, :j]).real
        if square <= 0:
            raise np.linalg.LinAlgError("Matrix is not positive definite")
        low[j, j] = np.sqrt(square)
        for i in range(j + 1, len(a)):
            low[i, j] = (a[i, j] - np.vdot(low[j, :j], low[i, :j])) / low[j, j]


def _for_each_matrix(function: Callable[..., None], stacks: Any, *more: Any) -> None:
    if stacks[0].ndim == 2:
        function(*stacks, *more)
    else:
        for n in range(len(stacks[0])):
            _for_each_matrix(function, [each[n] for each in stacks], *more)


def _operands(name: str, *given: Any) -> tuple[list[Any], Any]:
    """In double precision, as NumPy computes. Also the dtype of the result."""
    arrays: list[Array] = list(map(as_array, given))
    build, shape = builder(), arrays[0].extents
    if len(shape) < 2 or not build.assumes(_MOST_ROWS - shape[-1]) or not build.equal(*shape[-2:]):
        raise Unsupported(
            f"it calls numpy.linalg.{name} on what may not be square with up to {_MOST_ROWS} rows"
        )
    build.rounds_otherwise = True
    dtype = np.result_type(*(x.dtype if x.dtype.kind in "fc" else np.float64 for x in arrays))
    return [x.astype(np.result_type(dtype, np.float64), copy=False) for x in arrays], dtype


def _filled(function: Callable[..., None], a: Any, result: Any, dtype: Any) -> Any:
    run(_for_each_matrix, function, (a, result))
    return result.astype(dtype, copy=False)


def _solved(a: Any, b: Any) -> Any:
    substitute, fewest = _substitute_strips, _STRIP // 2
    if a.dtype.kind == "c":
        substitute, fewest = _substitute_complex_strips, _STRIP // 8
    if not builder().assumes(b.extents[-1] - fewest):
        substitute = _substitute_whole
    result = HANDLERS[np.empty](b.shape, b.dtype)
    run(_for_each_matrix, _store_solution, (a, b, result), substitute)
    return result


@handles(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    (a, b), dtype = _operands("solve", a, b)
    columns = b[:, None] if b.ndim == 1 else b
    if not b.ndim or not builder().equal(columns.extents[-2], a.extents[-1]):
        raise Unsupported("it solves a system whose right-hand side may have another length")
    stack = common_shape([a.extents[:-2], columns.extents[:-2]])
    a, columns = (broadcast(x, (*stack, *x.extents[-2:])) for x in (a, columns))
    result = _solved(a, columns).astype(dtype, copy=False)
    return result[..., 0] if b.ndim == 1 else result


@handles(np.linalg.inv)
def _inv(a: Any) -> Any:
    (a,), dtype = _operands("inv", a)
    identity = np.broadcast_to(HANDLERS[np.eye](a.shape[-1], dtype=a.dtype), a.shape)
    return _solved(a, identity).astype(dtype, copy=False)


@handles(np.linalg.det)
def _det(a: Any) -> Any:
    (a,), dtype = _operands("det", a)
    result = HANDLERS[np.empty]((*a.shape[:-2], 1), a.dtype)
    return _filled(_store_determinant, a, result, dtype)[..., 0][()]


@handles(np.linalg.cholesky)
def _cholesky(a: Any) -> Any:
    (a,), dtype = _operands("cholesky", a)
    return _filled(_store_cholesky, a, HANDLERS[np.zeros](a.shape, a.dtype), dtype)
