"""The rules for CPUs: groups of one work-item over the cores, with vector loops inside."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

import pymbolic.primitives as p

from polyfuse.ir.expressions import contains
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule import directives
from polyfuse.schedule.cpu.vector_loops import vector_tags
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import CPUScheduleRule, NestRule
from polyfuse.schedule.structure import require_elementwise, require_inner_reduction
from polyfuse.target import Target
from polyfuse.transform import distribute

_FEW_TRIPS = 15
"""A reduction this short would spend its time combining lanes."""
_MOST_INTERLEAVED = 4
"""The compiler sorts rows this short into lanes by shuffles, which beats a load for each lane."""
_MOST_UNROLLED = 16
_ROWS_PER_CORE, _FEW_ROWS = 2, 1024


class Transpose(NestRule, CPUScheduleRule):
    """An elementwise nest whose arrays run along different loops: tiles that stay in the cache."""

    # The lines of a few columns stay in the cache even if all fall into one of its sets.
    parameters: ClassVar = {
        "rows": (256, 32, 64, 1024),
        "columns": (None, 8, 16, 32, 64),
        "bundle": (None, 1, 4, 8),
    }

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        require_elementwise(nest)
        *outer, last = nest.by_stride(nest.inames)
        # Elements of 8 bytes gain nothing from a transposition in registers.
        usual_width, usual_bundle = (32, 4) if nest.item_bytes == 4 else (16, 1)
        height, width = self.values["rows"], self.values["columns"] or usual_width
        across = [iname for iname in outer if iname in nest.unit_stride_against(last)]
        if not across or not nest.is_long(last, width):
            return "its arrays run along one loop"
        row, outer = across[-1], [iname for iname in outer if iname != across[-1]]
        bundle = self.values["bundle"] or usual_bundle
        is_bundled = nest.can_vectorize and bundle > 1 and nest.is_long(row, bundle)
        if nest.is_long(row, height):
            kernel, rows, row = directives.split(kernel, row, height)
            outer.append(rows)
        kernel, tiles, last = directives.split(kernel, last, width)
        order, lanes = [row, last], {last: "vec"} if nest.can_vectorize else {}
        if is_bundled:
            # Rows inside the lanes are loaded as a block, and transposed in registers.
            kernel, row, copy = directives.split(kernel, row, bundle)
            order, lanes = [row, last, copy], {**lanes, copy: "unr"}
        return directives.on_cores(kernel, [*outer, tiles], order, lanes)


class Elementwise(NestRule, CPUScheduleRule):
    """A perfect nest of independent iterations: blocks over the cores, the closest loop `vec`."""

    parameters: ClassVar = {"block": (4096, 1024, 16384, 65536)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        require_elementwise(nest)
        order = nest.by_stride(nest.inames)
        short: list[str] = []
        while len(order) > 1 and not nest.is_long(order[-1], 3):
            short.insert(0, order.pop())
        # Around a short unit-stride loop, lanes would have to gather and scatter.
        is_strided = bool(short) and nest.stride_cost(order[-1]) > 0
        # Lanes that are all loaded and stored one by one only slow the build, unless there is math.
        vec = not is_strided and (nest.stride_cost(order[-1]) < 1 or _has_calls(nest))
        kernel = _blocked(kernel, nest, order, short, self.values["block"], vec=vec)
        return _unrolled(kernel, nest, short) if is_strided else kernel


class RowReduction(NestRule, CPUScheduleRule):
    """Reductions along rows, and chains of them as in softmax: a row per group, loops `vec`."""

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        require_inner_reduction(nest)
        if column := _column_loop(nest):
            return f"vectors along {column} suit the memory layout better than along the rows"
        rows = nest.by_stride(nest.independent)
        ordered = directives.nested(kernel, [*rows, *nest.inner])
        ordered = directives.with_values_reused(ordered, nest.innermost)
        tags = vector_tags(nest.found_in(ordered))
        return directives.tagged(ordered, {**directives.group_tags(rows), **tags})


class LongRows(NestRule, CPUScheduleRule):
    """Reductions along too few rows for the cores: groups take blocks of each pass over a row."""

    parameters: ClassVar = {"block": (16384, 4096, 65536)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        require_inner_reduction(nest)
        rows, block = nest.independent, self.values["block"]
        if (_trips(nest, rows) or math.inf) >= _ROWS_PER_CORE * target.cores:
            return "it may have rows enough for the cores"
        if len(rows) > 2 or _column_loop(nest):
            return "its rows have three loops, or don't lie along memory"
        long = [iname for iname in nest.inner if nest.is_long(iname, block)]
        if not long or not set(long) <= set(nest.innermost):
            return "its rows are short, or have rows of their own"
        kernel = directives.nested(kernel, [*rows, *nest.inner])
        tags = vector_tags(nest.found_in(kernel))
        tags |= dict(zip(reversed(rows), ("g.1", "g.2")))
        for iname in long:
            kernel, blocks, inner = directives.split(kernel, iname, block)
            tags |= {blocks: "g.0", inner: tags.pop(iname)} if iname in tags else {blocks: "g.0"}
        return directives.tagged(kernel, tags)


class ColumnPasses(NestRule, CPUScheduleRule):
    """Several reductions down a few long columns: a nest for each, whose rows the cores share."""

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        require_inner_reduction(nest)
        column, passes = _column_loop(nest), nest.inner_nests()
        if nest.independent != (column,) or column != nest.inames[0] or len(passes) < 2:
            return "it doesn't make several passes down each column"
        block = ColumnReduction().values["block"]
        if nest.is_long(column, block * (target.cores - 1)):
            return "it may have columns enough for the cores"
        if not all(nest.is_long(part.inames[0], _FEW_ROWS) for part in passes):
            return "its columns are short"
        return distribute(kernel, column)


class ColumnReduction(NestRule, CPUScheduleRule):
    """Reductions across rows: a block of columns per group, with a lane for each column."""

    parameters: ClassVar = {"block": (256, 64, 1024, 4096)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        require_inner_reduction(nest)
        column = _column_loop(nest)
        if column is None:
            return "the reductions already run along the memory layout"
        outer = [iname for iname in nest.by_stride(nest.independent) if iname != column]
        inner, block = nest.inner, self.values["block"]
        if _are_short(nest, inner):
            # The accumulators stay in registers if the lanes go around the short loops.
            vec = nest.stride_cost(column) == 0 or (_trips(nest, inner) or 0) > _MOST_INTERLEAVED
            kernel = _blocked(kernel, nest, [*outer, column], inner, block, vec=vec)
            return kernel if vec else _unrolled(kernel, nest, inner)
        return _blocked(kernel, nest, [*outer, column], (), block, vec=True, between=inner)


class FullReduction(NestRule, CPUScheduleRule):
    """A reduction over the outermost loop: a partial result per block, combined afterwards."""

    parameters: ClassVar = {"block": (16384, 4096, 65536)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        if nest.independent:
            return f"loop {nest.independent[0]} is not a reduction"
        order = list(nest.inames)
        if nest.only_reduces:
            order = nest.by_stride(order)
        outer, block = order[0], self.values["block"]
        if nest.carries(outer) != "reduction":
            return f"loop {outer} is not a reduction"
        kernel = directives.nested(kernel, order)
        nest = nest.found_in(kernel)
        tags, inner_trips = vector_tags(nest), _trips(nest, order[1:])
        rows = 1 if inner_trips is None else max(block // max(inner_trips, 1), 1)
        if not nest.is_long(outer, rows):
            return (
                directives.tagged(kernel, tags)
                if tags
                else "it is too small to gain from a schedule"
            )
        if rows == 1:
            return directives.tagged(kernel, {**tags, outer: "g.0"})
        lanes = tags.pop(outer, None)
        kernel, _, _ = directives.split(kernel, outer, rows, outer_tag="g.0", inner_tag=lanes)
        return directives.tagged(kernel, tags)


class CPUFallback(NestRule, CPUScheduleRule):
    """Any nest: whatever is legal and worth it, in the loops' written order."""

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        tags = {i: tag for i, tag in vector_tags(nest).items() if nest.stride_cost(i) < 0.75}
        for iname in _outermost_parallel(nest):
            # Inside a sequential loop each pass may take a launch, which one row doesn't repay.
            if _trips(nest, nest.inside(iname)) is None or iname == nest.inames[0]:
                tags.setdefault(iname, "g.0")
        result = directives.tagged_where_legal(kernel, tags, target)
        return "no loop can run in parallel or in vectors" if result is kernel else result


