"""Tracing the functions that make views, join arrays, or make new ones."""

from __future__ import annotations

import math
import operator
from functools import partial
from inspect import signature
from itertools import accumulate, pairwise, product
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from polyfuse.runtime.symbols import are_equal, has_symbols
from polyfuse.tracing.arrays import (
    Tracer,
    as_array,
    assign,
    handles,
    layout_like,
    result_type,
    seen,
    uninitialised,
)
from polyfuse.tracing.decompositions.primitives import OUTSIDE, deliver
from polyfuse.tracing.scalars import concrete, sized
from polyfuse.tracing.trace import Trace, supported, untraceable
from polyfuse.tracing.views import View, broadcast_shape, common_order

_VIEWS = """
    transpose matrix_transpose swapaxes moveaxis rollaxis squeeze flip rot90 split array_split
    hsplit vsplit dsplit
"""
_PAD_MODES = ("constant", "edge", "wrap", "reflect", "symmetric")
_READ_ONLY_VIEWS = (np.broadcast_to, np.diagonal, np.lib.stride_tricks.sliding_window_view)


def _view(function: Any, trace: Trace, /, *args: Any, **kwargs: Any) -> Any:
    """NumPy works out the view, on a stand-in."""
    if not args:
        args = (kwargs.pop(next(iter(signature(function).parameters))),)
    array, args = as_array(trace, args[0]), args[1:]
    if not array.ndim and function is np.flip:
        return array[()]
    is_symbolic = has_symbols(array._view, sized(args, fixing=False))
    if is_symbolic and function in _OF_SYMBOLIC_VIEWS:
        result = _OF_SYMBOLIC_VIEWS[function](function, array._view, *args, **kwargs)
    else:
        made = function(array._view.stand_in(), *concrete(args), **concrete(kwargs))
        result = [*map(View.of_stand_in, made)] if type(made) is list else View.of_stand_in(made)
    is_writable = function not in _READ_ONLY_VIEWS
    if isinstance(result, list):
        return [seen(array, part) for part in result]
    if array._is_scalar and not result.shape and is_writable:
        return array
    return seen(array, result, is_writable=is_writable)


def _with_axes_moved(function: Any, view: View, *args: Any, **kwargs: Any) -> View:
    """On a stand-in whose strides number the axes."""
    numbered = View.of(
        [2 if length > 1 else length for length in view.shape], range(1, len(view.shape) + 1)
    )
    moved = View.of_stand_in(function(numbered.stand_in(), *concrete(args), **concrete(kwargs)))
    axes = [(view.shape[n - 1], view.strides[n - 1]) if n else (1, 0) for n in moved.strides]
    shape = [length if view.size else own for (length, _), own in zip(axes, moved.shape)]
    return View.of(shape, [stride for _, stride in axes], view.offset)


def _split(function: Any, view: View, indices_or_sections: Any, axis: Any = 0) -> list[View]:
    before = [slice(None)] * normalize_axis_index(concrete(axis), len(view.shape))
    parts = function(np.arange(int(view.shape[len(before)])), concrete(indices_or_sections))
    cuts = (slice(part[0], part[-1] + 1) if part.size else slice(0) for part in parts)
    return [view.indexed((*before, cut, ...)) for cut in cuts]


def _broadcast(function: Any, view: View, shape: Any) -> View:
    shape = as_shape(shape)
    if broadcast_shape([shape, view.shape]) != shape or min(shape, default=0) < 0:
        raise ValueError(f"can't broadcast an array of shape {view.shape} to {shape}")
    return View.of(shape, (0,) * (len(shape) - len(view.shape)) + view.strides, view.offset)


def as_shape(shape: Any) -> tuple[Any, ...]:
    lengths = sized(tuple(shape) if isinstance(shape, tuple | list) else (shape,))
    return tuple(length if has_symbols(length) else operator.index(length) for length in lengths)


_OF_SYMBOLIC_VIEWS: dict[Any, Any] = {
    **dict.fromkeys((getattr(np, name) for name in _VIEWS.split()[:6]), _with_axes_moved),
    **dict.fromkeys((np.split, np.array_split), _split),
    np.broadcast_to: _broadcast,
}


for _function in (*(getattr(np, name) for name in _VIEWS.split()), *_READ_ONLY_VIEWS):
    handles(_function)(partial(_view, _function))


