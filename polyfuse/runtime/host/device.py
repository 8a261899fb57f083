"""This machine's CPU as a device. Its buffers are NumPy arrays, and its work is done on return."""

from __future__ import annotations

import math
import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from polyfuse.codegen.interface import Generated, launches_in
from polyfuse.errors import DeviceError
from polyfuse.runtime import memory
from polyfuse.runtime.backend import Device, PackedLaunch, Rows, build_failure
from polyfuse.runtime.background import in_background
from polyfuse.runtime.host import commands, cpu
from polyfuse.runtime.host.commands import Address, CommandBuffer, native_launcher
from polyfuse.runtime.host.programs import HostProgram, compile_program
from polyfuse.runtime.host.toolchain import BuildError, zig_path, zig_version
from polyfuse.runtime.memory import Array
from polyfuse.runtime.symbols import has_symbols


@cache
def is_available() -> bool:
    is_supported = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
    return is_supported and platform.libc_ver()[0] == "glibc" and zig_path() is not None


class NeedsOpenCL(DeviceError):
    """The host launcher can't run this code, though an OpenCL device might."""


class HostDevice(Device):
    """The one that `device="host"` names has no `fallback`. Otherwise all are the same."""

    errors = (BuildError,)
    works_in_host_memory = builds_apart = True
    max_allocation = sys.maxsize
    context = site = "host"

    def __init__(self, fallback: Callable[[], Device] | None = None) -> None:
        self.name, self.target = f"host: {cpu.model()}", cpu.host_target()
        self.identity = (self.name, f"zig {zig_version()}", *platform.libc_ver(), cpu.identity())
        self.fallback = fallback

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HostDevice)

    def __hash__(self) -> int:
        return hash(self.site)

    def require_usable(self) -> None:
        """Its threads start again after a fork."""

    def check_launch(self, groups: Sequence[Any], group_size: Sequence[Any]) -> None:
        if any(extent != 1 for extent in (*groups, *group_size)):
            raise NeedsOpenCL(
                'device="host" has no work-items, so it can\'t run loops tagged l.N. Leave device= '
                "out, and such a kernel runs through PyOpenCL."
            )

    def started_groups(self, groups: Sequence[int], work: int) -> tuple[int, bool]:
        # The launcher times each launch, and starts fewer for a short one.
        cores = self.target.cores
        return cores if has_symbols(groups) else min(math.prod(groups), cores), True

    def build(self, generated: Generated) -> HostProgram:
        for launch in launches_in(generated.schedule):
            self.check_launch(() if launch.persistent else launch.groups, launch.group_size)
        try:
            with in_background(native_launcher):
                binary = compile_program(generated)
            return self.load(binary, generated)
        except BuildError as error:
            # A preamble may call any of OpenCL's built-in functions, and the host has only some.
            failure = build_failure(self.name, str(error))
            raise (NeedsOpenCL(failure) if self.fallback else failure) from error

    def load(self, binary: bytes, generated: Generated) -> HostProgram:
        native_launcher()
        return HostProgram(binary, generated)

    def allocate(self, size: int) -> Array:
        return memory.large_block(size)

    def mirror(self, array: Array, is_written: bool) -> Array:
        return array

    def receiver(self, array: Array) -> Array:
        return array

    def update_host(self, buffer: Any, wait_for: list[Any]) -> None:
        pass

    def view(self, buffer: Any, shape: Any, dtype: Any, strides: Any, offset: int) -> Array:
        return np.ndarray(shape, dtype, buffer, offset, strides)

    def zero(self, buffer: Array, size: int) -> list[Any]:
        _bytes(buffer)[:size] = 0
        return []

    def copy(
        self, target: Any, to: int, source: Any, start: int, size: int, wait_for: Any
    ) -> list[Any]:
        return self.copy_rows(target, to, source, start, Rows(size, 1, size), wait_for)

    def copy_rows(
        self, target: Any, to: int, source: Any, start: int, rows: Rows, wait_for: Any
    ) -> list[Any]:
        shape, strides = (rows.height, rows.width), (rows.pitch, 1)
        copied = self.view(_bytes(source), shape, np.uint8, strides, start)
        self.view(_bytes(target), shape, np.uint8, strides, to)[...] = copied
        return []

    def start(
        self,
        program: Any,
        step: PackedLaunch,
        buffers: Mapping[str, Any],
        scalars: Sequence[Any],
        wait_for: list[Any],
    ) -> list[Any]:
        buffer = CommandBuffer()
        places = {n: Address(buffer.fetch(commands.ARGUMENT, name)) for n, name in step.buffers}
        record_launch(buffer, step, places, scalars)
        buffer.run()
        buffer.function()(buffers)
        return []

    def wait(self, events: list[Any]) -> None:
        pass

    def flush(self) -> None:
        pass

    def finish(self) -> None:
        pass


def record_launch(
    buffer: CommandBuffer, step: PackedLaunch, places: dict[int, Address], scalars: Sequence[Any]
) -> None:
    """`places` go by the parameter's position. `scalars` are as for `Device.start`."""
    places = {n: buffer.constant(value) for n, value in zip(scalars[::2], scalars[1::2])} | places
    if step.work_queues is not None:
        places[step.work_queues[0]] = commands.WORK_QUEUES
    buffer.launch(step.function, step.ns, step.grid[0], [places[n] for n in sorted(places)])


def _bytes(buffer: Array) -> Array:
    return buffer.ravel("K").view(np.uint8)
