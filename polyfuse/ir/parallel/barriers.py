"""The local barriers that a launch needs, and no others."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from polyfuse.ir import regions
from polyfuse.ir.nest import Loop, Node, statements_in
from polyfuse.ir.parallel.sync_dependences import SyncDependences
from polyfuse.ir.statements import Statement


def is_barrier(node: Node) -> bool:
    return isinstance(node, Statement) and node.barrier is not None


def with_barriers(
    nodes: Sequence[Node], dependences: SyncDependences, outer: tuple[str, ...]
) -> tuple[Node, ...]:
    """`nodes`, which lie in the sequential loops `outer`, with barriers between them.

    Each barrier is placed as late as it can be, which takes the fewest. Its region is left open.
    """
    result: list[Node] = []
    unsynchronized: list[Statement] = []
    for node in nodes:
        inside = _assignments([node])
        if is_barrier(node):
            unsynchronized = []
        elif unsynchronized and dependences.between_items(unsynchronized, inside, outer):
            result.append(_barrier(inside[0], outer))
            unsynchronized = []
        # An inner loop may be empty, so its own barriers separate nothing out here.
        unsynchronized += inside
        result.append(_in_loop(node, dependences, outer) if isinstance(node, Loop) else node)
    return tuple(result)


def _in_loop(loop: Loop, dependences: SyncDependences, outer: tuple[str, ...]) -> Loop:
    loops = (*outer, loop.iname)
    body = with_barriers(loop.body, dependences, loops)
    head, tail = (
        _assignments(list(takewhile(lambda node: not is_barrier(node), side)))
        for side in (body, body[::-1])
    )
    if head and tail and dependences.between_items(tail, head, outer, carried_by=loop.iname):
        body += (_barrier(tail[0], loops),)
    return Loop(loop.iname, body)


def _assignments(nodes: Sequence[Node]) -> list[Statement]:
    return [statement for statement in statements_in(nodes) if not statement.barrier]


def _barrier(neighbour: Statement, loops: tuple[str, ...]) -> Statement:
    name = f"{neighbour.id}.barrier{len(loops)}"
    return Statement(name, neighbour.instruction, loops, regions.EVERYWHERE, barrier="local")
