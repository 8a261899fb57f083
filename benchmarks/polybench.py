"""The 30 kernels of PolyBench/C 4.2 under `jit`, against compilers that get the same loops."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from benchmarks.comparison import Workload, mean_row
from benchmarks.harness import Options, Row
from benchmarks.loops.catalogue import POLYBENCH
from benchmarks.loops.workloads import as_workload, measure_and_count
from polyfuse.testing.timing import format_seconds

MEAN_SPEEDUPS = {"gcc": 4, "Polly": 1.5, "Numba": None}


def workloads(options: Options) -> list[Workload]:
    return [as_workload(problem, options, list(MEAN_SPEEDUPS)) for problem in POLYBENCH.values()]


def rows(options: Options) -> Iterator[Row]:
    measurements = measure_and_count(workloads, options)
    if not measurements:
        return
    yield from (each.row(0.9, ["gcc"], also=["Polly", "Numba"]) for each in measurements)
    for peer, wanted in MEAN_SPEEDUPS.items():
        yield mean_row("PolyBench", measurements, wanted, [peer])
    if cold := [each.cold_seconds for each in measurements if each.cold_seconds is not None]:
        for name, seconds, limit in (
            ("median", statistics.median(cold), 5),
            ("worst", max(cold), 30),
        ):
            label = f"scheduling and building, {name}"
            yield Row(label, format_seconds(seconds), "", "", f"under {limit} s", seconds < limit)
