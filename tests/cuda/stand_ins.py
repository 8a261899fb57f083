"""Stand-ins for the parts of CuPy and PyTorch that polyfuse calls, with two emulated GPUs.

Building checks the source with NVRTC, and then builds it for the host. As on a GPU, a stream does
its work late: here, only when it is synchronised. Fresh memory holds junk, between guards.
"""

import copy
import ctypes
import itertools
import time
from contextlib import contextmanager
from heapq import heappop, heappush
from types import SimpleNamespace

import numpy as np

from tests.cuda import host_build, nvrtc

_JUNK, _GUARD = 0xA5, 256


class CudaError(RuntimeError):
    pass


class Machine:
    def __init__(self):
        self.gpus, self.gpu, self.free_bytes = 2, 0, 1 << 30
        self.architectures = ["sm_90"]
        """Those for which NVRTC must accept each source."""
        self.pending = {}
        """The work that waits in each stream."""
        self.copies, self.launches, self.builds = [], [], []
        self.waits, self.graph_launches, self.libraries = 0, 0, []
        self.captured = {}
        """The work of each stream that is being captured."""
        self.pool = {}
        """The free blocks, by GPU, stream and size."""
        self._blocks, self._places = [], []

    def allocate(self, size):
        if size > self.free_bytes:
            raise MemoryError(f"Out of memory allocating {size} bytes")
        block = np.full(size + 3 * _GUARD, _JUNK, np.uint8)
        start = _GUARD + -block.ctypes.data % _GUARD
        self._blocks.append((block, start, size))
        self._places.append((block.ctypes.data, block.ctypes.data + block.size, self.gpu))
        return block.ctypes.data + start

    def upload(self, array):
        array = np.asarray(array)
        memory = elements(self.allocate(array.nbytes), array.shape, array.dtype)
        memory[...] = array
        return memory

    def enqueue(self, stream, work):
        queues = self.captured if stream in self.captured else self.pending
        queues.setdefault(stream, []).append(work)

    def synchronize(self, stream):
        if stream in self.captured:
            raise CudaError("cudaErrorStreamCaptureUnsupported")
        self.waits += 1
        for work in self.pending.pop(stream, ()):
            work()

    def check_guards(self):
        for block, start, size in self._blocks:
            assert (block[:start] == _JUNK).all() and (block[start + size :] == _JUNK).all()

    def copy(self, target, source, size, kind, stream):
        self.copies.append(kind)
        if kind == "to device":
            # Pageable memory is read before the call returns.
            source = ctypes.string_at(source, size)
        self.enqueue(stream, lambda: ctypes.memmove(target, source, size))

    def copy_rows(self, target, target_pitch, source, source_pitch, width, height, kind, stream):
        assert width <= min(target_pitch, source_pitch)
        for row in range(height):
            self.copy(target + row * target_pitch, source + row * source_pitch, width, kind, stream)

    def attributes(self, pointer):
        """CUDA gives the device -2 for memory that it doesn't know."""
        found = (gpu for start, stop, gpu in self._places if start <= pointer < stop)
        return SimpleNamespace(device=next(found, -2))

    @contextmanager
    def using(self, gpu):
        before, self.gpu = self.gpu, gpu
        yield
        self.gpu = before


def elements(pointer, shape, dtype, strides=None):
    """A NumPy array at an address."""
    interface = {"shape": tuple(shape), "typestr": np.dtype(dtype).str, "strides": strides}
    interface |= {"version": 3, "data": (pointer or _GUARD, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)


def _nvrtc(machine):
    class Compiler:
        NVRTCError = nvrtc.CompileError
        getVersion = staticmethod(lambda: ("emulated", 0))
        getSupportedArchs = staticmethod(lambda: (80, 90))
        destroyProgram = staticmethod(lambda program: None)
        getProgramLog = staticmethod(lambda program: program.log)
        getCUBIN = staticmethod(lambda program: host_build.build(program.source))

        def createProgram(self, source, name, headers, include_names):
            return SimpleNamespace(source=source, log="")

        def compileProgram(self, program, options):
            assert options == ("--gpu-architecture=sm_90",)
            try:
                reports = [
                    nvrtc.compile_for(each, program.source) for each in machine.architectures
                ]
            except nvrtc.CompileError as error:
                program.log = str(error)
                raise
            machine.builds.append(reports)

    return Compiler()


def _module_type(machine):
    class Module:
        def load(self, binary):
            self._library, self._gpu = host_build.load(binary), machine.gpu
            machine.libraries.append(self._library)

        def get_function(self, name):
            return lambda grid, block, args, stream: self._launch(name, grid, block, args, stream)

        def _launch(self, name, grid, block, args, stream):
            assert type(grid) is type(block) is tuple and machine.gpu == self._gpu
            assert all(isinstance(value, np.generic) for value in args)
            shape = np.array([*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3]], np.uint32)
            values = (ctypes.c_char_p * len(args))(*(value.tobytes() for value in args))
            sizes = np.array([*(value.itemsize for value in args), 0], np.int32)
            machine.launches.append(SimpleNamespace(gpu=machine.gpu, stream=stream.ptr, grid=grid))

            def run():
                fault = self._library[f"launch_{name}"](shape.ctypes, values, sizes.ctypes)
                if fault:
                    raise CudaError(host_build.FAULTS[fault])

            machine.enqueue(stream.ptr, run)

    return Module


