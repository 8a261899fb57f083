"""Making buffers of arrays, and getting their contents back."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array as DeviceArray

from polyfuse.runtime import memory
from polyfuse.runtime.devices import Device
from polyfuse.runtime.layouts import Placement, dense_strides, spanned_memory
from polyfuse.runtime.memory import Array

_READ = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
_WRITE = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
# Room for the widest vector.
_DUMMY_BYTES = 256


def device_buffer(device: Device, size: int) -> Any:
    """Uninitialised memory. OpenCL has no empty buffers, so an empty array gets a small one."""
    return cl.Buffer(device.context, cl.mem_flags.READ_WRITE, size or _DUMMY_BYTES)


def host_buffer(device: Device, array: Array, is_written: bool, span: int | None = None) -> Any:
    """A buffer over the array's own memory. An array that is not contiguous needs its span."""
    if span == 0:
        return device_buffer(device, 0)
    flat = array if span is None else spanned_memory(array, span)
    return cl.Buffer(device.context, _WRITE if is_written else _READ, 0, flat)


def scratch_buffer(device: Device, size: int, *, call_waits: bool) -> Any:
    if call_waits and size >= memory.LARGE_BYTES and device.works_in_host_memory:
        return host_buffer(device, memory.large_block(size), True)
    return device_buffer(device, size)


def update_host(device: Device, buffer: Any, wait_for: list[Any]) -> None:
    """Make what the device wrote to a host buffer visible. Mapping it is OpenCL's way to ask."""
    mapped, _ = cl.enqueue_map_buffer(
        device.queue, buffer, cl.map_flags.READ, 0, (buffer.size,), np.uint8, wait_for=wait_for
    )
    mapped.base.release(device.queue).wait()


class NewOutput:
    """An output that each call allocates."""

    def __init__(self, name: str, dtype: np.dtype[Any], placement: Placement, zeroed: bool) -> None:
        self.name, self._dtype, self._shape = name, dtype, placement.shape
        self._span, self._offset = placement.span, placement.offset * dtype.itemsize
        self._strides = tuple(stride * dtype.itemsize for stride in placement.strides)
        self._zeroed = zeroed
        is_dense = placement.has_strides(dense_strides(self._shape))
        is_small = self._span * dtype.itemsize < memory.LARGE_BYTES
        self._is_plain = is_dense and is_small and not zeroed and self._span > 0

    def on_host(self, device: Device) -> tuple[Array, Any]:
        """The array and its buffer."""
        if self._is_plain:
            array = np.empty(self._shape, self._dtype)
            return array, cl.Buffer(device.context, _WRITE, 0, array)
        if self._span == 0:
            return np.empty(self._shape, self._dtype), device_buffer(device, 0)
        flat = memory.allocate(self._span, self._dtype, zeroed=self._zeroed)
        array = np.ndarray(self._shape, self._dtype, flat, self._offset, self._strides)
        return array, host_buffer(device, flat, True)

    def on_device(self, device: Device, wait_for: list[Any]) -> tuple[Any, Any]:
        """The array and its buffer. Any event that the kernel must wait for joins `wait_for`."""
        size = self._span * self._dtype.itemsize
        buffer = device_buffer(device, size)
        if size == 0:
            return DeviceArray(device.queue, self._shape, self._dtype), buffer
        if self._zeroed:
            wait_for.append(cl.enqueue_fill_buffer(device.queue, buffer, np.uint8(0), 0, size))
        array = _device_view(device, buffer, self._shape, self._dtype, self._strides, self._offset)
        return array, buffer


def _device_view(
    device: Device, buffer: Any, shape: Any, dtype: Any, strides: Any, offset: int
) -> Any:
    return DeviceArray(device.queue, shape, dtype, strides=strides, data=buffer, offset=offset)


def private_copy(device: Device, array: Any) -> Any:
    """A copy that the device can use in place, whatever the original's alignment or byte order."""
    if isinstance(array, np.ndarray):
        return np.array(array, array.dtype.newbyteorder("="), order="K")
    if math.prod(array.shape) == 0:
        return array
    # The whole span is copied, so the strides stay.
    start, size = _byte_span(array)
    buffer = device_buffer(device, size)
    copy = _device_view(
        device, buffer, array.shape, array.dtype, array.strides, array.offset - start
    )
    copy.add_event(_copy_bytes(device, buffer, 0, array.base_data, start, size, array.events))
    return copy


def copy_back(device: Device, original: Any, copy: Any) -> None:
    if isinstance(original, np.ndarray):
        original[...] = copy
    elif copy is not original:
        start, size = _byte_span(original)
        event = _copy_bytes(device, original.base_data, start, copy.base_data, 0, size, copy.events)
        original.add_event(event)


def _byte_span(array: Any) -> tuple[int, int]:
    """Where a device array's memory starts in its buffer, and its length."""
    placement = Placement.of(array)
    tight, size = Placement.tight(placement.shape, placement.strides), array.dtype.itemsize
    return (placement.offset - tight.offset) * size, tight.span * size


def _copy_bytes(
    device: Device, target: Any, to: int, source: Any, start: int, size: int, wait_for: Any
) -> Any:
    return cl.enqueue_copy(
        device.queue,
        _as_buffer(device, target),
        _as_buffer(device, source),
        byte_count=size,
        src_offset=start,
        dst_offset=to,
        wait_for=wait_for,
    )


def _as_buffer(device: Device, data: Any) -> Any:
    return data.as_buffer(device.context) if isinstance(data, cl.SVMPointer) else data
