"""Blocks of totals that stay in registers."""

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.transform import reschedule

BLOCK = "{[i,j,k] -> [a,b,s,r,c]: i = 4a + r and j = 8b + c and s = k and 0<=r<4 and 0<=c<8}"
DOTS = "{[i,j,k] -> [a,b,s,r,c]: i = 4a + r and j = 2b + c and s = k and 0<=r<4 and 0<=c<2}"


def blocked(body, schedule, tags, columns="0<=j<n"):
    knl = pf.make_kernel(f"{{[i,j,k]: 0<=i<m and {columns} and 0<=k<p}}", body + " {id=u}")
    return reschedule(pf.add_dtypes(knl, {"x,z": np.float64}), [("u", schedule)], tags)


@pytest.mark.parametrize(
    ("schedule", "tags", "sign"),
    [
        (BLOCK, {"r": "unr", "c": "vec"}, "z_total"),
        (DOTS, {"s": "vec", "r": "unr", "c": "unr"}, "z_lanes[8]"),
    ],
)
def test_a_block_is_updated_once_after_the_sum(schedule, tags, sign):
    knl = blocked("z[i,j] = z[i,j] + x[i,k]*x[j,k]", schedule, tags, "0<=j<=i")
    assert sign in pf.generate_code(knl)
    run, random = pf.compile(knl), np.random.default_rng(0)
    for m, depth in [(1, 1), (4, 0), (8, 3), (21, 70)]:
        x, z = random.random((m, depth)), random.random((m, m))
        np.testing.assert_allclose(run(x=x, z=z.copy()), z + np.tril(x @ x.T))


def test_a_block_stays_in_memory_if_the_loop_reads_it():
    tags = {"r": "unr", "c": "vec"}
    knl = blocked("z[i,j] = z[i,j] + x[i,k]*z[i,j]", BLOCK, tags)
    assert "z_total" not in pf.generate_code(knl)


@pytest.mark.parametrize("tile", [(1, 8), (6, 16), (12, 64)])
def test_the_tile_of_a_tiled_contraction_is_such_a_block(tile):
    knl = pf.make_kernel("{[i,j,k]: 0<=i,j,k<n}", "c[i,j] = sum(k, a[i,k]*b[k,j])")
    tiled = pf.tile_contraction(pf.add_dtypes(knl, {"a,b": np.float32}), "i,j,k", tile)
    assert "c_sum_part_total" in pf.generate_code(tiled)