def _shaped_like(array: Tracer) -> Any:
    """A NumPy array of the same shape, which takes no memory."""
    return np.broadcast_to(False, array._view.shape)


def _new_shape(a: Tracer, shape: Any) -> tuple[Any, ...]:
    if not has_symbols(a._view.shape, sized(shape, fixing=False)):
        return _shaped_like(a).reshape(concrete(shape)).shape
    shape, size = as_shape(shape), a._view.size
    known = [length for length in shape if length >= 0]
    shape = tuple(length if length >= 0 else size // math.prod(known) for length in shape)
    if len(known) < len(shape) - 1 or not are_equal(math.prod(shape), size):
        raise ValueError(f"cannot reshape array of size {size} into shape {shape}")
    return View.dense(shape).shape


@handles(np.reshape)
def _reshape(trace: Trace, a: Any, shape: Any, order: Any = "C", *, copy: Any = None) -> Any:
    if order not in ("C", "F"):
        raise untraceable(f"a reshape in order {order!r}", 'Use "C" or "F".')
    shape = _new_shape(a, shape)
    if order == "F":
        return _reshape(trace, a.T, shape[::-1], copy=copy).T
    if a._is_scalar and not shape:
        return a
    view = None if copy else a._view.reshaped(shape)
    if view is None and copy is False:
        raise ValueError("Unable to avoid creating a copy while reshaping.")
    return seen(a.copy(), View.dense(shape)) if view is None else seen(a, view)


@handles(np.ravel)
def _ravel(trace: Trace, a: Tracer, order: Any = "C") -> Any:
    flat = a.reshape(-1, order=order)
    return flat if flat._view.strides == View.dense(flat._view.shape).strides else flat.copy()


@handles(np.broadcast_arrays)
def _broadcast_arrays(trace: Trace, *values: Any) -> Any:
    arrays = [as_array(trace, value) for value in values]
    shape = np.broadcast_shapes(*(array._view.shape for array in arrays))
    return tuple(np.broadcast_to(array, shape) for array in arrays)


if hasattr(np, "unstack"):
    handles(np.unstack)(lambda trace, x, axis=0: tuple(np.moveaxis(x, axis, 0)))
handles(np.copy)(lambda trace, a, order="K", subok=False: a[...].copy(order))


@handles(np.size)
def _size(trace: Trace, a: Tracer, axis: Any = None) -> int:
    size = np.size(_shaped_like(a), concrete(axis))
    trace.lengths_read.add(size)
    return size


@handles(np.concatenate)
def _concatenate(
    trace: Trace,
    arrays: Any,
    axis: Any = 0,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> Any:
    parts: list[Any] = [as_array(trace, array) for array in arrays]
    if axis is None:
        parts, axis = [part.reshape(-1) for part in parts], 0
    if not parts[0].ndim:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis, views = normalize_axis_index(concrete(axis), parts[0].ndim), [p._view for p in parts]
    if len({(len(v.shape), v.shape[:axis], v.shape[axis + 1 :]) for v in views}) > 1:
        raise ValueError(
            "all the input array dimensions except for the concatenation axis must match exactly, "
            f"but the shapes are {', '.join(str(view.shape) for view in views)}"
        )
    shape = list(views[0].shape)
    shape[axis] = sum(view.shape[axis] for view in views)
    dtype = result_type(parts) if dtype is None else supported(dtype)
    result = uninitialised(trace, dtype, View.dense(shape, common_order(len(shape), views)))
    if out is not None:
        if np.shape(out) != tuple(shape):
            raise ValueError("Output array is the wrong shape")
        result, parts = out, [part.copy("K") for part in parts]
    start = 0
    for part, view in zip(parts, views):
        stop = start + view.shape[axis]
        deliver(part, result[(*[slice(None)] * axis, slice(start, stop))], casting)
        start = stop
    return result


@handles(np.roll)
def _roll(trace: Trace, a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(trace, a.reshape(-1), shift, 0).reshape(a._view.shape)
    for step, along in np.broadcast(concrete(shift), concrete(axis)):
        cut = -int(step) % max(a._view.shape[normalize_axis_index(int(along), a.ndim)], 1)
        a = np.concatenate(np.split(a, [cut], int(along))[::-1], int(along))
    return a


@handles(np.repeat)
def _repeat(trace: Trace, a: Any, repeats: Any, axis: Any = None) -> Any:
    if np.ndim(repeats):
        raise untraceable("numpy.repeat with an array of counts", "Give one count.")
    a, axis = as_array(trace, a), concrete(axis)
    a, axis = (a.reshape(-1), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    before, length, after = a._view.shape[:axis], a._view.shape[axis], a._view.shape[axis + 1 :]
    count = operator.index(repeats)
    copies: Any = np.broadcast_to(np.expand_dims(a, axis + 1), (*before, length, count, *after))
    return copies.copy().reshape(*before, length * count, *after)


@handles(np.pad)
def _pad(trace: Trace, array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    array, widths = as_array(trace, array), np.asarray(concrete(pad_width))
    if mode not in _PAD_MODES:
        raise untraceable(f"numpy.pad with mode={mode!r}", f"Use {', '.join(_PAD_MODES)}.")
    fills = concrete(options.pop("constant_values", 0)) if mode == "constant" else 0
    for option in options:
        raise untraceable(f"numpy.pad with {option}=", OUTSIDE)
    if widths.dtype.kind != "i":
        raise TypeError("`pad_width` must be of integral type.")
    if (widths < 0).any():
        raise ValueError("index can't contain negative values")
    widths, fills = (np.broadcast_to(each, (array.ndim, 2)) for each in (widths, fills))
    sides = [_sides(mode, n, *map(int, both)) for n, both in zip(array._view.shape, widths)]
    shape = [after.stop for _, _, (after, _) in sides]
    is_fortran = layout_like(array._view, "A") != layout_like(array._view, "C")
    result = _empty_like(trace, array, order="F" if is_fortran else "C", shape=shape)
    for chosen in product(range(3), repeat=array.ndim):
        places, sources = ([side[n][k] for side, n in zip(sides, chosen)] for k in (0, 1))
        if all(place.start < place.stop for place in places):
            outside = [fill[n // 2] for fill, n in zip(fills, chosen) if n != 1]
            is_filled = outside and mode == "constant"
            result[(*places, ...)] = outside[-1] if is_filled else array[(*sources, ...)]
    return result


def _sides(mode: str, length: int, before: int, after: int) -> list[tuple[slice, slice]]:
    """Before, inside and after one axis: the place in the result, and the slice that it copies."""
    skip = int(mode == "reflect")
    most = {"constant": math.inf, "edge": math.inf if length else 0}.get(mode, length - skip)
    if max(before, after) > max(most, 0):
        raise untraceable(f"numpy.pad in mode {mode!r} beyond one copy of the array", "Pad twice.")
    sources = [slice(1), slice(None), slice(-1, None)]
    if mode == "wrap":
        sources[::2] = slice(length - before, None), slice(after)
    elif mode in ("reflect", "symmetric"):
        # Counted from the end, a stop before the first element needs no special case.
        first, last = skip - 1 - length, -1 - skip
        sources[::2] = slice(first + before, first, -1), slice(last, last - after, -1)
    places = pairwise(accumulate([0, before, length, after]))
    return [(slice(*ends), source) for ends, source in zip(places, sources)]


@handles(np.empty_like)
def _empty_like(
    trace: Trace, a: Any, dtype: Any = None, order: Any = "K", subok: Any = True, shape: Any = None
) -> Tracer:
    layout = layout_like(a._view, order)
    if shape is not None:
        shape = np.broadcast_to(False, concrete(shape)).shape
        keeps_order = len(shape) == a.ndim and order == "K"
        layout = View.dense(shape, a._view.order if keeps_order else None)
        layout = layout_like(layout, "F") if order == "F" else layout
    return uninitialised(trace, a.dtype if dtype is None else supported(dtype), layout)


@handles(np.full_like)
def _full_like(trace: Trace, a: Any, fill_value: Any, *args: Any, **kwargs: Any) -> Tracer:
    result = _empty_like(trace, a, *args, **kwargs)
    assign(result, fill_value)
    return result


handles(np.zeros_like)(lambda trace, a, *args, **kwargs: _full_like(trace, a, 0.0, *args, **kwargs))
handles(np.ones_like)(lambda trace, a, *args, **kwargs: _full_like(trace, a, 1.0, *args, **kwargs))
