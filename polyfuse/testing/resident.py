"""Timing a kernel on arrays that are on its device already, so that no transfer counts."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array as DeviceArray
from pyopencl.array import to_device

from polyfuse.runtime.layouts import Placement, spanned_memory
from polyfuse.testing.timing import Timing, time_calls


def time_resident(
    compiled: Any,
    arguments: Mapping[str, Any],
    restored: Collection[str] = (),
    seconds: float = 0.2,
) -> Timing:
    """The arrays may be overwritten. Those in `restored` get their values back before each call."""
    device, own = compiled.device, dict(arguments)
    arrays = {n: a for n, a in arguments.items() if isinstance(a, np.ndarray) and a.size}
    memory = {n: spanned_memory(np.atleast_1d(a), Placement.of(a).span) for n, a in arrays.items()}
    saved = {name: memory[name].copy() for name in restored if name in memory}
    if not device.works_in_host_memory:
        for name, array in arrays.items():
            data = to_device(device.queue, memory[name]).base_data
            layout = {"strides": array.strides, "data": data}
            own[name] = DeviceArray(device.queue, array.shape, array.dtype, **layout)

    def restore() -> None:
        for name, values in saved.items():
            if device.works_in_host_memory:
                memory[name][...] = values
            else:
                cl.enqueue_copy(device.queue, own[name].base_data, values)

    def call() -> None:
        compiled(**own)
        device.queue.finish()

    return time_calls(call, seconds=seconds, prepare=restore)
