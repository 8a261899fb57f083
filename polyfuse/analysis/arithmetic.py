"""Expressions as Python functions that compute as NumPy does, for the interpreter.

It shares no typing rule with the code generator, so that each can test the other.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import TypeCast
from polyfuse.errors import ArgumentError, KernelError
from polyfuse.ir.conversions import is_index_mark, is_mark
from polyfuse.ir.dtypes import kind_of, widened
from polyfuse.ir.expressions import (
    Expr,
    Index,
    is_constant,
    is_integer,
    is_reference,
    joined,
    name_of,
    negated,
    operands,
)
from polyfuse.ir.functions import FLOATING, REAL, SAME_TYPE, TESTS
from polyfuse.ir.reductions import HIGHEST, LOWEST

Kind: TypeAlias = Any
"""A `numpy.dtype`; int, Index, float or complex for a weak value, which takes the precision
of what it meets; or None for the start of a max or a min, which takes any type."""

_WEAK = (None, int, Index, float, complex)
_BOOL = np.dtype(bool)
_NEGATIVE_POWER = "Integers to negative integer powers are not allowed. Make the base a float."


@dataclass(frozen=True)
class Computation:
    compute: Callable[[], Any]
    kind: Kind

    def to(self, kind: Kind) -> Callable[[], Any]:
        if kind is None or same_kind(kind, self.kind):
            return self.compute
        compute, convert = self.compute, converter(kind, self.kind)
        return lambda: convert(compute())


def is_weak(kind: Kind) -> bool:
    return not isinstance(kind, np.dtype)


def same_kind(a: Kind, b: Kind) -> bool:
    """Unlike `==`, it tells float64 from a weak float."""
    return is_weak(a) == is_weak(b) and a == b


def computed_in(dtype: Any) -> np.dtype[Any]:
    return widened(np.dtype(dtype)).newbyteorder("=")


def constant(number: Any) -> Computation:
    if type(number) in _WEAK:
        return Computation(lambda: number, type(number))
    kind = computed_in(np.asarray(number).dtype)
    scalar = kind.type(number)
    return Computation(lambda: scalar, kind)


def dtype_of(kind: Kind) -> np.dtype[Any]:
    return np.dtype(int if kind is Index or kind is None else kind)


def promote(kinds: Sequence[Kind]) -> Kind:
    strong = [kind for kind in kinds if not is_weak(kind)]
    weak = max((kind for kind in kinds if is_weak(kind)), key=_WEAK.index, default=None)
    if not strong:
        return weak
    result = np.result_type(*strong, (int if weak is Index else weak or bool)())
    if weak is Index and result.kind in "iu" and result.itemsize < 4:
        return np.dtype(np.int32)
    return computed_in(result)


def _floating(kind: Kind) -> Kind:
    if is_weak(kind):
        return promote([kind, float])
    return computed_in(np.result_type(kind, np.float16))


def converter(kind: Kind, source: Kind) -> Callable[[Any], Any]:
    """Converts as C does: integers wrap, and fractions and imaginary parts are dropped."""
    dtype = dtype_of(kind)
    make = (int if kind is Index else kind) if is_weak(kind) else dtype.type
    if dtype.kind == "b" and source is None:
        return lambda value: make(value > 0)
    if dtype.kind in "bc":
        return make
    if kind_of(dtype) == "f":
        return lambda value: make(value.real)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if source is None:
        return lambda value: make(low if value < 0 else high)

    def wrap(value: Any) -> Any:
        if type(value) is float and (source is int or source is Index):
            raise ArgumentError(_NEGATIVE_POWER)
        number = int(value.real) if math.isfinite(value.real) else low
        return make((number - low) % (high - low + 1) + low)

    return int if is_weak(kind) and is_weak(source) and source in (int, Index) else wrap


def _elementary(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of Python's `math`, with C's results at its poles and outside its domain."""

    def tolerant(x: Any) -> float:
        try:
            return function(x)
        except OverflowError:
            return math.inf
        except ValueError:
            if function is math.lgamma:
                return math.inf
            return math.copysign(math.inf, x) if x == 0 else math.nan

    return tolerant


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, np.integer) and exponent < 0:
        raise ArgumentError(_NEGATIVE_POWER)
    return np.power(base, exponent)


