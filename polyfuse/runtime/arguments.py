"""A kernel's arguments as it declares them, and the values that a caller may pass for them."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Any

import numpy as np
from constantdict import constantdict

from polyfuse.adapter import ValueArg
from polyfuse.analysis.sizes import default_sizes, evaluate
from polyfuse.errors import ArgumentError, first_line, unknown_name
from polyfuse.frontend.array_layouts import separate_parts
from polyfuse.frontend.records import FieldOf, packed
from polyfuse.ir.dtypes import NUMPY_NUMBERS, is_supported, kind_of
from polyfuse.ir.expressions import Expr, free_names
from polyfuse.ir.instructions import written_names
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import integer_arguments
from polyfuse.runtime.cuda.arrays import as_cuda_array, has_cuda_interface
from polyfuse.runtime.device_arrays import DeviceArray, on_host
from polyfuse.runtime.layouts import dense_strides
from polyfuse.runtime.tensors import detached, host_array

PYTHON_SCALARS: frozenset[Any] = frozenset([bool, int, float, complex])
_KIND_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}
_DLPACK_CPU = 1


@dataclass(frozen=True)
class Argument:
    name: str
    dtype: np.dtype[Any] | None
    is_array: bool = False
    shape: tuple[Expr, ...] = ()
    strides: tuple[Expr, ...] | None = None
    offset: Expr = 0
    is_output: bool = False
    is_input: bool = True

    @property
    def has_offset(self) -> bool:
        return self.offset != 0

    def strides_at(self, shape: Sequence[int], sizes: Mapping[str, int]) -> tuple[int, ...]:
        if self.strides is None:
            return dense_strides(shape)
        return tuple(evaluate(stride, sizes) for stride in self.strides)


class _WithFields(tuple[str, ...]):
    """The names of outputs, of which some are the fields of vectors or structs."""

    parts: Mapping[str, Any]


class Parameters:
    """A kernel's declarations. Reading them takes no analysis, so a warm start can afford it."""

    parts: Mapping[str, Any] = constantdict()

    def __init__(self, kernel: Kernel) -> None:
        entry = kernel.entry
        written = set().union(*map(written_names, entry.instructions))
        self.by_name = {arg.name: _describe(arg, arg.name in written) for arg in entry.args}
        self.arrays = {name: arg for name, arg in self.by_name.items() if arg.is_array}
        self.outputs = tuple(name for name, arg in self.arrays.items() if arg.is_output)
        in_strides = free_names(tuple(arg.strides or () for arg in self.arrays.values()))
        self.sizes = integer_arguments(entry) | in_strides
        self.parts = separate_parts(entry)
        if any(isinstance(self.parts.get(name), FieldOf) for name in self.outputs):
            self.outputs = _WithFields(self.outputs)
            self.outputs.parts = self.parts
        self.default_sizes = default_sizes(entry)
        self.strides_only = in_strides - free_names(tuple(a.shape for a in self.arrays.values()))

    def accept(self, name: str, value: Any) -> Any:
        """The value as a NumPy array, a device array, or a Python or NumPy scalar."""
        if name not in self.by_name:
            raise ArgumentError(unknown_name("argument", name, self.by_name))
        argument = self.by_name[name]
        return as_array(argument, value) if argument.is_array else _as_scalar(argument, value)

    def type_of(self, name: str, value: Any) -> Any:
        """The dtype of an accepted value, or the type of a Python scalar."""
        declared = self.by_name[name].dtype
        dtype = np.dtype(getattr(value, "dtype", type(value)))
        if not is_supported(dtype):
            if dtype.names:
                raise ArgumentError(f"{name!r} has fields, so declare its dtype with add_dtypes.")
            raise ArgumentError(f"{name!r} has dtype {dtype}, which OpenCL lacks. Convert it.")
        dtype = dtype.newbyteorder("=")
        if declared is None:
            return type(value) if type(value) in PYTHON_SCALARS else dtype
        if name in self.arrays and dtype != declared:
            raise ArgumentError(f"{name!r} has dtype {dtype}, but the kernel declares {declared}.")
        _require_kind(name, dtype, declared)
        return declared


def _describe(arg: Any, is_output: bool) -> Argument:
    dtype = getattr(arg.dtype, "numpy_dtype", None)
    dtype = None if dtype is None else dtype.newbyteorder("=")
    if isinstance(arg, ValueArg):
        return Argument(arg.name, dtype)
    strides = None if arg.dim_tags is None else tuple(tag.stride for tag in arg.dim_tags)
    is_input = arg.is_input is not False or not is_output
    return Argument(arg.name, dtype, True, arg.shape, strides, arg.offset, is_output, is_input)


