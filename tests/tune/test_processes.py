"""Searches with real worker processes, builds and times."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import polyfuse as pf
from polyfuse.program.winners.store import TuningDatabase
from polyfuse.runtime.devices import get_device

LINE = "{[i]: 1<=i<n}"


def test_each_kind_of_bad_candidate_is_recorded_and_the_search_goes_on():
    kernel = pf.make_kernel(LINE, ["y[i] = y[i] + x[i]", "z[i] = z[i-1] + 1"])
    wrong = pf.make_kernel(LINE, ["y[i] = y[i] - x[i]", "z[i] = z[i-1] + 1"])
    faults = ["none", "same", "race", "raise", "big", "segfault", "wrong", "other"]

    @pf.recipe(fault=faults)
    def faulty(knl, fault):
        print("What a recipe prints is no reply.", flush=True)
        if fault == "race":
            return pf.tag_inames(knl, "i:g.0")
        if fault == "raise":
            return {}["key"]
        if fault == "segfault":
            ctypes.string_at(0)
        if fault == "big":
            first = pf.make_kernel(LINE, "y[i] = y[i] + x[i]")
            return pf.split_iname(first, "i", 1 << 16, outer_tag="g.0", inner_tag="l.0")
        return {"wrong": wrong, "other": pf.split_iname(knl, "i", 8)}.get(fault, knl)

    arrays = {name: np.arange(50.0) for name in "xyz"}
    children = psutil.Process().children()
    result = pf.tune(kernel, faulty, arrays, workers=1)
    for array in arrays.values():
        assert_array_equal(array, np.arange(50.0))
    trials = {trial.values["fault"]: trial for trial in result.trials}
    for fault, status, detail in [
        ("same", "duplicate", "fault='none'"),
        ("race", "illegal", "changes the result"),
        ("raise", "error", "KeyError"),
        ("big", "over limit", "groups of 65536"),
        ("segfault", "crashed", "Segmentation fault"),
        ("wrong", "wrong", "y[1] is 0.0, and should be 2.0"),
    ]:
        assert trials[fault].status == status and detail in trials[fault].detail
        assert trials[fault].seconds is None
    assert all(trials[f].final_seconds > 0 and trials[f].calls >= 3 for f in ("none", "other"))
    assert result.seconds <= result.default_seconds
    assert_array_equal(pf.compile(result.best)(**arrays).y[1:], 2 * np.arange(1.0, 50))
    assert set(psutil.Process().children()) <= set(children)


def test_without_a_recipe_the_rules_parameters_are_searched_and_jit_uses_the_winner():
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = alpha*x[i]")
    run, x = pf.jit(kernel), np.arange(50, dtype=np.float32)
    assert "Tuned" not in pf.explain(run.variant(x=x, alpha=2.0).kernel)
    result = pf.tune(
        run, parameters={"n": 50}, trials=2, workers=1, reference=lambda x, alpha: alpha * x
    )
    assert [list(trial.values) for trial in result.trials] == [["Elementwise.block"]] * 2
    chosen = run.variant(x=x, alpha=2.0).kernel
    block = result.values["Elementwise.block"]
    assert f"the stored winner rules(Elementwise.block={block}) applied" in pf.explain(chosen)
    assert str(chosen) == str(result.best) and chosen.steps[-1].args == ("i", block)
    assert_array_equal(run(x=x, alpha=2.0), 2 * x)


def test_a_reference_that_fails_is_not_blamed_on_a_candidate():
    with pytest.raises(pf.TuningError, match="The reference failed: ZeroDivisionError"):
        kernel = pf.make_kernel(LINE, "y[i] = x[i]")
        pf.tune(kernel, parameters={"n": 9}, workers=1, reference=lambda x: 1 / 0)
    assert TuningDatabase().winners() == []


# It has no `__main__` guard. The first time that it comes to the last tile, it waits for a signal.
SCRIPT = """
import os, time, polyfuse as pf

@pf.recipe(tile=[8, "stall"])
def stalling(knl, tile):
    with open("log", "a") as log:
        print(tile, os.getpid(), file=log)
    while tile == "stall":
        time.sleep(1)
    return pf.split_iname(knl, "i", tile)

kernel = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]")
limit = float(os.environ["LIMIT"])
result = pf.tune(kernel, stalling, {"n": 50}, workers=1, trial_timeout=limit)
print(result.is_final, result.values, [trial.status for trial in result.trials])
"""


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.05)
    raise TimeoutError


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_script_survives_a_kill_ctrl_c_and_a_hang(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    log = tmp_path / "log"

    def run(limit, stop_with=None):
        log.write_text("")
        root = str(Path(pf.__file__).parents[1])
        script = subprocess.Popen(
            [sys.executable, "script.py"],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": root, "LIMIT": str(limit)},
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        if stop_with:
            wait_until(lambda: "stall" in log.read_text() or script.poll() is not None)
            worker = psutil.Process(int(log.read_text().split()[-1]))
            os.killpg(script.pid, stop_with)
            wait_until(lambda: is_gone(worker))
        return script.communicate()[0].strip(), log.read_text().split()[::2]

    assert run(600, signal.SIGKILL) == ("", ["8", "stall"])
    assert run(600, signal.SIGINT) == ("False {'tile': 8} ['ok']", ["stall"])
    assert run(8) == ("True {'tile': 8} ['ok', 'hung']", ["stall", "8"])


def test_a_device_with_memory_of_its_own(run_python, oclgrind):
    script = """
        import polyfuse as pf
        kernel = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = y[i] + x[i]")
        result = pf.tune(kernel, parameters={"n": 20}, trials=1, workers=1)
        print(result.device, result.trials[0].status, result.is_final, *result.values)
    """
    output = run_python(script, **oclgrind).stdout
    assert "Oclgrind" in output and " ok True GPU" in output


def test_trials_have_the_threads_that_they_are_filed_under(monkeypatch):
    cores = get_device("host").target.cores
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    @pf.recipe(tile=[8])
    def tiled(knl, tile):
        assert get_device("host").target.cores == cores
        return pf.split_iname(knl, "i", tile)

    result = pf.tune(pf.make_kernel(LINE, "y[i] = x[i]"), tiled, {"n": 64}, workers=1)
    assert [trial.status for trial in result.trials] == ["ok"]
