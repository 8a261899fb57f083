"""Many independent recurrences: a tile of them runs through the whole loop, in the cache.

for k:                                   for tile:  # independent
    x[:, k] = f(x[:, k - 1])     ->          for k:
                                                 x[tile, k] = f(x[tile, k - 1])
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from polyfuse.imperative.ir.blocks import all_blocks, allocated_in, consists_of, walk
from polyfuse.imperative.ir.buffers import Buffer, Numbering, dense_strides, may_alias
from polyfuse.imperative.ir.expressions import (
    Axis,
    Expr,
    Load,
    TypedExpr,
    Var,
    interval_of,
    loads_of,
    rewrite,
    strips,
    substitute,
    totals_in,
    variables_of,
)
from polyfuse.imperative.ir.facts import Guarding, Prover
from polyfuse.imperative.ir.statements import Allocate, ArrayStore, Block, For, Let
from polyfuse.imperative.passes.dependences import names_crossing, private_to
from polyfuse.imperative.passes.strides import in_memory_order, tile_length


class _Common(NamedTuple):
    """An axis of each store, along which no element depends on another."""

    axes: dict[ArrayStore, Axis]
    places: dict[Buffer, tuple[int, Expr]]
    """The dimension that it indexes, and from where, in each buffer that the loop writes."""


def tile_recurrences(body: Block, prover: Prover, numbers: Numbering) -> None:
    tiled, crossing = set[For](), names_crossing(body)
    for block in all_blocks(body):
        for position, loop in enumerate(block):
            if isinstance(loop, For) and loop not in tiled and not loop.is_independent:
                stores = _stores_of(loop)
                if stores and private_to(loop).isdisjoint(crossing[loop]):
                    found = [
                        x for axis in stores[0].axes if (x := _common(loop, stores, axis, prover))
                    ]
                    block[position] = _tiled(loop, stores, found, numbers) if found else loop
                    tiled.update(x for x in walk([loop]) if isinstance(x, For) and found)


def _stores_of(loop: For) -> list[ArrayStore]:
    """Empty unless they are all that it does, apart from computing what they share."""
    if not consists_of(loop.body, ArrayStore | Let | Allocate | For):
        return []
    inside = list(walk(loop.body))
    stores = [each for each in inside if isinstance(each, ArrayStore)]
    written = {each.element.buffer for each in stores}
    for statement in inside:
        is_store = isinstance(statement, ArrayStore)
        if totals_in(*statement.expressions):
            return []
        near = [b for b in statement.buffers if any(may_alias(b, each) for each in written)]
        if near and not (is_store and written.issuperset(near)):
            return []
    return [] if any(may_alias(a, b) for a in written for b in written - {a}) else stores


def _common(loop: For, stores: Sequence[ArrayStore], first: Axis, prover: Prover) -> _Common | None:
    own, written = private_to(loop), {each.element.buffer for each in stores}
    dimensions = [
        x for x in enumerate(stores[0].element.operands) if first.counter in variables_of(x[1])
    ]
    if len(dimensions) != 1 or not own.isdisjoint(variables_of(first.extent)):
        return None
    places = {stores[0].element.buffer: (dimensions[0][0], dimensions[0][1] - first.counter)}
    axes: dict[ArrayStore, Axis] = {}
    # A store joins through a buffer that it shares with an earlier one.
    for store in [*stores] * len(stores):
        elements = [each for each in (store.element, *store.loads) if each.buffer in written]
        known = next((each for each in elements if each.buffer in places), None)
        if store in axes or known is None:
            continue
        dimension, offset = places[known.buffer]
        axis = next(
            (x for x in store.axes if known.operands[dimension] == x.counter + offset), None
        )
        if axis is None or not own.isdisjoint(variables_of(axis.extent)):
            return None
        excess = axis.extent - first.extent
        if not prover.proves(loop.facts, Guarding.ANY, excess, -excess):
            return None
        axes[store] = axis
        for element in elements:
            using = [
                n for n, index in enumerate(element.operands) if axis.counter in variables_of(index)
            ]
            if len(using) != 1:
                return None
            place = using[0], element.operands[using[0]] - axis.counter
            moving = variables_of(place[1]) | element.buffer.variables
            is_fixed = own.isdisjoint(moving) and not loads_of(place[1])
            if not is_fixed or places.setdefault(element.buffer, place) != place:
                return None
    return _Common(axes, places) if len(axes) == len(stores) else None


def _tiled(
    loop: For, stores: Sequence[ArrayStore], found: list[_Common], numbers: Numbering
) -> For:
    lead = stores[0]
    order = in_memory_order(lead.axes, lead.elements)
    room = tile_length(order[-1], lead.elements)
    for counter, extent in reversed(order):
        common = next((each for each in found if each.axes[lead].counter is counter), None)
        if common and not (isinstance(extent, int) and extent <= room):
            loop = _split(loop, common, extent, room, numbers)
        room = max(room // extent, 1) if isinstance(extent, int) and extent else 1
    return loop


def _split(loop: For, common: _Common, extent: Expr, size: int, numbers: Numbering) -> For:
    tile = numbers.counter("tile", max(interval_of(extent)[1], 0) // size)
    width = numbers.counter("width", size)
    allocated = allocated_in(walk([loop]))
    # A temporary needs room for one tile, if the axis is all of one of its dimensions.
    shrunk = {
        buffer: dimension
        for buffer, (dimension, offset) in common.places.items()
        if buffer in allocated and offset == 0
    }
    for store, axis in common.axes.items():
        move = partial(_in_tile, axis.counter, tile * size, shrunk)
        store.value, store.element = move(store.value), move(store.element)  # type: ignore[assignment]
        own = axis.counter
        store.axes = [Axis(own, width) if x.counter is own else x for x in store.axes]
        if size == 1:
            store.change(partial(substitute, values={own: 0}))
            store.axes = [each for each in store.axes if each.counter is not own]
    for buffer, dimension in shrunk.items():
        buffer.shape = (*buffer.shape[:dimension], size, *buffer.shape[dimension + 1 :])
        buffer.strides = dense_strides(buffer.shape)
    count, rest = strips(extent, size, tile)
    return For(
        [Let(width, rest), loop] if size > 1 else [loop], tile, 0, count, True, line=loop.line
    )


def _in_tile(counter: Var, first: Expr, shrunk: Mapping[Buffer, int], expr: Expr) -> Expr:
    def rule(node: TypedExpr) -> Expr | None:
        if isinstance(node, Load) and node.buffer in shrunk:
            own = enumerate(node.operands)
            return node.rebuilt(
                [x if n == shrunk[node.buffer] else rewrite(x, rule) for n, x in own]
            )
        return counter + first if node is counter else None

    return rewrite(expr, rule)
