"""Iterations that may run at once must not touch the same element."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from polyfuse.analysis.accesses import Access, Model, Relation
from polyfuse.analysis.checker.atomics import commuting_kind
from polyfuse.analysis.violations import (
    Instance,
    Sample,
    Violation,
    conflict_violation,
    element_of,
    element_text,
)
from polyfuse.errors import IllegalTransform
from polyfuse.ir import limits, tags
from polyfuse.ir.expressions import free_names, identical, indices
from polyfuse.ir.nest import Loop, Nest, loops_in
from polyfuse.ir.regions import IN, OUT


@dataclass(frozen=True)
class Race:
    loop: Loop
    earlier: Access
    later: Access
    relation: Relation
    """From instances of `earlier` to instances of `later` in later iterations of the loop."""


def find_races(nest: Nest) -> Iterator[Race]:
    for loop in loops_in(nest.body):
        if tags.is_parallel(nest.tags[loop.iname]):
            yield from carried_conflicts(nest, loop)


def carried_conflicts(nest: Nest, loop: Loop) -> Iterator[Race]:
    """The conflicts between iterations of a loop, less those that the generated code resolves."""
    model, depth = Model.of(nest), nest.paths[loop.statements[0]].index(loop)
    written = {statement.writes for statement in loop.statements}
    is_hardware = tags.is_hardware(nest.tags[loop.iname])

    def resolved_by(access: Access) -> str | None:
        """What makes such accesses' conflicts harmless: commuting atomics, or partial results."""
        statement = access.statement
        if statement.atomic and identical(access.node, statement.target):
            kind = commuting_kind(nest, access)
            return kind and f"atomic {kind}"
        varying = written.union(statement.loops[depth:] if is_hardware else [loop.iname])
        index = (*nest.private_index(access.array, statement), *indices(access.node))
        return access.accumulates if free_names(index).isdisjoint(varying) else None

    by_array: dict[str, dict[object, tuple[Access, str | None]]] = {}
    for statement in loop.statements:
        for access in model.accesses(statement):
            if access.array in written:
                excuse = resolved_by(access)
                key = (id(access.relation), access.is_write, access.exact, excuse)
                by_array.setdefault(access.array, {}).setdefault(key, (access, excuse))
    harmless: set[tuple[int, int]] = set()
    for accesses in by_array.values():
        # A write and then a read makes the clearest example, so writes come first.
        for earlier, excuse in sorted(accesses.values(), key=lambda pair: not pair[0].is_write):
            for later, other_excuse in accesses.values():
                shapes = (id(earlier.relation), id(later.relation))
                if not (earlier.is_write or later.is_write) or shapes in harmless:
                    continue
                if excuse is not None and excuse == other_excuse:
                    continue
                relation = model.conflict(earlier, later).order_lt(IN, depth, OUT, depth)
                for level in range(depth):
                    relation = relation.equate(IN, level, OUT, level)
                if relation.is_empty():
                    harmless.add(shapes)
                else:
                    yield Race(loop, earlier, later, relation)


def race_violation(nest: Nest, race: Race) -> Violation:
    sample = Sample.of(race.relation)
    first = Instance(race.earlier.statement, sample.left)
    second = Instance(race.later.statement, sample.right)
    index = element_of(Model.of(nest), race.earlier, sample, sample.left)
    sentence = (
        f"{second.subject} would {'write' if race.later.is_write else 'read'} "
        f"{element_text(race.later, index)} while {first} "
        f"{'writes' if race.earlier.is_write else 'reads'} it, since the iterations of "
        f"{race.loop.iname} ({nest.tags[race.loop.iname]}) run at once."
    )
    accesses = (race.later, race.earlier)
    return conflict_violation(sentence, sample, (second, first), accesses, index, "race")


def require_race_free(nest: Nest) -> None:
    """Refuse a kernel that came from loopy with a certain race. Loopy accepts any tags."""
    with limits.analysis_budget("Looking for races"):
        for race in find_races(nest):
            if race.earlier.exact and race.later.exact:
                found = race_violation(nest, race)
                message = f"The kernel's tags make its result undefined.\n  {found.detail}"
                raise IllegalTransform(message, found.example)
