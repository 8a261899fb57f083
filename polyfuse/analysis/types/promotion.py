"""NumPy 2's rules for the type of an operation's result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import TypeCast
from polyfuse.errors import KernelError
from polyfuse.ir import functions
from polyfuse.ir.dtypes import kind_of
from polyfuse.ir.expressions import ON_BITS, Expr, Index, is_integer, name_of


@dataclass(frozen=True)
class Type:
    dtype: np.dtype[Any]
    weak: bool = False
    """Like a Python number: it takes the precision of what it meets. `dtype` is 64 bits wide."""
    counts: bool = False
    """A weak integer that comes from a loop or a size, and so won't fit 8 or 16 bits."""

    @property
    def kind(self) -> str:
        return kind_of(self.dtype)

    @property
    def is_integer(self) -> bool:
        return self.dtype.kind in "iu"


BOOL = Type(np.dtype(bool))
WEAK_INT = Type(np.dtype(np.int64), weak=True)
WEAK_FLOAT = Type(np.dtype(np.float64), weak=True)
WEAK_COMPLEX = Type(np.dtype(np.complex128), weak=True)
COUNT = Type(np.dtype(np.int64), weak=True, counts=True)
PYTHON_TYPES = {bool: BOOL, int: WEAK_INT, float: WEAK_FLOAT, complex: WEAK_COMPLEX}

_NOT_ON_BOOL = (p.FloorDiv, p.Remainder, p.Power, p.LeftShift, p.RightShift)


def constant_type(value: Any) -> Type:
    if isinstance(value, Index):
        return COUNT
    return Type(value.dtype) if isinstance(value, np.generic) else PYTHON_TYPES[type(value)]


@cache
def promote(a: Type, b: Type) -> Type:
    if a.weak == b.weak:
        dtype = np.promote_types(a.dtype, b.dtype)
        return Type(dtype, a.weak, dtype.kind == "i" and (a.counts or b.counts))
    weak, strong = (a, b) if a.weak else (b, a)
    if weak.counts and strong.is_integer and strong.dtype.itemsize < 4:
        return Type(np.dtype(np.int32))
    return Type(np.result_type(strong.dtype, weak.dtype.type(0).item()))


def common(types: Sequence[Type]) -> Type:
    """The type of a function's arguments, which all meet at once."""
    return reduce(promote, sorted(types, key=lambda type_: type_.weak))


def floating(type_: Type) -> Type:
    """The type in which NumPy computes a function such as `sqrt`."""
    if type_.weak:
        return promote(type_, WEAK_FLOAT)
    return type_ if type_.kind == "f" else Type(np.promote_types(type_.dtype, np.float16))


def real_part(type_: Type) -> Type:
    return Type(np.finfo(type_.dtype).dtype, type_.weak) if type_.kind == "c" else type_


def summed(type_: Type) -> Type:
    """The type in which `np.sum` adds up values."""
    if type_.weak or type_.kind not in "biu":
        return type_
    return Type(np.dtype(np.uint64 if type_.kind == "u" else np.int64))


def operation_type(node: Expr, operands: Sequence[Type]) -> Type:
    """The type of an operator's result. For a conditional, `operands` are its two branches."""
    if isinstance(node, p.Comparison | p.LogicalAnd | p.LogicalOr | p.LogicalNot):
        return BOOL
    if isinstance(node, TypeCast):
        return Type(node.type.numpy_dtype)
    if isinstance(node, p.Call):
        return function_type(name_of(node), operands)
    if isinstance(node, p.Lookup):
        if node.name not in ("real", "imag"):
            raise KernelError(f"`{node}` reads a field. Use one array per field.")
        return real_part(operands[0])
    result = reduce(promote, operands)
    if isinstance(node, ON_BITS) and result.kind not in "biu":
        found = " and ".join(str(type_.dtype) for type_ in operands)
        raise KernelError(f"`{node}` needs integers of a common type, not {found}. Add a cast.")
    if isinstance(node, p.FloorDiv | p.Remainder | p.Min | p.Max) and result.kind == "c":
        raise KernelError(f"`{node}` is not defined for complex numbers.")
    is_fraction = isinstance(node, p.Power) and is_integer(node.exponent) and node.exponent < 0
    if isinstance(node, p.Quotient) or is_fraction:
        return promote(result, WEAK_FLOAT)
    return Type(np.dtype(np.int8)) if result == BOOL and isinstance(node, _NOT_ON_BOOL) else result


def function_type(name: str, arguments: Sequence[Type]) -> Type:
    """For polyfuse's own functions. `signatures` knows the device's."""
    if name in functions.TESTS:
        return BOOL
    if name in functions.FLOATING:
        strong = [floating(type_) for type_ in arguments if not type_.weak]
        return floating(common([*strong, *(type_ for type_ in arguments if type_.weak)]))
    result = common(arguments) if arguments else WEAK_FLOAT
    if result == BOOL and name in ("pow", "fmod", "conj"):
        return Type(np.dtype(np.int8))
    return real_part(result) if name in functions.REAL else result
