"""Tuning a jitted function, a program or a pipeline."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import polyfuse as pf
from polyfuse.program.winners.lookup import without_winners
from polyfuse.runtime.devices import get_device
from polyfuse.testing.timing import Timing
from polyfuse.tune import calls, coordination, driver
from polyfuse.tune.hotspots import Task, apportion
from polyfuse.tune.worker import DeviceInfo, Evaluator

SOURCE = """
def halves(x):
    return np.exp(x[1:, ::2]), x.sum()
"""
exec(SOURCE)
X = np.random.default_rng(0).random((30, 400), np.float32)
SQUARE = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i]**2", name="square")


@pf.recipe(rows=[2, 3])
def in_rows(kernel, rows):
    return pf.split_iname(kernel, kernel.inames[0], rows, outer_tag="g.0")


class Pool:
    """One real evaluator in this process, for which each candidate is faster than the last."""

    patience, tried, interrupts_at = 0.0, [], None

    def __init__(self, job, device, count):
        self._device, self._new, self._seconds = get_device(device), [self], {None: 9.0}
        self._evaluator = Evaluator(job, self._device)

    def newcomers(self):
        if len(self.tried) >= (self.interrupts_at or np.inf):
            raise KeyboardInterrupt
        new, self._new = self._new, []
        return new

    def close(self):
        pass

    def machine(self):
        return "here"

    def device_info(self):
        return DeviceInfo.of(self._device)

    def call(self, method, *arguments, limit=None):
        if method == "time":
            self.tried.append(arguments[0])
            self._seconds[arguments[0]] = 1 / len(self.tried)
            return Timing((self._seconds[arguments[0]],) * 5), False
        if method == "time_in_turns":
            return [Timing((self._seconds.get(point, 2.0),) * 30) for point in arguments[0]]
        return getattr(self._evaluator, method)(*arguments)


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(driver, "LocalPool", Pool)
    monkeypatch.setattr(driver, "_pickled", lambda job: job)
    monkeypatch.setattr(Pool, "tried", [])
    monkeypatch.setattr("polyfuse.display.programs.observation._SECONDS", 0)
    monkeypatch.setattr(calls, "_ROUNDS", 1)
    return Pool


def test_trials_go_where_the_time_is():
    def trials(budget, *tasks):
        tasks = [Task(SimpleNamespace(share=s), None, None, most, n) for s, most, n in tasks]
        apportion(tasks, budget)
        return [task.trials for task in tasks]

    assert trials(20, (0.7, 99, 0), (0.25, 99, 0), (0.05, 99, 0)) == [15, 5, 0]
    assert trials(20, (0.7, 4, 0), (0.25, 99, 0), (0.05, 99, 0)) == [4, 14, 2]
    assert trials(20, (0.1, 99, 15), (0.9, 99, 5)) == [15, 5]


def test_a_launch_with_strided_arrays_gets_its_recipe_here_and_in_a_new_process(
    pool, launcher, run_python, tmp_path
):
    jitted = pf.jit(halves)  # noqa: F821
    jitted(X)
    result = pf.tune(jitted, {1: in_rows}, {"x": X})
    assert (result.searches[1].values, result.skipped) == ({"rows": 3}, {2: "it was not asked for"})
    assert "Winner: in_rows(rows=3)" in str(result) and "in_rows" in result._repr_html_()
    others = [(X[:20], True), (X[:10], False)] if launcher == "host" else []
    for x, is_tuned in [(X, True), *others]:
        assert_allclose(jitted(x)[0], np.exp(x[1:, ::2]), rtol=1e-6)
        assert ("the stored winner in_rows(rows=3)" in pf.explain(jitted)) == is_tuned
    pf.tune(jitted, {1: in_rows}, {"x": X})
    assert len(pool.tried) == 2 and pf.export_winners(tmp_path / "winners.json", jitted) == 1
    if launcher == "host":
        script = f"""import numpy as np, polyfuse as pf\n{SOURCE}
pf.import_winners({str(tmp_path / "winners.json")!r})
print(pf.explain(pf.jit(halves), (np.ones((30, 400), "f4"),)).launches[1])"""
        found = run_python(script, POLYFUSE_TUNING_DB=tmp_path / "other.sqlite")
        assert "the stored winner in_rows(rows=3)" in found.stdout


def test_an_interrupted_search_goes_on(pool, monkeypatch):
    program, x = pf.Program([pf.Call(SQUARE, y="t"), pf.Call(SQUARE, x="t")]), X.ravel()
    with monkeypatch.context() as patch:
        patch.setattr(Pool, "interrupts_at", 1)
        patch.setattr(coordination, "_POLL_SECONDS", 0.001)
        result = pf.tune(program, parameters={"x": x}, trials=3)
    assert not result.is_final and "did not end" in str(result)
    result = pf.tune(program, {"x": x}, trials=3)
    assert result.is_final and result.searches[1] is result.searches[2]
    assert len(result.searches[1].trials) == len(set(pool.tried)) == 3
    assert_array_equal(program(x=x), (x**2) ** 2)
    assert "Launch 2: a kernel, scheduled by the stored winner rules(" in pf.explain(program)
    with without_winners():
        assert "winner" not in pf.explain(program, {"x": x})


def test_a_kernel_inside_a_segment_gets_its_winner(pool):
    def power(a, x, steps):
        for _ in range(steps):
            x = a @ x
        return x

    @pf.recipe(tag=["g.0"])
    def by_rows(kernel, tag):
        return pf.tag_inames(kernel, {kernel.inames[0]: tag})

    a, jitted = np.eye(110)[::-1].copy(), pf.jit(power)
    result = pf.tune(jitted, by_rows, (a, a, 20))
    for function in (jitted, pf.jit(power)):
        assert_array_equal(function(a, a, 21), np.eye(110))
        assert "the stored winner by_rows(tag='g.0')" in pf.explain(function)
    assert result.seconds > 0 < result.default_seconds


@pytest.mark.parametrize("multiple", [1, 8])
def test_a_growing_cache_keeps_one_plan_unless_its_winner_assumes_a_size(pool, multiple):
    def step(cache, n):
        seen = cache[:n]
        return (seen - seen.max()) / (seen - seen.max()).sum()

    @pf.recipe(block=[8])
    def blocks(kernel, block):
        kernel = pf.assume(kernel, f"ni mod {multiple} = 0") if multiple > 1 else kernel
        return pf.split_iname(kernel, "i", block, inner_tag="vec")

    jitted, cache = pf.jit(step), X.ravel()
    pf.tune(jitted, {3: blocks}, (cache, 104))
    for n in (96, 112, 120, 121, 123):
        assert_allclose(jitted(cache, n), step(cache, n), rtol=1e-5)
        assert ("winner blocks" in pf.explain(jitted)) == (n % multiple == 0)
    assert ("to 121" in pf.explain(jitted)) == (multiple == 8)


def test_bad_requests():
    jitted = pf.jit(halves)  # noqa: F821
    for arguments, options, message in [
        ((), {}, "run on its arguments"),
        (({3: in_rows}, {"x": X}), {}, r"launches \[1, 2\]"),
        ((in_rows, {"x": X}), {}, r"\{1: recipe\}"),
        (({1: print}, {"x": X}), {}, "neither a recipe nor a rule"),
        ((None, {"x": X}), {"device": "cpu"}, "Leave device= out"),
        ((None, {"x": X}), {"reference": print}, "Leave reference= out"),
    ]:
        with pytest.raises(pf.PolyfuseError, match=message):
            pf.tune(jitted, *arguments, **options)
