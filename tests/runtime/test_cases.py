"""Small kernels that plain loopy 2025.2 gets wrong or refuses."""

import numpy as np
import pyopencl.array as cl_array
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import polyfuse as pf
from polyfuse.runtime.devices import get_device


@pytest.fixture(params=["compile", "jit"])
def build(request):
    def make(*args, **options):
        return getattr(pf, request.param)(pf.make_kernel(*args, **options))

    return make


def test_an_empty_sum_is_zero(build):
    run = build("{[r,c]: 0<=r<n and 0<=c<m}", "y[r] = 5 + sum(c, x[c])")
    assert_array_equal(run(x=np.zeros(0), n=3), [5, 5, 5])


def test_a_lower_triangle_keeps_its_first_row(build):
    run = build("{[i,j]: 0<=i<n and 0<=j<i}", "y[i] = 5 + sum(j, x[j])")
    assert_array_equal(run(x=np.array([1.0, 2, 4])), [5, 6, 8, 12])


def test_an_upper_triangle_keeps_its_last_row(build):
    run = build("{[i,j]: 0<=i<n and i<j<n}", "y[i] = 5 + sum(j, x[j])")
    assert_array_equal(run(x=np.array([1.0, 2, 4, 8])), [19, 17, 13, 5])


def test_a_softmax_uses_one_iname_three_times(build):
    run = build(
        "{[i,j]: 0<=i<n and 0<=j<m}",
        """
        for i
            <> top = max(j, x[i,j])
            <> total = sum(j, exp(x[i,j] - top))
            y[i,j] = exp(x[i,j] - top) / total
        end
        """,
    )
    x = np.random.default_rng(0).normal(size=(5, 37))
    assert_allclose(run(x=x), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-14)


def test_a_literal_takes_the_precision_around_it(build):
    run = build("{[r]: 0<=r<n}", "y[r] = x[r]*sqrt(2.0)")
    assert_array_equal(run(x=np.ones(19)), np.full(19, 1.4142135623730951))


def test_max_and_min_of_two_values_are_elementwise(build):
    run = build("{[i]: 0<=i<n}", ["y[i] = max(x[i], 0)", "w[i] = min(x[i], z[i])"])
    x, z = np.random.default_rng(0).normal(size=(2, 21))
    result = run(x=x, z=z)
    assert_array_equal(result.y, np.maximum(x, 0))
    assert_array_equal(result.w, np.minimum(x, z))


def test_a_read_above_the_only_write_sees_the_old_value(build):
    with pytest.warns(pf.PolyfuseWarning):
        run = build("{[i]: 0<=i<n}", ["y[i] = a[i]", "a[i] = 7"])
    a = np.arange(20.0)
    assert_array_equal(run(a=a).y, np.arange(20.0))
    assert_array_equal(a, np.full(20, 7))


def test_two_blocks_over_one_iname_are_two_loops(build):
    run = build(
        "{[i]: 0<=i<n}",
        """
        for i
            t[i] = 2*x[i]
        end
        for i
            y[i] = t[i+1]
        end
        """,
    )
    assert_array_equal(run(x=np.array([1.0, 2, 3]), t=np.full(4, -1.0)).y, [4, 6, -1])


def test_an_unsigned_index_can_be_divided(build):
    run = build("{[r]: 0<=r<n}", "y[r] = x[ix[r]//3]")
    x, ix = np.array([10.0, 20, 30]), np.array([8, 0, 4, 3, 2], np.uint64)
    assert_array_equal(run(x=x, ix=ix), [30, 10, 20, 20, 10])


def test_views_and_offsets_run(build):
    run = build("{[r]: 0<=r<n}", "y[r] = 2*x[r]")
    x = np.arange(41, dtype=np.float32)
    assert_array_equal(run(x=x[::2]), 2 * x[::2])
    assert_array_equal(run(x=x[::-1]), 2 * x[::-1])
    assert_array_equal(run(x=cl_array.to_device(get_device("cpu").queue, x)[3:]).get(), 2 * x[3:])


def test_float16_is_stored_as_half_and_computed_in_float32(build):
    run = build("{[r]: 0<=r<n}", ["y[r] = 2*x[r]", "z[r] = x[r]*x[r]/x[r]"])
    x = np.arange(300, 321, dtype=np.float16)  # Their squares overflow in float16.
    result = run(x=x)
    assert result.y.dtype == result.z.dtype == np.float16
    assert_array_equal(result.y, 2 * x)
    assert_array_equal(result.z, x)


def test_a_broken_assumption_is_named():
    kernel = pf.assume(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]"), "n mod 4 = 0")
    run = pf.compile(pf.split_iname(kernel, "i", 4))
    y = np.zeros(6)
    with pytest.raises(pf.ArgumentError, match="assumes n mod 4 = 0, but n=6"):
        run(x=np.ones(6), y=y)
    assert not y.any()
    assert_array_equal(run(x=np.ones(8)), np.full(8, 2))
