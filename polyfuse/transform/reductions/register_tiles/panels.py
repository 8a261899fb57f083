"""Packing: an operand's values for one block of the depth, in a panel for each tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pymbolic.primitives as p

from polyfuse.adapter import TemporaryVariable
from polyfuse.ir import regions
from polyfuse.ir.expressions import Expr, add, element
from polyfuse.ir.regions import Region
from polyfuse.transform.reductions.register_tiles.blocks import (
    ACROSS_DEPTH,
    ALONG_DEPTH,
    BlockedLoop,
    Builder,
    Frame,
    Side,
    substituted,
)

_LINE_PADDING = 16
"""Elements between the left's lines, which a power of two apart would compete for a cache set."""


@dataclass(frozen=True)
class Slab:
    """A block of the rows and columns, over one block of the depth."""

    frame: Frame
    depth: BlockedLoop
    loops: tuple[str, ...]
    renamed: Mapping[str, Expr]
    """The old loops that stay whole, in terms of the new ones."""
    terms: Region
    """Where the contraction has a term, in its old row, column and depth loops."""

    @property
    def cuts(self) -> tuple[BlockedLoop, ...]:
        return self.frame.rows.cut, self.frame.columns.cut, self.depth

    @property
    def has_terms(self) -> Region:
        inside = (regions.between(c.at(0), p.Variable(c.iname), c.at(c.block)) for c in self.cuts)
        own = regions.intersect([self.terms, *inside])
        return regions.without(own, (cut.iname for cut in self.cuts))


class PackedOperand:
    """A temporary for one operand. Making it adds the items that fill it."""

    def __init__(self, builder: Builder, slab: Slab, side: Side, operand: Expr) -> None:
        self._builder, self._slab, self.side, self.operand = builder, slab, side, operand
        # The tile takes single elements from the left, so there a line can stay in one piece.
        self._lines = side.source if side is slab.frame.rows else None
        shape: tuple[int, ...] = (side.tiles, slab.depth.block + 1, side.tile)
        if self._lines == ALONG_DEPTH:
            shape = (side.cut.block, slab.depth.block + _LINE_PADDING)
        elif self._lines == ACROSS_DEPTH:
            shape = (slab.depth.block, side.cut.block + _LINE_PADDING)
        self._name = builder.draft.fresh_name("left_panels" if self._lines else "right_panels")
        builder.draft.temporaries[self._name] = TemporaryVariable(self._name, shape=shape)
        self._pad()
        self._pack()

    def slot(self, tile: Expr, step: Expr, lane: Expr) -> Expr:
        if self._lines is None:
            return element(self._name, (tile, step, lane))
        row = self.side.offset(tile, lane)
        return element(self._name, (row, step) if self._lines == ALONG_DEPTH else (step, row))

    def _pad(self) -> None:
        """Fill a ragged last panel with its last values, which are safe to compute with."""
        side, last = self.side, self.side.cut.last
        order = ["tile", "lane", "step"] if self._lines == ALONG_DEPTH else ["tile", "step", "lane"]
        place = self._loops("pad", order)
        start = side.cut.at(side.offset(place[0], 0))
        self._fill("pad", place, last, regions.between(start, last, add(start, side.tile - 1)))

    def _pack(self) -> None:
        side, order = self.side, ["lane", "step"] if self._lines else ["tile", "step", "lane"]
        if side.source == ACROSS_DEPTH:
            order = ["step", *(axis for axis in order if axis != "step")]
        tile, _, lane = place = self._loops("pack", order)
        self._fill("pack", place, side.cut.at(side.offset(tile, lane)), regions.EVERYWHERE)

    def _loops(self, role: str, order: Sequence[str]) -> tuple[Expr, Expr, Expr]:
        """The tile, the step and the lane. Without a loop over tiles, the lanes span the block."""
        lanes = self.side.tile if "tile" in order else self.side.cut.block
        lengths = {"tile": self.side.tiles, "step": self._slab.depth.block, "lane": lanes}
        loops = {axis: self._builder.loop(f"{role}_{axis}", lengths[axis]) for axis in order}
        self._builder.tag(loops[order[-1]].name, "vec")
        return loops.get("tile", 0), loops["step"], loops["lane"]

    def _fill(
        self, role: str, place: tuple[Expr, Expr, Expr], position: Expr, where: Region
    ) -> None:
        builder, slab = self._builder, self._slab
        loops = [loop for loop in place if isinstance(loop, p.Variable)]
        values = {self.side.cut.iname: position, slab.depth.iname: slab.depth.at(place[1])}
        used = regions.without(slab.terms, (c.iname for c in slab.cuts if c.iname not in values))
        parts = [regions.substitute(used, values), slab.has_terms, where, builder.box(loops)]
        region = regions.intersect(parts).coalesce()
        if not region.is_empty():
            value = substituted(self.operand, {**slab.renamed, **values})
            name, target = f"{role}_{self._name}", self.slot(*place)
            builder.add(name, target, value, (*slab.loops, *loops), region)
