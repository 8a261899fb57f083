"""Sizes, types and text, as the host's C spells them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial, reduce
from string import Template
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.codegen.printer import infix, prefix, text, word
from polyfuse.errors import KernelError
from polyfuse.ir.dtypes import Bfloat16, is_half
from polyfuse.ir.expressions import Expr, call, name_of, operands
from polyfuse.ir.listing import signed_term

Names = Mapping[str, str]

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
    """A float16 or bfloat16 is its bits, and a complex number is two reals."""
    if dtype.kind in "fc" and not is_half(dtype):
        return "float" if np.finfo(dtype).bits == 32 else "double"
    return f"{'u' * (dtype.kind != 'i')}int{8 * dtype.itemsize}_t"


def number(value: Any) -> str:
    """An initialiser for a variable of the number's own type."""
    if isinstance(value, complex | np.complexfloating):
        return f"{{{number(value.real)}, {number(value.imag)}}}"
    if isinstance(value, float | np.floating | Bfloat16):
        if np.isfinite(value):
            return repr(float(value))
        return "NAN" if np.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    value = int(value)
    return "INT64_MIN" if value == -(2**63) else f"{'U' * (value >= 2**63)}INT64_C({value})"


def declaration(name: str, dtype: np.dtype[Any], array: str | None, *, const: bool) -> str:
    """Of a parameter. `array` is the API's way to declare one, or None for a scalar."""
    type_ = "bool" if dtype.kind == "b" else element_type(dtype)
    if array is not None:
        return Template(array).substitute(const="const " * const, type=type_) + name
    if dtype.kind == "c":
        return f"const {type_} {name}[2]"
    return f"{'float' if is_half(dtype) else type_} {name}"


def string(content: str) -> str:
    """A string literal. Question marks are escaped, because C has trigraphs."""
    for character in '\\"?':
        content = content.replace(character, f"\\{character}")
    return '"' + content.replace("\n", "\\n").replace("\r", "\\r") + '"'
