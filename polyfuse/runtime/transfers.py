"""Making buffers of arrays, and getting their contents back."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from typing import Any, TypeVar

import numpy as np

from polyfuse.runtime import memory
from polyfuse.runtime.backend import Device, Rows
from polyfuse.runtime.host.commands import CommandBuffer
from polyfuse.runtime.layouts import Placement, dense_strides, overlap, spanned_memory, spans_meet
from polyfuse.runtime.memory import Array
from polyfuse.runtime.symbols import has_symbols, traced_value

# Room for the widest vector.
_DUMMY_BYTES = 256
_Key = TypeVar("_Key")


def device_buffer(device: Device, size: int) -> Any:
    """Uninitialised memory. OpenCL has no empty buffers, so an empty array gets a small one."""
    return device.allocate(size or _DUMMY_BYTES)


def host_buffer(device: Device, array: Array, is_written: bool, span: int | None = None) -> Any:
    """A buffer over the array's own memory. An array that is not contiguous needs its span."""
    if span == 0:
        return device_buffer(device, 0)
    return device.mirror(array if span is None else spanned_memory(array, span), is_written)


def scratch_buffer(device: Device, size: int, *, call_waits: bool) -> Any:
    if call_waits and size >= memory.LARGE_BYTES and device.works_in_host_memory:
        return host_buffer(device, memory.large_block(size), True)
    return device_buffer(device, size)


class MergedOutput:
    """A host array that a device with its own memory writes in part.

    Only what the device changed comes back. The rest, such as the gaps of a view, may be another
    thread's to write meanwhile.
    """

    def __init__(self, device: Device, array: Array, span: int | None) -> None:
        flat = array.reshape(-1, order="A") if span is None else spanned_memory(array, span)
        self._words = flat.view(f"u{min(array.itemsize, 8)}")
        self._before = self._words.copy()
        self._after = self._before.copy()
        self.buffer = device.mirror(self._after, True)

    def merge(self) -> None:
        """Call it after `update_host`."""
        np.copyto(self._words, self._after, where=self._after != self._before)


def output_buffer(
    device: Device, array: Array, span: int | None, merged: list[MergedOutput]
) -> Any:
    """`host_buffer` for an array that may be written in part. What needs merging joins `merged`."""
    if device.works_in_host_memory or span == 0:
        return host_buffer(device, array, True, span)
    merged.append(MergedOutput(device, array, span))
    return merged[-1].buffer


class NewOutput:
    """An output that each call allocates."""

    def __init__(self, name: str, dtype: np.dtype[Any], placement: Placement) -> None:
        self.name, self.dtype, self._shape = name, dtype, placement.shape
        self.placement = placement
        self._span, self.offset = placement.span, placement.offset * dtype.itemsize
        self._strides = tuple(stride * dtype.itemsize for stride in placement.strides)
        is_dense = placement.has_strides(dense_strides(self._shape))
        is_small = traced_value(self._span) * dtype.itemsize < memory.LARGE_BYTES
        self._is_plain = (is_dense and is_small) or self._span == 0

    def allocator(self) -> Callable[[], Array]:
        """A function that makes the array in host memory, uninitialised."""
        if self._is_plain:
            return partial(np.empty, self._shape, self.dtype)
        size = int(self._span) * self.dtype.itemsize
        return partial(memory.new_array, size, self._shape, self.dtype, self.offset, self._strides)

    def record(self, commands: CommandBuffer) -> int:
        """The slot of the array."""
        if not commands.has_sizes or not has_symbols(self._shape, self._strides):
            return commands.call(self.allocator())
        dtype, offset = self.dtype, int(self.offset)

        def allocate(layout: Any) -> Array:
            size, shape, strides = layout
            return memory.new_array(size, shape, dtype, offset, strides)

        layout = (self._span * dtype.itemsize, self._shape, self._strides)
        return commands.call(allocate, commands.sized(layout))

    def on_host(self, device: Device) -> tuple[Array, Any]:
        """The array and its buffer."""
        array = self.allocator()()
        if self._span == 0:
            return array, device_buffer(device, 0)
        return array, device.receiver(
            array if self._is_plain else spanned_memory(array, self._span)
        )

    def on_device(self, device: Device) -> tuple[Any, Any]:
        """The array and its buffer."""
        buffer = device_buffer(device, self._span * self.dtype.itemsize)
        return device.view(buffer, self._shape, self.dtype, self._strides, self.offset), buffer


