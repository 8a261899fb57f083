"""Proofs that an integer is not negative, by Fourier-Motzkin elimination.

Counters are eliminated from the innermost outwards. What is left depends only on the sizes and
arguments. If the call that is compiled satisfies it, it can become a guard on entry: that is how a
bounds check is hoisted. Unlike isl, this copes with products of sizes, and takes microseconds.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from polyfuse.imperative.ir.expressions import (
    BOOL,
    FALSE,
    INDEX,
    OPPOSITES,
    TRUE,
    Apply,
    Axis,
    Expr,
    TypedExpr,
    cast,
    dtype_of,
    example_of,
    fits,
    interval_of,
    split,
    terms,
    where,
)

Facts: TypeAlias = tuple[Expr, ...]
"""Integers that are not negative."""
_MOST_STEPS = 200
_WIDEST_GUARD = 1 << 126


class Guarding(enum.Enum):
    """Which guards a proof may add."""

    NONE = enum.auto()
    LASTING = enum.auto()
    """Not those that put a bound on the sizes, which a larger call would break."""
    ANY = enum.auto()


def facts_of_axes(axes: Sequence[Axis]) -> Facts:
    return tuple(extent - 1 - counter for counter, extent in axes)


def facts_of(condition: Expr, truth: bool = True) -> Facts:
    """What follows if the condition has this truth."""
    return _inequalities(condition, truth)[0]


def _inequalities(condition: Expr, truth: bool) -> tuple[Facts, bool]:
    """Also whether they imply it in turn."""
    if condition in (TRUE, FALSE):
        return (() if (condition == TRUE) == truth else (-1,)), True
    if not isinstance(condition, Apply) or condition.dtype != BOOL:
        return (), False
    name, operands = condition.name, condition.operands
    if name == "invert":
        return _inequalities(operands[0], not truth)
    if name == ("bitwise_and" if truth else "bitwise_or"):
        (a, is_all), (b, is_rest) = (_inequalities(each, truth) for each in operands)
        return a + b, is_all and is_rest
    is_integer = all(dtype_of(x).kind in "iu" and fits(interval_of(x), INDEX) for x in operands)
    if name not in OPPOSITES or not is_integer:
        return (), False
    excess = cast(operands[0], INDEX) - cast(operands[1], INDEX)
    found = {
        "less": (-excess - 1,),
        "less_equal": (-excess,),
        "greater": (excess - 1,),
        "greater_equal": (excess,),
        "equal": (excess, -excess),
    }.get(name if truth else OPPOSITES[name])
    if found is None:
        low, high = interval_of(excess)
        found = (excess - 1,) if low == 0 else (-excess - 1,) if high == 0 else None
    return found or (), found is not None


class Prover:
    def __init__(self, may_guard: bool = True) -> None:
        self.may_guard, self._steps = may_guard, 0
        self.guards: dict[Expr, None] = {}
        """What each call must find not to be negative."""

    def proves(self, facts: Facts, guarding: Guarding, *claims: Expr) -> bool:
        """Whether no claim is negative. Guards are added only if all can be proved."""
        needed: list[Expr] = []
        for claim in claims:
            for attempt in dict.fromkeys([Guarding.NONE, guarding if self.may_guard else None]):
                self._steps = 0
                if attempt and (found := self._guards_for(claim, facts, attempt)) is not None:
                    needed += found
                    break
            else:
                return False
        self.guards.update(dict.fromkeys(needed))
        return True

    def holds(self, facts: Facts, guarding: Guarding, condition: Expr, truth: bool = True) -> bool:
        claims, is_enough = _inequalities(condition, truth)
        if is_enough:
            return self.proves(facts, guarding, *claims)
        if isinstance(condition, Apply) and condition.dtype == BOOL:
            name, operands = condition.name, condition.operands
            if name == "invert":
                return self.holds(facts, guarding, operands[0], not truth)
            if name in ("bitwise_and", "bitwise_or"):
                join = all if (name == "bitwise_and") == truth else any
                return join(self.holds(facts, guarding, each, truth) for each in operands)
            if name == ("not_equal" if truth else "equal"):
                sides = (Apply(side, BOOL, operands) for side in ("greater", "less"))
                return any(self.holds(facts, guarding, side) for side in sides)
        claim = where(condition, 0, -1) if truth else where(condition, -1, 0)
        return guarding is Guarding.ANY and self.proves((), guarding, claim)

    def _guards_for(self, claim: Expr, facts: Facts, guarding: Guarding) -> list[Expr] | None:
        low, high = interval_of(claim)
        if low >= 0 or claim in facts or (guarding is not Guarding.NONE and claim in self.guards):
            return []
        self._steps += 1
        if high < 0 or self._steps > _MOST_STEPS:
            return None
        if guarding is not Guarding.NONE and (example := example_of(claim)) is not None:
            is_lasting = any(n > 0 for each, n in terms(claim).items() if each)
            is_allowed = guarding is Guarding.ANY or is_lasting
            if example >= 0 and is_allowed and max(-low, high) < _WIDEST_GUARD:
                return [claim]
        for parts in self._stronger_claims(claim, facts):
            needed: list[Expr] = []
            for part in parts:
                if (found := self._guards_for(part, facts, guarding)) is None:
                    break
                needed += found
            else:
                return needed
        return None

    def _stronger_claims(self, claim: Expr, facts: Facts) -> Iterator[Sequence[Expr]]:
        """Each is without the claim's latest atom, and implies the claim."""
        atom = _latest(claim)
        assert atom is not None
        if (parts := split(claim, atom)) is None:
            return
        factor, rest = parts
        signs = (s for s in (1, -1) if self._guards_for(s * factor, facts, Guarding.NONE) == [])
        if (sign := next(signs, None)) is None:
            return
        for fact in (*reversed(facts), *self._own_facts(atom, facts)):
            if _latest(fact) == atom and (known := split(fact, atom)):
                scale, other = known
                if isinstance(scale, int) and scale * sign > 0:
                    yield [abs(scale) * rest - sign * factor * other + abs(scale) - 1]
        if isinstance(atom, Apply) and atom.name in ("minimum", "maximum", "where"):
            yield [factor * case + rest for case in atom.operands[-2:]]
        yield [factor * atom.interval[sign < 0] + rest]

    def _own_facts(self, atom: TypedExpr, facts: Facts) -> Facts:
        if not isinstance(atom, Apply):
            return ()
        name, (a, *_), b = atom.name, atom.operands, atom.operands[-1]
        if name in ("minimum", "maximum"):
            return (a - atom, b - atom) if name == "minimum" else (atom - a, atom - b)
        if name == "floor_divide" and isinstance(b, int) and b > 0:
            return a - b * atom, b * atom + b - 1 - a
        if name == "remainder" and self._guards_for(b - 1, facts, Guarding.NONE) == []:
            return atom, b - 1 - atom
        return ()


def _latest(expr: Expr) -> TypedExpr | None:
    """An atom comes after its variables and its operands. What is known on entry comes first."""

    def rank(atom: TypedExpr) -> Any:
        ranks = ((each.example is None, each.number) for each in atom.variables)
        return max(ranks, default=()), len(atom.key), atom.key

    return max((atom for each in terms(expr) for atom in each), key=rank, default=None)
