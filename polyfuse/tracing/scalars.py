"""Scalar arguments while a function is traced."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from polyfuse.ir.dtypes import NUMPY_NUMBERS
from polyfuse.runtime.symbols import Size
from polyfuse.tracing.state.pytrees import map_leaves
from polyfuse.tracing.state.sharing import share
from polyfuse.tracing.trace import Trace

NUMBERS = (bool, int, float, complex, *NUMPY_NUMBERS)
BINARY_OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"),
    *("lshift", "rshift", "and", "or", "xor"),
)
COMPARISON_OPERATORS = ("lt", "le", "gt", "ge", "eq", "ne")
INDEX_TYPES = (int, np.int32, np.int64)
_ON_SIZES = (
    operator.add,
    operator.sub,
    operator.mul,
    operator.floordiv,
    operator.mod,
    operator.neg,
)


class Scalar:
    """A number that may differ in the next call. What needs its value fixes that value."""

    def __init__(self, trace: Trace, slot: int | None, size: Size | None = None) -> None:
        """An integer may have a symbolic `size`. One of Python's then needs no slot at first."""
        self._trace, self._own_slot, self._size = trace, slot, size
        self._follows_a_size = size is not None

    @property
    def _slot(self) -> int:
        if self._own_slot is None:
            self._own_slot = self._trace.slot_of(self._size)
        return self._own_slot

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(alpha, float)` says what it would without jit."""
        return int if self._own_slot is None else type(self._trace.values[self._slot])

    def _fixed(self, function: Callable[[Any], Any] = lambda value: value) -> Any:
        if self._size is not None and function is not type:
            self._size.symbols.is_fixed = True
        return self._trace.values[self._trace.compute(function, self._slot, fixed=True)]

    def _derived(self, function: Callable[..., Any], *operands: Any) -> Any:
        trace, size = self._trace, _symbolic(function, operands)
        if size is not None and all(each.__class__ is int for each in operands):
            return unsized(trace, size)
        slots = [
            each._slot if type(each) is Scalar else trace.compute(partial(_same, each))
            for each in operands
        ]
        result = Scalar(
            trace, trace.compute(function, *slots), size if type(size) is Size else None
        )
        result._follows_a_size = any(type(x) is Scalar and x._follows_a_size for x in operands)
        # The type of a power depends on the values.
        if result._fixed(type) is tuple:
            parts = range(len(trace.values[result._slot]))
            return tuple(result._derived(operator.itemgetter(part), result) for part in parts)
        return result

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(is_traced(type(each)) for each in (*inputs, *options.get("out", ()))):
            return NotImplemented
        if method == "__call__" and not options and all(isinstance(x, NUMBERS) for x in inputs):
            return self._derived(ufunc, *inputs)
        if method == "__call__" and not options and self._size is not None:
            return ufunc(*map(self._trace.lift, inputs))
        return getattr(ufunc, method)(*concrete(inputs), **concrete(options))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(map(is_traced, types)):
            return NotImplemented
        return function(*concrete(args), **concrete(kwargs))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self._fixed(), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        if name in ("dtype", "shape", "ndim"):
            return getattr(self._trace.values[self._slot], name)
        return getattr(self._fixed(), name)

    def __format__(self, specification: str) -> str:
        return format(self._fixed(), specification)

    def __copy__(self) -> Scalar:
        return self

    def __deepcopy__(self, memo: Any) -> Scalar:
        return self

    def __round__(self, digits: Any = None) -> Any:
        return self._derived(round, self, digits)


def _same(value: Any) -> Any:
    return value


def _symbolic(function: Any, operands: Sequence[Any]) -> Any:
    """The result as a size, if it is one. The integers beside a size have not changed so far."""
    scalars = [each for each in operands if type(each) is Scalar]
    if function not in _ON_SIZES or not any(each._size is not None for each in scalars):
        return None
    if any(each._size is None and each._follows_a_size for each in scalars):
        return None
    if not all(each.__class__ in INDEX_TYPES for each in operands):
        return None
    values = [x if type(x) is Size else int(x) for x in sized(tuple(operands))]
    if function in (operator.floordiv, operator.mod) and not values[1] > 0:
        return None
    result = function(*values)
    may_wrap_around = np.int32 in (each.__class__ for each in operands)
    return None if may_wrap_around and not -(2**31) <= result < 2**31 else result


def unsized(trace: Trace, number: Any) -> Any:
    """An integer or a size, as the function sees it."""
    return Scalar(trace, None, number) if type(number) is Size else number


def sized(value: Any, *, fixing: bool = True) -> Any:
    """Like `concrete`, but with its size for each `Scalar` that has one."""

    def size_of(leaf: Any) -> Any:
        if type(leaf) is not Scalar:
            return leaf
        return leaf._size if leaf._size is not None else leaf._fixed() if fixing else leaf

    return map_leaves(size_of, value)


def is_traced(kind: type) -> bool:
    """Whether it stands for an array or a tensor."""
    return hasattr(kind, "_is_traced_array")


def concrete(value: Any) -> Any:
    """The value, with each `Scalar` in it fixed."""
    return map_leaves(lambda leaf: leaf._fixed() if type(leaf) is Scalar else leaf, value)


def _binary(function: Callable[[Any, Any], Any], *, reflected: bool) -> Any:
    def method(self: Scalar, other: Any) -> Any:
        if is_traced(type(other)):
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        if isinstance(other, NUMBERS):
            return self._derived(function, *operands)
        if type(other) is np.ndarray and self._size is not None:
            return function(*map(self._trace.lift, operands))
        return function(*concrete(operands))

    return method


def _define_operators() -> None:
    for name in (*BINARY_OPERATORS, "divmod"):
        function = getattr(operator, f"__{name}__", divmod)
        setattr(Scalar, f"__{name}__", _binary(function, reflected=False))
        setattr(Scalar, f"__r{name}__", _binary(function, reflected=True))
    for name in COMPARISON_OPERATORS:
        setattr(Scalar, f"__{name}__", _binary(getattr(operator, name), reflected=False))
    for function in (operator.neg, operator.pos, operator.abs, operator.invert):
        setattr(Scalar, f"__{function.__name__}__", lambda self, f=function: self._derived(f, self))
    to_values = (bool, int, float, complex, hash, str, repr, operator.index)
    for function in (*to_values, math.floor, math.ceil, math.trunc):
        setattr(Scalar, f"__{function.__name__}__", lambda self, f=function: self._fixed(f))


_define_operators()
share(Scalar)
