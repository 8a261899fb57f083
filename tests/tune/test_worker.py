"""How a worker times candidates, on a made-up clock."""

import itertools

import numpy as np
import pyopencl.array as cl_array
import pytest

import polyfuse as pf
from polyfuse.runtime.devices import get_device
from polyfuse.tune import worker
from polyfuse.tune.problem import Problem
from polyfuse.tune.spaces import as_space
from polyfuse.tune.worker import Evaluator, Failure, Job
from tests.tune.simulation import SCALE


@pytest.fixture
def bench(monkeypatch):
    """Here a point is the seconds that its call takes, before the machine's slowdown."""
    made = Evaluator(Job(Problem.of(SCALE, {"n": 4}), as_space(None), None, 0), None)
    made.calls, made.slowdown = [], itertools.repeat(1)

    def call(seconds):
        made.calls.append(seconds)
        return seconds * next(made.slowdown)

    monkeypatch.setattr(made, "_timer", lambda seconds: lambda: call(seconds))
    monkeypatch.setattr(worker, "perf_counter", lambda: sum(made.calls))
    return made


def test_the_first_call_is_a_warm_up(bench):
    bench.slowdown = itertools.chain([3], itertools.repeat(1))
    timing, is_slow = bench.time(0.01, 0.01, None)
    assert set(timing.samples) == {0.01} and len(timing.samples) > 20 and not is_slow


def test_a_slow_candidate_is_given_up_early(bench):
    for seconds, calls in ((0.03, 4), (5.0, 1)):
        bench.calls.clear()
        timing, is_slow = bench.time(seconds, 0.01, None)
        assert (timing.median, is_slow, len(bench.calls)) == (seconds, True, calls)


def test_a_machine_that_has_slowed_down_does_not_count_against_a_candidate(bench):
    bench.slowdown = itertools.repeat(3)
    timing, is_slow = bench.time(0.008, 0.01, (0.01, 0.01))
    assert timing.median == pytest.approx(0.008) and not is_slow


def test_a_race_is_run_in_turns_and_a_slow_runner_leaves_it(bench):
    fast, other, slow = bench.time_in_turns([0.01, 0.012, 0.1], 11, 0.1)
    assert len(fast.samples) == len(other.samples) >= 11 and len(slow.samples) == 3
    rounds = {tuple(bench.calls[n : n + 2]) for n in range(12, len(bench.calls), 2)}
    assert rounds == {(0.01, 0.012), (0.012, 0.01)}


def test_the_automatic_schedule_joins_a_search_of_the_rules_only_where_it_differs(bench):
    with pytest.raises(Failure, match="duplicate"):
        bench.check(None)
    if get_device().target.cores > 1:
        cube = "{[i,j,k]: 0<=i,j<n and 0<=k<p}"
        gram = pf.make_kernel(cube, "c[i,j] = sum(k, a[k,i]*a[k,j])")
        problem = Problem.of(gram, {"n": 100, "p": 40_001})
        deep = Evaluator(Job(problem, as_space(None), lambda a: a.T @ a, 0), None)
        deep.check(None)


def test_a_device_array_with_gaps_is_fetched():
    x = np.arange(8.0)
    every_other = cl_array.to_device(get_device("cpu").queue, x)[::2]
    with pytest.warns(pf.PolyfuseWarning, match="doesn't have the strides"):
        assert Problem.of(SCALE, {"x": every_other}).inputs["x"].tolist() == x[::2].tolist()
