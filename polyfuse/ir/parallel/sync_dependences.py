"""Which dependences may cross from one work-item or group to another."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile

import pymbolic.primitives as p

from polyfuse.ir import regions, tags
from polyfuse.ir.expressions import substitute
from polyfuse.ir.nest import Nest
from polyfuse.ir.parallel.hardware import GROUP_AXES, LOCAL_AXES, axes_of
from polyfuse.ir.references import references
from polyfuse.ir.statements import Statement


@dataclass(frozen=True)
class Question:
    """Do different ids along `axes` meet, while the `fixed` loops stay at one iteration?"""

    axes: tuple[str, ...]
    fixed: Collection[str]
    carried_by: str | None = None
    """A loop in a later iteration of which the second access happens."""


class SyncDependences:
    """Conservative answers, mostly from names. They leave out the variables in `ignored`."""

    def __init__(self, nest: Nest, ignored: Collection[str] = ()) -> None:
        self.nest = nest
        self.axes = {statement: axes_of(nest, statement) for statement in nest.statements}
        self._shared = nest.written.difference(ignored)

    def between_groups(
        self, first: Sequence[Statement], second: Sequence[Statement], fixed: Collection[str]
    ) -> bool:
        return self._any(first, second, Question(GROUP_AXES, fixed))

    def between_items(
        self,
        first: Sequence[Statement],
        second: Sequence[Statement],
        fixed: Collection[str],
        carried_by: str | None = None,
    ) -> bool:
        return self._any(first, second, Question(LOCAL_AXES, fixed, carried_by))

    def _any(
        self, first: Sequence[Statement], second: Sequence[Statement], question: Question
    ) -> bool:
        everyone = [*first, *second]
        used = {
            tag for statement in everyone for tag in self.axes[statement] if tag in question.axes
        }
        if not used:
            return False
        if question.axes == GROUP_AXES and used <= self._settled_axes(everyone, question.fixed):
            return False
        later = {name for statement in second for name in (statement.writes, *statement.reads)}
        for array in (self._shared & later).intersection(s.writes for s in everyone):
            if used.issubset(self.nest.private_axes.get(array, ())):
                continue
            ours, theirs = ([s for s in side if s.touches(array)] for side in (first, second))
            if ours and self._meet(ours, theirs, array, question):
                return True
        return False

    def _settled_axes(self, statements: Sequence[Statement], fixed: Collection[str]) -> set[str]:
        """The axes of the hardware loops that enclose the statements and every loop that varies."""
        ends = [pick(statements, key=self.nest.positions.__getitem__) for pick in (min, max)]
        tag_of = self.nest.tags
        shared = self.nest.shared_loops(*ends)
        leading = takewhile(lambda iname: iname in fixed or tags.is_hardware(tag_of[iname]), shared)
        return {self.nest.axis(iname) for iname in leading}

    def _meet(
        self, first: list[Statement], second: list[Statement], array: str, question: Question
    ) -> bool:
        """Yes, unless all use one subscript in the same loops, and that gives away the id."""
        nest, users = self.nest, list(dict.fromkeys([*first, *second]))
        private = nest.private_axes.get(array, ())
        if all(tag in private or tag not in question.axes for s in users for tag in self.axes[s]):
            return False
        uses = {(s.loops, r.index) for s in users for r in references(nest, s) if r.array == array}
        if len(uses) > 1:
            return True
        ((loops, index),) = uses
        other = {
            i: f"{i}''" for i in loops if i not in question.fixed and nest.axis(i) not in private
        }
        primed = {iname: p.Variable(name) for iname, name in other.items()}
        points = regions.unite(map(nest.static_region, users))
        pairs = points.intersect(regions.rename(points, other))
        for position in index:
            if regions.to_affine(position, nest.integers) is not None:
                pairs = pairs.intersect(
                    regions.compare(position, "==", substitute(position, primed))
                )
        return not all(
            pairs.is_subset(regions.compare(p.Variable(iname), "==", primed[iname]))
            for iname in other
            if nest.tags[iname] in question.axes
        )
