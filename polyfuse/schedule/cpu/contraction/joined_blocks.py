"""The tile and the blocks of a contraction whose lengths are known, by an estimate of their time.

Times are in cycles of a core that starts two vector multiply-adds in each.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from polyfuse.schedule.cpu.contraction.tile_shapes import register_tile
from polyfuse.target import Target

_LONGEST_LINE = 1024
_DEPTH = 320
_LATENCY = 4
"""Of a multiply-add, which is the least time that a step of a tile takes."""
_CACHED_BYTES = 384 << 10
"""Totals and panels of this size stay in a second-level cache, beside what passes through."""
_EVICTION = 0.05
_START_OF_A_BLOCK = 1000


class Cut(NamedTuple):
    """The loops that count as one, and how many of their iterations a block has."""

    inames: tuple[str, ...]
    block: int
    whole: int
    repeats: int
    """The iterations of the loops of its kind that are left outside."""

    @property
    def blocks(self) -> int:
        return self.repeats * -(-self.whole // self.block)

    def lengths(self) -> list[tuple[int, int]]:
        """The lengths of its blocks, each with how many there are."""
        full, rest = divmod(self.whole, self.block)
        return [(self.block, full * self.repeats), (rest, self.repeats)]


class JoinedOperand(NamedTuple):
    lengths: Mapping[str, int]
    """Of its loops besides the depth, outermost first."""
    cycles: float
    """For an element, each time that a block packs or reads it."""
    is_packed: bool


class Blocking(NamedTuple):
    cycles: float
    tile: tuple[int, int]
    rows: Cut
    columns: Cut
    depth: Cut
    edge: int | None


def best_blocking(
    target: Target,
    item_bytes: int,
    left: JoinedOperand,
    right: JoinedOperand,
    depth: Mapping[str, int],
    batches: int,
) -> Blocking:
    tallest, width = register_tile(target, f"f{item_bytes}")
    lanes = width // max(target.vector_registers // 8, 1)
    steps = min(
        _cuts(depth, lanes),
        key=lambda cut: abs(math.log(cut.whole / cut.blocks * cut.repeats / _DEPTH)),
    )
    total_depth = math.prod(depth.values())

    def estimated(height: int, rows: Cut, columns: Cut) -> Blocking:
        tiles = sum(count * -(-length // height) for length, count in rows.lengths())
        row_of_tiles = sum(n * _step(height, each, width, lanes) for each, n in columns.lengths())
        # A lower tile loads more for each multiply-add.
        cycles = tiles * row_of_tiles * (1 + 0.02 * (tallest - height))
        cycles += left.cycles * rows.whole * rows.repeats * columns.blocks
        cycles += right.cycles * columns.whole * columns.repeats * rows.blocks
        groups = rows.blocks * columns.blocks * batches
        cycles = cycles * total_depth * batches + _START_OF_A_BLOCK * groups
        # The last round of blocks may leave cores idle.
        share = rows.block * columns.block / (rows.whole * columns.whole * batches)
        cycles *= -(-groups // target.cores) * share / (rows.repeats * columns.repeats)
        kept = rows.block * columns.block + steps.block * columns.block
        kept += left.is_packed * steps.block * rows.block
        # What streams through the cache evicts more of a block, the larger that is.
        filled = kept * item_bytes / _CACHED_BYTES
        cycles *= max(filled, 1) + _EVICTION * filled
        has_edge = any(0 < length % width <= width // 2 for length, _ in columns.lengths())
        return Blocking(cycles, (height, width), rows, columns, steps, lanes if has_edge else None)

    return min(
        estimated(height, rows, columns)
        for height in range(tallest - 2, tallest + 1)
        for rows, columns in product(_cuts(left.lengths, height), _cuts(right.lengths, width))
    )


def _step(height: int, length: int, width: int, lanes: int) -> float:
    """One step of the depth in a row of tiles. The last few columns get tiles of one vector."""
    tiles, rest = divmod(length, width)
    wide = max(height * width / lanes / 2, _LATENCY)
    if rest > width // 2:
        return (tiles + 1) * wide
    return tiles * wide + -(-rest // lanes) * _LATENCY


def _cuts(lengths: Mapping[str, int], tile: int) -> Iterator[Cut]:
    """Each loop with all those inside it, in blocks that are as even as they can be."""
    inames: Sequence[str] = list(lengths)
    for position, iname in enumerate(inames):
        own, outer = inames[position:], inames[:position]
        inner, count = math.prod(lengths[i] for i in own[1:]), lengths[iname]
        unit, units = (inner, count) if own[1:] else (tile, -(-count // tile))
        blocks = {unit * -(-units // parts) for parts in range(1, min(units, 256) + 1)}
        blocks |= {unit * n for n in range(1, min(units, 8))}
        for block in sorted(block for block in blocks if block <= _LONGEST_LINE):
            whole = inner * count
            yield Cut(tuple(own), min(block, whole), whole, math.prod(lengths[i] for i in outer))
