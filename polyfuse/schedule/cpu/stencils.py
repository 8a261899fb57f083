"""The CPU rules for nests whose neighbouring iterations read the same elements."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import ClassVar

from polyfuse.ir.expressions import Expr, free_names, indices, linear_form, name_of, subtract, walk
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule import directives
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import CPUScheduleRule, Declined, NestRule
from polyfuse.schedule.structure import require_elementwise, require_inner_reduction
from polyfuse.target import Target
from polyfuse.transform.memory.row_buffers import buffer_rows, share_saved

_LEAST_SAVED = 0.1
_SHORTEST_BUFFERED = 32
_LONGEST_UNROLLED = 7


class Stencil(NestRule, CPUScheduleRule):
    """One sweep that reads neighbouring rows or planes: tiles in which those are still cached."""

    parameters: ClassVar[Mapping[str, Sequence[int]]] = {
        "rows": (16, 4, 8, 32, 64, 128),
        "block": (2048, 128, 256, 512, 1024, 8192),
    }

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        _require_sweep(nest)
        return self._tiled(kernel, nest)[0]

    def _tiled(self, kernel: Kernel, nest: LoopNest) -> tuple[Kernel, list[str]]:
        """The kernel in tiles, and the loops inside a tile."""
        *outer, last = nest.by_stride(nest.inames)
        tiles, points = list(outer[:-2]), []
        lengths = dict.fromkeys(outer[-2:], self.values["rows"]) | {last: self.values["block"]}
        for iname, length in lengths.items():
            if nest.is_long(iname, length):
                kernel, tile, iname = directives.split(kernel, iname, length)
                tiles.append(tile)
            points.append(iname)
        return directives.on_cores(kernel, tiles, points, {points[-1]: "vec"}), points


class StencilChain(Stencil):
    """A stencil of stencils, such as a separable filter: each stage once, a row at a time."""

    # Each tile computes the rows above it again, so tiles are taller.
    parameters: ClassVar = {"rows": (32, 16, 64, 128), "block": (2048, 512, 1024, 8192)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        _require_sweep(nest)
        order = nest.by_stride(nest.inames)
        if not nest.is_long(order[-1], _SHORTEST_BUFFERED):
            return "its rows are too short to repay a loop for each stage"
        if share_saved(directives.nested(kernel, order), *order[-2:]) < _LEAST_SAVED:
            return "neighbouring points share too little of their work"
        kernel, points = self._tiled(kernel, nest)
        return buffer_rows(kernel, *points[-2:])


class Convolution(NestRule, CPUScheduleRule):
    """A reduction over a sliding window: a lane for each output, and several vectors of totals."""

    parameters: ClassVar = {"totals": (8, 2, 4, 6, 12)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        require_inner_reduction(nest)
        reduced = nest.inner
        sliding = (free_names(index) for read in _elements(nest) for index in indices(read))
        windows = [names for names in sliding if names & {*reduced} and names & {*nest.independent}]
        # A split reduction also adds two loops in an index, but they are both reduced.
        if not windows or nest.has_data_dependent_bounds:
            return "no window slides along an array"
        if any(nest.carries(iname) == "dependence" for iname in reduced):
            return "its inner loops do more than reduce"
        long = [i for i in nest.by_stride(nest.independent) if nest.fills_vectors(i)]
        if not long or nest.stride_cost(long[-1]) > 0.5:
            return "no long loop over the outputs runs along the arrays"
        lane, count = long[-1], self.values["totals"]
        outer = [iname for iname in nest.by_stride(nest.independent) if iname != lane]
        used = [free_names(indices(read)) for read in _elements(nest, innermost=True)]
        # Totals along a loop that the vector operands don't use share each vector that is loaded.
        sharing = [i for i in long[:-1] if not any({i, lane} <= names for names in used)]
        short = [i for i in reduced if not nest.is_long(i, _LONGEST_UNROLLED)]
        unrolled, width = short[-1:], max(target.vector_bytes // nest.item_bytes, 1)
        downward = [(i, r) for i in long[:-1] for r in short if {i, r} in windows]
        taps = [r for r in reduced[-1:] if {lane, r} in windows and nest.is_long(r, 2 * width - 1)]
        if sharing:
            outer.remove(sharing[-1])
            kernel, tile, copy = directives.split(kernel, sharing[-1], count)
            tiles, order, tags = [tile], [lane, *reduced, copy], {copy: "ilp"}
        elif downward:
            # Neighbouring rows of outputs load the same vectors, one step of the window apart.
            row, step = downward[-1]
            outer.remove(row)
            kernel, rows, copy = directives.split(kernel, row, max(count // 2, 1))
            kernel, tile, lane = directives.split(kernel, lane, 2 * width)
            order = [*(i for i in reduced if i != step), step, copy, lane]
            tiles, unrolled, tags = [rows, tile], [step], {copy: "ilp"}
        else:
            kernel, tile, lane = directives.split(kernel, lane, count * width)
            tiles, order, tags = [tile], [*reduced, lane], {}
            if taps:
                # So do taps that lie a vector apart.
                kernel, blocks, tap = directives.split(kernel, taps[0], 2 * width)
                kernel, pair, tap = directives.split(kernel, tap, width)
                order, unrolled = [*reduced[:-1], blocks, tap, pair, lane], [pair]
        tags |= {lane: "vec", **dict.fromkeys(unrolled, "unr")}
        return directives.on_cores(kernel, [*outer, *tiles], order, tags)


def _require_sweep(nest: LoopNest) -> None:
    require_elementwise(nest)
    *outer, last = nest.by_stride(nest.inames)
    if _shifted_loops(nest).isdisjoint(outer):
        raise Declined("it reads no array at two neighbouring rows")
    if nest.stride_cost(last) > 0 or not nest.fills_vectors(last):
        raise Declined("no long loop runs along all its arrays")


def _elements(nest: LoopNest, *, innermost: bool = False) -> Iterator[Expr]:
    """The array elements that the nest reads, or only its deepest statements."""
    depth = max(len(statement.loops) for statement in nest.statements) if innermost else 0
    for statement in nest.statements:
        if len(statement.loops) >= depth:
            yield from (node for node in walk(statement.value) if indices(node))


def _shifted_loops(nest: LoopNest) -> set[str]:
    """The loops along which two reads of one array lie a constant distance apart."""
    return {
        iname
        for a, b in combinations(dict.fromkeys(_elements(nest)), 2)
        if name_of(a) == name_of(b)
        for ours, theirs in zip(indices(a), indices(b))
        if ours != theirs and linear_form(subtract(ours, theirs)) is not None
        if free_names(ours) == free_names(theirs)
        for iname in free_names(ours)
    }
