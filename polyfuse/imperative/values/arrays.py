"""Making, broadcasting and assigning arrays. Each result is stored: `passes/inlining.py` fuses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polyfuse.imperative.ir.buffers import rough_size
from polyfuse.imperative.ir.expressions import (
    INDEX,
    Expr,
    all_of,
    any_of,
    cast,
    compare,
    dtype_of,
    example_of,
    where,
)
from polyfuse.imperative.ir.facts import facts_of_axes
from polyfuse.imperative.ir.statements import ArrayStore, CheckFailure
from polyfuse.imperative.values.builder import Unsupported, builder
from polyfuse.imperative.values.kinds import as_dtype
from polyfuse.imperative.values.symbolic import HANDLERS, Array, Number, Shape, is_number
from polyfuse.ir.dtypes import DType
from polyfuse.tracing.views import View, common_order

Element = Callable[[Sequence[Expr]], Expr]


def empty(shape: Sequence[Expr], dtype: DType, order: Sequence[int] | None = None) -> Array:
    """`order` lists the axes from the slowest to the fastest."""
    axes = list(range(len(shape)) if order is None else order)
    buffer = builder().allocate([shape[axis] for axis in axes], dtype)
    return Array(buffer, tuple(shape), lambda indices: [indices[axis] for axis in axes])


def fill(target: Array, element: Element) -> None:
    """No element of the result may be computed from another one."""
    build = builder()
    axes = build.axes(target.extents)
    indices = [0 if extent == 1 else counter for counter, extent in axes]
    axes = [axis for axis in axes if axis.extent != 1]
    store = build.emit(ArrayStore(target.at(indices), cast(element(indices), target.dtype), axes))
    store.facts += facts_of_axes(axes)


def tabulated(
    shape: Sequence[Expr], dtype: DType, element: Element, order: Sequence[int] | None = None
) -> Array:
    result = empty(shape, dtype, order)
    fill(result, element)
    return result


def result_of(
    shape: Sequence[Expr], dtype: DType, element: Element, order: Sequence[int] | None = None
) -> Any:
    """With no axes, it is a scalar."""
    if shape:
        return tabulated(shape, dtype, element, order)
    value = cast(element(()), dtype)
    return Number(builder().let(value), dtype_of(value).type)


def order_of(rank: int, *arrays: Array) -> list[int]:
    """The memory order that NumPy gives a result."""
    views = []
    for array in arrays:
        pairs = zip(array.extents, array.window.strides)
        strides = [0 if n == 1 else abs(example_of(s) or rough_size(s)) for n, s in pairs]
        views.append(View((2,) * array.ndim, tuple(strides)))
    return common_order(rank, views)


def copied(array: Any, dtype: DType | None = None, order: str | None = "K") -> Any:
    axes = list(range(array.ndim))
    orders = {"C": axes, "F": axes[::-1], "K": order_of(array.ndim, array)}
    if (order := (order or "K").upper()) not in orders:
        raise Unsupported(f"it asks for the order {order!r}")
    return tabulated(
        array.extents, array.dtype if dtype is None else dtype, array.at, orders[order]
    )


def as_array(value: Any) -> Any:
    return value if isinstance(value, Array) else HANDLERS[np.array](value)


def _mismatch(template: str, *shapes: Shape) -> CheckFailure:
    def error(*extents: int) -> ValueError:
        rest = iter(extents)
        return ValueError(template.format(*(tuple(next(rest) for _ in s) for s in shapes)))

    return CheckFailure(error)


def require_shapes(condition: Expr, template: str, *shapes: Shape) -> None:
    """The template has a {} for each shape."""
    builder().require(condition, _mismatch(template, *shapes), *(n for s in shapes for n in s))


def common_shape(shapes: Sequence[Shape]) -> Shape:
    build, result = builder(), []
    message = "operands could not be broadcast together with shapes" + " {}" * len(shapes)
    for axis in range(-max(map(len, shapes)), 0):
        extent: Expr = 1
        for other in (shape[axis] for shape in shapes if len(shape) >= -axis):
            if extent == 1 or other == 1:
                extent = extent * other
            elif not build.equal(extent, other) and not build.equal(other, 1):
                pairs = ((extent, other), (extent, 1), (other, 1))
                require_shapes(any_of(*(compare("equal", *x) for x in pairs)), message, *shapes)
                extent = build.settled(where(compare("equal", extent, 1), other, extent))
        result.append(extent)
    return tuple(result)


def broadcast(array: Array, shape: Shape) -> Array:
    """The shapes must be known to agree."""
    build, steps = builder(), list[Expr]()
    for own, extent in zip(array.extents, shape[len(shape) - array.ndim :]):
        if own != 1 and build.equal(own, extent):
            steps.append(1)
        else:
            steps.append(0 if build.equal(own, 1) else cast(compare("not_equal", own, 1), INDEX))
    skipped = len(shape) - array.ndim
    return array.viewed(
        shape, lambda at: [i * step for i, step in zip(at[skipped:], steps)], is_writable=False
    )


def broadcast_to(array: Array, shape: Shape) -> Array:
    """Leading axes of length 1 may be too many."""
    extra = max(array.ndim - len(shape), 0)
    pairs = zip(array.extents[::-1], (*shape[::-1], *[1] * extra))
    agree = [any_of(compare("equal", a, b), compare("equal", a, 1)) for a, b in pairs if a != b]
    message = "could not broadcast input array from shape {} into shape {}"
    require_shapes(all_of(*agree), message, array.extents, shape)
    return broadcast(array.viewed(array.extents[extra:], lambda at: [*[0] * extra, *at]), shape)


def begin_writing(target: Any) -> None:
    if not isinstance(target, Array) or not target.is_writable:
        raise Unsupported("it writes to what may be read-only")
    builder().new_epoch()


def source_for(value: Any, shape: Shape, dtype: DType) -> Element:
    """What an assignment stores. It is read before anything is written."""
    if is_number(value):
        converted = as_dtype(value, dtype, is_assignment=True)
        return lambda indices: converted
    array = value if isinstance(value, Array) else HANDLERS[np.array](value, dtype)
    if array.dtype.kind == "c" and dtype.kind in "iuf":
        raise Unsupported("it converts complex numbers to real ones")
    return broadcast_to(copied(array, dtype), shape).at


def assign(target: Array, value: Any) -> None:
    # `x[1:] += 1` ends by assigning the slice to itself.
    if isinstance(value, Array) and value.identity == target.identity:
        return
    element = source_for(value, target.extents, target.dtype)
    begin_writing(target)
    fill(target, element)
