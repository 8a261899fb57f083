"""One accumulation as a block of totals, packed panels of its operands, and a register tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import loopy as lp
import pymbolic.primitives as p
from loopy.kernel.data import parse_tag

from polyfuse.analysis.contractions import split_operands
from polyfuse.analysis.origins import Origin
from polyfuse.errors import TransformError
from polyfuse.kernel import regions
from polyfuse.kernel.draft import Draft, Item, assignment
from polyfuse.kernel.expressions import (
    Expr,
    add,
    element,
    identical,
    is_integer,
    linear_form,
    map_operands,
    multiply,
    name_of,
    rewrite,
    substitute,
)
from polyfuse.kernel.regions import Region
from polyfuse.kernel.shapes import with_shape
from polyfuse.kernel.statements import Statement
from polyfuse.transform.remapping import Remapping

IN_PLACE, ALONG_DEPTH, ACROSS_DEPTH = SOURCES = ("in place", "along depth", "across depth")
_ROW_PADDING = 16
"""Elements between a panel's rows, which a power of two apart would compete for a cache set."""


@dataclass(frozen=True)
class Cut:
    """A loop, cut into blocks."""

    iname: str
    first: Expr
    last: Expr
    block: int
    blocks: tuple[str, ...]
    """The loop over the blocks, unless one holds everything."""

    def at(self, offset: Expr) -> Expr:
        return add(self.first, *(multiply(self.block, p.Variable(i)) for i in self.blocks), offset)


@dataclass(frozen=True)
class Side:
    """The rows or the columns."""

    cut: Cut
    tile: int
    source: str
    """One of `SOURCES`: the operands stay in place, or which way their elements are neighbours."""

    @property
    def tiles(self) -> int:
        return self.cut.block // self.tile


