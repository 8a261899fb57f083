"""The places where a statement touches memory, and the conditions under which it does."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import pymbolic.primitives as p

from polyfuse.ir.expressions import Expr, guarded_operands, indices, is_reference, name_of
from polyfuse.ir.nest import Nest
from polyfuse.ir.regions import Region
from polyfuse.ir.statements import Statement, split_conditions

_Where = tuple[Region, bool]
"""The `region` and `certain` of a `Reference`."""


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

    def given(where: _Where, condition: Expr) -> _Where:
        region, rest = split_conditions([condition], where[0], nest.integers)
        return region, where[1] and not rest

    def reads(expr: Expr, where: _Where) -> Iterator[Reference]:
        for operand, inner in guarded_operands(expr, where, given):
            yield from reads(operand, inner)
        if is_reference(expr) and name_of(expr) in nest.arrays:
            yield Reference(statement, expr, *where)

    if statement.target is None:
        return []
    bounds, region = nest.bound_variables(statement), nest.static_region(statement)
    found = [Reference(statement, p.Variable(name), region, False) for name in bounds]
    certain = not bounds
    for guard in statement.guards:
        found += reads(guard, (region, certain))
        certain = False
    found += reads((statement.value, *indices(statement.target)), (region, certain))
    return [*found, Reference(statement, statement.target, region, certain, is_write=True)]
