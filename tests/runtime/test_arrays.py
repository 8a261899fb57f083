"""Every ordinary array gives the right answer, wherever and however it lies in memory."""

import dataclasses
import tracemalloc

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import polyfuse as pf
from polyfuse.runtime.devices import get_device
from polyfuse.runtime.opencl.device import OpenCLDevice

LINE = "{[i]: 0<=i<n}"


@pytest.fixture(scope="module")
def twice():
    return pf.compile(pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = 2*x[i,j]"))


@pytest.fixture(scope="module")
def reverse():
    return pf.compile(pf.make_kernel(LINE, "y[i] = x[n-1-i]"))


@pytest.fixture(scope="module")
def queue():
    return get_device("cpu").queue


def misaligned(array, by=1):
    memory = np.zeros(array.nbytes + 64 + by, np.uint8)
    result = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64 + by)
    result[...] = array
    return result


def record_field(array):
    records = np.zeros(array.shape, [("pad", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


VIEWS = {
    "fortran": np.asfortranarray,
    "window": lambda a: a[1:, 2:-1],
    "stepped": lambda a: a[::2, ::3],
    "reversed": lambda a: a[::-1, ::-1],
    "column": lambda a: a[:, 3:4],
    "empty": lambda a: a[:, :0],
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "misaligned": misaligned,
    "record field": record_field,
}


def numbers():
    return np.arange(35.0).reshape(5, 7)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view_is_an_input(twice, view):
    x = view(numbers())
    x.flags.writeable = False
    assert_array_equal(twice(x=x), 2 * x, strict=True)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view_is_an_output(twice, view):
    base = np.zeros((5, 7))
    y = view(base)
    x = np.arange(1.0, y.size + 1).reshape(y.shape)
    assert twice(x=x, y=y) is y
    assert_array_equal(y, 2 * x)
    assert np.count_nonzero(base) == (y.size if np.shares_memory(base, y) else 0)


def test_a_broadcast_input(twice):
    x = np.broadcast_to(np.arange(7.0), (5, 7))
    assert_array_equal(twice(x=x), 2 * x)


def test_a_complex_array_that_is_aligned_only_to_its_parts(reverse):
    x = np.arange(9) * (1 + 2j)
    for shift in (0, 8):
        assert_array_equal(reverse(x=misaligned(x, shift)), x[::-1])


def test_arrays_are_not_copied(twice):
    x, y = np.ones((2, 1000, 1000))
    for view in (x, x[::-1, ::-1]):
        twice(x=view, y=y)
        tracemalloc.start()
        twice(x=view, y=y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < x.nbytes // 100


def test_indices_past_32_bits(reverse):
    # Pages that are never touched cost nothing.
    memory = np.zeros(2**31 + 2**20, np.int8)
    x = memory[:: 2**30 + 1]
    x[:] = [1, 2, 3]
    assert_array_equal(reverse(x=x), [3, 2, 1])
    assert_array_equal(reverse(x=np.int8([4, 5, 6]), y=x), [6, 5, 4])


def test_a_dense_array_past_32_bits():
    if get_device().max_allocation <= 2**31 + 8:
        pytest.skip("the device's buffers are too small")
    x = np.zeros(2**31 + 8, np.int8)
    x[-2:] = [5, 6]
    last_two = pf.compile(pf.make_kernel("{[i]: 0<=i<2}", "y[i] = x[n-2+i]"))
    assert_array_equal(last_two(x=x), [5, 6])


def test_an_array_past_the_largest_buffer(reverse, queue):
    small = OpenCLDevice(queue)
    small.max_allocation = 1000
    run = pf.compile(reverse.kernel, small)
    assert_array_equal(run(x=np.arange(1000.0)[::400]), [800, 400, 0])
    with pytest.raises(pf.DeviceError, match="'x' needs 8,000 bytes.* slices"):
        run(x=np.arange(1000.0))


def test_a_gpu_gets_wide_indices_only_for_large_arrays(reverse, queue):
    gpu = OpenCLDevice(queue)
    gpu.target = dataclasses.replace(gpu.target, kind="gpu")
    run, memory = pf.compile(reverse.kernel, gpu), np.zeros(2**28 + 1, np.int8)
    assert run.variant(x=memory[:9:4]).source != run.variant(x=memory[:: 2**27]).source


def test_an_input_that_overlaps_an_output_is_copied_first(reverse):
    a = np.arange(6.0)
    assert_array_equal(reverse(x=a, y=np.empty(6)), [5, 4, 3, 2, 1, 0])
    assert_array_equal(reverse(x=a, y=a), [5, 4, 3, 2, 1, 0])
    reverse(x=a[:-1], y=a[1:])
    assert_array_equal(a, [5, 1, 2, 3, 4, 5])


def test_outputs_may_interleave_but_not_overlap():
    run = pf.compile(pf.make_kernel(LINE, ["u[i] = x[i]", "v[i] = -x[i]"]))
    x, both = np.array([1.0, 2, 3]), np.zeros(6)
    with pytest.raises(pf.ArgumentError, match="both 'u' and 'v'"):
        run(x=x, u=both[:3], v=both[2:5])
    with pytest.raises(pf.ArgumentError, match="both '[uv]' and '[uv]'"):
        run(x=x, u=both[:3], v=both[2:5].view(both.dtype.newbyteorder()))
    with pytest.raises(pf.ArgumentError, match="'u', but elements of that array share memory"):
        run(x=x, u=as_strided(both, (3,), (0,)))
    assert not both.any()
    run(x=x, u=both[::2], v=both[1::2])
    assert_array_equal(both, [1, -1, 2, -2, 3, -3])


def test_device_arrays_in_give_device_arrays_out(twice, queue):
    x = cl_array.to_device(queue, numbers())
    for view in (lambda a: a, lambda a: a[1:, 2:], lambda a: a[::-1, ::-2], lambda a: a[:0]):
        y = twice(x=view(x))
        assert isinstance(y, cl_array.Array)
        assert_array_equal(y.get(), 2 * view(numbers()))


def test_host_and_device_arrays_mix(reverse, queue):
    x, on_device = np.arange(4.0), cl_array.to_device(queue, np.zeros(6))
    reverse(x=x, y=on_device[1:5])
    assert_array_equal(on_device.get(), [0, 3, 2, 1, 0, 0])
    assert_array_equal(reverse(x=on_device, y=np.empty(6)), [0, 0, 1, 2, 3, 0])


def test_overlapping_device_arrays(reverse, queue):
    a = cl_array.to_device(queue, np.arange(6.0))
    reverse(x=a[:-1], y=a[1:])
    assert_array_equal(a.get(), [0, 4, 3, 2, 1, 0])


def test_a_call_on_device_arrays_is_enqueued_after_their_events(reverse):
    own = cl.CommandQueue(cl.Context([get_device("cpu").cl_device]))
    x = cl_array.to_device(own, np.arange(4.0))
    reverse(x=x)
    gate = cl.UserEvent(own.context)
    x.events.append(gate)
    y = reverse(x=x)
    status = y.events[-1].command_execution_status
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert status != cl.command_execution_status.COMPLETE
    assert y.queue == own
    assert_array_equal(y.get(), [3, 2, 1, 0])
    with pytest.raises(pf.DeviceError, match="'x' is in another OpenCL context"):
        pf.compile(reverse.kernel, device="cpu")(x=x)


class Tensor:
    def __init__(self, array, device=(1, 0)):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, lambda: device


def test_dlpack_tensors_are_used_in_place(reverse):
    x, y = np.arange(4.0), np.zeros(4)
    tensor = Tensor(y)
    assert reverse(x=Tensor(x), y=tensor) is tensor
    assert_array_equal(y, [3, 2, 1, 0])
    with pytest.raises(pf.ArgumentError, match="'x' is not in host memory"):
        reverse(x=Tensor(x, device=(2, 0)))


def test_pytorch_tensors(twice):
    torch = pytest.importorskip("torch")
    x, y = torch.tensor(numbers()), torch.zeros(7, 5, dtype=torch.float64)
    assert twice(x=x.T, y=y) is y
    assert torch.equal(y, 2 * x.T)


def test_a_parameter_is_accepted_unless_a_tensor_would_lose_its_gradient(twice):
    torch = pytest.importorskip("torch")
    x, y = torch.nn.Parameter(torch.tensor(numbers())), torch.zeros(5, 7, dtype=torch.float64)
    assert type(found := twice(x=x)) is np.ndarray and (found == 2 * numbers()).all()
    for arguments in ({"x": x, "y": y}, {"x": y, "y": x}):
        with pytest.raises(pf.ArgumentError, match="'y' would lose a gradient"):
            twice(**arguments)
    assert not y.any()
    square = (x * x).sum()
    with torch.no_grad():
        assert twice(x=y + 1, y=x) is x and (x == 2).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        square.backward()


def test_a_device_with_memory_of_its_own(run_python, oclgrind):
    result = run_python(
        """
        import numpy as np, polyfuse as pf, pytest

        text = ["u[i] = x[ix[i]]", "v[i] = -x[i]"]
        kernel = pf.make_kernel("{[i]: 0<=i<n}", text)
        run = pf.compile(pf.split_iname(kernel, "i", 2, outer_tag="g.0", inner_tag="l.0"))
        assert not run.device.works_in_host_memory
        x, both = np.array([1.0, 2, 3]), np.zeros(6)
        print(run(x=x, ix=[2, 0, 1]).u)
        run(x=x[::-1], ix=[2, 0, 1], u=both[::2], v=both[1::2])
        with pytest.raises(pf.ArgumentError, match="out of bounds"):
            run(x=x, ix=[0, 1, 3], u=both[::2], v=both[1::2])
        print(both)

        rows = pf.compile(pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = x[ix[i],j]"))
        with pytest.raises(pf.ArgumentError, match="out of bounds"):
            rows(x=np.zeros((0, 500)), ix=[0])
        put = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[ix[i],j] = y[ix[i],j] + x[i,j]")
        with pytest.raises(pf.ArgumentError, match="out of bounds"):
            pf.compile(pf.tag_inames(put, {"j": "vec"}))(
                x=np.ones((1, 500)), ix=[0], y=np.zeros((0, 500))
            )

        count = pf.make_kernel("{[i]: 0<=i<n}", "s = sum(i, x[i] > 3)")
        assert pf.compile(pf.tag_inames(count, {"i": "vec"}))(x=np.arange(17.0)) == 13
        """,
        **oclgrind,
    )
    assert result.stdout.splitlines() == ["[3. 1. 2.]", "[ 1. -3.  3. -2.  2. -1.]"]
    assert result.stderr == ""
