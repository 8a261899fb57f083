"""The time per element at a size that is out of the caches, and at ten times that size."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from functools import partial

import numpy as np

import polyfuse as pf
from benchmarks import numpy_functions
from benchmarks.fusion import random_arrays
from benchmarks.harness import Options, Row, in_new_process
from polyfuse.testing.timing import time_calls

NAMES = ("bias + GELU", "softmax", "RMS norm", "two-stage blur", "GEMV")
ROWS, COLUMNS, LIMIT = 8_000, 1103, 1.5


def time_per_element(name: str, rows: int) -> list[float]:
    reference, times = numpy_functions.with_numpy()[name], []
    function = pf.jit(reference)
    small = random_arrays(numpy_functions.SHAPES[name](rows, COLUMNS))
    for copies in (1, 10):
        arrays = [np.tile(small[0], (copies, 1)), *small[1:]]
        expected = reference(small[0][:9], *small[1:])
        np.testing.assert_allclose(function(*arrays)[: len(expected)], expected, 1e-4, 1e-4)
        times.append(time_calls(partial(function, *arrays), seconds=0.3).median / arrays[0].size)
    return times


def rows(options: Options) -> Iterator[Row]:
    count = ROWS // 10 if options.quick else ROWS
    for name in filter(options.wants, NAMES):
        samples = [in_new_process(time_per_element, name, count) for _ in range(options.rounds)]
        small, large = map(statistics.median, zip(*samples))
        yield Row(
            f"{name}, {10 * count:,} rows",
            f"{large * 1e9:.2f} ns an element",
            f"{small * 1e9:.2f} ns at {count:,} rows",
            f"{large / small:.2f}x as long",
            f"{LIMIT}x or less",
            large / small <= LIMIT,
        )
