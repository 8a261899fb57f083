"""One accumulation as a block of totals, which tiles add to from the operands' panels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pymbolic.primitives as p

from polyfuse.analysis.checker.origins import Origin
from polyfuse.analysis.contractions import split_operands
from polyfuse.errors import TransformError
from polyfuse.ir import regions
from polyfuse.ir.expressions import (
    Expr,
    add,
    element,
    identical,
    linear_form,
    map_operands,
    multiply,
    name_of,
    rewrite,
    substitute,
)
from polyfuse.ir.regions import Region
from polyfuse.ir.statements import Statement
from polyfuse.ir.variables import with_shape
from polyfuse.transform.reductions.register_tiles.blocks import (
    IN_PLACE,
    LoopBuilder,
    SharedLoops,
    substituted,
)
from polyfuse.transform.reductions.register_tiles.panels import PackedOperand, Slab


class _Tile(NamedTuple):
    """The loops over the tiles of a block, and those inside a tile."""

    down: p.Variable
    across: p.Variable
    steps: Sequence[p.Variable]
    row: p.Variable
    lane: p.Variable
    strip: p.Variable | None = None
    """The loop over the narrow tiles that stand in for one at the edge."""
    lanes: int = 0

    @property
    def loops(self) -> list[p.Variable]:
        strips = [] if self.strip is None else [self.strip]
        return [self.down, self.across, *strips, *self.steps, self.row, self.lane]

    @property
    def column(self) -> Expr:
        return self.lane if self.strip is None else add(multiply(self.lanes, self.strip), self.lane)


class TiledAccumulator:
    """Adds the items that compute a block of a scalar total, which `start` and `update` did.

    A tile that reaches past the edge runs whole. Its surplus iterations read padding and write
    totals that nothing uses, so the tile needs no guards.
    """

    def __init__(
        self,
        builder: LoopBuilder,
        frame: SharedLoops,
        statements: tuple[Statement, Statement],
        depth: Sequence[str],
        depth_block: int,
    ) -> None:
        start, update = statements
        self._builder, self._frame, self._update = builder, frame, update
        self.name, temporaries = name_of(update.target), builder.draft.temporaries
        self.origins: dict[str, Origin] = {}
        self.exact: dict[str, Region] = {}
        """For each item that has surplus iterations, where it stands for its origin."""
        sides = (frame.rows, frame.columns)
        shape = tuple(side.length for side in sides)
        temporaries[self.name] = with_shape(temporaries[self.name], shape)
        self._slab = self._cut_depth(start, depth, depth_block)
        # A tile that gets all its terms at once is cleared just before, which the compiler drops.
        is_at_once = self._slab.loops == frame.loops
        if not is_at_once:
            down = builder.loop("clear_down", frame.rows.tiles)
            row = builder.loop("clear_row", frame.rows.tile)
            self._clear(start, down, row, builder.loop("clear_across", frame.columns.tiles))
        inames = (side.cut.inames for side in sides)
        operands = split_operands(builder.draft.base.nest, update.value, *inames)
        self._unpacked_left = operands[0] if frame.rows.source == IN_PLACE else ()
        self._panels = [
            PackedOperand(builder, self._slab, side, operand)
            for side, own in zip(sides, operands)
            if side.source != IN_PLACE
            for operand in own
        ]
        tiles = [builder.loop(f"{side.cut.iname}_tile", side.tiles) for side in sides]
        if is_at_once:
            self._clear(
                start, tiles[0], builder.loop("clear_row", frame.rows.tile, "unr"), tiles[1]
            )
        self._multiply(tiles)

    def _clear(
        self, start: Statement, down: p.Variable, row: p.Variable, across: p.Variable
    ) -> None:
        builder, frame = self._builder, self._frame
        rows, columns = frame.rows, frame.columns
        lane = builder.loop("clear_lane", columns.tile, "vec")
        index = (rows.offset(down, row), columns.offset(across, lane))
        values, loops = frame.values(*index), (*frame.loops, down, row, across, lane)
        exact = regions.substitute(start.region, values) & builder.box(loops) & frame.spans(*index)
        region = self._padded(exact, row, lane)
        name = builder.add("clear", element(self.name, index), start.value, loops, region)
        self.origins[name], self.exact[name] = Origin(start.id, values), exact

    def _cut_depth(self, start: Statement, depth: Sequence[str], block: int) -> Slab:
        builder, frame, update = self._builder, self._frame, self._update
        summed = (iname for iname in update.loops if iname not in (*start.loops, *depth))
        others = {iname: builder.loop(f"{iname}_tiled") for iname in summed}
        renamed = {**frame.renamed, **others}
        terms = regions.substitute(update.region, renamed)
        values = regions.without(terms, frame.inames)
        cut = builder.cut(depth, values, block)
        return Slab(
            frame, cut, (*frame.loops, *map(str, others.values()), *cut.blocks), renamed, terms
        )

    def _padded(self, exact: Region, row: p.Variable, lane: p.Variable) -> Region:
        tiles = regions.without(exact, [row.name, lane.name])
        return tiles.intersect(self._builder.box([row, lane])).remove_redundancies()

    def _multiply(self, tiles: Sequence[p.Variable]) -> None:
        tile = self._tile(tiles, "", "unr")
        bounds = self._for_all_lanes(tile)
        exact = regions.intersect([self._terms(tile), *bounds])
        if exact.is_empty():
            raise TransformError("The bounds leave no iterations that fill a tile.")
        if self._frame.edge is None or bounds:
            self._add_tile("tile", tile, exact)
        else:
            self._add_tiles_by_width(tile, self._frame.edge)

        # Where a bound on the depth cuts through a tile, the terms that it leaves run one by one.
        for number in range(len(bounds)):
            tile = self._tile(tiles, "fringe_", None)
            *met, unmet = self._for_all_lanes(tile)[: number + 1]
            fringe = regions.intersect([self._terms(tile), *met]).subtract(unmet)
            self._add_terms("fringe", tile, fringe.coalesce())

    def _add_tiles_by_width(self, wide: _Tile, edge: int) -> None:
        columns = self._frame.columns
        strips = columns.tile // 2 // edge
        is_wide = columns.cut.has(columns.offset(wide.across, strips * edge))
        self._add_tile("tile", wide, self._terms(wide).intersect(is_wide))
        strip = self._builder.loop("edge_strip", strips)
        narrow = self._tile((wide.down, wide.across), "edge_", "unr", edge)
        narrow = narrow._replace(strip=strip, lanes=edge)
        self._add_tile("edge", narrow, self._terms(narrow).subtract(is_wide).coalesce())

    def _add_tile(self, role: str, tile: _Tile, exact: Region) -> None:
        if not exact.is_empty():
            name = self._add_terms(role, tile, self._padded(exact, tile.row, tile.lane))
            self.exact[name] = exact

    def _tile(
        self, tiles: Sequence[p.Variable], prefix: str, row_tag: str | None, lanes: int = 0
    ) -> _Tile:
        loop, rows, columns = self._builder.loop, self._frame.rows, self._frame.columns
        return _Tile(
            tiles[0],
            tiles[1],
            self._builder.loops_over(self._slab.depth, prefix + "{}_step", is_vector=False),
            loop(f"{prefix}{rows.cut.iname}_row", rows.tile, row_tag),
            loop(f"{prefix}{columns.cut.iname}_lane", lanes or columns.tile, "vec"),
        )

    def _index(self, tile: _Tile) -> tuple[Expr, Expr]:
        rows, columns = self._frame.rows, self._frame.columns
        return rows.offset(tile.down, tile.row), columns.offset(tile.across, tile.column)

    def _values(self, tile: _Tile) -> dict[str, Expr]:
        """The update's loops, in terms of a tile's."""
        slab = self._slab
        depth = slab.depth.values(tile.steps)
        return {**slab.renamed, **self._frame.values(*self._index(tile)), **depth}

    def _terms(self, tile: _Tile) -> Region:
        region = regions.substitute(self._update.region, self._values(tile))
        region &= self._frame.spans(*self._index(tile))
        return region.intersect(self._builder.box((*self._slab.loops, *tile.loops)))

    def _for_all_lanes(self, tile: _Tile) -> list[Region]:
        """For each bound that ties the depth to a row or column, where it holds in a whole tile."""
        lanes = {tile.row.name: self._frame.rows.tile, tile.lane.name: self._frame.columns.tile}
        convex = regions.hull(self._update.region).get_basic_sets()
        summed = set(self._update.loops).difference(self._frame.values(0, 0), self._frame.loops)
        found = []
        for constraint in regions.constraints(convex[0]) if convex else ():
            holds = regions.to_region(regions.constraint_condition(constraint))
            if summed.isdisjoint(regions.names_in(holds)):
                continue
            holds = regions.substitute(holds, self._values(tile))
            if not lanes.keys().isdisjoint(regions.names_in(holds)):
                for lane, length in lanes.items():
                    ends = [regions.substitute(holds, {lane: end}) for end in (0, length - 1)]
                    holds = regions.intersect(ends)
                found.append(holds.remove_redundancies())
        return found

    def _add_terms(self, role: str, tile: _Tile, region: Region) -> str:
        """The update, from the panels and from the operands that stay in place."""
        rows, values = self._frame.rows, self._values(tile)
        total = element(self.name, self._index(tile))
        # Surplus rows read the last one again.
        clamped = {**values, **rows.cut.clamped(self._index(tile)[0])}
        step = self._slab.depth.position(tile.steps)

        def rule(node: Expr) -> Expr | None:
            if identical(node, self._update.target):
                return total
            for panels in self._panels:
                if identical(node, panels.operand):
                    if panels.side is rows:
                        return panels.slot(tile.down, step, tile.row)
                    return panels.slot(tile.across, step, tile.column)
            if any(identical(node, operand) for operand in self._unpacked_left):
                return substituted(node, clamped)
            if isinstance(node, p.Subscript):
                return _simplest(node, values, region)
            return substitute(node, values) if isinstance(node, p.Variable) else None

        value, loops = rewrite(self._update.value, rule), (*self._slab.loops, *tile.loops)
        name = self._builder.add(f"{self._update.id}_{role}", total, value, loops, region)
        self.origins[name] = Origin(self._update.id, values)
        return name


def _simplest(node: Expr, values: Mapping[str, Expr], region: Region) -> Expr:
    """An element without the divisions that a tile's range settles."""
    integers = regions.names_in(region)

    def simplest(index: Expr) -> Expr:
        is_linear = linear_form(index) is not None
        return index if is_linear else regions.simplest_in(region, index, integers)

    return map_operands(substituted(node, values), simplest)
