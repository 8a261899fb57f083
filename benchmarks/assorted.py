"""Filters, distances, contractions, scans, dynamic programs and n-body, against serial Numba."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.comparison import Workload, mean_row
from benchmarks.harness import Options, Row
from benchmarks.loops.catalogue import ASSORTED
from benchmarks.loops.workloads import as_workload, measure_and_count


def workloads(options: Options) -> list[Workload]:
    return [as_workload(problem, options, ["Numba"]) for problem in ASSORTED.values()]


def rows(options: Options) -> Iterator[Row]:
    measurements = measure_and_count(workloads, options)
    yield from (each.row(0.9) for each in measurements)
    if measurements:
        yield mean_row("assorted kernels", measurements, 4)
