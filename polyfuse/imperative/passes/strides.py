"""What it costs to make a loop the innermost one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from polyfuse.imperative.ir.buffers import rough_size
from polyfuse.imperative.ir.expressions import (
    Axis,
    Load,
    loads_of,
    substitute,
    variables_of,
)

_SHORT = 4


def _stride(element: Load, axis: Axis) -> int:
    counter = axis.counter
    if counter not in element.variables:
        return 0
    if any(counter in load.variables for load in loads_of(*element.operands)):
        return 1 << 20
    address = element.buffer.address(element.operands)
    step = substitute(address, {counter: counter + 1}) - address
    return rough_size(step) if counter not in variables_of(step) else 1 << 20


def innermost_cost(axis: Axis, elements: Iterable[Load]) -> tuple[int, int]:
    """The accesses that can't be vectors, and then how far apart they all are."""
    strides = [_stride(each, axis) for each in elements]
    is_short = isinstance(axis.extent, int) and axis.extent <= _SHORT
    return sum(stride > 1 for stride in strides) + is_short * len(strides) // 2, sum(strides)


def in_memory_order(axes: Sequence[Axis], elements: Iterable[Load]) -> list[Axis]:
    if len(axes) < 2:
        return list(axes)
    last = min(reversed(axes), key=lambda axis: innermost_cost(axis, elements))
    others = [axis for axis in axes if axis is not last]
    return [*sorted(others, key=lambda axis: -innermost_cost(axis, elements)[1]), last]
