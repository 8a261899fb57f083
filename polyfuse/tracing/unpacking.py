"""Reading an array of unpacked fields, such as `np.stack([q & 15, q >> 4], -1)`, from the integers.

The array has an axis over its parts, and each element is a choice among them. A sum over it
unrolls that axis, which settles the choice, so the array needs no memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from polyfuse.tracing.graph import (
    ApplyNode,
    AssembledNode,
    Graph,
    LoadNode,
    Node,
    ReduceNode,
    ReindexNode,
    made_of,
    stores_of,
)
from polyfuse.tracing.operations import COSTLY
from polyfuse.tracing.views import View

_MOST_PARTS = 16
_MOST_NODES = 256
"""Beyond this many, a value is not searched for such arrays."""
_ON_BITS = ("bitwise_and", "right_shift")


def without_unpacked_arrays(graph: Graph, value: Node) -> Node:
    """The same value, which chooses among the parts of each such array that it loaded."""
    changed: dict[Node, Node] = {}
    for node in made_of(value, most=_MOST_NODES):
        if isinstance(node, LoadNode):
            if (found := _as_choice(graph, node.operands[0])) is not None:
                changed[node] = graph.reindex(found, found.layout, node.view)
        elif not changed.keys().isdisjoint(node.operands):
            operands = [changed.get(operand, operand) for operand in node.operands]
            changed[node] = graph.with_operands(node, operands)
    return changed.get(value, value)


def is_quantised(term: Node) -> bool:
    """Whether it is made of a matrix of integers, by taking their bits or by sums over groups."""
    nodes = made_of(term, ApplyNode | ReindexNode | ReduceNode, _MOST_NODES)
    return any(
        isinstance(x, LoadNode) and x.dtype.kind in "iu" and len(x.shape) > 1 for x in nodes
    ) and any(
        isinstance(x, ReduceNode) or (isinstance(x, ApplyNode) and x.name in _ON_BITS)
        for x in nodes
    )


def _as_choice(graph: Graph, buffer: Node) -> Node | None:
    """A buffer's contents as a value, whose first axis runs over the parts."""
    if not isinstance(buffer, AssembledNode) or not 1 < len(buffer.operands) <= _MOST_PARTS:
        return None
    stores = sorted(stores_of(buffer), key=lambda store: store.view.offset)
    whole, parts = _stacked([s.view for s in stores]), [s.value for s in stores]
    if whole is None or whole.size != buffer.layout.size or not _share_integers(parts):
        return None
    steps = View.dense((len(parts), *[1] * (len(whole.shape) - 1)))
    position = graph.positions(np.int32, steps)
    *others, choice = parts
    for number, part in reversed(list(enumerate(others))):
        is_chosen = graph.apply("equal", bool, steps, position, graph.constant(np.int32(number)))
        choice = graph.apply("where", buffer.dtype, whole, is_chosen, part, choice)
    return choice


def _stacked(views: Sequence[View]) -> View | None:
    """The dense layout that the views are the slices of, if there is one."""
    first, steps = views[0], {b.offset - a.offset for a, b in pairwise(views)}
    if len(steps) > 1 or any(view[:2] != first[:2] for view in views):
        return None
    whole = View((len(views), *first.shape), (steps.pop(), *first.strides), first.offset)
    return whole if whole == View.dense(whole.shape, whole.order) else None


def _share_integers(parts: Sequence[Node]) -> bool:
    """Whether all are cheap functions of the same integers."""
    sources = []
    for nodes in (made_of(part, most=_MOST_NODES) for part in parts):
        if any(
            isinstance(x, ReduceNode) or (isinstance(x, ApplyNode) and x.name in COSTLY)
            for x in nodes
        ):
            return False
        sources.append({x for x in nodes if isinstance(x, LoadNode) and x.dtype.kind in "iu"})
    return bool(set.intersection(*sources))
