"""NumPy's functions that take a loop. The loops are plain Python, compiled like a user's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from polyfuse.imperative.values.arrays import as_array, copied
from polyfuse.imperative.values.builder import Unsupported, builder, raises
from polyfuse.imperative.values.kinds import beyond_native, truth
from polyfuse.imperative.values.symbolic import HANDLERS, Array, handles, is_number, supported


def run(function: Callable[..., Any], *args: Any) -> Any:
    """Its indices are not checked, and must not be negative."""
    build = builder()
    was_trusted, build.is_trusted = build.is_trusted, True
    try:
        return build.call(function, *args)
    finally:
        build.is_trusted = was_trusted


def packed(values: Any, mask: Any, count: int) -> Any:
    # The spare element takes what is not selected, so that there is no branch to mispredict.
    result, filled = np.empty(count + 1, values.dtype), 0
    for i in range(len(mask)):
        result[filled] = values[i]
        filled += int(mask[i])
    return result[:count]


def gram_matrix(rows: Any) -> Any:
    """`rows @ rows.T`, in half the operations."""
    result = np.empty((len(rows), len(rows)), rows.dtype)
    for i in range(len(rows)):
        result[i, : i + 1] = rows[: i + 1] @ rows[i]
    for i in range(len(rows)):
        result[i, i + 1 :] = result[i + 1 :, i]
    return result


def _scanned(ufunc: Any, values: Any, result: Any) -> None:
    if len(values):
        last = result[0] = values[0]
        for i in range(1, len(values)):
            if values.ndim == 1:
                last = result[i] = ufunc(last, values[i])
            else:
                result[i] = ufunc(result[i - 1], values[i])


def _scanned_rows(ufunc: Any, values: Any, result: Any) -> None:
    for i in range(len(values)):
        if values.ndim == 2:
            _scanned(ufunc, values[i], result[i])
        else:
            _scanned_rows(ufunc, values[i], result[i])


@handles((np.ufunc, "accumulate"))
def _accumulate(ufunc: Any, array: Any, axis: int = 0, dtype: Any = None) -> Any:
    array = as_array(array)
    dtype = supported(ufunc.accumulate(np.ones(1, array.dtype), dtype=dtype).dtype)
    values, axis = copied(array, dtype), normalize_axis_index(axis, array.ndim)
    result = np.empty_like(values)
    if 0 < axis == array.ndim - 1:
        run(_scanned_rows, ufunc, values, result)
    else:
        run(_scanned, ufunc, np.moveaxis(values, axis, 0), np.moveaxis(result, axis, 0))
    return result


def _cumulative(ufunc: Any, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    a = np.ravel(as_array(a)) if axis is None else a
    return HANDLERS[np.ufunc](ufunc, "accumulate", a, axis=axis or 0, dtype=dtype, out=out)


handles(np.cumsum)(partial(_cumulative, np.add))
handles(np.cumprod)(partial(_cumulative, np.multiply))


def _positions(mask: Any) -> Any:
    count = int(np.count_nonzero(mask))
    return [packed(np.ravel(grid), np.ravel(mask), count) for grid in np.indices(mask.shape)]


@handles(np.nonzero)
def _nonzero(a: Any) -> tuple[Array, ...]:
    return tuple(run(_positions, as_array(a) != 0))


def _places(table: Any, values: Any, is_right: bool) -> Any:
    result = np.empty(len(values), np.int64)
    for i in range(len(values)):
        low, high = 0, len(table)
        while low < high:
            middle = (low + high) >> 1
            a, b = (values[i], table[middle]) if is_right else (table[middle], values[i])
            # NaN sorts last.
            is_further = ((a < b) | ((b != b) & (a == a))) != is_right
            low, high = (middle + 1, high) if is_further else (low, middle)
        result[i] = low
    return result


@handles(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    a, v = as_array(a), as_array(v)
    if a.ndim != 1:
        raise ValueError("object too deep for desired array")
    places = run(_places, a, np.ravel(v), {"left": False, "right": True}[side])
    return np.reshape(places, v.shape)[()]


def _counted(bins: Any, weights: Any, result: Any) -> Any:
    for i in range(len(bins)):
        result[bins[i]] += 1 if weights is None else weights[i]
    return result


def _require(condition: Any, message: str) -> None:
    builder().require(truth(condition), raises(ValueError, message))


def _weights_for(values: Array, weights: Any) -> Any:
    if weights is None:
        return None
    weights = as_array(weights)
    for own, wanted in zip(weights.shape, values.shape, strict=True):
        _require(own == wanted, "weights should have the same shape as the values")
    return np.ravel(weights).astype(np.float64)


@handles(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    x = as_array(x)
    if x.ndim != 1 or not np.can_cast(x.dtype, np.int64):
        raise Unsupported("it counts what is not a list of integers")
    bins = x.astype(np.int64)
    _require(np.min(bins, initial=0) >= 0, "'list' argument must have no negative elements")
    _require(minlength >= 0, "'minlength' must not be negative")
    length = HANDLERS[max](HANDLERS[int](np.max(bins, initial=-1)) + 1, minlength)
    result = HANDLERS[np.zeros](length, np.int64 if weights is None else np.float64)
    return run(_counted, bins, _weights_for(x, weights), result)


def _even_bins(values: Any, weights: Any, edges: Any, result: Any) -> None:
    count, low = len(result), edges[0]
    high = edges[count]
    scale = count / (high - low)
    for i in range(len(values)):
        x = values[i]
        if (x >= low) & (x <= high):
            # The product may round into a neighbouring bin.
            n = min(int(np.int64((x - low) * scale)), count - 1)
            if x < edges[n]:
                n -= 1
            elif (x >= edges[n + 1]) & (n != count - 1):
                n += 1
            result[n] += 1 if weights is None else weights[i]


def _given_bins(values: Any, weights: Any, edges: Any, result: Any) -> None:
    places, count = _places(edges, values, True), len(result)
    for i in range(len(values)):
        n = places[i] - 1 - int(values[i] == edges[count])
        if (n >= 0) & (n < count):
            result[n] += 1 if weights is None else weights[i]


def _even_edges(values: Any, count: Any, ends: Any) -> Any:
    if ends is None:
        low, high = (values.min(), values.max()) if values.size else (0, 1)
    else:
        low, high = ends
    low, high = float(low), float(high)
    if count < 1 or not (low <= high and np.isfinite(low) and np.isfinite(high)):
        raise ValueError("a histogram needs at least one bin, and a finite range")
    if low == high:
        low, high = low - 0.5, high + 0.5
    edges = np.linspace(low, high, count + 1)
    if np.any(edges[:-1] >= edges[1:]):
        raise ValueError("Too many bins for data range.")
    return edges


@handles(np.histogram)
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Any, Any]:
    a = as_array(a)
    values, own = np.ravel(a), np.int64 if weights is None else as_array(weights).dtype
    if is_number(bins):
        if a.dtype != np.float64 and a.dtype.kind not in "iu":
            raise Unsupported(f"it makes even bins of {a.dtype}")
        edges, count = run(_even_edges, values, bins, range), _even_bins
    else:
        edges, count = copied(as_array(bins)), _given_bins
        _require(np.all(edges[:-1] <= edges[1:]), "`bins` must increase monotonically")
        builder().require(truth(edges.size > 1), beyond_native("a histogram has no bins"))
    result = HANDLERS[np.zeros](edges.size - 1, np.int64 if weights is None else np.float64)
    run(count, values, _weights_for(a, weights), edges, result)
    result = result.astype(own, copy=False)
    return (result / np.diff(edges).astype(float) / np.sum(result) if density else result), edges
