"""The arrays of a call that share memory, or that a device can't use where they are."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from polyfuse.errors import ArgumentError
from polyfuse.ir.dtypes import is_supported
from polyfuse.runtime.backend import Device
from polyfuse.runtime.device_arrays import DeviceArray
from polyfuse.runtime.layouts import Placement, is_addressable
from polyfuse.runtime.transfers import overlapping_arguments
from polyfuse.tracing.calls import CallArguments
from polyfuse.tracing.trace import NeedsPython

Pair = tuple[int, int]
"""The positions of two arrays, of which the first is written."""


def unusable_in_place(call: CallArguments, device: Device) -> list[int]:
    """The arrays that the device can't use where they are."""
    limit, found = device.max_allocation, []
    for position, array in enumerate(call.arrays):
        if isinstance(array, DeviceArray):
            if not is_addressable(array):
                raise ArgumentError("A device array is byte-swapped or misaligned.")
        elif is_supported(array.dtype) and position not in call.copied:
            is_sparse = Placement.of(array).span * array.itemsize > limit >= array.nbytes
            found += [position] * (is_sparse or not is_addressable(array))
    return found


def to_copy(
    arrays: Sequence[Any], pairs: Iterable[Pair], hazards: Collection[Pair], device: Device
) -> list[int]:
    """The arrays to copy first, because their memory meets that of a written one.

    In a pair among `hazards`, the second is used in a way that a copy can't stand for.
    """

    def require_no_hazard(written: int, other: int) -> None:
        if (written, other) not in hazards:
            return
        if isinstance(arrays[other], DeviceArray):
            raise ArgumentError(
                "The function writes to an argument and then uses another that shares its "
                "memory. Pass the whole array once, and slice it inside the function."
            )
        raise NeedsPython("it writes to an array and then uses another that shares its memory")

    return overlapping_arguments(device, arrays, pairs, require_no_hazard)


def identical(arrays: Sequence[Any]) -> tuple[int, ...]:
    """For each array, the first that has the same elements in the same places."""
    first: dict[Any, int] = {}

    def place(array: Any) -> Any:
        if isinstance(array, DeviceArray):
            return id(array)
        return array.ctypes.data, array.dtype, array.shape, array.strides, array.flags.writeable

    return tuple(first.setdefault(place(array), n) for n, array in enumerate(arrays))
