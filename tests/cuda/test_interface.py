"""Arrays that have only `__cuda_array_interface__`, and other names for a CUDA GPU."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import polyfuse as pf
from polyfuse.display.programs.breakdown import Breakdown
from polyfuse.display.programs.calling import Caller
from polyfuse.pipeline import Operator, Parameter, Pipeline
from polyfuse.runtime import devices
from polyfuse.tune.hotspots import Task, hotspots, with_real_inputs
from polyfuse.tune.problem import Problem
from tests.cuda.test_device import LINE, X, reverse


class Foreign:
    def __init__(self, memory, read_only=False, **more):
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": memory.shape,
            "typestr": memory.dtype.str,
            "data": (memory.ctypes.data if memory.size else 0, read_only),
            "strides": None if memory.flags.c_contiguous else memory.strides,
            **more,
        }


def test_they_are_used_in_place_and_the_call_has_ended_when_it_returns(machine):
    run, x, y = reverse(), machine.upload(X), machine.upload(np.zeros(8))
    assert_array_equal(run(x=Foreign(x)).get(), X[::-1])
    assert run(x=Foreign(x[:0])).shape == (0,)
    for source in (Foreign(x[7::-2], True), sys.modules["torch"].tensor(X[7::-2], "cuda")):
        for _ in range(2):
            y[:], target = 0, Foreign(y[::2])
            assert run(x=source, y=target) is target
            assert_array_equal(y, [1, 0, 3, 0, 5, 0, 7, 0])
    assert machine.copies == []


def test_the_work_in_their_stream_comes_first(machine):
    x = machine.upload(np.zeros(10))
    machine.enqueue(77, lambda: np.copyto(x, X))
    assert_array_equal(reverse()(x=Foreign(x, stream=77)).get(), X[::-1])


def test_a_call_follows_them_to_their_gpu(machine):
    with machine.using(1):
        x = machine.upload(X)
    assert reverse()(x=Foreign(x)).data.device_id == 1


def test_those_that_cant_be_used_are_refused(machine):
    run, y = reverse(), machine.upload(0 * X)
    run(x=X, y=Foreign(y))
    for message, bad in {
        "read-only": Foreign(y, read_only=True),
        "masked": Foreign(y, mask=Foreign(y)),
        "no GPU has its memory": Foreign(X.copy()),
        "no number": Foreign(y, typestr="|V8"),
        "byte-swapped": Foreign(y, typestr=">f8"),
        "__cuda_array_interface__ of 'y'": Foreign(y, data=None),
    }.items():
        with pytest.raises(pf.ArgumentError, match=message):
            run(x=0 * X, y=bad)
    assert_array_equal(y, X[::-1])


def test_pipelines_take_them(machine):
    class Weigh(Operator):
        input_type, parameters = "signal", ["w", Parameter("b", valid=lambda b: b >= 0)]

        def lower(self):
            return pf.make_kernel(LINE, "y[i] = w[i]*x[i] + b[i]")

    x, w = machine.upload(X), machine.upload(0 * X)
    pipeline = Pipeline([Weigh(w=Foreign(w, stream=77))])
    machine.enqueue(77, lambda: np.copyto(w, X))
    assert_array_equal(pipeline(Foreign(x), b=Foreign(x)).get(), X * X + X)


def test_any_name_of_a_gpu_finds_a_cuda_one_if_opencl_has_none(machine, monkeypatch):
    monkeypatch.setattr(devices, "_find", devices._find.__wrapped__)
    cpus = {n: d for n, d in devices.list_devices().items() if devices.kind_of(d) == "cpu"}
    monkeypatch.setattr(devices, "list_devices", lambda: cpus)
    for name in ("gpu", "GPU", "emulated"):
        assert devices.get_device(name) is devices.get_device("cuda:0")
    with pytest.raises(pf.DeviceError, match=r"No device matches.* cuda:1 \(Emulated GPU\)"):
        devices.get_device("abacus")
    monkeypatch.setenv("POLYFUSE_DEVICE", "")
    assert devices.get_device().target.kind == "cpu"
    cpus.clear()
    monkeypatch.setattr(devices.host, "is_available", lambda: False)
    assert devices.get_device() is devices.get_device("cuda:0")


def test_the_tuner_takes_the_arrays_of_a_gpu(cupy):
    given = Problem.of(reverse().kernel, {"x": cupy.asarray(X)})
    assert_array_equal(given.inputs["x"], X)
    caller = Caller(pf.jit(lambda x: 2 * x), {"x": X})
    (spot,) = hotspots(Breakdown(caller))
    launch = with_real_inputs(Task(spot, Problem.of_launch(spot.step), None, None), caller)
    assert any(np.array_equal(array, X) for array in launch.inputs.values())
