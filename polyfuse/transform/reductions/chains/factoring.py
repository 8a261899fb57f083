"""Writing each term of a chain as a product: a part that a pass can compute, and one that waits.

With `top` the largest x, `exp(x - top)/total` is `exp(x - shift)` times `exp(shift - top)/total`,
for any `shift`. The second part is the same for all terms, so it can multiply their sum.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, NoReturn

import pymbolic.primitives as p

from polyfuse.adapter import TypeCast, type_cast
from polyfuse.analysis.types.assumptions import assume
from polyfuse.analysis.violations import abbreviated
from polyfuse.errors import TransformError
from polyfuse.ir.dtypes import kind_of
from polyfuse.ir.expressions import (
    Expr,
    call,
    free_names,
    identical,
    indices,
    is_integer,
    is_named_call,
    is_reference,
    joined,
    name_of,
    negated,
    operands,
    rewrite,
)
from polyfuse.ir.listing import show
from polyfuse.ir.nest import is_set_first
from polyfuse.ir.statements import Statement
from polyfuse.ir.type_tags import FLOATING
from polyfuse.transform.reductions.chains.headroom import with_headroom
from polyfuse.transform.reductions.chains.passes import Chain


class Law(NamedTuple):
    """A function `f` of a value and a maximum, with `f(x, m) = f(x, shift)*f(shift, m)`."""

    function: Callable[[Expr, Expr], Expr]
    operands: Callable[[Expr], tuple[Expr, Expr] | None]
    """The value and the maximum, if an expression is that function."""
    bounds: Callable[[Expr, Expr], bool]
    """Whether a maximum over the first keeps the function of the second within 1."""
    lowest: float
    """The maximum at which the function is undefined."""
    neutral: int
    """The shift until the maximum is above that."""

    def shift(self, maximum: Expr) -> Expr:
        return p.If(p.Comparison(maximum, "<=", self.lowest), self.neutral, maximum)

    def ratio(self, old_maximum: Expr, shift: Expr) -> Expr:
        """What takes a total to a new shift. A maximum starts at minus infinity."""
        old = old_maximum if self.lowest == -math.inf else p.Max((old_maximum, self.lowest))
        return self.function(old, shift)


def _argument(function: str, expr: Expr) -> Expr | None:
    return expr.parameters[0] if is_named_call(expr) and name_of(expr) == function else None


def _in_exponent(expr: Expr) -> tuple[Expr, Expr] | None:
    if not isinstance(difference := _argument("exp", expr), p.Sum):
        return None
    *rest, last = difference.children
    value = joined(p.Sum, rest)
    return None if (maximum := negated(last)) is None else (value, maximum)


def _is_magnitude(term: Expr, value: Expr) -> bool:
    inside = (_argument(name, term) for name in ("abs", "fabs"))
    return any(x is not None and (identical(x, value) or identical(term, value)) for x in inside)


LAWS = (
    Law(
        lambda x, top: call("exp", p.Sum((x, p.Product((-1, top))))),
        _in_exponent,
        identical,
        -math.inf,
        0,
    ),
    Law(
        p.Quotient,
        lambda expr: (expr.numerator, expr.denominator) if isinstance(expr, p.Quotient) else None,
        _is_magnitude,
        0,
        1,
    ),
)

_DEGREE = "degree"
Scale = dict[Expr, int]
"""The factors that a value lacks, with their exponents. Under `_DEGREE` is that of the law."""


class Factoring:
    """The passes' statements, with `shift` in place of the maximum and without the other totals."""

    law: Law
    maximum: Statement
    scaled: list[Statement]
    """The updates of the totals that need repair."""

    def __init__(self, chain: Chain, shift: Expr, fresh_name: Callable[[str], str]) -> None:
        self._chain, self._shift, self._fresh_name = chain, shift, fresh_name
        self._scales: dict[str, Scale] = {}
        """Of what the passes write."""
        self.headroom: dict[Statement, p.Variable] = {}
        """The variable that scales the terms of a weighted sum."""
        self._late: set[str | None] = set()
        self._varying = {s.writes for s in chain.pass_of} - chain.totals.keys()
        self._varying |= {i for s in chain.pass_of for i in s.loops[s.loops.index(self._of(s)) :]}
        early = (s for s in chain.span if s not in chain.pass_of and s not in chain.waiting)
        self._varying |= {s.writes for s in early if len(s.loops) > len(chain.outer)}
        self._leader: tuple[Law, Statement] | None = None
        self.values: dict[Statement, Expr] = {}
        """The new value of each statement of the passes."""
        for statement in chain.span:
            if statement in chain.pass_of:
                self._late |= {n for n, s in chain.totals.items() if self._is_over(s, statement)}
                self.values[statement] = self._statement(statement)
            elif statement in chain.waiting:
                self._late.add(statement.writes)
        if self._leader is None:
            raise TransformError(
                "No term has the form exp(x - top) with top = max(x), or x/top with top = "
                "max(abs(x)). fuse_loops merges loops that need no repair."
            )
        self.law, self.maximum = self._leader
        self.scaled = [update for name, update in chain.totals.items() if self._scales.get(name)]
        for name in (name for name, scale in self._scales.items() if scale):
            self._require_confined(name)
        self._require_unchanged([name_of(self.maximum.target)], self.maximum)

    def degree(self, update: Statement) -> int:
        return self._scales[name_of(update.target)][_DEGREE]

    def completed(self, update: Statement, total: Expr) -> Expr:
        """A total times the factors that its terms lack."""
        for factor, exponent in self._scales[name_of(update.target)].items():
            for _ in range(0 if factor is _DEGREE else abs(exponent)):
                total = p.Product((total, factor)) if exponent > 0 else p.Quotient(total, factor)
        return p.Quotient(total, self.headroom[update]) if update in self.headroom else total

    def _of(self, statement: Statement) -> str:
        return self._chain.pass_of[statement]

    def _is_over(self, update: Statement, now: Statement) -> bool:
        return self._of(update) != self._of(now) and update in self.values

    def _statement(self, statement: Statement) -> Expr:
        name, found = name_of(statement.target), statement.accumulation
        for expr in (*indices(statement.target), *statement.guards):
            if self._is_affected(expr):
                self._refuse(expr, statement)
        if found and name in self._chain.totals:
            term, scale = self._factored(found.contribution, statement)
            if scale and (found.operation.node is not p.Sum or scale.get(_DEGREE, 0) < 1):
                self._refuse(found.contribution, statement)
            if scale and not self._is_weight(term):
                term = self._with_headroom(term, statement)
            value = p.Sum((statement.target, term)) if scale else statement.value
        else:
            value, scale = self._factored(statement.value, statement)
        if scale and statement.guards:
            self._refuse(statement.value, statement)
        self._scales[name] = self._common([self._scales.get(name, scale), scale], value, statement)
        return value

    def _with_headroom(self, term: Expr, update: Statement) -> Expr:
        scale = p.Variable(self._fresh_name("headroom"))
        scaled = with_headroom(self._chain.nest, update, term, scale, self._has_weight)
        if scaled is None:
            return term
        self.headroom[update] = scale
        return scaled

    def _has_weight(self, expr: Expr) -> bool:
        return name_of(self._shift) in free_names(expr) or self._is_affected(expr)

    def _is_weight(self, expr: Expr) -> bool:
        """Whether a factored expression is a product of the law's values, and so at most 1."""
        if is_reference(expr):
            own = [value for s, value in self.values.items() if s.writes == name_of(expr)]
            return len(own) == 1 and name_of(expr) not in free_names(*own) and self._is_weight(*own)
        if any((law.operands(expr) or (0, 0))[1] == self._shift for law in LAWS):
            return True
        parts = (expr.base,) if isinstance(expr, p.Power) else operands(expr)
        return isinstance(expr, p.Product | p.Power | TypeCast) and all(map(self._is_weight, parts))

    def _is_affected(self, expr: Expr) -> bool:
        return any(name in self._late or self._scales.get(name) for name in free_names(expr))

    def _factored(self, expr: Expr, at: Statement) -> tuple[Expr, Scale]:
        if not self._is_affected(expr):
            return expr, {}
        if self._varying.isdisjoint(free_names(expr)):
            self._require_unchanged(free_names(expr), at)
            return 1.0, {expr: 1}
        if is_reference(expr):
            if name_of(expr) not in self._late and not self._is_affected(indices(expr)):
                return expr, self._scales[name_of(expr)]
        elif found := self._by_law(expr, at):
            return found
        elif isinstance(expr, p.Product | p.Quotient | p.Power):
            return self._of_product(expr, at)
        elif isinstance(expr, p.Sum):
            parts, scales = zip(*(self._factored(child, at) for child in expr.children))
            return p.Sum(parts), self._common(scales, expr, at)
        elif isinstance(expr, TypeCast) and kind_of(expr.type.numpy_dtype) == "f":
            child, scale = self._factored(expr.child, at)
            return type_cast(expr.type.numpy_dtype, child), scale
        self._refuse(expr, at)

    def _of_product(self, expr: Expr, at: Statement) -> tuple[Expr, Scale]:
        if isinstance(expr, p.Power):
            if not is_integer(expr.exponent) or expr.exponent < 1:
                self._refuse(expr, at)
            weighted = [(expr.base, int(expr.exponent))]
        elif isinstance(expr, p.Quotient):
            weighted = [(expr.numerator, 1), (expr.denominator, -1)]
        else:
            weighted = [(child, 1) for child in expr.children]
        parts, total = [], Counter[Expr]()
        for operand, weight in weighted:
            part, scale = self._factored(operand, at)
            if weight < 0 and _DEGREE in scale:
                self._refuse(expr, at)
            total.update({factor: weight * n for factor, n in scale.items()})
            parts.append(part)
        if isinstance(expr, p.Power):
            value = p.Power(parts[0], expr.exponent)
        elif isinstance(expr, p.Quotient):
            value = parts[0] if identical(parts[1], 1.0) else p.Quotient(*parts)
        else:
            kept = tuple(part for part in parts if not identical(part, 1.0)) or (1.0,)
            value = joined(p.Product, kept)
        return value, dict(total)

    def _common(self, scales: Sequence[Scale], expr: Expr, at: Statement) -> Scale:
        if any(scale != scales[0] for scale in scales):
            self._refuse(expr, at)
        return scales[0]

    def _by_law(self, expr: Expr, at: Statement) -> tuple[Expr, Scale] | None:
        for law in LAWS:
            value, top = law.operands(expr) or (0, 0)
            if not self._is_affected(top) or not self._varying.isdisjoint(free_names(top)):
                continue
            sources = free_names(self._expanded(top, at))
            updates = (update for name, update in self._chain.totals.items() if name in sources)
            for update in (x for x in updates if self._is_bound(law, x, value, at)):
                self._require_unchanged(free_names(top), at)
                if self._leader not in (None, (law, update)):
                    raise TransformError("The terms depend on more than one maximum.")
                self._leader = law, update
                assume(name_of(update.target), FLOATING)
                # Where the shift is not the maximum, the sum is zero. This factor is then that of
                # every term: zero, or NaN. That of the shift might overflow.
                last = law.function(update.target, top)
                return law.function(value, self._shift), {_DEGREE: 1, last: 1}
        return None

    def _is_bound(self, law: Law, update: Statement, value: Expr, at: Statement) -> bool:
        """Whether the update is a maximum that has seen `value` by the end of its block."""
        chain, found = self._chain, update.accumulation
        return (
            found is not None
            and found.operation.node is p.Max
            and update.loops == (*chain.outer, self._of(update))
            and not (update.guards or self._is_affected(value))
            and chain.values(at).is_subset(chain.values(update))
            and law.bounds(self._expanded(found.contribution, update), self._expanded(value, at))
        )

    def _expanded(self, expr: Expr, at: Statement) -> Expr:
        """An expression in the first pass's terms, with the values that its variables took."""
        chain = self._chain

        def rule(node: Expr) -> Expr | None:
            writers = chain.nest.writers(name_of(node)) if is_reference(node) else []
            if len(writers) != 1 or (writer := writers[0]).guards or writer.accumulation:
                return None
            is_earlier = chain.nest.positions[writer] < chain.nest.positions[at]
            is_same = is_earlier and identical(chain.in_first(writer.target, writer), node)
            return self._expanded(writer.value, writer) if is_same else None

        return rewrite(chain.in_first(expr, at), rule)

    def _require_unchanged(self, names: Collection[str], after: Statement) -> None:
        """A factor is computed later than it was."""
        span = self._chain.span
        for statement in (s for s in span[span.index(after) + 1 :] if s.writes in names):
            raise TransformError(f"`{abbreviated(statement)}` changes a value that sums wait for.")

    def _require_confined(self, name: str) -> None:
        """A value that lacks its factors is of use only in its own block."""
        chain, users = self._chain, self._chain.nest.users[name]
        assume(name, FLOATING)
        if update := chain.totals.get(name):
            inside = [user for user in users if chain.pass_of.get(user) == self._of(update)]
            is_confined = inside == [update]
        elif name in chain.rows:
            first = users[0]
            is_confined = name not in first.reads and not first.guards
            is_confined &= all(chain.values(x).is_subset(chain.values(first)) for x in users)
        else:
            is_confined = name in chain.nest.temporaries and users[0] in chain.pass_of
            is_confined = is_confined and is_set_first(chain.nest, name, users)
        if not is_confined:
            raise TransformError(
                f"{name!r} is needed as it is, but its value is known only after the last block. "
                "Let a later loop compute it, and leave that loop out."
            )

    def _refuse(self, expr: Expr, at: Statement) -> NoReturn:
        raise TransformError(
            f"In `{abbreviated(at)}`, `{show(expr)}` needs the result of an earlier loop, and not "
            "as a factor of the terms of a sum."
        )
