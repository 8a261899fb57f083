"""The loops of a tiled contraction: how its rows, columns and depth are cut into blocks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import pymbolic.primitives as p

from polyfuse.adapter.tags import parse_tag
from polyfuse.errors import TransformError
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft, Item, assignment
from polyfuse.ir.expressions import Expr, add, is_integer, multiply, subtract
from polyfuse.ir.regions import Region
from polyfuse.transform.loops.remapping import Remapping

IN_PLACE, ALONG_DEPTH, ACROSS_DEPTH = SOURCES = ("in place", "along depth", "across depth")


@dataclass(frozen=True)
class BlockedLoop:
    """A loop, cut into blocks."""

    iname: str
    first: Expr
    last: Expr
    block: int
    blocks: tuple[str, ...]
    """The loop over the blocks, unless one holds everything."""

    def at(self, offset: Expr) -> Expr:
        """The loop's value at an offset in the current block."""
        return add(self.first, *(multiply(self.block, p.Variable(i)) for i in self.blocks), offset)


@dataclass(frozen=True, eq=False)
class Side:
    """The rows or the columns."""

    cut: BlockedLoop
    tile: int
    source: str
    """One of `SOURCES`: the operands stay in place, or which way their elements are neighbours."""

    @property
    def tiles(self) -> int:
        return self.cut.block // self.tile

    def offset(self, tile: Expr, lane: Expr) -> Expr:
        return add(multiply(self.tile, tile), lane)


@dataclass(frozen=True)
class Frame:
    """The loops that all the statements of a block share."""

    loops: tuple[str, ...]
    renamed: Mapping[str, Expr]
    """The old batch loops, in terms of the new ones."""
    rows: Side
    columns: Side
    edge: int | None
    """The width of a narrower tile for the last columns."""

    def values(self, row: Expr, column: Expr) -> dict[str, Expr]:
        """The old loops at these offsets in the block."""
        cuts = ((self.rows.cut, row), (self.columns.cut, column))
        return {**self.renamed, **{cut.iname: cut.at(offset) for cut, offset in cuts}}


class Builder:
    """Adds loops to a draft, each inside all those made before, and collects the items in them."""

    def __init__(self, draft: Draft, before: str) -> None:
        """The new loops go outside the loop `before`."""
        self.draft, self._before = draft, before
        self.items: list[Item] = []
        self._ranges: dict[str, Region] = {}

    def loop(self, name: str, length: int | None = None, tag: str | None = None) -> p.Variable:
        draft = self.draft
        iname = p.Variable(draft.fresh_name(name))
        draft.loop_order.insert(draft.loop_order.index(self._before), iname.name)
        if tag is not None:
            self.tag(iname.name, tag)
        if length is not None:
            self._ranges[iname.name] = regions.between(0, iname, length)
        return iname

    def tag(self, iname: str, tag: str) -> None:
        self.draft.iname_tags[iname] = frozenset([parse_tag(tag)])

    def cut(self, iname: str, values: Region, block: int, step: int = 1) -> BlockedLoop:
        """Blocks of whole `step`s. `values` are the loop's, given the sizes and the outer loops."""
        first, last = (regions.outer_bound(values, iname, upper=up) for up in (False, True))
        if first is None or last is None:
            raise TransformError(f"The range of loop {iname} is not known before it starts.")
        while isinstance(first, p.Max):
            first = first.children[0]
        length = add(subtract(last, first), 1)
        if is_integer(first) and (span := regions.constant_range(values, iname)):
            length = span.stop - first
        if is_integer(length) and length <= block:
            return BlockedLoop(iname, first, last, max(-(-length // step), 1) * step, ())
        blocks = self.loop(f"{iname}_block")
        # The other bounds imply this only for integers, so isl would find a needlessly odd one.
        self._ranges[blocks.name] = regions.compare(0, "<=", blocks)
        return BlockedLoop(iname, first, last, -(-block // step) * step, (blocks.name,))

    def box(self, loops: Iterable[Expr]) -> Region:
        """Where the new loops among these are in their ranges."""
        return regions.intersect(self._ranges.get(str(i), regions.EVERYWHERE) for i in loops)

    def add(
        self, name: str, target: Expr, value: Expr, loops: Sequence[Expr], region: Region
    ) -> str:
        """Append an assignment, and return its id. A loop is a name or a variable."""
        region = region.intersect(self.box(loops))
        item = assignment(self.draft.fresh_id(name), target, value, map(str, loops), region)
        self.items.append(item)
        return item.id


def substituted(expr: Expr, values: Mapping[str, Expr]) -> Expr:
    """An expression in new loops, with its indices simplified."""
    return Remapping(values, ()).expression(expr)
