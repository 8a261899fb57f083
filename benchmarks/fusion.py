"""NumPy functions under `jit`, against the fastest peer.

polyfuse takes and returns NumPy arrays. PyTorch and JAX get their own arrays, made beforehand.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import polyfuse as pf
from benchmarks import numpy_functions as functions
from benchmarks.comparison import mean_row, measure
from benchmarks.harness import Options, Row
from benchmarks.workload import OWN, Workload, called, close_to, with_jax, with_torch

SIZES = [(4096, 1024), (3002, 1103)]
_PEERS = "the fastest of NumPy, numexpr, Numba, PyTorch, `torch.compile` and JAX"


def random_arrays(shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def _fused(name: str, *arrays: Any) -> Callable[[], Any]:
    function = pf.jit(functions.with_numpy()[name])
    function(*arrays)
    if name not in functions.PRODUCTS:
        (variant,) = function.variants
        assert len(variant.generated.schedule) == 1, f"{name} takes several launches"
        assert all(s.per_started_group for s in variant.generated.scratch), f"{name} stores a lot"
    return partial(function, *arrays)


def with_numba(name: str, parallel: bool, *arrays: Any) -> Callable[[], Any]:
    from benchmarks.numba_functions import compiled

    return partial(compiled(name, parallel), *arrays)


def workload(name: str, shapes: Sequence[tuple[int, ...]]) -> Workload:
    with_numpy = functions.with_numpy()[name]
    implementations = {
        OWN: partial(_fused, name),
        "NumPy": called(with_numpy),
        "PyTorch": with_torch(lambda: functions.with_torch()[name]),
        "torch.compile": with_torch(lambda: functions.with_torch()[name], compiled=True),
        "JAX": with_jax(lambda: functions.with_jax()[name]),
    }
    if name not in functions.PRODUCTS:
        implementations["numexpr"] = lambda *x: partial(functions.with_numexpr()[name], *x)
    if name not in functions.PRODUCTS or name == "GEMV":
        implementations["Numba"] = partial(with_numba, name, False)
        implementations["parallel Numba"] = partial(with_numba, name, True)
    written, flops = functions.costs(name, shapes)
    return Workload(
        f"{name}, {'x'.join(map(str, shapes[0]))}",
        partial(random_arrays, shapes),
        implementations,
        close_to(with_numpy, 1e-5),
        flops=flops,
        bytes=4 * (written + sum(map(math.prod, shapes))),
    )


def workloads(options: Options) -> Iterator[Workload]:
    for name in functions.SHAPES:
        for size in SIZES[-1:] if options.quick else SIZES:
            yield workload(name, functions.SHAPES[name](*size))


def rows(options: Options) -> Iterator[Row]:
    measurements = []
    for each in measure(workloads, options):
        measurements.append(each)
        calls_blas = each.workload.name.startswith(functions.PRODUCTS)
        yield each.row(0.9, also=["NumPy"] if calls_blas else [])
    if measurements:
        yield mean_row("Large NumPy functions", measurements, 1.3, baseline=_PEERS, least=0.9)