def _require_kind(name: str, dtype: np.dtype[Any], declared: np.dtype[Any]) -> None:
    if _KIND_RANKS.get(kind_of(dtype), len(_KIND_RANKS)) > _KIND_RANKS.get(kind_of(declared), -1):
        raise ArgumentError(f"{name!r} must be {declared}, but it is {dtype}.")


def _as_scalar(argument: Argument, value: Any) -> Any:
    if type(value) in PYTHON_SCALARS or isinstance(value, NUMPY_NUMBERS):
        return value
    for kind in PYTHON_SCALARS:
        if isinstance(value, kind):
            return kind(value)
    if offers_memory(value) and not isinstance(value, np.ndarray):
        value = from_dlpack(argument.name, value)
    if isinstance(value, DeviceArray) and value.shape == ():
        value = on_host(value)
    if isinstance(value, np.ndarray) and value.shape == () and is_supported(value.dtype):
        return value[()]
    shape = getattr(value, "shape", ())
    given = f"an array of shape {shape}" if shape else repr(value)[:60]
    raise ArgumentError(f"{argument.name!r} must be a number, not {given}.")


def as_array(argument: Argument, value: Any) -> Any:
    name = argument.name
    if isinstance(value, DeviceArray):
        return value
    if isinstance(value, np.ndarray):
        if hasattr(value, "mask"):
            raise ArgumentError(f"{name!r} is a masked array. Pass {name}.filled(...).")
        return np.asarray(value)
    if offers_memory(value):
        return from_dlpack(name, value)
    if argument.is_output:
        raise ArgumentError(
            f"{name!r} is written in place, so it must be an array, not a {type(value).__name__}."
        )
    try:
        array = np.asarray(value)
        has_own_dtype = hasattr(value, "dtype")
        if argument.dtype is None or has_own_dtype:
            return array
        if array.size:
            _require_kind(name, array.dtype, argument.dtype)
        return np.asarray(value, argument.dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise ArgumentError(f"Can't make an array of {name!r}: {first_line(error)}") from error


def offers_memory(value: Any) -> bool:
    """Whether it is an array that offers its memory, as `from_dlpack` needs."""
    return not isinstance(value, type) and (
        hasattr(value, "__dlpack__") or has_cuda_interface(value)
    )


def from_dlpack(name: str, tensor: Any) -> Any:
    """A NumPy array or a `CudaArray` in the memory of another library's array.

    Autograd sees nothing that is done with it, so the caller must answer for the gradients.
    """
    tensor = detached(tensor)
    if (on_gpu := as_cuda_array(name, tensor)) is not None:
        return on_gpu
    try:
        if tensor.__dlpack_device__()[0] != _DLPACK_CPU:
            raise ArgumentError(
                f"{name!r} is not in host memory. Move it to the CPU or, if it is on a CUDA "
                f"GPU, pass cupy.from_dlpack({name})."
            )
        # PyTorch negates some views lazily, and would export the memory without the sign.
        if getattr(tensor, "is_neg", bool)():
            raise ArgumentError(f"{name!r} is a negated view. Pass {name}.resolve_neg().")
        return host_array(tensor)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"Can't use the tensor {name!r}: {first_line(error)}") from error


def named_outputs(names: tuple[str, ...], values: Sequence[Any]) -> Any:
    if isinstance(names, _WithFields):
        whole = packed(names.parts, dict(zip(names, values)))
        names, values = tuple(whole), tuple(whole.values())
        if len(values) == 1:
            return values[0]
    return tuple.__new__(_outputs_type(names), values)


@lru_cache(maxsize=256)
def _outputs_type(names: tuple[str, ...]) -> Any:
    """A named tuple type. `namedtuple` alone refuses keywords and leading underscores."""

    def spell(outputs: Any) -> str:
        return f"Outputs({', '.join(f'{n}={value!r}' for n, value in zip(names, outputs))})"

    members = {
        **{name: property(itemgetter(position)) for position, name in enumerate(names)},
        "__slots__": (),
        "_fields": names,
        "__repr__": spell,
        "__reduce__": lambda outputs: (named_outputs, (names, tuple(outputs))),
    }
    return type("Outputs", (namedtuple("Outputs", names, rename=True),), members)
