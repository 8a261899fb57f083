"""The CUDA arrays of CuPy, PyTorch and others, seen alike. Nothing is imported until one is met."""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from polyfuse.errors import ArgumentError, PolyfuseError, first_line
from polyfuse.extras import require
from polyfuse.ir.dtypes import as_dtype
from polyfuse.runtime.memory import Array

_LARGEST_ITEM = 16
_INTERFACE = "__cuda_array_interface__"
_TORCH_DTYPES = frozenset(np.dtype(code).name for code in "?bhiqBHIQefdFD") | {"bfloat16"}


@dataclass(frozen=True, eq=False)
class CudaBuffer:
    pointer: int
    size: int
    owner: Any
    """The library's object that keeps the memory alive."""
    host: Array | None = None
    """The NumPy array that it stands for."""


@dataclass(frozen=True, eq=False)
class CudaArray:
    """An array on a GPU, with those attributes of a PyOpenCL array that the runtime reads."""

    context: int
    """The GPU's number."""
    queue: ArrayLibrary
    """The library whose current stream orders the work on it."""
    base_data: CudaBuffer
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def events(self) -> list[Any]:
        """None: a stream runs its work in order."""
        return []


class ArrayLibrary(ABC):
    """A library of GPU arrays. Each has its own memory pool, and its own current stream."""

    name: str
    is_unknown = False
    """Whether all that is known of it is what its arrays say of themselves."""
    is_read_only = False

    @abstractmethod
    def wrap(self, name: str, array: Any) -> CudaArray: ...

    @abstractmethod
    def unwrap(self, array: CudaArray) -> Any: ...

    @abstractmethod
    def allocate(self, gpu: int, size: int) -> CudaBuffer: ...

    @abstractmethod
    def stream(self, gpu: int) -> int:
        """The handle of the current stream."""

    def _array(
        self, name: str, owner: Any, gpu: int, pointer: int, dtype: Any, shape: Any, strides: Any
    ) -> CudaArray:
        shape, strides = tuple(shape), tuple(strides)
        if 0 in shape:
            return CudaArray(gpu, self, CudaBuffer(0, 0, owner), shape, dtype, strides, 0)
        if pointer % dtype.itemsize:
            raise ArgumentError(f"The device array {name!r} is misaligned. Pass a copy.")
        reaches = [stride * (length - 1) for length, stride in zip(shape, strides)]
        offset = -sum(reach for reach in reaches if reach < 0)
        buffer = CudaBuffer(pointer - offset, sum(map(abs, reaches)) + dtype.itemsize, owner)
        return CudaArray(gpu, self, buffer, shape, dtype, strides, offset)


class _CuPy(ArrayLibrary):
    name = "CuPy"

    def wrap(self, name: str, array: Any) -> CudaArray:
        data = array.data
        return self._array(
            name, array, data.device_id, data.ptr, array.dtype, array.shape, array.strides
        )

    def unwrap(self, array: CudaArray) -> Any:
        cupy, start = import_module("cupy"), self._memory(array)
        if array.size:
            start += array.base_data.pointer + array.offset - start.ptr
        return cupy.ndarray(array.shape, array.dtype, start, array.strides if array.size else None)

    def _memory(self, array: CudaArray) -> Any:
        """A CuPy pointer that keeps the array's memory alive."""
        owner = array.base_data.owner
        return owner.data if isinstance(owner, import_module("cupy").ndarray) else owner

    def allocate(self, gpu: int, size: int) -> CudaBuffer:
        cuda = import_module("cupy").cuda
        with cuda.Device(gpu):
            memory = cuda.alloc(size)
        return CudaBuffer(memory.ptr, size, memory)

    def stream(self, gpu: int) -> int:
        return import_module("cupy").cuda.get_current_stream(gpu).ptr


