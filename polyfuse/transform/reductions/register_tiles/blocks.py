"""The loops of a tiled contraction: how its rows, columns and depth are cut into blocks."""

from __future__ import annotations

import math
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
    """A loop, cut into blocks. With the loops that are joined to it, it counts as one."""

    iname: str
    first: Expr
    last: Expr
    block: int
    blocks: tuple[str, ...]
    """The loop over the blocks, unless one holds everything."""
    joined: tuple[tuple[str, range], ...] = ()
    """Inner loops, outermost first, which each block holds whole."""

    @property
    def inames(self) -> tuple[str, ...]:
        return self.iname, *(iname for iname, _ in self.joined)

    @property
    def lengths(self) -> tuple[int, ...]:
        """Of each loop in a block."""
        return self.block, *(len(values) for _, values in self.joined)

    @property
    def span(self) -> int:
        """How many positions a block has."""
        return math.prod(self.lengths)

    @property
    def end(self) -> Expr:
        """The position of the last iteration, which may lie beyond the current block."""
        inner = self.span // self.block
        return add(multiply(inner, subtract(self.last, self.at(0))), inner - 1)

    def at(self, offset: Expr) -> Expr:
        """The outermost loop's value at an offset in the current block."""
        return add(self.first, *(multiply(self.block, p.Variable(i)) for i in self.blocks), offset)

    def values(self, offsets: Sequence[Expr]) -> dict[str, Expr]:
        """The loops at an offset along each."""
        inner = {i: add(own.start, offset) for (i, own), offset in zip(self.joined, offsets[1:])}
        return {self.iname: self.at(offsets[0]), **inner}

    def position(self, offsets: Sequence[Expr]) -> Expr:
        steps = (math.prod(self.lengths[axis + 1 :]) for axis in range(len(offsets)))
        return add(*map(multiply, steps, offsets))

    def values_at(self, position: Expr) -> dict[str, Expr]:
        offsets = []
        for length in reversed(self.lengths[1:]):
            offsets.append(p.Remainder(position, length))
            position = p.FloorDiv(position, length)
        return self.values([position, *reversed(offsets)])

    def clamped(self, position: Expr) -> dict[str, Expr]:
        """As `values_at`, but a position past the end stands for the last one."""
        if not self.joined:
            return {self.iname: p.Min((self.at(position), self.last))}
        return self.values_at(p.Min((position, self.end)))

    def has(self, position: Expr) -> Region:
        """Where the block has an iteration at a position, which is not negative."""
        return regions.compare(position, "<=", self.end) & self.spans(position)

    def spans(self, position: Expr) -> Region:
        """The last tile reaches past a block of joined loops, unless tiles divide it."""
        return regions.compare(position, "<", self.span) if self.joined else regions.EVERYWHERE


@dataclass(frozen=True, eq=False)
class Side:
    """The rows or the columns."""

    cut: BlockedLoop
    tile: int
    source: str
    """One of `SOURCES`: the operands stay in place, or which way their elements are neighbours."""

    @property
    def tiles(self) -> int:
        return -(-self.cut.span // self.tile)

    @property
    def length(self) -> int:
        """Of a block in whole tiles."""
        return self.tiles * self.tile

    def offset(self, tile: Expr, lane: Expr) -> Expr:
        return add(multiply(self.tile, tile), lane)


@dataclass(frozen=True)
class SharedLoops:
    """The loops that all the statements of a block share."""

    loops: tuple[str, ...]
    renamed: Mapping[str, Expr]
    """The old batch loops, in terms of the new ones."""
    rows: Side
    columns: Side
    edge: int | None
    """The width of a narrower tile for the last columns."""

    def values(self, row: Expr, column: Expr) -> dict[str, Expr]:
        """The old loops at these positions in the block."""
        return {
            **self.renamed,
            **self.rows.cut.values_at(row),
            **self.columns.cut.values_at(column),
        }

    def spans(self, row: Expr, column: Expr) -> Region:
        return self.rows.cut.spans(row) & self.columns.cut.spans(column)

    @property
    def inames(self) -> tuple[str, ...]:
        """The old loops of the rows and the columns."""
        return *self.rows.cut.inames, *self.columns.cut.inames


class LoopBuilder:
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

    def loops_over(self, cut: BlockedLoop, name: str, *, is_vector: bool) -> list[p.Variable]:
        """One for each loop of a block. `name` has a `{}` for the old loop's."""
        loops = [self.loop(name.format(i), length) for i, length in zip(cut.inames, cut.lengths)]
        if is_vector:
            self.tag(loops[-1].name, "vec")
        return loops

    def cut(self, inames: Sequence[str], values: Region, block: int, step: int = 1) -> BlockedLoop:
        """Blocks of whole `step`s, or of whole inner loops if there are several.

        `values` are the loops', given the sizes and the outer loops.
        """
        iname, *inner = inames
        joined = tuple((name, _constant_range(values, name)) for name in inner)
        if joined:
            values = regions.without(values, inner)
            block, step = max(block // math.prod(len(own) for _, own in joined), 1), 1
        first, last = (regions.outer_bound(values, iname, upper=up) for up in (False, True))
        if first is None or last is None:
            raise TransformError(f"The range of loop {iname} is not known before it starts.")
        span = regions.constant_range(values, iname)
        if isinstance(first, p.Max) and span and len(span) <= block:
            first = span.start
        while isinstance(first, p.Max):
            first = first.children[0]
        length = add(subtract(last, first), 1)
        if is_integer(first) and span:
            length = span.stop - first
        if is_integer(length) and length <= block:
            return BlockedLoop(iname, first, last, max(-(-length // step), 1) * step, (), joined)
        blocks = self.loop(f"{iname}_block")
        # The other bounds imply this only for integers, so isl would find a needlessly odd one.
        self._ranges[blocks.name] = regions.compare(0, "<=", blocks)
        return BlockedLoop(iname, first, last, -(-block // step) * step, (blocks.name,), joined)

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


def _constant_range(values: Region, iname: str) -> range:
    found = regions.constant_range(values, iname)
    if not found or not regions.without(values, [iname]).intersect(
        regions.between(found.start, p.Variable(iname), found.stop)
    ).is_subset(values):
        raise TransformError(
            f"Loop {iname} can be joined to another only if its bounds are constants. Use "
            "fix_parameters first."
        )
    return found


def substituted(expr: Expr, values: Mapping[str, Expr]) -> Expr:
    """An expression in new loops, with its indices simplified."""
    return Remapping(values, ()).expression(expr)
