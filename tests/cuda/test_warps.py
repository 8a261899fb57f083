"""Shuffles, atomics, and rows that stay in registers."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import polyfuse as pf
from polyfuse.codegen.generate import generate
from polyfuse.codegen.interface import Signature
from polyfuse.target import Target

RNG = np.random.default_rng(0)
ROWS = "{[i,j]: 0<=i<n and 0<=j<m}"


def ptx_of(machine):
    return machine.builds[-1][-1][0]


def shared_rows(text, width=32):
    kernel = pf.split_iname(pf.make_kernel(ROWS, text), "j", width, inner_tag="l.0")
    return pf.tag_inames(kernel, "i:g.0")


def test_totals_of_every_size_go_through_shuffles(machine):
    text = """
        a[i] = sum(j, z[i,j])
        b[i] = reduce(max, j, small[i,j])
        c[i] = sum(j, large[i,j])
    """
    z, large = RNG.normal(size=(3, 150)) * (1 + 2j), RNG.integers(1 << 50, size=(3, 150))
    found = pf.compile(shared_rows(text, 64))(z=z, small=large.astype(np.int8), large=large)
    assert_allclose(found.a, z.sum(1))
    assert_array_equal(found.b, large.astype(np.int8).max(1))
    assert_array_equal(found.c, large.sum(1))
    assert "shfl.sync" in ptx_of(machine)


def test_opencl_shuffles_only_where_sub_groups_have_a_known_size():
    kernel = pf.add_dtypes(shared_rows("y[i] = sum(j, x[i,j])"), {"x": np.float32})
    assert "sub_group" not in generate(kernel, Signature(), Target("gpu")).source
    source = generate(kernel, Signature(), Target("gpu", warp_size=16)).source
    assert "intel_reqd_sub_group_size(16)" in source and "sub_group_shuffle" in source


def test_atomics_are_the_devices_own(machine):
    text = """
        floats[k[i]] = floats[k[i]] + x[i] {atomic}
        counts[k[i]] = counts[k[i]] - k[i] {atomic}
        most[k[i]] = max(most[k[i]], i) {atomic}
    """
    kernel = pf.split_iname(
        pf.make_kernel("{[i]: 0<=i<n}", text), "i", 64, outer_tag="g.0", inner_tag="l.0"
    )
    k, x = RNG.integers(5, size=200), RNG.normal(size=200)
    totals = {"floats": np.zeros(5), "counts": np.zeros(5, int), "most": np.zeros(5, np.int32)}
    pf.compile(kernel)(k=k, x=x, **totals)
    assert_allclose(totals["floats"], np.bincount(k, x))
    assert_array_equal(totals["counts"], -np.bincount(k, k))
    assert_array_equal(totals["most"], [np.flatnonzero(k == n)[-1] for n in range(5)])
    found = set(re.findall(r"(?:atom|red)\.global\.(\w+\.\w+)", ptx_of(machine)))
    assert found == {"add.f64", "add.u64", "max.s32"}


@pytest.mark.parametrize("width", [100, 1000])
def test_softmax_reads_each_row_once(machine, width):
    @pf.jit
    def softmax(x):
        weights = np.exp(x - x.max(1, keepdims=True))
        return weights / weights.sum(1, keepdims=True)

    x = RNG.normal(size=(140_000 // width, width)).astype(np.float32)
    assert_allclose(softmax(x), softmax.__wrapped__(x), rtol=1e-5)
    (variant,) = softmax.variants
    readers = [s for s in variant.kernel.nest.statements if "x" in s.reads]
    assert len(readers) == 1 and not variant.generated.scratch
    assert "ld.local" not in ptx_of(machine)


def test_a_product_with_packed_weights_loads_whole_words(machine):
    @pf.jit
    def product(x, packed, scales):
        fields = np.stack([packed & 15, packed >> 4], -1).astype(np.float32) - 8
        return (fields.reshape(70, -1, 64) * scales[..., None]).reshape(70, -1) @ x

    x, scales = (RNG.normal(size=shape).astype(np.float32) for shape in (2048, (70, 32)))
    arrays = x, RNG.integers(0, 256, (70, 1024), np.uint8), scales
    assert_allclose(product(*arrays), product.__wrapped__(*arrays), rtol=1e-4, atol=1e-3)
    assert len(machine.launches) == 1 and re.search(r"ld.global\S*\.v4\.[ub]8", ptx_of(machine))
