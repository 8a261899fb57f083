"""What tracing costs: the first call as a function grows, and a warm call on a tiny array."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import polyfuse as pf
from benchmarks.harness import Options, Row, in_new_process
from polyfuse.formatting import format_seconds
from polyfuse.testing.timing import time_calls

SHORT, LONG = 20, 200
MOST_EXTRA_SECONDS = 5e-6


def time_first_call(operations: int) -> float:
    """Each step has five operations and uses its input three times, so a tree would explode."""

    def chain(x: Any) -> Any:
        # A loop over a long range would be compiled as a loop, and not traced.
        for _ in [None] * (operations // 5):
            x = np.maximum(x * x * 0.25, x) * 0.5 + 0.125
        return x

    x = np.linspace(-1, 1, 1000, dtype=np.float32)
    pf.jit(lambda x: -x)(x)  # The first build of a process also starts the OpenCL compiler.
    start = time.perf_counter()
    result = pf.jit(chain)(x)
    seconds = time.perf_counter() - start
    np.testing.assert_allclose(result, chain(x), rtol=1e-5)
    return seconds


def time_warm_calls() -> tuple[float, float]:
    """A traced function and the same kernel under `jit`. They take turns."""
    x, traced = np.ones(16, np.float32), pf.jit(lambda x: 2 * x)
    kernel = pf.jit(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]"))
    np.testing.assert_array_equal(traced(x), kernel(x=x))
    calls = (lambda: traced(x), lambda: kernel(x=x))
    pairs = [[time_calls(call).median for call in calls] for _ in range(15)]
    return statistics.median(p[0] for p in pairs), statistics.median(p[1] for p in pairs)


def rows(options: Options) -> Iterator[Row]:
    if not options.wants("traced"):
        return
    uncached = {"POLYFUSE_NO_CACHE": "1", "POCL_KERNEL_CACHE": "0"}
    short, long = (
        statistics.median(
            in_new_process(time_first_call, n, **uncached) for _ in range(options.rounds)
        )
        for n in (SHORT, LONG)
    )
    yield Row(
        f"first call of {LONG} traced operations",
        format_seconds(long),
        f"{format_seconds(short)} ({SHORT} operations)",
        f"{long / short:.1f}x as long",
        f"{LONG // SHORT}x or less",
        long / short <= LONG / SHORT,
    )
    samples = [in_new_process(time_warm_calls) for _ in range(options.rounds)]
    own, kernel = map(statistics.median, zip(*samples))
    yield Row(
        "a traced call on 16 floats",
        format_seconds(own),
        f"{format_seconds(kernel)} (the kernel under jit)",
        f"{(own - kernel) * 1e6:+.1f} us",
        f"{format_seconds(MOST_EXTRA_SECONDS)} more, or less",
        own - kernel <= MOST_EXTRA_SECONDS,
    )
