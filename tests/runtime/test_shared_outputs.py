"""A call changes only what its kernels write, though others may be writing the rest."""

import loopy as lp
import numpy as np
import pyopencl.array
from numpy.testing import assert_array_equal

import polyfuse as pf
from polyfuse.runtime.devices import get_device


def check_host_outputs(device_type, monkeypatch):
    """In place of a second thread, the launch itself writes the right half."""
    y, start = np.zeros((3, 4)), device_type.start

    def start_and_write(*arguments):
        y[:, 2:] = 7
        return start(*arguments)

    monkeypatch.setattr(device_type, "start", start_and_write)
    whole = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = x[j]")
    part = pf.make_kernel(
        "{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = x[j]", [lp.GlobalArg("y", shape="n,2*m"), ...]
    )
    for kernel, output in ((whole, y[::-1, :2]), (part, y)):
        for run in (pf.compile(kernel), pf.Program([pf.Call(kernel)], outputs=["y"])):
            y[:] = 0
            run(x=np.array([1.0, 2]), y=output)
            assert_array_equal(y, [[1, 2, 7, 7]] * 3)


def check_interleaved_outputs(to_device):
    """The index that comes from an output makes the call work on copies."""
    text = "u[i,j] = x[v[i,j]] {dep=*}\nv[i,j] = -1"
    run = pf.compile(pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", text))
    for left, right in (
        (np.s_[1:, :3], np.s_[1:, 3:]),
        (np.s_[::2, ::2], np.s_[::2, 1::2]),
    ):
        expected = np.ones((4, 6), np.int32)
        both = to_device(expected)
        run(x=to_device(np.int32([8, 9])), u=both[left], v=both[right])
        expected[left], expected[right] = 9, -1
        assert_array_equal(both.get(), expected)


def test_interleaved_device_arrays():
    check_interleaved_outputs(
        lambda array: pyopencl.array.to_device(get_device("cpu").queue, array)
    )


def test_writes_to_the_rest_of_a_host_array_survive(run_python, oclgrind):
    script = """
        import pytest
        from polyfuse.runtime.opencl.device import OpenCLDevice
        from tests.runtime.test_shared_outputs import check_host_outputs

        check_host_outputs(OpenCLDevice, pytest.MonkeyPatch())
    """
    assert run_python(script, **oclgrind).stderr == ""
