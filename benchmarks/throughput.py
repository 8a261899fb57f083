"""Whole calls, from NumPy arrays to a new NumPy array, against each peer."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

import numpy as np

from benchmarks.harness import Row, in_new_process
from benchmarks.workloads import WORKLOADS
from polyfuse.testing.timing import format_seconds, time_calls


def time_implementation(name: str, implementation: str) -> float:
    workload = WORKLOADS[name]
    function, arguments = workload.implementations[implementation](), workload.arguments()
    seconds = time_calls(lambda: function(**arguments), seconds=1).median
    exact = {key: np.asarray(value, np.float64) for key, value in arguments.items()}
    expected = workload.implementations["numpy"]()(**exact)
    scale = np.abs(expected).mean()
    np.testing.assert_allclose(function(**arguments), expected, rtol=1e-5, atol=1e-5 * scale)
    return seconds


def rows(rounds: int) -> Iterator[Row]:
    for name, workload in WORKLOADS.items():
        # Taking turns spreads a noisy spell over all of them.
        samples = [
            {
                each: in_new_process(time_implementation, name, each)
                for each in workload.implementations
            }
            for _ in range(rounds)
        ]
        own = statistics.median(sample["polyfuse"] for sample in samples)
        for peer, wanted in workload.speedups.items():
            other = statistics.median(sample[peer] for sample in samples)
            yield Row(
                f"{name}, {workload.size}",
                format_seconds(own),
                f"{format_seconds(other)} ({peer})",
                f"{other / own:.1f}x faster",
                f"{wanted:g}x or more",
                other / own >= wanted,
            )
