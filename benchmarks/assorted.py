"""Filters, distances, contractions, scans, dynamic programs and n-body, against compilers."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.harness import Options, Row
from benchmarks.loops.catalogue import ASSORTED
from benchmarks.loops.workloads import as_workload, compared
from benchmarks.workload import Workload


def workloads(options: Options) -> list[Workload]:
    return [as_workload(problem, options) for problem in ASSORTED.values()]


def rows(options: Options) -> Iterator[Row]:
    return compared("assorted kernels", workloads, options)