def overlapping_arguments(
    device: Device,
    arrays: Any,
    pairs: Iterable[tuple[_Key, _Key]],
    require_copyable: Callable[[_Key, _Key], None],
) -> list[_Key]:
    """The keys of the arrays to copy before a call, because their memory meets a written one's.

    The first of each pair is written. `require_copyable` is given those that share an element, and
    raises if a copy can't stand for the second.
    """
    found = []
    for written, other in pairs:
        if not spans_meet(arrays[written], arrays[other]):
            continue
        if overlap(arrays[written], arrays[other]):
            require_copyable(written, other)
            found.append(other)
        elif isinstance(arrays[other], np.ndarray) and not device.works_in_host_memory:
            # A device with memory of its own would hold the shared span twice.
            found.append(other)
    return found


def private_copy(device: Device, array: Any) -> Any:
    """A copy that the device can use in place, whatever the original's alignment or byte order."""
    if isinstance(array, np.ndarray):
        return np.array(array, array.dtype.newbyteorder("="), order="K")
    if math.prod(array.shape) == 0:
        return array
    # The whole span is copied, so the strides stay.
    start, size = _byte_span(array)
    buffer = device_buffer(device, size)
    copy = device.view(buffer, array.shape, array.dtype, array.strides, array.offset - start)
    for event in device.copy(buffer, 0, array.base_data, start, size, array.events):
        copy.add_event(event)
    return copy


def copy_back(device: Device, original: Any, copy: Any) -> None:
    if isinstance(original, np.ndarray):
        original[...] = copy
    elif copy is not original:
        # The gaps of a view may have been written since the copy was made.
        first, events = _byte_span(original)[0], list(copy.events)
        for start, rows in _rows(original):
            ends = original.base_data, first + start, copy.base_data, start
            if rows.height > 1:
                events = device.copy_rows(*ends, rows, events)
            else:
                events = device.copy(*ends, rows.width, events)
        for event in events:
            original.add_event(event)
        device.flush()


def _rows(array: Any) -> Iterator[tuple[int, Rows]]:
    """Blocks that hold just the array's elements, each with its place in the array's span."""
    axes = sorted((abs(stride), n) for stride, n in zip(array.strides, array.shape) if n > 1)
    width = array.dtype.itemsize
    while axes and axes[0][0] == width:
        width *= axes.pop(0)[1]
    pitch, height = longest = max(axes, key=lambda axis: axis[1], default=(width, 1))
    others = (range(0, axis[0] * axis[1], axis[0]) for axis in axes if axis is not longest)
    for starts in product(*others):
        yield sum(starts), Rows(width, height, pitch)


def _byte_span(array: Any) -> tuple[int, int]:
    """Where a device array's memory starts in its buffer, and its length."""
    placement, size = Placement.of(array), array.dtype.itemsize
    return placement.start * size, (placement.span - placement.start) * size


def send(source: Device, buffer: Any, target: Device, to: Any, size: int, wait_for: Any) -> None:
    """Copy the start of a buffer to one on another device, through the host, and wait for it."""
    staging = memory.large_block(size)
    receiver = source.receiver(staging)
    source.update_host(receiver, source.copy(receiver, 0, buffer, 0, size, wait_for))
    mirror = target.mirror(staging, False)
    target.wait(target.copy(to, 0, mirror, 0, size, []))
