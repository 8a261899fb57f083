"""An expression that has, in polyfuse, the value of the C code that loopy writes for another.

Three sets of rules meet here. Loopy infers the types of variables and calls by its own. It spells
each literal and division for the *context*, which is the type of the statement's target. The
compiler then applies C's conversions. A cast goes wherever NumPy's rules would differ.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import Reduction, TypeCast
from polyfuse.analysis.types.inference import Types
from polyfuse.analysis.types.promotion import BOOL, Type, constant_type, promote
from polyfuse.ir import functions
from polyfuse.ir.arithmetic_marks import LastArgMax, LastArgMin
from polyfuse.ir.dtypes import DType
from polyfuse.ir.expressions import (
    BITWISE,
    LOGICAL,
    Expr,
    call,
    contains,
    is_constant,
    is_integer,
    is_reference,
    map_operands,
    name_of,
    negated,
    operands,
    with_operands,
)

INT, _BOOL = np.dtype(np.int32), np.dtype(bool)
_FLOAT, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_ROUNDING = ("floor", "ceil")
_LAST = {"argmax": LastArgMax(), "argmin": LastArgMin()}


def combined(dtypes: Sequence[DType]) -> DType:
    """Loopy's promotion: NumPy's, except that float32 holds an int32."""
    return reduce(
        lambda a, b: _FLOAT if {a, b} == {INT, _FLOAT} else np.promote_types(a, b), dtypes[::-1]
    )


def _usual(*dtypes: DType) -> DType:
    """C's usual arithmetic conversions."""
    return max((INT, *dtypes), key=lambda d: (d.kind == "f", d.itemsize, d.kind == "u"))


def loopy_type(expr: Expr, variables: Mapping[str, DType], types: Types) -> DType | None:
    """The type that loopy infers, from the variables whose types it knows so far."""
    if is_constant(expr):
        if isinstance(expr, bool | np.generic):
            return np.asarray(expr).dtype
        if isinstance(expr, int):
            return INT if -(2**31) <= expr < 2**31 else np.dtype(np.int64)
        with np.errstate(over="ignore"):
            return _DOUBLE if abs(float(np.float32(expr)) - expr) > 0 else _FLOAT
    if is_reference(expr):
        name = name_of(expr)
        if name in functions.CONSTANTS and name not in types.variables:
            return loopy_type(functions.CONSTANTS[name], variables, types)
        return variables.get(name)
    if isinstance(expr, (p.Comparison, *LOGICAL)):
        return _BOOL
    if isinstance(expr, TypeCast):
        return expr.type.numpy_dtype
    parts = (expr.then, expr.else_) if isinstance(expr, p.If) else operands(expr)
    found = [d for part in parts if (d := loopy_type(part, variables, types)) is not None]
    if isinstance(expr, p.Call):
        return _call_type(name_of(expr), found, types) if len(found) == len(parts) else None
    if isinstance(expr, p.Quotient) and all(dtype.kind in "iu" for dtype in found):
        return _DOUBLE
    return combined(found) if found else None


def _call_type(name: str, arguments: Sequence[DType], types: Types) -> DType | None:
    if name in (functions.LOWEST, functions.HIGHEST):
        return None
    if name not in (*functions.ARITIES, "max", "min"):
        result = types.of(call(name, *(dtype.type(0) for dtype in arguments)))
        return result.dtype if result else None
    dtype = np.result_type(*arguments)
    if name in functions.TESTS:
        return INT
    if name == "abs" and dtype.kind == "i":
        return np.dtype(f"u{dtype.itemsize}")
    return _FLOAT if dtype.kind != "f" and name in (*functions.FLOATING, *_ROUNDING) else dtype


@dataclass(frozen=True)
class CExpression:
    expr: Expr
    dtype: DType
    """Its type in C."""
    own: Type
    """Its type in polyfuse, which holds the same value."""

    def to(self, dtype: DType) -> CExpression:
        if self.own == Type(dtype):
            return replace(self, dtype=dtype)
        if is_constant(self.expr):
            number = self.dtype.type(self.expr) if self.dtype.kind == "f" else self.expr
            return CExpression(np.asarray(number).astype(dtype)[()], dtype, Type(dtype))
        return CExpression(TypeCast(dtype, self.expr), dtype, Type(dtype))

    def beside(self, dtype: DType) -> CExpression:
        """As an operand in arithmetic of that type. A weak literal would not be rounded first."""
        is_rounded = type(self.expr) in (int, float) and self.dtype == _FLOAT != dtype
        return self.to(dtype) if is_rounded and float(np.float32(self.expr)) != self.expr else self


def _holds(own: Type, dtype: DType) -> bool:
    """Weak integers are wider than C's, in which an overflow has no meaning."""
    return own.dtype == dtype or (own.weak and own.is_integer and dtype.kind == "i")


def _convert(parts: Sequence[CExpression], dtype: DType) -> tuple[list[Expr], Type]:
    """Operands that polyfuse combines in `dtype`, and the type that it gives the result."""
    parts = [part.beside(dtype) for part in parts]
    own = reduce(promote, (part.own for part in parts))
    if _holds(own, dtype):
        return [part.expr for part in parts], own
    return [part.to(dtype).expr for part in parts], Type(dtype)


