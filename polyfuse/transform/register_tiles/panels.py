"""Packing: an operand's values for one block of the depth, in a panel for each tile."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import loopy as lp
import pymbolic.primitives as p

from polyfuse.kernel import regions
from polyfuse.kernel.expressions import Expr, add, element
from polyfuse.kernel.regions import Region
from polyfuse.transform.register_tiles.blocks import (
    ACROSS_DEPTH,
    ALONG_DEPTH,
    Builder,
    Cut,
    Frame,
    Side,
    substituted,
)

_ROW_PADDING = 16
"""Elements between a panel's rows, which a power of two apart would compete for a cache set."""


@dataclass(frozen=True)
class Slab:
    """A block of the rows and columns, over one block of the depth."""

    frame: Frame
    depth: Cut
    loops: tuple[str, ...]
    renamed: Mapping[str, Expr]
    """The old loops that stay whole, in terms of the new ones."""
    terms: Region
    """Where the contraction has a term, in its old row, column and depth loops."""

    @property
    def cuts(self) -> tuple[Cut, ...]:
        return self.frame.rows.cut, self.frame.columns.cut, self.depth

    @property
    def has_terms(self) -> Region:
        inside = (regions.between(c.at(0), p.Variable(c.iname), c.at(c.block)) for c in self.cuts)
        own = regions.intersect([self.terms, *inside])
        return regions.without(own, (cut.iname for cut in self.cuts))


class Panels:
    """A temporary for one operand. Making it adds the items that fill it."""

    def __init__(self, builder: Builder, slab: Slab, side: Side, operand: Expr) -> None:
        self._builder, self._slab, self.side, self.operand = builder, slab, side, operand
        self._is_left = side is slab.frame.rows
        # The tile takes single elements from the left, so there a row can stay in one piece.
        self._keeps_rows = self._is_left and side.source == ALONG_DEPTH
        shape = (side.tiles, slab.depth.block + 1, side.tile)
        if self._keeps_rows:
            shape = (side.tiles, side.tile, slab.depth.block + _ROW_PADDING)
        self._name = builder.draft.fresh_name("left_panels" if self._is_left else "right_panels")
        builder.draft.temporaries[self._name] = lp.TemporaryVariable(self._name, shape=shape)
        self._pad()
        self._pack()

    def slot(self, tile: Expr, step: Expr, lane: Expr) -> Expr:
        return element(self._name, (tile, lane, step) if self._keeps_rows else (tile, step, lane))

    def _pad(self) -> None:
        """Fill a ragged last panel with its last values, which are safe to compute with."""
        side, last = self.side, self.side.cut.last
        tile, step, lane = self._loops("pad", depth_first=False)
        start = side.cut.at(side.offset(tile, 0))
        self._fill(
            "pad", (tile, step, lane), last, regions.between(start, last, add(start, side.tile - 1))
        )

    def _pack(self) -> None:
        side = self.side
        tile, step, lane = self._loops("pack", depth_first=side.source == ACROSS_DEPTH)
        position = side.cut.at(side.offset(tile, lane))
        self._fill("pack", (tile, step, lane), position, regions.EVERYWHERE)

    def _loops(self, role: str, *, depth_first: bool) -> tuple[Expr, Expr, Expr]:
        """Loops over the tiles, the depth and the lanes, nested so as to read along memory."""
        lengths = {"tile": self.side.tiles, "step": self._slab.depth.block, "lane": self.side.tile}
        order = ["step", "tile", "lane"] if depth_first else ["tile", "step", "lane"]
        innermost = "unr" if self._is_left else "vec"
        if self._keeps_rows:
            order, innermost = ["tile", "lane", "step"], "vec"
        loops = {
            axis: self._builder.loop(f"{role}_{axis}", lengths[axis], tag)
            for axis, tag in zip(order, (None, None, innermost))
        }
        return loops["tile"], loops["step"], loops["lane"]

    def _fill(
        self, role: str, loops: tuple[Expr, Expr, Expr], position: Expr, where: Region
    ) -> None:
        builder, slab = self._builder, self._slab
        values = {self.side.cut.iname: position, slab.depth.iname: slab.depth.at(loops[1])}
        used = regions.without(slab.terms, (c.iname for c in slab.cuts if c.iname not in values))
        parts = [regions.substitute(used, values), slab.has_terms, where, builder.box(loops)]
        region = regions.intersect(parts).coalesce()
        if not region.is_empty():
            value = substituted(self.operand, {**slab.renamed, **values})
            name, target = f"{role}_{self._name}", self.slot(*loops)
            builder.add(name, target, value, (*slab.loops, *loops), region)
