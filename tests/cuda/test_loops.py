"""Functions with loops keep their arrays on the GPU, and the host waits for nothing."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import polyfuse as pf
from polyfuse.runtime.devices import get_device

RNG = np.random.default_rng(0)


def jacobi(a, b, steps, weight):
    for _ in range(steps):
        b[1:-1, 1:-1] = weight * (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:])
        a[1:-1, 1:-1] = b[1:-1, 1:-1]
    return a


def test_time_steps_become_a_graph_on_the_callers_stream(machine):
    cupy, jitted = sys.modules["cupy"], pf.jit(jacobi)
    arrays = [RNG.normal(size=(20, 37)) for _ in range(2)]
    resident = list(map(cupy.asarray, arrays))
    with cupy.cuda.Stream() as stream:
        assert jitted(*resident, 12, 0.25) is resident[0]
        waits, weights = machine.waits, [0.25, 0.25, 0.2, 0.25]
        for weight in weights:
            jitted(*resident, 12, weight)
        assert (machine.waits, machine.copies, machine.graph_launches) == (waits, [], 3)
        assert list(machine.pending) == [stream.ptr]
        jitted(*resident, 13, 0.25)
        found = resident[0].get()
    for steps, weight in [(12, 0.25), *((12, each) for each in weights), (13, 0.25)]:
        jacobi(*arrays, steps, weight)
    assert_allclose(found, arrays[0], atol=1e-12)
    assert jitted.cache_info().misses == 1 and "__shared__" in jitted.variants[0].source
    assert "GPU" in pf.explain(jitted)


def test_a_sparse_product_gives_each_row_a_warp(cupy):
    @pf.jit
    def product(starts, columns, values, x):
        y, total = np.zeros(len(starts) - 1), 0.0
        for i in range(len(y)):
            for k in range(starts[i], starts[i + 1]):
                y[i] += values[k] * x[columns[k]]
        for i in range(len(y)):
            total += y[i] if y[i] > 0 else 0.0
        return y, total

    starts = np.sort(RNG.integers(400, size=30))
    arrays = starts, RNG.integers(-50, 50, 400), RNG.normal(size=400), RNG.normal(size=50)
    for found, expected in zip(product(*map(cupy.asarray, arrays)), product.__wrapped__(*arrays)):
        assert_allclose(found.get(), expected)
    assert "GPURowReduction" in "".join(product.variants[0].kernel.notes)
    arrays[1][starts[3]] = 50
    with pytest.raises(pf.ArgumentError, match="x"):
        product(*map(cupy.asarray, arrays))


def test_a_histogram_is_shared_out_with_atomics(cupy):
    @pf.jit
    def count(bins, weights, totals):
        for i in range(len(bins)):
            totals[bins[i]] += weights[i]

    bins, weights, totals = (
        RNG.integers(9, size=700),
        RNG.normal(size=700),
        cupy.asarray(np.ones(9)),
    )
    count(cupy.asarray(bins), cupy.asarray(weights), totals)
    assert_allclose(totals.get(), 1 + np.bincount(bins, weights))
    assert "GPUScatter(group_size=256) applied" in "".join(count.variants[0].kernel.notes)
    assert "atomicAdd" in count.variants[0].source


def test_loops_over_arrays_that_overlap_see_their_own_stores(machine):
    @pf.jit(device="cuda")
    def add(y, x):
        for i in range(len(y)):
            y[i] += x[i]

    x = np.ones(12)
    add(x[1:], x[:-1])
    assert_allclose(x, np.arange(1, 13))


def test_the_time_of_a_call_comes_from_events(machine):
    events = []
    sys.modules["cupy"].cuda.runtime.eventElapsedTime = lambda *both: events.append(both) or 2.5
    assert get_device().seconds_of(lambda: None) == 0.0025 and len(events) == 1
