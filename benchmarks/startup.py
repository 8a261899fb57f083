"""The first call in a new process, with the disk cache empty and then filled."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Iterator

import polyfuse as pf
from benchmarks.harness import Options, Row, in_new_process
from polyfuse.cli.demo_kernels import EXAMPLES
from polyfuse.testing.timing import format_seconds

LIMIT = 0.1
COLD_SECONDS = 2
_EXAMPLES = {example.name: example for example in EXAMPLES}


def time_first_call(name: str, traced: bool) -> float:
    """Everything after the imports: making the kernel, opening the device, and the call."""
    example = _EXAMPLES[name]
    arguments = example.arguments(4096, 1024)
    start = time.perf_counter()
    pf.jit(example.with_numpy if traced else example.kernel())(**arguments)
    return time.perf_counter() - start


def cold_and_warm(name: str, traced: bool) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        # PoCL's own cache is empty both times, so the gain is that of polyfuse's alone.
        return [
            in_new_process(
                time_first_call,
                name,
                traced,
                POLYFUSE_CACHE_DIR=f"{folder}/polyfuse",
                POCL_CACHE_DIR=f"{folder}/pocl-{run}",
            )
            for run in ("cold", "warm")
        ]


def rows(options: Options) -> Iterator[Row]:
    for name in filter(options.wants, _EXAMPLES):
        (cold, warm), (traced, _) = (
            map(statistics.median, zip(*(cold_and_warm(name, t) for _ in range(options.rounds))))
            for t in (False, True)
        )
        yield Row(
            f"{name} in NumPy, first call, cold",
            format_seconds(traced),
            "",
            "",
            f"under {COLD_SECONDS} s",
            traced < COLD_SECONDS,
        )
        yield Row(
            f"{name}, first call, warm cache",
            format_seconds(warm),
            f"{format_seconds(cold)} (cold)",
            f"{warm / cold:.1%} of cold",
            f"{LIMIT:.0%} or less",
            warm / cold <= LIMIT,
        )
