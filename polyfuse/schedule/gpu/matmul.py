"""Matrix products: tiles in local memory, and a tile of totals in each work-item's registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from polyfuse.analysis.contractions import Contraction, find_contractions
from polyfuse.ir.expressions import indices
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.references import Reference
from polyfuse.schedule import moves
from polyfuse.schedule.gpu.base import (
    UNKNOWN_ITEM_BYTES,
    GPURule,
    at_most,
    elements,
    item_bytes,
    total_trips,
)
from polyfuse.schedule.gpu.copies import Copy, distinct_footprints, prefetched, share_out
from polyfuse.schedule.gpu.splitting import Part, Splitter
from polyfuse.schedule.nests import LoopNest, axes_along, sole_axis
from polyfuse.target import Target
from polyfuse.transform import (
    add_prefetch,
    buffer_array,
    shift,
    tag_array_axes,
)

_THIN = 7
"""With a loop this short, too little is reused to repay the copies."""
_LANES = 4
_SIDE_ITEMS = 16
_TOTAL_BYTES = 256
"""The totals get half of the registers that a work-item has when two groups share a core."""


@dataclass(frozen=True)
class _Side:
    """How a tile's rows, or its columns, are dealt out."""

    items: int
    per_item: int

    @property
    def length(self) -> int:
        return self.items * self.per_item

    @property
    def lanes(self) -> int:
        return _LANES if self.per_item % _LANES == 0 else 1

    def parts(self, axis: str, lane_tag: str) -> list[Part]:
        # Neighbouring work-items read neighbouring vectors of local memory, which has no conflicts.
        steps, items = self.per_item // self.lanes, Part("item", self.items, axis)
        return [Part("tile"), Part("step", steps, "unr"), items, Part("lane", self.lanes, lane_tag)]


@dataclass(frozen=True)
class _Operand:
    use: Reference
    side: str
    """The row or column loop that it moves with."""
    depth: str


