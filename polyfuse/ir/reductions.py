"""The operations that a kernel may reassociate."""

from __future__ import annotations

import math
from dataclasses import dataclass

import pymbolic.primitives as p

from polyfuse.ir.conversions import as_value, is_negative_product
from polyfuse.ir.expressions import Expr, identical, joined


@dataclass(frozen=True)
class Operation:
    name: str
    node: type
    neutral: bool | int | float

    def combine(self, *values: Expr) -> Expr:
        return joined(self.node, values)

    def update(self, total: Expr, term: Expr) -> Expr:
        """One step of a reduction. A term such as `-a[k]` is negated in its own type."""
        is_signed = self.node is p.Sum and is_negative_product(term)
        return self.combine(total, as_value(term) if is_signed else term)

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
    """The other terms, to see what they read. To compute them, use `onto`: apart from the total,
    as in `a - b` from `s + a - b`, they would be combined in a narrower type."""
    value: Expr
    path: tuple[int, ...]
    """The positions of the operands that lead from `value` to the target."""

    def onto(self, total: Expr) -> Expr:
        """The value with another total of the target's type in the target's place."""
        return _with_operand(self.value, self.path, total)


def _with_operand(expr: Expr, path: tuple[int, ...], operand: Expr) -> Expr:
    if not path:
        return operand
    children = list(expr.children)
    children[path[0]] = _with_operand(children[path[0]], path[1:], operand)
    return type(expr)(tuple(children))


def find_accumulation(target: Expr, value: Expr) -> Accumulation | None:
    operation = next((op for op in OPERATIONS.values() if isinstance(value, op.node)), None)
    if operation is None:
        return None

    def search(expr: Expr) -> tuple[list[Expr], tuple[int, ...]] | None:
        """The other terms of `expr` and the path to the target, if that is one of its terms."""
        if identical(expr, target):
            return [], ()
        for position, child in enumerate(expr.children if type(expr) is type(value) else ()):
            if (inner := search(child)) is not None:
                others = [*expr.children[:position], *inner[0], *expr.children[position + 1 :]]
                return others, (position, *inner[1])
        return None

    rest, path = search(value) or ([], ())
    return Accumulation(operation, operation.combine(*rest), value, path) if rest else None
