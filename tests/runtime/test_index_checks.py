"""Indices that come from data."""

import numpy as np
import pyopencl.array as cl_array
import pytest
from numpy.testing import assert_array_equal

import polyfuse as pf
from polyfuse.runtime.devices import get_device

LINE = "{[i]: 0<=i<n}"


@pytest.fixture(scope="module")
def gather():
    return pf.compile(pf.make_kernel(LINE, "y[i] = x[ix[i]]"))


@pytest.mark.parametrize("bad", [3, -1, 2**40])
def test_a_bad_index_is_named_and_nothing_is_written(gather, bad):
    x, y = np.array([1.0, 2, 3]), np.zeros(3)
    for supplied in (None, y):
        with pytest.raises(pf.ArgumentError, match=r"`x\[ix\[i\]\]` is out of bounds"):
            gather(x=x, ix=np.array([0, 1, bad]), y=supplied)
    assert not y.any()
    assert_array_equal(gather(x=x, ix=np.array([2, 2, 0]), y=y), [3, 3, 1])


def test_no_index_fits_an_empty_array(gather):
    with pytest.raises(pf.ArgumentError, match="out of bounds"):
        gather(x=np.zeros(0), ix=np.array([0]))
    assert gather(x=np.zeros(0), ix=np.zeros(0, int)).shape == (0,)


@pytest.mark.parametrize("on_device", [False, True])
def test_indices_that_the_kernel_itself_writes(on_device):
    run = pf.compile(pf.make_kernel(LINE, ["ix[i] = ix[i] + 1", "y[i] = x[ix[i]]"]))

    def put(values):
        return cl_array.to_device(get_device("cpu").queue, values) if on_device else values

    def get(array):
        return array.get() if on_device else array

    ix = put(np.array([9, 0, 1]))
    run(x=np.array([1.0, 2, 3]), ix=ix[1:])
    assert_array_equal(get(ix), [9, 1, 2])
    with pytest.raises(pf.ArgumentError, match="out of bounds"):
        run(x=np.array([1.0, 2, 3]), ix=ix[1:])
    assert_array_equal(get(ix), [9, 1, 2])


def test_the_checks_can_be_turned_off(gather):
    trusting = pf.compile(gather.kernel, check_bounds=False)
    assert_array_equal(trusting(x=np.arange(5.0)[:3], ix=np.array([4, 0])), [4, 0])


def test_a_small_output_is_copied_and_stays_as_it_was():
    count = pf.compile(pf.make_kernel(LINE, "h[ix[i]] = h[ix[i]] + 1"))
    h, ix = np.ones(2), np.arange(100) % 2
    assert count(h=h, ix=ix) is h
    with pytest.raises(pf.ArgumentError, match="out of bounds"):
        count(h=h, ix=np.append(ix, 2))
    assert_array_equal(h, [51, 51])
