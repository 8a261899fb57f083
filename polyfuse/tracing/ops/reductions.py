"""Tracing reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from polyfuse.ir.dtypes import is_inexact, kind_of, widened
from polyfuse.tracing.arrays import Tracer, as_array, computed, handles, node_of
from polyfuse.tracing.decompositions.primitives import deliver
from polyfuse.tracing.decompositions.reductions import axes_of
from polyfuse.tracing.graph import ApplyNode, DType, LoadNode
from polyfuse.tracing.ops.elementwise import apply
from polyfuse.tracing.trace import Trace, supported, untraceable
from polyfuse.tracing.unpacking import is_quantised, without_unpacked_arrays
from polyfuse.tracing.views import View

_IDENTITIES = {"sum": 0, "product": 1, "any": False, "all": True}
_COMBINE = {"sum": "add", "product": "multiply", "max": "maximum", "min": "minimum"}


def count_of(a: Tracer, axes: Sequence[int]) -> int:
    return math.prod(a._view.shape[axis] for axis in axes)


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
    layout = view.reduced(axes)
    if not count_of(a, axes):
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
    if any(view.shape[axis] > 1 for axis in axes):
        term = without_unpacked_arrays(trace.graph, value)
        if operation == "sum" and isinstance(term, ApplyNode) and term.name == "multiply":
            kept = [axis - a.ndim for axis in range(a.ndim) if axis not in axes]
            is_product = is_product or has_rows_and_columns([x.shape for x in term.operands], kept)
            in_blocks = in_blocks and not is_product
        # Packed weights are summed as in a product, whichever way that is written.
        in_blocks = (
            in_blocks and operation == "sum" and is_inexact(dtype) and not is_quantised(term)
        )
        term = trace.graph.cast(term, widened(dtype))
        total = trace.graph.reduce(
            operation, term, view, axes, in_blocks=in_blocks, of_matrices=is_product
        )
        value = trace.graph.cast(total, dtype)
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
    dtype, axes = supported(dtype), axes_of(a, axis)
    start = None if initial is None else computed(trace, node_of(trace, initial, dtype))
    if where is not True:
        if operation not in _IDENTITIES and start is None:
            raise ValueError(f"to use a where mask with {operation}, one has to specify 'initial'")
        neutral = dtype.type(_IDENTITIES[operation]) if operation in _IDENTITIES else start
        mask: Any = np.broadcast_to(as_array(trace, where), a._view.shape)
        a = apply(trace, "where", [mask, a, neutral], [np.dtype(bool), *[dtype] * 3])
    if start is not None and not count_of(a, axes):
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
    axes, shape = axes_of(a, None if axis is None else axis.__index__()), a._view.shape
    if not (count := count_of(a, axes)):
        raise ValueError(f"attempt to get arg{operation} of an empty sequence")
    if not isinstance(a._storage.read(a._view), LoadNode):
        # Computed twice, a value might round differently, and then equal no extreme.
        a = a[...].copy("K")
        a._storage.in_memory()
    dtype: DType = np.dtype(np.int32 if count < 2**31 else np.int64)
    steps = View.dense([length if each in axes else 1 for each, length in enumerate(shape)])
    places = computed(trace, graph.positions(dtype, steps), steps)
    is_extreme = a == reduced(a, operation, axes, a.dtype)
    if kind_of(a.dtype) == "f":
        is_extreme = is_extreme | np.isnan(a)
    candidates: Any = np.where(is_extreme, places, np.iinfo(dtype).max)
    first = reduced(candidates, "min", axes, dtype)
    return finished(first.astype(np.intp), axes, keepdims, out)


handles(np.argmax)(partial(_position_of, "max"))
handles(np.argmin)(partial(_position_of, "min"))
