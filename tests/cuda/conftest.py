"""Tests that ask for `cupy` run on the stand-ins and, where there is a GPU, on that too."""

import sys

import pytest

import polyfuse as pf
from polyfuse.runtime.cuda import device as cuda_device
from tests.cuda import stand_ins


def _has_gpu():
    try:
        return cuda_device.count_gpus() > 0
    except pf.DeviceError:
        return False


@pytest.fixture
def machine(monkeypatch):
    """The emulated machine, as the default device."""
    machine = stand_ins.Machine()
    monkeypatch.setitem(sys.modules, "cupy", stand_ins.make_cupy(machine))
    monkeypatch.setitem(sys.modules, "torch", stand_ins.make_torch(machine))
    monkeypatch.setenv("POLYFUSE_DEVICE", "cuda")
    cuda_device.open_gpu.cache_clear()
    yield machine
    cuda_device.open_gpu.cache_clear()
    machine.check_guards()


@pytest.fixture(params=["emulated", *["gpu"] * _has_gpu()])
def cupy(request, monkeypatch):
    """CuPy, with CUDA as the default device."""
    if request.param == "emulated":
        request.getfixturevalue("machine")
    monkeypatch.setenv("POLYFUSE_DEVICE", "cuda")
    return sys.modules["cupy"]


@pytest.fixture
def ampere_too(machine):
    machine.architectures.insert(0, "sm_80")


@pytest.fixture
def torch(cupy):
    return pytest.importorskip("torch")
