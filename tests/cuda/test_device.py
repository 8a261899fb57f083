"""Calls with device="cuda": arrays, streams, the disk cache and errors."""

import sys

import loopy as lp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import polyfuse as pf
from polyfuse.cli.main import main
from polyfuse.runtime.cuda import device as cuda_device
from tests.scheduled_kernels import spread

LINE = "{[i]: 0<=i<n}"
X = np.arange(10.0)


def reverse(device=None):
    return pf.compile(spread(pf.make_kernel(LINE, "y[i] = x[n-1-i]"), "i", 4), device)


def centred(x):
    return x - x.mean(-1, keepdims=True), x[::-1]


def test_numpy_arrays_go_there_and_back(cupy):
    run, memory = reverse("cuda"), X.copy()
    assert_array_equal(run(x=X), X[::-1])
    assert run(x=X[:0]).shape == (0,)
    run(x=memory[::2], y=memory[1::2])
    assert_array_equal(memory, [0, 8, 2, 6, 4, 4, 6, 2, 8, 0])


def test_cupy_arrays_in_give_cupy_arrays_out(cupy):
    run, x = reverse(), cupy.asarray(X)
    assert isinstance(run(x=x), cupy.ndarray)
    assert_array_equal(run(x=x[7::-2]).get(), [1, 3, 5, 7])
    assert run(x=x[:0]).shape == (0,)
    assert_array_equal(run(x=x, y=np.empty(10)), X[::-1])
    assert run(x=x, y=x) is x
    assert_array_equal(x.get(), X[::-1])


def test_tensors_in_give_tensors_out(torch):
    run, x = reverse(), torch.tensor(X, device="cuda")
    assert_array_equal(run(x=x[1::2]).cpu().numpy(), [9, 7, 5, 3, 1])
    assert run(x=x[:0]).shape == (0,)
    assert run(x=x, y=x) is x
    assert_array_equal(x.cpu().numpy(), X[::-1])
    x.requires_grad = True
    with pytest.raises(pf.ArgumentError, match="would lose a gradient"):
        run(x=x, y=x)


def test_scalars_and_outputs_that_start_as_zeros(cupy):
    declared = [lp.GlobalArg("y", shape="2*n"), ...]
    kernel = pf.make_kernel(LINE, "y[2*i] = a*x[i] + b + c + flag", declared)
    found = pf.jit(kernel)(x=cupy.asarray(X), a=cupy.asarray(X)[2], b=1j, c=np.int16(-3), flag=True)
    assert_array_equal(found.get().reshape(10, 2).T, [2 * X - 2 + 1j, 0 * X])


def test_a_failed_index_check_leaves_the_output_alone(cupy):
    run, y = pf.compile(pf.make_kernel(LINE, "y[i] = x[ix[i]]")), cupy.asarray(np.ones(2))
    with pytest.raises(pf.ArgumentError, match="out of bounds"):
        run(x=cupy.asarray(X), ix=np.array([3, 10]), y=y)
    assert_array_equal(y.get(), 1)


def test_traced_functions(cupy, torch):
    x, run = np.arange(12.0).reshape(3, 4) ** 2, pf.jit(centred)
    on_gpu, tensor = cupy.asarray(x), torch.tensor(x, device="cuda")
    for found in (run(x), [y.get() for y in run(on_gpu)]):
        assert_allclose(found, centred(x))
    assert_allclose(pf.jit(lambda x: x * x)(tensor).cpu().numpy(), x * x)
    assert "__global__" in run.variants[0].source

    pf.jit(lambda x: x.__iadd__(1))(on_gpu[1:])
    assert_array_equal(on_gpu.get() - x, np.repeat([[0], [1], [1]], 4, 1))


def test_a_program_crosses_between_opencl_and_cuda(torch):
    kernel = pf.make_kernel(LINE, "y[i] = x[n-1-i] + i")
    calls = [
        pf.Call(kernel, x="a", y="b", device="cuda"),
        pf.Call(kernel, x="b", y="c", device="cpu"),
        pf.Call(kernel, x="c", y="d", device="cuda"),
    ]
    found = pf.Program(calls, outputs=["d"])(a=torch.tensor(X**2, device="cuda"))
    assert_array_equal(found.cpu().numpy(), ((X[::-1] ** 2 + X)[::-1] + X)[::-1] + X)


