"""The steps of a plan. Each is performed in a `Run` or, on the host, recorded once."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from polyfuse.errors import IndexCheckError
from polyfuse.program.constants import extremes_of, snapshot_of
from polyfuse.runtime.backend import Device
from polyfuse.runtime.host.commands import Address, CommandBuffer
from polyfuse.runtime.launches import Launcher
from polyfuse.runtime.transfers import device_buffer, host_buffer, scratch_buffer, send


@dataclass(slots=True)
class Run:
    """One call of a program."""

    values: Mapping[str, Any]
    buffers: list[Any]
    events: dict[Device, list[Any]]


class RecordedCalls(NamedTuple):
    """All calls of a program on the host."""

    commands: CommandBuffer
    slots: Mapping[str, int]
    buffers: dict[int, Address]


@dataclass(frozen=True, eq=False)
class ProgramStep:
    kind: str
    """"call", "check", "pack", "unpack", "repack", "copy", "transfer", "clear" or "constant"."""
    device: Device
    description: str
    launcher: Launcher | None
    """That of its kernel, if it has one."""

    def perform(self, run: Run) -> None:
        raise NotImplementedError

    def record(self, recording: RecordedCalls) -> None:
        raise NotImplementedError

    def __str__(self) -> str:
        return f"{self.kind} {self.description}"


@dataclass(frozen=True, eq=False)
class LaunchStep(ProgramStep):
    launcher: Launcher
    buffers: Sequence[tuple[str, int]]
    numbers: Mapping[str, Any]
    scalars: Sequence[tuple[str, str]]
    """The kernel's name and the program's."""
    variants: Any = None
    """Those of a call's kernel. They have it unscheduled, and what schedules it."""

    def arguments(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**self.numbers, **{argument: values[name] for argument, name in self.scalars}}

    def perform(self, run: Run) -> None:
        device, events, own = self.device, run.events, {}
        for name, number in self.buffers:
            own[name] = run.buffers[number]
        arguments = self.arguments(run.values) if self.scalars else self.numbers
        events[device] = self.launcher.launch(own, arguments, events[device])

    def record(self, recording: RecordedCalls) -> None:
        commands, slots, buffers = recording
        scalars = {own: slots[name] for own, name in self.scalars}
        scalars |= {own: commands.hold(value) for own, value in self.numbers.items()}
        self.launcher.record(commands, {own: buffers[n] for own, n in self.buffers}, scalars)


@dataclass(frozen=True, eq=False)
class ConstantCheckStep(ProgramStep):
    """Checks a constant array of indices by its extremes, which the first call finds."""

    array: str
    extent: int
    message: str

    def perform(self, run: Run) -> None:
        self._check(run.values[self.array])

    def record(self, recording: RecordedCalls) -> None:
        passed: Callable[[], Any] = type(None)

        def check(array: Any) -> None:
            nonlocal passed
            if passed() is not array:
                self._check(array)
                passed = weakref.ref(array)

        recording.commands.call(check, recording.slots[self.array])

    def _check(self, array: Any) -> None:
        least, most = extremes_of(array)
        if least < 0 or most >= self.extent:
            raise IndexCheckError(self.message)


@dataclass(frozen=True, eq=False)
class TransferStep(ProgramStep):
    source: Device
    buffers: tuple[int, int]
    size: int

    def perform(self, run: Run) -> None:
        if self.size:
            origin, target = (run.buffers[number] for number in self.buffers)
            self.device.wait(run.events[self.device])
            send(self.source, origin, self.device, target, self.size, run.events[self.source])


@dataclass(frozen=True, eq=False)
class ClearStep(ProgramStep):
    buffer: int
    size: int

    def perform(self, run: Run) -> None:
        if self.size:
            # An earlier step may still be using the buffer for another array.
            self.device.wait(run.events[self.device])
            run.events[self.device] = self.device.zero(run.buffers[self.buffer], self.size)

    def record(self, recording: RecordedCalls) -> None:
        recording.commands.zero(recording.buffers[self.buffer], self.size)


@dataclass(frozen=True, eq=False)
class ConstantStep(ProgramStep):
    """Finds a constant's copy on the device, which the first call with that constant makes."""

    array: str
    span: int | None
    buffer: int
    size: int
    contents: str
    """With an array's address, this tells the copy from all others of the same constant."""

    def perform(self, run: Run) -> None:
        run.buffers[self.buffer] = self._copy_of(run.values[self.array])

    def record(self, recording: RecordedCalls) -> None:
        latest: tuple[Any, Any] = (lambda: None, None)

        def copy_of(array: Any) -> Any:
            """Looking a copy up takes as long as a small layer. Neither array is kept alive."""
            nonlocal latest
            given, made = latest
            if given() is not array or (copy := made()) is None:
                copy = self._copy_of(array)
                latest = weakref.ref(array), weakref.ref(copy)
            return copy

        slot = recording.commands.call(copy_of, recording.slots[self.array])
        recording.buffers[self.buffer] = Address(slot)

    def _copy_of(self, array: Any) -> Any:
        snapshot, key = snapshot_of(array), (self.device.site, self.contents, array.ctypes.data)
        assert snapshot is not None
        return snapshot.derived(key, self.size, partial(self._make, array))

    def _make(self, array: Any) -> Any:
        device = self.device
        source = host_buffer(device, array, False, self.span)
        target = device_buffer(device, self.size)
        buffers = {"source": source, "target": target}
        for name, size in self.launcher.scratch if self.launcher else ():
            buffers[name] = scratch_buffer(device, size, call_waits=True)
        try:
            if self.launcher is not None:
                self.launcher.launch(buffers, {}, [])
            elif self.size:
                device.copy(target, 0, source, 0, self.size, [])
        finally:
            device.finish()
        return target
