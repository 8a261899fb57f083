"""Iterations that may run at once must not touch the same element."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import pymbolic.primitives as p

from polyfuse.analysis.accesses import Access, Model, Relation
from polyfuse.analysis.checker.atomics import commuting_kind
from polyfuse.analysis.violations import (
    Instance,
    Violation,
    Witness,
    conflict_violation,
    element_of,
    element_text,
)
from polyfuse.errors import IllegalTransform
from polyfuse.ir import limits, regions, tags
from polyfuse.ir.expressions import free_names, identical, indices, name_of, rewrite, walk
from polyfuse.ir.functions import ARITIES
from polyfuse.ir.nest import Loop, Nest, loops_in
from polyfuse.ir.parallel.selections import selection_loops
from polyfuse.ir.regions import IN, OUT
from polyfuse.ir.statements import Statement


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
    model, depth = Model.of(nest), len(loop.outer)
    is_hardware = tags.is_hardware(nest.tags[loop.iname])

    def resolved_by(access: Access) -> str | None:
        """What makes such accesses' conflicts harmless, such as partial results."""
        statement = access.statement
        if statement.atomic and identical(access.node, statement.target):
            kind = commuting_kind(nest, access)
            return kind and f"atomic {kind}"
        if is_hardware and loop.iname in selection_loops(nest, statement):
            return "selection"
        if is_hardware and access.is_write and _stores_one_value(nest, statement, loop):
            return f"stores {statement.target!r} = {statement.value!r}"
        varying = loop.written.union(statement.loops[depth:] if is_hardware else [loop.iname])
        index = (*nest.private_index(access.array, statement), *indices(access.node))
        return access.accumulates if free_names(index).isdisjoint(varying) else None

    by_array: dict[str, dict[object, tuple[Access, str | None]]] = {}
    for statement in loop.statements:
        for access in model.accesses(statement):
            if access.array in loop.written:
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
                relation = regions.in_one_iteration(relation, depth)
                if relation.is_empty():
                    harmless.add(shapes)
                else:
                    yield Race(loop, earlier, later, relation)


def _stores_one_value(nest: Nest, statement: Statement, loop: Loop) -> bool:
    """Whether the element decides the value, so that it doesn't matter whose store lands."""
    inner = statement.loops[len(loop.outer) :]
    # Vector code may put back the old value of a lane that it doesn't store.
    if statement.atomic or any(nest.tags[iname] == "vec" for iname in statement.loops):
        return False
    index = indices(statement.target)
    calls = (name_of(n) for n in walk((statement.value, index)) if isinstance(n, p.Call))
    read = free_names((statement.value, index))
    if not read.isdisjoint(loop.written) or set(calls) - ARITIES.keys():
        return False
    rest = rewrite(
        statement.value, lambda node: 0 if any(identical(node, i) for i in index) else None
    )
    copies = tuple(nest.private_index(name, statement) for name in read)
    return free_names((rest, copies)).isdisjoint(inner)


def race_violation(nest: Nest, race: Race) -> Violation:
    sample = Witness.of(race.relation)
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
    violation = conflict_violation(sentence, sample, (second, first), accesses, index, "race")
    violation.statements = sorted({a.statement for a in accesses}, key=nest.positions.__getitem__)
    return violation


def require_race_free(nest: Nest) -> None:
    """Refuse a kernel that came from loopy with a certain race. Loopy accepts any tags."""
    with limits.analysis_budget("Looking for races"):
        for race in find_races(nest):
            if race.earlier.exact and race.later.exact:
                found = race_violation(nest, race)
                lines = [
                    "The kernel's tags make its result undefined.",
                    found.detail,
                    _advice(race),
                ]
                raise IllegalTransform("\n  ".join(lines), found.example)


def _advice(race: Race) -> str:
    first, second = race.earlier.statement, race.later.statement
    if first is not second:
        change = "Put `... gbarrier` between the two statements"
    elif first.accumulation is not None and identical(race.earlier.node, race.later.node):
        change = "Mark the update `{atomic}`"
    elif race.earlier.is_write and race.later.is_write:
        change = f"Let one iteration store it, as with `{{if={race.loop.iname} == 0}}`"
    else:
        change = (
            f"Write to another array, and copy that to {race.earlier.array} after `... gbarrier`"
        )
    return f"{change}, or leave {race.loop.iname} untagged."
