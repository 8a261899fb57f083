"""Arrays in a device's memory: PyOpenCL's own, and the runtime's view of CUDA arrays."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pyopencl.array import Array as OpenCLArray

from polyfuse.runtime.cuda.arrays import CudaArray

DeviceArray = OpenCLArray | CudaArray


def view_of(array: Any, shape: Any, strides: Any, offset: int) -> Any:
    """Another array in the same buffer. The strides and the offset are in bytes."""
    if isinstance(array, CudaArray):
        return replace(array, shape=tuple(shape), strides=tuple(strides), offset=offset)
    place = {"strides": strides, "data": array.base_data, "offset": offset}
    return OpenCLArray(array.queue, shape, array.dtype, events=array.events, **place)


def for_caller(array: Any) -> Any:
    """A result, as an array of the library that the call's arrays came from."""
    return array.queue.unwrap(array) if type(array) is CudaArray else array
