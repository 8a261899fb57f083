"""A problem as a workload. Every implementation works in place, on the same arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import polyfuse as pf
from benchmarks.comparison import Workloads, mean_row, measure
from benchmarks.harness import Options, Row
from benchmarks.loops import peers
from benchmarks.loops.catalogue import PROBLEMS
from benchmarks.loops.problem import Problem
from benchmarks.loops.sources import c_source
from benchmarks.workload import OWN, Check, Workload
from polyfuse.analysis.counts import count
from polyfuse.analysis.types.inference import infer_types

MEAN_SPEEDUP, LEAST_SPEEDUP = 2, 0.9
_SAMPLE = 100_000
_TOLERANCE = 1e-9


def compared(title: str, workloads: Workloads, options: Options) -> Iterator[Row]:
    """Each kernel against its fastest peer, then the means."""
    measurements = []
    for each in measure(workloads, options):
        each.workload = _counted(each.workload, options)
        measurements.append(each)
        in_c = each.fastest(peers.C_PEERS)
        yield each.row(LEAST_SPEEDUP, also=[in_c] if in_c and in_c != each.fastest() else [])
    if measurements:
        yield mean_row(title, measurements, baseline="the fastest of gcc, Polly and Numba")
        yield mean_row(
            title,
            measurements,
            MEAN_SPEEDUP,
            peers.C_PEERS,
            baseline="the fastest of gcc and Polly",
            least=LEAST_SPEEDUP,
        )


def as_workload(problem: Problem, options: Options) -> Workload:
    sizes, cache = _sizes(problem, options), Path(options.peer_cache)
    names = [*problem.shapes, *problem.scalars, *sizes]

    def prepare(implementation: str, *values: Any) -> Callable[[], Any]:
        arguments = dict(zip(names, values))
        if implementation == OWN:
            call = partial(pf.jit(problem.kernel()), **arguments)
        else:
            call = peers.prepared(implementation, problem, arguments, cache)

        def run() -> Any:
            call()
            return values

        return run

    return Workload(
        problem.name,
        lambda: list(problem.arguments(sizes).values()),
        {name: partial(prepare, name) for name in (OWN, *peers.PEERS)},
        lambda *values: _make_check(problem, dict(zip(names, values)), cache),
        dtype="float64",
        in_place=True,
        has_compiled_peers=True,
    )


def _sizes(problem: Problem, options: Options) -> dict[str, int]:
    return {name: size // 3 + 1 if options.quick else size for name, size in problem.sizes.items()}


def _counted(workload: Workload, options: Options) -> Workload:
    """Counting is left to this process, as it would cost the timed ones memory and time."""
    problem = PROBLEMS[workload.name]
    kernel = problem.kernel()
    types = infer_types(kernel.nest, {})
    counts = count(kernel.nest, _sizes(problem, options), types)
    return replace(workload, flops=counts.flops or 0, bytes=counts.bytes)


def _make_check(problem: Problem, arguments: Mapping[str, Any], cache: Path) -> Check:
    """Against gcc without reassociation, whose result is kept, as it takes long."""
    source = c_source(problem, {name: arguments[name] for name in problem.sizes})
    inputs = _samples(problem, list(arguments.values()))

    def run_reference(path: Path) -> None:
        copies = arguments | {name: arguments[name].copy() for name in problem.shapes}
        peers.prepared(peers.REFERENCE, problem, copies, cache)()
        np.savez(path, *_samples(problem, list(copies.values())))

    key = [source, problem.scalars, *(sample.tobytes() for sample in inputs)]
    expected = np.load(peers.cached(cache / "expected", key, ".npz", run_reference))
    return partial(_require_close, problem.name, list(expected.values()))


def _samples(problem: Problem, values: Sequence[Any]) -> list[Any]:
    """The sum of each row, and evenly spread elements, of each array."""
    arrays = [problem.compared(array) for array in values[: len(problem.shapes)]]
    return [x for a in arrays for x in (a.sum(-1), a.ravel()[:: a.size // _SAMPLE | 1])]


def _require_close(name: str, samples: Sequence[Any], result: Sequence[Any]) -> None:
    for actual, expected in zip(_samples(PROBLEMS[name], result), samples, strict=True):
        assert (abs(actual - expected) <= _TOLERANCE * abs(expected).max()).all()
