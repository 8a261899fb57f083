"""The statements of a chain of reductions: those in its passes, and those around them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

import pymbolic.primitives as p

from polyfuse.analysis.contractions import depth_loops
from polyfuse.analysis.violations import abbreviated
from polyfuse.errors import TransformError
from polyfuse.ir import regions
from polyfuse.ir.expressions import Expr, identical, indices, name_of, substitute
from polyfuse.ir.nest import Nest
from polyfuse.ir.references import references
from polyfuse.ir.statements import Statement


def span_of(nest: Nest, inames: Sequence[str]) -> tuple[tuple[str, ...], Sequence[Statement]]:
    """The loops around all the passes, and what they hold from the first pass to the last."""
    inside = [s for s in nest.statements if not set(inames).isdisjoint(s.loops)]
    first, last = nest.paths[inside[0]], nest.paths[inside[-1]]
    outer = tuple(takewhile(lambda i: i not in inames, nest.shared_loops(inside[0], inside[-1])))
    ends = first[len(outer)].statements[0], last[len(outer)].statements[-1]
    return outer, nest.statements[nest.positions[ends[0]] : nest.positions[ends[1]] + 1]


class Chain:
    """Passes are loops over one range. Each is named by its iname."""

    def __init__(self, nest: Nest, inames: Sequence[str]) -> None:
        self.nest, self.inames = nest, tuple(inames)
        self.outer, self.span = span_of(nest, inames)
        self.pass_of = {s: iname for s in self.span for iname in inames if iname in s.loops}
        self._require_alike()
        self.totals = {
            name_of(s.target): s
            for s, iname in self.pass_of.items()
            if s.accumulation and iname in depth_loops(nest, s)
        }
        """The update of each reduction over a pass."""
        self.waiting = self._waiting()
        """The statements between the passes that need the result of one."""
        self.rows = {n: axis for n in nest.temporaries if (axis := self._row_axis(n)) is not None}
        """The temporaries that take a value from one pass to the same iteration of another."""

    def statements(self, iname: str) -> list[Statement]:
        return [statement for statement, own in self.pass_of.items() if own == iname]

    def in_first(self, expr: Expr, statement: Statement) -> Expr:
        """An expression of a statement, with the first pass's loop for its own."""
        own = self.pass_of.get(statement, self.inames[0])
        return substitute(expr, {own: p.Variable(self.inames[0])})

    def values(self, statement: Statement) -> regions.Region:
        """Those of the outer loops and the first pass's, at which the statement runs."""
        own = self.pass_of[statement]
        region = regions.only(statement.region, self.nest.sizes.union(self.outer, [own]))
        return regions.rename(region, {own: self.inames[0]})

    def _require_alike(self) -> None:
        nest, inames = self.nest, self.inames
        for statement in self.span:
            if statement.target is None or statement.atomic or nest.bound_variables(statement):
                raise TransformError(
                    "A barrier, an atomic update or a bound from data lies among the loops."
                )
            if len(own := [iname for iname in inames if iname in statement.loops]) > 1:
                raise TransformError(f"The loop {own[0]} and the loop {own[1]} are nested.")
        if list(dict.fromkeys(self.pass_of.values())) != list(inames):
            raise TransformError("Name the loops in the order in which they run.")
        for iname in (iname for iname in inames if nest.tags[iname]):
            raise TransformError(f"The loop {iname} has a tag. Fuse first, and tag afterwards.")
        whole = regions.unite(map(self.values, self.statements(inames[0])))
        for iname in inames[1:]:
            if not regions.unite(map(self.values, self.statements(iname))).is_subset(whole):
                raise TransformError(f"The loop {iname} has values that {inames[0]} lacks.")

    def _waiting(self) -> list[Statement]:
        waiting, written, read = [], set[str | None](), set[str]()
        for statement in self.span:
            waits = not written.isdisjoint(statement.reads) or statement.writes in written | read
            if statement in self.pass_of or waits:
                written.add(statement.writes)
                read |= statement.reads
            if statement not in self.pass_of and waits:
                waiting.append(statement)
        return waiting

    def _row_axis(self, name: str) -> int | None:
        users = self.nest.users[name]
        if not users or name in self.totals or not all(user in self.pass_of for user in users):
            return None
        first, *others = (
            self.in_first(use.node, user)
            for user in users
            for use in references(self.nest, user)
            if use.array == name
        )
        counter = p.Variable(self.inames[0])
        is_row = counter in indices(first) and all(identical(first, other) for other in others)
        return indices(first).index(counter) if is_row else None

    def start_of(self, update: Statement) -> Statement:
        """The statement that sets a total to zero before its pass."""
        nest = self.nest
        users = nest.users[name_of(update.target)]
        start = users[max(users.index(update) - 1, 0)]
        inner = set(update.loops).difference(start.loops)
        if not (
            start not in self.pass_of
            and start not in self.waiting
            and identical(start.target, update.target)
            and start.value == 0
            and not start.guards
            and set(self.outer) <= set(start.loops) <= set(update.loops)
            and inner <= set(depth_loops(nest, update))
            and update.region.is_subset(start.region)
        ):
            raise TransformError(f"`{abbreviated(update)}` does not start from zero.")
        return start
