"""Jitted functions inside Dask's array operations."""

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.runtime.devices import get_device

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")


@pf.jit
def laplacian(u):
    out = np.zeros_like(u)
    out[1:-1, 1:-1] = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
    return out


def paraboloid(block_info=None):
    rows, columns = (np.arange(*ends, dtype=float) for ends in block_info[None]["array-location"])
    return rows[:, None] ** 2 + columns**2


def test_a_stencil_on_an_array_that_no_worker_could_hold():
    limit, shape = 600 * 2**20, (80_000, 1000)
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        distributed.LocalCluster(memory_limit=limit, host="127.0.0.1", **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        u = da.map_blocks(paraboloid, chunks=((2000,) * 40, (1000,)), dtype=float)
        assert u.shape == shape and u.nbytes > limit
        result = u.map_overlap(laplacian, depth=(1, 0), boundary="none", dtype=float)
        assert result.sum().compute() == 4 * (shape[0] - 2) * (shape[1] - 2)
        assert u[:10].map_blocks(pf.jit(lambda x: 2 * x + 1)).compute()[3, 4] == 51
        assert set(client.run(lambda: get_device().target.cores).values()) == {1}
