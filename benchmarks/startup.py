"""The first call in a new process, with the disk cache empty and then filled."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Iterator

from benchmarks.harness import Row, in_new_process
from benchmarks.workloads import WORKLOADS
from polyfuse.testing.timing import format_seconds

LIMIT = 0.1


def time_first_call(name: str) -> float:
    """Everything after the imports: making the kernel, opening the device, and the call."""
    workload = WORKLOADS[name]
    arguments = workload.arguments()
    start = time.perf_counter()
    workload.implementations["polyfuse"]()(**arguments)
    return time.perf_counter() - start


def cold_and_warm(name: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        # PoCL's own cache is empty both times, so the gain is that of polyfuse's alone.
        return [
            in_new_process(
                time_first_call,
                name,
                POLYFUSE_CACHE_DIR=f"{folder}/polyfuse",
                POCL_CACHE_DIR=f"{folder}/pocl-{run}",
            )
            for run in ("cold", "warm")
        ]


def rows(rounds: int) -> Iterator[Row]:
    for name in WORKLOADS:
        cold, warm = map(statistics.median, zip(*(cold_and_warm(name) for _ in range(rounds))))
        yield Row(
            f"{name}, first call, warm cache",
            format_seconds(warm),
            f"{format_seconds(cold)} (cold)",
            f"{warm / cold:.1%} of cold",
            f"{LIMIT:.0%} or less",
            warm / cold <= LIMIT,
        )
