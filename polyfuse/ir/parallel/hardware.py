"""A nest as hardware runs it: the axes of each statement, and the loops that stay loops."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import pymbolic.primitives as p

from polyfuse.errors import TransformError
from polyfuse.ir import tags
from polyfuse.ir.expressions import Expr, is_integer, joined
from polyfuse.ir.nest import Loop, Nest, Node
from polyfuse.ir.statements import Statement

GROUP_AXES = ("g.0", "g.1", "g.2")
LOCAL_AXES = ("l.0", "l.1", "l.2")


def axes_of(nest: Nest, statement: Statement) -> dict[str, str]:
    """The statement's iname on each hardware axis that it has."""
    axes: dict[str, str] = {}
    for iname in statement.loops:
        tag = nest.tags[iname]
        if tag is None or not tags.is_hardware(tag):
            continue
        if tag not in GROUP_AXES + LOCAL_AXES:
            raise TransformError(
                f"Loop {iname!r} is tagged {tag!r}, but the hardware axes are g.0 to g.2 and "
                "l.0 to l.2. Tag it with one of those."
            )
        if tag in axes:
            raise TransformError(
                f"Loops {axes[tag]!r} and {iname!r} are nested, but both are tagged {tag!r}. "
                "Put them on different axes, or join them first."
            )
        axes[tag] = iname
    return axes


def axes_up_to_last(used: Collection[str]) -> list[str]:
    """The `used` axes, with those before them that fill the gaps."""
    kinds = (GROUP_AXES, LOCAL_AXES)
    return [tag for kind in kinds for n, tag in enumerate(kind) if any(t in used for t in kind[n:])]


def software_loops(nest: Nest, statement: Statement) -> tuple[str, ...]:
    return tuple(iname for iname in statement.loops if not tags.is_hardware(nest.tags[iname]))


def in_lockstep(nest: Nest, nodes: Iterable[Node]) -> tuple[Node, ...]:
    """The tree without its hardware loops: every id runs a statement before any runs the next.

    That order keeps the result, because a parallel loop carries no dependence.
    """
    result: list[Node] = []
    for node in nodes:
        if isinstance(node, Statement):
            result.append(node)
        elif tags.is_hardware(nest.tags[node.iname]):
            result += in_lockstep(nest, node.body)
        else:
            result.append(Loop(node.iname, in_lockstep(nest, node.body)))
    return tuple(result)


def copies_along(nest: Nest, name: str, axis: str) -> Expr:
    """How many copies a temporary has along one of its private axes."""
    inames = dict.fromkeys(nest.loop_on(user, axis) for user in nest.users[name])
    extents = list(dict.fromkeys(nest.extent(iname) for iname in inames if iname))
    if all(map(is_integer, extents)):
        return max(*extents, 1)
    return joined(p.Max, extents)
