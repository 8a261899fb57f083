"""The places where a statement touches memory, and the conditions under which it does."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import pymbolic.primitives as p

from polyfuse.ir.expressions import Expr, indices, is_reference, name_of, operands
from polyfuse.ir.nest import Nest
from polyfuse.ir.regions import Region
from polyfuse.ir.statements import Statement, split_conditions


@dataclass(frozen=True, eq=False)
class Reference:
    statement: Statement
    node: Expr
    region: Region
    """The iterations in which it may be evaluated."""
    certain: bool
    """Whether it is evaluated in all of those."""
    is_write: bool = False

    @property
    def array(self) -> str:
        return name_of(self.node)

    @property
    def index(self) -> tuple[Expr, ...]:
        return indices(self.node)


def references(nest: Nest, statement: Statement) -> list[Reference]:
    """The statement's reads in the order of evaluation, and then its write."""

    def given(condition: Expr, region: Region, certain: bool) -> tuple[Region, bool]:
        region, rest = split_conditions([condition], region, nest.integers)
        return region, certain and not rest

    def reads(expr: Expr, region: Region, certain: bool) -> Iterator[Reference]:
        if isinstance(expr, p.If):
            yield from reads(expr.condition, region, certain)
            yield from reads(expr.then, *given(expr.condition, region, certain))
            yield from reads(expr.else_, *given(p.LogicalNot(expr.condition), region, certain))
        elif isinstance(expr, p.LogicalAnd | p.LogicalOr):
            for child in expr.children:
                yield from reads(child, region, certain)
                goes_on = child if isinstance(expr, p.LogicalAnd) else p.LogicalNot(child)
                region, certain = given(goes_on, region, certain)
        else:
            for operand in operands(expr):
                yield from reads(operand, region, certain)
            if is_reference(expr) and name_of(expr) in nest.arrays:
                yield Reference(statement, expr, region, certain)

    if statement.target is None:
        return []
    bounds, region = nest.bound_variables(statement), nest.static_region(statement)
    found = [Reference(statement, p.Variable(name), region, False) for name in bounds]
    certain = not bounds
    for guard in statement.guards:
        found += reads(guard, region, certain)
        certain = False
    found += reads((statement.value, *indices(statement.target)), region, certain)
    return [*found, Reference(statement, statement.target, region, certain, is_write=True)]
