"""The database, the exported file, and what `jit` makes of a winner."""

import json
import pickle
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import polyfuse as pf
from polyfuse.cli.main import main
from polyfuse.program.winners.records import Hardware
from polyfuse.program.winners.store import TuningDatabase, database_path
from polyfuse.runtime.devices import get_device
from polyfuse.tune.digests import code_digest
from polyfuse.tune.spaces import RecipeSpace
from tests.tune.simulation import Cluster

SAMPLES = Path(__file__).parent
KERNEL = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = alpha*x[i]", name="scale")
X = np.arange(1000, dtype=np.float32)


def sample():
    return json.loads((SAMPLES / "winners_version_1.json").read_text())


@pytest.fixture
def store(tmp_path):
    """Imports the sample's winner as one for this machine, with other fields or steps."""

    def store(*steps, **fields):
        document = sample()
        (winner,) = document["winners"]
        winner |= {"device": Hardware.of(get_device()).device, "automatic_seconds": None, **fields}
        if steps:
            winner["steps"]["steps"] = list(steps)
        (tmp_path / "here.json").write_text(json.dumps(document))
        assert pf.import_winners(tmp_path / "here.json") == 1

    return store


def explanation(run, x=X):
    assert_array_equal(run(x=x, alpha=3.0), 3 * x)
    return pf.explain(run.variant(x=x, alpha=3.0).kernel)


def split(length):
    return {"transform": "split_iname", "args": ["i", length]}


def test_version_1_of_the_database_opens_and_exports_version_1_of_the_file(tmp_path):
    shutil.copy(SAMPLES / "tuning_version_1.sqlite", database_path())
    (winner,) = TuningDatabase().winners()
    assert (str(winner), winner.key.sizes) == ("spread(tile=256)", {"n": 1000})
    trials = TuningDatabase().trials(winner.key)
    assert [trial.status for trial in trials.values()] == ["ok", "ok", "illegal"]
    assert trials[winner.point].final_seconds == winner.seconds
    assert pf.export_winners(tmp_path / "out.json", KERNEL) == 1
    assert json.loads((tmp_path / "out.json").read_text())["winners"] == sample()["winners"]
    assert database_path().read_bytes() == (SAMPLES / "tuning_version_1.sqlite").read_bytes()


def test_jit_uses_a_winner_for_its_sizes_dtypes_layout_and_device_only(store):
    run = pf.jit(KERNEL)
    store(device="another")
    assert "winner" not in explanation(run)
    store()
    for same in (run, pickle.loads(pickle.dumps(run)), pf.jit(pf.add_dtypes(KERNEL, {"x": "f4"}))):
        assert "Tuned: the stored winner spread(tile=256) applied" in explanation(same)
        assert 'split_iname("i", 256' in explanation(same)
    for other in (X[:499], X.astype(np.float64), X[::-1]):
        assert "winner" not in explanation(run, other)
    assert "winner" not in explanation(pf.compile(KERNEL))
    changed = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i]*alpha", name="scale")
    assert "winner" not in explanation(pf.jit(changed))


@pytest.mark.parametrize(("tuned_on", "run_on"), [("cpu", None), (None, "cpu")])
def test_a_winner_serves_both_launchers_of_its_cpu(store, tuned_on, run_on):
    store(device=Hardware.of(get_device(tuned_on)).device)
    assert "spread(tile=256) applied" in explanation(pf.jit(KERNEL, run_on))


def test_the_disk_cache_follows_the_winner(store, monkeypatch):
    store(split(24))
    assert '("i", 24)' in explanation(pf.jit(KERNEL))
    with monkeypatch.context() as patch:
        patch.setenv("POLYFUSE_ABORT_ON_CACHE_MISS", "1")
        assert '("i", 24)' in explanation(pf.jit(KERNEL))
    store(split(40))
    assert '("i", 40)' in explanation(pf.jit(KERNEL))
    database_path().unlink()
    assert "winner" not in explanation(pf.jit(KERNEL))
    assert not database_path().exists()


