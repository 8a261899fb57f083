"""Running a program at given shapes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from polyfuse.errors import DeviceError, first_line
from polyfuse.program.batches import Batch, in_batches
from polyfuse.program.observing import OBSERVER
from polyfuse.program.steps import LaunchStep, ProgramStep, RecordedCalls, Run
from polyfuse.runtime.backend import Device
from polyfuse.runtime.device_arrays import DeviceArray
from polyfuse.runtime.host.commands import ARGUMENT, Address, CommandBuffer
from polyfuse.runtime.host.device import HostDevice
from polyfuse.runtime.transfers import (
    MergedOutput,
    NewOutput,
    device_buffer,
    host_buffer,
    output_buffer,
    scratch_buffer,
)
from polyfuse.runtime.variants import Variant


class HostArray(NamedTuple):
    buffer: int
    device: Device
    name: str
    is_written: bool
    is_merged: bool
    """Whether it is written only in part."""
    span: int | None
    """None if it is contiguous."""
    start: int
    """The distance in bytes from its first element to its lowest address."""


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """How to run every call of a program that looks like a given one. Buffers go by number."""

    arguments: Sequence[str]
    steps: Sequence[ProgramStep]
    devices: Sequence[Device]
    buffer_count: int
    host_arrays: Sequence[HostArray]
    device_arrays: Sequence[tuple[int, Device, str]]
    new_outputs: Sequence[tuple[int, Device, NewOutput]]
    scratch: Mapping[int, tuple[Device, int]]
    written: Sequence[tuple[int, Device, str]]
    returns_on_device: bool
    may_overlap: Sequence[tuple[str, str]]
    """Pairs of supplied arrays, of which the first is written."""
    at_risk: Sequence[str]
    """The supplied outputs that a failed index check would leave half written."""
    late_scalars: Sequence[LaunchStep]
    """The steps that might refuse a scalar after a supplied output was written."""

    @cached_property
    def device(self) -> Device:
        """The one that is hardest on host arrays."""
        return min(self.devices, key=lambda device: device.works_in_host_memory)

    @cached_property
    def variants(self) -> tuple[Variant, ...]:
        """The distinct ones, those that pack and unpack included."""
        return tuple(dict.fromkeys(step.launcher.variant for step in self.steps if step.launcher))

    @property
    def scratch_bytes(self) -> int:
        """The memory for intermediates and for the kernels' temporaries, on all devices."""
        return sum(size for _, size in self.scratch.values())

    @cached_property
    def _waits(self) -> bool:
        """Host memory is the caller's again after the call, so devices must be done with it."""
        return bool(self.host_arrays) or not self.returns_on_device

    @cached_property
    def _batches(self) -> Sequence[ProgramStep | Batch]:
        return list(in_batches(self.steps))

    @cached_property
    def _publishes(self) -> bool:
        return self.returns_on_device or not self.device.works_in_host_memory

    @cached_property
    def is_native(self) -> bool:
        """Whether a call can be one command buffer of the host."""
        launchers = (step.launcher for step in self.steps if step.launcher)
        is_on_host = all(isinstance(device, HostDevice) for device in self.devices)
        return is_on_host and all(launcher.fixed_steps is not None for launcher in launchers)

    def record(self, commands: CommandBuffer, slots: Mapping[str, int]) -> dict[str, int]:
        """Add a native call, whose arguments are in `slots`. Returns those of the new outputs."""
        made = {out.name: out.record(commands) for _, _, out in self.new_outputs}
        buffers = dict(zip(self.scratch, commands.scratch([n for _, n in self.scratch.values()])))
        buffers |= {x.buffer: Address(slots[x.name], x.start) for x in self.host_arrays}
        buffers |= {n: Address(made[out.name], -out.offset) for n, _, out in self.new_outputs}
        for step in self.steps:
            step.record(RecordedCalls(commands, slots, buffers))
        commands.run()
        return made

    @cached_property
    def _native(self) -> Callable[[dict[str, Any]], Any]:
        commands = CommandBuffer()
        slots = {name: commands.fetch(ARGUMENT, name) for name in self.arguments}
        for name, slot in self.record(commands, slots).items():
            commands.call(operator.setitem, ARGUMENT, commands.hold(name), slot)
        return commands.function()

    def __str__(self) -> str:
        numbers = {device: number for number, device in enumerate(self.devices)}
        legend = [f"device {number}: {device.name}" for device, number in numbers.items()]
        return "\n".join([*legend, *(f"[{numbers[step.device]}] {step}" for step in self.steps)])

    def __repr__(self) -> str:
        return f"<polyfuse plan of {len(self.steps)} steps>"


def execute(plan: Plan, arguments: dict[str, Any]) -> None:
    """Run the steps, and add the outputs that the plan allocates to `arguments`."""
    observer = OBSERVER.get()
    if plan.is_native and observer is None:
        plan._native(arguments)
        return
    buffers: list[Any] = [None] * plan.buffer_count
    events: dict[Device, list[Any]] = {}
    for device in plan.devices:
        device.require_usable()
        events[device] = []
    waits = plan._waits
    merged: list[MergedOutput] = []
    for late in plan.late_scalars:
        late.launcher.check_scalars(late.arguments(arguments))
    try:
        for number, device, name, is_written, is_merged, span, _ in plan.host_arrays:
            if is_merged:
                buffers[number] = output_buffer(device, arguments[name], span, merged)
            else:
                buffers[number] = host_buffer(device, arguments[name], is_written, span)
        for number, device, name in plan.device_arrays:
            array = arguments[name]
            buffers[number] = array.base_data if array.size else device_buffer(device, 0)
            events[device] += array.events
        for number, device, output in plan.new_outputs:
            arguments[output.name], buffers[number] = (
                output.on_device(device) if plan.returns_on_device else output.on_host(device)
            )
        for number, (device, size) in plan.scratch.items():
            buffers[number] = scratch_buffer(device, size, call_waits=waits)
        run = Run(arguments, buffers, events)
        if observer is None:
            for batch in plan._batches:
                batch.perform(run)
        else:
            for step in plan.steps:
                observer.perform(plan, step, run)
        if plan._publishes:
            _publish(plan, run)
            for each in merged:
                each.merge()
        if waits:
            for device, last in events.items():
                device.wait(last)
    except BaseException as error:
        # The arrays must not be freed under a running kernel.
        for device in plan.devices:
            with suppress(*device.errors):
                device.finish()
        if any(isinstance(error, device.errors) for device in plan.devices):
            names = " or ".join(repr(each.name) for each in plan.devices)
            raise DeviceError(f"{names} can't run the kernel: {first_line(error)}") from error
        raise


def _publish(plan: Plan, run: Run) -> None:
    """Make what the kernels wrote visible to NumPy, and to PyOpenCL's own operations."""
    for device in plan.devices:
        device.flush()
    for number, device, name in plan.written:
        array, events = run.values[name], run.events[device]
        if isinstance(array, DeviceArray):
            for event in (event for event in events if event not in array.events):
                array.add_event(event)
        elif array.size and not device.works_in_host_memory:
            device.update_host(run.buffers[number], events)
