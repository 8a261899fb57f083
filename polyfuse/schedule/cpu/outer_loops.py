"""The rules for an outer loop around several nests: one over elements, or one over time steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from polyfuse.errors import LimitError, TransformError
from polyfuse.ir.expressions import free_names
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule import directives
from polyfuse.schedule.cpu.rules import Elementwise, FullReduction, RowReduction
from polyfuse.schedule.cpu.vector_loops import vector_loops
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import CPUScheduleRule, NestRule
from polyfuse.target import Target
from polyfuse.transform import fuse_loops

_MOST_POINTS = 32
"""Along an axis of an element. Longer loops repay the tiles of a matrix product."""
_TENSOR_DEPTH, _MOST_ORDERS = 4, 2
"""So many nested loops, with so few lengths among them, can't be long."""
_MOST_UNROLLED = 128
_ELEMENTS_PER_GROUP = 256


class Elements(NestRule, CPUScheduleRule):
    """A parallel loop around small nests that pass arrays on: an iteration's data stay cached."""

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        outer, *inner = nest.inames
        if len(nest.inner_nests()) < 2 or not nest.own_arrays:
            return "its iterations pass no arrays of their own from nest to nest"
        if all(len(statement.loops) < 3 for statement in nest.statements):
            return "its iterations are rows, which the rules for reductions take"
        if not _are_small(kernel, nest, inner):
            return "its inner loops may be long"
        if outer not in nest.common or nest.carries(outer) == "dependence":
            return f"the iterations of {outer} depend on each other"
        kernel = directives.tagged(kernel, {outer: "g.0"})
        lanes = [iname for part in nest.inner_nests() for iname in vector_loops(part)]
        return directives.tagged_where_legal(kernel, dict.fromkeys(lanes, "vec"), target)


class AcrossElements(NestRule, CPUScheduleRule):
    """A parallel loop around loops too short for vectors: a lane for each of its iterations."""

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        outer, *inner = nest.inames
        if not inner or not all(map(nest.is_fixed, inner)):
            return "it has no inner loops, or their lengths are not constant"
        lengths = {iname: nest.trips(iname) or 0 for iname in inner}
        copies = sum(math.prod(lengths.get(i, 1) for i in s.loops) for s in nest.statements)
        if copies > _MOST_UNROLLED:
            return "its inner loops are too long to unroll"
        if outer not in nest.common or nest.carries(outer) is not None:
            return f"the iterations of {outer} depend on each other"
        if not nest.fills_vectors(outer):
            return f"loop {outer} makes no vectors"
        kernel, _, _ = directives.split(
            kernel, outer, _ELEMENTS_PER_GROUP, outer_tag="g.0", inner_tag="vec"
        )
        return directives.tagged(kernel, dict.fromkeys(inner, "unr"))


class Iteration(NestRule, CPUScheduleRule):
    """A sequential loop around long nests, as in a solver: those are fused, and then scheduled."""

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        outer = nest.inames[0]
        if outer not in nest.common or nest.carries(outer) != "dependence":
            return f"loop {outer} is not sequential"
        if not any(map(_repays_a_launch, nest.inner_nests())):
            return f"no loop inside {outer} has a length that only the sizes decide"
        result = _fused(kernel, nest)
        for part in filter(_repays_a_launch, nest.found_in(result).inner_nests()):
            rules = (Elementwise(), FullReduction(), RowReduction())
            result = (
                directives.by_first_rule(rules, result, target, part.found_in(result)) or result
            )
        if not nest.found_in(result).is_tagged:
            return f"no loop inside {outer} can run in parallel"
        return result


def _are_small(kernel: Kernel, nest: LoopNest, inames: Sequence[str]) -> bool:
    lengths = {iname: nest.trips(iname) for iname in inames}
    if any(length > _MOST_POINTS for length in filter(None, lengths.values())):
        return False
    ends = (kernel.nest.bound(i, upper=True) for i, length in lengths.items() if length is None)
    orders = free_names(tuple(ends))
    depth = max(len(statement.loops) for statement in nest.statements) - 1
    return not orders or (len(orders) <= _MOST_ORDERS and depth >= _TENSOR_DEPTH)


def _repays_a_launch(nest: LoopNest) -> bool:
    first = nest.inames[0]
    return nest.trips(first) is None and nest.has_own_range(first)


def _fused(kernel: Kernel, nest: LoopNest) -> Kernel:
    """The kernel with each two neighbours in one loop, where that stays parallel."""
    for first, second in reversed(list(pairwise(nest.inner_nests()))):
        if _repays_a_launch(first) and _repays_a_launch(second):
            with suppress(TransformError, LimitError):
                joined = fuse_loops(kernel, first.inames[0], second.inames[0])
                is_parallel = nest.found_in(joined).carries(first.inames[0]) != "dependence"
                kernel = joined if is_parallel else kernel
    return kernel