def test_jit_takes_the_fastest_recipe_but_none_that_lost_to_its_own_schedule(store):
    store(split(24), recipe="poor", seconds=1e-3, automatic_seconds=5e-4)
    text = explanation(pf.jit(KERNEL))
    assert "poor(tile=256) is not used: it took 1 ms, and the automatic schedule took 500" in text
    store(split(24), recipe="fair", seconds=3e-3)
    store(split(40), recipe="good", seconds=2e-3)
    assert "good(tile=256) applied" in explanation(pf.jit(KERNEL))


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        ({"transform": "os.system", "args": ["true"]}, "no transform 'os.system'"),
        ({"transform": "custom.mine"}, "not part of polyfuse"),
        ({"transform": "fix_parameters", "kwargs": {"alpha": 2}}, "a call may change"),
        ({"transform": "fix_parameters", "kwargs": {"n": 8}}, "a call may change"),
        ({"transform": "assume", "args": ["n mod 16 = 0"]}, "assumes n mod 16 = 0"),
        ({"transform": "split_array_axis", "args": ["x", 0, 8]}, "declaration of 'x'"),
        ({"transform": "to_batched", "args": ["b", "x,y"]}, "the size 'b'"),
    ],
)
def test_steps_that_would_change_a_call_are_not_used(store, step, reason):
    store(step)
    with pytest.warns(pf.PolyfuseWarning, match=reason):
        assert "is not used" in explanation(pf.jit(KERNEL))


def test_a_winner_may_fix_the_sizes_that_it_was_found_for(store):
    store({"transform": "fix_parameters", "kwargs": {"n": 1000}})
    assert "range(1000)" in explanation(pf.jit(KERNEL))


def test_the_nearest_winner_serves_sizes_within_a_factor_of_two(store):
    run, x = pf.jit(KERNEL), np.arange(4000, dtype=np.float32)
    store(split(24))
    store(split(40), sizes={"n": 1600})
    for n, length in ((500, "24"), (1200, "24"), (1300, "40"), (3200, "40"), (3201, "4096")):
        assert f'split_iname("i", {length}' in explanation(run, x[:n])
    store(split(40), sizes={"n": 1600}, seconds=1.0, automatic_seconds=0.99)
    assert "winner" not in explanation(run, x[:1300])


@pytest.mark.parametrize(
    ("step", "served"),
    [
        ({"transform": "assume", "args": ["n mod 8 = 0"]}, [1000, 1008]),
        ({"transform": "fix_parameters", "kwargs": {"n": 1000}}, [1000]),
    ],
)
def test_a_winner_serves_only_the_sizes_for_which_it_is_proved(store, step, served):
    run, x = pf.jit(KERNEL), np.arange(2000, dtype=np.float32)
    store(step)
    assert [n for n in (999, 1000, 1001, 1008) if "winner" in explanation(run, x[:n])] == served


def recipe_of(*tiles):
    return pf.recipe(lambda knl, tile: knl, tile=tiles)


def test_a_changed_list_of_values_keeps_the_timings(monkeypatch):
    cluster = Cluster(lambda tile: 1 / tile)
    for tiles, new in (([1, 2], [1, 2]), ([1, 2, 3], [3]), ([1, 2, 3], []), ([4, 1], [4])):
        result = cluster.tune(monkeypatch, recipe_of(*tiles))
        assert [values["tile"] for values in cluster.called("time")] == new
        assert result.values == {"tile": max(tiles)}
    result = cluster.tune(monkeypatch, recipe_of(2, 1, 4))
    assert cluster.called("time") == [] and result.default_seconds == pytest.approx(0.5, 0.02)


def test_a_search_of_the_last_release_is_resumed_and_then_extended(monkeypatch):
    cluster = Cluster(lambda tile: 1 / tile)
    with monkeypatch.context() as patch:
        patch.setattr(RecipeSpace, "digest", lambda space: code_digest(space._recipe))
        cluster.tune(monkeypatch, recipe_of(1, 2))
    (old,) = TuningDatabase().winners()
    assert cluster.tune(monkeypatch, recipe_of(1, 2)).values == {"tile": 2} and not cluster.calls
    (new,) = TuningDatabase().winners()
    assert new.key != old.key and replace(new, key=old.key) == old
    cluster.tune(monkeypatch, recipe_of(1, 2, 3))
    assert cluster.called("time") == [{"tile": 3}]


