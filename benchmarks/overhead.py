"""The cost of a call on a tiny array, against the least that OpenCL can do."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

import numpy as np
import pyopencl as cl

import polyfuse as pf
from benchmarks.harness import Options, Row, in_new_process
from polyfuse.formatting import format_seconds
from polyfuse.runtime.devices import get_device
from polyfuse.testing.timing import time_calls

NAME = "a call on 16 floats, on PyOpenCL"
LIMIT = 2


def time_both() -> tuple[float, float]:
    """A polyfuse call, and a launch whose arguments are set already. They take turns."""
    x, device = np.ones(16, np.float32), get_device("cpu")
    twice = pf.jit(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]"), device)
    np.testing.assert_array_equal(twice(x=x), 2 * x)

    source = "kernel void twice(global float *x) { x[get_global_id(0)] *= 2; }"
    bare = cl.Kernel(cl.Program(device.context, source).build(), "twice")
    buffer = cl.Buffer(device.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x)
    bare.set_arg(0, buffer)

    def launch() -> None:
        cl.enqueue_nd_range_kernel(device.queue, bare, x.shape, x.shape).wait()

    pairs = [(time_calls(lambda: twice(x=x)).median, time_calls(launch).median) for _ in range(15)]
    return statistics.median(p[0] for p in pairs), statistics.median(p[1] for p in pairs)


def rows(options: Options) -> Iterator[Row]:
    if not options.wants(NAME):
        return
    own, bare = map(
        statistics.median, zip(*(in_new_process(time_both) for _ in range(options.rounds)))
    )
    yield Row(
        NAME,
        format_seconds(own),
        f"{format_seconds(bare)} (bare launch and wait)",
        f"{own / bare:.2f}x as long",
        f"{LIMIT}x or less",
        own / bare <= LIMIT,
    )
