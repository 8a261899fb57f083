"""The search's decisions, on simulated workers."""

import _thread
import math
import random
import sys
import time

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.testing.timing import Timing
from polyfuse.tune.processes import WorkerLost
from polyfuse.tune.remeasure import choose
from polyfuse.tune.sampling import Sampler
from polyfuse.tune.spaces import as_space
from polyfuse.tune.worker import Failure
from tests.tune.simulation import SCALE, Cluster

POWERS = [8, 1, 2, 4, 16, 32, 64, 128]


@pf.recipe(tile=POWERS)
def line(knl, tile):
    return pf.split_iname(knl, "i", tile)


@pf.recipe(a=POWERS, b=POWERS, c=POWERS, order=["ab", "ba"], constraints=lambda a, b: a * b <= 1024)
def large(knl, a, b, c, order):
    return knl


def valley(tile):
    return 1 + abs(math.log2(tile) - 5)


def landscape(a, b, c, order):
    distances = math.log2(a) - 1, math.log2(a * b) - 7, math.log2(c) - 6
    return (1 + 0.06 * sum(map(abs, distances))) * (1.2 if order == "ab" else 1)


def test_a_small_space_is_enumerated_without_optuna(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    result = Cluster(valley).tune(monkeypatch, line)
    assert [trial.values["tile"] for trial in result.trials] == POWERS
    assert result.values == {"tile": 32} and result.is_final
    assert result.default_seconds / result.seconds == pytest.approx(3, rel=0.03)
    with pytest.raises(pf.PolyfuseError, match="the tune extra"):
        Cluster(landscape).tune(monkeypatch, large)


def test_a_large_space_is_searched_within_its_constraints(monkeypatch):
    result = Cluster(landscape).tune(monkeypatch, large)
    tried = {tuple(trial.values.values()) for trial in result.trials}
    assert len(tried) == 40 and all(a * b <= 1024 for a, b, *_ in tried)
    # 7 of the 864 points are this good, so 40 random ones would hold one less than 1 time in 3.
    assert landscape(**result.values) <= 1.06


def test_a_plateau_is_left_from_any_of_its_points():
    space = as_space(line)
    sampler = Sampler(space, space.axes(None, None), None, False, 0)
    times = {(("tile", "1"),): 1.0, (("tile", "128"),): 1.02, (("tile", "16"),): 1.5}
    steps = {sampler._beside_the_best(times, times, random.Random(seed)) for seed in range(20)}
    assert steps == {(("tile", "2"),), (("tile", "64"),)}


def test_a_finished_search_returns_at_once_and_a_longer_one_goes_on(monkeypatch):
    cluster = Cluster(landscape)
    first = cluster.tune(monkeypatch, large, trials=6)
    again = cluster.tune(monkeypatch, large, trials=6)
    assert cluster.calls == []
    assert (again.values, again.seconds, again.trials) == (
        first.values,
        first.seconds,
        first.trials,
    )
    longer = cluster.tune(monkeypatch, large, trials=9)
    assert len(cluster.called("time")) == 3
    assert [t.values for t in longer.trials[:6]] == [t.values for t in first.trials]
    cluster.tune(monkeypatch, large, trials=4, resume=False)
    assert len(cluster.called("time")) == 4


def test_results_are_keyed_by_kernel_recipe_sizes_dtypes_and_device(monkeypatch):
    def is_searched(recipe=line, device="cpu", **options):
        cluster = Cluster(valley, [("one", device)])
        cluster.tune(monkeypatch, recipe, trials=1, **options)
        return bool(cluster.calls)

    assert is_searched()
    assert not is_searched(kernel=pf.add_dtypes(SCALE, {"x": np.float32}))
    assert not is_searched(parameters={"x": np.ones(100, np.float32)})
    assert is_searched(parameters={"x": np.ones(100)})
    assert is_searched(parameters={"n": 101})
    assert is_searched(kernel=pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 3*x[i]", name="scale"))
    assert is_searched(device="gpu")
    assert is_searched(reference=lambda x: 2 * x)
    assert is_searched(pf.recipe(line.function, tile=[8, 4], constraints=lambda tile: True))


def test_ctrl_c_returns_the_best_so_far_and_the_next_call_resumes(monkeypatch):
    def interrupt(worker, method, values):
        if method == "check" and values["tile"] == 32:
            _thread.interrupt_main()
            while not stopped:
                time.sleep(0.01)
            raise WorkerLost

    cluster, stopped = Cluster(valley, on_call=interrupt), []
    cluster.close = lambda: stopped.append(True)
    result = cluster.tune(monkeypatch, line)
    assert (result.values, result.is_final, len(result.trials)) == ({"tile": 16}, False, 5)
    assert result.best.steps[-1].args == ("i", 16) and "Best so far" in str(result)
    cluster = Cluster(valley)
    assert cluster.tune(monkeypatch, line).values == {"tile": 32}
    assert [values["tile"] for values in cluster.called("generate")] == [32, 64, 128]


def test_no_trial_starts_after_the_timeout_but_the_first(monkeypatch):
    result = Cluster(valley).tune(monkeypatch, line, timeout=1e-9)
    assert [trial.values for trial in result.trials] == [{"tile": 8}] and result.is_final
    assert len(Cluster(valley).tune(monkeypatch, line).trials) == len(POWERS)


def test_a_lucky_first_time_does_not_pick_the_winner(monkeypatch):
    cluster = Cluster(valley, first_seconds=lambda tile: 0.1 if tile == 1 else valley(tile))
    assert cluster.tune(monkeypatch, line).values == {"tile": 32}
    assert {"tile": 8} in cluster.called("time_in_turns")[-1] and {"tile": 1} in cluster.called(
        "time_in_turns"
    )[0]


def test_an_unlucky_first_time_does_not_keep_the_best_out_of_the_final(monkeypatch):
    def first_seconds(tile):
        return 1.3 if tile == 32 else 1.0

    cluster = Cluster(valley, first_seconds=first_seconds)
    assert cluster.tune(monkeypatch, line).values == {"tile": 32}
    assert list(map(len, cluster.called("time_in_turns"))) == [7, 6]


def test_noise_alone_seldom_unseats_the_default():
    noise, points = random.Random(0), [(("tile", str(n)),) for n in range(7)]

    def winner(gain):
        times = {p: [noise.lognormvariate(0, 0.1) for _ in range(30)] for p in points}
        times[points[3]] = [seconds / gain for seconds in times[points[3]]]
        return choose({p: Timing(tuple(samples)) for p, samples in times.items()}, points[0])

    assert sum(winner(1.0) == points[0] for _ in range(200)) >= 185
    assert sum(winner(1.2) == points[3] for _ in range(200)) >= 195


def test_repeated_code_is_not_built_and_the_default_is_never_the_repeat(monkeypatch):
    def slow_default(worker, method, values):
        time.sleep(0.05 * (method == "generate" and values["tile"] == 8))

    places = [("one", "cpu"), ("two", "cpu"), ("three", "cpu")]
    cluster = Cluster(valley, places, code=lambda v: str(v["tile"] > 8), on_call=slow_default)
    statuses = {t.values["tile"]: t.status for t in cluster.tune(monkeypatch, line).trials}
    assert statuses[8] == "ok" and list(statuses.values()).count("duplicate") == 6
    assert len(cluster.called("time")) == 2


def test_nothing_else_runs_on_a_machine_while_a_candidate_is_timed(monkeypatch):
    cluster = Cluster(landscape, [("one", "cpu")] * 3 + [("two", "cpu")] * 2)
    assert len(cluster.tune(monkeypatch, large, trials=12).trials) == 12
    assert cluster.overlaps and set().union(*cluster.overlaps) <= {"generate", "check"}


def test_times_are_compared_only_between_like_devices(monkeypatch):
    def seconds(tile, device):
        return valley(tile) if device == "old" else 0.001 * tile

    result = Cluster(seconds, [("a", "old"), ("b", "new"), ("c", "old")]).tune(monkeypatch, line)
    found = {each.device: each.values["tile"] for each in (result, *result.others)}
    assert found == {"old": 32, "new": 1}
    assert len(result.trials) == len(result.others[0].trials) == len(POWERS)


@pytest.mark.parametrize("stage", ["check", "time_in_turns"])
def test_a_lost_workers_task_goes_to_another(monkeypatch, stage):
    def lose_one(worker, method, values):
        if method == stage and not lost:
            lost.append(worker)
            raise WorkerLost

    lost, cluster = [], Cluster(valley, [("a", "cpu"), ("b", "cpu")], on_call=lose_one)
    result = cluster.tune(monkeypatch, line)
    assert lost and result.values == {"tile": 32}
    assert [trial.status for trial in result.trials] == ["ok"] * len(POWERS)


def test_a_candidate_that_takes_down_its_workers_is_given_up(monkeypatch):
    def poison(worker, method, values):
        if values == {"tile": 32}:
            raise WorkerLost

    result = Cluster(valley, [(n, "cpu") for n in "abc"], on_call=poison).tune(monkeypatch, line)
    assert [t.values for t in result.trials if t.status == "crashed"] == [{"tile": 32}]
    with pytest.raises(pf.TuningError, match="no suitable worker"):
        Cluster(valley, on_call=poison).tune(monkeypatch, line, resume=False)


def test_a_hang_is_tried_again_only_with_more_time(monkeypatch):
    def hang(worker, method, values):
        if values == {"tile": 32}:
            raise Failure("hung", "no answer came.")

    assert (
        Cluster(valley, on_call=hang).tune(monkeypatch, line, trial_timeout=5).values["tile"] != 32
    )
    cluster = Cluster(valley)
    cluster.tune(monkeypatch, line, trial_timeout=5)
    assert cluster.calls == []
    assert cluster.tune(monkeypatch, line, trial_timeout=6).values == {"tile": 32}
    assert cluster.called("time") == [{"tile": 32}]


def test_a_finalist_that_fails_its_second_check_is_out(monkeypatch):
    def flaky(worker, method, values):
        if method == "check" and values == {"tile": 32} and values in cluster.called("time"):
            raise Failure("wrong", "y[0] differs.")

    cluster = Cluster(valley, on_call=flaky)
    result = cluster.tune(monkeypatch, line)
    assert result.values["tile"] in (16, 64)
    assert [t.values for t in result.trials if t.status == "wrong"] == [{"tile": 32}]


def test_a_default_that_fails_leaves_the_others(monkeypatch):
    def refuse(worker, method, values):
        if method == "generate" and values["tile"] <= refused:
            raise Failure("illegal", "It changes the result.")

    refused = 8
    result = Cluster(valley, on_call=refuse).tune(monkeypatch, line)
    assert (result.values, result.default_seconds) == ({"tile": 32}, None)
    refused = 128
    with pytest.raises(pf.TuningError, match="8 illegal, such as tile=8: It changes the result"):
        Cluster(valley, on_call=refuse).tune(monkeypatch, line, resume=False)


def test_the_table_the_html_and_the_plot(monkeypatch):
    def fail(worker, method, values):
        if method == "generate" and values["tile"] == 2:
            raise Failure("error", "<script>alert(1)</script>")

    recipe = pf.recipe(lambda knl, tile, note: knl, tile=POWERS, note=["<img $x^$>", "b"])
    result = Cluster(lambda tile, note: valley(tile), on_call=fail).tune(monkeypatch, recipe)
    header, first, *rest = result.table().splitlines()
    assert header.split()[:4] == ["note", "tile", "status", "median"] and len(rest) == 15
    assert " 32 " in first and first.endswith("best") and "<script>" in rest[-1]
    assert "14 ok, 2 error" in str(result) and "and 6 more" in str(result)
    html = result._repr_html_()
    assert "&lt;script&gt;" in html and "<svg" in html and "currentColor" in html
    assert "<script" not in html and "<img $" not in html and "<lambda>" not in html
    course, _, tiles = result.plot().axes
    assert len(course.lines[0].get_xdata()) == 14
    assert [label.get_text() for label in tiles.get_xticklabels()] == list(map(str, sorted(POWERS)))


@pytest.mark.parametrize(
    ("final", "first", "reason"),
    [(0.995, 0.5, "Some final times are lower"), (2, 0.5, "Some medians are lower"), (2, 2, None)],
)
def test_a_result_says_why_a_faster_row_did_not_win(monkeypatch, final, first, reason):
    recipe = pf.recipe(lambda knl, tile: knl, tile=[1, 2])
    cluster = Cluster(
        lambda tile: final ** (tile - 1), first_seconds=lambda tile: first ** (tile - 1)
    )
    result = cluster.tune(monkeypatch, recipe)
    assert result.values == {"tile": 1}
    assert reason in str(result) if reason else "are lower" not in str(result)


def test_the_progress_bar_stays_out_of_logs_unless_it_is_asked_for(monkeypatch, capsys):
    cluster = Cluster(valley, on_call=lambda *_: time.sleep(0.02))
    cluster.tune(monkeypatch, line, trials=1)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    cluster.tune(monkeypatch, line)
    shown = capsys.readouterr().err
    assert "Tuning scale" in shown and "/8" in shown and "best" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"parameters": None}, 'give each one: parameters={"n": 1024}'),
        ({"parameters": {"m": 3}}, "no argument 'm'"),
        ({"parameters": {"n": 2.5}}, "must be an integer"),
        ({"parameters": {"n": 0}}, "nothing to time"),
        ({"parameters": {"n": 5, "x": np.ones(4)}}, "has shape"),
        ({"parameters": [("n", 4)]}, "takes a dict"),
        ({"kernel": pf.assume(SCALE, "n mod 4 = 0")}, "assumes n mod 4 = 0"),
        ({"kernel": lambda x: x}, "is a plain function"),
        ({"recipe": lambda knl: knl}, "@pf.recipe"),
        ({"recipe": {"n": 4}}, "Sizes go by name"),
        (
            {"recipe": pf.recipe(line.function, tile=[1, 0], constraints=lambda tile: 1 / tile)},
            "ZeroDivisionError for tile=0",
        ),
        ({"trials": 0}, "trials must be"),
        ({"trials": 2.5}, "trials must be"),
        ({"timeout": float("nan")}, "timeout must be"),
        ({"workers": 0}, "workers must be"),
        ({"seed": -1}, "seed must be"),
        ({"executor": 4}, "takes a dask.distributed.Client"),
        ({"device": "no such thing"}, "No device matches"),
        ({"reference": lambda x, lock=_thread.allocate_lock(): x}, "can't be sent"),  # noqa: B008
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(pf.PolyfuseError, match=message):
        pf.tune(**{"kernel": SCALE, "recipe": line, "parameters": {"n": 10}, **arguments})


