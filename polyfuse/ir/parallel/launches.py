"""The division of a nest into launches, so that no dependence joins two groups of one launch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from polyfuse.adapter import AddressSpace
from polyfuse.ir import tags
from polyfuse.ir.expressions import Expr
from polyfuse.ir.nest import Loop, Node, statements_in
from polyfuse.ir.parallel.sync_dependences import SyncDependences
from polyfuse.ir.statements import Statement


@dataclass(eq=False)
class LaunchStage:
    """A launch whose statements are still the nest's own."""

    host: tuple[str, ...]
    """The loops that the host runs around it."""
    body: list[Node] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    """Those of the body that are not barriers."""
    inames: set[str] = field(default_factory=set)
    """Its hardware loops."""
    axes: set[str] = field(default_factory=set)
    on_chip: set[str] = field(default_factory=set)
    """The temporaries that would have to move to global memory if a later launch used them."""

    def absorb(self, other: LaunchStage) -> None:
        self.body += other.body
        self.statements += other.statements
        self.inames |= other.inames
        self.axes |= other.axes
        self.on_chip |= other.on_chip


@dataclass(frozen=True, eq=False)
class Relaunch:
    """A loop that the host has to run."""

    loop: Loop
    body: tuple[LaunchStage | Relaunch, ...]


def stages_in(parts: Iterable[LaunchStage | Relaunch]) -> list[LaunchStage]:
    return [
        s
        for part in parts
        for s in ([part] if isinstance(part, LaunchStage) else stages_in(part.body))
    ]


def divide(
    nodes: Sequence[Node], dependences: SyncDependences, host: tuple[str, ...] = ()
) -> tuple[LaunchStage | Relaunch, ...]:
    parts: list[LaunchStage | Relaunch] = []
    current: LaunchStage | None = None
    for node in nodes:
        if isinstance(node, Statement) and node.barrier == "global":
            current = None
        elif isinstance(node, Loop) and _needs_relaunch(node, dependences, host):
            parts.append(Relaunch(node, divide(node.body, dependences, (*host, node.iname))))
            current = None
        else:
            stage = _stage(node, dependences, host)
            if (
                current is not None
                and _belong_together(current, stage, dependences)
                and not dependences.between_groups(current.statements, stage.statements, host)
            ):
                current.absorb(stage)
            elif stage.statements:
                parts.append(current := stage)
    return tuple(part for part in parts if isinstance(part, LaunchStage) or part.body)


def _needs_relaunch(loop: Loop, dependences: SyncDependences, host: tuple[str, ...]) -> bool:
    if any(statement.barrier == "global" for statement in loop.statements):
        return True
    inside = [statement for statement in loop.statements if not statement.barrier]
    return dependences.between_groups(inside, inside, host)


def _stage(node: Node, dependences: SyncDependences, host: tuple[str, ...]) -> LaunchStage:
    nest = dependences.nest
    stage = LaunchStage(host, [node], [s for s in statements_in([node]) if not s.barrier])
    for statement in stage.statements:
        stage.inames.update(dependences.axes[statement].values())
        stage.axes.update(dependences.axes[statement])
        for name in nest.temporaries.keys() & {statement.writes, *statement.reads}:
            space = nest.temporaries[name].address_space
            declared = space in (AddressSpace.LOCAL, AddressSpace.PRIVATE)
            if name in nest.written and (
                declared or any(map(tags.is_hardware, nest.private_axes[name]))
            ):
                stage.on_chip.add(name)
    return stage


def _belong_together(a: LaunchStage, b: LaunchStage, dependences: SyncDependences) -> bool:
    """Whether one grid suits both, or a grid that is too large for each is the lesser cost."""
    if a.inames & b.inames or a.on_chip & b.on_chip:
        return True
    if any(not s.axes and all(isinstance(node, Statement) for node in s.body) for s in (a, b)):
        return True
    together = a.axes | b.axes
    if len(together) < 2 and not any(map(tags.is_group, together)):
        return True
    if a.axes != b.axes:
        return False

    def extents(stage: LaunchStage) -> set[tuple[str, Expr]]:
        # Along a single group axis, the surplus groups have next to nothing to do.
        single = sum(map(tags.is_group, stage.axes)) == 1
        nest = dependences.nest
        return {
            (nest.axis(iname), nest.extent(iname))
            for iname in stage.inames
            if not (single and tags.is_group(nest.tags[iname]))
        }

    return extents(a) == extents(b)
