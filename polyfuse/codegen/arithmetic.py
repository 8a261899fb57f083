"""Operators on values, with NumPy's results where C's differ."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.analysis.types.promotion import BOOL, WEAK_INT, Type, promote
from polyfuse.codegen.library.helpers import unsigned
from polyfuse.codegen.printer import infix, prefix
from polyfuse.codegen.targets.renderer import DType
from polyfuse.codegen.values import (
    ANY_LONG,
    INT,
    LONG,
    MOST_CONSTANT_BITS,
    Converter,
    Span,
    Value,
    fits,
)
from polyfuse.codegen.vector.division import constant_divider
from polyfuse.errors import KernelError
from polyfuse.ir.expressions import Expr, call

_PYTHON: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "max": max,
    "min": min,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
_ON_BOOLS = {"+": "|", "max": "|", "*": "&", "min": "&", "-": "^"}
_ON_COMPLEX = {"+": "add", "-": "sub", "*": "multiply", "/": "divide"}
_WRAPPING = ("+", "-", "*")
_ULONG = np.dtype(np.uint64)


def widest(values: Sequence[Value]) -> int:
    return max((value.width for value in values), default=1)


class Arithmetic(Converter):
    def helper(self, operation: str, values: Sequence[Value], type_: Type) -> Value:
        dtype, width = self.computed_in(type_), widest(values)
        codes = [self.code_in(self.to(value, type_), dtype, width) for value in values]
        function = self.helpers.operation(operation, dtype, width, len(values))
        return Value(call(function, *codes), type_, dtype, width)

    def _infix(self, a: Value, symbol: str, b: Value, dtype: DType) -> Expr:
        # C spreads a scalar over a vector by itself, unless the scalar's type is the wider.
        width = 1 if dtype.kind != "b" and dtype.itemsize >= 4 else widest([a, b])
        return infix(self.code_in(a, dtype, width), symbol, self.code_in(b, dtype, width))

    def binary(
        self, symbol: str, a: Value, b: Value, type_: Type | None = None, *, in_range: bool = False
    ) -> Value:
        """`in_range` promises that an index expression doesn't overflow its operands' type."""
        type_ = type_ or promote(a.type, b.type)
        if symbol in ("+", "-") and type_.kind in "fc":
            return self._add_floats(symbol, a, b, type_)
        value = self._binary(symbol, a, b, type_, in_range)
        if symbol == "*" and type_.kind in "fc" and value.constant is None:
            return replace(value, products=((self.to(a, type_), self.to(b, type_)),))
        return value

    def square(self, base: Value) -> Value:
        value = self.helper("square", [base], base.type)
        return replace(value, products=((base, base),)) if base.type.kind in "fc" else value

    def _add_floats(self, symbol: str, a: Value, b: Value, type_: Type) -> Value:
        """Only what is added to a total uses multiply-adds, unless the kernel allows more."""
        dtype = self.computed_in(type_)
        left, right = (x.products if x.dtype == dtype else () for x in (a, b))
        if right and (a.is_total or self.helpers.contracts):
            value = self._add_products(a, right, type_, is_subtracted=symbol == "-")
        elif left and (b.is_total or self.helpers.contracts):
            total = b if symbol == "+" else self.negate(self.to(b, type_))
            value = self._add_products(total, left, type_, is_subtracted=False)
        else:
            value = self._binary(symbol, a, b, type_, False)
            # A difference of equal products must be 0, also as a term.
            if left and right and symbol == "+":
                value = replace(value, products=left + right)
        return replace(value, is_total=a.is_total or b.is_total)

    def _add_products(
        self,
        total: Value,
        products: Sequence[tuple[Value, Value]],
        type_: Type,
        *,
        is_subtracted: bool,
    ) -> Value:
        (a, b), *rest = products
        if rest:
            # The total waits for one addition, however many products there are.
            term = self.binary("*", a, b, type_)
            for product in rest:
                term = self._add_products(term, [product], type_, is_subtracted=False)
            return self._binary("-" if is_subtracted else "+", total, term, type_, False)
        operands = [self.negate(a) if is_subtracted else a, b, self.to(total, type_)]
        dtype, width = self.computed_in(type_), widest(operands)
        codes = [self.code_in(operand, dtype, width) for operand in operands]
        return Value(call(self.helpers.multiply_add(dtype, width), *codes), type_, dtype, width)

    def _binary(self, symbol: str, a: Value, b: Value, type_: Type, in_range: bool) -> Value:
        a, b, width = self.to(a, type_), self.to(b, type_), widest([a, b])
        if type_.weak and (folded := _folded(symbol, a.constant, b.constant)) is not None:
            return self.constant(folded, type_)
        if type_.weak and type_.is_integer and symbol in ("+", "-", "*", "max", "min"):
            return self._counting(symbol, a, b, type_, in_range)
        dtype = self.computed_in(type_)
        if dtype.kind == "c" and symbol in ("*", "/"):
            return self.helper(_ON_COMPLEX[symbol], [a, b], type_)
        if dtype.kind == "c":
            codes = (self.code_in(value, dtype, width) for value in (a, b))
            return Value(
                self.renderer.complex_function(_ON_COMPLEX[symbol], dtype, *codes), type_, dtype
            )
        if dtype.kind == "b":
            symbol = _ON_BOOLS.get(symbol, symbol)
        if type_.is_integer and (shortcut := self._by_power_of_two(symbol, a, b)):
            return shortcut
        is_division = symbol == "/" and dtype.kind == "f" and a.width > 1 and self.helpers.on_cpu
        if is_division and (
            by_constant := constant_divider(self.helpers, b.constant, dtype, width)
        ):
            return Value(call(by_constant, self.code_in(a, dtype, width)), type_, dtype, width)
        is_product = symbol == "*" and dtype.kind == "f"
        if is_product and (rounded := self.helpers.rounded_product(dtype, width)):
            factors = (self.code_in(value, dtype, width) for value in (a, b))
            return Value(call(rounded, *factors), type_, dtype, width)
        if symbol[0].isalpha():
            return self.helper(symbol, [a, b], type_)
        # C widens small scalars, and leaves the overflow of signed ones undefined.
        is_promoted = type_.is_integer and (dtype.kind == "i" or dtype.itemsize < 4)
        if is_promoted and width == 1 and symbol in _WRAPPING:
            return self._wrapping(symbol, a, b)
        return Value(self._infix(a, symbol, b, dtype), type_, dtype, width)

    def _wrapping(self, symbol: str, a: Value, b: Value) -> Value:
        bits = unsigned(LONG if a.dtype.itemsize == 8 else INT)
        left, right = (
            self.code_in(x, bits) if x.unwrapped is None else x.unwrapped for x in (a, b)
        )
        code = infix(left, symbol, right)
        return Value(self.renderer.cast(code, a.dtype), a.type, a.dtype, unwrapped=code)

    def _counting(self, symbol: str, a: Value, b: Value, type_: Type, in_range: bool) -> Value:
        for one, other in ((a, b), (b, a)):
            is_neutral = one.constant == {"+": 0, "*": 1}.get(symbol, "none")
            if is_neutral or (symbol == "-" and one is b and b.constant == 0):
                return other
            if one.constant is not None and abs(one.constant) >= 2**64:
                raise KernelError(
                    f"The constant {one.constant} doesn't fit 64 bits. Write it as a float."
                )
        ends = [_PYTHON[symbol](x, y) for x in a.span for y in b.span]
        span = (min(ends), max(ends)) if fits((min(ends), max(ends)), LONG) else ANY_LONG
        is_narrow = a.dtype == b.dtype == INT and (in_range or fits(span, INT))
        dtype, width = INT if is_narrow else LONG, widest([a, b])
        if symbol in ("max", "min"):
            function = self.helpers.operation(symbol, dtype, width, 2)
            code = call(function, *(self.code_in(value, dtype, width) for value in (a, b)))
        elif width == 1 and dtype in (a.dtype, b.dtype):
            code = infix(a.code, symbol, b.code)
        else:
            code = self._infix(a, symbol, b, dtype)
        return Value(code, type_, dtype, width, span=span)

    def _by_power_of_two(self, symbol: str, a: Value, b: Value) -> Value | None:
        """A shift rounds down, and a mask leaves the remainder, for negative numbers too."""
        divisor = b.constant
        if symbol == "right_shift" and divisor is not None and 0 <= divisor < 8 * a.dtype.itemsize:
            symbol, divisor = "floor_divide", 1 << divisor
        if symbol not in ("floor_divide", "remainder") or divisor is None:
            return None
        if divisor < 1 or divisor & (divisor - 1) or divisor > np.iinfo(a.dtype).max:
            return None
        if symbol == "remainder":
            code, span = self._infix(a, "&", self.constant(divisor - 1), a.dtype), (0, divisor - 1)
        else:
            code = infix(a.code, ">>", self.constant(divisor.bit_length() - 1).code)
            span = (a.span[0] // divisor, a.span[1] // divisor)
        return Value(code, a.type, a.dtype, a.width, span=span)

    def divide(self, symbol: str, a: Value, b: Value, type_: Type, *, is_natural: bool) -> Value:
        """A floor division or a remainder. `is_natural` promises that a >= 0 and b > 0."""
        if not (type_.weak and type_.is_integer):
            return self.binary(symbol, a, b, type_)
        a, b = self.to(a, type_), self.to(b, type_)
        if a.constant is not None and b.constant:
            return self.binary(symbol, a, b, type_)
        if shortcut := self._by_power_of_two(symbol, a, b):
            return shortcut
        span: Span = ANY_LONG
        if is_natural or b.span[0] > 0:
            least = max(b.span[0], 1)
            quotients = (min(a.span[0] // least, 0), max(a.span[1] // least, 0))
            span = (0, b.span[1] - 1) if symbol == "remainder" else quotients
        dtype = INT if a.dtype == b.dtype == INT and fits(span, INT) else LONG
        if is_natural:
            code = self._infix(a, "%" if symbol == "remainder" else "/", b, dtype)
        else:
            code = self.helper(
                symbol, [self.cast(x, Type(dtype)) for x in (a, b)], Type(dtype)
            ).code
        return Value(code, type_, dtype, widest([a, b]), span=span)

    def negate(self, value: Value, *, in_range: bool = False) -> Value:
        type_ = promote(value.type, WEAK_INT)
        value = self.to(value, type_)
        if value.constant is not None and type_.weak:
            return self.constant(-value.constant, type_)
        if type_.is_integer:
            return self.binary("-", self.constant(0), value, in_range=in_range)
        if type_.kind == "c":
            code = self.renderer.complex_function("neg", value.dtype, value.code)
        else:
            code = prefix("-", value.code)
        products = tuple((self.negate(a), b) for a, b in value.products)
        return Value(code, type_, value.dtype, value.width, products=products)

    def invert(self, value: Value) -> Value:
        if value.type == BOOL:
            return self.logical_not(value)
        if value.constant is not None:
            return self.constant(~value.constant, value.type)
        code = prefix("~", value.code)
        if value.width == 1 and value.dtype.itemsize < 4:
            code = self.renderer.cast(code, value.dtype)
        return Value(code, value.type, value.dtype, value.width)

    def logical_not(self, value: Value) -> Value:
        value = self.cast(value, BOOL)
        if value.constant is not None:
            return self.constant(not value.constant)
        return replace(value, code=prefix("!" if value.width == 1 else "~", value.code))

    def logical(self, symbol: str, a: Value, b: Value) -> Value:
        """`&&` or `||`. If `a` is a scalar, `b` is evaluated only where it matters."""
        a, b = self.cast(a, BOOL), self.cast(b, BOOL)
        decisive = symbol == "||"
        if a.constant is not None:
            return a if a.constant == decisive else b
        if a.width > 1:
            return self.binary(symbol[0], a, b)
        if b.width > 1:
            arms = (self.constant(True), b) if decisive else (b, self.constant(False))
            return self.select(a, *arms, BOOL)
        return Value(infix(a.code, symbol, b.code), BOOL, BOOL.dtype)

    def compare(self, symbol: str, a: Value, b: Value) -> Value:
        type_, width = promote(a.type, b.type), widest([a, b])
        if type_.kind == "c":
            if symbol not in ("==", "!="):
                raise KernelError(
                    f"Complex numbers have no order, so `{symbol}` can't compare them."
                )
            equal = self.truth(self.helper("equal", [a, b], type_).code, INT, 1)
            return equal if symbol == "==" else self.logical_not(equal)
        if a.constant is not None and b.constant is not None and type_.weak:
            holds = getattr(operator, p.Comparison.operator_to_name[symbol])
            return self.constant(holds(a.constant, b.constant))
        if a.is_limit or b.is_limit or a.type.kind == "f" or b.type.kind == "f":
            a, b = self.to(a, type_), self.to(b, type_)
            dtype = INT if type_ == BOOL else self.computed_in(type_)
        else:
            spans = [_span(a), _span(b)]
            both = (min(span[0] for span in spans), max(span[1] for span in spans))
            own = [value.dtype for value in (a, b) if value.constant is None]
            choices = (*(dtype for dtype in own if dtype.kind != "b"), INT, LONG, _ULONG)
            found = next((dtype for dtype in choices if fits(both, dtype)), None)
            if found is None:
                return self._compare_across_signs(symbol, a, b)
            dtype = LONG if LONG in own and width == 1 and found == INT else found
        return self.truth(self._infix(a, symbol, b, dtype), dtype, width)

    def _compare_across_signs(self, symbol: str, a: Value, b: Value) -> Value:
        """NumPy compares a uint64 with a signed integer exactly, though no type holds both."""
        if _span(a)[0] >= 0:
            return self._compare_across_signs(_MIRRORED[symbol], b, a)
        is_negative = self.compare("<", a, self.constant(0))
        as_unsigned = self.compare(symbol, *(self.cast(x, Type(_ULONG)) for x in (a, b)))
        if symbol in ("<", "<=", "!="):
            return self.logical("||", is_negative, as_unsigned)
        return self.logical("&&", self.logical_not(is_negative), as_unsigned)

    def select(self, condition: Value, a: Value, b: Value, type_: Type) -> Value:
        """With a scalar condition, only the chosen branch is evaluated."""
        condition, a, b = self.cast(condition, BOOL), self.to(a, type_), self.to(b, type_)
        if condition.constant is not None:
            return a if condition.constant else b
        dtype, width = a.dtype if a.dtype == b.dtype else LONG, widest([condition, a, b])
        arms = (self.code_in(a, dtype, width), self.code_in(b, dtype, width))
        if condition.width == 1:
            code = p.If(condition.code, *arms)
        else:
            code = self.by_mask(condition, *arms, dtype)
        span = (min(a.span[0], b.span[0]), max(a.span[1], b.span[1]))
        return Value(code, type_, dtype, width, span=span)

    def across_lanes(self, symbol: str, value: Value) -> Value:
        """The lanes of a vector, combined into one scalar."""
        if value.dtype.kind == "b":
            fold = self.helpers.fold(_ON_BOOLS.get(symbol, symbol), self.mask_dtype, value.width)
            return self.truth(infix(call(fold, value.code), "<", self.constant(0).code), INT, 1)
        dtype = value.dtype
        if dtype.kind == "i" and symbol in _WRAPPING:
            bits = call(self.renderer.bit_cast(unsigned(dtype), value.width), value.code)
            total = call(self.helpers.fold(symbol, unsigned(dtype), value.width), bits)
            return Value(self.renderer.cast(total, dtype), value.type, dtype)
        total = call(self.helpers.fold(symbol, dtype, value.width), value.code)
        return Value(total, value.type, dtype)


def _span(value: Value) -> Span:
    if value.constant is not None:
        return int(value.constant), int(value.constant)
    if value.type == BOOL:
        return 0, 1
    info = np.iinfo(value.dtype)
    low, high = value.span if value.type.weak else (info.min, info.max)
    return max(low, info.min), min(high, info.max)


def _folded(symbol: str, a: Any, b: Any) -> Any:
    """Python's result for two constants, unless the device should decide."""
    if a is None or b is None or a != a or b != b:
        return None
    b = min(b, MOST_CONSTANT_BITS) if symbol == "left_shift" else b
    try:
        return _PYTHON[symbol](a, b)
    except (ArithmeticError, ValueError):
        return None
