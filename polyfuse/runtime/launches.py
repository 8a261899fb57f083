"""A variant's launches at given sizes: their grids, their arguments, and enqueueing them."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import Any, NoReturn

import numpy as np

from polyfuse.analysis.sizes import evaluate, evaluate_shape
from polyfuse.codegen.interface import DeviceParameter, Generated, HostLoop, Launch, launches_in
from polyfuse.errors import ArgumentError, DeviceError, IndexCheckError
from polyfuse.runtime.backend import GROUPS_PER_CORE, Device
from polyfuse.runtime.host.commands import STATUS as HOST_STATUS
from polyfuse.runtime.host.commands import Address, CommandBuffer
from polyfuse.runtime.host.device import record_launch
from polyfuse.runtime.layouts import Placement
from polyfuse.runtime.symbols import Size, traced_value
from polyfuse.runtime.transfers import host_buffer
from polyfuse.runtime.variants import Variant

STATUS = "<status>"
"""The name of the status buffer among a call's buffers."""
_MOST_STEPS_KEPT = 10_000


def require_allocation(device: Device, name: str, size: int) -> None:
    if size > device.max_allocation:
        raise DeviceError(
            f"{name!r} needs {size:,} bytes, but the largest buffer on {device.name!r} is "
            f"{device.max_allocation:,}. Call the kernel on slices."
        )


def require_fit(name: str, value: int, dtype: np.dtype[Any]) -> None:
    if dtype.kind in "iu" and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        raise ArgumentError(f"{name}={value} does not fit in {dtype}, the type it is used as.")


def pack(name: str, value: Any, dtype: np.dtype[Any]) -> bytes:
    """A scalar's bytes."""
    if dtype.kind in "iu":
        value = int(value)
        require_fit(name, value, dtype)
    try:
        with np.errstate(over="ignore"):
            return dtype.type(value).tobytes()
    except OverflowError as error:
        raise ArgumentError(f"{name!r} is too large for {dtype}.") from error


def _packer(name: str, dtype: np.dtype[Any]) -> Callable[[Any], bytes]:
    """`pack` for one argument, but ten times as fast for ordinary values."""
    if dtype.kind not in "iuf":
        return lambda value: pack(name, value, dtype)
    quickly = struct.Struct(dtype.char).pack

    def packer(value: Any) -> bytes:
        try:
            return quickly(value)
        except (struct.error, OverflowError, TypeError):
            return pack(name, value, dtype)

    return packer


class _Step:
    """One launch, with every argument that the sizes determine already packed."""

    def __init__(self, launcher: Launcher, launch: Launch, values: Mapping[str, int]) -> None:
        self._variant, self._name = launcher.variant, launch.function
        groups = evaluate_shape(launch.groups, values)
        self.group_size = evaluate_shape(launch.group_size, values)
        self.is_empty = not (all(groups) and all(self.group_size))
        self.work_queues: tuple[int, bool] | None = None
        work = evaluate(launch.work, {name: traced_value(n) for name, n in values.items()})
        self.ns = ctypes.c_int64(min(work, 1 << 60))
        if launch.persistent:
            started, steals = launcher.device.started_groups(groups, work)
            self.grid: tuple[int, ...] = (started,)
            self.group_size = (1,)
        else:
            counts, self.group_size = _checked_grid(launcher.device, groups, self.group_size)
            self.grid = tuple(count * size for count, size in zip(counts, self.group_size))

        self.buffers: list[tuple[int, str]] = []
        self.scalars: list[tuple[int, str, Callable[[Any], bytes]]] = []
        self.packed: tuple[Any, ...] = ()
        self.sized: list[tuple[int, Size, np.dtype[Any], str]] = []
        """Those among `packed` that may differ in other calls."""
        for position, parameter in enumerate(launch.parameters):
            name, dtype = parameter.name, parameter.dtype
            if parameter.kind == "work_queues":
                self.work_queues = (position, steals)
            elif dtype is None:
                self.buffers.append((position, STATUS if parameter.kind == "status" else name))
            elif parameter.kind == "scalar" and name not in values:
                self.scalars.append((position, name, _packer(name, dtype)))
            else:
                value: Any = _fixed_value(parameter, values, groups, launcher.placements)
                self.packed += (position, pack(name or parameter.kind, traced_value(value), dtype))
                self.sized += [(position, value, dtype, name)] if type(value) is Size else []

    @cached_property
    def function(self) -> Any:
        """Its build may still be running while a plan is made."""
        return self._variant.program.functions[self._name]


