"""Exactly which dependences cross from one work-item or group to another."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import islpy as isl

from polyfuse.analysis.accesses import Access, Model, Relation
from polyfuse.kernel import tags
from polyfuse.kernel.crossings import Crossings, Question
from polyfuse.kernel.hardware import GROUP_AXES
from polyfuse.kernel.nest import Nest
from polyfuse.kernel.regions import IN, OUT
from polyfuse.kernel.statements import Statement


class ExactCrossings(Crossings):
    """Answers from the elements that are accessed. Accesses of one pattern share an answer."""

    def __init__(self, nest: Nest, ignored: Collection[str] = ()) -> None:
        super().__init__(nest, ignored)
        self.model = Model.of(nest)
        self._patterns: dict[Access, int] = {}
        self._pattern_numbers: dict[object, int] = {}
        self._answers: dict[object, bool] = {}

    def accesses(self, statement: Statement, array: str) -> list[Access]:
        return [access for access in self.model.accesses(statement) if access.array == array]

    def _meet(
        self, first: list[Statement], second: list[Statement], array: str, question: Question
    ) -> bool:
        later = self._distinct(second, array)
        return any(
            self._crosses(a, b, question)
            for a in self._distinct(first, array)
            for b in later
            if not _commute(a, b)
        )

    def _distinct(self, statements: Iterable[Statement], array: str) -> list[Access]:
        accesses = (access for s in statements for access in self.accesses(s, array))
        paths = self.nest.paths
        return list({(self._pattern(a), paths[a.statement]): a for a in accesses}.values())

    def _pattern(self, access: Access) -> int:
        """A number that accesses share if they differ only in the names of their loops."""
        if access not in self._patterns:
            relation, statement = access.relation, access.statement
            for position in range(len(statement.loops)):
                relation = relation.set_dim_name(IN, position, f"loop'{position}")
            placement = tuple(
                (tag, statement.loops.index(iname), self.nest.bound(iname, upper=False))
                for tag, iname in self.axes[statement].items()
            )
            key = (str(relation), placement, access.exact, access.is_write, _atomic_kind(access))
            numbers = self._pattern_numbers
            self._patterns[access] = numbers.setdefault(key, len(numbers))
        return self._patterns[access]

    def _crosses(self, a: Access, b: Access, question: Question) -> bool:
        shared = self.shared_loops(a.statement, b.statement)
        roles = tuple((iname in question.fixed, iname == question.carried_by) for iname in shared)
        key = (self._pattern(a), self._pattern(b), question.axes, roles)
        if key not in self._answers:
            pairs = self.model.conflict(a, b)
            # Loopy's own kernels may exchange data inside a local loop, so look where we can.
            trusted = question.axes == GROUP_AXES or not (a.exact and b.exact)
            outside_equal = isl.Map.universe(pairs.get_space())
            for depth, iname in enumerate(shared):
                equal = outside_equal.equate(IN, depth, OUT, depth)
                if iname in question.fixed:
                    pairs = pairs.equate(IN, depth, OUT, depth)
                elif iname == question.carried_by:
                    pairs = pairs.order_lt(IN, depth, OUT, depth)
                elif trusted and tags.is_hardware(self.nest.tags[iname]):
                    # It was proved or asserted that this loop carries no dependence.
                    pairs = pairs.subtract(outside_equal.subtract(equal))
                outside_equal = equal
            ours, theirs = (self._ids(access.statement, question.axes) for access in (a, b))
            self._answers[key] = not pairs.is_subset(ours.apply_range(theirs.reverse()))
        return self._answers[key]

    def _ids(self, statement: Statement, axes: Iterable[str]) -> Relation:
        own = self.axes[statement]
        ids = [self.nest.offset(own[tag]) if tag in own else 0 for tag in axes]
        return self.model.function(statement, ids)


def _commute(a: Access, b: Access) -> bool:
    if not a.is_write and not b.is_write:
        return True
    return _atomic_kind(a) is not None and _atomic_kind(a) == _atomic_kind(b)


def _atomic_kind(access: Access) -> str | None:
    """What an atomic update does to its target. Updates of one kind may come in any order."""
    statement = access.statement
    if not statement.atomic or access.array != statement.writes:
        return None
    return access.accumulates or statement.id
