"""An OpenCL command queue as a device."""

from __future__ import annotations

import platform
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array as OpenCLArray

from polyfuse.codegen.interface import Generated
from polyfuse.codegen.library.work_stealing import fresh_counters
from polyfuse.runtime.backend import Device, PackedLaunch, Rows
from polyfuse.runtime.host import cpu
from polyfuse.runtime.memory import Array
from polyfuse.runtime.opencl.pocl_cpu import UNKNOWN, has_avx512, prepare_cpu
from polyfuse.runtime.opencl.programs import (
    OpenCLProgram,
    build_program,
    load_program,
    require_linker,
)
from polyfuse.target import Target

POCL = "Portable Computing Language"
_READ = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
_WRITE = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
_COUNTERS = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
# OpenCL reports only the last-level cache, which the cores share.
_PRIVATE_CACHE_BYTES = 1 << 20
_SUB_GROUP_EXTENSIONS = frozenset(["cl_intel_subgroups", "cl_intel_required_subgroup_size"])


class OpenCLDevice(Device):
    errors = (cl.Error,)

    def __init__(self, queue: Any) -> None:
        device, platform = queue.device, queue.device.platform
        self.queue, self.context, self.cl_device = queue, queue.context, device
        self.name, self.target = device.name.strip(), target_of(device)
        self.max_allocation = device.max_mem_alloc_size
        self.site = (self.context, device)
        version = device.version.replace(UNKNOWN, prepare_cpu(device) or UNKNOWN)
        versions = (platform.version, version, device.driver_version)
        self.identity = (platform.name, device.name, *versions)
        self.is_pocl: bool = platform.name == POCL
        self._timed: list[Any] | None = None
        """The launches of the call that is being timed."""

    @cached_property
    def works_in_host_memory(self) -> bool:
        if not (self.is_pocl and self.target.kind == "cpu"):
            return False
        # OpenCL doesn't promise it, so try it. The caller's queue may be busy.
        probe = np.zeros(2, np.uint8)[1:]
        buffer = cl.Buffer(self.context, cl.mem_flags.USE_HOST_PTR, hostbuf=probe)
        queue = cl.CommandQueue(self.context, self.cl_device)
        cl.enqueue_fill_buffer(queue, buffer, np.uint8(1), 0, 1).wait()
        return bool(probe[0])

    def build(self, generated: Generated) -> OpenCLProgram:
        if self.is_pocl and self.target.kind == "cpu":
            require_linker()
        return build_program(
            self.context, self.cl_device, generated.source, generated.build_options
        )

    def load(self, binary: bytes, generated: Generated) -> OpenCLProgram:
        return load_program(self.context, self.cl_device, binary, generated.build_options)

    def allocate(self, size: int) -> Any:
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)

    def mirror(self, array: Array, is_written: bool) -> Any:
        return cl.Buffer(self.context, _WRITE if is_written else _READ, 0, array)

    def receiver(self, array: Array) -> Any:
        return cl.Buffer(self.context, _WRITE, 0, array)

    def update_host(self, buffer: Any, wait_for: list[Any]) -> None:
        # Mapping the buffer is OpenCL's way to ask.
        mapped, _ = cl.enqueue_map_buffer(
            self.queue, buffer, cl.map_flags.READ, 0, (buffer.size,), np.uint8, wait_for=wait_for
        )
        mapped.base.release(self.queue).wait()

    def view(self, buffer: Any, shape: Any, dtype: Any, strides: Any, offset: int) -> Any:
        if 0 in shape:
            return OpenCLArray(self.queue, shape, dtype)
        return OpenCLArray(self.queue, shape, dtype, strides=strides, data=buffer, offset=offset)

    def zero(self, buffer: Any, size: int) -> list[Any]:
        return [cl.enqueue_fill_buffer(self.queue, buffer, np.uint8(0), 0, size)]

    def copy(
        self, target: Any, to: int, source: Any, start: int, size: int, wait_for: Any
    ) -> list[Any]:
        place = {"byte_count": size, "src_offset": start, "dst_offset": to}
        return self._copy(target, source, wait_for, place)

    def copy_rows(
        self, target: Any, to: int, source: Any, start: int, rows: Rows, wait_for: Any
    ) -> list[Any]:
        place: dict[str, Any] = {"src_origin": (start, 0), "dst_origin": (to, 0)}
        place |= {"region": rows[:2], "src_pitches": (rows.pitch,), "dst_pitches": (rows.pitch,)}
        return self._copy(target, source, wait_for, place)

    def _copy(self, target: Any, source: Any, wait_for: Any, place: Any) -> list[Any]:
        ends = (
            data.as_buffer(self.context) if isinstance(data, cl.SVMPointer) else data
            for data in (target, source)
        )
        return [cl.enqueue_copy(self.queue, *ends, wait_for=wait_for, **place)]

    def start(
        self,
        program: OpenCLProgram,
        step: PackedLaunch,
        buffers: Mapping[str, Any],
        scalars: Sequence[Any],
        wait_for: list[Any],
    ) -> list[Any]:
        function = step.function
        with program.lock:
            for position, name in step.buffers:
                function.set_arg(position, buffers[name])
            if step.work_queues is not None:
                position, steals = step.work_queues
                # An argument is not kept alive before the launch is enqueued.
                counters = self._counters(step.grid[0]) if steals else None
                function.set_arg(position, counters)
            # The public set_arg finds out that a value is no buffer by a C++ exception: 12 us.
            function._set_arg_buf_multi(scalars)
            event = cl.enqueue_nd_range_kernel(
                self.queue, function, step.grid, step.group_size, None, wait_for
            )
        if self._timed is not None:
            self._timed.append(event)
        return [event]

    def _counters(self, started: int) -> Any:
        contents = fresh_counters(started, has_rdtscp=self.is_pocl and "rdtscp" in cpu.features())
        return cl.Buffer(self.context, _COUNTERS, 0, contents)

    def wait(self, events: list[Any]) -> None:
        for event in events:
            event.wait()

    def flush(self) -> None:
        self.queue.flush()

    def finish(self) -> None:
        self.queue.finish()

    def seconds_of(self, call: Callable[[], object]) -> float:
        if not self.queue.properties & cl.command_queue_properties.PROFILING_ENABLE:
            return super().seconds_of(call)
        self._timed = launches = list[Any]()
        try:
            seconds = super().seconds_of(call)
        finally:
            self._timed = None
        on_device = launches and launches[-1].profile.end - launches[0].profile.start
        return 1e-9 * on_device if on_device else seconds


