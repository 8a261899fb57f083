"""Finite elements, sparse matrices, particles and lattices, against Numba and SciPy."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

import polyfuse as pf
from benchmarks.application_codes import CODES, Code
from benchmarks.comparison import mean_row, measure
from benchmarks.harness import Options, Row
from benchmarks.loops.peers import NUMBA_OPTIONS
from benchmarks.workload import OWN, Check, NoParallelLoop, Workload

_MEAN, _LEAST = 1.3, 0.85
_MEBIBYTES = (6, 320)
_FORMS = ("kernel", "Python loops")
_KERNELS: dict[str, Callable[..., Any]] = {
    "kernel": pf.jit,
    "as written": pf.compile,
    "unchecked": partial(pf.jit, check_bounds=False),
}
_OWN_BASELINES = {"as written": 1.0, "unchecked": 0.91}
"""A schedule is no slower than the written loops, and checks add at most a tenth."""
_INDIRECT = ("conjugate gradients", "Lennard-Jones", "assembly", "histogram")
_TOLERANCE, _SAMPLE = 1e-9, 100_000


def _with_numba(code: Code, is_parallel: bool) -> Callable[..., Any]:
    import numba

    loops = code.in_parallel if is_parallel and code.in_parallel else code.loops
    if is_parallel and "prange" not in loops.__code__.co_names:
        raise NoParallelLoop
    names = {"prange": numba.prange, "THREADS": len(os.sched_getaffinity(0))}
    function = FunctionType(loops.__code__, loops.__globals__ | names)
    # Numba's cache tells functions apart by name, and not by their options.
    function.__qualname__ += "_parallel" if is_parallel else "_serial"
    return numba.njit(function, parallel=is_parallel, cache=True, **NUMBA_OPTIONS)


def _prepared(code: Code, implementation: str, *values: Any) -> Callable[[], Any]:
    if implementation in _KERNELS:
        kernel = _KERNELS[implementation](pf.make_kernel(code.domains, code.instructions))
        call = partial(kernel, **dict(zip(code.loops.__code__.co_varnames, values)))
    elif implementation == "Python loops":
        call = partial(pf.jit(code.loops, strict=True), *values)
    elif implementation == "SciPy":
        assert code.with_scipy is not None
        call = code.with_scipy(*values)
    else:
        call = partial(_with_numba(code, implementation == "parallel Numba"), *values)
    return lambda: (call(), values)[1]


def _samples(values: Sequence[Any]) -> list[Any]:
    arrays = [each for each in values if isinstance(each, np.ndarray)]
    return [x for a in arrays for x in (a.sum(), a.ravel()[:: a.size // _SAMPLE | 1].copy())]


def _make_check(code: Code, *values: Any) -> Check:
    return partial(_require_close, _samples(_prepared(code, "Numba", *copy.deepcopy(values))()))


def _require_close(samples: Sequence[Any], result: Sequence[Any]) -> None:
    for actual, expected in zip(_samples(result), samples, strict=True):
        expected = np.asarray(expected, float)
        assert (
            abs(actual - expected) <= _TOLERANCE * (abs(expected) + np.median(abs(expected)))
        ).all()


def _arguments(code: Code, mebibytes: int) -> list[Any]:
    return list(code.arguments(np.random.default_rng(0), mebibytes << 20).values())


def workloads(options: Options) -> Iterator[Workload]:
    for form in _FORMS:
        for size in _MEBIBYTES[:1] if options.quick else _MEBIBYTES:
            for name, code in CODES.items():
                peers = ["Numba", "parallel Numba", *["SciPy"] * bool(code.with_scipy)]
                if form == "kernel":
                    peers += ["as written", *["unchecked"] * (name in _INDIRECT)]
                yield Workload(
                    f"{name}, {size} MiB, {form}",
                    partial(_arguments, code, size),
                    {OWN: partial(_prepared, code, form)}
                    | {peer: partial(_prepared, code, peer) for peer in peers},
                    partial(_make_check, code),
                    dtype="float64",
                    in_place=True,
                )


def rows(options: Options) -> Iterator[Row]:
    measurements, peers = [], ("Numba", "parallel Numba", "SciPy")
    for each in measure(workloads, replace(options, opencl=False)):
        measurements.append(each)
        yield each.row(_LEAST, [peer for peer in peers if peer in each.workload.peers])
    for form in _FORMS:
        own = [each for each in measurements if each.workload.name.endswith(form)]
        title = f"Applications as {form.replace('kernel', 'kernels')}"
        baseline = "the fastest of Numba and SciPy"
        row = mean_row(title, own, _MEAN, peers, baseline=baseline, least=_LEAST)
        yield replace(row, details=row.details | {"is_headline": True})
    for name, least in _OWN_BASELINES.items():
        yield mean_row("The same kernels", measurements, None, [name], baseline=name, least=least)
