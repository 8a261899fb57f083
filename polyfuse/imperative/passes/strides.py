"""What it costs to make a loop the innermost one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from polyfuse.imperative.ir.buffers import rough_size
from polyfuse.imperative.ir.expressions import (
    Axis,
    Load,
    example_of,
    loads_of,
    substitute,
    variables_of,
)

_SHORT = 4
_CONTIGUOUS_TILE = 512
_STRIDED_TILE = 8
"""Enough recurrences to hide each other's latency, and few enough for one set of the cache."""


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
    is_short = (example_of(axis.extent) or _SHORT + 1) <= _SHORT
    return sum(stride > 1 for stride in strides) + is_short * len(strides) // 2, sum(strides)


def tile_length(axis: Axis, elements: Iterable[Load]) -> int:
    """How many recurrences along this axis to run side by side."""
    return _STRIDED_TILE if innermost_cost(axis, elements)[0] else _CONTIGUOUS_TILE


def in_memory_order(axes: Sequence[Axis], elements: Iterable[Load]) -> list[Axis]:
    if len(axes) < 2:
        return list(axes)
    last = min(reversed(axes), key=lambda axis: innermost_cost(axis, elements))
    others = [axis for axis in axes if axis is not last]
    return [*sorted(others, key=lambda axis: -innermost_cost(axis, elements)[1]), last]
