"""C expressions as pymbolic trees, and their text."""

from __future__ import annotations

from typing import Any

import pymbolic.primitives as p
from pymbolic.mapper import Mapper
from pymbolic.mapper import stringifier as precedence

from polyfuse.ir.expressions import Expr

_ARITHMETIC = {
    **dict.fromkeys("+-", precedence.PREC_SUM),
    **dict.fromkeys("*/%", precedence.PREC_PRODUCT),
}


@p.expr_dataclass()
class Infix(p.ExpressionNode):
    """A binary operator. Unlike a `Sum`, it fixes the order in which values are rounded."""

    left: Any
    operator: str
    right: Any


@p.expr_dataclass()
class Prefix(p.ExpressionNode):
    """A unary operator or a cast."""

    operator: str
    operand: Any


def infix(left: Expr, operator: str, right: Expr) -> Expr:
    return Infix(left, operator, right)


def prefix(operator: str, operand: Expr) -> Expr:
    return Prefix(operator, operand)


def word(spelling: str) -> Expr:
    """A name or a literal."""
    return prefix("-", word(spelling[1:])) if spelling[0] == "-" else p.Variable(spelling)


def _bracketed(code: str, enclosing: int, own: int) -> str:
    return f"({code})" if enclosing > own else code


class _Printer(Mapper):
    def map_variable(self, expr: Any, enclosing: int) -> str:
        return expr.name

    def map_call(self, expr: Any, enclosing: int) -> str:
        return f"{expr.function.name}({', '.join(map(text, expr.parameters))})"

    def map_subscript(self, expr: Any, enclosing: int) -> str:
        return f"{expr.aggregate.name}[{text(expr.index)}]"

    def map_if(self, expr: Any, enclosing: int) -> str:
        # Compilers warn about an operator in a condition without brackets.
        condition = self.rec(expr.condition, precedence.PREC_CALL)
        return f"({condition} ? {text(expr.then)} : {text(expr.else_)})"

    def map_infix(self, expr: Infix, enclosing: int) -> str:
        own = _ARITHMETIC.get(expr.operator)
        if own is not None:
            left, right = own, own + 1
        elif expr.operator in ("&&", "||"):
            own, left = precedence.PREC_LOGICAL_OR, precedence.PREC_COMPARISON
            right = left
        elif expr.operator in ("<", "<=", ">", ">=", "==", "!="):
            own, left = precedence.PREC_COMPARISON, precedence.PREC_SUM
            right = left
        else:
            # Nobody remembers how C ranks the bitwise operators, and compilers warn about them.
            own, left, right = precedence.PREC_IF, precedence.PREC_UNARY, precedence.PREC_UNARY
        # A long sum leans to the left, too deep to recurse into.
        tail = []
        while True:
            tail.append(f" {expr.operator} {self.rec(expr.right, right)}")
            inner = expr.left
            if not isinstance(inner, Infix) or _ARITHMETIC.get(inner.operator) != own:
                break
            expr = inner
        code = self.rec(inner, left) + "".join(reversed(tail))
        return _bracketed(code, enclosing, own)

    def map_prefix(self, expr: Prefix, enclosing: int) -> str:
        operand = self.rec(expr.operand, precedence.PREC_UNARY)
        # `--x` is another operator, and `(int)-x` reads like a difference.
        if operand[0] == expr.operator or (expr.operator[0] == "(" and operand[0] == "-"):
            operand = f"({operand})"
        code = expr.operator + operand
        return _bracketed(code, enclosing, precedence.PREC_UNARY)


def text(code: Expr) -> str:
    return _Printer()(code, precedence.PREC_NONE)


def term(code: Expr) -> str:
    """The text of a sum's first operand, which is safe on either side of a comparison too."""
    return _Printer()(code, precedence.PREC_SUM)