def _streams(machine, first_handle):
    """A type of stream, and the stack whose last entry is the current one."""
    handles = iter(range(first_handle, 2 * first_handle))

    class Stream:
        def __init__(self, non_blocking=False):
            self.ptr = self.cuda_stream = next(handles)

        def __enter__(self):
            stack.append(self)
            return self

        def __exit__(self, *error):
            stack.pop()

        def synchronize(self):
            machine.synchronize(self.ptr)

    stack = [Stream()]
    return Stream, stack


class Pointer:
    def __init__(self, ptr, device_id, mem=None):
        self.ptr, self.device_id, self.mem = ptr, device_id, mem

    def __add__(self, offset):
        return Pointer(self.ptr + offset, self.device_id, self.mem)


class Memory:
    """A block of CuPy's pool, which takes it back when nothing refers to it."""

    def __init__(self, machine, stream, size):
        self._free = machine.pool.setdefault((machine.gpu, stream, size), [])
        self.ptr = heappop(self._free) if self._free else machine.allocate(size)
        if not machine.pending:
            ctypes.memset(self.ptr, _JUNK, size)

    def __del__(self):
        if hasattr(self, "ptr"):
            heappush(self._free, self.ptr)


def _graphs_and_events(machine):
    """An event's time is the host's, when its stream gets to it."""
    handles = itertools.count(3000)

    def end_capture(stream):
        return SimpleNamespace(work=machine.captured.pop(stream))

    def launch(graph, stream):
        machine.graph_launches += 1
        for work in graph.work:
            machine.enqueue(stream, work)

    def record(event, stream):
        event.stream = stream
        machine.enqueue(stream, lambda: setattr(event, "time", time.perf_counter()))

    return {
        "streamCreateWithFlags": lambda flags: next(handles),
        "streamBeginCapture": lambda stream: machine.captured.__setitem__(stream, []),
        "streamIsCapturing": machine.captured.__contains__,
        "streamEndCapture": end_capture,
        "graphInstantiate": copy.copy,
        "graphLaunch": launch,
        "eventCreate": SimpleNamespace,
        "eventRecord": record,
        "eventSynchronize": lambda event: machine.synchronize(event.stream),
        "eventElapsedTime": lambda start, end: 1000 * (end.time - start.time),
        "streamDestroy": lambda stream: None,
        **dict.fromkeys(
            ["graphDestroy", "graphExecDestroy", "eventDestroy"], lambda each: vars(each).clear()
        ),
    }


