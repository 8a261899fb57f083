"""Functions of three or more operations on tiny arrays, where the call is all that counts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import polyfuse as pf
from benchmarks import numpy_functions as functions
from benchmarks.comparison import mean_row, measure
from benchmarks.fusion import random_arrays
from benchmarks.harness import Options, Row
from benchmarks.workload import OWN, Workload, called, close_to

_SIZES = [(2, 16), (3, 37)]


def squares(x: Any, y: Any) -> Any:
    """Three operations without a scalar or a broadcast, which is NumPy's best case."""
    return x * x + y * y


def _jitted(function: Callable[..., Any], *arrays: Any) -> Callable[[], Any]:
    return partial(pf.jit(function), *arrays)


def workloads(options: Options) -> Iterator[Workload]:
    for n, m in _SIZES[-1:] if options.quick else _SIZES:
        cases: dict[str, Any] = {"sum of two squares": (squares, [(n, m), (n, m)])}
        for name in ("bias + GELU", "softmax", "RMS norm"):
            cases[name] = functions.with_numpy()[name], functions.SHAPES[name](n, m)
        for name, (function, shapes) in cases.items():
            yield Workload(
                f"{name}, {n}x{m}",
                partial(random_arrays, shapes),
                {OWN: partial(_jitted, function), "NumPy": called(function)},
                close_to(function, 1e-5),
            )


def rows(options: Options) -> Iterator[Row]:
    measurements = []
    for each in measure(workloads, options):
        measurements.append(each)
        yield each.row(1)
    if measurements:
        yield mean_row("Calls on tiny arrays", measurements, baseline="NumPy", least=1)
