"""A problem as a workload. Every implementation works in place, on the same arrays."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

import polyfuse as pf
from benchmarks.comparison import OWN, Measurement, Workload, measure
from benchmarks.harness import Options
from benchmarks.loops import peers
from benchmarks.loops.catalogue import PROBLEMS
from benchmarks.loops.problem import Problem
from polyfuse.analysis.counts import count
from polyfuse.analysis.types import infer_types

_SAMPLE = 100_000
_TOLERANCE = 1e-9


def _with_polyfuse(problem: Problem, arguments: Mapping[str, Any]) -> Callable[[], Any]:
    return partial(pf.jit(problem.kernel()), **arguments)


_PREPARE: dict[str, Callable[..., Callable[[], Any]]] = {
    OWN: _with_polyfuse,
    "gcc": partial(peers.with_c, "gcc"),
    "Polly": partial(peers.with_c, "Polly"),
    "Numba": peers.with_numba,
}


def _sizes(problem: Problem, options: Options) -> dict[str, int]:
    return {name: size // 3 + 1 if options.quick else size for name, size in problem.sizes.items()}


def measure_and_count(
    workloads: Callable[[Options], list[Workload]], options: Options
) -> list[Measurement]:
    """Counting is left to this process, as it would cost the timed ones memory and time."""
    measurements = measure(workloads, options)
    for each in measurements:
        problem = PROBLEMS[each.workload.name]
        kernel = problem.kernel()
        types = infer_types(kernel.nest, {}, kernel.unit.callables_table)
        counts = count(kernel.nest, _sizes(problem, options), types)
        each.workload = replace(each.workload, flops=counts.flops or 0, bytes=counts.bytes)
    return measurements


def as_workload(problem: Problem, options: Options, peer_names: Sequence[str]) -> Workload:
    sizes = _sizes(problem, options)
    names = [*problem.shapes, *problem.scalars, *sizes]

    def prepare(implementation: str, *values: Any) -> Callable[[], Any]:
        call = _PREPARE[implementation](problem, dict(zip(names, values)))

        def run() -> Any:
            call()
            return values

        return run

    def samples(values: Sequence[Any]) -> list[Any]:
        """The sum of each row, and evenly spread elements, of each array."""
        arrays = [problem.compared(array) for array in values[: len(problem.shapes)]]
        return [x for a in arrays for x in (a.sum(-1), a.ravel()[:: a.size // _SAMPLE | 1])]

    def check(result: Sequence[Any], *originals: Any) -> None:
        """Against gcc, whose result is kept beside the builds, as it takes long."""
        key = sha256((peers.c_source(problem, sizes) + repr(problem.scalars)).encode()).hexdigest()
        path = Path(os.environ["POLYFUSE_CACHE_DIR"], "expected", f"{key}.npz")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, *samples(prepare("gcc", *map(np.copy, originals))()))
        for actual, expected in zip(samples(result), np.load(path).values(), strict=True):
            assert (abs(actual - expected) <= _TOLERANCE * abs(expected).max()).all()

    return Workload(
        problem.name,
        lambda: list(problem.arguments(sizes).values()),
        {name: partial(prepare, name) for name in (OWN, *peer_names)},
        check,
        dtype="float64",
        in_place=True,
    )