def _checked_grid(
    device: Device, groups: tuple[int, ...], group_size: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The two with the same number of axes, if the device can launch them."""
    axes = max(len(groups), len(group_size), 1)
    groups, group_size = (each + (1,) * (axes - len(each)) for each in (groups, group_size))
    device.check_launch(groups, group_size)
    return groups, group_size


def require_launchable(generated: Generated, device: Device, sizes: Mapping[str, int]) -> None:
    """Refuse code that is past the device's limits, as far as that shows before it is built."""
    for scratch in generated.scratch:
        size = evaluate(scratch.elements, sizes) * scratch.dtype.itemsize
        require_allocation(device, scratch.name, size)
    waiting = [(item, sizes) for item in generated.schedule]
    for item, values in waiting:
        if isinstance(item, HostLoop):
            first = {**values, item.iname: evaluate(item.first, values)}
            waiting += [(inner, first) for inner in item.body]
        elif not item.persistent:
            _checked_grid(
                device, *(evaluate_shape(e, values) for e in (item.groups, item.group_size))
            )


def _fixed_value(
    parameter: DeviceParameter,
    values: Mapping[str, int],
    groups: Sequence[int],
    placements: Mapping[str, Placement],
) -> int:
    if parameter.kind == "scalar":
        return values[parameter.name]
    if parameter.kind == "groups":
        return groups[parameter.axis]
    placement = placements[parameter.name]
    return placement.offset if parameter.kind == "offset" else placement.strides[parameter.axis]


class Launcher:
    """Enqueues a variant's launches, for given sizes and placements of the arrays."""

    def __init__(
        self,
        variant: Variant,
        device: Device,
        sizes: Mapping[str, int],
        placements: Mapping[str, Placement],
    ) -> None:
        self.variant, self.device, self.placements = variant, device, placements
        self.sizes, generated = sizes, variant.generated
        self.checks = generated.checks
        self._narrowed = [item for item in generated.narrowed.items() if item[0] not in sizes]
        # Making a step takes longer than launching it. Only very long host loops do so as they run.
        first_steps = list(islice(self._steps(generated.schedule, sizes), _MOST_STEPS_KEPT + 1))
        self.fixed_steps = first_steps if len(first_steps) <= _MOST_STEPS_KEPT else None
        started = device.target.cores * GROUPS_PER_CORE
        if self.fixed_steps is not None:
            started = min(max((step.grid[0] for step in self.fixed_steps), default=1), started)
        self.scratch: list[tuple[str, int]] = []
        """Each temporary's name and size in bytes."""
        for scratch in generated.scratch:
            elements = max(evaluate(scratch.elements, sizes), 1)
            size = elements * scratch.dtype.itemsize * (started if scratch.per_started_group else 1)
            require_allocation(device, scratch.name, size)
            self.scratch.append((scratch.name, size))

    def _steps(
        self, schedule: Sequence[Launch | HostLoop], values: Mapping[str, int]
    ) -> Iterator[_Step]:
        for item in schedule:
            if isinstance(item, HostLoop):
                for index in range(evaluate(item.first, values), evaluate(item.last, values) + 1):
                    yield from self._steps(item.body, {**values, item.iname: index})
            elif not (step := _Step(self, item, values)).is_empty:
                yield step

    def launch(
        self, buffers: dict[str, Any], scalars: Mapping[str, Any], wait_for: list[Any]
    ) -> list[Any]:
        """Start the launches after the events `wait_for`, and return the events that end them."""
        device, variant = self.device, self.variant
        if self.checks:
            status = np.zeros(1, np.int32)
            buffers[STATUS] = host_buffer(device, status, True)
        events = self.enqueue(buffers, scalars, wait_for)
        if self.checks or variant.awaits_saving:
            device.wait(events)
        if variant.awaits_saving:
            variant.save_binary()
        if self.checks:
            if not device.works_in_host_memory:
                device.update_host(buffers[STATUS], events)
            if status[0]:
                self.fail(status[0])
        return events

    def enqueue(
        self, buffers: Mapping[str, Any], scalars: Mapping[str, Any], wait_for: list[Any]
    ) -> list[Any]:
        """`launch`, for a caller that sees to the status buffer. It never waits."""
        steps: Any = self.fixed_steps
        if steps is None or len(steps) > 1 or self._narrowed:
            self.check_scalars(scalars)
        if steps is None:
            steps = self._steps(self.variant.generated.schedule, self.sizes)
        start, program = self.device.start, self.variant.program
        for step in steps:
            packed = step.packed
            for position, name, packer in step.scalars:
                packed += (position, packer(scalars[name]))
            wait_for = start(program, step, buffers, packed, wait_for)
        return wait_for

    def record(
        self, commands: CommandBuffer, buffers: Mapping[str, Address], slots: Mapping[str, int]
    ) -> None:
        """What `launch` does, for the host. `slots` have the scalars."""
        assert self.fixed_steps is not None
        if self.variant.awaits_saving:
            self.variant.save_binary()
        commands.keep(self.variant.program)
        for name, dtype in self._narrowed:
            commands.call(partial(require_fit, name, dtype=dtype), slots[name])
        packers = {name: packer for step in self.fixed_steps for _, name, packer in step.scalars}
        packed = {name: commands.call(packer, slots[name]) for name, packer in packers.items()}
        buffers = {**buffers, STATUS: HOST_STATUS}
        for step in self.fixed_steps:
            places = {position: buffers[name] for position, name in step.buffers}
            places |= {position: Address(packed[name]) for position, name, _ in step.scalars}
            for position, size, dtype, name in step.sized if commands.has_sizes else ():
                places[position] = commands.packed_size(size, dtype, _packer(name, dtype))
            record_launch(commands, step, places, step.packed)
        if self.checks:
            commands.check_status(self.fail)

    def fail(self, status: int) -> NoReturn:
        raise IndexCheckError(self.checks[status - 1])

    def check_scalars(self, scalars: Mapping[str, Any]) -> None:
        """Refuse a scalar that a late launch can't take before an early one writes anything."""
        for name, dtype in self._narrowed:
            require_fit(name, scalars[name], dtype)
        for launch in launches_in(self.variant.generated.schedule):
            for parameter in launch.parameters:
                if (
                    parameter.kind == "scalar"
                    and parameter.name in scalars
                    and (parameter.dtype is not None)
                ):
                    pack(parameter.name, scalars[parameter.name], parameter.dtype)
