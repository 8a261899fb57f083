"""Python's own arithmetic, with its errors: operators, conversions, and the `math` module."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from polyfuse.imperative.ir.expressions import (
    BOOL,
    INDEX,
    REAL,
    Apply,
    Expr,
    Var,
    all_of,
    any_of,
    apply,
    cast,
    compare,
    constant,
    dtype_of,
    exact,
    example_of,
    fits,
    interval_of,
    negation,
    value_of,
    where,
)
from polyfuse.imperative.ir.facts import Guarding
from polyfuse.imperative.ops.elementwise import by_multiplying, of_numbers
from polyfuse.imperative.values.builder import Unsupported, builder, raises
from polyfuse.imperative.values.kinds import (
    as_dtype,
    beyond_native,
    chosen,
    fits_carrier,
    for_each_kind,
    truncated,
    truth,
    typed,
)
from polyfuse.imperative.values.symbolic import (
    HANDLERS,
    PYTHON_KINDS,
    Number,
    handles,
    is_number,
    number,
    supported,
)
from polyfuse.tracing.operations import COMPARISONS

_COMPLEX = np.dtype(complex)
_ARITHMETIC = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power"},
    **{"floordiv": "floor_divide", "mod": "remainder", "lshift": "left_shift"},
    **{"rshift": "right_shift", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
}
_OTHERS = {
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal"},
    **{"ne": "not_equal", "neg": "negative", "pos": "positive", "abs": "absolute"},
    "invert": "invert",
}
_STRIDES = range(1, 5)
_MOST_FACTORS = 8


def _too_wide(bits: str = "64") -> Any:
    return beyond_native(f"a Python integer needs more than {bits} bits")


def _operate(method: str, name: str, *operands: Number) -> Number:
    kinds = [each.kind for each in operands]
    # A float64 is a Python float, so a complex number on its left takes it as one.
    if kinds == [complex, np.float64]:
        kinds[1] = float
    if not set(kinds) <= set(PYTHON_KINDS):
        if name == "positive":
            return operands[0]
        return of_numbers(getattr(np, name), None, *operands)
    # Python says whether the operator takes these types.
    kind = type(getattr(operator, f"__{method}__")(*(each(1) for each in kinds)))
    common = np.result_type(INDEX, *kinds)
    if name in COMPARISONS:
        are_integers = kinds == [int, int]
        # Python compares an integer with a float exactly.
        for each in (x for x in operands if x.kind is int and not are_integers):
            builder().require(fits_carrier(typed(each), common), _too_wide("53"))
        sides = (typed(x) if are_integers else cast(x.expr, common) for x in operands)
        return Number(compare(name, *sides), bool)
    if common == INDEX and any(not fits(interval_of(typed(x)), INDEX) for x in operands):
        raise Unsupported("it uses an integer of more than 63 bits")
    values = [cast(each.expr, common) for each in operands]
    if name in ("divide", "floor_divide", "remainder"):
        is_zero = compare("equal", values[1], constant(0, common))
        builder().require(negation(is_zero), raises(ZeroDivisionError, "division by zero"))
    if name == "positive":
        return Number(values[0], kind)
    if name == "power":
        return _power(*values)
    if kind is int:
        return Number(_of_integers(name, *values), int)
    own = np.dtype(kind) if name != "absolute" else common
    return Number(apply(name, np.dtype(kind), *(cast(x, own) for x in values)), kind)


def _operate_in_turn(method: str, name: str, *operands: Number) -> Number:
    """On single complex numbers, Python and NumPy round otherwise than NumPy's vector code does."""
    result = _operate(method, name, *operands)
    node, own = result.expr, ("multiply", "absolute", *["divide"] * (result.kinds == (complex,)))
    if isinstance(node, Apply) and node.name in own and dtype_of(node.operands[0]).kind == "c":
        return Number(Apply(f"math.{node.name}", node.dtype, node.operands), result.kinds)
    return result


def _as_stride(value: Expr) -> Expr:
    """A small integer argument as a constant, so that `i*stride + r` is affine."""
    example = example_of(value) if isinstance(value, Var) and value.interval[0] < 0 else None
    if example is None or example not in _STRIDES:
        return value
    return example if builder().decide(compare("equal", value, example), Guarding.ANY) else value


