"""A call changes only what its kernels write, though others may be writing the rest."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import polyfuse as pf
from polyfuse.runtime.cuda.device import CudaDevice
from tests.runtime.test_shared_outputs import check_host_outputs, check_interleaved_outputs


def test_writes_to_the_rest_of_a_host_array_survive(cupy, monkeypatch):
    check_host_outputs(CudaDevice, monkeypatch)


def test_interleaved_device_arrays(cupy):
    check_interleaved_outputs(cupy.asarray)


def test_a_program_that_fails_on_a_dead_context_raises_a_device_error(machine):
    runtime = sys.modules["cupy"].cuda.runtime
    run = pf.Program([pf.Call(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]"))], outputs=["y"])
    assert_array_equal(run(x=np.ones(2)), 2)

    def fault(stream):
        raise runtime.CUDARuntimeError("cudaErrorIllegalAddress")

    runtime.streamSynchronize = fault
    with pytest.raises(pf.DeviceError, match="cudaErrorIllegalAddress"):
        run(x=np.ones(2))
