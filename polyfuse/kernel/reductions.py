"""The operations that a kernel may reassociate."""

from __future__ import annotations

import math
from dataclasses import dataclass

import pymbolic.primitives as p

from polyfuse.kernel.expressions import Expr, identical


@dataclass(frozen=True)
class Operation:
    name: str
    node: type
    neutral: bool | int | float

    def combine(self, *values: Expr) -> Expr:
        return values[0] if len(values) == 1 else self.node(values)

    @property
    def start(self) -> Expr:
        """The neutral element. For max and min it depends on the type, which is known later."""
        if self.node in (p.Max, p.Min):
            return p.Call(p.Variable(LOWEST if self.node is p.Max else HIGHEST), ())
        return self.neutral


LOWEST, HIGHEST = "_lowest", "_highest"
OPERATIONS = {
    operation.name: operation
    for operation in (
        Operation("sum", p.Sum, 0),
        Operation("product", p.Product, 1),
        Operation("max", p.Max, -math.inf),
        Operation("min", p.Min, math.inf),
        Operation("any", p.LogicalOr, False),
        Operation("all", p.LogicalAnd, True),
    )
}


@dataclass(frozen=True)
class Accumulation:
    """`target = target <operation> contribution`."""

    operation: Operation
    contribution: Expr


def find_accumulation(target: Expr, value: Expr) -> Accumulation | None:
    operation = next((op for op in OPERATIONS.values() if isinstance(value, op.node)), None)
    if operation is None:
        return None

    def terms(expr: Expr) -> list[Expr] | None:
        """The other terms of `expr`, if the target is one of its terms."""
        if identical(expr, target):
            return []
        for position, child in enumerate(expr.children if type(expr) is type(value) else ()):
            inner = terms(child)
            if inner is not None:
                return [*expr.children[:position], *inner, *expr.children[position + 1 :]]
        return None

    rest = terms(value)
    return Accumulation(operation, operation.combine(*rest)) if rest else None
