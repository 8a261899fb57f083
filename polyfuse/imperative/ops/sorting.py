"""Sorting and medians of short rows, and interpolation. Long rows are left to NumPy's own sort."""

from __future__ import annotations

from typing import Any

import numpy as np

from polyfuse.imperative.ops.loops import run
from polyfuse.imperative.values.arrays import as_array, copied
from polyfuse.imperative.values.builder import Unsupported, builder, raises
from polyfuse.imperative.values.kinds import truth
from polyfuse.imperative.values.symbolic import HANDLERS, handles, number

_LONGEST_SORTED, _LONGEST_FOR_A_MEDIAN = 64, 256
"""The work is quadratic. Up to here it takes less than a call of NumPy's function."""


def _precedes(a: Any, b: Any) -> Any:
    """NaN sorts last."""
    return (a < b) | ((b != b) & (a == a))


def _sort_rows(a: Any, result: Any, gives_indices: bool) -> None:
    """An element's rank is a count, which has no branch to mispredict. It is stable."""
    for i in range(len(a)):
        if a.ndim > 1:
            _sort_rows(a[i], result[i], gives_indices)
        else:
            is_before = np.where(np.arange(len(a)) < i, ~_precedes(a[i], a), _precedes(a, a[i]))
            result[is_before.sum()] = i if gives_indices else a[i]


def _sorted(a: Any, axis: Any, longest: int, *, gives_indices: bool = False) -> Any:
    """The sorted axis comes last."""
    a = copied(np.ravel(a) if axis is None else np.moveaxis(a, axis, -1), order="C")
    if a.dtype.kind == "c":
        raise Unsupported("it sorts complex numbers")
    if not builder().assumes(a.extents[-1] - 1, longest - a.extents[-1]):
        raise Unsupported(f"it sorts what may have no elements, or more than {longest}")
    result = np.empty_like(a, np.int64 if gives_indices else None)
    run(_sort_rows, a, result, gives_indices)
    return result


def _with_axis_back(rows: Any, a: Any, axis: Any, order: str) -> Any:
    result = np.empty_like(rows if axis is None else a, rows.dtype, order)  # type: ignore[call-overload]
    result[...] = np.moveaxis(rows, -1, axis or 0)
    return result


@handles(np.sort)
def _sort(a: Any, axis: Any = -1) -> Any:
    a = as_array(a)
    return _with_axis_back(_sorted(a, axis, _LONGEST_SORTED), a, axis, "K")


@handles(np.argsort)
def _argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    if (kind, stable) not in (("stable", None), (None, True)):
        raise Unsupported("the order of ties in numpy.argsort is NumPy's own, unless it is stable")
    a = as_array(a)
    return _with_axis_back(_sorted(a, axis, _LONGEST_SORTED, gives_indices=True), a, axis, "C")


@handles(np.median)
def _median(a: Any, axis: Any = None) -> Any:
    if isinstance(axis, tuple | list):
        raise Unsupported("it takes a median over several axes")
    rows = _sorted(as_array(a), axis, longest := _LONGEST_FOR_A_MEDIAN)
    count, last = number(builder().let(rows.extents[-1], "count", (1, longest)), int), rows[..., -1]
    middle = np.mean(rows[..., (count - 1) // 2 : count // 2 + 1], -1)
    return np.where(last != last, middle.dtype.type(np.nan), middle)[()]


def _interval(x: float, xp: Any, scale: float) -> int:
    """The last point that is not beyond `x`. On an even grid, the first guess is right."""
    low, high = 0, len(xp) - 1
    guess = max(min(int(np.int64((x - xp[0]) * scale)), high - 1), 0)
    if (xp[guess] <= x) & (x < xp[guess + 1]):
        return guess
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if xp[middle] <= x else (low, middle)
    return low


def _interpolated(points: Any, xp: Any, fp: Any, left: Any, right: Any) -> Any:
    result, last = np.empty(len(points)), len(xp) - 1
    scale = last / (xp[last] - xp[0])
    for i in range(len(points)):
        y = x = points[i]
        if x > xp[last]:
            y = right
        elif x < xp[0]:
            y = left
        elif x == xp[last]:
            y = fp[last]
        elif x == x:
            j = _interval(x, xp, scale)
            slope = (fp[j + 1] - fp[j]) / (xp[j + 1] - xp[j])
            y = fp[j] if x == xp[j] else slope * (x - xp[j]) + fp[j]
            if y != y and x != xp[j]:
                # Beside an infinite value, NumPy tries the other end.
                y = slope * (x - xp[j + 1]) + fp[j + 1]
                y = fp[j] if y != y and fp[j] == fp[j + 1] else y
        result[i] = y
    return result


@handles(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    given = list(map(as_array, (x, xp, fp)))
    if any(each.dtype.kind == "c" for each in given):
        raise Unsupported("it interpolates complex numbers")
    x, xp, fp = (each.astype(np.float64, copy=False) for each in given)
    if xp.ndim != 1 or fp.ndim != 1 or not builder().assumes(xp.extents[0] - 2):
        raise Unsupported("it interpolates in what may not be a row of several points")
    unequal = raises(ValueError, "fp and xp are not of the same length.")
    builder().require(truth(xp.size == fp.size), unequal)
    ends = (fp[n] if y is None else HANDLERS[np.float64](y) for n, y in ((0, left), (-1, right)))
    return np.reshape(run(_interpolated, np.ravel(x), xp, fp, *ends), x.shape)[()]