def test_an_imported_winner_ends_its_search_and_exports_merge(monkeypatch, tmp_path):
    recipe = pf.recipe(lambda knl, tile: knl, tile=[1, 2, 3])
    path, clusters = tmp_path / "team.json", {}
    for device in ("mine", "yours"):
        monkeypatch.setenv("POLYFUSE_TUNING_DB", str(tmp_path / "new folder?" / f"{device}.db"))
        clusters[device] = Cluster(lambda tile: 1 / tile, [("one", device)])
        clusters[device].tune(monkeypatch, recipe)
        assert pf.export_winners(path, [KERNEL]) == 0
        assert pf.export_winners(path) == 1
    monkeypatch.setenv("POLYFUSE_TUNING_DB", str(tmp_path / "third.db"))
    assert pf.import_winners(path) == 2
    result = clusters["mine"].tune(monkeypatch, recipe)
    assert (result.values, clusters["mine"].calls) == ({"tile": 3}, [])
    assert "imported" in str(result) and "imported" in result._repr_html_()


def test_an_import_keeps_a_winner_of_more_trials(store):
    store(trials=9, seconds=1.0)
    store(trials=8, seconds=2.0)
    assert [winner.seconds for winner in TuningDatabase().winners()] == [1.0]


def second(**fields):
    return lambda document: document["winners"].append(document["winners"][0] | fields)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda document: document.update(version=2), "newer polyfuse"),
        (lambda document: document.update(format="polyfuse-steps"), 'lacks "format"'),
        (lambda document: document.update(winners={}), "list of"),
        (lambda document: document["winners"].append(3), r"must be an object \(entry 2\)"),
        (second(seconds=float("nan")), '"seconds" must be a positive number'),
        (second(sizes={"n": "1000"}), '"sizes" must be'),
        (second(recipe="\ud800"), '"recipe" must be text'),
        (second(code="import os"), "unknown field 'code'"),
        (second(steps={"format": "polyfuse-steps", "version": 9}), "newer polyfuse"),
    ],
)
def test_a_bad_file_is_neither_imported_in_part_nor_overwritten(tmp_path, damage, message):
    document, path = sample(), tmp_path / "bad.json"
    damage(document)
    path.write_text(json.dumps(document))
    for function in (pf.import_winners, pf.export_winners):
        with pytest.raises(pf.TuningError, match=message):
            function(path)
    assert path.read_text() == json.dumps(document) and not database_path().exists()


def executing(statement):
    def damage(path):
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute(statement)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (executing("PRAGMA user_version = 2"), "newer polyfuse"),
        (executing("PRAGMA application_id = 0"), "another program"),
        (lambda path: path.write_text("My notes. " * 50), "not a database"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "malformed"),
    ],
)
def test_a_bad_database_is_refused_and_left_alone(damage, message):
    shutil.copy(SAMPLES / "tuning_version_1.sqlite", path := database_path())
    damage(path)
    before = path.read_bytes()
    with pytest.raises(pf.TuningError, match=message):
        pf.tune(KERNEL, parameters={"n": 1000})
    with pytest.raises(pf.TuningError, match=message):
        pf.import_winners(SAMPLES / "winners_version_1.json")
    with pytest.warns(pf.PolyfuseWarning, match=message):
        assert "winner" not in explanation(pf.jit(KERNEL))
    assert path.read_bytes() == before


def test_a_trial_with_text_for_its_time_is_refused():
    shutil.copy(SAMPLES / "tuning_version_1.sqlite", database_path())
    executing("UPDATE trials SET seconds = 'n/a'")(database_path())
    with pytest.raises(pf.TuningError, match="'n/a' in place of a number"):
        TuningDatabase().trials(TuningDatabase().winners()[0].key)


def test_a_database_that_cannot_be_made_shows_before_any_trial(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("POLYFUSE_TUNING_DB", str(tmp_path / "file" / "tuning.sqlite"))
    cluster = Cluster(lambda tile: tile)
    with pytest.raises(pf.TuningError, match="POLYFUSE_TUNING_DB"):
        cluster.tune(monkeypatch, pf.recipe(lambda knl, tile: knl, tile=[1]))
    assert cluster.calls == []


def test_clearing_the_cache_leaves_the_database(store, monkeypatch):
    monkeypatch.setenv("POLYFUSE_CACHE_DIR", str(database_path().parent))
    store()
    assert main(["cache", "clear"]) == 0 and len(TuningDatabase().winners()) == 1
