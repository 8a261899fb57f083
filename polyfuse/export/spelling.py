"""Sizes, types and text, as the host's C spells them."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.codegen.names import Names
from polyfuse.codegen.printer import infix, prefix, text, word
from polyfuse.errors import KernelError
from polyfuse.ir.expressions import Expr, call, name_of, operands
from polyfuse.ir.listing import signed_term

INTEGER_FUNCTIONS = {
    "pf_min": "a < b ? a : b",
    "pf_max": "a > b ? a : b",
    "pf_floor_divide": "b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0",
    "pf_remainder": "b ? (a % b + b) % b : 0",
}
"""What `size` may call, each with its result for two int64_t."""

_OPERATORS = {p.Product: "*", p.LogicalAnd: "&&", p.LogicalOr: "||"}
_FUNCTIONS = {p.Min: "min", p.Max: "max", p.FloorDiv: "floor_divide", p.Remainder: "remainder"}


def size(expr: Expr, names: Names) -> str:
    """An integer or a condition that depends on the sizes, all of which are int64_t."""
    return text(_code(expr, names))


def _code(expr: Expr, names: Names) -> Expr:
    if isinstance(expr, int | np.integer | np.bool_):
        return word(str(int(expr)))
    if isinstance(expr, p.Variable):
        return word(names[expr.name])
    if isinstance(expr, p.Sum):
        return reduce(partial(_plus, names), expr.children[1:], _code(expr.children[0], names))
    parts = [_code(operand, names) for operand in operands(expr)]
    function = name_of(expr) if isinstance(expr, p.Call) else _FUNCTIONS.get(type(expr))
    if function == "abs":
        return call("pf_max", parts[0], prefix("-", parts[0]))
    if f"pf_{function}" in INTEGER_FUNCTIONS:
        return reduce(partial(call, f"pf_{function}"), parts)
    if type(expr) in _OPERATORS or isinstance(expr, p.Comparison):
        symbol = _OPERATORS.get(type(expr)) or expr.operator
        return reduce(lambda a, b: infix(a, symbol, b), parts)
    if isinstance(expr, p.Power) and isinstance(expr.exponent, int) and expr.exponent >= 0:
        return reduce(lambda a, b: infix(a, "*", b), parts[:1] * expr.exponent or [word("1")])
    if isinstance(expr, p.LogicalNot):
        return prefix("!", parts[0])
    if isinstance(expr, p.If):
        return p.If(*(_code(part, names) for part in (expr.condition, expr.then, expr.else_)))
    raise KernelError(f"The size `{expr}` can't be exported. Make it an argument of its own.")


def _plus(names: Names, total: Expr, term: Expr) -> Expr:
    is_subtracted, rest = signed_term(term)
    return infix(total, "-" if is_subtracted else "+", _code(rest, names))


def element_type(dtype: np.dtype[Any]) -> str:
    """A float16 is its bits, and a complex number is two reals."""
    if dtype.kind in "fc" and dtype != np.float16:
        return "float" if np.finfo(dtype).bits == 32 else "double"
    return f"{'u' * (dtype.kind != 'i')}int{8 * dtype.itemsize}_t"


def string(content: str) -> str:
    """A string literal. Question marks are escaped, because C has trigraphs."""
    for character in '\\"?':
        content = content.replace(character, f"\\{character}")
    return '"' + content.replace("\n", "\\n").replace("\r", "\\r") + '"'