def _weak_power(base: int, exponent: int) -> Any:
    """Python's. Only a float can take the fraction that a negative exponent gives."""
    if abs(base) == 1:
        return base ** (exponent % 2)
    if exponent < 0:
        return float(np.power(float(base), exponent))
    is_huge = exponent * math.log2(abs(base) or 1) > 1023
    return int(np.power(base, exponent)) if is_huge else base**exponent


def _fma(x: Any, y: Any, z: Any) -> Any:
    rough = np.longdouble(x) * y + z
    if not (x and y and np.isfinite(np.float64(rough))):
        return rough
    return float(Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "erf": math.erf,
    "erfc": math.erfc,
    "tgamma": _elementary(math.gamma),
    "lgamma": _elementary(math.lgamma),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp10": lambda x: np.power(10.0, x),
    "round": lambda x: np.trunc(x) + np.sign(x) if abs(x - np.trunc(x)) >= 0.5 else np.trunc(x),
    "fdim": lambda x, y: 0.0 if x <= y else x - y,
    "fma": _fma,
    "pow": _power,
}
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    p.Product: operator.mul,
    p.BitwiseAnd: operator.and_,
    p.BitwiseOr: operator.or_,
    p.BitwiseXor: operator.xor,
}
_UFUNCS: dict[type, Callable[[Any, Any], Any]] = {
    p.FloorDiv: np.floor_divide,
    p.Remainder: np.remainder,
    p.LeftShift: np.left_shift,
    p.RightShift: np.right_shift,
    p.Power: _power,
    p.Max: np.maximum,
    p.Min: np.minimum,
}


def _operate(function: Callable[[Any, Any], Any], a: Computation, b: Computation) -> Computation:
    kind = promote([a.kind, b.kind])
    left, right = a.to(kind), b.to(kind)
    return Computation(lambda: function(left(), right()), kind)


def _apply(
    function: Callable[..., Any], arguments: Sequence[Computation], kind: Kind, result: Kind
) -> Computation:
    """Call a function on NumPy scalars of `kind`. Python's numbers would raise on 1/0."""
    dtype = dtype_of(float if kind is None else kind)
    computes = [argument.to(dtype) for argument in arguments]
    convert = converter(float if result is None else result, dtype)
    return Computation(lambda: convert(function(*[compute() for compute in computes])), result)