def make_cupy(machine):
    Stream, streams = _streams(machine, 1000)

    class ndarray:
        __dlpack__ = None

        def __init__(self, shape, dtype, memptr, strides=None):
            self.data, self._host = memptr, elements(memptr.ptr, shape, dtype, strides)
            self.shape, self.dtype, self.strides = shape, self._host.dtype, self._host.strides

        def __getitem__(self, index):
            return wrap(self._host[(*np.index_exp[index], ...)], self.data)

        T = property(lambda self: wrap(self._host.T, self.data))

        def get(self):
            streams[-1].synchronize()
            return self._host.copy()

        def item(self):
            return self.get().item()

    def wrap(memory, base):
        start = base + (memory.ctypes.data - base.ptr)
        return ndarray(memory.shape, memory.dtype, start, memory.strides)

    def alloc(size):
        memory = Memory(machine, streams[-1].ptr, size)
        return Pointer(memory.ptr, machine.gpu, memory)

    def count():
        if machine.gpus is None:
            raise CudaError("cudaErrorInsufficientDriver: CUDA driver version is insufficient")
        return machine.gpus

    properties = {"name": b"Emulated GPU", "multiProcessorCount": 2, "major": 9, "minor": 0}
    runtime = SimpleNamespace(
        CUDARuntimeError=CudaError,
        getDeviceCount=count,
        getDevice=lambda: machine.gpu,
        getDeviceProperties=lambda gpu: (
            properties | {"totalGlobalMem": 1 << 34, "l2CacheSize": 1 << 10}
        ),
        memcpyHostToDevice="to device",
        memcpyDeviceToHost="to host",
        memcpyDeviceToDevice="on device",
        memcpyAsync=machine.copy,
        memcpy2DAsync=machine.copy_rows,
        pointerGetAttributes=machine.attributes,
        memsetAsync=lambda pointer, value, size, stream: machine.enqueue(
            stream, lambda: ctypes.memset(pointer, value, size)
        ),
        streamSynchronize=machine.synchronize,
        **_graphs_and_events(machine),
    )
    cuda = SimpleNamespace(
        runtime=runtime,
        driver=SimpleNamespace(CUDADriverError=CudaError),
        nvrtc=_nvrtc(machine),
        Module=_module_type(machine),
        Device=machine.using,
        Stream=Stream,
        UnownedMemory=lambda ptr, size, owner, device_id: Pointer(ptr, device_id, owner),
        MemoryPointer=lambda memory, offset: memory + offset,
        get_current_stream=lambda gpu=-1: streams[-1],
        alloc=alloc,
    )
    return SimpleNamespace(
        cuda=cuda,
        ndarray=ndarray,
        asarray=lambda array: wrap(machine.upload(array), Pointer(0, machine.gpu)),
    )


def make_torch(machine):
    Stream, streams = _streams(machine, 2000)

    class Tensor:
        __dlpack__ = None
        is_cuda, layout, requires_grad = True, "torch.strided", False

        def __init__(self, memory, storage=None):
            self._host, self._storage = memory, storage or memory.ctypes.data
            self.shape, self.dtype = memory.shape, f"torch.{memory.dtype}"
            self.device = SimpleNamespace(index=0)

        is_conj = is_neg = staticmethod(lambda: False)
        T = property(lambda self: Tensor(self._host.T, self._storage))

        def __getitem__(self, index):
            return Tensor(self._host[index], self._storage)

        def data_ptr(self):
            return self._host.ctypes.data

        def stride(self):
            return tuple(stride // self._host.itemsize for stride in self._host.strides)

        def storage_offset(self):
            return (self.data_ptr() - self._storage) // self._host.itemsize

        def view(self, dtype):
            return Tensor(self._host.view(dtype.removeprefix("torch.")), self._storage)

        def as_strided(self, shape, strides, offset):
            assert min(strides, default=0) >= 0
            size, dtype = self._host.itemsize, self._host.dtype
            steps = tuple(stride * size for stride in strides)
            return Tensor(
                elements(self._storage + offset * size, shape, dtype, steps), self._storage
            )

        def flip(self, axes):
            return Tensor(machine.upload(np.flip(self.numpy(), axes)))

        def cpu(self):
            return self

        def numpy(self):
            streams[-1].synchronize()
            return self._host.copy()

    def empty(shape, dtype, device):
        dtype = np.dtype(dtype.removeprefix("torch."))
        shape = tuple(np.atleast_1d(shape))
        return Tensor(
            elements(machine.allocate(int(np.prod(shape)) * dtype.itemsize), shape, dtype)
        )

    return SimpleNamespace(
        Tensor=Tensor,
        empty=empty,
        is_grad_enabled=lambda: True,
        autograd=SimpleNamespace(graph=SimpleNamespace(increment_version=lambda tensor: None)),
        tensor=lambda array, device: Tensor(machine.upload(array)),
        cuda=SimpleNamespace(
            Stream=Stream, stream=lambda stream: stream, current_stream=lambda gpu: streams[-1]
        ),
        **{name: f"torch.{name}" for name in ("uint8", "int32", "float16", "float32", "float64")},
    )
