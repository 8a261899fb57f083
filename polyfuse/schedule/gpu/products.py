"""What the rules for matrix products share: recognising one, and cutting it into staged tiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from polyfuse.analysis.contractions import (
    Contraction,
    definition,
    find_contractions,
    inlined,
    loops_used,
)
from polyfuse.errors import TransformError
from polyfuse.ir.expressions import Expr, free_names, indices, name_of, walk
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule import moves
from polyfuse.schedule.gpu.base import total_trips
from polyfuse.schedule.gpu.splitting import Part, Splitter
from polyfuse.schedule.nests import LoopNest
from polyfuse.transform import assignment_to_subst, buffer_array
from polyfuse.transform.memory.tiles import stage_operands

THIN = 7
"""With a loop this short, too little is reused to repay the copies."""
_LONGEST_JOINED = 256


@dataclass(frozen=True)
class Product:
    """A nest of contractions over the same rows and columns, with their totals in scalars."""

    kernel: Kernel
    nest: LoopNest
    found: Sequence[Contraction]
    row: str
    column: str

    @property
    def depths(self) -> list[str]:
        """The loop to tile of each sum."""
        return list(dict.fromkeys(_longest(self.nest, each.depth) for each in self.found))

    def operands(self, side: str, depth: str) -> list[Expr]:
        """The parts of the terms that move along both loops."""
        parts = (part for each in self.found for part in (*each.left, *each.right))
        return list(dict.fromkeys(part for part in parts if {side, depth} <= free_names(part)))

    def runs_along(self, side: str, depth: str) -> bool:
        """Whether neighbours along the side, rather than along the sum, are close in memory."""
        for node in walk(self.operands(side, depth)):
            if {side, depth} <= free_names(indices(node)):
                unit = self.nest.unit_axis(name_of(node))
                return unit is not None and side in free_names(indices(node)[unit])
        return False


def find_product(kernel: Kernel, nest: LoopNest) -> Product | str:
    found = _contractions(kernel, nest)
    if not found:
        return "it has no contraction with both rows and columns"
    if nest.has_data_dependent_bounds:
        return "its loops' bounds depend on data"
    row, column = (_longest(nest, loops) for loops in (found[0].rows, found[0].columns))
    if not {row, column} <= set(nest.independent):
        return f"{row} and {column} are not independent loops around all the statements"
    inner = [iname for iname in nest.inames if iname not in nest.independent]
    kernel = moves.nested(kernel, [*nest.independent, *inner])
    kernel = _with_operands_inlined(with_depths_joined(kernel, found), nest, row, column)
    for each in _contractions(kernel, nest.found_in(kernel)):
        if indices(each.update.target):
            name, within = each.update.writes or "", f"id:{each.update.instruction}"
            kernel = buffer_array(kernel, name, ",".join(each.depth), within=within)
    nest = nest.found_in(kernel)
    product = Product(kernel, nest, _contractions(kernel, nest), row, column)
    if not all(moves.is_long(nest, iname, THIN) for iname in (row, column, *product.depths)):
        return "it is too thin for tiles"
    if not all(any(product.operands(x, depth) for depth in product.depths) for x in (row, column)):
        return "its operands are not tiles of arrays"
    return product


def _contractions(kernel: Kernel, nest: LoopNest) -> list[Contraction]:
    found = find_contractions(kernel.nest, nest.statements, nest.enclosing)
    return [contraction for contraction in found if contraction.columns]


def _longest(nest: LoopNest, inames: Sequence[str]) -> str:
    """The longest loop, and of those the closest in memory."""
    return max(moves.by_stride(nest, inames)[::-1], key=lambda i: min(total_trips(nest, [i]), 64))


def with_depths_joined(kernel: Kernel, found: Sequence[Contraction]) -> Kernel:
    """One loop for a sum that is written by groups of weights, or by bytes and their halves."""
    for each in found:
        nest = next(x for x in LoopNest.all(kernel) if each.depth[0] in x.inames)
        inner = each.depth[1:]
        if inner and all(map(nest.is_fixed, inner)) and total_trips(nest, inner) <= _LONGEST_JOINED:
            index = (i for node in walk(each.term) for i in indices(node))
            # A window's offsets are added to other loops, so it has no tiles along them.
            is_window = any(
                len(names := free_names(i) & set(nest.inames)) > 1 and names & set(each.depth)
                for i in index
            )
            with suppress(TransformError):
                splitter = Splitter(kernel)
                splitter.join(each.depth[:1] if is_window else each.depth)
                kernel = splitter.kernel
    return kernel


def _with_operands_inlined(kernel: Kernel, nest: LoopNest, row: str, column: str) -> Kernel:
    """Without the scalars in which a sum's loop decodes one side, so that a tile can hold that."""
    skipped: set[str] = set()
    while name := _decoded_scalar(kernel, nest.found_in(kernel), {row, column}, skipped):
        skipped.add(name)
        with suppress(TransformError):
            kernel = assignment_to_subst(kernel, name)
    return kernel


