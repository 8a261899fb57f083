"""Partial totals: a private copy of a total starts at the identity, and is folded in at the end.

Transforms and lowering passes differ in where the copies lie and in what order they are combined.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from polyfuse.ir import regions
from polyfuse.ir.draft import Draft, Item
from polyfuse.ir.expressions import Expr, name_of
from polyfuse.ir.nest import Loop, Nest
from polyfuse.ir.reductions import Accumulation, Operation
from polyfuse.ir.statements import Statement
from polyfuse.ir.variables import temporary_like


@dataclass(frozen=True)
class PartialTotal:
    """An accumulation that collects its terms in `part` while the loops in `summed` run."""

    update: Statement
    part: Expr
    summed: Collection[str] = ()

    @property
    def _accumulation(self) -> Accumulation:
        assert self.update.accumulation is not None
        return self.update.accumulation

    @property
    def operation(self) -> Operation:
        return self._accumulation.operation

    @property
    def step(self) -> Statement:
        """What takes the update's place."""
        return replace(self.update, target=self.part, value=self._accumulation.onto(self.part))

    def start(self, name: str) -> Statement:
        return replace(self._outside(name, self.part, self.operation.start), part="start")

    def fold(self, name: str) -> Statement:
        total = self.update.target
        return self._outside(name, total, self.operation.combine(total, self.part))

    def _outside(self, name: str, target: Expr, value: Expr) -> Statement:
        loops = tuple(iname for iname in self.update.loops if iname not in self.summed)
        region = regions.without(self.update.region, self.summed).coalesce()
        return replace(
            self.update, id=name, loops=loops, region=region, target=target, value=value, guards=()
        )

    def in_draft(
        self, draft: Draft, scope: Loop, before: Sequence[Item] = (), after: Sequence[Item] = ()
    ) -> None:
        """Redirect the update, for a transform. The items around `scope` start and fold."""
        fields = {"assignee": self.part, "expression": self.step.value}
        draft.update(lambda item: item.copy(**fields), [self.update.id])
        draft.surround(scope, before, after)

    def in_nest(
        self, nest: Nest, scope: Loop, before: Sequence[Statement], after: Sequence[Statement]
    ) -> Nest:
        """The same for a lowering pass. It also declares `part`, which is a scalar there."""
        first, inside = nest.positions[scope.statements[0]], scope.statements
        steps = (self.step if statement is self.update else statement for statement in inside)
        earlier, later = nest.statements[:first], nest.statements[first + len(inside) :]
        name, total = name_of(self.part), nest.arrays[name_of(self.update.target)]
        return replace(
            nest,
            statements=(*earlier, *before, *steps, *after, *later),
            temporaries={**nest.temporaries, name: temporary_like(total, name, is_wide=True)},
            accumulators={**nest.accumulators, name: self.operation},
        )
