"""The rules for stencils and convolutions, at sizes either side of their tiles."""

import numpy as np
import pytest

import polyfuse as pf
from benchmarks.loops.catalogue import ASSORTED
from polyfuse.schedule.cpu.stencils import Convolution, Stencil, StencilChain

CUBE = "{[i,j,k]: 1<=i<n-1 and 1<=j<m-1 and 1<=k<p-1}"
NEIGHBOURS = "y[i,j,k] = x[i-1,j,k] + x[i+1,j,k] - x[i,j-1,k]*x[i,j+1,k] + x[i,j,k-1] - x[i,j,k+1]"


def tags(kernel):
    return {iname: tag for iname, tag in kernel.nest.tags.items() if tag}


def test_a_stencil_gets_tiles_of_planes_rows_and_columns():
    tiled = pf.autoschedule(pf.make_kernel(CUBE, NEIGHBOURS), "cpu", [Stencil(rows=4, block=16)])
    assert tags(tiled) == {"i_outer": "g.2", "j_outer": "g.1", "k_outer": "g.0", "k_inner": "vec"}
    function, inner = pf.compile(tiled), np.s_[1:-1, 1:-1, 1:-1]
    for shape in (3, 3, 3), (5, 6, 17), (10, 9, 35):
        x = np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)
        before, after = ([np.roll(x, by, axis)[inner] for axis in range(3)] for by in (1, -1))
        expected = before[0] + after[0] - before[1] * after[1] + before[2] - after[2]
        np.testing.assert_array_equal(function(x=x)[1:, 1:, 1:], expected)


def separable(x):
    x = x[:-2] - 3 * x[1:-1] + 2 * x[2:]
    x = np.maximum(x[:, :-2], x[:, 1:-1]) + 5 * x[:, 2:]
    return x[..., :-2] * x[..., 1:-1] - x[..., 2:]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint8, np.int64])
def test_each_stage_of_a_separable_filter_is_computed_once(dtype):
    function = pf.jit(separable)
    for shape in (5, 6, 7), (4, 34, 50), (4, 35, 2051), (19, 67, 40):
        x = np.random.default_rng(0).integers(0, 9, shape).astype(dtype)
        np.testing.assert_array_equal(function(x), separable(x))
    for variant in function.variants:
        assert "buffer_rows" in str(variant.kernel.steps)
        assert len(variant.generated.schedule) == 1


def test_output_channels_share_each_vector_of_the_image():
    layer = pf.autoschedule(ASSORTED["convolution-layer"].kernel(), "cpu", [Convolution])
    assert tags(layer).items() >= {"j": "vec", "o_inner": "ilp", "s": "unr"}.items()


def test_a_filter_keeps_a_block_of_outputs_in_registers():
    blocked = pf.autoschedule(ASSORTED["fir-filter"].kernel(), "cpu", [Convolution])
    assert tags(blocked).items() >= {"i_inner": "vec", "k_inner_outer": "unr"}.items()
    function = pf.compile(blocked)
    for n, taps in (1, 1), (31, 2), (32, 9), (33, 5), (70, 16), (70, 23):
        x, w = np.arange(n + taps - 1.0), np.arange(taps) - 2.0
        np.testing.assert_array_equal(function(x=x, w=w), np.correlate(x, w))


def test_rows_of_an_image_share_the_vectors_that_they_load():
    blocked = pf.autoschedule(ASSORTED["image-filter"].kernel(), "cpu", [Convolution])
    assert tags(blocked).items() >= {"r": "unr", "i_inner": "ilp", "j_inner": "vec"}.items()
    function, random = pf.compile(blocked), np.random.default_rng(0)
    for shape in (5, 5), (8, 12), (15, 35):
        x, w = (random.integers(-9, 9, each).astype(float) for each in (shape, (5, 5)))
        windows = np.lib.stride_tricks.sliding_window_view(x, w.shape)
        np.testing.assert_array_equal(function(x=x, w=w), np.tensordot(windows, w))


@pytest.mark.parametrize(
    ("rule", "text", "reason"),
    [
        (Stencil, "y[i,j,k] = x[i,j,k-1] + x[i,j,k+1]", "no array at two neighbouring rows"),
        (Stencil, "x[i,j,k] = x[i-1,j,k] + x[i+1,j,k]", "depend on each other"),
        (StencilChain, NEIGHBOURS, "share too little"),
        (Convolution, "y[i,j] = sum(k, x[i,k]*w[k,j])", "no window slides"),
    ],
)
def test_declines(rule, text, reason):
    assert reason in pf.explain(pf.autoschedule(pf.make_kernel(CUBE, text), "cpu", [rule]))