def test_auto_test_compares_a_cuda_kernel(cupy):
    plain = pf.add_dtypes(pf.make_kernel(LINE, "y[i] = x[n-1-i]"), {"x": np.float32})
    pf.auto_test_vs_ref(plain, spread(plain, "i", 4), parameters={"n": 9}, device="cuda")


def test_device_arrays_are_neither_copied_nor_waited_for(machine):
    cupy, torch, run = sys.modules["cupy"], sys.modules["torch"], reverse()
    run(x=X)
    machine.copies.clear()
    with cupy.cuda.Stream() as first, torch.cuda.stream(torch.cuda.Stream()) as second:
        run(x=run(x=cupy.asarray(X)))
        run(x=torch.tensor(X, device="cuda"))
    assert {s: len(work) for s, work in machine.pending.items()} == {first.ptr: 2, second.ptr: 1}
    assert machine.copies == []


def test_a_call_follows_its_arrays_to_their_gpu(machine):
    cupy, torch = sys.modules["cupy"], sys.modules["torch"]
    with cupy.cuda.Device(1):
        x = cupy.asarray(X)
    assert reverse()(x=x).data.device_id == machine.launches[-1].gpu == 1
    with pytest.raises(pf.DeviceError, match="'x' is on cuda:1, and 'y' is on another device"):
        reverse()(x=x, y=cupy.asarray(X))
    for device in ("cuda:0", "cpu"):
        with pytest.raises(pf.DeviceError, match='pass device="cuda:1"'):
            reverse(device)(x=x)
    with pytest.raises(pf.DeviceError, match="'x' is from CuPy and 'y' from PyTorch"):
        reverse()(x=cupy.asarray(X), y=torch.tensor(X, device="cuda"))
    with pytest.raises(pf.DeviceError, match="The CUDA devices are: cuda:0, cuda:1"):
        reverse("cuda:2")


def test_the_disk_cache_holds_the_machine_code(cupy, monkeypatch, tmp_path):
    monkeypatch.setenv("POLYFUSE_CACHE_DIR", str(tmp_path))
    reverse()(x=X)
    monkeypatch.setattr(cuda_device, "_compile", None)
    monkeypatch.setenv("POLYFUSE_ABORT_ON_CACHE_MISS", "1")
    assert_array_equal(reverse()(x=X), X[::-1])
    with pytest.raises(pf.CacheMissError):
        reverse("cpu")(x=X)


@pytest.mark.parametrize(
    ("tags", "sizes", "message"),
    [
        ({"i": "l.0"}, {"n": 1025, "m": 1}, "allows 1024"),
        ({"i": "l.2"}, {"n": 65, "m": 1}, "CUDA allows 64"),
        ({"i": "g.0", "j": "g.1"}, {"n": 2**16, "m": 2**15}, "2,147,483,648 groups"),
    ],
)
def test_launches_past_the_limits_are_refused(machine, tags, sizes, message):
    kernel = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = int8(1)")
    with pytest.raises(pf.DeviceError, match=message):
        pf.compile(pf.tag_inames(kernel, tags))(**sizes)


def test_running_out_of_memory(machine):
    machine.free_bytes = 8
    with pytest.raises(pf.DeviceError, match="'Emulated GPU' can't run .*: Out of memory"):
        reverse()(x=X)


def test_the_devices_command_lists_gpus(machine, capsys):
    assert main(["devices"]) == 0
    printed = capsys.readouterr().out
    assert "cuda:1  Emulated GPU" in printed and "Kernels run on cuda:0" in printed


@pytest.mark.parametrize(
    ("gpus", "has_cupy", "message"),
    [
        (0, True, "No CUDA GPU was found .the driver lists none"),
        (None, True, "No CUDA GPU was found .cudaErrorInsufficientDriver"),
        (None, False, "No CUDA GPU was found .there is no NVIDIA driver"),
        (1, False, "needs cupy .* Install the cuda extra"),
    ],
)
def test_without_a_gpu_the_error_says_so(machine, monkeypatch, gpus, has_cupy, message):
    machine.gpus = gpus
    if not has_cupy:
        monkeypatch.setitem(sys.modules, "cupy", None)
        monkeypatch.setattr("ctypes.util.find_library", lambda name: gpus and name)
    with pytest.raises(pf.DeviceError, match=message):
        pf.jit(centred, device="cuda")