def _of_integers(name: str, *values: Expr) -> Expr:
    if name == "floor_divide":
        values = values[0], _as_stride(values[1])
    elif name == "multiply" and any(example_of(each) is None for each in values):
        values = tuple(map(_as_stride, values))
    build, (a, *_), b = builder(), values, values[-1]
    if (result := exact(name, INDEX, *values)) is not None:
        return result
    if name == "negative":
        return _of_integers("subtract", 0, a)
    if name.endswith("shift"):
        build.require(compare("greater_equal", b, 0), raises(ValueError, "negative shift count"))
    if name == "left_shift" and isinstance(b, int) and 0 <= b < 62:
        return _of_integers("multiply", a, 1 << b)
    result, lowest = apply(name, INDEX, *values), int(np.iinfo(INDEX).min)
    if build.is_trusted:
        return result
    if name in ("add", "subtract", "multiply", "power"):
        build.require(negation(Apply(f"{name}_overflows", BOOL, values)), _too_wide())
    elif name == "left_shift":
        build.require(compare("equal", apply("right_shift", INDEX, result, b), a), _too_wide())
    elif name == "absolute" or (name == "floor_divide" and not build.knows(b)):
        build.require(compare("greater", a, lowest), _too_wide())
    return result


def _power(base: Expr, exponent: Expr) -> Number:
    build, dtype = builder(), dtype_of(base)
    if dtype == INDEX:
        is_whole = compare("greater_equal", exponent, 0)
        if build.decide(is_whole, Guarding.ANY):
            if isinstance(exponent, int) and exponent <= _MOST_FACTORS:
                result: Expr = 1
                for _ in range(exponent):
                    result = _of_integers("multiply", result, base)
                return Number(result, int)
            return Number(_of_integers("power", base, exponent), int)
        fraction = _power(cast(base, REAL), cast(where(is_whole, 0, exponent), REAL))
        if build.decide(is_whole, Guarding.ANY) is False:
            return fraction
        whole = Number(_of_integers("power", base, where(is_whole, exponent, 0)), int)
        return chosen(is_whole, whole, fraction)
    zero, kind = constant(0, dtype), complex if dtype == _COMPLEX else float
    has_no_pole = compare("not_equal", base, zero)
    if kind is float:
        has_no_pole = any_of(has_no_pole, negation(compare("less", exponent, zero)))
        is_whole = negation(compare("less", apply("floor", REAL, exponent), exponent))
        is_real = any_of(is_whole, negation(compare("less", base, zero)))
        build.require(is_real, beyond_native("a power of a negative float is complex"))
    elif isinstance(known := value_of(exponent), complex) and not known.imag and known.real >= 0:
        has_no_pole = constant(True, BOOL)
    build.require(has_no_pole, raises(ZeroDivisionError, "zero to a negative or complex power"))
    is_root = value_of(exponent) == 0.5
    if is_root or (result := by_multiplying(dtype, base, exponent)) is None:  # type: ignore[assignment]
        result = apply("math.power" if kind is float else "power", dtype, base, exponent)
    _require_finite(result, [base, exponent], OverflowError, "Numerical result out of range")
    return Number(result, kind)


def _require_finite(result: Expr, operands: list[Expr], kind: Any, message: str) -> None:
    were_finite = all_of(*(apply("isfinite", BOOL, each) for each in operands))
    condition = any_of(negation(apply("isinf", BOOL, result)), negation(were_finite))
    builder().require(condition, raises(kind, message))


def _operator(method: str, name: str, *, is_reflected: bool = False) -> Callable[..., Any]:
    def operate(*operands: Any) -> Any:
        operands = operands[::-1] if is_reflected else operands
        if all(map(is_number, operands)):
            return for_each_kind(partial(_operate_in_turn, method, name), *operands)
        if any(isinstance(each, list | tuple | str) for each in operands):
            # For `[0] * n`, Python then asks for the index.
            return NotImplemented
        return HANDLERS[np.ufunc](getattr(np, name), "__call__", *operands)

    return operate


for _method, _name in (_ARITHMETIC | _OTHERS).items():
    setattr(Number, f"__{_method}__", _operator(_method, _name))
for _method, _name in _ARITHMETIC.items():
    setattr(Number, f"__r{_method}__", _operator(_method, _name, is_reflected=True))
    setattr(Number, f"__i{_method}__", _operator(_method, _name))
