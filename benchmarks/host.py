"""The host launcher on a busy machine, and its math functions beside PoCL's."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

import polyfuse as pf
from benchmarks.harness import Options, Row, in_new_process
from polyfuse.formatting import format_seconds
from polyfuse.testing.timing import time_calls

MOST_SLOWDOWN = 1.5
ROWS = (32, 512, 8192)
FUNCTIONS = ("exp", "log", "tanh", "sin", "tan", "arctan", "sinh", "cbrt", "expm1", "log1p", "log2")


def mean_call(rows: int, seconds: float) -> float:
    """The mean, since a median would hide the calls that wait for a worker without a core."""

    @pf.jit
    def normalised(x: np.ndarray) -> np.ndarray:
        e = np.exp(x - x.max())
        return e / e.sum()

    x = np.random.default_rng(0).random((rows, 512), np.float32)
    for _ in range(3):
        normalised(x)
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        normalised(x)
        calls += 1
    return elapsed / calls


@contextmanager
def _every_core_busy() -> Iterator[None]:
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: 0"]))
            stack.callback(process.kill)
        yield


def _under_load(rows: int, options: Options) -> Row:
    measure = partial(in_new_process, mean_call, rows, 0.1 if options.quick else 1.0)
    with _every_core_busy():
        rounds = [(measure(), measure(POLYFUSE_NUM_THREADS="1")) for _ in range(options.rounds)]
    own, alone = map(statistics.median, zip(*rounds))
    return Row(
        f"softmax of all of {rows}x512, every core busy",
        format_seconds(own),
        f"{format_seconds(alone)} (one thread)",
        f"{own / alone:.2f}x the time",
        f"{MOST_SLOWDOWN}x or less",
        own <= MOST_SLOWDOWN * alone,
    )


def _math(name: str, dtype: str, options: Options) -> Row:
    x = np.random.default_rng(0).uniform(0.1, 4, 1 << 20).astype(dtype)
    function = getattr(np, name)
    calls = [partial(pf.jit(lambda x: function(x), device), x) for device in ("host", "cpu")]
    rounds = [[time_calls(c, seconds=0.05).median for c in calls] for _ in range(options.rounds)]
    own, opencl = map(statistics.median, zip(*rounds))
    baseline, result = f"{format_seconds(opencl)} (PyOpenCL)", f"{opencl / own:.2f}x"
    return Row(f"{name}, {dtype}", format_seconds(own), baseline, result, "1x", own <= opencl)


def rows(options: Options) -> Iterator[Row]:
    if options.wants("softmax, every core busy"):
        yield from (_under_load(count, options) for count in ROWS)
    for name in filter(options.wants, FUNCTIONS if options.opencl else ()):
        yield from (_math(name, dtype, options) for dtype in ("float32", "float64"))
