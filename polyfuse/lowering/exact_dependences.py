"""Exactly which dependences cross from one work-item or group to another."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import islpy as isl
import pymbolic.primitives as p

from polyfuse.analysis.accesses import Access, Model, Relation
from polyfuse.analysis.checker.atomics import commuting_kind
from polyfuse.ir import tags
from polyfuse.ir.expressions import indices, is_integer
from polyfuse.ir.nest import Nest
from polyfuse.ir.parallel.hardware import GROUP_AXES
from polyfuse.ir.parallel.sync_dependences import Question, SyncDependences
from polyfuse.ir.regions import IN, OUT
from polyfuse.ir.statements import Statement
from polyfuse.transform.hardware.instructions import instruction_of


@dataclass(frozen=True)
class _Use:
    access: Access
    pattern: int
    """A number that accesses share if they differ only in the names of their loops."""
    constants: Mapping[int, int]
    """The indices that are plain numbers, by axis."""

    def is_apart_from(self, other: _Use) -> bool:
        return any(
            other.constants.get(axis, value) != value for axis, value in self.constants.items()
        )


class ExactSyncDependences(SyncDependences):
    """Answers from the elements that are accessed. Accesses of one pattern share an answer."""

    def __init__(self, nest: Nest, ignored: Collection[str] = ()) -> None:
        super().__init__(nest, ignored)
        self.model = Model.of(nest)
        self._uses: dict[tuple[Statement, str], list[_Use]] = {}
        self._patterns: dict[object, int] = {}
        self._id_functions: dict[object, Relation] = {}
        self._answers: dict[object, bool] = {}

    def accesses(self, statement: Statement, array: str) -> list[Access]:
        return [access for access in self.model.accesses(statement) if access.array == array]

    def _meet(
        self, first: list[Statement], second: list[Statement], array: str, question: Question
    ) -> bool:
        later = self._distinct(second, array, first)
        return any(
            self._crosses(a, b, question)
            for a in self._distinct(first, array, second)
            for b in later
            if not _commute(self.nest, a.access, b.access) and not a.is_apart_from(b)
        )

    def _distinct(
        self, statements: Iterable[Statement], array: str, others: Iterable[Statement]
    ) -> list[_Use]:
        """One access for each pattern, and each set of loops that it may share with `others`."""
        paths, found = self.nest.paths, {}
        theirs = {loop for other in others for loop in paths[other]}
        for statement in statements:
            if (statement, array) not in self._uses:
                self._uses[statement, array] = list(map(self._use, self.accesses(statement, array)))
            shared = frozenset(theirs.intersection(paths[statement]))
            for use in self._uses[statement, array]:
                found[use.pattern, shared] = use
        return list(found.values())

    def _use(self, access: Access) -> _Use:
        relation, statement = access.relation, access.statement
        for position in range(len(statement.loops)):
            relation = relation.set_dim_name(IN, position, f"loop'{position}")
        placement = tuple(
            (tag, statement.loops.index(iname), self.nest.bound(iname, upper=False))
            for tag, iname in self.axes[statement].items()
        )
        kind = commuting_kind(self.nest, access)
        key = (str(relation), placement, access.exact, access.is_write, kind, self._is_late(access))
        index = indices(access.node) if isinstance(access.node, p.Subscript) else ()
        constants = {axis: value for axis, value in enumerate(index) if is_integer(value)}
        return _Use(access, self._patterns.setdefault(key, len(self._patterns)), constants)

    def _crosses(self, first: _Use, second: _Use, question: Question) -> bool:
        a, b = first.access, second.access
        shared = self.nest.shared_loops(a.statement, b.statement)
        roles = tuple((iname in question.fixed, iname == question.carried_by) for iname in shared)
        key = (first.pattern, second.pattern, question.axes, roles)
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
            if question.axes == GROUP_AXES or not self._is_late(a):
                self._answers[key] = not pairs.is_subset(ours.apply_range(theirs.reverse()))
            else:
                self._answers[key] = not pairs.is_empty()
        return self._answers[key]

    def _is_late(self, access: Access) -> bool:
        """An asynchronous store needs a barrier even before its own work-item goes on with it."""
        instruction = instruction_of(self.nest, access.statement)
        return access.is_write and instruction is not None and instruction.is_asynchronous

    def _ids(self, statement: Statement, axes: tuple[str, ...]) -> Relation:
        if (statement, axes) not in self._id_functions:
            own = self.axes[statement]
            ids = [self.nest.offset(own[tag]) if tag in own else 0 for tag in axes]
            self._id_functions[statement, axes] = self.model.function(statement, ids)
        return self._id_functions[statement, axes]


def _commute(nest: Nest, a: Access, b: Access) -> bool:
    if not a.is_write and not b.is_write:
        return True
    kind = commuting_kind(nest, a)
    return kind is not None and kind == commuting_kind(nest, b)
