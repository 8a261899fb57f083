"""Typed C expressions, for one iteration or a vector of them, and conversions between types."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pymbolic.primitives as p

from polyfuse.analysis.types.promotion import BOOL, COUNT, Type, constant_type
from polyfuse.codegen.library import macros
from polyfuse.codegen.library.float16 import from_bits, to_bits
from polyfuse.codegen.library.helpers import Helpers, signed, unsigned
from polyfuse.codegen.printer import infix, prefix, text, word
from polyfuse.codegen.targets.renderer import DType
from polyfuse.errors import DeviceError, KernelError
from polyfuse.ir.dtypes import is_bfloat16, widened
from polyfuse.ir.expressions import Expr, call

INT, LONG = np.dtype(np.int32), np.dtype(np.int64)
FLOAT, DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
Span: TypeAlias = tuple[int, int]
ANY_LONG: Span = (-(2**63), 2**63 - 1)
MOST_CONSTANT_BITS = 1023
"""A longer integer is refused, so it need not be computed either."""


class NotVectorizable(Exception):
    """The enclosing `vec` loop must run one iteration at a time. The message says why."""


@dataclass(frozen=True)
class Value:
    code: Expr
    type: Type
    dtype: DType
    """What C computes it in. A scalar bool is 0 or 1, and a vector of them has lanes of 0 or -1."""
    width: int = 1
    constant: Any = None
    span: Span = ANY_LONG
    """The least and the greatest value of a weak integer, which tell if 32 bits will do."""
    argument: str | None = None
    """The Python integer argument that this is."""
    unwrapped: Expr = None
    """Unsigned arithmetic whose low bits are this integer."""
    is_limit: bool = False
    """An infinity that stands for the least or the greatest value of whatever type it meets."""
    products: tuple[tuple[Value, Value], ...] = ()
    """The factors of each term, if this is a floating-point product or a sum of such."""
    is_total: bool = False
    """It is the running total of a sum over a loop."""
    bits: tuple[Expr, Expr] | None = None
    """The code of a 16-bit float that was just widened, and its bits, which a copy stores."""


def fits(span: Span, dtype: DType) -> bool:
    return np.iinfo(dtype).min <= span[0] and span[1] <= np.iinfo(dtype).max


def count(name: str, dtype: DType, span: Span) -> Value:
    return Value(word(name), COUNT, dtype, span=span)


def limit(*, upper: bool) -> Value:
    """The start of a min or a max. It is typed as a bool, which gives way to every other type."""
    return Value(None, BOOL, BOOL.dtype, constant=math.inf if upper else -math.inf, is_limit=True)


class Converter:
    """Makes constants, and moves values between types and widths."""

    def __init__(self, helpers: Helpers, has_float64: bool) -> None:
        self.helpers, self.has_float64 = helpers, has_float64
        self.renderer = helpers.renderer
        self.mask_dtype = INT
        """The type of a mask's lanes in the current `vec` loop."""
        self.narrowed: dict[str, DType] = {}

    def computed_in(self, type_: Type) -> DType:
        dtype = type_.dtype
        if dtype.kind in "fc" and np.finfo(dtype).bits == 64 and not self.has_float64:
            if not type_.weak:
                raise DeviceError(
                    f"The kernel computes in {dtype}, which this device lacks. Use float32 "
                    "arguments, and float32(...) around integers that are divided."
                )
            return np.dtype(f"{dtype.kind}{dtype.itemsize // 2}")
        return widened(dtype)

    def lane_dtype(self, dtype: DType, width: int) -> DType:
        return self.mask_dtype if dtype.kind == "b" and width > 1 else dtype

    def type_name(self, dtype: DType, width: int = 1) -> str:
        return self.renderer.type_name(self.lane_dtype(dtype, width), width)

    def constant(self, number: Any, type_: Type | None = None) -> Value:
        type_ = type_ or constant_type(number)
        if type_.weak and type_.is_integer:
            if int(number).bit_length() > MOST_CONSTANT_BITS:
                raise KernelError("An integer constant is beyond every type. Write it as a float.")
            span = (int(number), int(number))
            dtype = INT if fits(span, INT) else LONG
            code = self.renderer.literal(_wrapped(number, dtype), dtype)
            return Value(code, type_, dtype, constant=int(number), span=span)
        dtype = self.computed_in(type_)
        exact = _wrapped(number, type_.dtype if type_.weak else dtype)
        return Value(
            self.renderer.literal(_wrapped(exact, dtype), dtype), type_, dtype, constant=exact
        )

    def to(self, value: Value, type_: Type) -> Value:
        """An implicit conversion. As in NumPy, a Python integer must fit the type that it meets."""
        if value.type.weak and value.type.is_integer and type_.is_integer and not type_.weak:
            info = np.iinfo(type_.dtype)
            # A negative constant is how `a - 1` is spelled, for an unsigned `a` too.
            least = info.min or -info.max
            if value.constant is not None and not least <= value.constant <= info.max:
                raise KernelError(
                    f"The constant {value.constant} doesn't fit {type_.dtype}. Cast the other "
                    "operand to a wider type, as in int64(...)."
                )
            if value.argument and type_.dtype != LONG:
                known = self.narrowed.get(value.argument, type_.dtype)
                self.narrowed[value.argument] = min(known, type_.dtype, key=lambda d: d.itemsize)
        return self.cast(value, type_)

    def cast(self, value: Value, type_: Type) -> Value:
        if value.is_limit and type_.kind in "biu":
            ends = (
                (0, 1) if type_ == BOOL else (np.iinfo(type_.dtype).min, np.iinfo(type_.dtype).max)
            )
            return self.constant(ends[value.constant > 0], type_)
        if value.constant is not None and value.width == 1:
            return self.constant(value.constant, type_)
        if value.type == type_:
            return value
        if type_.weak and type_.is_integer and value.dtype.kind in "biu":
            if value.type.weak:
                return replace(value, type=type_)
            if value.dtype.itemsize <= 2 or value.dtype == INT:
                bits = 8 * value.dtype.itemsize - (value.dtype.kind == "i")
                span = (-(2**bits) if value.dtype.kind == "i" else 0, 2**bits - 1)
                return Value(self.code_in(value, INT), type_, INT, value.width, span=span)
        dtype = self.computed_in(type_)
        return Value(self.code_in(value, dtype), type_, dtype, value.width)

    def code_in(self, value: Value, dtype: DType, width: int = 1) -> Expr:
        """The value's code in a C type. A scalar is repeated to fill `width` lanes."""
        code = self._converted(value, dtype)
        if value.width >= width:
            return code
        if dtype.kind == "c":
            raise NotVectorizable("OpenCL has no vectors of complex numbers")
        if dtype.kind == "b":
            code, dtype = prefix("-", code), self.mask_dtype
        return self.renderer.vector([code], dtype, width)

    def _converted(self, value: Value, dtype: DType) -> Expr:
        source, code, width = value.dtype, value.code, value.width
        if value.constant is not None and width == 1:
            return self.renderer.literal(_wrapped(value.constant, dtype), dtype)
        if source == dtype:
            return code
        if dtype.kind == "c":
            if width > 1:
                raise NotVectorizable("OpenCL has no vectors of complex numbers")
            if source.kind == "c":
                change = "widen" if dtype.itemsize > source.itemsize else "narrow"
                return call(self.helpers.operation(change, source, 1, 1), code)
            real = self._converted(value, np.finfo(dtype).dtype)
            return self.renderer.complex_function("fromreal", dtype, real)
        if source.kind == "c" and dtype.kind == "b":
            equal = self.helpers.operation("equal", source, 1, 2)
            return prefix("!", call(equal, code, self.renderer.literal(0j, source)))
        if source.kind in "fc" and dtype.kind in "iu" and dtype != INT and dtype.itemsize < 8:
            # C leaves a float that doesn't fit undefined. From a wider integer, it wraps around.
            wider = INT if dtype.itemsize < 4 else LONG
            whole = Value(self._converted(value, wider), Type(wider), wider, width)
            return self._converted(whole, dtype)
        if source.kind == "c":
            real = Type(np.finfo(source).dtype)
            part = Value(self.renderer.complex_function("real", source, code), real, real.dtype)
            return self._converted(part, dtype)
        if source.kind == "f" and dtype == np.uint64:
            return call(self._to_uint64(source, width), code)
        if dtype.kind == "b":
            zero = self.code_in(self.constant(0), source, width)
            return self.truth(infix(code, "!=", zero), source, width).code
        if width == 1:
            return self.renderer.cast(code, dtype)
        if source.kind == "b":
            one, zero = (self.code_in(self.constant(n), dtype, width) for n in (1, 0))
            return self.by_mask(value, one, zero, dtype)
        return self._resized(code, source, dtype, width)

    def _to_uint64(self, source: DType, width: int) -> str:
        """C leaves a negative float undefined. By way of an int64, it wraps around."""
        own, result = self.type_name(source, width), unsigned(LONG)

        def converted(code: Expr, old: DType, new: DType) -> Expr:
            return (
                self.renderer.cast(code, new)
                if width == 1
                else self._resized(code, old, new, width)
            )

        zero = word(f"{self.renderer.constructor(source, width)}(0)")
        positive, negative = (
            call(self.helpers.operation(side, source, width, 2), word("a"), zero)
            for side in ("fmax", "fmin")
        )
        wrapped = converted(converted(negative, source, LONG), LONG, result)
        body = f"return {text(infix(converted(positive, source, result), '+', wrapped))};"
        name = self.type_name(result, width)
        return self.helpers.define(f"pf_{name}_of_{own}", name, [f"{own} a"], body)

    def _resized(self, code: Expr, source: DType, dtype: DType, width: int) -> Expr:
        if source == dtype:
            return code
        if not self.renderer.has_vector_functions:
            return self.renderer.vector([code], dtype, width)
        self.helpers.require(macros.CONVERT)
        return call("pf_convert", code, word(self.renderer.type_name(dtype, width)))

    def truth(self, code: Expr, compared: DType, width: int) -> Value:
        """The result of a C comparison, whose lanes are as wide as those that it compared."""
        if width > 1:
            code = self._resized(code, signed(compared), self.mask_dtype, width)
        return Value(code, BOOL, BOOL.dtype, width)

    def by_mask(self, mask: Value, a: Expr, b: Expr, dtype: DType) -> Expr:
        """The lanes of `a` where the mask is set, and else those of `b`. Both hold `dtype`."""
        if not self.renderer.has_vector_functions:
            return call("pf_select", mask.code, a, b)
        # OpenCL's `?:` needs a mask whose lanes are as wide as the values.
        lanes = signed(self.lane_dtype(dtype, mask.width))
        return p.If(self._resized(mask.code, self.mask_dtype, lanes, mask.width), a, b)

    def any_lane(self, mask: Value) -> Value:
        if mask.width == 1:
            return mask
        folded = call(self.helpers.fold("|", self.mask_dtype, mask.width), mask.code)
        return Value(infix(folded, "<", word("0")), BOOL, BOOL.dtype)

    def half_bits(self, value: Value, half: DType) -> Expr:
        """The bits of the nearest float16 or bfloat16."""
        if value.type == Type(half) and value.bits and value.bits[0] is value.code:
            return value.bits[1]
        dtype = value.dtype if value.dtype.kind == "f" else FLOAT
        if value.constant is not None and value.width == 1:
            value, dtype = self.constant(_wrapped(value.constant, half), Type(half)), FLOAT
        elif is_bfloat16(half) and value.dtype.kind in "iu" and value.dtype.itemsize > 2:
            # Going through a float would round twice.
            dtype = DOUBLE if self.has_float64 else FLOAT
        return call(to_bits(self.helpers, half, dtype, value.width), self.code_in(value, dtype))

    def from_half_bits(self, code: Expr, half: DType, width: int) -> Value:
        widened_code = call(from_bits(self.helpers, half, width), code)
        return Value(widened_code, Type(half), FLOAT, width, bits=(widened_code, code))

    def rounded_to_half(self, value: Value, half: DType) -> Value:
        return self.from_half_bits(self.half_bits(value, half), half, value.width)


def _wrapped(number: Any, dtype: DType) -> Any:
    """A Python number, as a conversion to `dtype` leaves it."""
    if dtype.kind == "b":
        return bool(number)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        if not isinstance(number, int | np.integer) and not math.isfinite(number.real):
            return info.max if number.real > 0 else info.min
        return (int(number.real) - info.min) % 2**info.bits + info.min
    with np.errstate(over="ignore"):
        return dtype.type(number if dtype.kind == "c" else number.real).item()
