"""Sharing buffers among arrays that are not alive at the same time."""

from __future__ import annotations

from bisect import bisect_left, insort

from polyfuse.runtime.backend import Device
from polyfuse.runtime.symbols import Size

_LEAST_ROOM = 1 << 20


def _capacity(size: int | Size) -> int:
    """A size that differs from call to call gets room to grow, on the condition that it fits."""
    if not isinstance(size, Size):
        return size
    room = max(2 * size.value, _LEAST_ROOM)
    return room if size <= room else int(size)


class Buffers:
    """Numbers the buffers of a plan, as its steps take them and give them back."""

    def __init__(self) -> None:
        self.count = 0
        self.scratch: dict[int, tuple[Device, int]] = {}
        """The device and the size in bytes of those that are the plan's own."""
        self._free: dict[Device, list[tuple[int, int]]] = {}

    def foreign(self) -> int:
        """A number for a buffer that is not shared, such as an argument's."""
        self.count += 1
        return self.count - 1

    def take(self, device: Device, size: int) -> int:
        """The smallest free buffer that is large enough, or else the largest, which grows."""
        free, size = self._free.setdefault(device, []), _capacity(size)
        if free:
            before, number = free.pop(min(bisect_left(free, (size, 0)), len(free) - 1))
        else:
            before, number = 0, self.foreign()
        self.scratch[number] = device, max(before, size)
        return number

    def give_back(self, number: int) -> None:
        if number in self.scratch:
            device, size = self.scratch[number]
            insort(self._free[device], (size, number))
