"""Factorisations of small matrices, where a call of LAPACK costs more than the arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from polyfuse.imperative.ops.loops import run
from polyfuse.imperative.values.arrays import as_array, broadcast, common_shape, copied
from polyfuse.imperative.values.builder import Unsupported, builder
from polyfuse.imperative.values.symbolic import HANDLERS, Array, handles

_MOST_ROWS = 16


def _size(z: Any) -> Any:
    """By which LAPACK chooses a pivot."""
    return abs(z.real) + abs(z.imag) if z.dtype.kind == "c" else abs(z)


def _eliminate(a: Any, b: Any) -> Any:
    """Make `a` upper triangular, with partial pivoting, and do the same to `b`. Returns det(a)."""
    determinant = a.dtype.type(1)
    for k in range(len(a)):
        pivot, largest = k, _size(a[k, k])
        for i in range(k + 1, len(a)):
            if _size(a[i, k]) > largest:
                pivot, largest = i, _size(a[i, k])
        if pivot != k:
            determinant = -determinant
            for rows in (a, b):
                for j in range(rows.shape[1]):
                    rows[k, j], rows[pivot, j] = rows[pivot, j], rows[k, j]
        determinant *= a[k, k]
        for i in range(k + 1, len(a)):
            factor = a[i, k] / a[k, k] if largest != 0 else a[i, k]
            for j in range(k + 1, len(a)):
                a[i, j] -= factor * a[k, j]
            for j in range(b.shape[1]):
                b[i, j] -= factor * b[k, j]
    return determinant


def _solve_in_place(matrix: Any, b: Any) -> None:
    a = matrix.copy()
    _eliminate(a, b)
    for step in range(len(a)):
        i = len(a) - 1 - step
        if a[i, i] == 0:
            raise np.linalg.LinAlgError("Singular matrix")
        for k in range(i + 1, len(a)):
            for j in range(b.shape[1]):
                b[i, j] -= a[i, k] * b[k, j]
        for j in range(b.shape[1]):
            b[i, j] /= a[i, i]


def _store_determinant(a: Any, result: Any) -> None:
    result[0] = _eliminate(a.copy(), np.empty((len(a), 0), a.dtype))


def _store_cholesky(a: Any, low: Any) -> None:
    for j in range(len(a)):
        square = a[j, j].real - np.vdot(low[j, :j], low[j, :j]).real
        if square <= 0:
            raise np.linalg.LinAlgError("Matrix is not positive definite")
        low[j, j] = np.sqrt(square)
        for i in range(j + 1, len(a)):
            low[i, j] = (a[i, j] - np.vdot(low[j, :j], low[i, :j])) / low[j, j]


def _for_each_matrix(function: Callable[..., None], a: Any, result: Any) -> None:
    if a.ndim == 2:
        function(a, result)
    else:
        for n in range(len(a)):
            _for_each_matrix(function, a[n], result[n])


def _operands(name: str, *given: Any) -> tuple[list[Any], Any]:
    """In double precision, as NumPy computes. Also the dtype of the result."""
    arrays: list[Array] = list(map(as_array, given))
    build, shape = builder(), arrays[0].extents
    if len(shape) < 2 or not build.assumes(_MOST_ROWS - shape[-1]) or not build.equal(*shape[-2:]):
        raise Unsupported(
            f"it calls numpy.linalg.{name} on what may not be square with up to {_MOST_ROWS} rows"
        )
    dtype = np.result_type(*(x.dtype if x.dtype.kind in "fc" else np.float64 for x in arrays))
    return [x.astype(np.result_type(dtype, np.float64), copy=False) for x in arrays], dtype


def _filled(function: Callable[..., None], a: Any, result: Any, dtype: Any) -> Any:
    run(_for_each_matrix, function, a, result)
    return result.astype(dtype, copy=False)


@handles(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    (a, b), dtype = _operands("solve", a, b)
    columns = b[:, None] if b.ndim == 1 else b
    if not b.ndim or not builder().equal(columns.extents[-2], a.extents[-1]):
        raise Unsupported("it solves a system whose right-hand side may have another length")
    stack = common_shape([a.extents[:-2], columns.extents[:-2]])
    a, columns = (broadcast(x, (*stack, *x.extents[-2:])) for x in (a, columns))
    result = copied(columns, order="C")
    result = _filled(_solve_in_place, a, result, dtype)
    return result[..., 0] if b.ndim == 1 else result


@handles(np.linalg.inv)
def _inv(a: Any) -> Any:
    (a,), dtype = _operands("inv", a)
    identity = np.broadcast_to(HANDLERS[np.eye](a.shape[-1], dtype=a.dtype), a.shape)
    return _filled(_solve_in_place, a, copied(identity, order="C"), dtype)


@handles(np.linalg.det)
def _det(a: Any) -> Any:
    (a,), dtype = _operands("det", a)
    result = HANDLERS[np.empty]((*a.shape[:-2], 1), a.dtype)
    return _filled(_store_determinant, a, result, dtype)[..., 0][()]


@handles(np.linalg.cholesky)
def _cholesky(a: Any) -> Any:
    (a,), dtype = _operands("cholesky", a)
    return _filled(_store_cholesky, a, HANDLERS[np.zeros](a.shape, a.dtype), dtype)