def _decoded_scalar(
    kernel: Kernel, nest: LoopNest, sides: set[str], skipped: set[str]
) -> str | None:
    whole = kernel.nest
    for each in _contractions(kernel, nest):
        for reader in (s for s in nest.statements if not set(each.depth).isdisjoint(s.loops)):
            for name in sorted(reader.reads - skipped):
                writer = definition(whole, name, reader)
                if writer is None or set(each.depth).isdisjoint(writer.loops):
                    continue
                if not sides <= loops_used(whole, inlined(whole, writer, writer.value)):
                    return name
    return None


class Tile(NamedTuple):
    """An operand in local memory."""

    name: str
    fill: str
    """The id of the instruction that fills it."""
    side: str
    """Its loop over the rows or the columns."""
    depth: str
    loops: dict[str, int]
    """The length of both, with the one that runs along the source's memory last."""


class Tiling:
    """A product with a group for each tile of its result.

    The loops in `inside` go over one tile. They are the rule's to deal out.
    """

    def __init__(self, product: Product, lengths: Mapping[str, int]) -> None:
        self._product, self._lengths, nest = product, lengths, product.nest
        self.splitter = splitter = Splitter(product.kernel)
        sides = (product.row, product.column)
        parts = {i: splitter.split(i, Part("tile"), Part("in", n)) for i, n in lengths.items()}
        self.inside = {iname: parts[iname]["in"][0] for iname in lengths}
        self.sweeps = {depth: parts[depth]["tile"] for depth in product.depths}
        """Each sum's loop over its tiles, if it has several."""
        batch = [i for i in moves.by_stride(nest, nest.independent) if i not in sides]
        tiles = [*batch, *(iname for side in sides for iname in parts[side]["tile"])]
        self._groups = splitter.on_groups(nest, tiles)
        self._others = [i for i in nest.inames if i not in (*nest.independent, *lengths)]
        self.outer = [*self._groups, *self._others, *(i for x in self.sweeps.values() for i in x)]
        splitter.applied([*self.outer, *self.inside.values()])

    def around(self, depth: str) -> list[str]:
        """The loops in each iteration of which a sum's tiles are filled."""
        nest = self._product.nest
        users = [statement for statement in nest.statements if depth in statement.loops]
        others = [iname for iname in self._others if any(iname in s.loops for s in users)]
        return [*nest.enclosing, *self._groups, *others, *self.sweeps[depth]]

    def stage(
        self, side: str, depth: str, *, side_last: bool, padding: int, **options: Any
    ) -> list[Tile]:
        """Put the operands along a side into tiles, whose last axis is longer by `padding`."""
        product, before = self._product, self.splitter.kernel
        if not product.operands(side, depth):
            return []
        axes = [depth, side] if side_last else [side, depth]
        inames = ",".join(self.inside[iname] for iname in axes)
        shape = [self._lengths[axes[0]], self._lengths[axes[1]] + padding]
        kernel = stage_operands(
            before, inames, ",".join(self.around(depth)), shape=shape, **options
        )
        self.splitter.kernel, tiles = kernel, []
        for name in (
            name for name in kernel.nest.temporaries if name not in before.nest.temporaries
        ):
            fill = kernel.nest.users[name][0]
            own = dict(zip(axes, map(name_of, indices(fill.target))))
            order = [depth, side] if product.runs_along(side, depth) else [side, depth]
            loops = {own[iname]: self._lengths[iname] for iname in order}
            tiles.append(Tile(name, fill.id, own[side], own[depth], loops))
        return tiles