class _Unknown(_CuPy):
    """Any library whose arrays have the CUDA array interface. Results are CuPy's."""

    is_unknown = True

    def __init__(self, is_read_only: bool) -> None:
        self.is_read_only = is_read_only

    def wrap(self, name: str, array: Any) -> CudaArray:
        cuda = require("cupy", extra="cuda", purpose=f"The CUDA array {name!r}").cuda
        interface = getattr(array, _INTERFACE)
        if interface.get("mask") is not None:
            raise ArgumentError(f"{name!r} is a masked array. Pass one without a mask.")
        shape, dtype = interface["shape"], np.dtype(interface["typestr"])
        if dtype.kind not in "biufc":
            raise ArgumentError(f"{name!r} has dtype {dtype}, which is no number. Convert it.")
        dense = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        pointer, runtime = interface["data"][0], cuda.runtime
        gpu = runtime.getDevice() if 0 in shape else runtime.pointerGetAttributes(pointer).device
        if gpu < 0:
            raise ArgumentError(
                f"{name!r} says that it is a CUDA array, but no GPU has its memory."
            )
        if interface.get("stream") is not None:
            with cuda.Device(gpu):
                runtime.streamSynchronize(interface["stream"])
        return self._array(
            name, array, gpu, pointer, dtype, shape, interface.get("strides") or dense
        )

    def _memory(self, array: CudaArray) -> Any:
        cuda, buffer = import_module("cupy").cuda, array.base_data
        memory = cuda.UnownedMemory(buffer.pointer, buffer.size, buffer.owner, array.context)
        return cuda.MemoryPointer(memory, 0)


class _PyTorch(ArrayLibrary):
    name = "PyTorch"

    def wrap(self, name: str, array: Any) -> CudaArray:
        # These are applied lazily, so the memory holds other values.
        if array.is_conj() or array.is_neg():
            raise ArgumentError(
                f"{name!r} is a conjugated or negated view. Pass "
                f"{name}.resolve_conj().resolve_neg()."
            )
        kind = str(array.dtype).removeprefix("torch.")
        if kind not in _TORCH_DTYPES or str(array.layout) != "torch.strided":
            raise ArgumentError(
                f"{name!r} must be a dense tensor of a type that NumPy has, and it is "
                f"{array.layout}, {array.dtype}. Convert it."
            )
        dtype = as_dtype(kind)
        strides = tuple(stride * dtype.itemsize for stride in array.stride())
        gpu = array.device.index
        return self._array(name, array, gpu, array.data_ptr(), dtype, array.shape, strides)

    def unwrap(self, array: CudaArray) -> Any:
        torch, owner, size = import_module("torch"), array.base_data.owner, array.dtype.itemsize
        dtype = getattr(torch, array.dtype.name)
        if not array.size:
            return torch.empty(array.shape, dtype=dtype, device=owner.device)
        # A tensor has no negative strides.
        backwards = [axis for axis, stride in enumerate(array.strides) if stride < 0]
        lowest = array.base_data.pointer + array.offset
        lowest += sum(array.strides[axis] * (array.shape[axis] - 1) for axis in backwards)
        typed = owner.view(dtype)
        offset = typed.storage_offset() + (lowest - typed.data_ptr()) // size
        tensor = typed.as_strided(array.shape, [abs(s) // size for s in array.strides], offset)
        return tensor.flip(backwards) if backwards else tensor

    def allocate(self, gpu: int, size: int) -> CudaBuffer:
        torch = import_module("torch")
        # Bytes can be viewed as another type only if they make a whole number of them.
        padded = -(-size // _LARGEST_ITEM) * _LARGEST_ITEM
        memory = torch.empty(padded, dtype=torch.uint8, device=f"cuda:{gpu}")
        return CudaBuffer(memory.data_ptr(), size, memory)

    def stream(self, gpu: int) -> int:
        return import_module("torch").cuda.current_stream(gpu).cuda_stream


CUPY, PYTORCH = _CuPy(), _PyTorch()
_READ_ONLY, _WRITABLE = _Unknown(is_read_only=True), _Unknown(is_read_only=False)


def as_cuda_array(name: str, value: Any) -> CudaArray | None:
    """None unless `value` is an array on a CUDA GPU."""
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    if cupy and isinstance(value, cupy.ndarray):
        return CUPY.wrap(name, value)
    if torch and isinstance(value, torch.Tensor):
        return PYTORCH.wrap(name, value) if value.is_cuda else None
    try:
        if (interface := getattr(value, _INTERFACE, None)) is None:
            return None
        return (_READ_ONLY if interface["data"][1] else _WRITABLE).wrap(name, value)
    except PolyfuseError:
        raise
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"Can't use the {_INTERFACE} of {name!r}: {type(error).__name__}: {first_line(error)}"
        ) from error


def has_cuda_interface(value: Any) -> bool:
    """It doesn't evaluate the property, which may wait for a GPU, or raise."""
    return hasattr(type(value), _INTERFACE) or _INTERFACE in getattr(value, "__dict__", ())
