"""Arrays in a device's memory: PyOpenCL's own, and the runtime's view of CUDA arrays."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from pyopencl.array import Array as OpenCLArray

from polyfuse.frontend.records import fetched
from polyfuse.ir.dtypes import is_bfloat16
from polyfuse.runtime.cuda.arrays import CudaArray, as_cuda_array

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


def on_host(array: Any) -> Any:
    """A device array's values, as a NumPy array. Anything else stays as it is."""
    if isinstance(array, OpenCLArray):
        return fetched(array)
    array = as_cuda_array("an array", array) or array
    if not isinstance(array, CudaArray):
        return array
    if is_bfloat16(array.dtype):
        # PyTorch can't hand it to NumPy.
        return on_host(replace(array, dtype=np.dtype(np.int16))).view(array.dtype)
    own = for_caller(array)
    return own.cpu().numpy() if hasattr(own, "cpu") else own.get()
