"""Whether two accesses can touch the same element, and whether a loop carries a dependence."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from polyfuse.imperative.ir.blocks import allocated_in, pointers_in, walk, written_in
from polyfuse.imperative.ir.buffers import Buffer, Input, Numbering, may_alias, roots_behind
from polyfuse.imperative.ir.expressions import (
    INDEX,
    Apply,
    Expr,
    Load,
    Var,
    loads_of,
    substitute,
    totals_in,
    variables_of,
)
from polyfuse.imperative.ir.facts import Facts, Guarding, Prover, facts_of_axes
from polyfuse.imperative.ir.statements import (
    Accumulate,
    ArrayStore,
    Block,
    EndlessLoop,
    For,
    Handover,
    Jump,
    Label,
    Let,
    StructuredStatement,
)

_MOST_PAIRS = 2000


class GuardedAccess(NamedTuple):
    element: Load
    facts: Facts
    counters: frozenset[Var]
    """The statement's own axes, and those of its reductions."""


def _access(statement: StructuredStatement, element: Load) -> GuardedAccess:
    axes = [*statement.axes] if isinstance(statement, ArrayStore) else []
    totals = totals_in(*statement.expressions)
    inner = [axis for each in totals if element in each.loads for axis in each.axes]
    # An element that is also read outside a reduction doesn't use its counters.
    inner = [axis for axis in inner if axis.counter in element.variables]
    counters = frozenset(axis.counter for axis in axes + inner)
    return GuardedAccess(element, statement.facts + facts_of_axes(axes + inner), counters)


def reads(statement: StructuredStatement) -> list[GuardedAccess]:
    return [_access(statement, load) for load in sorted(statement.loads, key=repr)]


def write(statement: StructuredStatement) -> GuardedAccess:
    assert statement.target is not None
    return _access(statement, statement.target)


