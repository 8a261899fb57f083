"""NumPy's functions in terms of others, where the tracer has none or needs another form."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from polyfuse.imperative.ir.expressions import all_of, compare
from polyfuse.imperative.ops import loops
from polyfuse.imperative.ops.creation import counting
from polyfuse.imperative.values.arrays import as_array, broadcast, common_shape, copied
from polyfuse.imperative.values.builder import Unsupported, builder, raises
from polyfuse.imperative.values.kinds import beyond_native, truth
from polyfuse.imperative.values.symbolic import HANDLERS, Array, as_index, handles, is_number
from polyfuse.tracing.decompositions.reductions import axes_of, mean_type, squared


def on_arrays(*functions: Any, count: int = 1) -> Any:
    """Register a handler whose first `count` arguments become arrays."""

    def register(handler: Any) -> Any:
        def converting(*args: Any, **kwargs: Any) -> Any:
            return handler(*map(as_array, args[:count]), *args[count:], **kwargs)

        handles(*functions)(converting)
        return handler

    return register


def _divided(total: Any, count: Any) -> Any:
    return np.divide(total, count).astype(total.dtype)


def _without_nan(a: Any, value: Any) -> Any:
    return np.where(np.isnan(a), value, a) if a.dtype.kind in "fc" else a


@on_arrays(np.nanmean)
def _nanmean(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    total = np.sum(_without_nan(a, 0), axis, mean_type(a), keepdims=keepdims)
    return _divided(total, np.sum(a == a, axis, keepdims=keepdims))


@on_arrays(np.nanvar)
def _nanvar(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    squares = np.where(a == a, squared(a - _nanmean(a, axis, keepdims=True)), 0)
    total = np.sum(squares, axis, keepdims=keepdims)
    count = np.sum(a == a, axis, keepdims=keepdims) - ddof
    return _divided(total, np.where(count > 0, count, np.nan))


def _ignoring_nan(function: Any, value: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
    return function(_without_nan(a, value), *args, **kwargs)


def _position_ignoring_nan(function: Any, value: float, a: Any, axis: Any = None) -> Any:
    is_found = truth(np.all(np.any(a == a, axis)))
    builder().require(is_found, raises(ValueError, "All-NaN slice encountered"))
    return function(_without_nan(a, value), axis)


on_arrays(np.nanstd)(lambda *args, **kwargs: np.sqrt(_nanvar(*args, **kwargs)))
on_arrays(np.nansum)(partial(_ignoring_nan, np.sum, 0))
on_arrays(np.nanprod)(partial(_ignoring_nan, np.prod, 1))
on_arrays(np.nancumsum)(partial(_ignoring_nan, np.cumsum, 0))
on_arrays(np.nancumprod)(partial(_ignoring_nan, np.cumprod, 1))
on_arrays(np.nanargmax)(partial(_position_ignoring_nan, np.argmax, -np.inf))
on_arrays(np.nanargmin)(partial(_position_ignoring_nan, np.argmin, np.inf))
on_arrays(np.nanmax)(lambda a, axis=None, **options: np.fmax.reduce(a, axis, **options))
on_arrays(np.nanmin)(lambda a, axis=None, **options: np.fmin.reduce(a, axis, **options))
on_arrays(np.outer, count=2)(lambda a, b: np.ravel(a)[:, None] * np.ravel(b))
on_arrays(np.vdot, count=2)(lambda a, b: np.conj(np.ravel(a)) @ np.ravel(b))
on_arrays(np.inner, count=2)(lambda a, b: np.tensordot(a, b, (-1, -1))[()])
on_arrays(np.angle)(lambda z: np.arctan2(np.imag(z), np.real(z)))
on_arrays(np.flatnonzero)(lambda a: np.nonzero(np.ravel(a))[0])
on_arrays(np.argwhere)(lambda a: np.stack(np.nonzero(a)).T)


@on_arrays(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@on_arrays(np.cov)
def _cov(m: Any, y: Any = None, rowvar: Any = True, bias: Any = False, ddof: Any = None) -> Any:
    given = [m] if y is None else [m, as_array(y)]
    if any(each.ndim > 2 for each in given):
        raise ValueError("m has more than 2 dimensions")
    rows: list[Any] = [x.T if x.ndim == 2 and not rowvar else np.atleast_2d(x) for x in given]
    if not rowvar and not all(builder().assumes(x.extents[1] - 2) for x in rows):
        raise Unsupported("it takes the covariance of what may be one observation")
    x = rows[0] if y is None else np.concatenate(rows)
    x = x.astype(np.result_type(x.dtype, np.float64), copy=False)
    x = x - np.mean(x, 1, keepdims=True)
    count = HANDLERS[max](x.shape[1] - ((not bias) if ddof is None else ddof), 0)
    gram = np.dot(x, np.conj(x.T)) if x.dtype.kind == "c" else loops.run(loops.gram_matrix, x)
    return np.squeeze(gram * HANDLERS[np.ufunc](np.divide, "__call__", 1, count))


@on_arrays(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: Any = True) -> Any:
    c = _cov(x, y, rowvar)
    if c.dtype.kind == "c" or not c.ndim:
        raise Unsupported("it takes the correlation of complex numbers, or of one variable")
    spread = np.sqrt(np.diagonal(c))
    return np.clip(c / spread[:, None] / spread, -1, 1)


@on_arrays(np.isclose, count=2)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    b = b.astype(mean_type(b), copy=False)
    return (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)


@handles(np.allclose)
def _allclose(*args: Any, **kwargs: Any) -> Any:
    return HANDLERS[bool](np.all(HANDLERS[np.isclose](*args, **kwargs)))


@on_arrays(np.cross, count=2)
def _cross(a: Any, b: Any) -> Any:
    if not all(builder().equal(x.extents[-1], 3) for x in (a, b)):
        raise Unsupported("it takes a cross product of vectors whose length may not be 3")
    pairs = ((1, 2), (2, 0), (0, 1))
    return np.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in pairs], -1)


@on_arrays(np.diag)
def _diag(v: Any, k: Any = 0) -> Any:
    if v.ndim == 2:
        return np.diagonal(v, k)
    if v.ndim != 1:
        raise ValueError("Input must be 1- or 2-d.")
    result = HANDLERS[np.zeros]((v.size + abs(k),) * 2, v.dtype)
    _fill_diagonal(result, v, k)
    return result


def _fill_diagonal(a: Any, val: Any, k: Any) -> None:
    diagonal: Any = np.diagonal(a, k)
    diagonal.is_writable = a.is_writable
    diagonal[...] = val


@handles(np.fill_diagonal)
def _fill_main_diagonal(a: Any, val: Any) -> None:
    if a.ndim != 2:
        raise Unsupported("it fills the diagonal of an array that is not a matrix")
    if not is_number(val):
        val, length = np.ravel(as_array(val)), np.diagonal(a).size
        builder().require(truth(val.size >= length), beyond_native("a diagonal repeats its values"))
        val = val[:length]
    _fill_diagonal(a, val, 0)


@on_arrays(np.take)
def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    a = np.ravel(a) if axis is None else a
    before = [slice(None)] * normalize_axis_index(axis or 0, a.ndim)
    if not np.can_cast((indices := as_array(indices)).dtype, np.int64, "same_kind"):
        raise Unsupported("it takes elements at indices that are not integers")
    return a[(*before, indices.astype(np.int64, copy=False))]


@on_arrays(np.gradient)
def _gradient(f: Any, *spacings: Any, axis: Any = None) -> Any:
    axes = axes_of(f, axis)
    steps = [*spacings] * (len(axes) if len(spacings) == 1 else 1) or [1.0] * len(axes)
    is_long = builder().assumes(*(f.extents[n] - 2 for n in axes))
    if not (is_long and all(map(is_number, steps))) or f.dtype == bool:
        raise Unsupported("it takes a gradient on an uneven grid, or of what may be too short")
    f = f.astype(mean_type(f), copy=False)
    results = [np.empty_like(f) for _ in axes]
    for n, step, result in zip(axes, steps, results, strict=True):
        x, slope = np.moveaxis(f, n, 0), np.moveaxis(result, n, 0)
        slope[1:-1] = (x[2:] - x[:-2]) / (2.0 * step)
        slope[0], slope[-1] = (x[1] - x[0]) / step, (x[-1] - x[-2]) / step
    return results[0] if len(results) == 1 else tuple(results)


@on_arrays(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    if x is not None and as_array(x).ndim != 1:
        raise Unsupported("it integrates over points that are not one row")
    y, widths = np.moveaxis(y, axis, -1), dx if x is None else np.diff(as_array(x))
    if x is None and not is_number(dx):
        raise Unsupported("it integrates with an array for dx")
    return np.sum(widths * (y[..., 1:] + y[..., :-1]) / 2.0, -1)


@on_arrays(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None) -> Any:
    if weights is None:
        return np.mean(a, axis)
    w, axes = as_array(weights), axes_of(a, axis)
    lengths = a.extents if w.ndim == a.ndim else [a.extents[n] for n in axes]
    is_row = w.ndim == len(lengths) == 1
    if not (is_row or w.ndim == a.ndim) or not all(map(builder().equal, lengths, w.extents)):
        raise Unsupported("it takes an average with weights of what may be another shape")
    w = w[(..., *[None] * (a.ndim - 1 - axes[0]))][(None,) * axes[0]] if w.ndim < a.ndim else w
    dtype = np.result_type(a.dtype, w.dtype, mean_type(a))
    scale = np.sum(w, axis, dtype)
    zero = raises(ZeroDivisionError, "Weights sum to zero, can't be normalized")
    builder().require(truth(np.all(scale != 0)), zero)
    return np.sum(a.astype(dtype) * w, axis) / scale


@on_arrays(np.polyval, count=2)
def _polyval(p: Any, x: Any) -> Any:
    if p.ndim != 1 or not builder().assumes(p.extents[0] - 1):
        raise Unsupported("it evaluates what may not be a row of coefficients")
    dtype = np.result_type(p.dtype, x.dtype)
    return np.reshape(loops.run(loops.by_horners_rule, p, np.ravel(x), dtype), x.shape)[()]


@handles(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    conditions = list(map(as_array, condlist))
    if not conditions or any(each.dtype != bool for each in conditions):
        raise Unsupported("it selects by what are not arrays of bools")
    if not all(isinstance(each, Array) for each in choicelist) or not is_number(default):
        raise Unsupported("it selects among what are not arrays")
    dtype = np.result_type(*(each.dtype for each in choicelist))
    for condition, choice in zip(conditions[::-1], choicelist[::-1], strict=True):
        default = np.where(condition, choice.astype(dtype), default)
    return default


@handles(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[Array, ...]:
    arrays = list(map(as_array, args))
    shape = common_shape([array.extents for array in arrays])
    return tuple(broadcast(array, shape) for array in arrays)


@handles(np.column_stack)
def _column_stack(tup: Any) -> Any:
    return np.hstack([x if x.ndim > 1 else np.atleast_2d(x).T for x in map(as_array, tup)])


@on_arrays(np.append, count=2)
def _append(arr: Any, values: Any, axis: Any = None) -> Any:
    return np.concatenate([arr, values], axis)


@on_arrays(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    before, cuts = [slice(None)] * normalize_axis_index(axis, ary.ndim), indices_or_sections
    if not isinstance(cuts, tuple | list):
        count, length = cuts.__index__(), ary.shape[axis]
        uneven = raises(ValueError, "array split does not result in an equal division")
        builder().require(truth(length % count == 0), uneven)
        cuts = [n * (length // count) for n in range(1, count)]
    return [ary[(*before, slice(*ends))] for ends in zip([0, *cuts], [*cuts, None])]


def _pairs(value: Any, rank: int) -> list[tuple[Any, Any]]:
    """A number, a pair, or a pair for each axis."""
    rows = value if isinstance(value, tuple | list) else [value]
    rows = rows if isinstance(rows[0], tuple | list) else [rows]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise ValueError("the widths of np.pad don't fit the array")
    return [(row[0], row[-1]) for row in rows] * (rank if len(rows) == 1 else 1)


@on_arrays(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    widths, rank = _pairs(pad_width, array.ndim), array.ndim
    negative = raises(ValueError, "index can't contain negative values")
    signs = (compare("greater_equal", as_index(n), 0) for pair in widths for n in pair)
    builder().require(all_of(*signs), negative)
    result = np.empty_like(array, shape=[a + n + b for n, (a, b) in zip(array.shape, widths)])
    done = [slice(a, a + n) for n, (a, _) in zip(array.shape, widths)]
    result[tuple(done)] = array
    for axis, (ends, values) in enumerate(zip(widths, _pairs(constant_values, rank))):
        inside, done[axis] = done[axis], slice(None)
        part = np.moveaxis(result[tuple(done)], axis, 0)
        sides = values if mode == "constant" else _margins(part[inside], mode, *ends)
        part[: inside.start], part[inside.stop :] = sides
    return result


def _margins(inside: Any, mode: str, before: Any, after: Any) -> tuple[Any, Any]:
    length, skip = inside.shape[0], int(mode == "reflect")
    widest = 1 if mode == "edge" else HANDLERS[max](before, after) + skip
    builder().require(truth(widest <= length), beyond_native("a margin is wider than its array"))
    if mode == "edge":
        return inside[:1], inside[-1:]
    if mode == "wrap":
        return inside[length - before :], inside[:after]
    if mode not in ("reflect", "symmetric"):
        raise Unsupported(f"it calls numpy.pad with mode={mode!r}")
    return inside[skip : skip + before][::-1], inside[::-1][skip : skip + after]


def _position_of(function: Any, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    """One pass finds the extreme, and one its first position. Both run in vectors."""
    if axis is None:
        first = _position_of(function, np.ravel(a), 0)
        return as_array(first)[(None,) * a.ndim] if keepdims else first
    axis = normalize_axis_index(axis, a.ndim)
    positions = counting(a.extents[axis])[(..., *[None] * (a.ndim - 1 - axis))]
    is_extreme = (a == function(a, axis, keepdims=True)) | (a != a)
    return np.min(np.where(is_extreme, positions, a.shape[axis]), axis, keepdims=keepdims)


on_arrays(np.argmax)(partial(_position_of, np.max))
on_arrays(np.argmin)(partial(_position_of, np.min))


@on_arrays(np.correlate, count=2)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    if a.ndim != 1 or v.ndim != 1:
        raise ValueError("object too deep for desired array")
    if builder().assumes(a.extents[0] - v.extents[0]):
        return _slid(a, _conjugated(v), mode)
    if builder().assumes(v.extents[0] - a.extents[0]):
        return copied(_slid(_conjugated(v), a, mode)[::-1])
    raise Unsupported("it correlates two arrays, and which is longer depends on the data")


def _conjugated(v: Any) -> Any:
    return np.conj(v) if v.dtype.kind == "c" else v


def _slid(a: Any, v: Any, mode: str) -> Any:
    width = v.size
    builder().require(truth(width > 0), raises(ValueError, "an array to correlate is empty"))
    inside = np.lib.stride_tricks.sliding_window_view(a, width) @ v
    if mode == "valid":
        return inside
    margins = {"full": (width - 1, width - 1), "same": (width // 2, (width - 1) // 2)}[mode]
    return loops.run(loops.with_partial_windows, inside, a, v, *margins)


@on_arrays(np.convolve, count=2)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    if a.ndim == v.ndim == 1 and not builder().assumes(a.extents[0] - v.extents[0]):
        a, v = v, a
    return _correlate(a, _conjugated(v[::-1]), mode)