def test_a_rules_parameters_make_its_space():
    @pf.schedule_rule(size=[8, 16, 0])
    def blocks(kernel, target, nest, size):
        return pf.split_iname(kernel, "i", size, outer_tag="g.0") if size else "it needs a size"

    space, target = as_space(blocks(size=16)), pf.Target()
    axes = space.axes(SCALE, target)
    assert space.values(space.default(axes)) == {"blocks.size": 16}
    eight, _, zero = space.points(axes)
    assert space.apply(SCALE, target, eight).steps[-1].args == ("i", 8)
    with pytest.raises(pf.TransformError, match="blocks declined: it needs a size"):
        space.apply(SCALE, target, zero)
    # Only the rules that apply count, and a tag keeps them all away.
    assert list(as_space(None).axes(SCALE, target)) == ["Elementwise.block"]
    assert as_space(None).axes(pf.tag_inames(SCALE, "i:vec"), target) == {}


def test_a_space_of_one_point(monkeypatch):
    result = Cluster(lambda: 1.0).tune(monkeypatch, pf.recipe(lambda knl: knl))
    assert (result.values, len(result.trials), result.is_final) == ({}, 1, True)
    assert "no parameter to search" in result._repr_html_()


def test_an_array_in_another_layout_is_not_tuned_silently(monkeypatch):
    with pytest.warns(pf.PolyfuseWarning, match="'x' doesn't have the strides"):
        Cluster(valley).tune(monkeypatch, line, parameters={"x": np.ones(20)[::2]}, trials=1)


def test_the_rule_that_the_cost_model_chooses_is_the_one_that_is_tuned():
    text = "for i\n <> top = max(j, x[i,j])\n y[i] = sum(k, x[i,k] - top)\n end"
    kernel, target = pf.make_kernel("{[i,j,k]: 0<=i<2 and 0<=j,k<m}", text), pf.Target(cores=16)
    automatic, space = pf.autoschedule(kernel, target), as_space(None)
    assert "LongRows" in pf.explain(automatic).splitlines()[2]
    assert space.apply(kernel, target, space.default(space.axes(kernel, target))) == automatic
