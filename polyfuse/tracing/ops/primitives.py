"""The tracer's side of the decompositions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from itertools import chain
from typing import Any

import numpy as np

from polyfuse.ir.dtypes import DType, is_inexact, widened
from polyfuse.runtime.symbols import are_equal, has_symbols
from polyfuse.tracing.arrays import (
    Tracer,
    as_array,
    as_operand,
    computed,
    handles,
    node_of,
    result_type,
    seen,
)
from polyfuse.tracing.decompositions import DECOMPOSITIONS
from polyfuse.tracing.decompositions.primitives import Labels, Primitives
from polyfuse.tracing.masks import up_to_diagonal
from polyfuse.tracing.ops.elementwise import apply
from polyfuse.tracing.ops.reductions import count_of, finished, has_rows_and_columns, reduced
from polyfuse.tracing.ops.shaping import as_shape
from polyfuse.tracing.scalars import concrete, unsized
from polyfuse.tracing.trace import Trace, supported, untraceable
from polyfuse.tracing.views import View


class TracerPrimitives(Primitives):
    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def array(self, value: Any) -> Tracer:
        return as_array(self._trace, value)

    def supported(self, dtype: Any) -> DType:
        return supported(dtype)

    def result_type(self, *values: Any) -> DType:
        return result_type([as_operand(self._trace, each) for each in values])

    def refusal(self, call: str, remedy: str) -> Exception:
        return untraceable(call, remedy)

    def apply(self, name: str, operands: Sequence[Any], types: Sequence[DType]) -> Tracer:
        return apply(self._trace, name, [as_operand(self._trace, x) for x in operands], types)

    def clip_bounds(self, low: Any, high: Any, own: DType, result: DType) -> tuple[Any, Any]:
        return (
            None if low.__class__ is int and low <= np.iinfo(own).min else low,
            None if high.__class__ is int and high >= np.iinfo(own).max else high,
        )

    def average(
        self,
        a: Any,
        axes: Sequence[int],
        summed: DType,
        dtype: DType,
        keepdims: Any,
        ddof: Any = None,
    ) -> Any:
        total, count = reduced(a, "sum", axes, summed), count_of(a, axes)
        real = np.finfo(widened(summed)).dtype if is_inexact(summed) else np.dtype(np.float64)
        divisor = self._size(count if ddof is None else max(count - concrete(ddof), 0), real)
        # The axes go last, so that a mean and the one inside a variance are one node.
        return finished((total / divisor).astype(dtype), axes, keepdims, None)

    def _size(self, number: Any, dtype: DType) -> Tracer:
        """A number that depends on the shapes, so it must not be compiled in."""
        trace = self._trace
        if has_symbols(number):
            return computed(trace, node_of(trace, unsized(trace, number), dtype))
        return computed(trace, trace.graph.constant(dtype.type(number), is_size=True))

    def squared_magnitude(self, z: Tracer) -> Any:
        return np.square(abs(z))

    def aligned(self, a: Any, b: Any, axes: Iterable[tuple[int, int]], message: str) -> Tracer:
        if not all(are_equal(a._view.shape[m], b._view.shape[n]) for m, n in axes):
            raise ValueError(message.format(a.shape, b.shape))
        return b

    def with_axes(self, array: Tracer, own: Labels, labels: Labels) -> Tracer:
        shape, strides, view = [1] * len(labels), [0] * len(labels), array._view
        if len(set(zip(own, view.shape))) > len(set(own)):
            raise ValueError(f"einsum: the axes of a diagonal differ in length in {array.shape}")
        for label, length, stride in zip(own, view.shape, view.strides):
            shape[labels.index(label)] = length
            strides[labels.index(label)] += stride
        return seen(array, View.of(shape, strides, view.offset))

    def lower_triangle(self, m: Tracer, k: Any, *, strictly: bool) -> Tracer:
        rows, columns = (m._view.shape * 2)[-2:]
        inside = up_to_diagonal(self._trace.graph, rows, columns, as_shape(k)[0] - strictly)
        return computed(self._trace, inside, inside.layout)

    def contract(
        self, arrays: Sequence[Any], labels: Sequence[Labels], output: Labels, dtype: DType
    ) -> Any:
        every = list(dict.fromkeys([*output, *chain(*labels)]))
        factors: list[Any] = []
        for array, own in zip(arrays, labels):
            array = array[...].astype(dtype, copy=False).astype(widened(dtype), copy=False)
            factors.append(self.with_axes(array, own, every))
        product, axes = reduce(np.multiply, factors), range(len(output), len(every))
        is_product = has_rows_and_columns([f._view.shape for f in factors], range(len(output)))
        # A lone row has no other loop to run in parallel or to keep its error small.
        total = reduced(
            product.copy(), "sum", axes, product.dtype, in_blocks=not output, is_product=is_product
        )
        return finished(total.astype(dtype), axes, False, None)

    def einsum_path(self, subscripts: str, arrays: Sequence[Any], optimize: Any) -> list[Any]:
        stand_ins = (np.broadcast_to(False, array._view.shape) for array in arrays)
        _, *path = np.einsum_path(subscripts, *stand_ins, optimize=optimize)[0]
        return list(map(sorted, path))


def _decomposed(decomposition: Any, trace: Trace, /, *args: Any, **kwargs: Any) -> Any:
    return decomposition(TracerPrimitives(trace), *args, **kwargs)


for _function, _decomposition in DECOMPOSITIONS.items():
    handles(_function)(partial(_decomposed, _decomposition))
