"""Which statement instances the outputs depend on.

With recurrences that is undecidable, so the answer may hold too many. It never lacks one.
"""

from __future__ import annotations

from functools import reduce
from itertools import count
from typing import Any

import islpy as isl

from polyfuse.analysis.accesses import Model, Relation
from polyfuse.analysis.dataflow import final_read, sources
from polyfuse.errors import LimitError
from polyfuse.ir import limits, regions
from polyfuse.ir.statements import Statement

_EXACT_SWEEPS, _GUESSING_SWEEPS, _NARROWING_SWEEPS = 2, 3, 8


def live_instances(model: Model) -> dict[Statement, Any] | None:
    """The instances of each statement that matter, or None if they are too hard to find."""
    if "live" not in model.flows:
        try:
            with limits.allowance("Finding the values that matter", limits.MAX_LIVENESS_OPERATIONS):
                model.flows["live"] = _Liveness(model).solve()
        except (LimitError, isl.Error):
            model.flows["live"] = None
    return model.flows["live"]


class _Liveness:
    def __init__(self, model: Model) -> None:
        self._model = model
        statements = [s for s in reversed(model.nest.statements) if s.target is not None]
        self._live = {s: isl.Set.empty(model.instances(s).get_space()) for s in statements}
        self._readers: dict[Statement, list[tuple[Statement, Relation]]] = {
            s: [] for s in statements
        }
        for name in model.nest.outputs:
            for write, relation in sources(model, final_read(model, name), reassociate=True).writes:
                self._add(write.statement, relation.range())
        for statement in statements:
            accesses = model.accesses(statement)
            if not all(access.exact for access in accesses):
                # A wrong index or condition does harm even if the value is never used.
                self._add(statement, model.instances(statement))
            # What reads a total is related to all its terms, so their chain needn't be followed.
            for read in (a for a in accesses if not (a.is_write or a.accumulates)):
                for write, relation in sources(model, read, reassociate=True).writes:
                    self._readers[write.statement].append((statement, relation))

    def _add(self, statement: Statement, instances: Any) -> bool:
        """Whether any of them is new."""
        if instances.is_subset(self._live[statement]):
            return False
        self._live[statement] = regions.coalesced(self._live[statement].union(instances))
        return True

    def solve(self) -> dict[Statement, Any]:
        """It ends with a sweep that finds nothing new, so the guesses on the way can't be wrong."""
        roots = dict(self._live)
        for sweep in count():
            known = dict(self._live)
            growing = [s for s in self._live if self._add(s, self._read_from(s))]
            if not growing:
                break
            # A recurrence grows without end. isl's transitive closure may take minutes over it.
            for statement in growing if sweep >= _EXACT_SWEEPS else ():
                guess = self._model.instances(statement)
                if sweep < _EXACT_SWEEPS + _GUESSING_SWEEPS:
                    guess = guess.intersect(_extrapolated(known[statement], self._live[statement]))
                self._add(statement, guess)
        # Give back what was guessed and nothing reads.
        for _ in range(_NARROWING_SWEEPS if sweep > _EXACT_SWEEPS else 0):
            known = dict(self._live)
            for statement, own in roots.items():
                self._live[statement] = regions.coalesced(own.union(self._read_from(statement)))
            if all(known[statement].is_subset(live) for statement, live in self._live.items()):
                break
        return self._live

    def _read_from(self, writer: Statement) -> Any:
        """The writer's instances that the live ones get a value from."""
        parts = (self._live[reader].apply(relation) for reader, relation in self._readers[writer])
        return reduce(isl.Set.union, parts, isl.Set.empty(self._live[writer].get_space()))


def _extrapolated(earlier: Any, later: Any) -> Any:
    """A convex set with only those bounds of `earlier` that `later` has kept to."""
    if earlier.is_empty():
        return later
    result = whole = isl.Set.universe(earlier.get_space())
    for constraint in earlier.remove_divs().simple_hull().get_constraints():
        distance = constraint.get_aff()
        for side in (distance, distance.neg()) if constraint.is_equality() else (distance,):
            half = whole.add_constraint(isl.Constraint.inequality_from_aff(side))
            if later.is_subset(half):
                result = result.intersect(half)
    return result
