"""NumPy's functions that take a loop. The loops are plain Python, compiled like a user's."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from polyfuse.imperative.values.arrays import as_array, copied
from polyfuse.imperative.values.builder import Unsupported, builder, raises
from polyfuse.imperative.values.kinds import beyond_native, truth
from polyfuse.imperative.values.symbolic import (
    HANDLERS,
    Array,
    as_number,
    handles,
    is_number,
    supported,
)
from polyfuse.tracing.decompositions.primitives import deliver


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


def with_partial_windows(inside: Any, a: Any, v: Any, before: int, after: int) -> Any:
    """The ends of a correlation. Padding with zeros would make NaN of an infinite weight."""
    result, width = np.zeros(before + len(inside) + after, inside.dtype), len(v)
    result[before : before + len(inside)] = inside
    for i in range(before):
        for k in range(before - i, width):
            result[i] += a[i + k - before] * v[k]
    for i in range(after):
        for k in range(width - 1 - i):
            result[before + len(inside) + i] += a[len(inside) + i + k] * v[k]
    return result


def by_horners_rule(coefficients: Any, points: Any, dtype: Any) -> Any:
    result = np.zeros(len(points), dtype)
    for each in coefficients:
        result[:] = result * points + each
    return result


def repeated(values: Any, counts: Any) -> Any:
    """Along the first axis."""
    if np.any(counts < 0):
        raise ValueError("repeats may not contain negative values.")
    result, filled = np.empty((int(counts.sum()), *values.shape[1:]), values.dtype), 0
    for i in range(len(values)):
        for _ in range(counts[i]):
            result[filled] = values[i]
            filled += 1
    return result


def _greatest_common_divisor(a: int, b: int) -> int:
    while b:
        a, b = b, a % b
    return a


@handles(math.gcd)
def _gcd(a: Any, b: Any) -> Any:
    return run(_greatest_common_divisor, *(abs(HANDLERS[operator.index](x)) for x in (a, b)))


def _integer_root(n: int) -> int:
    if n < 0:
        raise ValueError("isqrt() argument must be nonnegative")
    root = int(math.sqrt(n))
    # Rounding n to a float may carry it up to the next square.
    return root - 1 if root and root > n // root else root


def bit_length(n: int) -> int:
    length = 0
    while n >> length:
        length += 1
    return length


handles(math.isqrt)(lambda n: run(_integer_root, HANDLERS[operator.index](n)))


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
def _accumulate(ufunc: Any, array: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
    array = as_array(array)
    dtype = supported(ufunc.accumulate(np.ones(1, array.dtype), dtype=dtype).dtype)
    if out is not None and out.dtype != dtype:
        raise Unsupported("it accumulates into an array of another dtype")
    values = array if array.dtype == dtype else copied(array, dtype)
    axis = normalize_axis_index(axis, array.ndim)
    result = np.empty_like(values)
    if 0 < axis == array.ndim - 1:
        run(_scanned_rows, ufunc, values, result)
    else:
        run(_scanned, ufunc, np.moveaxis(values, axis, 0), np.moveaxis(result, axis, 0))
    return deliver(result, out)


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


def _even_edges(values: Any, count: Any, ends: Any, real: Any, dtype: Any) -> Any:
    """They are computed as `real`, and kept as `dtype`."""
    if ends is None:
        low, high = (real(values.min()), real(values.max())) if values.size else (real(0), real(1))
    else:
        low, high = real(ends[0]), real(ends[1])
    if count < 1 or not (low <= high and np.isfinite(low) and np.isfinite(high)):
        raise ValueError("a histogram needs at least one bin, and a finite range")
    if low == high:
        low, high = low - 0.5, high + 0.5
    edges = np.linspace(low, high, count + 1).astype(dtype)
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
        if a.dtype.kind not in "iuf":
            raise Unsupported(f"it makes even bins of {a.dtype}")
        ends = [a.dtype.type(0)] if range is None else [as_number(x).kind(0) for x in range]
        real, dtype = (np.result_type(1.0, *given) for given in (ends, [*ends, a.dtype.type(0)]))
        edges, count = run(_even_edges, values, bins, range, real.type, dtype), _even_bins
    else:
        edges, count = copied(as_array(bins)), _given_bins
        _require(np.all(edges[:-1] <= edges[1:]), "`bins` must increase monotonically")
        builder().require(truth(edges.size > 1), beyond_native("a histogram has no bins"))
    result = HANDLERS[np.zeros](edges.size - 1, np.int64 if weights is None else np.float64)
    run(count, values, _weights_for(a, weights), edges, result)
    result = result.astype(own, copy=False)
    return (result / np.diff(edges).astype(float) / np.sum(result) if density else result), edges
