"""The most that a device can compute and move in a second, measured by polyfuse's own kernels.

Each is measured when it is first asked for, and kept for the life of the process.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from polyfuse.frontend.creation import make_kernel
from polyfuse.ir.kernel import Kernel
from polyfuse.program.compiled import compile
from polyfuse.runtime.devices import Device, get_device
from polyfuse.testing.resident import time_resident
from polyfuse.transform import split_iname

# Enough independent multiply-adds to hide their latency, and few enough for 16 registers.
_CHAINS = 12
_ROUNDS = 4096
# An operating system may take a while to spread new threads over the cores.
_SECONDS = 0.4
_BEYOND_CACHES = 512 << 20


def peak_flops(dtype: Any = np.float32, device: Any = None) -> float:
    """Operations per second, in multiply-adds on registers. Each counts as two."""
    return _peak_flops(np.dtype(dtype), get_device(device))


def peak_bandwidth(device: Any = None) -> float:
    """Bytes per second, read and written, on an array that no cache can hold."""
    return _peak_bandwidth(get_device(device))


@cache
def _peak_flops(dtype: np.dtype[Any], device: Device) -> float:
    chains = [f"t{number}" for number in range(_CHAINS)]
    lines = [
        "for i",
        *(f"<> {name} = x[i] + {number}" for number, name in enumerate(chains)),
        "for r",
        *(f"{name} = {name}*factor + term" for name in chains),
        "end",
        f"y[i] = {' + '.join(chains)}",
        "end",
    ]
    kernel = make_kernel("{[i,r]: 0<=i<n and 0<=r<rounds}", lines, name="multiply_add")
    length = device.target.cores * (8192 if device.target.kind == "cpu" else 16384)
    x = np.ones(length, dtype)
    values = {"factor": dtype.type(0.5), "term": dtype.type(1), "rounds": _ROUNDS}
    seconds = _least_seconds(kernel, 256, device, x=x, y=np.empty_like(x), **values)
    return 2 * _CHAINS * _ROUNDS * length / seconds


@cache
def _peak_bandwidth(device: Device) -> float:
    # An update in place is the best case: a plain store first fetches the line that it replaces.
    kernel = make_kernel("{[i]: 0<=i<n}", "y[i] = 1 - y[i]", name="update")
    y = np.ones(min(_BEYOND_CACHES, device.max_allocation) // 4, np.float32)
    return 2 * y.nbytes / _least_seconds(kernel, 16384, device, y=y)


def _least_seconds(kernel: Kernel, block: int, device: Device, **arguments: Any) -> float:
    """The time of the least disturbed call. On a CPU, a group runs `block` iterations."""
    length, tag = block, "vec"
    if device.target.kind != "cpu":
        length, tag = min(256, device.target.max_group_size), "l.0"
    kernel = split_iname(kernel, "i", length, outer_tag="g.0", inner_tag=tag)
    return min(time_resident(compile(kernel, device), arguments, seconds=_SECONDS).samples)
