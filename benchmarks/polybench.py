"""The 30 kernels of PolyBench/C 4.2 under `jit`, against compilers that get the same loops."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from benchmarks.harness import Options, Row
from benchmarks.loops.catalogue import POLYBENCH
from benchmarks.loops.workloads import as_workload, compared
from benchmarks.workload import Workload
from polyfuse.formatting import format_seconds


def workloads(options: Options) -> list[Workload]:
    return [as_workload(problem, options) for problem in POLYBENCH.values()]


def rows(options: Options) -> Iterator[Row]:
    cold = []
    for row in compared("PolyBench", workloads, options):
        yield row
        if row.details.get("cold_seconds") is not None:
            cold.append(row.details["cold_seconds"])
    if cold:
        for name, seconds, limit in (
            ("median", statistics.median(cold), 5),
            ("worst", max(cold), 30),
        ):
            label = f"scheduling and building, {name}"
            yield Row(label, format_seconds(seconds), "", "", f"under {limit} s", seconds < limit)
