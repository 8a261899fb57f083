"""What the GPU rules share: their base class, and what they ask about a nest's arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polyfuse.analysis.accesses import Model
from polyfuse.ir.expressions import is_integer
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.variables import declared_dtype
from polyfuse.schedule.nests import LoopNest, axes_along
from polyfuse.schedule.rule import GPUScheduleRule, NestRule
from polyfuse.target import Target
from polyfuse.transform.selection import positive

UNKNOWN_ITEM_BYTES = 8
"""The room in local memory that an element of unknown type gets."""


class GPURule(NestRule, GPUScheduleRule):
    """A rule whose parameters are all counts."""

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        for name, value in self.values.items():
            positive(f"{self.name}: {name}", value)

    def group_size(self, target: Target) -> int:
        return min(self.values["group_size"], target.max_group_size)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def at_most(count: int, nest: LoopNest, iname: str) -> int:
    """`count`, or a smaller power of two that is known to cover the loop."""
    trips = nest.trips(iname)
    return count if trips is None else min(count, power_of_two(trips))


def item_bytes(kernel: Kernel, name: str) -> int | None:
    """The size of an array's elements, if its type is declared or follows from those that are."""
    dtype = declared_dtype(kernel.nest.arrays[name])
    if dtype is None and (types := Model.of(kernel.nest).types) and name in types.variables:
        dtype = types.storage(name)
    return None if dtype is None else dtype.itemsize


def vector_lanes(kernel: Kernel, target: Target, nest: LoopNest, inames: Sequence[str]) -> int:
    """How many neighbouring iterations of these loops a work-item should take as one vector.

    A vector that is not aligned is moved element by element, and then neighbouring work-items are
    no longer neighbours in memory. Rows of unknown length may start anywhere, so they get vectors
    only if their elements are too small to keep the memory busy one at a time.
    """
    uses = nest.elements
    moving = [(use, iname) for use in uses for iname in inames if axes_along(use.index, iname)]
    if (
        not nest.can_vectorize
        or not moving
        or not all(nest.runs_along(use.node, i) for use, i in moving)
    ):
        return 1
    arrays = [kernel.nest.arrays[use.array] for use, _ in moving]
    sizes = [item_bytes(kernel, array.name) or 0 for array in arrays]
    if not all(sizes):
        return 1
    lanes = max(target.vector_bytes // max(*sizes, 4), 1)
    are_aligned = all(
        len(array.shape) == 1 or (is_integer(array.shape[-1]) and array.shape[-1] % lanes == 0)
        for array in arrays
    )
    return lanes if are_aligned or max(sizes) < 4 else 1