class Translator:
    def __init__(self, variables: Mapping[str, DType], types: Types) -> None:
        self._variables, self._types = variables, types

    def inferred(self, expr: Expr) -> DType:
        dtype = loopy_type(expr, self._variables, self._types)
        return INT if dtype is None else dtype

    def converted(self, expr: Expr, dtype: DType, context: DType) -> CExpression:
        """Loopy casts only where the type that it infers is not the one that it needs."""
        value = self(expr, context)
        if self.inferred(expr) == dtype:
            return value
        is_kept = _holds(value.own, dtype) or (is_constant(expr) and value.dtype == dtype)
        return replace(value.beside(dtype), dtype=dtype) if is_kept else value.to(dtype)

    def __call__(self, expr: Expr, context: DType) -> CExpression:
        if is_constant(expr):
            return _literal(expr, context)
        if is_reference(expr):
            own = self._types.of(expr)
            assert own is not None
            return CExpression(map_operands(expr, self._index), self.inferred(expr), own)
        if isinstance(expr, (p.Sum, p.Product, *BITWISE)):
            return self._chain(expr, INT if isinstance(expr, BITWISE) else context)
        if isinstance(expr, p.Quotient):
            return self._quotient(expr, context)
        if isinstance(expr, p.FloorDiv | p.Remainder):
            return self._floor_division(expr)
        if isinstance(expr, p.LeftShift | p.RightShift):
            return self._shift(expr)
        if isinstance(expr, p.Power):
            return self._power(expr, context)
        if isinstance(expr, p.Comparison):
            return self._comparison(expr)
        if isinstance(expr, p.Call):
            return self._call(expr)
        if isinstance(expr, Reduction):
            return self._reduction(expr)
        if isinstance(expr, TypeCast):
            dtype = expr.type.numpy_dtype
            value = self.converted(expr.child, dtype, context)
            return value.to(dtype) if value.dtype == dtype else value
        if isinstance(expr, LOGICAL):
            return CExpression(
                map_operands(expr, lambda part: self(part, context).expr), _BOOL, BOOL
            )
        if isinstance(expr, p.If):
            return self._conditional(expr, context)
        return _operate(expr, [self(part, context) for part in operands(expr)])

    def _index(self, index: Expr) -> Expr:
        divides = contains(index, p.Quotient)
        return self(index, INT).expr if divides else index

    def _chain(self, expr: Expr, context: DType) -> CExpression:
        total, *rest = (self(child, context) for child in expr.children)
        for position, part in enumerate(rest):
            dtype = _usual(total.dtype, part.dtype)
            if negated(part.expr) is not None and part.dtype.kind == "u" and dtype != part.dtype:
                # C negates an unsigned term before it widens it.
                part = part.to(dtype)
            (left, right), own = _convert([total, part], dtype)
            goes_on = position and left is total.expr
            total = CExpression(
                type(expr)((*(left.children if goes_on else [left]), right)), dtype, own
            )
        return total

    def _quotient(self, expr: Expr, context: DType) -> CExpression:
        parts = [self(part, context) for part in operands(expr)]
        dtype = _usual(*(part.dtype for part in parts))
        if context.kind == "f" and all(self.inferred(x).kind != "f" for x in operands(expr)):
            dtype = context
        if dtype == _DOUBLE and all(part.own.is_integer for part in parts):
            own = Type(dtype, all(part.own.weak for part in parts))
            return CExpression(p.Quotient(*(part.expr for part in parts)), dtype, own)
        (a, b), own = _convert(parts, dtype)
        if dtype.kind == "f":
            return CExpression(p.Quotient(a, b), dtype, own)
        # C's division rounds towards zero.
        whole = a if dtype.kind == "u" else p.Sum((a, p.Product((-1, call("fmod", a, b)))))
        return CExpression(p.FloorDiv(whole, b), dtype, own)

    def _floor_division(self, expr: Expr) -> CExpression:
        """Where a sign may be negative, loopy calls a function of the type that it infers."""
        dtype, parts = self.inferred(expr), operands(expr)
        values = [self(part, dtype if dtype.kind == "f" else INT) for part in parts]
        if all(self.inferred(x).kind == "u" or (is_integer(x) and x >= 0) for x in parts):
            return _operate(expr, values)
        return _operate(expr, values, dtype)

    def _shift(self, expr: Expr) -> CExpression:
        value, count = (self(part, INT) for part in operands(expr))
        dtype = _usual(value.dtype)
        if is_integer(count.expr) and 0 <= count.expr < 8 * dtype.itemsize:
            return _operate(expr, [value, count], dtype)
        # OpenCL uses only the low bits of the count.
        low_bits = p.BitwiseAnd((count.to(dtype).expr, 8 * dtype.itemsize - 1))
        return _operate(expr, [value, CExpression(low_bits, dtype, Type(dtype))], dtype)

    def _power(self, expr: Expr, context: DType) -> CExpression:
        base, exponent = (self(part, context) for part in operands(expr))
        if is_constant(expr.exponent) and expr.exponent in (1, 2):
            dtype = _usual(base.dtype) if expr.exponent == 2 else base.dtype
            exponent = _literal(int(expr.exponent), INT)
        else:
            dtype = self.inferred(expr)
        if not is_constant(exponent.expr):
            return _operate(expr, [base, exponent], dtype)
        (left,), own = _convert([base], dtype)
        if dtype.kind == "f" or exponent.expr >= 0:
            power = exponent.expr if dtype.kind == "f" else int(exponent.expr)
            return CExpression(p.Power(left, power), dtype, own)
        is_unit = p.Comparison(call("abs", left), "==", 1)
        return CExpression(p.If(is_unit, p.Power(left, -int(exponent.expr)), 0), dtype, own)

    def _comparison(self, expr: Expr) -> CExpression:
        context = self.inferred(p.Sum((expr.left, p.Product((-1, expr.right)))))
        parts = [self(part, context) for part in operands(expr)]
        dtype = _usual(*(part.dtype for part in parts))
        if dtype.kind == "f":
            return CExpression(with_operands(expr, _convert(parts, dtype)[0]), _BOOL, BOOL)
        # polyfuse compares integers exactly, and C does unless it makes a negative one unsigned.
        sides = [x.to(dtype) if dtype.kind == "u" and x.dtype.kind == "i" else x for x in parts]
        return CExpression(with_operands(expr, [side.expr for side in sides]), _BOOL, BOOL)

    def _conditional(self, expr: Expr, context: DType) -> CExpression:
        parts = [self.converted(x, self.inferred(expr), context) for x in (expr.then, expr.else_)]
        dtypes = {part.dtype for part in parts}
        dtype = _usual(*dtypes) if len(dtypes) > 1 else dtypes.pop()
        branches, own = _convert(parts, dtype)
        return CExpression(p.If(self(expr.condition, context).expr, *branches), dtype, own)

    def _call(self, expr: Expr) -> CExpression:
        name, dtype = name_of(expr), self.inferred(expr)
        if name not in (*functions.ARITIES, "max", "min") or not expr.parameters:
            result = map_operands(expr, lambda part: self(part, self.inferred(part)).expr)
            return CExpression(result, dtype, self._types.of(result) or Type(dtype, weak=True))
        taken = self.inferred(expr.parameters[0]) if name in (*functions.TESTS, "abs") else dtype
        arguments, own = _convert([self.converted(x, taken, taken) for x in expr.parameters], taken)
        if name in ("max", "min") and dtype.kind != "f":
            return CExpression((p.Max if name == "max" else p.Min)(tuple(arguments)), dtype, own)
        result = call(f"f{name}" if name in ("max", "min") else name, *arguments)
        if name in functions.TESTS:
            return CExpression(result, dtype, BOOL)
        return (
            CExpression(result, taken, own).to(dtype)
            if taken != dtype
            else CExpression(result, dtype, own)
        )

    def _reduction(self, expr: Expr) -> CExpression:
        name, dtype = str(expr.operation), self.inferred(expr)
        if expr.is_tuple_typed:
            parts = self.results(expr.expr)
            operation = _LAST.get(name, expr.operation)
            return CExpression(replace(expr, operation=operation, expr=parts), dtype, Type(dtype))
        term = self(expr.expr, dtype)
        body = term.expr if term.own == Type(dtype) else term.to(dtype).expr
        if name in ("max", "min") and dtype.kind == "f":
            # Loopy's pass over a NaN.
            body = call(f"f{name}", body, -np.inf if name == "max" else np.inf)
        result = replace(expr, expr=body)
        is_widened = name in ("sum", "product") and dtype.kind != "f" and dtype.itemsize < 8
        return CExpression(TypeCast(dtype, result) if is_widened else result, dtype, Type(dtype))

    def results(self, values: Expr) -> Expr:
        if isinstance(values, tuple):
            return tuple(self(value, self.inferred(value)).expr for value in values)
        return self(values, self.inferred(values)).expr


def _literal(number: Any, context: DType) -> CExpression:
    if type(number) not in (int, float):
        dtype = INT if type(number) is not bool and isinstance(number, int) else None
        return CExpression(number, dtype or np.asarray(number).dtype, constant_type(number))
    if not np.isfinite(float(number)):
        return CExpression(number, _FLOAT, constant_type(number))
    if context.kind == "f":
        return CExpression(number, context, constant_type(number))
    whole = int(number)
    return CExpression(
        whole, INT if abs(whole) < 2**31 else np.dtype(np.int64), constant_type(whole)
    )


def _operate(expr: Expr, parts: Sequence[CExpression], dtype: DType | None = None) -> CExpression:
    dtype = _usual(*(part.dtype for part in parts)) if dtype is None else dtype
    converted, own = _convert(parts, dtype)
    return CExpression(with_operands(expr, converted), dtype, own)
