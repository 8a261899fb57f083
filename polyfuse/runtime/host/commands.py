"""Command buffers: a call's checks, allocations and launches, as one native function.

The function takes one object. Its commands fill numbered slots with objects, and those that are
arrays or bytes have an address. `commands.c` interprets them.
"""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache as memoized
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from polyfuse.runtime import cache, memory
from polyfuse.runtime.host import cpu
from polyfuse.runtime.host.toolchain import compile_shared, load_shared, zig_version
from polyfuse.runtime.symbols import Size, Symbols

_Op = IntEnum(
    "_Op",
    "FETCH HOLD CALL EXPECT_LENGTH EXPECT_TYPE EXPECT_EQUAL EXPECT_TRUE EXPECT_ARRAY EXPECT_OWNER "
    "EXPECT_APART RUN RETURN",
    start=0,
)
_END, _LAUNCH, _ZERO, _CHECK_STATUS = range(4)
ARGUMENT, _CONSTANTS, _SCRATCH, _STATUS, _WORK_QUEUES, _FIRST_FREE = range(6)
_WRITEABLE = 0x400
_SOURCES = ("segments.h", "threads.c", "commands.c", "segments.c")
_SCRATCH_ALIGNMENT = 128
# The launcher keeps one block of scratch memory for ever, so larger ones come from `memory`.
_MOST_KEPT_SCRATCH = 16 << 20


class Address(NamedTuple):
    slot: int
    offset: int = 0


STATUS, WORK_QUEUES = Address(_STATUS), Address(_WORK_QUEUES)


LAUNCHER_FLAGS = ("-x", "c", "-ffreestanding", f"-DOBJECT_HEAD_BYTES={object.__basicsize__}")


def launcher_source() -> str:
    return "".join(Path(__file__).with_name(n).read_text() for n in _SOURCES)


@memoized
def native_launcher() -> ctypes.PyDLL:
    source = launcher_source()
    key = ("launcher", source, cpu.identity(), zig_version())
    binary = cache.remembered(key, lambda: compile_shared(source, LAUNCHER_FLAGS))
    # Programs ask it for their group's id.
    library = load_shared(binary, ctypes.PyDLL, ctypes.RTLD_GLOBAL)
    library.pf_host_bind.restype = ctypes.py_object
    library.pf_host_bind.argtypes = (ctypes.py_object, ctypes.py_object)
    library.pf_host_bind_segment.restype = ctypes.py_object
    library.pf_host_bind_segment.argtypes = (ctypes.py_object,) * 4
    os.register_at_fork(after_in_child=library.pf_host_forget_workers)
    return library