def _outermost_parallel(nest: LoopNest) -> list[str]:
    """The loops that carry nothing, and lie inside no other such loop."""
    found: list[str] = []
    covered: set[str] = set()
    for iname in nest.inames:
        inside = nest.inside(iname)
        is_apart = iname not in covered and covered.isdisjoint(inside)
        if is_apart and nest.is_long(iname, 1) and nest.carries(iname) is None:
            found.append(iname)
            covered.update(inside)
    return found


def _trips(nest: LoopNest, inames: Sequence[str]) -> int | None:
    """The most iterations that a statement makes in these loops, if that is a constant."""
    trips = {iname: count for iname in inames if (count := nest.trips(iname)) is not None}
    if len(trips) < len(inames):
        return None
    return max(math.prod(trips.get(iname, 1) for iname in s.loops) for s in nest.statements)


def _has_calls(nest: LoopNest) -> bool:
    values = [statement.value for statement in nest.statements]
    return contains(values, p.Call | p.Power | p.Quotient)


def _are_short(nest: LoopNest, inames: Sequence[str]) -> bool:
    return not any(nest.is_long(iname, _FEW_TRIPS) for iname in inames)


def _unrolled(kernel: Kernel, nest: LoopNest, inames: Sequence[str]) -> Kernel:
    """The kernel with these short loops unrolled, if that leaves it small."""
    is_small = (_trips(nest, inames) or 0) <= _MOST_UNROLLED and all(map(nest.is_fixed, inames))
    return directives.tagged(kernel, dict.fromkeys(inames if is_small else (), "unr"))


