"""Symbolic numbers and arrays, and the table of the functions that take them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from polyfuse.imperative.ir.buffers import Buffer, dense_strides
from polyfuse.imperative.ir.expressions import (
    INDEX,
    Expr,
    Load,
    Var,
    constant,
    fits,
    product,
    value_of,
)
from polyfuse.imperative.ir.statements import ArrayDescriptor
from polyfuse.imperative.values.builder import Unsupported, builder
from polyfuse.ir.dtypes import DType

Kind: TypeAlias = type
"""bool, int, float or complex, or a scalar type of NumPy."""
Shape: TypeAlias = tuple[Expr, ...]
Locate: TypeAlias = Callable[[Sequence[Expr]], Sequence[Expr]]

PYTHON_KINDS = (bool, int, float, complex)
NUMBERS = (*PYTHON_KINDS, np.number, np.bool_)
HANDLERS: dict[Any, Callable[..., Any]] = {}
"""By the function that each stands in for. That of `np.ufunc` takes the ufunc first."""


def handles(*functions: Any) -> Callable[[Any], Any]:
    def register(handler: Any) -> Any:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def supported(dtype: Any) -> DType:
    dtype = np.dtype(dtype)
    if dtype.char not in "?bBhHiIlLqQfdFD" or not dtype.isnative:
        raise Unsupported(f"it uses the dtype {dtype}")
    return np.dtype(f"{dtype.kind}{dtype.itemsize}")


def name_of(function: Any) -> str:
    module = getattr(function, "__module__", None) or "builtins"
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
    return f"{module}.{name or type(function).__name__}".removeprefix("builtins.")


class Symbolic(NDArrayOperatorsMixin):
    """Handlers are written with NumPy's own operators and functions, which lead back here."""

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return HANDLERS[np.ufunc](ufunc, method, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in HANDLERS:
            raise Unsupported(f"it calls {name_of(function)}")
        return HANDLERS[function](*args, **kwargs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise Unsupported("it needs the values of an array")

    def __getitem__(self, key: Any) -> Any:
        return HANDLERS[np.ndarray.__getitem__](self, key)

    def __iter__(self) -> Iterator[Any]:
        shape = as_shape(np.shape(self))
        return (self[n] for n in range(builder().static(shape[0], "the number of items")))

    def __bool__(self) -> bool:
        raise Unsupported("an option depends on the data")

    def __repr__(self) -> NoReturn:
        raise Unsupported("it makes text of a value")

    def astype(self, dtype: Any, **options: Any) -> Any:
        return HANDLERS[np.ndarray.astype](self, dtype, **options)


class Number(Symbolic):
    """A scalar, whose type is `kinds[tag]`. `expr` has its value exactly, in any dtype."""

    def __init__(self, expr: Expr, kinds: Kind | Sequence[Kind], tag: Expr = 0) -> None:
        self.expr, self.tag = expr, tag
        self.kinds = (kinds,) if isinstance(kinds, type) else tuple(kinds)

    @property
    def kind(self) -> Kind:
        if len(self.kinds) > 1:
            names = " or ".join(kind.__name__ for kind in self.kinds)
            raise Unsupported(f"the type of a number, {names}, depends on the path")
        return self.kinds[0]

    @property
    def dtype(self) -> DType:
        dtypes = set(map(np.dtype, self.kinds))
        return dtypes.pop() if len(dtypes) == 1 else np.dtype(self.kind)

    def __index__(self) -> int:
        return int(builder().static(as_index(self), "an axis or a count"))


class Array(Symbolic):
    """A view of a buffer. `locate` gives the buffer's indices for the view's."""

    def __init__(
        self, buffer: Buffer, shape: Shape, locate: Locate = tuple, *, is_writable: bool = True
    ) -> None:
        self.buffer, self.extents, self.locate = buffer, tuple(shape), locate
        self.dtype, self.ndim, self.is_writable = buffer.dtype, len(shape), is_writable
        self.scope = builder().scope
        self.notes: dict[str, Any] = {}
        """What its maker knows of its contents. `noted` forgets that at the next write."""
        self.epoch = builder().epoch

    def noted(self, name: str) -> Any:
        return self.notes.get(name) if self.epoch == builder().epoch else None

    def at(self, indices: Sequence[Expr]) -> Load:
        return Load(self.buffer, self.locate(indices))

    def viewed(self, shape: Sequence[Expr], locate: Locate, *, is_writable: bool = True) -> Array:
        """`locate` gives this array's indices."""
        own, is_writable = self.locate, is_writable and self.is_writable
        return Array(self.buffer, tuple(shape), lambda i: own(locate(i)), is_writable=is_writable)

    @cached_property
    def window(self) -> ArrayDescriptor:
        def address(axis: int) -> Expr:
            return self.buffer.address(self.locate([int(n == axis) for n in range(self.ndim)]))

        strides = tuple(address(axis) - address(-1) for axis in range(self.ndim))
        return ArrayDescriptor(self.at([0] * self.ndim), self.extents, strides)

    @property
    def identity(self) -> Any:
        """Arrays with the same one have the same elements, until the next write."""
        markers = [Var("axis", -n, INDEX, None) for n in range(self.ndim)]
        return self.noted("recipe") or (self.at(markers), self.extents)

    @property
    def is_contiguous(self) -> bool:
        pairs = zip(self.extents, self.window.strides, dense_strides(self.extents))
        return all(n == 1 or stride == dense for n, stride, dense in pairs)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(number(n, int) for n in self.extents)

    @property
    def size(self) -> Any:
        return number(product(self.extents), int)

    @property
    def T(self) -> Any:
        return np.transpose(self)

    def __setitem__(self, key: Any, value: Any) -> None:
        HANDLERS[np.ndarray.__setitem__](self, key, value)


def number(expr: Expr, kind: Kind) -> Any:
    """A constant is the plain number."""
    if (value := value_of(expr)) is None:
        return Number(expr, kind)
    return kind(value if np.dtype(kind).kind == "c" else value.real)


def number_from(number: Number, position: int) -> Callable[[Sequence[Any]], Any]:
    """Of values that have its `expr` at this position, and then its `tag`."""
    kinds = [(kind, np.dtype(kind).kind == "c") for kind in number.kinds]

    def make(values: Sequence[Any]) -> Any:
        kind, is_complex = kinds[values[position + 1]]
        return kind(values[position] if is_complex else values[position].real)

    return make


def as_number(value: Any) -> Number:
    if isinstance(value, Number):
        return value
    if isinstance(value, Array) and not value.ndim:
        return Number(builder().let(value.at(())), value.dtype.type)
    kind = type(value)
    if kind not in PYTHON_KINDS and not isinstance(value, np.number | np.bool_):
        name = "an array" if kind is Array else f"a {kind.__name__}"
        raise Unsupported(f"it uses {name} as a number")
    if kind is int and not fits((value, value), INDEX):
        if not 0 <= value < 1 << 64:
            raise Unsupported("it uses an integer of more than 64 bits")
        return Number(constant(value, np.dtype(np.uint64)), int)
    return Number(
        constant(value, supported(kind)), supported(kind).type if kind not in PYTHON_KINDS else kind
    )


def as_index(value: Any) -> Expr:
    """An integer of any type, as an int64."""
    return HANDLERS[int.__index__](value)


def as_shape(shape: Any) -> Shape:
    is_sequence = isinstance(shape, tuple | list)
    return tuple(map(as_index, shape if is_sequence else [shape]))


def is_number(value: Any) -> bool:
    return isinstance(value, (Number, *NUMBERS))


def is_static(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(is_static, value))
    if isinstance(value, slice):
        return is_static((value.start, value.stop, value.step))
    return not isinstance(value, Symbolic)
