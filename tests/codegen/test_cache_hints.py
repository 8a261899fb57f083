"""Streaming stores and prefetches: where they appear, and that results stay right."""

from dataclasses import replace

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.runtime.devices import get_device

ROWS = "{[i,j]: 0<=i<n and 0<=j<m}"


def scheduled(text, dtype=np.float32):
    kernel = pf.add_dtypes(pf.make_kernel(ROWS, text), {"x": dtype})
    return pf.tag_inames(kernel, dict.fromkeys(kernel.inames, "vec") | {"i": "g.0"})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_streamed_outputs_at_every_alignment(monkeypatch, dtype):
    small_cache = replace(get_device().target, vector_bytes=32, shared_cache_bytes=64)
    monkeypatch.setattr(get_device(), "target", small_cache)
    function = pf.compile(scheduled("y[i,j] = 2*x[i,j]\nz[i,j] = x[i,j] + j", dtype))
    for m in (0, 3, 8, 17, 64, 127, 128, 129, 137, 1000):
        x = np.arange(17 * m, dtype=dtype).reshape(17, m)
        for start, gap in (1, 1), (5, 16), (16, 32):
            # Both outputs lie in one block, so that a stray store shows.
            second = start + -(-x.size // 16) * 16 + gap
            memory = np.full(second + x.size + 32, -1, dtype)
            expected = memory.copy()
            for first, values in (start, 2 * x), (second, x + np.arange(m)):
                expected[first : first + x.size] = values.ravel()
            y, z = (memory[at : at + x.size].reshape(x.shape) for at in (start, second))
            function(x=x, y=y, z=z)
            np.testing.assert_array_equal(memory, expected)
    source = function.variant(x=x, y=y, z=z).source
    assert source.count(", streams)") == 2 and "pf_end_streams();" in source


@pytest.mark.parametrize(
    "text",
    [
        "x[i,j] = 2*x[i,j]",
        "y[j,i] = x[i,j]",
        "y[i,2*j] = x[i,j]",
        "if x[i,j] > 0\n y[i,j] = x[i,j]\n end",
        "for i\n for j\n y[i,j] = x[i,j]\n end\n z[i] = sum(j, y[i,j])\n end",
    ],
)
def test_only_whole_lines_that_nothing_reads_are_streamed(text):
    assert "streams" not in pf.generate_code(scheduled(text))


@pytest.mark.parametrize(("other", "share"), [("w[j]", 2), ("w[i,j]", 3)])
def test_an_output_is_streamed_once_the_arrays_overflow_the_cache(other, share):
    kernel = pf.add_dtypes(scheduled(f"y[i,j] = x[i,j]*{other}"), {"w": np.float32})
    assert f">= {(32 << 20) // share // 4} &&" in pf.generate_code(kernel, device=pf.Target())


def test_totals_of_an_inner_loop_keep_the_width_of_a_register():
    sums = pf.add_dtypes(pf.make_kernel(ROWS, "y[i] = exp(sum(j, x[j,i]))"), {"x": np.float32})
    source = pf.generate_code(pf.tag_inames(sums, "i:vec"))
    assert "float8" in source and "float16" not in source


def test_a_strip_of_columns_is_fetched_some_rows_ahead():
    sums = pf.add_dtypes(pf.make_kernel(ROWS, "y[j] = sum(i, x[i,j])"), {"x": np.float32})
    strips = pf.split_iname(sums, "j", 256, outer_tag="g.0", inner_tag="vec")
    assert "pf_prefetch((" in pf.generate_code(pf.prioritize_loops(strips, "i,j_inner"))


def test_the_next_row_is_fetched_in_the_last_pass_over_this_one():
    twice = pf.generate_code(scheduled("<> s = sum(j, x[i,j])\ny[i,j] = x[i,j] / s"))
    assert twice.index("s_sum_lanes") < twice.index("pf_prefetch((ulong)(x + ")
    assert "pf_prefetch((" not in pf.generate_code(scheduled("y[i] = sum(j, x[i,j])"))


def test_a_stencil_fetches_only_the_row_below_it():
    source = pf.generate_code(scheduled("y[i,j] = x[i+2,j] + x[i,j] + x[i+1,j+1]"))
    (fetch,) = {line.strip() for line in source.splitlines() if "pf_prefetch((ulong)(x" in line}
    assert "(i + 2)" in fetch


def test_packing_fetches_rows_ahead_and_a_register_tile_does_not():
    product = pf.add_dtypes(pf.make_einsum("ik,kj->ij", "a,b"), {"a,b": np.float32})
    source = pf.generate_code(pf.autoschedule(product, "cpu"))
    assert "pf_prefetch((ulong)(b + " in source and "pf_prefetch((ulong)(a + " not in source


def test_a_loop_over_several_rows_fetches_the_next_of_each():
    kernel = pf.add_dtypes(scheduled("y[i,j] = exp(x[i,j])*v[i,j]*w[j]"), {"v,w": np.float32})
    source = pf.generate_code(kernel)
    assert [f"pf_prefetch((ulong)({name} + " in source for name in "xvw"] == [True, True, False]


def test_a_stage_fetches_the_row_that_it_buffers_next():
    text = "y[i,j] = exp(x[i,j]) - exp(x[i+1,j])"
    kernel = pf.add_dtypes(pf.make_kernel(ROWS, text), {"x": np.float32})
    assert "pf_prefetch((ulong)(x + " in pf.generate_code(pf.autoschedule(kernel, "cpu"))
