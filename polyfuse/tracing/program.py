"""The launches of a traced call, with the memory that they use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array as DeviceArray

from polyfuse.errors import ArgumentError, DeviceError, first_line
from polyfuse.runtime.devices import Device
from polyfuse.runtime.execution import launch
from polyfuse.runtime.launches import require_allocation
from polyfuse.runtime.layouts import Placement, dense_strides, overlaps_itself, spanned_memory
from polyfuse.runtime.transfers import NewOutput, host_buffer, scratch_buffer, update_host
from polyfuse.tracing.compiler import Launch
from polyfuse.tracing.graph import Node
from polyfuse.tracing.recording import Recording
from polyfuse.tracing.views import View


def _placement(view: View) -> Placement:
    place = Placement(*view)
    dense = dense_strides(view.shape)
    return Placement(view.shape, dense) if place.has_strides(dense) else place


class Program:
    """Buffers go by the numbers of their nodes."""

    def __init__(self, recording: Recording, launches: Sequence[Launch], device: Device) -> None:
        trace, self.device = recording.trace, device
        self.variants = tuple(each.launcher.variant for each in launches)
        last_use = {node: each for each in launches for node in each.buffers.values()}
        for node in (*last_use, *recording.outputs):
            name = recording.names.get(node, "an intermediate result")
            require_allocation(device, name, node.layout.size * node.dtype.itemsize)
        for position in trace.written:
            if overlaps_itself(trace.arrays[position]):
                raise ArgumentError(
                    "The function writes to an array whose elements share memory. Pass a copy."
                )
        self._on_host: list[tuple[int, int, bool, int | None]] = []
        self._on_device: list[tuple[int, int, bool]] = []
        for node in (node for node in last_use if node.kind == "input"):
            array, is_written = trace.arrays[node.detail], node.detail in trace.written
            if isinstance(array, DeviceArray):
                self._on_device.append((node.number, node.detail, is_written))
            else:
                span = None if array.flags.forc else node.layout.size
                self._on_host.append((node.number, node.detail, is_written, span))
        self._returns_on_device = any(isinstance(array, DeviceArray) for array in trace.arrays)
        self._waits = bool(self._on_host) or not self._returns_on_device
        self._outputs = [
            (node.number, NewOutput("result", node.dtype, _placement(view), zeroed=False))
            for node, view in recording.outputs.items()
        ]
        self._steps = []
        allocated = {node for node in last_use if node.kind == "input"} | recording.outputs.keys()
        for each in launches:
            used = set(each.buffers.values())
            new = [(node.number, _bytes(node)) for node in used - allocated]
            allocated |= used
            spent = [
                node.number
                for node in used - recording.outputs.keys()
                if last_use[node] is each and node.kind != "input"
            ]
            names = [(name, node.number) for name, node in each.buffers.items()]
            self._steps.append((each.launcher, names, each.constants, each.slots, new, spent))

    def run(self, arrays: Sequence[Any], scalars: Sequence[Any]) -> dict[int, Any]:
        """The new arrays. `scalars` are the values on the tape."""
        device, waits = self.device, self._waits
        buffers, results = {}, {}
        events: list[Any] = []
        try:
            for number, position, is_written, span in self._on_host:
                buffers[number] = host_buffer(device, arrays[position], is_written, span)
            for number, position, _ in self._on_device:
                buffers[number] = arrays[position].base_data
                events += arrays[position].events
            for number, output in self._outputs:
                results[number], buffers[number] = (
                    output.on_device(device, events)
                    if self._returns_on_device
                    else output.on_host(device)
                )
            for launcher, names, constants, slots, new, spent in self._steps:
                for number, size in new:
                    buffers[number] = scratch_buffer(device, size, call_waits=waits)
                values = constants
                if slots:
                    values = {**constants, **{name: scalars[slot] for name, slot in slots.items()}}
                own = {name: buffers[number] for name, number in names}
                events = launch(launcher, own, values, events, waits)
                for number in spent:
                    del buffers[number]
            if self._returns_on_device or not device.works_in_host_memory:
                self._publish(arrays, results, buffers, events)
        except cl.Error as error:
            raise DeviceError(f"{device.name!r} can't run a kernel: {first_line(error)}") from error
        return results

    def _publish(
        self, arrays: Sequence[Any], results: dict[int, Any], buffers: Any, events: list[Any]
    ) -> None:
        """Make what the kernels wrote visible to NumPy, and to PyOpenCL's own operations."""
        device = self.device
        device.queue.flush()
        inputs = [*(each[:3] for each in self._on_host), *self._on_device]
        written = {number: arrays[position] for number, position, is_out in inputs if is_out}
        for number, array in (written | results).items():
            if isinstance(array, DeviceArray):
                for event in (event for event in events if event not in array.events):
                    array.add_event(event)
            elif not device.works_in_host_memory:
                update_host(device, buffers[number], events)


def _bytes(node: Node) -> int:
    return node.layout.size * node.dtype.itemsize


def view_into(array: Any, view: View) -> Any:
    """A view of the memory that an array lies in."""
    size, strides = array.dtype.itemsize, [stride * array.dtype.itemsize for stride in view.strides]
    if isinstance(array, DeviceArray):
        place = {"strides": strides, "data": array.base_data, "offset": view.offset * size}
        return DeviceArray(array.queue, view.shape, array.dtype, events=array.events, **place)
    if not view.size:
        return np.empty(view.shape, array.dtype)
    memory = spanned_memory(np.atleast_1d(array), Placement.of(array).span)
    return np.ndarray(view.shape, array.dtype, memory, view.offset * size, strides)
