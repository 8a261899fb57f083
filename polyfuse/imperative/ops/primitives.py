"""A segment's side of the decompositions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from itertools import chain
from typing import Any

import numpy as np

from polyfuse.imperative.ir.expressions import (
    BOOL,
    INDEX,
    Expr,
    Reduce,
    all_of,
    apply,
    cast,
    compare,
    limits,
    product,
)
from polyfuse.imperative.ops.elementwise import as_operand, mapped, result_type
from polyfuse.imperative.ops.reductions import ON_BOOLS
from polyfuse.imperative.values.arrays import (
    as_array,
    broadcast,
    common_shape,
    require_shapes,
    result_of,
)
from polyfuse.imperative.values.builder import Unsupported, builder
from polyfuse.imperative.values.symbolic import (
    HANDLERS,
    Array,
    as_number,
    handles,
    is_number,
    number,
    supported,
)
from polyfuse.ir.dtypes import DType
from polyfuse.tracing.decompositions import DECOMPOSITIONS
from polyfuse.tracing.decompositions.primitives import Labels, Primitives
from polyfuse.tracing.decompositions.reductions import squared


class SegmentPrimitives(Primitives):
    array, supported = staticmethod(as_array), staticmethod(supported)
    result_type, squared_magnitude = staticmethod(result_type), staticmethod(squared)

    def refusal(self, call: str, remedy: str) -> Exception:
        return Unsupported(f"it calls {call}")

    def apply(self, name: str, operands: Sequence[Any], types: Sequence[DType]) -> Any:
        return mapped(name, list(map(as_operand, operands)), types)

    def clip_bounds(self, low: Any, high: Any, own: DType, result: DType) -> tuple[Any, Any]:
        def clamped(pick: Any, bound: Any, end: int) -> Any:
            is_int = is_number(bound) and as_number(bound).kinds == (int,)
            return HANDLERS[pick](bound, min(end, limits(INDEX)[1])) if is_int else bound

        if result.kind not in "iu":
            return low, high
        return clamped(max, low, limits(result)[0]), clamped(min, high, limits(result)[1])

    def average(
        self,
        a: Any,
        axes: Sequence[int],
        summed: DType,
        dtype: DType,
        keepdims: Any,
        ddof: Any = None,
    ) -> Any:
        total = np.sum(a, tuple(axes), summed, keepdims=keepdims)
        count = number(product([a.extents[n] for n in axes]), int)
        divisor = count if ddof is None else HANDLERS[max](count - ddof, 0)
        return np.divide(total, divisor).astype(dtype)

    def aligned(self, a: Array, b: Array, axes: Iterable[tuple[int, int]], message: str) -> Array:
        """The result has the very extents of `a` along those axes."""
        shape = list(b.extents)
        for axis_a, axis_b in axes:
            is_equal = compare("equal", a.extents[axis_a], shape[axis_b])
            require_shapes(is_equal, message, a.extents, b.extents)
            shape[axis_b] = a.extents[axis_a]
        return b.viewed(shape, tuple)

    def with_axes(self, array: Array, own: Labels, labels: Labels) -> Array:
        extents = dict(zip(own, array.extents))
        agree = (compare("equal", extents[label], n) for label, n in zip(own, array.extents))
        require_shapes(all_of(*agree), "the axes of a diagonal differ in {}", array.extents)
        shape = [extents.get(label, 1) for label in labels]
        return array.viewed(shape, lambda at: [at[labels.index(label)] for label in own])

    def lower_triangle(self, m: Array, k: Any, *, strictly: bool) -> Any:
        return HANDLERS[np.tri](*m.shape[-2:], k=k - 1 if strictly else k, dtype=bool)

    def contract(
        self, arrays: Sequence[Array], labels: Sequence[Labels], output: Labels, dtype: DType
    ) -> Any:
        every = list(dict.fromkeys([*output, *chain(*labels)]))
        factors = [self.with_axes(array, own, every) for array, own in zip(arrays, labels)]
        shape = common_shape([factor.extents for factor in factors])
        factors = [broadcast(factor, shape) for factor in factors]
        add, multiply = (ON_BOOLS[x] if dtype == BOOL else x for x in ("add", "multiply"))

        def element(at: Sequence[Expr]) -> Expr:
            axes = builder().axes(shape[len(output) :])
            indices = [*at, *(axis.counter for axis in axes)]
            values = (cast(factor.at(indices), dtype) for factor in factors)
            term = reduce(partial(apply, multiply, dtype), values)
            return Reduce(add, axes, term) if axes else term

        return result_of(shape[: len(output)], dtype, element)

    def einsum_path(self, subscripts: str, arrays: Sequence[Any], optimize: Any) -> list[Any]:
        """From left to right, since the same code serves all sizes."""
        return [(0, 1), *((last, 0) for last in range(len(arrays) - 2, 0, -1))]


for _function, _decomposition in DECOMPOSITIONS.items():
    handles(_function)(partial(_decomposition, SegmentPrimitives()))