class LoopMaker:
    """Adds loops to a draft, each inside all those made before, and in front of a given one."""

    def __init__(self, draft: Draft, before: str) -> None:
        self.draft, self._before = draft, before
        self.ranges: dict[str, Region] = {}

    def loop(self, name: str, length: int | None = None, tag: str | None = None) -> p.Variable:
        draft = self.draft
        iname = p.Variable(draft.fresh_name(name))
        draft.loop_order.insert(draft.loop_order.index(self._before), iname.name)
        if tag is not None:
            self.tag(iname.name, tag)
        if length is not None:
            self.ranges[iname.name] = regions.between(0, iname, length)
        return iname

    def tag(self, iname: str, tag: str) -> None:
        self.draft.iname_tags[iname] = frozenset([parse_tag(tag)])

    def box(self, loops: Sequence[p.Variable]) -> Region:
        return regions.intersect(self.ranges[loop.name] for loop in loops)

    def cut(self, iname: str, values: Region, block: int, step: int) -> Cut:
        """`values` are those of the loop, in terms of the sizes and the loops outside it."""
        first, last = (regions.outer_bound(values, iname, upper=up) for up in (False, True))
        if first is None or last is None:
            raise TransformError(f"The range of loop {iname} is not known before it starts.")
        while isinstance(first, p.Max):
            first = first.children[0]
        length = add(last, multiply(-1, first), 1)
        if is_integer(length) and length <= block:
            return Cut(iname, first, last, max(-(-length // step), 1) * step, ())
        blocks = self.loop(f"{iname}_block")
        return Cut(iname, first, last, -(-block // step) * step, (blocks.name,))


@dataclass(frozen=True)
class Frame:
    """The loops that all the statements of a block share."""

    loops: tuple[str, ...]
    renamed: Mapping[str, Expr]
    """The old batch loops, in terms of the new ones."""
    rows: Side
    columns: Side

    def values(self, row: Expr, column: Expr) -> dict[str, Expr]:
        """The old loops at these offsets in the block."""
        cuts = ((self.rows.cut, row), (self.columns.cut, column))
        return {**self.renamed, **{cut.iname: cut.at(offset) for cut, offset in cuts}}


class TiledTotal:
    """The items that compute a block of a partial total.

    A tile that reaches past the edge runs whole. Its surplus iterations read padding and write
    totals that nothing uses, so the tile needs no guards.
    """

    def __init__(
        self,
        maker: LoopMaker,
        frame: Frame,
        start: Statement,
        update: Statement,
        depth: str,
        depth_block: int,
    ) -> None:
        assert update.accumulation is not None
        self._maker, self._draft, self._frame, self._update = maker, maker.draft, frame, update
        self.items: list[Item] = []
        self.origins: dict[str, Origin] = {}
        self.exact: dict[str, Region] = {}
        """For each item that has surplus iterations, where it stands for its origin."""
        self.name, draft, rows, columns = (
            name_of(update.target),
            maker.draft,
            frame.rows,
            frame.columns,
        )
        shape = (rows.cut.block, columns.cut.block)
        draft.temporaries[self.name] = with_shape(draft.temporaries[self.name], shape)
        self._clear(start)

        self._summed = [iname for iname in update.loops if iname not in start.loops]
        others = {i: maker.loop(f"{i}_tiled") for i in self._summed if i != depth}
        self._renamed = {**frame.renamed, **others}
        values = self._values_of(depth)
        self._depth = maker.cut(depth, values, depth_block, 1)
        self._loops = (*frame.loops, *map(name_of, others.values()), *self._depth.blocks)
        self._packed: list[tuple[Expr, Side, str]] = []
        nest = draft.base.nest
        sides = split_operands(nest, update.value, [rows.cut.iname], [columns.cut.iname])
        for side, operands in zip((rows, columns), sides):
            for operand in operands if side.source != IN_PLACE else ():
                self._pack(side, operand)
        self._in_place = sides[0] if rows.source == IN_PLACE else ()
        self.steps = self._multiply()
        """The loop over which each tile's item accumulates."""

    def _values_of(self, *inames: str) -> Region:
        """The update's region, whatever the values of the other row, column and depth loops."""
        frame, depth = self._frame, [i for i in self._summed if i not in self._renamed]
        own = {frame.rows.cut.iname, frame.columns.cut.iname, *depth}
        values = regions.without(self._update.region, own.difference(inames))
        return regions.substitute(values, self._renamed)

    def _add(
        self, name: str, target: Expr, value: Expr, loops: Sequence[Expr], region: Region
    ) -> Item:
        inames = [loop if isinstance(loop, str) else loop.name for loop in loops]
        self.items.append(assignment(self._draft.fresh_id(name), target, value, inames, region))
        return self.items[-1]

    def _padded(self, exact: Region, lanes: Sequence[p.Variable]) -> Region:
        whole = regions.without(exact, map(name_of, lanes)).intersect(self._maker.box(lanes))
        return whole.remove_redundancies()

    def _clear(self, start: Statement) -> None:
        maker, rows, columns = self._maker, self._frame.rows, self._frame.columns
        down, row = maker.loop("clear_tiles", rows.tiles), maker.loop("clear_row", rows.tile)
        across = maker.loop("clear_across", columns.tiles)
        lane = maker.loop("clear_lane", columns.tile, "vec")
        index = (_offset(rows, down, row), _offset(columns, across, lane))
        values, loops = self._frame.values(*index), (down, row, across, lane)
        exact = regions.substitute(start.region, values).intersect(maker.box(loops))
        region, target = self._padded(exact, [row, lane]), element(self.name, index)
        item = self._add("clear", target, start.value, (*self._frame.loops, *loops), region)
        self.origins[item.id], self.exact[item.id] = Origin(start.id, values), exact

    def _pack(self, side: Side, operand: Expr) -> None:
        """Copy an operand's values for one block of the depth, a panel for each tile."""
        draft, maker, cut, depth = self._draft, self._maker, side.cut, self._depth
        is_left = side is self._frame.rows
        name = draft.fresh_name("left_panels" if is_left else "right_panels")
        shape = (side.tiles, depth.block + 1, side.tile)
        if is_left and side.source == ALONG_DEPTH:
            shape = (side.tiles, side.tile, depth.block + _ROW_PADDING)
        draft.temporaries[name] = lp.TemporaryVariable(name, shape=shape)
        self._packed.append((operand, side, name))
        lengths = {"tile": side.tiles, "depth": depth.block, "lane": side.tile}
        for role in ("pad", "pack"):
            order, last_tag = ["tile", "depth", "lane"], "unr" if is_left else "vec"
            if side.source == ACROSS_DEPTH and role == "pack":
                order = ["depth", "tile", "lane"]
            elif side.source == ALONG_DEPTH and is_left:
                order, last_tag = ["tile", "lane", "depth"], "vec"
            loops = {
                axis: maker.loop(f"{role}_{axis}", lengths[axis], tag)
                for axis, tag in zip(order, (None, None, last_tag))
            }
            tile, step, lane = loops["tile"], loops["depth"], loops["lane"]
            position = cut.at(_offset(side, tile, lane))
            region = maker.box([*loops.values()]).intersect(self._block_has_work())
            if role == "pad":
                # The last panel is filled up with its last values, which are safe to compute with.
                start, position = cut.at(_offset(side, tile, 0)), cut.last
                is_ragged = regions.compare(position, "<", add(start, side.tile - 1))
                region = regions.intersect(
                    [region, is_ragged, regions.compare(start, "<=", position)]
                )
            values = {cut.iname: position, depth.iname: depth.at(step)}
            needed = regions.substitute(self._values_of(cut.iname, depth.iname), values)
            region = region.intersect(needed).coalesce()
            if not region.is_empty():
                value = _substituted(operand, {**self._renamed, **values})
                target = self._slot(side, name, tile, step, lane)
                self._add(f"{role}_{name}", target, value, (*self._loops, *loops.values()), region)

    def _block_has_work(self) -> Region:
        cuts = (self._frame.rows.cut, self._frame.columns.cut, self._depth)
        inside = [regions.between(c.at(0), p.Variable(c.iname), c.at(c.block)) for c in cuts]
        inames = [cut.iname for cut in cuts]
        return regions.without(regions.intersect([self._values_of(*inames), *inside]), inames)

    def _slot(self, side: Side, name: str, tile: Expr, step: Expr, lane: Expr) -> Expr:
        by_rows = side is self._frame.rows and side.source == ALONG_DEPTH
        return element(name, (tile, lane, step) if by_rows else (tile, step, lane))

    def _multiply(self) -> dict[str, list[str]]:
        maker, frame, update = self._maker, self._frame, self._update
        rows, columns = frame.rows, frame.columns
        tiles = [maker.loop(f"{side.cut.iname}_tile", side.tiles) for side in (rows, columns)]
        step, row, lane = inner = self._tile_loops("", "unr")
        index = (_offset(rows, tiles[0], row), _offset(columns, tiles[1], lane))
        values, exact = self._instances(tiles, inner)
        whole_tiles = _for_all_lanes(exact, step, {row: rows.tile, lane: columns.tile})
        exact = regions.intersect([exact, *whole_tiles])
        if exact.is_empty():
            raise TransformError("The bounds leave no iterations that fill a tile.")
        region = self._padded(exact, [row, lane])

        block = element(self.name, index)
        value = self._value(block, tiles, inner, values, region)
        item = self._add(f"{update.id}_tile", block, value, (*self._loops, *tiles, *inner), region)
        self.origins[item.id], self.exact[item.id] = Origin(update.id, values), exact
        steps = {item.id: [step.name]}

        # Where a bound on the depth cuts through a tile, the terms that it leaves run one by one.
        for number in range(len(whole_tiles)):
            step, row, lane = inner = self._tile_loops("fringe_", None)
            values, exact = self._instances(tiles, inner)
            whole = _for_all_lanes(exact, step, {row: rows.tile, lane: columns.tile})
            exact = regions.intersect([exact, *whole[:number]]).subtract(whole[number]).coalesce()
            index = (_offset(rows, tiles[0], row), _offset(columns, tiles[1], lane))
            block = element(self.name, index)
            value = self._value(block, tiles, inner, values, exact)
            item = self._add("fringe", block, value, (*self._loops, *tiles, *inner), exact)
            self.origins[item.id] = Origin(update.id, values)
        return steps

    def _tile_loops(self, prefix: str, row_tag: str | None) -> tuple[p.Variable, ...]:
        maker, rows, columns = self._maker, self._frame.rows, self._frame.columns
        return (
            maker.loop(f"{prefix}{self._depth.iname}_step", self._depth.block),
            maker.loop(f"{prefix}{rows.cut.iname}_row", rows.tile, row_tag),
            maker.loop(f"{prefix}{columns.cut.iname}_lane", columns.tile, "vec"),
        )

    def _instances(
        self, tiles: Sequence[p.Variable], inner: Sequence[p.Variable]
    ) -> tuple[dict[str, Expr], Region]:
        """The update's loops in terms of a tile's, and its region in those."""
        frame, (step, row, lane) = self._frame, inner
        values = frame.values(
            _offset(frame.rows, tiles[0], row), _offset(frame.columns, tiles[1], lane)
        )
        values |= {**self._renamed, self._depth.iname: self._depth.at(step)}
        region = regions.substitute(self._update.region, values)
        return values, region.intersect(self._maker.box([*tiles, *inner]))

    def _value(
        self,
        total: Expr,
        tiles: Sequence[p.Variable],
        inner: Sequence[p.Variable],
        values: Mapping[str, Expr],
        region: Region,
    ) -> Expr:
        """The update's value, from the panels and from the operands that stay in place."""
        rows, (step, row, lane) = self._frame.rows, inner
        # Surplus rows read the last one again.
        clamped = {**values, rows.cut.iname: p.Min((values[rows.cut.iname], rows.cut.last))}

        def rule(node: Expr) -> Expr | None:
            if identical(node, self._update.target):
                return total
            for operand, side, name in self._packed:
                if identical(node, operand):
                    place = (tiles[0], step, row) if side is rows else (tiles[1], step, lane)
                    return self._slot(side, name, *place)
            if any(identical(node, operand) for operand in self._in_place):
                return _substituted(node, clamped)
            if isinstance(node, p.Subscript):
                return map_operands(_substituted(node, values), lambda i: _simplest(i, region))
            return substitute(node, values) if isinstance(node, p.Variable) else None

        return rewrite(self._update.value, rule)


def _offset(side: Side, tile: Expr, lane: Expr) -> Expr:
    return add(multiply(side.tile, tile), lane)


def _substituted(expr: Expr, values: Mapping[str, Expr]) -> Expr:
    return Remapping(values, ()).expression(expr)


def _simplest(index: Expr, region: Region) -> Expr:
    """An index without the divisions that a tile's range settles, as in `(16*t + lane) % 16`."""
    if linear_form(index) is not None or (function := regions.to_affine(index)) is None:
        return index
    return regions.to_expression(function.gist_params(region))


def _for_all_lanes(region: Region, step: p.Variable, lanes: Mapping[Expr, int]) -> list[Region]:
    """For each bound that ties the depth to a row or column, where it holds in a whole tile."""
    convex = region.coalesce().remove_redundancies().get_basic_sets()
    found = []
    for constraint in regions.constraints(convex[0]) if convex else ():
        holds = regions.to_region(regions.constraint_condition(constraint))
        names = regions.names_in(holds)
        if step.name in names and any(lane.name in names for lane in lanes):
            for lane, length in lanes.items():
                ends = (regions.substitute(holds, {lane.name: end}) for end in (0, length - 1))
                holds = regions.intersect(ends)
            found.append(holds.remove_redundancies())
    return found
