"""Packing: an operand's values for one block of the depth, in a panel for each tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pymbolic.primitives as p

from polyfuse.adapter import TemporaryVariable
from polyfuse.ir import regions
from polyfuse.ir.expressions import Expr, add, contains, element
from polyfuse.ir.regions import Region
from polyfuse.transform.reductions.register_tiles.blocks import (
    ACROSS_DEPTH,
    ALONG_DEPTH,
    BlockedLoop,
    LoopBuilder,
    SharedLoops,
    Side,
    substituted,
)

_MOST_UNROLLED = 7
_LINE_PADDING = 16
"""Elements between the left's lines, which a power of two apart would compete for a cache set."""


@dataclass(frozen=True)
class Slab:
    """A block of the rows and columns, over one block of the depth."""

    frame: SharedLoops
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
        return regions.without(own, (iname for cut in self.cuts for iname in cut.inames))


class PackedOperand:
    """A temporary for one operand. Making it adds the items that fill it."""

    def __init__(self, builder: LoopBuilder, slab: Slab, side: Side, operand: Expr) -> None:
        self._builder, self._slab, self.side, self.operand = builder, slab, side, operand
        is_left, depth = side is slab.frame.rows, slab.depth.span
        # The tile takes single elements from the left, so there a line can stay in one piece.
        # So must a line of joined columns, whose inner loop would cross the ends of panels.
        self._lines = side.source if is_left else ACROSS_DEPTH if side.cut.joined else None
        shape: tuple[int, ...] = (side.tiles, depth + 1, side.tile)
        if self._lines == ALONG_DEPTH:
            shape = (side.length, depth + _LINE_PADDING)
        elif self._lines == ACROSS_DEPTH:
            shape = (depth, side.length + _LINE_PADDING)
        self._name = builder.draft.fresh_name("left_panels" if is_left else "right_panels")
        builder.draft.temporaries[self._name] = TemporaryVariable(self._name, shape=shape)
        self._pad()
        self._pack()

    def slot(self, tile: Expr, step: Expr, lane: Expr) -> Expr:
        if self._lines is None:
            return element(self._name, (tile, step, lane))
        row = self.side.offset(tile, lane)
        return element(self._name, (row, step) if self._lines == ALONG_DEPTH else (step, row))

    def _pad(self) -> None:
        """Fill a ragged last panel with the last values, which are safe to compute with."""
        side, cut = self.side, self.side.cut
        order = ["tile", "lane", "step"] if self._lines == ALONG_DEPTH else ["tile", "step", "lane"]
        loops = self._loops("pad", order)
        start = side.offset(loops["tile"][0], 0)
        is_ragged = cut.has(start).subtract(cut.has(add(start, side.tile - 1)))
        last = {cut.iname: cut.last, **{iname: values[-1] for iname, values in cut.joined}}
        self._fill("pad", loops, loops["lane"][0], last, is_ragged)

    def _pack(self) -> None:
        side, order = self.side, ["line", "step"] if self._lines else ["tile", "step", "lane"]
        if side.source == ACROSS_DEPTH or self._lines == ACROSS_DEPTH:
            order = ["step", *(axis for axis in order if axis != "step")]
        loops = self._loops("pack", order)
        if self._lines:
            lane, values = side.cut.position(loops["line"]), side.cut.values(loops["line"])
        else:
            (tile,), (lane,) = loops["tile"], loops["lane"]
            values = side.cut.values_at(side.offset(tile, lane))
        is_chosen = contains(self.operand, p.If)
        taps = self._slab.depth.lengths[1:]
        if is_chosen and order[0] == "step" and taps and taps[-1] <= _MOST_UNROLLED:
            # That settles the conditions on a window's column, or on a field of an integer.
            self._builder.tag(loops["step"][-1].name, "unr")
        self._fill("pack", loops, lane, values, regions.EVERYWHERE)

    def _loops(self, role: str, order: Sequence[str]) -> dict[str, list[p.Variable]]:
        """Those over the tiles and a tile's lanes, or else over a whole line, and the steps."""
        builder, side, loops = self._builder, self.side, {}
        cuts = {"step": self._slab.depth, "line": side.cut}
        lengths = {"tile": side.tiles, "lane": side.tile}
        for axis in order:
            own = cuts[axis].lengths if axis in cuts else [lengths[axis]]
            loops[axis] = [builder.loop(f"{role}_{axis}", length) for length in own]
        builder.tag(loops[order[-1]][-1].name, "vec")
        return loops

    def _fill(
        self,
        role: str,
        axes: Mapping[str, Sequence[p.Variable]],
        lane: Expr,
        own: Mapping[str, Expr],
        where: Region,
    ) -> None:
        """`own` has the values of the side's old loops."""
        builder, slab = self._builder, self._slab
        loops = [loop for each in axes.values() for loop in each]
        values = {**own, **slab.depth.values(axes["step"])}
        used = regions.without(slab.terms, (i for i in slab.frame.inames if i not in values))
        parts = [regions.substitute(used, values), slab.has_terms, where, builder.box(loops)]
        region = regions.intersect(parts).coalesce()
        if not region.is_empty():
            value = substituted(self.operand, {**slab.renamed, **values})
            tile = axes["tile"][0] if "tile" in axes else 0
            target = self.slot(tile, slab.depth.position(axes["step"]), lane)
            builder.add(f"{role}_{self._name}", target, value, (*slab.loops, *loops), region)
