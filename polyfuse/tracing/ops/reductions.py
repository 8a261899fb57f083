"""Tracing reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from polyfuse.ir.dtypes import is_inexact, kind_of, widened
from polyfuse.runtime.symbols import has_symbols
from polyfuse.tracing.arrays import (
    Tracer,
    as_array,
    computed,
    handles,
    node_of,
)
from polyfuse.tracing.graph import ApplyNode, DType, LoadNode, ReduceNode
from polyfuse.tracing.masks import positions
from polyfuse.tracing.ops.elementwise import apply, deliver, refuse_options
from polyfuse.tracing.scalars import concrete, unsized
from polyfuse.tracing.trace import Trace, supported, untraceable
from polyfuse.tracing.unpacking import is_quantised, without_unpacked_arrays
from polyfuse.tracing.views import View, common_order

_IDENTITIES = {"sum": 0, "product": 1, "any": False, "all": True}
_COMBINE = {"sum": "add", "product": "multiply", "max": "maximum", "min": "minimum"}


def _axes(a: Tracer, axis: Any) -> tuple[int, ...]:
    axis = concrete(axis)
    if axis is None or (not a.ndim and axis in (0, -1)):
        return tuple(range(a.ndim))
    return normalize_axis_tuple(axis, a.ndim)


def _count(a: Tracer, axes: Sequence[int]) -> int:
    return math.prod(a._view.shape[axis] for axis in axes)


def _size(trace: Trace, number: Any, dtype: DType) -> Tracer:
    """A number that depends on the shapes, so it must not be compiled in."""
    if has_symbols(number):
        return computed(trace, node_of(trace, unsized(trace, number), dtype))
    return computed(trace, trace.graph.constant(dtype.type(number), is_size=True))


def reduced(
    a: Tracer,
    operation: str,
    axes: Sequence[int],
    dtype: DType,
    *,
    in_blocks: bool = True,
    is_product: bool = False,
) -> Tracer:
    """The reduced axes stay, with length 1."""
    trace, view = a._trace, a._view
    shape = [1 if axis in axes else length for axis, length in enumerate(view.shape)]
    layout = View.dense(shape, common_order(a.ndim, [view]))
    if not _count(a, axes):
        if operation not in _IDENTITIES:
            raise ValueError(
                f"zero-size array to reduction operation {_COMBINE[operation]} "
                "which has no identity"
            )
        return computed(trace, trace.graph.constant(dtype.type(_IDENTITIES[operation])), layout)
    if dtype.kind == "c" and operation in ("max", "min"):
        raise untraceable(f"the {operation} of complex numbers", "Work on abs(...) or .real.")
    if dtype.kind == "b":
        operation = "any" if operation in ("sum", "max", "any") else "all"
    value = node_of(trace, a, dtype)
    if loops := tuple(axis for axis in view.order if axis in axes and view.shape[axis] > 1):
        term = without_unpacked_arrays(trace.graph, value)
        if operation == "sum" and isinstance(term, ApplyNode) and term.name == "multiply":
            kept = [axis - a.ndim for axis in range(a.ndim) if axis not in axes]
            is_product = is_product or has_rows_and_columns([x.shape for x in term.operands], kept)
            in_blocks = in_blocks and not is_product
        # Packed weights are summed as in a product, whichever way that is written.
        in_blocks = (
            in_blocks and operation == "sum" and is_inexact(dtype) and not is_quantised(term)
        )
        how = (operation, loops, view.shape, in_blocks, is_product)
        term = trace.graph.cast(term, widened(dtype))
        value = trace.graph.cast(
            trace.graph.node(ReduceNode, term.dtype, layout, [term], *how), dtype
        )
    return computed(trace, value, layout)


def has_rows_and_columns(shapes: Sequence[Sequence[int]], axes: Sequence[int]) -> bool:
    """Whether two of these axes are long in some factors, but in none are both."""
    free = [{axis for axis in axes if -len(own) <= axis and own[axis] > 1} for own in shapes]
    pairs = combinations(set().union(*free), 2)
    return any(not any(own.issuperset(pair) for own in free) for pair in pairs)


def finished(result: Any, axes: Sequence[int], keepdims: Any, out: Any) -> Any:
    if not keepdims:
        result = np.squeeze(result, tuple(axes))
    if out is not None and np.shape(out) != result._view.shape:
        raise ValueError(f"the output has shape {np.shape(out)}, but the result has {result.shape}")
    return deliver(result if result.ndim else result[()], out, "unsafe")


def _reduction(
    operation: str,
    trace: Trace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    a = as_array(trace, a)
    if operation in ("any", "all"):
        dtype = bool
    elif dtype is None and out is not None:
        dtype = np.result_type(a.dtype, out.dtype)
    elif dtype is None:
        dtype = a.dtype if operation in ("max", "min") else np.empty(0, a.dtype).sum().dtype
    dtype, axes = supported(dtype), _axes(a, axis)
    start = None if initial is None else computed(trace, node_of(trace, initial, dtype))
    if where is not True:
        if operation not in _IDENTITIES and start is None:
            raise ValueError(f"to use a where mask with {operation}, one has to specify 'initial'")
        neutral = dtype.type(_IDENTITIES[operation]) if operation in _IDENTITIES else start
        mask: Any = np.broadcast_to(as_array(trace, where), a._view.shape)
        a = apply(trace, "where", [mask, a, neutral], [np.dtype(bool), *[dtype] * 3])
    if start is not None and not _count(a, axes):
        return finished(reduced(a, "sum", axes, dtype) + start, axes, keepdims, out)
    result = reduced(a, operation, axes, dtype)
    if start is not None:
        result = apply(trace, _COMBINE[operation], [result, start], [dtype] * 3)
    return finished(result, axes, keepdims, out)


def _without_dtype(
    operation: str, trace: Trace, a: Any, axis: Any = None, *args: Any, **kwargs: Any
) -> Any:
    return _reduction(operation, trace, a, axis, kwargs.pop("dtype", None), *args, **kwargs)


handles(np.sum)(partial(_reduction, "sum"))
handles(np.prod)(partial(_reduction, "product"))
handles(np.max, np.amax)(partial(_without_dtype, "max"))
handles(np.min, np.amin)(partial(_without_dtype, "min"))
handles(np.any)(partial(_without_dtype, "any"))
handles(np.all)(partial(_without_dtype, "all"))
handles(np.count_nonzero)(lambda trace, a, axis=None, **kw: a.astype(bool).sum(axis, **kw))


@handles(np.trace)
def _diagonal_sum(
    trace: Trace, a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, *args: Any, **kwargs: Any
) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(-1, *args, **kwargs)


def _mean_type(a: Tracer, dtype: Any) -> DType:
    return supported(dtype or (np.float64 if a.dtype.kind in "biu" else a.dtype))


def _average(a: Tracer, axes: Sequence[int], dtype: DType, divisor: Any) -> Any:
    total = reduced(a, "sum", axes, dtype)
    real = np.finfo(widened(dtype)).dtype if is_inexact(dtype) else np.dtype(np.float64)
    return (total / _size(a._trace, divisor, real)).astype(dtype)


@handles(np.mean)
def _mean(
    trace: Trace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    **options: Any,
) -> Any:
    refuse_options("numpy.mean", options)
    a = as_array(trace, a)
    axes, dtype = _axes(a, axis), _mean_type(a, dtype)
    mean = _average(a, axes, widened(dtype), _count(a, axes))
    return finished(mean.astype(dtype), axes, keepdims, out)


def _spread(
    is_root: bool,
    trace: Trace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    **options: Any,
) -> Any:
    ddof = concrete(options.pop("correction", ddof))
    refuse_options("numpy.std" if is_root else "numpy.var", options)
    a = as_array(trace, a)
    axes = _axes(a, axis)
    deviation = a - _average(a, axes, _mean_type(a, dtype), _count(a, axes))
    squares = deviation.real**2 + deviation.imag**2 if a.dtype.kind == "c" else deviation**2
    result = _average(squares, axes, _mean_type(squares, dtype), max(_count(a, axes) - ddof, 0))
    return finished(np.sqrt(result) if is_root else result, axes, keepdims, out)


handles(np.var)(partial(_spread, False))
handles(np.std)(partial(_spread, True))


@handles(np.linalg.norm)
def _norm(trace: Trace, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    ord, rank = concrete(ord), len(_axes(x, axis))
    if rank not in (1, 2) and (axis is not None or ord is not None):
        raise ValueError("Improper number of dimensions to norm.")
    x = x.astype(x.dtype if x.dtype.kind in "fc" else np.float64)
    if rank == 1 and ord in (1, np.inf):
        magnitudes, options = abs(x), {"axis": axis, "keepdims": keepdims}
        return magnitudes.sum(**options) if ord == 1 else magnitudes.max(initial=0, **options)
    if ord not in (None, 2 if rank == 1 else "fro"):
        raise untraceable(f"numpy.linalg.norm with ord={ord!r}", "Write it with sum or max.")
    return np.sqrt(np.square(abs(x) if x.dtype.kind == "c" else x).sum(axis, keepdims=keepdims))


def _position_of(
    operation: str,
    trace: Trace,
    a: Any,
    axis: Any = None,
    out: Any = None,
    *,
    keepdims: Any = False,
) -> Any:
    """One pass finds the extreme, and one its first position. Both run in vectors."""
    a, graph = as_array(trace, a), trace.graph
    axes, shape = _axes(a, None if axis is None else axis.__index__()), a._view.shape
    if not (count := _count(a, axes)):
        raise ValueError(f"attempt to get arg{operation} of an empty sequence")
    if not isinstance(a._storage.read(a._view), LoadNode):
        # Computed twice, a value might round differently, and then equal no extreme.
        a = a[...].copy("K")
        a._storage.in_memory()
    dtype: DType = np.dtype(np.int32 if count < 2**31 else np.int64)
    steps = View.dense([length if each in axes else 1 for each, length in enumerate(shape)])
    places = computed(trace, positions(graph, dtype, steps), steps)
    is_extreme = a == reduced(a, operation, axes, a.dtype)
    if kind_of(a.dtype) == "f":
        is_extreme = is_extreme | np.isnan(a)
    candidates: Any = np.where(is_extreme, places, np.iinfo(dtype).max)
    first = reduced(candidates, "min", axes, dtype)
    return finished(first.astype(np.intp), axes, keepdims, out)


handles(np.argmax)(partial(_position_of, "max"))
handles(np.argmin)(partial(_position_of, "min"))
