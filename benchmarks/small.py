"""Work of 10 us to 1 ms, against the fastest of NumPy, Numba, JAX and PyTorch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import polyfuse as pf
from benchmarks import fusion, programs
from benchmarks.comparison import mean_row, measure
from benchmarks.harness import Options, Row
from benchmarks.numpy_functions import SHAPES
from benchmarks.workload import OWN, Workload, called, close_to, with_jax, with_torch

MEAN, LEAST = 1.3, 0.85
_SIZES = [(128, 768), (301, 1103)]
_MATRICES = [(1024, 1024), (701, 1103)]
_PRODUCTS = [(256, 256, 256), (251, 263, 257)]
_WIDTHS = [(1024, 1024, 1024, 1024), (784, 500, 250, 10)]
_LEFT_OUT = ("numexpr", "torch.compile")


def laplacian(u: Any) -> Any:
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def _laplacian(n: int, m: int) -> Workload:
    implementations = {
        OWN: lambda u: partial(pf.jit(laplacian), u),
        "NumPy": called(laplacian),
        "PyTorch": with_torch(lambda: laplacian),
        "JAX": with_jax(lambda: laplacian),
        "Numba": partial(fusion.with_numba, "Laplacian", False),
        "parallel Numba": partial(fusion.with_numba, "Laplacian", True),
    }
    arguments = partial(fusion.random_arrays, [(n, m)])
    check = close_to(laplacian, 1e-5)
    return Workload(f"Laplacian, {n}x{m}", arguments, implementations, check, bytes=8 * n * m)


def _all() -> Iterator[Workload]:
    for name in ("RMS norm", "layer norm", "two-stage blur"):
        yield from (fusion.workload(name, SHAPES[name](*size)) for size in _SIZES)
    yield from (_laplacian(*size) for size in _SIZES)
    yield from (fusion.workload("GEMV", [(n, m), (m,)]) for n, m in _MATRICES)
    yield from (fusion.workload("matmul", [(n, k), (k, m)]) for n, k, m in _PRODUCTS)
    for widths in _WIDTHS:
        network = programs.workload("ReLU", 1, widths)
        in_numba = {"Numba": partial(fusion.with_numba, "perceptron", False)}
        yield replace(network, implementations={**network.implementations, **in_numba})


def workloads(options: Options) -> Iterator[Workload]:
    for each in list(_all())[1::2] if options.quick else _all():
        kept = {n: x for n, x in each.implementations.items() if n not in _LEFT_OUT}
        yield replace(each, implementations=kept)


def rows(options: Options) -> Iterator[Row]:
    measurements = []
    for each in measure(workloads, options):
        measurements.append(each)
        yield each.row(LEAST)
    if measurements:
        peers = "the fastest of NumPy, Numba, PyTorch and JAX"
        yield mean_row("Work of 10 us to 1 ms", measurements, MEAN, baseline=peers, least=LEAST)
