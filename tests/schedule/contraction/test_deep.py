import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.inputs import random_arguments
from polyfuse.analysis.interpreter import interpret
from polyfuse.runtime.devices import get_device
from polyfuse.schedule.cpu.contraction import DeepContraction

CUBE = "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}"


def test_only_a_small_result_of_a_long_depth_is_shared_by_depth():
    gram = pf.jit(lambda x: x.T @ x + 1)
    # Small integers add up exactly, in any order.
    tall = np.random.default_rng(0).integers(-2, 3, (40_001, 100)).astype(np.float32)
    shared = 2 if get_device().target.cores > 1 else 1
    for x, launches in [(tall, shared), (tall[:500], 1)]:
        np.testing.assert_array_equal(gram(x), x.T @ x + 1, strict=True)
        assert [len(variant.generated.schedule) for variant in gram.variants] == [launches]


@pytest.mark.parametrize(
    "body", ["c[i,j] = c[i,j] + a[i,k]*b[k,j]", "c[i,j] = min(k, a[i,k] + b[j,k])"]
)
def test_blocks_of_the_depth_add_up(body):
    kernel = pf.make_kernel(CUBE, body)
    deep = pf.autoschedule(kernel, "cpu", [DeepContraction(block=3)])
    assert "tile_contraction" in str(deep.steps) and deep.nest.tags["k_outer_batch"] == "g.2"
    arguments = random_arguments(kernel, {"m": 2, "n": 3, "p": 7})
    np.testing.assert_allclose(*(interpret(k, **arguments)["c"] for k in (deep, kernel)))


def test_a_few_rows_times_a_large_matrix_take_wide_and_shallow_blocks():
    product, rng = pf.jit(lambda x, w: x @ w), np.random.default_rng(0)
    columns = 1024 * get_device().target.cores + 7
    w = rng.integers(-2, 3, (2**22 // columns + 9, columns)).astype(np.float32)
    for rows, is_shallow in [(7, True), (40, False)]:
        x = rng.integers(-2, 3, (rows, len(w))).astype(np.float32)
        np.testing.assert_array_equal(product(x, w), x @ w, strict=True)
        assert ("(24, 1024, 16)" in str(product.variants[0].kernel.steps)) == is_shallow


@pytest.mark.skipif(get_device().target.cores == 1, reason="one core is never idle")
def test_a_product_of_one_block_gets_smaller_ones():
    x = np.random.default_rng(0).integers(-2, 3, (255, 141)).astype(np.float32)
    product = pf.jit(lambda x, w: x @ w)
    np.testing.assert_array_equal(product(x, x[:141, :127].copy()), x @ x[:141, :127], strict=True)
    assert "(132, 128, " in str(product.variants[0].kernel.steps)


def test_a_thin_product_of_bytes_gets_a_tile_that_runs_whole():
    x = np.random.default_rng(0).integers(-128, 128, (600, 401), np.int8)
    product, w = pf.jit(lambda x, w: x.astype(np.int32) @ w.astype(np.int32)), x[:401, :21].copy()
    np.testing.assert_array_equal(product(x, w), product.__wrapped__(x, w), strict=True)
    assert "tile_contraction" in str(product.variants[0].kernel.steps)