class ExpressionCompiler:
    """Turns expressions into values. `load` does that for variables and array elements."""

    def __init__(
        self,
        load: Callable[[Expr], Computation],
        functions: Mapping[str, Callable[..., Any]],
        result: Callable[[Expr], Kind] = lambda call: None,
    ) -> None:
        """`result` gives the declared dtype of a call of one of `functions`, if it has one."""
        self._load, self._functions, self._result = load, functions, result

    def __call__(self, expr: Expr) -> Computation:
        if is_constant(expr):
            return constant(expr)
        if is_reference(expr):
            return self._load(expr)
        if (operand := negated(expr)) is not None:
            return self._negate(self(operand))
        if isinstance(expr, p.Sum):
            return reduce(self._add, expr.children[1:], self(expr.children[0]))
        if is_mark(expr):
            return self._marked(expr)
        parts = [self(operand) for operand in operands(expr)]
        node = type(expr)
        if node in _OPERATORS:
            return reduce(lambda a, b: _operate(_OPERATORS[node], a, b), parts)
        if node is p.Power and is_integer(expr.exponent) and expr.exponent < 0:
            return self._same_type(_power, [parts[0], constant(float(expr.exponent))])
        is_power = node is p.Power or (isinstance(expr, p.Call) and name_of(expr) == "pow")
        if is_power and all(part.kind is int or part.kind is Index for part in parts):
            return _operate(_weak_power, *parts)
        if node is p.Lookup and expr.name in REAL:
            return self._call(expr.name, parts)
        if node in _UFUNCS:
            return reduce(lambda a, b: self._same_type(_UFUNCS[node], [a, b]), parts)
        if node is p.Quotient:
            kind = promote([*(part.kind for part in parts), float])
            return _apply(np.true_divide, parts, kind, kind)
        if node is p.Comparison:
            return self._compare(getattr(operator, expr.operator_to_name[expr.operator]), *parts)
        if node in (p.LogicalAnd, p.LogicalOr):
            decide = all if node is p.LogicalAnd else any
            return Computation(lambda: np.bool_(decide(part.compute() for part in parts)), _BOOL)
        if node is p.LogicalNot:
            return _apply(np.logical_not, parts, parts[0].kind, _BOOL)
        if node is p.BitwiseNot:
            return self._same_type(np.invert, parts)
        if node is p.If:
            kind = promote([parts[1].kind, parts[2].kind])
            test, then, else_ = parts[0].compute, parts[1].to(kind), parts[2].to(kind)
            return Computation(lambda: then() if test() else else_(), kind)
        if node is TypeCast:
            dtype = expr.type.numpy_dtype
            rounded = Computation(parts[0].to(dtype), dtype)
            return Computation(rounded.to(computed_in(dtype)), computed_in(dtype))
        if isinstance(expr, p.Call):
            return self._call(name_of(expr), parts, self._result(expr))
        raise KernelError(f"The interpreter can't evaluate `{expr}`.")

    def _marked(self, mark: Expr) -> Computation:
        """A mark's value is the same in a subscript and outside one."""
        own = IndexEvaluator if is_index_mark(mark) else ExpressionCompiler
        value = own(self._load, self._functions, self._result)(mark.child)
        return Computation(value.to(Index), Index) if is_index_mark(mark) else value

    def _add(self, total: Computation, term: Expr) -> Computation:
        # `a - b` is parsed as `a + -1*b`, but an unsigned `b` must be widened before it is negated.
        if isinstance(term, p.Product) and len(term.children) > 1:
            sign, *factors = term.children
            if type(sign) is int and sign == -1:
                subtrahend = self(joined(p.Product, factors))
                if not same_kind(promote([total.kind, subtrahend.kind]), _BOOL):
                    return _operate(operator.sub, total, subtrahend)
        return _operate(operator.add, total, self(term))

    @staticmethod
    def _negate(value: Computation) -> Computation:
        kind = promote([value.kind, int]) if value.kind is not None else None
        compute = value.to(kind)
        return Computation(lambda: -compute(), kind)

    @staticmethod
    def _same_type(function: Callable[..., Any], parts: Sequence[Computation]) -> Computation:
        kind = promote([part.kind for part in parts])
        return _apply(function, parts, kind, kind)

    @staticmethod
    def _compare(
        function: Callable[[Any, Any], Any], a: Computation, b: Computation
    ) -> Computation:
        # NumPy compares integers of any two types exactly.
        left, right = a.compute, b.compute
        return Computation(lambda: np.bool_(function(left(), right())), _BOOL)

    def _call(self, name: str, parts: Sequence[Computation], declared: Kind = None) -> Computation:
        if name in (LOWEST, HIGHEST):
            return Computation(lambda: -math.inf if name == LOWEST else math.inf, None)
        kind = promote([part.kind for part in parts])
        if name in self._functions:
            given, kind = self._functions[name], float if kind is None else kind
            kind = kind if declared is None else computed_in(declared)
            convert = converter(kind, float)
            return Computation(lambda: convert(given(*[part.compute() for part in parts])), kind)
        if name in FLOATING:
            kind = result = _floating(kind)
        elif name in SAME_TYPE:
            result = kind
        elif name in REAL:
            result = float if kind is complex else kind
            if not is_weak(kind):
                result = kind.type().real.dtype
        elif name in TESTS:
            result = _BOOL
        else:
            raise KernelError(
                f"The interpreter does not know the function {name!r}. Pass a Python version "
                f"of it: functions={{{name!r}: ...}}."
            )
        return _apply(_FUNCTIONS.get(name) or getattr(np, name), parts, kind, result)


class IndexEvaluator(ExpressionCompiler):
    """For a subscript, in which every integer is widened to 64 bits."""

    def __call__(self, expr: Expr) -> Computation:
        value = super().__call__(expr)
        dtype = dtype_of(value.kind)
        return (
            Computation(value.to(Index), Index)
            if dtype.kind in "iu" and dtype.itemsize < 8
            else value
        )
