"""Moving a value that could fault out of the conditions that protect it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import LinearSubscript, Reduction
from polyfuse.analysis.bounds import extents
from polyfuse.errors import TransformError
from polyfuse.ir import regions
from polyfuse.ir.expressions import (
    Expr,
    call,
    conjunction,
    contains,
    free_names,
    identical,
    indices,
    is_constant,
    is_reference,
    name_of,
    operands,
    rewrite,
    walk,
)
from polyfuse.ir.listing import show
from polyfuse.ir.nest import Nest
from polyfuse.ir.regions import Region
from polyfuse.ir.rules import expand_rules
from polyfuse.transform.memory.uses import Use


@dataclass(frozen=True)
class Guard:
    """The value is computed ahead only where this holds.

    It is the uses' own condition if that can move along. Else it is that the value can't fault,
    and where it could, a use computes it in place, as before.
    """

    nest: Nest
    rules: Mapping[str, Any]
    own: Expr | None

    def condition(self, node: Expr) -> Expr:
        if self.own is not None:
            return self.own
        return conjunction(_requirements(self.nest, expand_rules(node, self.rules), None))

    def ahead(self, node: Expr, value: Expr) -> Expr:
        # False widens no type of an array's, but would make a weak value strong.
        filler = rewrite(expand_rules(node, self.rules), _harmless)
        is_strong = contains(filler, p.Subscript | LinearSubscript | Reduction)
        return p.If(self.condition(node), value, False if is_strong else filler)

    def at_use(self, node: Expr, stored: Expr) -> Expr:
        return stored if self.own is not None else p.If(self.condition(node), stored, node)


def guard_for(
    nest: Nest, rules: Mapping[str, Any], uses: Sequence[Use], sweep: Collection[str]
) -> Guard | None:
    """None if the uses' values can be computed whatever the data."""

    def may_fault(use: Use) -> bool:
        if any(
            not other.conditions
            and identical(other.node, use.node)
            and use.region.is_subset(other.region)
            for other in uses
        ):
            return False
        return bool(_requirements(nest, expand_rules(use.node, rules), use.region))

    if not any(use.conditions and may_fault(use) for use in uses):
        return None
    first = uses[0]
    own, value = expand_rules((conjunction(first.conditions), first.node), rules)
    is_shared = all(
        identical((use.node, use.conditions), (first.node, first.conditions)) for use in uses
    ) and not contains(own, Reduction)
    is_fixed = free_names(own).isdisjoint(nest.written) and (
        free_names(own).intersection(nest.tags) <= free_names(value).union(sweep)
    )
    if is_shared and (is_fixed or contains(value, Reduction)):
        return Guard(nest, rules, own)
    if any(isinstance(n, Reduction) and _requirements(nest, n, None) for n in walk(value)):
        raise TransformError(
            f"`{show(first.node)}` is evaluated under several conditions, without which it may "
            "read out of bounds. Pick one use with `within`."
        )
    return Guard(nest, rules, None)


def _harmless(node: Expr) -> Expr | None:
    """A node of the same type, without the condition or the exponent that might fault."""
    if isinstance(node, p.If):
        return p.If(False, *rewrite((node.then, node.else_), _harmless))
    if isinstance(node, p.Power) and not is_constant(node.exponent):
        base, exponent = rewrite((node.base, node.exponent), _harmless)
        return p.Power(base, call("abs", exponent))
    return None


def _requirements(nest: Nest, expr: Expr, known: Region | None) -> list[Expr]:
    """What must hold, tested in this order, for `expr` not to fault. Some do hold in `known`."""

    def of(part: Expr) -> list[Expr]:
        return _requirements(nest, part, known)

    if isinstance(expr, p.If):
        arms = of(expr.then), of(expr.else_)
        return of(expr.condition) + [p.If(expr.condition, *map(conjunction, arms))] * any(arms)
    if isinstance(expr, p.LogicalAnd | p.LogicalOr) and expr.children[1:]:
        head, rest = expr.children[0], type(expr)(expr.children[1:])
        return of(p.If(head, rest, 0) if isinstance(expr, p.LogicalAnd) else p.If(head, 0, rest))
    found = [test for operand in operands(expr) for test in of(operand)]
    if isinstance(expr, p.Power) and not is_constant(expr.exponent):
        found.append(p.Comparison(0, "<=", expr.exponent))
    if is_reference(expr) and name_of(expr) in nest.arrays:
        for index, extent in zip(indices(expr), extents(expr, nest.arrays[name_of(expr)].shape)):
            if extent is not None and not _is_inside(nest, index, extent, known):
                found += [p.Comparison(0, "<=", index), p.Comparison(index, "<", extent)]
    return found


def _is_inside(nest: Nest, index: Expr, extent: Expr, known: Region | None) -> bool:
    if known is None or (holds := regions.inside(index, extent, nest.integers)) is None:
        return False
    return nest.assumptions.intersect(known).is_subset(holds)
