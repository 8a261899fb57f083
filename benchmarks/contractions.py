"""Matrix products under `jit`, against NumPy's BLAS. NumPy in and out, packing included."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import polyfuse as pf
from benchmarks.comparison import Measurement, mean_row, measure
from benchmarks.harness import Options, Row
from benchmarks.numpy_functions import product
from benchmarks.workload import OWN, Workload, called, close_to

TARGETS = {"matmul": 0.95, "GEMV": 0.9}
PRODUCTS = [
    *((n, n, n) for n in (256, 512, 1024, 2048)),
    *((251, 263, 257), (509, 523, 499), (1103, 1531, 997)),
]
MATRICES = [(4096, 4096), (3001, 4103)]
OTHER_SHAPES = {
    "few rows": ("ik,kj->ij", (32, 4096, 1024)),
    "few columns": ("ik,kj->ij", (20000, 512, 16)),
    "short depth": ("ik,kj->ij", (2048, 16, 2048)),
    "long depth": ("ik,kj->ij", (64, 100000, 64)),
    "left transposed": ("ki,kj->ij", (1024, 1024, 1024)),
    "right transposed": ("ik,jk->ij", (1024, 1024, 1024)),
    "small batches": ("bik,bkj->bij", (30000, 8, 8, 8)),
    "batches": ("bik,bkj->bij", (500, 64, 64, 64)),
}
"""Shapes that have no target. The sizes are in the order in which the letters first appear."""
WITH_NUMPY: dict[str, Callable[..., Any]] = {
    "ki,kj->ij": lambda a, b: a.T @ b,
    "ik,jk->ij": lambda a, b: a @ b.T,
    "ki,k->i": lambda a, b: b @ a,
}


def _operands(shapes: Sequence[Sequence[int]], dtype: str) -> list[Any]:
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.dtype(dtype)) for shape in shapes]


def _jitted(function: Callable[..., Any], a: Any, b: Any) -> Callable[[], Any]:
    return partial(pf.jit(function), a, b)


def _workload(kind: str, spec: str, sizes: Sequence[int], dtype: str) -> Workload:
    length = dict(zip(dict.fromkeys(filter(str.isalpha, spec)), sizes))
    *shapes, result = ([length[c] for c in part] for part in spec.replace("->", ",").split(","))
    with_numpy = WITH_NUMPY.get(spec, product)
    return Workload(
        f"{kind}, {dtype}, {'x'.join(map(str, sizes))}",
        partial(_operands, shapes, dtype),
        {OWN: partial(_jitted, with_numpy), "NumPy": called(with_numpy)},
        close_to(with_numpy, 100 * float(np.finfo(dtype).eps)),
        flops=2 * math.prod(sizes),
        bytes=np.dtype(dtype).itemsize * sum(map(math.prod, (*shapes, result))),
        dtype=dtype,
    )


def workloads(options: Options) -> Iterator[Workload]:
    for dtype in ("float32",) if options.quick else ("float32", "float64"):
        for sizes in [(103, 131, 97)] if options.quick else PRODUCTS:
            yield _workload("matmul", "ik,kj->ij", sizes, dtype)
        for shape in [(301, 403)] if options.quick else MATRICES:
            yield _workload("GEMV by rows", "ik,k->i", shape, dtype)
            yield _workload("GEMV by columns", "ki,k->i", shape, dtype)
    for kind, (spec, lengths) in () if options.quick else OTHER_SHAPES.items():
        yield _workload(kind, spec, lengths, "float32")


def _kind(measured: Measurement) -> str:
    return measured.workload.name.split()[0].rstrip(",")


def rows(options: Options) -> Iterator[Row]:
    measurements = []
    for each in measure(workloads, options):
        measurements.append(each)
        yield each.row(TARGETS.get(_kind(each)))
    for kind, title in (("matmul", "Matrix products from 256 to 2048"), ("GEMV", "Large GEMV")):
        if chosen := [each for each in measurements if _kind(each) == kind]:
            yield mean_row(title, chosen, baseline="NumPy's BLAS", least=TARGETS[kind])
