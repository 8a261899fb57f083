"""A CUDA GPU as a device, through CuPy."""

from __future__ import annotations

import ctypes.util
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from polyfuse.codegen.interface import Generated
from polyfuse.codegen.targets.cuda import MAX_BLOCKS, require_block
from polyfuse.errors import DeviceError, first_line
from polyfuse.extras import MissingExtra, require
from polyfuse.runtime.backend import Device, PackedLaunch, Rows, build_failure
from polyfuse.runtime.cuda.arrays import CUPY, ArrayLibrary, CudaArray, CudaBuffer
from polyfuse.runtime.cuda.graphs import Graphs
from polyfuse.runtime.memory import Array
from polyfuse.target import NAMED_TARGETS

_NO_GPU = (
    "No CUDA GPU was found ({}). Leave device= out to run on the CPU. "
    'pf.generate_code(kernel, target="cuda") gives CUDA source without a GPU.'
)
# CuPy passes a NumPy scalar's bytes as they are, so any type of the right size will do.
_OF_SIZE = {dtype.itemsize: dtype for dtype in map(np.dtype, ("u1", "u2", "u4", "u8", "c16"))}
_MAX_PITCH = 2**31 - 1
_CACHES_CLEARED = 4


class _Stream(NamedTuple):
    """All that CuPy's launcher asks of a stream."""

    ptr: int


class _Functions(dict[str, Any]):
    """A module's kernels, which it finds by name but can't list."""

    def __init__(self, gpu: int, binary: bytes) -> None:
        self._gpu, self._module = gpu, _cuda().Module()
        with _cuda().Device(gpu):
            self._module.load(binary)

    def __missing__(self, name: str) -> Any:
        with _cuda().Device(self._gpu):
            return self.setdefault(name, self._module.get_function(name))


class CudaProgram:
    def __init__(self, gpu: int, binary: bytes) -> None:
        self._binary = binary
        self.functions: Mapping[str, Any] = _Functions(gpu, binary)

    def binary(self) -> bytes:
        return self._binary