def _column_loop(nest: LoopNest) -> str | None:
    """The independent loop that makes better vectors than the other loops do, if there is one."""
    long = [iname for iname in nest.independent if nest.is_long(iname, 3)]
    if not long or nest.has_data_dependent_bounds:
        return None
    column = nest.by_stride(long)[-1]
    inner = nest.inner
    last = {i for s in nest.statements for i in [i for i in s.loops if i in inner][-1:]}
    # A loop over the blocks of a row says nothing of the vectors inside a block.
    last = {iname for iname in last if last.isdisjoint(nest.inside(iname))}
    if (
        _are_short(nest, inner)
        and not _are_short(nest, [column])
        and all(map(nest.is_fixed, inner))
    ):
        return column
    ours, theirs = nest.stride_cost(column), max(map(nest.stride_cost, last))
    return column if ours < theirs or (ours == theirs and _are_short(nest, inner)) else None


def _blocked(
    kernel: Kernel,
    nest: LoopNest,
    order: Sequence[str],
    within: Sequence[str],
    block: int,
    *,
    vec: bool,
    between: Sequence[str] = (),
) -> Kernel:
    """Groups for the independent loops in `order`, and blocks of the last one.

    The loops nest as: the groups, `between`, a block's own loop, `within`.
    """
    *outer, last = order
    lanes = "vec" if vec and nest.fills_vectors(last) else None
    tags = {last: lanes} if lanes else {}
    if nest.is_long(last, block):
        axis = "g.0" if len(outer) < 3 else None
        kernel, blocks, last = directives.split(
            kernel, last, block, outer_tag=axis, inner_tag=lanes
        )
        outer, tags = [*outer, blocks], {}
    kernel = directives.nested(kernel, [*outer, *between, last, *within])
    groups = {i: tag for i, tag in directives.group_tags(outer).items() if not kernel.nest.tags[i]}
    return directives.tagged(kernel, {**groups, **tags})
