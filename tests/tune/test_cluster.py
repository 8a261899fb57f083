"""A search on a real Dask cluster, on this machine's loopback interface."""

import os
import signal
import time

import distributed
import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import polyfuse as pf

KERNEL = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]")


@pytest.fixture
def client(tmp_path):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_a_kernel_survives_a_killed_worker_and_a_function_is_tuned_too(client, tmp_path):
    dask_workers = set(client.run(os.getpid).values())
    log, victim = tmp_path / "log", tmp_path / "victim"

    @pf.recipe(tile=[8, 16, 32, 64])
    def killer(knl, tile):
        with log.open("a") as lines:
            print(os.getpid(), os.getppid(), file=lines)
        if tile == 32 and not victim.exists() and os.getppid() in dask_workers:
            victim.write_text(str(os.getppid()))
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600)
        return pf.split_iname(knl, "i", tile)

    result = pf.tune(KERNEL, killer, {"n": 50}, executor=client)
    assert not psutil.pid_exists(int(victim.read_text()))
    assert result.is_final and result.others == ()
    assert sorted(trial.values["tile"] for trial in result.trials) == [8, 16, 32, 64]
    assert {trial.status for trial in result.trials} <= {"ok", "slow"}
    processes, parents = zip(*(map(int, line.split()) for line in log.read_text().splitlines()))
    assert dask_workers <= set(parents)
    alive = [psutil.Process(pid) for pid in processes if psutil.pid_exists(pid)]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    # The cluster's device is like this process's own, so the search is the same one.
    assert pf.tune(KERNEL, killer, {"n": 50}).trials == result.trials

    @pf.recipe(tile=[8])
    def tiled(knl, tile):
        log.write_text(str(os.getppid()))
        return pf.split_iname(knl, knl.inames[0], tile)

    function, x = pf.jit(lambda x: 2 * x), np.arange(50.0)
    (search,) = pf.tune(function, tiled, {"x": x}, executor=client).searches.values()
    assert search.is_final and search.values == {"tile": 8}
    assert int(log.read_text()) in client.run(os.getpid).values()
    assert_array_equal(function(x), 2 * x)
    assert "the stored winner tiled(tile=8)" in pf.explain(function)

    with pytest.raises(pf.TuningError, match="Leave workers= out"):
        pf.tune(KERNEL, killer, {"n": 50}, executor=client, workers=2)
    client.close()
    with pytest.raises(pf.TuningError, match="client that is open"):
        pf.tune(KERNEL, killer, {"n": 50}, executor=client)
