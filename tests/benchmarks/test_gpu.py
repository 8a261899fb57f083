"""What can be checked of the GPU suite without a GPU."""

import pytest

import polyfuse as pf
from benchmarks import gpu
from benchmarks.harness import Options
from polyfuse.runtime.cuda import device as cuda_device


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    def no_gpu():
        raise pf.DeviceError("No GPU was found.")

    monkeypatch.setattr(cuda_device, "count_gpus", no_gpu)
    assert list(gpu.rows(Options())) == []
    assert capsys.readouterr().err == "The GPU suite is skipped. No GPU was found.\n"


@pytest.mark.parametrize("name", gpu.CASES)
def test_each_case_names_its_kernels_inputs(name):
    case = gpu.CASES[name]
    nest = case.kernel().nest
    assert case.shapes(8, 12).keys() == nest.arrays.keys() - nest.written


def test_each_kind_of_case_has_its_own_yardstick():
    seconds = {"polyfuse": 4.0, "cuBLAS": 3.0, "torch.compile": 1.0}
    product = gpu.row("", gpu.CASES["matmul"], seconds, 0.1)
    assert (product.result, product.met) == ("75% of cuBLAS", True)
    gemv = gpu.row("", gpu.CASES["GEMV"], seconds, 3.2)
    assert (gemv.result, gemv.met) == ("80% of copy bandwidth", False)
