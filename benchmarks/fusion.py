"""NumPy functions under `jit`, against the fastest peer. `pip install .[bench]` has the peers.

polyfuse takes and returns NumPy arrays. PyTorch and JAX get their own arrays, made beforehand.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import polyfuse as pf
from benchmarks import numpy_functions
from benchmarks.harness import Row, in_new_process
from polyfuse.testing.timing import format_seconds, time_calls

SIZES = [(4096, 1024), (3002, 1103)]
WANTED = 0.8
PEERS = {
    "NumPy": "numpy",
    "numexpr": "numexpr",
    "PyTorch": "torch",
    "torch.compile": "torch",
    "JAX": "jax",
}
"""Each with the package that it needs."""


def _prepared(implementation: str, name: str, arrays: list[Any]) -> Callable[[], Any]:
    """A call that returns a finished result."""
    if implementation == "JAX":
        import jax

        compiled, arrays = jax.jit(numpy_functions.with_jax()[name]), jax.device_put(arrays)
        return lambda: jax.block_until_ready(compiled(*arrays))
    if PEERS.get(implementation) == "torch":
        import torch

        function = numpy_functions.with_torch()[name]
        if implementation == "torch.compile":
            function = torch.compile(function, dynamic=False, fullgraph=True)
        return partial(function, *map(torch.from_numpy, arrays))
    if implementation == "numexpr":
        return partial(numpy_functions.with_numexpr()[name], *arrays)
    function = numpy_functions.with_numpy()[name]
    if implementation == "polyfuse":
        function = pf.jit(function)
        function(*arrays)
        (variant,) = function.variants
        assert len(variant.generated.schedule) == 1, f"{name} takes several launches"
        assert all(s.per_started_group for s in variant.generated.scratch), f"{name} stores a lot"
    return partial(function, *arrays)


def time_all(implementation: str) -> dict[str, float]:
    times, random = {}, np.random.default_rng(0)
    for name, shapes in numpy_functions.SHAPES.items():
        for size in SIZES:
            arrays = [random.standard_normal(shape, np.float32) for shape in shapes(*size)]
            call = _prepared(implementation, name, arrays)
            expected = numpy_functions.with_numpy()[name](*(x.astype(np.float64) for x in arrays))
            result = np.array(call())
            assert result.dtype == np.float32
            np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5 * abs(result).mean())
            del expected, result
            label = f"{name}, {'x'.join(map(str, arrays[0].shape))} float32"
            times[label] = time_calls(call, seconds=0.3).median
    return times


def rows(rounds: int) -> Iterator[Row]:
    peers = [peer for peer, package in PEERS.items() if find_spec(package)]
    absent = [peer for peer in PEERS if peer not in peers]
    # Taking turns spreads a noisy spell over all of them.
    samples = [
        {each: in_new_process(time_all, each) for each in ("polyfuse", *peers)}
        for _ in range(rounds)
    ]
    for label in samples[0]["polyfuse"]:
        times = {each: statistics.median(s[each][label] for s in samples) for each in samples[0]}
        own, best = times["polyfuse"], min(peers, key=times.__getitem__)
        yield Row(
            label,
            format_seconds(own),
            f"{format_seconds(times[best])} ({best})",
            f"{times[best] / own:.2f}x as fast",
            f"{WANTED}x the fastest peer" + f" (not installed: {', '.join(absent)})" * bool(absent),
            times[best] / own >= WANTED,
        )
