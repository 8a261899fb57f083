"""Independent iterations that each hold a recurrence run side by side, which hides its latency.

    for s:                                 for tile:
        for i:                     ->          for i:
            x[s, i] = f(x[s, i - 1])               x[tile, i] = f(x[tile, i - 1])

Each scalar becomes an array with an element for each lane.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from polyfuse.imperative.ir.buffers import Buffer
from polyfuse.imperative.ir.expressions import (
    INDEX,
    Axis,
    Load,
    Var,
    apply,
    substitute,
    variables_of,
)
from polyfuse.imperative.ir.statements import (
    Allocate,
    ArrayStore,
    Block,
    For,
    Let,
    Move,
    StructuredStatement,
    all_blocks,
    walk,
)
from polyfuse.imperative.passes.dependences import private_to
from polyfuse.imperative.passes.raising import axes_of
from polyfuse.imperative.passes.strides import tile_length


def jam_recurrences(body: Block, numbers: Iterator[int]) -> None:
    for block in reversed(all_blocks(body)):
        for position, loop in enumerate(block):
            if isinstance(loop, For) and loop.is_independent and _can_jam(loop):
                block[position] = _Jam(loop, numbers).tiles()


def _can_jam(loop: For) -> bool:
    inside, own = list(walk(loop.body)), private_to(loop)
    inner = [each for each in inside if isinstance(each, For)]
    varying = own - {each.counter for each in inner}
    is_scalar = all(
        isinstance(x, For | Let | ArrayStore | Move) and not x.windows and not axes_of(x)
        for x in inside
    )
    layouts = (x for each in inside for b in each.buffers for x in b.variables)
    bounds = variables_of(*(x for each in inner for x in each.expressions), *layouts)
    return (
        is_scalar and varying.isdisjoint(bounds) and any(not each.is_independent for each in inner)
    )


class _Jam:
    def __init__(self, loop: For, numbers: Iterator[int]) -> None:
        self._loop, self._numbers = loop, numbers
        inside = list(walk(loop.body))
        elements = {x for each in inside for x in (*each.loads, each.target) if x is not None}
        self._size = tile_length(Axis(loop.counter, loop.stop - loop.start), elements)
        self._tile, self._width = (
            self._variable("tile", 1 << 47),
            self._variable("width", self._size),
        )
        self._lane = self._variable("lane", self._size - 1)
        self._allocations: Block = []
        scalars = (x for each in inside if not isinstance(each, For) for x in each.assigned)
        self._arrays = {each: self._array(each) for each in dict.fromkeys(scalars)}
        self._values = {
            **self._arrays,
            loop.counter: loop.start + self._tile * self._size + self._lane,
        }

    def _variable(self, stem: str, most: int) -> Var:
        return Var(stem, next(self._numbers), INDEX, (0, most))

    def _array(self, like: Var) -> Load:
        buffer = Buffer(like.stem, next(self._numbers), like.dtype, (self._size,), (1,))
        self._allocations.append(Allocate(buffer))
        return Load(buffer, [self._lane])

    def tiles(self) -> For:
        count, size = self._loop.stop - self._loop.start, self._size
        body = self._block(self._loop.body)
        width = Let(self._width, apply("minimum", INDEX, count - self._tile * size, size))
        tiles = apply("floor_divide", INDEX, count + size - 1, size)
        return For(
            [width, *self._allocations, *body], self._tile, 0, tiles, True, line=self._loop.line
        )

    def _block(self, block: Block) -> Block:
        """Each run of statements between loops is one loop over the lanes."""
        result: Block = []
        lanes: For | None = None
        for statement in block:
            if isinstance(statement, For):
                statement.body, lanes = self._block(statement.body), None
                result.append(statement)
                continue
            if lanes is None:
                result.append(
                    lanes := For([], self._lane, 0, self._width, True, line=statement.line)
                )
            lanes.body += self._for_a_lane(statement)
        return result

    def _for_a_lane(self, statement: StructuredStatement) -> Block:
        statement.change(partial(substitute, values=self._values))
        if isinstance(statement, ArrayStore):
            return [statement]
        pairs = dict(zip(statement.assigned, statement.expressions))
        new = {x: Var(x.stem, next(self._numbers), x.dtype, None) for x in pairs}
        return [
            *(Let(new[x], pairs[x]) for x in pairs),
            *(ArrayStore(self._arrays[x], new[x]) for x in pairs),
        ]
