"""Scalars that every work-item computes for itself, which costs less than a barrier or a launch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from polyfuse.ir.nest import Loop, Nest, Node, is_set_first, statements_in
from polyfuse.ir.parallel.hardware import axes_of, software_loops
from polyfuse.ir.statements import Statement


def recomputed_scalars(nest: Nest) -> dict[str, Statement]:
    """The scalars worth recomputing, in order, each with the one statement that defines it."""
    pure: dict[str, Statement] = {}
    for statement in nest.statements:
        if _is_pure_definition(nest, statement, pure):
            pure[statement.target.name] = statement
    wanted: dict[str, Statement] = {}
    for name, definition in reversed(pure.items()):
        own = len(axes_of(nest, definition))
        if any(u.writes in wanted or len(axes_of(nest, u)) > own for u in nest.users[name]):
            wanted[name] = definition
    return dict(reversed(wanted.items()))


def _is_pure_definition(nest: Nest, statement: Statement, pure: Mapping[str, Statement]) -> bool:
    """Whether it gives a scalar a value that depends only on read-only data, for all its users."""
    name = statement.writes or ""
    return (
        nest.sole_definition(name) is statement
        and (statement.reads & nest.written) <= pure.keys()
        and is_set_first(nest, name, nest.users[name])
    )


def without(nodes: Iterable[Node], definitions: Mapping[str, Statement]) -> tuple[Node, ...]:
    return tuple(
        Loop(node.iname, without(node.body, definitions)) if isinstance(node, Loop) else node
        for node in nodes
        if isinstance(node, Loop) or node.writes not in definitions
    )


def restored(
    nest: Nest, nodes: Sequence[Node], definitions: Mapping[str, Statement], host: tuple[str, ...]
) -> tuple[Node, ...]:
    """A launch's body with the definitions that it needs, each at the top of its own loop."""

    def restore(nodes: Sequence[Node], depths: range) -> tuple[Node, ...]:
        needed = set().union(*(statement.reads for statement in statements_in(nodes)))
        here: list[Node] = []
        for name, definition in reversed(list(definitions.items())):
            if name in needed:
                needed |= definition.reads
                if len(software_loops(nest, definition)) in depths:
                    here.insert(0, definition)
        inner = range(depths.stop, depths.stop + 1)
        rest = (Loop(n.iname, restore(n.body, inner)) if isinstance(n, Loop) else n for n in nodes)
        return (*here, *rest)

    return restore(nodes, range(len(host) + 1)) if definitions else tuple(nodes)