class CudaDevice(Device):
    """A GPU, as one library uses it: with that library's memory pool and current stream."""

    has_graphs = True

    def __init__(self, gpu: int, library: ArrayLibrary, is_synchronous: bool) -> None:
        self._cuda, self._library, self._is_synchronous = _cuda(), library, is_synchronous
        self._runtime = self._cuda.runtime
        properties = self._runtime.getDeviceProperties(gpu)
        self.context, self.site = gpu, ("cuda", gpu)
        self.name = properties["name"].decode()
        self.max_allocation = properties["totalGlobalMem"]
        self._capability = 10 * properties["major"] + properties["minor"]
        self.target = replace(
            NAMED_TARGETS["cuda"],
            cores=properties["multiProcessorCount"],
            shared_cache_bytes=properties["l2CacheSize"],
            compute_capability=self._capability,
        )
        self._graphs = Graphs(self._runtime)
        try:
            self.identity = ("cuda", self._capability, *self._cuda.nvrtc.getVersion())
        except (OSError, RuntimeError) as error:
            raise DeviceError(
                f"CuPy can't load NVRTC ({first_line(error)}). The cuda extra brings it."
            ) from error
        driver_error = self._cuda.driver.CUDADriverError
        self.errors = (self._runtime.CUDARuntimeError, driver_error, MemoryError)

    def check_launch(self, groups: Sequence[int], group_size: Sequence[int]) -> None:
        require_block(group_size)
        if groups[0] > MAX_BLOCKS:
            raise DeviceError(
                f"The kernel needs {groups[0]:,} groups, and CUDA allows {MAX_BLOCKS:,}. Split "
                "the loops tagged g.N."
            )

    def build(self, generated: Generated) -> CudaProgram:
        try:
            binary = _compile(self._cuda.nvrtc, generated.source, self._capability, self.name)
            return self.load(binary, generated)
        except self.errors as error:
            raise DeviceError(f"{self.name!r} refuses the kernel: {first_line(error)}") from error

    def load(self, binary: bytes, generated: Generated) -> CudaProgram:
        return CudaProgram(self.context, binary)

    def allocate(self, size: int) -> CudaBuffer:
        return self._library.allocate(self.context, size)

    def mirror(self, array: Array, is_written: bool) -> CudaBuffer:
        buffer = self.receiver(array)
        self._move(buffer.pointer, array.ctypes.data, buffer.size, self._runtime.memcpyHostToDevice)
        return buffer

    def receiver(self, array: Array) -> CudaBuffer:
        return replace(self.allocate(array.nbytes), host=array)

    def update_host(self, buffer: CudaBuffer, wait_for: list[Any]) -> None:
        if buffer.host is not None:
            direction = self._runtime.memcpyDeviceToHost
            self._move(buffer.host.ctypes.data, buffer.pointer, buffer.size, direction)
            self.finish()

    def view(self, buffer: Any, shape: Any, dtype: Any, strides: Any, offset: int) -> CudaArray:
        return CudaArray(
            self.context, self._library, buffer, tuple(shape), dtype, tuple(strides), offset
        )

    def zero(self, buffer: CudaBuffer, size: int) -> list[Any]:
        with self._cuda.Device(self.context):
            self._runtime.memsetAsync(buffer.pointer, 0, size, self._stream())
        return []

    def copy(
        self, target: CudaBuffer, to: int, source: CudaBuffer, start: int, size: int, wait_for: Any
    ) -> list[Any]:
        direction = self._runtime.memcpyDeviceToDevice
        self._move(target.pointer + to, source.pointer + start, size, direction)
        return []

    def copy_rows(
        self, target: CudaBuffer, to: int, source: CudaBuffer, start: int, rows: Rows, wait_for: Any
    ) -> list[Any]:
        width, height, pitch = rows
        if pitch > _MAX_PITCH:
            for row in range(0, height * pitch, pitch):
                self.copy(target, to + row, source, start + row, width, wait_for)
            return []
        ends = target.pointer + to, pitch, source.pointer + start, pitch
        with self._cuda.Device(self.context):
            direction = self._runtime.memcpyDeviceToDevice
            self._runtime.memcpy2DAsync(*ends, width, height, direction, self._stream())
        return []

    def start(
        self,
        program: CudaProgram,
        step: PackedLaunch,
        buffers: Mapping[str, Any],
        scalars: Sequence[Any],
        wait_for: list[Any],
    ) -> list[Any]:
        arguments: list[Any] = [None] * (len(step.buffers) + len(scalars) // 2)
        for position, name in step.buffers:
            arguments[position] = np.uint64(buffers[name].pointer)
        for position, packed in zip(scalars[::2], scalars[1::2]):
            arguments[position] = np.frombuffer(packed, _OF_SIZE[len(packed)])[0]
        blocks = tuple([items // size for items, size in zip(step.grid, step.group_size)])
        with self._cuda.Device(self.context):
            step.function(blocks, step.group_size, arguments, stream=_Stream(self._stream()))
        return []

    def wait(self, events: list[Any]) -> None:
        self.finish()

    def flush(self) -> None:
        """CUDA starts work without being asked. An unknown library can't wait for it, so we do."""
        if self._is_synchronous:
            self.finish()

    def finish(self) -> None:
        with self._cuda.Device(self.context):
            self._runtime.streamSynchronize(self._stream())

    def enqueue_repeatedly(self, key: Hashable, enqueue: Callable[[], None]) -> None:
        with self._cuda.Device(self.context):
            self._graphs.run(key, enqueue, self._stream())

    def seconds_of(self, call: Callable[[], object]) -> float:
        """Clearing a large buffer comes first. That empties the cache, and hides Python's time."""
        runtime, stream = self._runtime, self._stream()
        size = _CACHES_CLEARED * self.target.shared_cache_bytes
        with self._cuda.Device(self.context):
            start, end = runtime.eventCreate(), runtime.eventCreate()
            try:
                self.zero(self.allocate(size), size)
                runtime.eventRecord(start, stream)
                call()
                runtime.eventRecord(end, stream)
                runtime.eventSynchronize(end)
                return runtime.eventElapsedTime(start, end) / 1000
            finally:
                runtime.eventDestroy(start)
                runtime.eventDestroy(end)

    def _stream(self) -> int:
        return self._graphs.capturing or self._library.stream(self.context)

    def _move(self, target: int, source: int, size: int, direction: int) -> None:
        with self._cuda.Device(self.context):
            self._runtime.memcpyAsync(target, source, size, direction, self._stream())


# Variants often share their source: a call that supplies an output and one that doesn't, say.
@lru_cache(maxsize=16)
def _compile(nvrtc: Any, source: str, capability: int, device_name: str) -> bytes:
    """Machine code. CuPy's RawModule would flush subnormal numbers to zero, so it is not used."""
    known = [each for each in nvrtc.getSupportedArchs() if each <= capability]
    if not known:
        raise DeviceError(f"{device_name!r} is too old for the installed NVRTC.")
    # The driver compiles PTX for a GPU that is newer than NVRTC.
    kind, read = ("sm", nvrtc.getCUBIN) if capability in known else ("compute", nvrtc.getPTX)
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, (f"--gpu-architecture={kind}_{max(known)}",))
        return read(program)
    except nvrtc.NVRTCError as error:
        raise build_failure(device_name, nvrtc.getProgramLog(program) or str(error)) from error
    finally:
        nvrtc.destroyProgram(program)


def _cuda() -> Any:
    try:
        return require("cupy", extra="cuda", purpose="Running CUDA").cuda
    except MissingExtra as error:
        if any(map(ctypes.util.find_library, ("cuda", "nvcuda"))):
            raise DeviceError(str(error)) from error
        raise DeviceError(_NO_GPU.format("there is no NVIDIA driver, and no CuPy")) from error


def count_gpus() -> int:
    """At least 1, or else an error that says why there is none."""
    runtime = _cuda().runtime
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        raise DeviceError(_NO_GPU.format(first_line(error))) from error
    if count == 0:
        raise DeviceError(_NO_GPU.format("the driver lists none"))
    return count


def list_gpus() -> list[str]:
    """The names of the GPUs that can be used, in the order of their numbers."""
    try:
        gpus = range(count_gpus())
    except DeviceError:
        return []
    return [_cuda().runtime.getDeviceProperties(gpu)["name"].decode() for gpu in gpus]


def find_gpu(number: str) -> CudaDevice:
    """The GPU that follows "cuda:" in a device's name, or else CuPy's current one."""
    count = count_gpus()
    if number and not (number.isdecimal() and int(number) < count):
        choices = ", ".join(f"cuda:{gpu}" for gpu in range(count))
        raise DeviceError(f"There is no device 'cuda:{number}'. The CUDA devices are: {choices}.")
    return open_gpu(int(number) if number else _cuda().runtime.getDevice(), CUPY, False)


@cache
def open_gpu(gpu: int, library: ArrayLibrary, is_synchronous: bool) -> CudaDevice:
    return CudaDevice(gpu, library, is_synchronous)


def gpu_for(chosen: Device | None, arrays: Mapping[str, Any]) -> CudaDevice:
    """Where a call runs that has CUDA arrays among its device arrays."""
    on_gpu = [item for item in arrays.items() if isinstance(item[1], CudaArray)]
    # The arrays of an unknown library are waited for, so they suit any stream.
    first_name, first = min(on_gpu, key=lambda item: item[1].queue.is_unknown)
    for name, array in arrays.items():
        if array.context != first.context:
            raise DeviceError(
                f"{first_name!r} is on cuda:{first.context}, and {name!r} is on another device."
            )
        if array.queue is not first.queue and not array.queue.is_unknown:
            raise DeviceError(
                f"{first_name!r} is from {first.queue.name} and {name!r} from {array.queue.name}, "
                "and each has its own current stream. Convert one with cupy.from_dlpack or "
                "torch.from_dlpack, which copy nothing."
            )
    if chosen is not None and chosen.context != first.context:
        raise DeviceError(
            f"{first_name!r} is on cuda:{first.context}, but the kernel is for {chosen.name!r}. "
            f'Leave device= out, or pass device="cuda:{first.context}".'
        )
    library = CUPY if first.queue.is_unknown else first.queue
    return open_gpu(first.context, library, any(array.queue.is_unknown for _, array in on_gpu))