class CommandBuffer:
    """Launches run together, without the GIL, after all the commands that precede `run`."""

    def __init__(self) -> None:
        self._words: list[int] = []
        self._launches: list[int] = []
        self._constants = bytearray()
        self._kept: list[Any] = []
        self._slots, self._scratch_bytes = _FIRST_FREE, 0
        self._symbols: tuple[Symbols, int] | None = None
        self._packed: dict[Any, Address] = {}

    def take_sizes(self, symbols: Symbols, slot: int) -> None:
        """The slot has what `symbols.evaluate` gives. Otherwise a size has its traced value."""
        self._symbols = symbols, slot

    @property
    def has_sizes(self) -> bool:
        return self._symbols is not None

    def sized(self, value: Any) -> int:
        """A slot for a call's own value of a size, or of nested tuples that hold some."""
        assert self._symbols is not None
        symbols, slot = self._symbols
        if type(value) is Size:
            return self.fetch(slot, symbols.position(value))
        return self.call(symbols.reader(value), slot)

    def packed_size(self, size: Size, dtype: Any, packer: Callable[[int], bytes]) -> Address:
        if (size, dtype) not in self._packed:
            self._packed[size, dtype] = Address(self.call(packer, self.sized(size)))
        return self._packed[size, dtype]

    def fetch(self, container: int, key: Any) -> int:
        """A slot for `container[key]`. There must be one, as if by an `expect`."""
        return self._fill(_Op.FETCH, container, self._pointer(key))

    def hold(self, value: Any) -> int:
        return self._fill(_Op.HOLD, self._pointer(value))

    def call(self, function: Callable[..., Any], *slots: int) -> int:
        return self._fill(_Op.CALL, self._pointer(function), *slots)

    def expect_length(self, slot: int, length: int) -> None:
        """Where an expectation fails, the function returns NotImplemented."""
        self._add(_Op.EXPECT_LENGTH, slot, length)

    def expect_true(self, slot: int) -> None:
        """Anything but None and False."""
        self._add(_Op.EXPECT_TRUE, slot)

    def expect_owner(self, slot: int, kind: type, expected: bool) -> None:
        """Whether an array's memory belongs to an object of this type."""
        self._add(_Op.EXPECT_OWNER, slot, self._pointer(kind), expected)

    def expect_like(self, slot: int, example: Any, *, equal: bool = False) -> None:
        """The same type. An array must also have the same dtype, layout and write access."""
        self._add(_Op.EXPECT_TYPE, slot, self._pointer(type(example)))
        if isinstance(example, np.ndarray):
            kind = self._pointer(example.dtype), example.flags.num & _WRITEABLE, example.itemsize
            self._add(_Op.EXPECT_ARRAY, slot, *kind, example.ndim, *example.shape, *example.strides)
        elif equal:
            self._add(_Op.EXPECT_EQUAL, slot, self._pointer(example))

    def expect_apart(self, *pair: tuple[int, Any]) -> None:
        """The spans of two arrays don't meet. Each comes as its slot and an array like it."""
        self._add(_Op.EXPECT_APART, *(n for slot, x in pair for n in (slot, *byte_bounds(x))))

    def constant(self, value: bytes) -> Address:
        start = len(self._constants)
        self._constants += value + bytes(-len(value) % 8)
        return Address(_CONSTANTS, start)

    def scratch(self, sizes: Sequence[int]) -> list[Address]:
        """All the uninitialised buffers of the next `run`."""
        starts, total = [], 0
        for size in sizes:
            starts.append(total)
            total += (size // _SCRATCH_ALIGNMENT + 2) * _SCRATCH_ALIGNMENT
        slot, self._scratch_bytes = _SCRATCH, total
        if total > _MOST_KEPT_SCRATCH:
            slot, self._scratch_bytes = self.call(lambda: memory.large_block(total)), 0
        return [Address(slot, start) for start in starts]

    def launch(self, entry: int, ns: ctypes.c_int64, most: int, places: Sequence[Address]) -> None:
        """`ns` is the time that one thread would take. Each run corrects it."""
        self._kept.append(ns)
        fields = [entry, ctypes.addressof(ns), most, len(places), *(n for at in places for n in at)]
        self._launches += (_LAUNCH, len(fields), *fields)

    def zero(self, place: Address, size: int) -> None:
        self._launches += (_ZERO, 3, *place, size)

    def check_status(self, fail: Callable[[int], Any]) -> None:
        """If a launch has set the status, stop, and let `fail` raise an error for it."""
        self._launches += (_CHECK_STATUS, 1, self._pointer(fail))

    def keep(self, owner: Any) -> None:
        """Keep something alive that the commands point into, such as loaded code."""
        self._kept.append(owner)

    def run(self) -> None:
        self._add(_Op.RUN, self._scratch_bytes)
        self._words += (*self._launches, _END, 0)
        self._launches, self._scratch_bytes = [], 0

    def function(self, result: int = ARGUMENT) -> Callable[[Any], Any]:
        words = (self._slots, *self._words, _Op.RETURN, 1, result)
        program = struct.pack(f"{len(words)}q", *words), bytes(self._constants), tuple(self._kept)
        return native_launcher().pf_host_bind(program, np.ndarray)

    def _add(self, op: int, *fields: int) -> None:
        self._words += (op, len(fields), *fields)

    def _fill(self, op: int, *fields: int) -> int:
        self._add(op, *fields)
        self._slots += 1
        return self._slots - 1

    def _pointer(self, value: Any) -> int:
        self._kept.append(value)
        return id(value)


def byte_bounds(array: Any) -> tuple[int, int]:
    """Where an array's memory starts and ends, counted from its first element."""
    reaches = [stride * (length - 1) for length, stride in zip(array.shape, array.strides)]
    if not array.size:
        return 0, 0
    return sum(n for n in reaches if n < 0), sum(n for n in reaches if n > 0) + array.itemsize
