"""Loopy's expression parser, corrected to Python's precedence.

Uncorrected, it reads `a*b//c` as `a*(b//c)`, `not a == b` as `(not a) == b`, `a < b < c` as
`(a < b) < c`, `a & b == c` as `a & (b == c)`, and `f(a if c else b, d)` as a call of one argument.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pymbolic.parser as tokens
import pymbolic.primitives as p
from pytools.lex import InvalidTokenError, ParseError

from polyfuse.adapter import Reduction, TaggedVariable, type_cast
from polyfuse.adapter.syntax import (
    FunctionToPrimitiveMapper,
    LoopyParser,
    VarToTaggedVarMapper,
    parse_reduction_op,
)
from polyfuse.errors import KernelError, LimitError, first_line, warn
from polyfuse.ir.conversions import is_negative_product
from polyfuse.ir.dtypes import as_dtype
from polyfuse.ir.expressions import (
    Expr,
    conjunction,
    free_names,
    indices,
    map_operands,
    rewrite,
)
from polyfuse.ir.functions import FLOATING

# Python binds these tighter than comparisons (200) and looser than shifts (205).
_BINARY = {
    tokens._bitwiseor: (201, p.BitwiseOr),
    tokens._bitwisexor: (202, p.BitwiseXor),
    tokens._bitwiseand: (203, p.BitwiseAnd),
    tokens._times: (tokens._PREC_TIMES, p.Product),
}
_CAST_NAMES = {
    f"{kind}{bits}"
    for kind, widths in {
        "int": (8, 16, 32, 64),
        "uint": (8, 16, 32, 64),
        "float": (16, 32, 64),
        "bfloat": (16,),
        "complex": (64, 128),
    }.items()
    for bits in widths
}
_MODULES = tuple(map(p.Variable, ("np", "numpy", "math")))


class _Parser(LoopyParser):
    def parse_float(self, text: str) -> Any:
        # Loopy drops any other letters, so that `2n` would be 2.
        if not re.fullmatch(r".*[\d.](j|jf|fj|f|d)?|.*\..*[FL]", text):
            if not re.fullmatch(r".*[\d.](F|[uU]?(l|ll|L|LL)?)", text):
                raise ValueError(f"`{text}` is not a number. Write a product with `*`")
            warn(f"`{text}` is read as a number with a C suffix. Write a product with `*`.")
        # A plain imaginary literal takes the precision around it, like any other.
        return complex(text) if text[-1] == "j" and text[-2] != "f" else super().parse_float(text)

    def parse_prefix(self, state: Any) -> Expr:
        if not state.is_at_end() and state.is_next(tokens._not):
            state.advance()
            return p.LogicalNot(self.parse_expression(state, tokens._PREC_LOGICAL_AND))
        return super().parse_prefix(state)

    def parse_postfix(self, state: Any, floor: int, left: Expr) -> tuple[Expr, bool]:
        tag = state.next_tag()
        if tag in _BINARY:
            precedence, node = _BINARY[tag]
            if floor >= precedence:
                return left, False
            state.advance()
            return node((left, self.parse_expression(state, precedence))), True
        if tag is tokens._if and floor < tokens._PREC_IF:
            state.advance()
            condition = self.parse_expression(state, tokens._PREC_IF)
            state.expect(tokens._else)
            state.advance()
            return p.If(condition, left, self.parse_expression(state, tokens._PREC_IF - 1)), True
        if tag in self._COMP_TABLE and floor < tokens._PREC_COMPARISON:
            links = []
            while not state.is_at_end() and state.next_tag() in self._COMP_TABLE:
                operator = self._COMP_TABLE[state.next_tag()]
                state.advance()
                right = self.parse_expression(state, tokens._PREC_COMPARISON)
                links.append(p.Comparison(left, operator, right))
                left = right
            return conjunction(links), True
        result, advanced = super().parse_postfix(state, floor, left)
        if advanced and tag is tokens._plus and is_negative_product(result.children[1]):
            # `a + -b` would be the tree of `a - b`, which does not negate `b` in its own type.
            result = p.Sum((left, p.Product((1, result.children[1]))))
        if advanced and isinstance(result, p.Sum) and isinstance(left, p.Sum):
            # The same left-to-right sum, without a tree as deep as the sum is long.
            result = p.Sum((*left.children, result.children[1]))
        return result, advanced


class _Builtins(FunctionToPrimitiveMapper):
    """Leaves `max(a, b)` and `min(a, b)` as calls, until the statement's loops are known."""

    def map_call(self, expr: Expr) -> Expr:
        name = getattr(expr.function, "name", None)
        is_cast = name in _CAST_NAMES and getattr(expr.function, "aggregate", None) in _MODULES
        if not (is_cast or isinstance(self.rec(expr.function), p.Variable)):
            raise ValueError("only a name can be called")
        if name in _CAST_NAMES and len(expr.parameters) == 1:
            return type_cast(as_dtype(name), self.rec(expr.parameters[0]))
        if name in ("int", "float", "double"):
            raise ValueError("a cast names its width, as in int64(x) or float32(x)")
        if name == "cse":
            return self.rec(expr.parameters[0])
        if name in ("max", "min") and len(expr.parameters) > 1:
            first, *rest = expr.parameters
            if not isinstance(first, tuple | list):
                return p.Call(expr.function, tuple(map(self.rec, (first, *rest))))
        return super().map_call(expr)

    def map_bitwise_xor(self, expr: Expr) -> Expr:
        if any(map(_is_floating, expr.children)):
            raise ValueError("`^` is the exclusive or of integers. Write a power with `**`")
        return super().map_bitwise_xor(expr)

    def map_lookup(self, expr: Expr) -> Expr:
        if expr.aggregate in _MODULES and expr.name not in ("real", "imag"):
            raise ValueError(f"a kernel has no `{expr}`. Call functions as exp(x), and pass values")
        return super().map_lookup(expr)

    def map_subscript(self, expr: Expr) -> Expr:
        if not isinstance(expr.aggregate, p.Variable):
            raise ValueError("only a name can be indexed, with one bracket, like `a[i,j]`")
        return p.Subscript(self.rec(expr.aggregate), tuple(map(self.rec, indices(expr))))

    def map_variable(self, expr: Expr) -> Expr:
        tagged = VarToTaggedVarMapper().map_variable(expr)
        return tagged if isinstance(tagged, TaggedVariable) else expr


