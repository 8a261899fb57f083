"""Where an array's elements lie in memory, and whether two arrays have any in common."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyopencl as cl

from polyfuse.runtime.cuda.arrays import CudaBuffer
from polyfuse.runtime.memory import Array

# Deciding overlap exactly is NP-hard. Arrays made by slicing need only a few steps.
_MAX_OVERLAP_WORK: Any = 100_000


@dataclass(frozen=True)
class Placement:
    """An array's position in a buffer, in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def tight(shape: Sequence[int], strides: Sequence[int]) -> Placement:
        """The placement in a buffer that starts at the element with the lowest address."""
        if 0 in shape:
            return Placement(tuple(shape), (0,) * len(shape))
        offset = sum(-stride * (length - 1) for length, stride in zip(shape, strides) if stride < 0)
        return Placement(tuple(shape), tuple(strides), offset)

    @staticmethod
    def of(array: Any) -> Placement:
        """A device array's placement in its own buffer, or a host array's tight one."""
        size = array.dtype.itemsize
        tight = Placement.tight(array.shape, [stride // size for stride in array.strides])
        if isinstance(array, np.ndarray) or tight.is_empty:
            return tight
        return Placement(tight.shape, tight.strides, array.offset // size)

    def with_numbers(self, convert: Callable[[Any], int]) -> Placement:
        """The same, with an integer for each symbolic size."""
        shape, strides = (tuple(map(convert, each)) for each in (self.shape, self.strides))
        return Placement(shape, strides, convert(self.offset))

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def start(self) -> int:
        """How many elements of the buffer lie before the array. A host array has none."""
        return self.offset - Placement.tight(self.shape, self.strides).offset

    @cached_property
    def span(self) -> int:
        """How many elements the buffer must have."""
        reach = sum(stride * (n - 1) for n, stride in zip(self.shape, self.strides) if stride > 0)
        return 0 if self.is_empty else self.offset + reach + 1

    def has_strides(self, strides: Sequence[int]) -> bool:
        axes = zip(self.shape, self.strides, strides)
        return self.offset == 0 and all(own == other or n == 1 for n, own, other in axes)

    @property
    def unit_axis(self) -> int | None:
        axes = enumerate(zip(self.shape, self.strides))
        return max((axis for axis, (n, stride) in axes if stride == 1 and n > 1), default=None)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_addressable(array: Any) -> bool:
    """Whether a device can index the array's memory as it is."""
    size = array.dtype.itemsize
    if any(stride % size for length, stride in zip(array.shape, array.strides) if length > 1):
        return False
    # NumPy's `aligned` flag is not enough: OpenCL aligns a complex number to its whole size.
    start = array.ctypes.data if isinstance(array, np.ndarray) else array.offset
    return array.dtype.isnative and (start % size == 0 or array.size == 0)


def spanned_memory(array: Array, span: int) -> Array:
    """The memory from an array's lowest address to its highest, as a flat array."""
    lowest = tuple([slice(-1, None) if stride < 0 else slice(1) for stride in array.strides])
    return np.lib.stride_tricks.as_strided(array[lowest], (span,), (array.itemsize,))


def _as_host_array(array: Any) -> tuple[int | None, Array]:
    """The buffer that holds an array, and a NumPy array that lies at the same addresses.

    For a device array the addresses are made up, so its elements must never be touched.
    """
    if isinstance(array, np.ndarray):
        return None, array
    buffer, address, owner = array.base_data, array.offset, None
    if isinstance(buffer, CudaBuffer):
        address += buffer.pointer
    elif isinstance(buffer, cl.SVMPointer):
        address += buffer.svm_ptr
    elif buffer is not None:
        parent = buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
        owner = (buffer if parent is None else parent).int_ptr
        address += buffer.get_info(cl.mem_info.OFFSET) + 4096  # NumPy refuses address 0.
    interface = {
        "version": 3,
        "data": (address or 4096, True),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": array.dtype.str,
    }
    return owner, np.asarray(SimpleNamespace(__array_interface__=interface))


def spans_meet(a: Any, b: Any) -> bool:
    if type(a) is np.ndarray and type(b) is np.ndarray:
        return np.may_share_memory(a, b)
    (owner, a), (other_owner, b) = _as_host_array(a), _as_host_array(b)
    return owner == other_owner and np.may_share_memory(a, b)


def overlap(a: Any, b: Any) -> bool:
    """Whether two arrays share an element. It errs towards yes."""
    (owner, a), (other_owner, b) = _as_host_array(a), _as_host_array(b)
    try:
        return owner == other_owner and np.shares_memory(a, b, max_work=_MAX_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(array: Any) -> bool:
    rest = _as_host_array(array)[1]
    if rest.size == 0 or rest.flags.forc:
        return False
    if rest.ndim == 1:
        return abs(rest.strides[0]) < rest.itemsize
    # Two indices of one element first differ on some axis. Shifting both moves them to index 0
    # on the axes before it, and moves the smaller to 0 on that axis.
    while rest.ndim:
        if overlap(rest[:1], rest[1:]):
            return True
        rest = rest[0, ...]
    return False