class GPUMatmul(GPURule):
    """A contraction with rows and columns, and whatever is done with each total afterwards."""

    parameters: ClassVar = {"rows": (8, 4, 2), "columns": (8, 4, 2), "depth": (8, 16, 32)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        found = find_contractions(kernel.nest, nest.statements, nest.enclosing)
        found = [contraction for contraction in found if contraction.columns]
        if not found:
            return "it has no contraction with both rows and columns"
        if nest.has_data_dependent_bounds:
            return "its loops' bounds depend on data"
        row, column = (_longest(nest, loops) for loops in (found[0].rows, found[0].columns))
        if not {row, column} <= set(nest.independent):
            return f"{row} and {column} are not independent loops around all the statements"
        depths = list(dict.fromkeys(_longest(nest, contraction.depth) for contraction in found))
        if not all(moves.is_long(nest, iname, _THIN) for iname in (row, column, *depths)):
            return "it is too thin for tiles"
        operands = [
            each for depth in depths for each in _operands(kernel, nest, row, column, depth)
        ]
        if {operand.side for operand in operands} != {row, column}:
            return "its operands are not tiles of arrays"
        sides, depth = self._shape(kernel, target, nest, operands, row, column)
        if not depth:
            return "no tiles of its operands fit in local memory"
        lengths = {iname: side.length for iname, side in sides.items()}
        if not any(moves.is_long(nest, i, lengths.get(i, 1)) for i in nest.independent):
            return "all of it is a single tile"
        inner = [iname for iname in nest.inames if iname not in nest.independent]
        kernel = _with_scalar_totals(moves.nested(kernel, [*nest.independent, *inner]), found)
        return _Tiling(kernel, nest.found_in(kernel), sides, depth).result(operands)

    def _shape(
        self,
        kernel: Kernel,
        target: Target,
        nest: LoopNest,
        operands: Sequence[_Operand],
        row: str,
        column: str,
    ) -> tuple[dict[str, _Side], int]:
        """The largest tile within the parameters that the registers and local memory hold."""
        width = min(_SIDE_ITEMS, target.max_group_size)
        height = min(_SIDE_ITEMS, target.max_group_size // width)
        sides = {
            iname: _Side(items, max(at_most(items * self.values[name], nest, iname) // items, 1))
            for iname, items, name in ((row, height, "rows"), (column, width, "columns"))
        }
        sizes = [item_bytes(kernel, each.use.array) or UNKNOWN_ITEM_BYTES for each in operands]
        names = {statement.writes or "" for statement in nest.statements if statement.accumulation}
        total_bytes = sum(max(item_bytes(kernel, name) or 0, 4) for name in names)
        depth = self.values["depth"]
        while True:
            totals = sides[row].per_item * sides[column].per_item
            lengths = (sides[operand.side].length + _LANES for operand in operands)
            fits = depth * sum(n * s for n, s in zip(lengths, sizes)) <= target.local_memory_bytes
            if fits and (totals * total_bytes <= _TOTAL_BYTES or totals == 1):
                return sides, depth
            if totals == 1 or (not fits and depth > _THIN + 1):
                depth //= 2
            else:
                larger = max(sides, key=lambda iname: sides[iname].per_item)
                sides[larger] = replace(sides[larger], per_item=sides[larger].per_item // 2)


def _longest(nest: LoopNest, inames: Sequence[str]) -> str:
    """The longest loop, and of those the closest in memory."""
    return max(moves.by_stride(nest, inames)[::-1], key=lambda i: min(total_trips(nest, [i]), 64))


def _operands(kernel: Kernel, nest: LoopNest, row: str, column: str, depth: str) -> list[_Operand]:
    """The reads inside `depth` that move along it on one axis, and along one side on another."""
    uses = elements(kernel, (s for s in nest.statements if depth in s.loops))
    written = {statement.writes for statement in nest.statements}
    return [
        _Operand(use, side, depth)
        for use in distinct_footprints([use for use in uses if use.array not in written])
        for side, other in ((row, column), (column, row))
        if len({sole_axis(use.index, side), sole_axis(use.index, depth), None}) == 3
        if not axes_along(use.index, other)
    ]


def _with_scalar_totals(kernel: Kernel, found: Sequence[Contraction]) -> Kernel:
    """The kernel with each total in a temporary."""
    for contraction in found:
        if indices(contraction.update.target):
            name, within = contraction.update.writes or "", f"id:{contraction.update.instruction}"
            kernel = buffer_array(kernel, name, ",".join(contraction.depth), within=within)
    return kernel


class _Tiling:
    def __init__(self, kernel: Kernel, nest: LoopNest, sides: dict[str, _Side], depth: int) -> None:
        self._splitter, self._nest, self._sides, self._depth = Splitter(kernel), nest, sides, depth
        self._lane_tag = "vec" if nest.can_vectorize else "unr"

    def result(self, operands: Sequence[_Operand]) -> Kernel:
        splitter, nest, (row, column) = self._splitter, self._nest, self._sides
        down = splitter.split(row, *self._sides[row].parts("l.1", "unr"))
        across = splitter.split(column, *self._sides[column].parts("l.0", self._lane_tag))
        batch = [i for i in moves.by_stride(nest, nest.independent) if i not in self._sides]
        outer = splitter.on_groups(nest, [*batch, *down["tile"], *across["tile"]])
        depths = {
            depth: splitter.split(depth, Part("tile"), Part("step", self._depth, "unr"))
            for depth in dict.fromkeys(operand.depth for operand in operands)
        }
        inner = [iname for iname in nest.inames if iname not in nest.independent]
        others = [iname for iname in inner if iname not in depths]
        items = [*down["item"], *across["item"]]
        registers = [*down["step"], *down["lane"], *across["step"], *across["lane"]]
        sweeps = [iname for parts in depths.values() for iname in (*parts["tile"], *parts["step"])]
        splitter.applied([*outer, *items, *others, *sweeps, *registers])
        for depth, parts in depths.items():
            around = [iname for iname in others if _share_a_statement(nest, iname, depth)]
            sweep, around = [*items, *registers, *parts["step"]], [*outer, *around, *parts["tile"]]
            own = [operand for operand in operands if operand.depth == depth]
            copies = [self._copied(operand, sweep, around) for operand in own]
            self._fill(own, copies, around, parts["tile"])
        return splitter.applied()

    def _copied(self, operand: _Operand, sweep: list[str], outer: list[str]) -> Copy:
        """A local copy in which the rows or columns of a work-item are neighbours."""
        splitter, use = self._splitter, operand.use
        is_turned = axes_along(use.index, operand.side) < axes_along(use.index, operand.depth)
        # A vector of padding keeps vectors aligned, and spreads a turning copy over the banks.
        padding = [_LANES, 0] if is_turned else [_LANES]
        splitter.kernel, copy = prefetched(splitter.kernel, self._nest, use, sweep, outer, padding)
        if is_turned:
            splitter.kernel = tag_array_axes(splitter.kernel, copy.name, "f,f")
        return copy

    def _fill(
        self, operands: list[_Operand], copies: list[Copy], outer: list[str], tiles: list[str]
    ) -> None:
        """Share the copies out. Each is loaded a tile ahead, while the last tile is multiplied."""
        splitter, (height, width) = self._splitter, (side.items for side in self._sides.values())
        loads = []
        for operand, copy in zip(operands, copies):
            loops = copy.loops
            if tiles and (share := _even_share(copy, height * width)):
                load, loops = self._through_registers(operand, copy, outer, *share)
                loads.append(f"id:{load}")
            share_out(splitter, loops, height, width)
        splitter.applied()
        if loads:
            stores = " or ".join(f"id:{copy.id}" for copy in copies)
            splitter.kernel = shift(splitter.kernel, tiles[0], -1, " or ".join(loads), after=stores)

    def _through_registers(
        self, operand: _Operand, copy: Copy, outer: list[str], turns: int, lanes: int
    ) -> tuple[str, dict[str, int]]:
        """Load each work-item's share first. Returns that load's id, and the loops over shares."""
        splitter, ((far, rows), (near, length)) = self._splitter, copy.loops.items()
        slow = splitter.split(far, Part("item"), Part("turn", turns, "unr"))
        fast = splitter.split(near, Part("item"), Part("lane", lanes, self._lane_tag))
        shares = dict.fromkeys(slow["item"], rows // turns)
        shares |= dict.fromkeys(fast["item"], length // lanes)
        (source,) = (
            use
            for use in elements(splitter.kernel, splitter.kernel.nest.users[operand.use.array])
            if use.statement.id == copy.id and not use.is_write
        )
        own = sorted([*slow["turn"], *fast["lane"]], key=lambda i: axes_along(source.index, i))
        name = splitter.kernel.entry.get_var_name_generator()(f"{operand.use.array}_next")
        splitter.kernel = add_prefetch(
            splitter.kernel,
            operand.use.array,
            ",".join(own),
            temporary_name=name,
            fetch_outer_inames=",".join([*self._nest.enclosing, *outer, *shares]),
            within=f"id:{copy.id}",
        )
        load = splitter.kernel.nest.users[name][0]
        splitter.tags |= {
            i.name: splitter.tags[iname] for i, iname in zip(indices(load.target), own)
        }
        return load.id, shares


def _even_share(copy: Copy, items: int) -> tuple[int, int] | None:
    """The rows and the neighbouring elements that each work-item copies, if all can copy alike."""
    if len(copy.loops) != 2:
        return None
    rows, length = copy.loops.values()
    per_item, rest = divmod(rows * length, items)
    lanes = min(per_item, _LANES)
    if rest or length % lanes or per_item % lanes or rows % (per_item // lanes):
        return None
    return per_item // lanes, lanes


def _share_a_statement(nest: LoopNest, a: str, b: str) -> bool:
    return any(a in statement.loops and b in statement.loops for statement in nest.statements)