class DependenceTest:
    def __init__(self, prover: Prover, numbers: Numbering) -> None:
        self._prover, self._numbers = prover, numbers

    def may_meet(self, a: GuardedAccess, b: GuardedAccess) -> bool:
        """In one iteration of the loops around both, at any points of their own axes."""
        return may_alias(a.element.buffer, b.element.buffer) and not self._are_apart(
            a, self._renamed(b, b.counters)[0], ()
        )

    def _renamed(
        self, access: GuardedAccess, variables: frozenset[Var]
    ) -> tuple[GuardedAccess, dict[Var, Expr]]:
        used = variables & variables_of(access.element, *access.facts)
        new: dict[Var, Expr] = {
            old: self._numbers.variable(old.stem, old.dtype, old.interval)
            for old in sorted(used, key=lambda variable: variable.number)
        }
        element = Load(access.element.buffer, [substitute(x, new) for x in access.element.operands])
        facts = tuple(substitute(x, new) for x in access.facts)
        return GuardedAccess(element, facts, frozenset()), new

    def _are_apart(self, a: GuardedAccess, b: GuardedAccess, facts: Facts) -> bool:
        if a.element.buffer is not b.element.buffer:
            return False
        facts = tuple(dict.fromkeys(a.facts + b.facts + facts))
        gaps = (x - y for x, y in zip(a.element.operands, b.element.operands) if not loads_of(x, y))
        claims = (claim for gap in gaps for claim in (gap - 1, -gap - 1))
        return any(self._prover.proves(facts, Guarding.LASTING, claim) for claim in claims)

    def is_independent(
        self, loop: For, outside: frozenset[Var | Buffer], but_for: Sequence[Buffer] = ()
    ) -> bool:
        """Whether its iterations can run in any order. `outside` is what other code uses.

        Totals may be accumulated across them, and checks may fail.
        """
        inside = list(walk(loop.body))
        labels = {each for each in inside if isinstance(each, Label)}
        if any(
            isinstance(x, Handover) or (isinstance(x, Jump) and x.label not in labels)
            for x in inside
        ):
            return False
        own = private_to(loop)
        # A phi at the loop's head is among them, since it is also assigned before the loop.
        if not own.isdisjoint(outside):
            return False
        stores = [write(x) for x in inside if x.target and x.target.buffer not in but_for]
        writes = [each for each in stores if each.element.buffer.root not in own]
        pointed = (each for each in stores if each.element.buffer.root in own)
        # A private pointer may point to memory from outside the loop.
        if not all(roots_behind(each.element.buffer) <= own for each in pointed):
            return False
        accesses = [x for each in inside for x in reads(each)]
        pairs = [
            (a, b)
            for a, b in itertools.product(writes, writes + accesses)
            if may_alias(a.element.buffer, b.element.buffer)
        ]
        variables = frozenset(each for each in own if isinstance(each, Var))
        return len(pairs) <= _MOST_PAIRS and not any(
            self._may_cross(loop, a, b, variables) for a, b in pairs
        )

    def _may_cross(
        self, loop: For, a: GuardedAccess, b: GuardedAccess, variables: frozenset[Var]
    ) -> bool:
        counter, buffer = loop.counter, a.element.buffer
        # Indices say nothing of a view that moves with the loop.
        if buffer is not b.element.buffer or not variables.isdisjoint(buffer.variables):
            return True
        others = variables - {counter} | a.counters | b.counters
        for x, y in zip(a.element.operands, b.element.operands):
            if (
                x == y
                and counter not in variables_of(x - counter)
                and others.isdisjoint(variables_of(x))
            ):
                return False
        if a.element == b.element and self._is_rotated(loop, a.element, others):
            return False
        b = b._replace(facts=(*b.facts, counter - loop.start))
        other, new = self._renamed(b, variables | b.counters)
        gap = new[counter] - counter
        return not all(self._are_apart(a, other, (order - 1,)) for order in (gap, -gap))

    def _is_rotated(self, loop: For, element: Load, own: frozenset[Var]) -> bool:
        """As `g[q, (i + shift[q]) % n]` is: where the other indices agree, so do the shifts."""
        written, counter = written_in(loop.body), loop.counter
        agreed = {index for index in element.operands if isinstance(index, Var)} - {counter}
        varying = {*own, counter} - agreed

        def is_settled(expr: Expr) -> bool:
            buffers = [load.buffer for load in loads_of(expr)]
            is_fixed = all(
                type(x) is Input and not any(may_alias(x, y) for y in written) for x in buffers
            )
            return is_fixed and varying.isdisjoint(variables_of(expr))

        for each in walk(loop.body):
            if isinstance(each, Let) and is_settled(each.value):
                varying.discard(each.variable)
        for index in element.operands:
            if isinstance(index, Apply) and index.name == "remainder" and index.dtype == INDEX:
                place, length = index.operands
                if isinstance(place, Apply) and place.name in ("add", "subtract"):
                    place = place.operands[0] + place.operands[1] * (
                        1 if place.name == "add" else -1
                    )
                if is_settled(place - counter) and is_settled(length):
                    room = length - loop.trips
                    if own.isdisjoint(variables_of(room)) and self._prover.proves(
                        loop.facts, Guarding.LASTING, room
                    ):
                        return True
        return False


def private_to(loop: For) -> frozenset[Var | Buffer]:
    """The variables and buffers that each iteration sets for itself."""
    inside = list(walk(loop.body))
    variables = (x for each in inside if not isinstance(each, Accumulate) for x in each.assigned)
    return frozenset([loop.counter, *variables, *allocated_in(inside), *pointers_in(inside)])


def used_by(statements: Sequence[StructuredStatement]) -> frozenset[Var | Buffer]:
    """All that these statements themselves read or set."""
    found = set[Var | Buffer](pointers_in(statements))
    for statement in statements:
        found.update(statement.variables, statement.assigned, (x.root for x in statement.buffers))
    return frozenset(found)


def names_crossing(body: Block) -> dict[EndlessLoop, frozenset[Var | Buffer]]:
    """For each loop, what both it and the code outside it use."""
    used = {each: used_by([each]) for each in walk(body)}

    def counted(block: Block) -> Counter[Var | Buffer]:
        return Counter(name for each in walk(block) for name in used[each])

    everywhere = counted(body)
    return {
        loop: frozenset(name for name, count in counted([loop]).items() if count < everywhere[name])
        for loop in used
        if isinstance(loop, EndlessLoop)
    }
