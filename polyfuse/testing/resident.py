"""Timing a kernel on arrays that are on its device already, so that no transfer counts."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from polyfuse.runtime.backend import Device
from polyfuse.runtime.layouts import Placement, spanned_memory
from polyfuse.testing.timing import Timing, time_calls


class Resident:
    """Arguments on a device. The arrays that they are made from may be overwritten."""

    def __init__(
        self, device: Device, arguments: Mapping[str, Any], restored: Collection[str] = ()
    ) -> None:
        self._device, self._arguments = device, dict(arguments)
        self._saved = []
        for name, array in arguments.items():
            if isinstance(array, np.ndarray) and array.size:
                place = Placement.of(array)
                memory = values = spanned_memory(np.atleast_1d(array), place.span)
                if not device.works_in_host_memory:
                    memory = device.allocate(values.nbytes)
                    self._write(memory, values)
                    layout = array.shape, array.dtype, array.strides, place.offset * array.itemsize
                    self._arguments[name] = device.view(memory, *layout)
                if name in restored:
                    self._saved.append((memory, values.copy()))

    def _write(self, memory: Any, values: Any) -> None:
        if isinstance(memory, np.ndarray):
            memory[...] = values
        else:
            source = self._device.mirror(values, False)
            self._device.copy(memory, 0, source, 0, values.nbytes, [])
            self._device.finish()

    def restore(self) -> None:
        """Give the arrays that were named in `restored` their first values again."""
        for memory, values in self._saved:
            self._write(memory, values)

    def run(self, compiled: Any) -> None:
        """Start a call. The device's `seconds_of` waits for it."""
        compiled(**self._arguments)


def time_resident(
    compiled: Any,
    arguments: Mapping[str, Any],
    restored: Collection[str] = (),
    seconds: float = 0.2,
) -> Timing:
    """The arrays may be overwritten. Those in `restored` get their values back before each call."""
    resident = Resident(compiled.device, arguments, restored)
    call, stopwatch = partial(resident.run, compiled), compiled.device.seconds_of
    return time_calls(call, seconds=seconds, prepare=resident.restore, stopwatch=stopwatch)
