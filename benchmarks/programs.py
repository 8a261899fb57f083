"""Programs: a three-layer perceptron with constant weights, and how the pass's time grows.

polyfuse takes and returns NumPy arrays. Every implementation gets its weights beforehand.
"""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import polyfuse as pf
from benchmarks.comparison import mean_row, measure
from benchmarks.harness import Options, Row, in_new_process
from benchmarks.workload import OWN, Workload, called, close_to, with_jax, with_torch
from polyfuse.formatting import format_seconds
from polyfuse.program.copy_insertion import Situation
from polyfuse.program.flow import Flow
from polyfuse.program.library import Library
from polyfuse.program.planning import make_plan
from polyfuse.program.specialization import specialize
from polyfuse.runtime.devices import get_device

NETWORKS = [
    ("ReLU", 16, (1024, 1024, 1024, 1024)),
    ("ReLU", 128, (784, 512, 256, 10)),
    ("ReLU", 256, (1024, 1024, 1024, 1024)),
    ("ReLU", 1024, (512, 2048, 1024, 512)),
    ("tanh", 333, (700, 1103, 901, 130)),
]
"""The activation, the rows of a batch, and the widths."""
CALLS = (20, 200, 2000)
MOST_GROWTH = 1.5
"""Of the time per call. A quadratic pass would show 100."""


def _perceptron(activation: Callable[[Any], Any], linear: Any = lambda x, w, b: x @ w + b) -> Any:
    def network(x: Any, w0: Any, b0: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
        return linear(activation(linear(activation(linear(x, w0, b0)), w1, b1)), w2, b2)

    return network


def _in_numpy(activation: str) -> Any:
    return _perceptron(np.tanh if activation == "tanh" else lambda x: np.maximum(x, 0))


def _in_torch(activation: str) -> Any:
    import torch

    in_place = torch.tanh_ if activation == "tanh" else torch.relu_
    return _perceptron(in_place, lambda x, w, b: torch.addmm(b, x, w))


def _in_jax(activation: str) -> Any:
    import jax

    return _perceptron(jax.numpy.tanh if activation == "tanh" else jax.nn.relu)


def _jitted(activation: str, x: Any, *weights: Any) -> Callable[[], Any]:
    return partial(pf.jit(_in_numpy(activation)), x, *map(pf.constant, weights))


def _arrays(rows: int, widths: Sequence[int]) -> list[Any]:
    random = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    arrays = [random((rows, widths[0]))]
    for fan_in, fan_out in itertools.pairwise(widths):
        arrays += [random((fan_in, fan_out)) / math.sqrt(fan_in), random(fan_out)]
    return arrays


def workload(activation: str, rows: int, widths: Sequence[int]) -> Workload:
    weights = sum(a * b for a, b in itertools.pairwise(widths))
    return Workload(
        f"MLP {'-'.join(map(str, widths))}, {activation}, batch {rows}",
        partial(_arrays, rows, widths),
        {
            OWN: partial(_jitted, activation),
            "NumPy": called(_in_numpy(activation)),
            "PyTorch": with_torch(partial(_in_torch, activation)),
            "JAX": with_jax(partial(_in_jax, activation)),
        },
        close_to(_in_numpy(activation), 1e-5),
        flops=2 * rows * weights,
        bytes=4 * (weights + rows * (widths[0] + widths[-1])),
    )


def workloads(options: Options) -> list[Workload]:
    return [workload(*network) for network in (NETWORKS[1:2] if options.quick else NETWORKS)]


def time_passes() -> list[float]:
    """From the list of calls to a plan, for chains of products that each have their own weights.

    The kernels are built beforehand: that takes equally long for any number of calls, and would
    hide the pass.
    """
    product, library = pf.make_einsum("ik,kj->ij", "x,w"), Library()
    x = np.ones((8, 8), np.float32)

    def seconds(count: int) -> float:
        calls = [pf.Call(product, x=f"h{n}", w=f"w{n}", out=f"h{n + 1}") for n in range(count)]
        weights = {f"w{n}": pf.constant(x) for n in range(count)}
        values = {"h0": x, **weights}
        dtypes = dict.fromkeys(values, x.dtype)
        situation = Situation({None: get_device()}, dtypes, frozenset(weights), {})
        start = time.perf_counter()
        flow = Flow(calls, None, library)
        plan = make_plan(flow, specialize(flow, {}, situation), values, True)
        taken = time.perf_counter() - start
        assert (len(plan.steps), len(plan.variants)) == (2 * count, 4)
        return taken

    seconds(CALLS[0])
    return [statistics.median(seconds(count) for _ in range(5)) for count in CALLS]


def rows(options: Options) -> Iterator[Row]:
    measurements = []
    for each in measure(workloads, options):
        measurements.append(each)
        yield each.row(1.0)
    if measurements:
        peers = "the fastest of NumPy, PyTorch and JAX"
        yield mean_row("Perceptrons with constant weights", measurements, 1.0, baseline=peers)
    if options.wants("the specialisation pass"):
        caches = {"POLYFUSE_CACHE_DIR": options.cache} if options.cache else {}
        first, *later = in_new_process(time_passes, **caches)
        for count, seconds in zip(CALLS[1:], later):
            growth = (seconds / count) / (first / CALLS[0])
            yield Row(
                f"the specialisation pass, {count:,} calls",
                format_seconds(seconds),
                f"{format_seconds(first)} ({CALLS[0]} calls)",
                f"{growth:.2f}x the time per call",
                f"{MOST_GROWTH}x or less",
                growth <= MOST_GROWTH,
            )
