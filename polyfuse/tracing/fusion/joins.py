"""Reading a joined array from its parts, so that `roll`, `pad` and `concatenate` copy nothing.

A store of elementwise work on such an array is cut into cells, each of which lies in one part.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple, TypeAlias

from polyfuse.tracing.graph import (
    ApplyNode,
    AssembledNode,
    Graph,
    LoadNode,
    Node,
    ReduceNode,
    Store,
    made_of,
    stores_of,
)
from polyfuse.tracing.operations import COSTLY
from polyfuse.tracing.views import View

_MOST_CELLS = 27
"""Enough for a periodic stencil in three dimensions."""
_MOST_OPERATIONS = 256
"""In all cells together, as each has its own copy in the kernels."""
_MOST_IN_A_PART = 3
"""A part that takes more operations is not computed again for each of its readers."""

Box: TypeAlias = tuple[range, ...]


class _Part(NamedTuple):
    box: Box
    """Where it lies among the indices of a load. It may reach past them."""
    value: Node


def in_cells(graph: Graph, store: Store) -> list[Store]:
    """Stores with the same effect, which load no joined array that they can do without."""
    shape, nodes = store.view.shape, made_of(store.value, through=ApplyNode)
    loads = (node for node in nodes if isinstance(node, LoadNode) and node.shape == shape)
    joined: dict[Node, list[_Part]] = {load: parts for load in loads if (parts := _parts(load))}
    if not joined:
        return [store]
    boxes = [part.box for parts in joined.values() for part in parts]
    spans = [_spans(length, [box[axis] for box in boxes]) for axis, length in enumerate(shape)]
    count, work = math.prod(map(len, spans)), made_of(store.value)
    is_large = count > _MOST_CELLS or count * len(_operations(work)) > _MOST_OPERATIONS
    if is_large or any(isinstance(node, ReduceNode) for node in work):
        return [store]
    return [
        Store(store.buffer, _within(store.view, cell), _in_cell(graph, nodes, joined, cell))
        for cell in product(*spans)
    ]


def _operations(nodes: Sequence[Node]) -> list[str]:
    return [node.name for node in nodes if isinstance(node, ApplyNode)]


def _is_cheap(value: Node) -> bool:
    nodes = made_of(value)
    names = _operations(nodes)
    reduces = any(isinstance(node, ReduceNode) for node in nodes)
    return len(names) <= _MOST_IN_A_PART and COSTLY.isdisjoint(names) and not reduces


def _parts(load: LoadNode) -> list[_Part]:
    """What was written to the load's buffer, in order, if each is a box of cheap values."""
    (buffer,), view = load.operands, load.view
    own = (
        _box(view, view) if isinstance(buffer, AssembledNode) and len(buffer.operands) > 1 else None
    )
    if own is None:
        return []
    parts = []
    for _, written, value in stores_of(buffer):
        if (box := _box(written, view)) is None or not _is_cheap(value):
            return []
        parts.append(_Part(_relative(box, own), value))
    return parts


def _box(view: View, frame: View) -> Box | None:
    """A view as ranges of multiples of the frame's strides, if those name each element once."""
    if len(view.shape) != len(frame.shape) or min(frame.strides, default=0) < 0:
        return None
    if any(n > 1 and (a != b or not a) for n, a, b in zip(view.shape, view.strides, frame.strides)):
        return None
    box, rest = [range(1)] * len(view.shape), view.offset
    axes = [axis for axis in frame.order if frame.strides[axis]]
    for axis in axes:
        start, rest = divmod(rest, frame.strides[axis])
        box[axis] = range(start, start + view.shape[axis])
    reach = 0
    for axis in reversed(axes):
        if reach >= frame.strides[axis]:
            return None
        reach += box[axis][-1] * frame.strides[axis]
    return None if rest else tuple(box)


def _relative(box: Box, to: Box) -> Box:
    return tuple(range(a.start - b.start, a.stop - b.start) for a, b in zip(box, to))


def _spans(length: int, ranges: Sequence[range]) -> list[range]:
    cuts = {end for each in ranges for end in (each.start, each.stop) if 0 < end < length}
    return [range(*ends) for ends in pairwise([0, *sorted(cuts), length])]


def _within(view: View, cell: Box) -> View:
    """A part of a view, which is broadcast to the shape that the cell is a part of."""
    own = cell[len(cell) - len(view.shape) :]
    shape = [len(span) if length > 1 else 1 for length, span in zip(view.shape, own)]
    start = sum(stride * span.start for stride, span in zip(view.strides, own))
    return View.of(shape, view.strides, view.offset + start)


def _sliced(graph: Graph, value: Node, cell: Box) -> Node:
    view = _within(value.layout, cell)
    if view == value.layout:
        return value
    if isinstance(value, LoadNode):
        return graph.load(value.operands[0], _within(value.view, cell))
    return graph.reindex(value, value.layout, view)


def _in_cell(
    graph: Graph, nodes: Sequence[Node], joined: dict[Node, list[_Part]], cell: Box
) -> Node:
    """The last of the nodes, inside one cell."""
    changed: dict[Node, Node] = {}
    for node in nodes:
        for box, value in joined.get(node, ()):
            if all(span.start in whole for span, whole in zip(cell, box)):
                changed[node] = _sliced(graph, value, _relative(cell, box))
        if isinstance(node, ApplyNode) and not changed.keys().isdisjoint(node.operands):
            operands = [changed.get(x) or _sliced(graph, x, cell) for x in node.operands]
            view = _within(node.layout, cell)
            layout = View.dense(view.shape, view.order)
            changed[node] = graph.apply(node.name, node.dtype, layout, *operands)
            graph.origins.inherit(changed[node], node)
    return changed.get(nodes[-1]) or _sliced(graph, nodes[-1], cell)
