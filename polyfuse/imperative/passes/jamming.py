"""Independent iterations that each hold a recurrence run side by side, which hides its latency.

    for s:                                 for tile:
        for i:                     ->          for i:
            x[s, i] = f(x[s, i - 1])               x[tile, i] = f(x[tile, i - 1])

Each scalar becomes an array with an element for each lane.
"""

from __future__ import annotations

from functools import partial

from polyfuse.imperative.ir.blocks import all_blocks, consists_of, elements_in, walk
from polyfuse.imperative.ir.buffers import Numbering
from polyfuse.imperative.ir.expressions import Axis, Load, Var, strips, substitute, variables_of
from polyfuse.imperative.ir.statements import (
    Allocate,
    ArrayStore,
    Block,
    For,
    Let,
    Move,
    StructuredStatement,
)
from polyfuse.imperative.passes.dependences import private_to
from polyfuse.imperative.passes.strides import tile_length


def jam_recurrences(body: Block, numbers: Numbering) -> None:
    for block in reversed(all_blocks(body)):
        for position, loop in enumerate(block):
            if isinstance(loop, For) and loop.is_independent and _can_jam(loop):
                block[position] = _Jam(loop, numbers).tiles()


def _can_jam(loop: For) -> bool:
    inside, own = list(walk(loop.body)), private_to(loop)
    inner = [each for each in inside if isinstance(each, For)]
    varying = own - {each.counter for each in inner}
    if not consists_of(loop.body, For | Let | ArrayStore | Move):
        return False
    is_scalar = not any(x.windows or x.all_axes for x in inside)
    layouts = (x for each in inside for b in each.buffers for x in b.variables)
    bounds = variables_of(*(x for each in inner for x in each.expressions), *layouts)
    return (
        is_scalar and varying.isdisjoint(bounds) and any(not each.is_independent for each in inner)
    )


class _Jam:
    def __init__(self, loop: For, numbers: Numbering) -> None:
        self._loop, self._numbers = loop, numbers
        self._size = size = tile_length(Axis(loop.counter, loop.trips), elements_in(loop.body))
        self._tile, self._width = numbers.counter("tile"), numbers.counter("width", size)
        self._lane = numbers.counter("lane", size - 1)
        self._allocations: Block = []
        scalars = (
            x for each in walk(loop.body) if not isinstance(each, For) for x in each.assigned
        )
        self._arrays = {each: self._array(each) for each in dict.fromkeys(scalars)}
        self._values = {**self._arrays, loop.counter: loop.start + self._tile * size + self._lane}

    def _array(self, like: Var) -> Load:
        buffer = self._numbers.buffer(like.stem, like.dtype, self._size)
        self._allocations.append(Allocate(buffer))
        return Load(buffer, [self._lane])

    def tiles(self) -> For:
        count, width = strips(self._loop.trips, self._size, self._tile)
        body = [Let(self._width, width), *self._allocations, *self._block(self._loop.body)]
        return For(body, self._tile, 0, count, True, line=self._loop.line)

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
                lanes = For([], self._lane, 0, self._width, True, line=statement.line)
                result.append(lanes)
            lanes.body += self._for_a_lane(statement)
        return result

    def _for_a_lane(self, statement: StructuredStatement) -> Block:
        statement.change(partial(substitute, values=self._values))
        if isinstance(statement, ArrayStore):
            return [statement]
        pairs = dict(zip(statement.assigned, statement.expressions))
        new = {x: self._numbers.variable(x.stem, x.dtype) for x in pairs}
        return [
            *(Let(new[x], pairs[x]) for x in pairs),
            *(ArrayStore(self._arrays[x], new[x]) for x in pairs),
        ]
