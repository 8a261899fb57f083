"""The array that a traced function is given in place of a NumPy array."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from polyfuse.program.constants import Constant, constant, snapshot_of
from polyfuse.runtime.symbols import are_equal
from polyfuse.tracing.decompositions.primitives import OUTSIDE
from polyfuse.tracing.graph import NO_AXES, DType, Node
from polyfuse.tracing.masks import as_band, as_progression
from polyfuse.tracing.operations import ARRAY_METHODS, promoted
from polyfuse.tracing.scalars import (
    BINARY_OPERATORS,
    NUMBERS,
    Scalar,
    concrete,
    is_traced,
    sized,
    unsized,
)
from polyfuse.tracing.state.bytecode import is_subscripting
from polyfuse.tracing.state.sharing import share
from polyfuse.tracing.trace import (
    Trace,
    TracedStorage,
    supported,
    untraceable,
    users_frame,
    users_line,
)
from polyfuse.tracing.views import Shape, View

GATHER = ("indexing with an array, a list or a mask", "Use slices or np.where.")


class Tracer(NDArrayOperatorsMixin):
    """A view of a `TracedStorage`. It has no values, and records what is done with it."""

    _is_traced_array = True
    handlers: ClassVar[dict[Any, Callable[..., Any]]] = {}
    """By NumPy function. The one for `np.ufunc` takes all ufuncs."""

    def __init__(
        self,
        storage: TracedStorage,
        view: View,
        *,
        is_scalar: bool = False,
        is_writable: bool = True,
    ) -> None:
        self._storage, self._view, self._trace = storage, view, storage.trace
        self._is_scalar, self._is_writable = is_scalar, is_writable

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(x, np.ndarray)` says what it would without jit."""
        return self.dtype.type if self._is_scalar else np.ndarray

    @property
    def dtype(self) -> DType:
        return self._storage.dtype

    @property
    def shape(self) -> Shape:
        self._trace.lengths_read.update(self._view.shape)
        return tuple(unsized(self._trace, length) for length in self._view.shape)

    @property
    def size(self) -> int:
        self._trace.lengths_read.add(self._view.size)
        return unsized(self._trace, self._view.size)

    @property
    def ndim(self) -> int:
        return len(self._view.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Tracer]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        trace = self._trace
        trace.refusal = trace.refusal or f"{users_line()}it makes text of an array's values"
        return f"<traced {self.dtype} array of shape {self._view.shape}>"

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(_is_tensor(type(each)) for each in (*inputs, *options.get("out", ()))):
            return NotImplemented
        return self.handlers[np.ufunc](self._trace, ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(map(_is_tensor, types)):
            return NotImplemented
        if function not in self.handlers:
            raise untraceable(f"{function.__module__}.{function.__name__}", OUTSIDE)
        return self.handlers[function](self._trace, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ARRAY_METHODS:
            return partial(getattr(np, name), self)
        if name in ("real", "imag"):
            return getattr(np, name)(self)
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise untraceable(f"ndarray.{name}", OUTSIDE)
        raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise untraceable(f"assigning to ndarray.{name}", "Make a new array instead.")
        super().__setattr__(name, value)

    def __getitem__(self, key: Any) -> Tracer:
        if type(key) in (Tracer, list, range) or (type(key) is np.ndarray and key.ndim):
            return self.handlers[np.take](self._trace, self, key, 0)
        view, is_element = self._indexed(key)
        return computed(self._trace, self._storage.read(view)) if is_element else seen(self, view)

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._is_scalar:
            raise TypeError(f"'numpy.{self.dtype}' object does not support item assignment")
        if type(key) is Tracer and key.dtype == bool and key._view.shape == self._view.shape:
            if np.ndim(value):
                raise untraceable("assigning an array through a mask", "Use np.where.")
            converted = computed(self._trace, node_of(self._trace, value, self.dtype))
            self.handlers[np.copyto](self._trace, self, converted, where=key)
        else:
            assign(seen(self, self._indexed(key)[0]), value)

    def _indexed(self, key: Any) -> tuple[View, bool]:
        parts = sized(key if isinstance(key, tuple) else (key,))
        for part in parts:
            is_array = type(part) is Tracer or (isinstance(part, np.ndarray) and part.ndim > 0)
            is_array |= _is_tensor(type(part))
            if is_array or isinstance(part, list | tuple | range | bool | np.bool_):
                raise untraceable(*GATHER)
        parts = tuple(operator.index(x) if isinstance(x, np.ndarray) else x for x in parts)
        has_dots = any(part is ... for part in parts)
        view = self._view.indexed(parts if has_dots else (*parts, ...))
        return view, not view.shape and not has_dots

    @property
    def T(self) -> Any:
        return np.transpose(self)

    @property
    def mT(self) -> Any:
        return np.matrix_transpose(self)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def flatten(self, order: Any = "C") -> Any:
        return np.ravel(self, order).copy()

    def copy(self, order: Any = "C") -> Tracer:
        return self.astype(self.dtype, order)

    def __copy__(self) -> Tracer:
        return self.copy("K")

    def __deepcopy__(self, memo: Any) -> Tracer:
        return self.copy("K")

    def astype(
        self,
        dtype: Any,
        order: Any = "K",
        casting: Any = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> Tracer:
        dtype = supported(dtype)
        np.empty(0, self.dtype).astype(dtype, order, casting)
        layout = layout_like(self._view, order)
        if not copy and dtype == self.dtype and (order == "K" or layout[:2] == self._view[:2]):
            return self
        return computed(self._trace, node_of(self._trace, self, dtype), layout, self._is_scalar)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __pow__(self, exponent: Any) -> Any:
        # NumPy's operator does the same, and it shows in the dtype of a squared mask.
        if type(exponent) is int and exponent == 2 and not self._is_scalar:
            return np.square(self)
        return np.power(self, exponent)

    def __bool__(self) -> NoReturn:
        raise untraceable("a branch on an array's value", "Use np.where.")

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        if is_subscripting(users_frame()):
            raise untraceable(*GATHER)
        raise untraceable(
            "a conversion to a plain array, as by np.asarray or by assignment into one",
            "Use the array as it is, and make new ones with np.empty_like or np.stack.",
        )

    def _as_number(self, *_: Any) -> NoReturn:
        raise untraceable(
            "a conversion of an array to a Python number", "Use NumPy's functions, not math's."
        )

    __float__ = __int__ = __index__ = __complex__ = __round__ = __contains__ = _as_number


def _in_place(name: str) -> Any:
    def method(self: Tracer, other: Any) -> Any:
        # NumPy's scalars are immutable, so `total += 1` makes a new one.
        if self._is_scalar:
            return NotImplemented
        return getattr(NDArrayOperatorsMixin, name)(self, other)

    return method


for _name in (*BINARY_OPERATORS, "matmul"):
    setattr(Tracer, f"__i{_name}__", _in_place(f"__i{_name}__"))
share(Tracer)


def _is_tensor(kind: type) -> bool:
    return kind is not Tracer and is_traced(kind)


def handles(*functions: Any) -> Callable[[Any], Any]:
    """Register what traces these NumPy functions. It takes the trace, and then their arguments."""

    def register(handler: Any) -> Any:
        Tracer.handlers.update(dict.fromkeys(functions, handler))
        return handler

    return register


def layout_like(view: View, order: str | None) -> View:
    """The layout of a copy in NumPy's order "C", "F", "A" or "K"."""
    order, backwards = (order or "K").upper(), range(len(view.shape))[::-1]
    if order == "A":
        order = "F" if View.dense(view.shape, backwards).strides == view.strides else "C"
    return View.dense(view.shape, {"C": None, "F": backwards, "K": view.order}[order])


def computed(
    trace: Trace, value: Node, layout: View = NO_AXES, may_be_scalar: bool = True
) -> Tracer:
    """A new array."""
    storage = TracedStorage(trace, value.dtype, layout, layout.size)
    storage.contents = value
    return Tracer(storage, layout, is_scalar=may_be_scalar and not layout.shape)


def uninitialised(trace: Trace, dtype: DType, layout: View) -> Tracer:
    return Tracer(TracedStorage(trace, dtype, layout, layout.size), layout)


def seen(array: Tracer, view: View, *, is_writable: bool = True) -> Tracer:
    """Another view of an array's memory."""
    if array._is_scalar:
        array = computed(array._trace, array._storage.read(array._view))
    return Tracer(array._storage, view, is_writable=is_writable and array._is_writable)


def as_operand(trace: Trace, value: Any) -> Any:
    """A `Tracer`, a `Scalar` or a number."""
    if _is_tensor(type(value)):
        value = value._array
    if type(value) in (Tracer, Scalar):
        if value._trace is not trace:
            raise untraceable("a value from another call of a jitted function", "Pass it in.")
        return value
    if isinstance(value, NUMBERS):
        return value if type(value) in NUMBERS else np.asarray(value)[()]
    if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap, Constant):
        raise untraceable(f"a {type(value).__name__}", "Use a plain array.")
    array = np.asarray(concrete(value))
    dtype = supported(array.dtype)
    if not array.ndim:
        return array[()]
    native = array.astype(dtype, copy=False)
    if node := as_band(trace.graph, native) or as_progression(trace.graph, native):
        known = computed(trace, node, View.dense(node.shape)).reshape(array.shape)
        return seen(known, known._view, is_writable=False)
    # The kernels run later, and by then the function may have changed the array.
    storage = trace.input(
        constant(array) if snapshot_of(array) else np.array(array, dtype, order="K")
    )
    return Tracer(storage, storage.whole, is_writable=False)


def as_array(trace: Trace, value: Any) -> Tracer:
    value = as_operand(trace, value)
    if type(value) is Tracer:
        return value
    return computed(trace, node_of(trace, value, supported(value.__class__)))


def type_of(operand: Any) -> Any:
    """A dtype, or the type of a Python number, which takes the precision of what it meets."""
    if type(operand) is Tracer:
        return operand.dtype
    return (
        operand.__class__
        if operand.__class__ in (int, float, complex)
        else supported(operand.__class__)
    )


def result_type(operands: Sequence[Any]) -> DType:
    return supported(promoted(map(type_of, operands)))


def view_of(operand: Any) -> View:
    return operand._view if type(operand) is Tracer else NO_AXES


def node_of(trace: Trace, value: Any, dtype: DType) -> Node:
    """What an array or a number holds now, converted to `dtype`."""
    value, graph = as_operand(trace, value), trace.graph
    if type(value) is Tracer:
        return graph.cast(value._storage.read(value._view), dtype)
    if type(value) is Scalar:
        is_plain = value.__class__ is float and dtype.kind == "f"
        slot = value._slot if is_plain else trace.compute(dtype.type, value._slot)
        return graph.tape(dtype, slot)
    is_size = type(value) is int and value in trace.lengths_read
    return graph.constant(dtype.type(value), is_size=is_size)


def assign(target: Any, value: Any) -> None:
    """`target[...] = value`."""
    if type(target) is not Tracer or target._is_scalar:
        raise untraceable(
            "writing to an array that is not an argument",
            "Pass it as an argument, or make it with np.empty_like.",
        )
    if not target._is_writable:
        raise ValueError("assignment destination is read-only")
    trace, shape = target._trace, target._view.shape
    value = as_operand(trace, value)
    if type(value) is Tracer:
        # `x[1:] += 1` ends by assigning the slice to itself.
        if value._storage is target._storage and value._view == target._view:
            return
        while value.ndim > len(shape) and value._view.shape[0] == 1:
            value = value[0]
    given = view_of(value).shape
    fits = all(n == 1 or are_equal(n, m) for n, m in zip(given[::-1], shape[::-1]))
    if len(given) > len(shape) or not fits:
        raise ValueError(f"could not broadcast input array from shape {given} into shape {shape}")
    target._storage.write(target._view, node_of(trace, value, target.dtype))
