"""The functions that make new arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from polyfuse.imperative.ir.expressions import INDEX, Expr, all_of, compare
from polyfuse.imperative.ops.indexing import sign_of, trip_count
from polyfuse.imperative.values.arrays import (
    as_array,
    broadcast_to,
    copied,
    empty,
    fill,
    order_of,
    require_shapes,
    tabulated,
)
from polyfuse.imperative.values.builder import Unsupported, builder, raises
from polyfuse.imperative.values.kinds import as_dtype
from polyfuse.imperative.values.symbolic import (
    HANDLERS,
    Array,
    Shape,
    as_index,
    as_number,
    as_shape,
    handles,
    is_number,
    supported,
)

_MOST_ITEMS = 4096


def _extents(shape: Any) -> Shape:
    extents = as_shape(shape)
    negative = raises(ValueError, "negative dimensions are not allowed")
    builder().require(all_of(*(compare("greater_equal", n, 0) for n in extents)), negative)
    return extents


def _order(rank: int, order: str) -> Sequence[int]:
    return {"C": range(rank), "F": range(rank)[::-1]}[order]


@handles(np.empty)
def _empty(shape: Any, dtype: Any = None, order: str = "C") -> Array:
    extents = _extents(shape)
    return empty(extents, supported(dtype), _order(len(extents), order))


@handles(np.empty_like)
def _empty_like(a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Array:
    a = as_array(a)
    extents = a.extents if shape is None else _extents(shape)
    is_kept = order == "K" and len(extents) == a.ndim
    axes = order_of(a.ndim, a) if is_kept else _order(len(extents), order.replace("K", "C"))
    return empty(extents, a.dtype if dtype is None else supported(dtype), axes)


def _filled(result: Array, value: Any) -> Array:
    if is_number(value) and as_number(value).kinds == (int,):
        converted = as_dtype(value, result.dtype)
        fill(result, lambda at: converted)
    else:
        fill(result, broadcast_to(as_array(value), result.extents).at)
    return result


def _of_constant(make: Any, value: int, *args: Any, **kwargs: Any) -> Array:
    return _filled(make(*args, **kwargs), value)


handles(np.ndarray)(lambda shape, dtype=None: _empty(shape, dtype))
handles(np.zeros)(partial(_of_constant, _empty, 0))
handles(np.ones)(partial(_of_constant, _empty, 1))
handles(np.zeros_like)(partial(_of_constant, _empty_like, 0))
handles(np.ones_like)(partial(_of_constant, _empty_like, 1))


@handles(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Array:
    return _filled(_empty(shape, dtype or as_array(fill_value).dtype, order), fill_value)


@handles(np.full_like)
def _full_like(a: Any, fill_value: Any, *args: Any, **kwargs: Any) -> Array:
    return _filled(_empty_like(a, *args, **kwargs), fill_value)


@handles(np.array)
def _array(object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K") -> Array:
    dtype = None if dtype is None else supported(dtype)
    if isinstance(object, Array):
        is_laid_out = order in ("K", None) or (object if order == "C" else object.T).is_contiguous
        may_share = not copy and (dtype is None or dtype == object.dtype)
        if copy is False and not (may_share and is_laid_out):
            raise Unsupported("it forbids a copy that may be needed")
        if may_share and is_laid_out:
            return object
        result = copied(object, dtype, order)
        if may_share:
            builder().maybe_views.append((result.buffer, object.buffer, builder().line))
        return result
    if is_number(object):
        dtype = as_number(object).dtype if dtype is None else dtype
        value = as_dtype(object, dtype)
        return tabulated((), dtype, lambda at: value)
    if not isinstance(object, tuple | list | range) or len(object) > _MOST_ITEMS or copy is False:
        raise Unsupported(f"it makes an array of a {type(object).__name__}")
    items = [_array(item, dtype, copy=None) for item in object]
    if not items:
        return empty([0], supported(dtype))
    result = empty([len(items), *items[0].extents], np.result_type(*(x.dtype for x in items)))
    for n, item in enumerate(items):
        agree = (compare("equal", *x) for x in zip(item.extents, items[0].extents, strict=True))
        require_shapes(
            all_of(*agree), "the shapes {} and {} differ", item.extents, items[0].extents
        )
        fill(result[n, ...], item.at)
    return result if order != "F" else copied(result, order=order)


handles(np.asarray, np.asanyarray)(
    lambda a, dtype=None, order=None: _array(a, dtype, copy=None, order=order)
)
handles(np.ascontiguousarray)(
    lambda a, dtype=None: np.atleast_1d(_array(a, dtype, copy=None, order="C"))
)
handles(np.copy)(lambda a, order="K": copied(as_array(a), order=order))


def counting(length: Expr) -> Array:
    return tabulated([length], INDEX, lambda at: at[0])


@handles(np.arange)
def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    own = np.result_type(INDEX, *(as_number(each).dtype for each in (start, stop, step)))
    dtype = own if dtype is None else supported(dtype)
    if own == INDEX:
        first, last, stride = map(as_index, (start, stop, step))
        sign = sign_of(stride, "the step of arange is zero")
        length = trip_count(sign * first, sign * last, sign * stride)
        return tabulated([length], dtype, lambda at: first + stride * at[0])
    if dtype.kind != "f":
        raise Unsupported(f"it makes a range of {dtype} from floats")
    length = HANDLERS[max](HANDLERS[int](np.ceil(HANDLERS[float]((stop - start) / step))), 0)
    # NumPy takes the step from its first two elements.
    begin, second = (HANDLERS[dtype.type](each) for each in (start, start + step))
    return begin + counting(as_index(length)).astype(dtype) * (second - begin)


@handles(np.linspace)
def _linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None
) -> Any:
    real = supported(np.result_type(1.0, *(as_number(x).kind(0) for x in (start, stop))))
    if real.kind != "f":
        raise Unsupported("it calls linspace with complex ends")
    start, stop = HANDLERS[real.type](start), HANDLERS[real.type](stop)
    counts = counting(_extents(num)[0])
    parts = HANDLERS[max](HANDLERS[int](num) - endpoint, 1)
    step, places = (stop - start) / parts, counts.astype(real)
    result = np.where(step == 0, places / parts * (stop - start), places * step) + start
    result = np.where(counts == parts, stop, result) if endpoint else result
    is_integer = dtype is not None and supported(dtype).kind in "iu"
    return (np.floor(result) if is_integer else result).astype(dtype or real, copy=False)


def _band(comparison: str, N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Array:
    shape, shift = _extents((N, N if M is None else M)), as_index(k)
    return tabulated(shape, supported(dtype), lambda at: compare(comparison, at[1], at[0] + shift))


handles(np.eye)(partial(_band, "equal"))
handles(np.tri)(partial(_band, "less_equal"))
handles(np.identity)(lambda n, dtype=None: _band("equal", n, dtype=dtype))


def _open_grid(ranges: Sequence[Any]) -> list[Any]:
    rank = len(ranges)
    return [
        x[tuple(slice(None) if m == n else None for m in range(rank))] for n, x in enumerate(ranges)
    ]


@handles(np.meshgrid)
def _meshgrid(*xi: Any, indexing: str = "xy", sparse: bool = False) -> tuple[Any, ...]:
    grids = _open_grid([np.ravel(as_array(each)) for each in xi])
    if {"xy": True, "ij": False}[indexing] and len(grids) > 1:
        grids = [np.swapaxes(grid, 0, 1) for grid in grids]
    return tuple(copied(x, order="C") for x in (grids if sparse else np.broadcast_arrays(*grids)))


def _range_of(part: slice, *, is_alone: bool = False) -> Any:
    start, step = 0 if part.start is None else part.start, 1 if part.step is None else part.step
    if any(as_number(each).dtype.itemsize < 8 for each in (start, part.stop, step)):
        raise Unsupported("it makes a grid from numbers of under 64 bits")
    if as_number(step).dtype.kind == "c":
        count = HANDLERS[int](abs(step))
        return (
            counting(as_index(count)) * ((part.stop - start) / HANDLERS[max](count - 1, 1)) + start
        )
    if is_alone or all(as_number(each).dtype == INDEX for each in (start, part.stop, step)):
        return _arange(start, part.stop, step)
    count = _extents(HANDLERS[math.ceil]((part.stop - start) / step))[0]
    return counting(count).astype(np.float64) * step + start


def _grid(is_dense: bool, grid: Any, key: Any) -> Any:
    if isinstance(key, slice):
        return _range_of(key, is_alone=True)
    ranges = list(map(_range_of, key))
    dtype = np.result_type(*(each.dtype for each in ranges))
    grids = _open_grid([each.astype(dtype) for each in ranges])
    return _array(np.broadcast_arrays(*grids)) if is_dense else tuple(grids)


handles((type(np.mgrid), "__getitem__"))(partial(_grid, True))
handles((type(np.ogrid), "__getitem__"))(partial(_grid, False))
handles(np.indices)(lambda dimensions: _grid(True, None, [slice(n) for n in dimensions]))
handles(np.ix_)(lambda *args: tuple(_open_grid([_integers(as_array(each)) for each in args])))


def _integers(indices: Any) -> Any:
    return np.nonzero(indices)[0] if indices.dtype == bool else indices