handles(abs)(abs)
handles(pow)(lambda base, exp: base**exp)
handles(divmod)(lambda a, b: (a // b, a % b))
handles(operator.index)(lambda a: number(HANDLERS[int.__index__](a), int))
handles(bool)(lambda a: number(truth(a), bool))


def _real(value: Any) -> Expr:
    return as_dtype(value, REAL)


def _to_integer(rounding: str, value: Any) -> Any:
    def convert(each: Number) -> Number:
        if each.dtype.kind == "c":
            raise Unsupported("it converts a complex number to an integer")
        if each.dtype.kind == "f":
            whole = cast(each.expr, REAL)
            whole = whole if rounding == "trunc" else apply(rounding, REAL, whole)
            return Number(truncated(whole, INDEX, _too_wide()), int)
        if each.dtype == np.uint64:
            largest = constant(np.iinfo(INDEX).max, each.dtype)
            builder().require(compare("less_equal", typed(each), largest), _too_wide())
        return Number(cast(typed(each), INDEX), int)

    return for_each_kind(convert, value)


handles(int, math.trunc)(partial(_to_integer, "trunc"))
handles(math.floor)(partial(_to_integer, "floor"))
handles(math.ceil)(partial(_to_integer, "ceil"))
handles(round)(lambda number: _to_integer("rint", number))
handles(float)(lambda value: number(_real(value), float))


@handles(complex)
def _complex(real: Any, imag: Any = None) -> Any:
    if imag is None:
        return number(as_dtype(real, _COMPLEX), complex)
    return number(
        builder().settled(Apply("complex", _COMPLEX, [_real(real), _real(imag)])), complex
    )


def _construct(dtype: Any, value: Any) -> Any:
    if not is_number(value):
        return HANDLERS[np.array](value, dtype)
    return number(as_dtype(value, dtype), dtype.type)


for _code in "?bBhHiIlLqQfdFD":
    handles(np.dtype(_code).type)(partial(_construct, supported(_code)))


def _math(name: str, *arguments: Any) -> Any:
    values, build = list(map(_real, arguments)), builder()
    if name in ("isnan", "isinf", "isfinite"):
        return number(apply(name, BOOL, *values), bool)
    is_instruction = name in ("sqrt", "fabs", "copysign")
    result = build.settled(apply(name if is_instruction else f"math.{name}", REAL, *values))
    domain = raises(ValueError, "math domain error")
    if name == "sqrt":
        if not build.is_never_negative(values[0]):
            build.require(negation(compare("less", values[0], constant(0, REAL))), domain)
    elif name not in _TOTAL:
        if not name.startswith("exp"):
            were_nan = (apply("isnan", BOOL, each) for each in values)
            build.require(any_of(negation(apply("isnan", BOOL, result)), *were_nan), domain)
        if name == "power":
            zero = constant(0, REAL)
            is_pole = all_of(compare("equal", values[0], zero), compare("less", values[1], zero))
            build.require(negation(is_pole), domain)
        if name in _GROWING:
            _require_finite(result, values, OverflowError, "math range error")
        elif name.startswith(("log", "arctanh")):
            _require_finite(result, values, ValueError, "math domain error")
    return number(result, float)


_TOTAL = (
    "tanh",
    "arctan",
    "arctan2",
    "arcsinh",
    "erf",
    "erfc",
    "fabs",
    "copysign",
    "cbrt",
    "hypot",
)
_GROWING = ("exp", "exp2", "expm1", "sinh", "cosh", "power")
_PARTIAL = ("sqrt", "log2", "log10", "log1p", "sin", "cos", "tan", "fmod")
_INVERSES = ("arcsin", "arccos", "arccosh", "arctanh")
for _name in (*_TOTAL, *_GROWING, *_PARTIAL, *_INVERSES, "isnan", "isinf", "isfinite"):
    handles(getattr(math, _name.replace("arc", "a").replace("power", "pow")))(partial(_math, _name))
handles(math.radians)(lambda x: HANDLERS[float](x) * (math.pi / 180))
handles(math.degrees)(lambda x: HANDLERS[float](x) * (180 / math.pi))


@handles(math.isclose)
def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    a, b, finite = HANDLERS[float](a), HANDLERS[float](b), HANDLERS[math.isfinite]
    is_valid = truth((rel_tol >= 0) & (abs_tol >= 0))
    builder().require(is_valid, raises(ValueError, "tolerances must be non-negative"))
    gap = abs(a - b)
    is_near = (gap <= abs(rel_tol * a)) | (gap <= abs(rel_tol * b)) | (gap <= abs_tol)
    return HANDLERS[bool]((a == b) | (finite(a) & finite(b) & is_near))


@handles(math.log)
def _log(x: Any, base: Any = None) -> Any:
    return _math("log", x) if base is None else _math("log", x) / _math("log", base)