def kind_of(device: Any) -> str:
    # Simulators claim every type. Only a plain CPU has cores that run groups one after another.
    return "cpu" if device.type & ~cl.device_type.DEFAULT == cl.device_type.CPU else "gpu"


def target_of(device: Any) -> Target:
    cores, last_cache = device.max_compute_units, device.global_mem_cache_size
    if kind_of(device) == "cpu" and device.platform.name != POCL:
        # Intel's runtime reports a core's own cache, and compiles for the width that it reports.
        last_cache = max(last_cache, cpu.shared_cache_bytes())
        is_avx512 = device.native_vector_width_float >= 16
    else:
        # PoCL may report the width of AVX-512 and still compile for AVX2.
        is_avx512 = has_avx512(prepare_cpu(device))
    is_arm = platform.machine().lower() in ("aarch64", "arm64")
    return Target(
        kind=kind_of(device),
        vector_bytes=max(4 * device.native_vector_width_float, 16),
        cores=cores,
        cache_bytes=min(last_cache // cores or _PRIVATE_CACHE_BYTES, _PRIVATE_CACHE_BYTES),
        shared_cache_bytes=last_cache or Target.shared_cache_bytes,
        max_group_size=device.max_work_group_size,
        local_memory_bytes=device.local_mem_size,
        has_float64="cl_khr_fp64" in device.extensions.split(),
        vector_registers=32 if is_arm or is_avx512 else 16,
        warp_size=_sub_group_size(device) if kind_of(device) == "gpu" else 0,
    )


def _sub_group_size(device: Any) -> int:
    """Shuffles need sub-groups of a known size, which only Intel's extension lets code ask for."""
    if not _SUB_GROUP_EXTENSIONS.issubset(device.extensions.split()):
        return 0
    # Of the sizes from 8 to 32, every one of Intel's GPUs has this.
    return 16