def _is_floating(expr: Expr) -> bool:
    """Whether it is no integer, whatever the types of its variables."""
    if isinstance(expr, p.Sum | p.Product):
        return any(map(_is_floating, expr.children))
    if isinstance(expr, p.Call):
        return getattr(expr.function, "name", None) in (*FLOATING, "float32", "float64")
    return isinstance(expr, p.Quotient | float | complex | np.inexact)


def parse_expression(text: str) -> Expr:
    try:
        expr = _Builtins()(_Parser()(text))
    except RecursionError as error:
        raise LimitError(
            f"The expression `{text.strip()[:60]}...` nests too deeply. Give its parts names."
        ) from error
    except (ParseError, InvalidTokenError, AssertionError, IndexError) as error:
        raise KernelError(f"syntax error in `{text.strip()}`") from error
    except (TypeError, ValueError, RuntimeError) as error:
        raise KernelError(f"syntax error in `{text.strip()}`: {first_line(error)}") from error
    if re.search(r"\S\^[23]\b", re.sub(r"\[[^][]*\]", "[]", text)):
        raise KernelError(
            f"In `{text.strip()}`: `^` is not a power, which is `**`. For an exclusive or, put "
            "spaces around it."
        )
    return expr


def resolve_extrema(expr: Expr, inames: Collection[str], loops: Collection[str]) -> Expr:
    """Turn each `max(a, b)` and `min(a, b)` into a reduction or into the elementwise function.

    It reduces if `a` is one of `inames` and is not otherwise a loop of the statement.
    """
    used = free_names(_resolve(expr, set(inames)))
    return _resolve(expr, set(inames).difference(loops, used))


def _resolve(expr: Expr, reducible: set[str]) -> Expr:
    def rule(node: Expr) -> Expr | None:
        if isinstance(node, Reduction):
            return replace(node, expr=_resolve(node.expr, reducible.difference(node.inames)))
        name = getattr(node.function, "name", None) if isinstance(node, p.Call) else None
        if name not in ("max", "min"):
            return None
        first, *rest = node.parameters
        if isinstance(first, p.Variable) and first.name in reducible and len(rest) == 1:
            body = _resolve(rest[0], reducible - {first.name})
            return Reduction(parse_reduction_op(name), (first.name,), body)
        resolved = map_operands(node, lambda operand: _resolve(operand, reducible))
        return (p.Max if name == "max" else p.Min)(resolved.parameters)

    return rewrite(expr, rule)
