"""Calling a compiled kernel: arguments, results and errors."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import loopy as lp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import polyfuse as pf
from polyfuse.runtime.devices import get_device

LINE = "{[i]: 0<=i<n}"


@pytest.fixture(scope="module")
def axpy():
    return pf.compile(pf.make_kernel(LINE, "z[i] = alpha*x[i] + y[i]"))


def test_sizes_are_solved_and_the_output_is_allocated(axpy):
    for n in (0, 1, 5, 100_000):
        x = np.arange(n, dtype=float)
        assert_array_equal(axpy(x=x, y=x, alpha=2.0), 3 * x, strict=True)


def test_new_sizes_and_values_use_the_same_code(axpy):
    few, many = np.ones(3), np.ones(1000)
    assert axpy.variant(x=few, y=few, alpha=1.0) is axpy.variant(x=many, y=many, alpha=2.0, n=1000)


def test_a_supplied_output_is_written_in_place_and_sets_its_dtype(axpy):
    z = np.zeros(3, np.float32)
    assert axpy(x=np.ones(3), y=np.ones(3), alpha=2.0, z=z) is z
    assert_array_equal(z, [3, 3, 3])


def test_a_python_scalar_is_weak_and_a_numpy_scalar_is_not(axpy):
    x = np.ones(3, np.float32)
    assert axpy(x=x, y=x, alpha=0.1).dtype == np.float32
    assert_array_equal(axpy(x=x, y=x, alpha=np.float64(0.1)), np.full(3, 1.1), strict=True)
    assert_array_equal(axpy(x=x, y=x, alpha=np.array(0.1)), np.full(3, 1.1), strict=True)


def test_lists_are_arrays_and_none_is_no_argument(axpy):
    assert_array_equal(axpy(x=[1.0, 2.0], y=(3.0, 4.0), alpha=2.0, z=None, n=None), [5, 8])


def test_a_python_integer_must_fit_the_type_that_it_meets(axpy):
    x = np.ones(3, np.int8)
    assert_array_equal(axpy(x=x, y=x, alpha=100), np.full(3, 101, np.int8), strict=True)
    with pytest.raises(pf.ArgumentError, match="alpha=1000 does not fit in int8"):
        axpy(x=x, y=x, alpha=1000)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": np.ones(4)}, r"'y' has shape \(4,\).* n=3 from 'x'"),
        ({"x": np.ones((3, 1))}, r"'x' has shape \(3, 1\), but the kernel needs 1 axis"),
        ({"n": 2}, "n=2 as given"),
        ({"n": 3.0}, "'n' must be an integer"),
        ({"y": None}, "'y' is missing"),
        ({"y": None, "alpha": None}, "'alpha', 'y' are missing"),
        ({"alhpa": 1.0}, "no argument 'alhpa'. Did you mean 'alpha'"),
        ({"alpha": np.ones(3)}, "'alpha' must be a number, not an array"),
        ({"alpha": "2"}, "'alpha' must be a number"),
        ({"x": np.array(["a", "b", "c"])}, "'x' has dtype <U1"),
        ({"x": [1, [2], 3]}, "Can't make an array of 'x'"),
        ({"x": np.ma.masked_equal([1.0, 2, 3], 2)}, "'x' is a masked array"),
        ({"z": [0.0, 0.0, 0.0]}, "'z' is written in place"),
        ({"z": np.broadcast_to(0.0, 3)}, "'z', but that array is read-only"),
    ],
)
def test_a_bad_call_is_refused_before_anything_is_written(axpy, changes, message):
    z = np.zeros(3)
    with pytest.raises(pf.ArgumentError, match=message):
        axpy(**{"x": np.ones(3), "y": np.ones(3), "alpha": 2.0, "z": z, **changes})
    assert not z.any()


def test_arguments_go_by_name(axpy):
    with pytest.raises(pf.ArgumentError, match="by name"):
        axpy(np.ones(3))


def test_declared_dtypes_must_match():
    declared = [lp.GlobalArg("x", np.float32, "n"), lp.ValueArg("k", np.int16), ...]
    run = pf.compile(pf.make_kernel(LINE, "y[i] = k*x[i]", declared))
    assert_array_equal(run(x=[1, 2], k=np.int64(3)), np.float32([3, 6]), strict=True)
    with pytest.raises(pf.ArgumentError, match="'x' has dtype float64.* declares float32"):
        run(x=np.ones(2), k=3)
    with pytest.raises(pf.ArgumentError, match="'k' must be"):
        run(x=[1, 2], k=0.5)
    with pytest.raises(pf.ArgumentError, match="k=40000 does not fit in int16"):
        run(x=[1, 2], k=40_000)


def test_outputs_may_have_any_names():
    text = ["_first[i] = self[i]", "class[i] = kernel*self[i]", "count = sum(i, self[i])"]
    result = pf.compile(pf.make_kernel(LINE, text))(self=np.array([1.0, 2.0]), kernel=3.0)
    result = pickle.loads(pickle.dumps(result))
    assert result._fields == ("_first", "class", "count")
    assert_array_equal(result._first, [1, 2])
    assert_array_equal(getattr(result, "class"), [3, 6])
    assert_array_equal(result.count, np.array(3.0), strict=True)
    assert result._asdict()["class"] is result[1]


def test_elements_that_the_kernel_skips_are_zero_or_kept():
    run = pf.compile(pf.make_kernel(LINE, "y[2*i] = x[i]"))
    for _ in range(3):
        y = run(x=np.ones(50_000))
        assert y[::2].all() and not y[1::2].any()
        y[:] = 9
    assert_array_equal(run(x=np.ones(2), y=np.full(3, 9.0)), [1, 9, 1])


def test_an_output_that_is_read_first_must_be_supplied():
    text = "a[i] = a[i] + x[i]"
    with pytest.raises(pf.ArgumentError, match="'a' is missing. The kernel reads it"):
        pf.compile(pf.make_kernel(LINE, text))(x=np.ones(3))
    declared = [lp.GlobalArg("a", np.float64, "n", is_input=False), ...]
    assert_array_equal(pf.compile(pf.make_kernel(LINE, text, declared))(x=np.ones(3)), [1, 1, 1])


def test_an_affine_access_past_a_declared_shape_is_refused():
    run = pf.compile(pf.make_kernel(LINE, "y[i] = x[i]", [lp.GlobalArg("x", shape="m"), ...]))
    with pytest.raises(pf.ArgumentError, match="out of bounds for 'x'.* m=2, n=3"):
        run(x=np.ones(2), n=3)


def test_a_loopy_kernel_is_accepted_with_its_declared_layout():
    declared = [lp.GlobalArg("y", shape="n,m", order="F"), ...]
    kernel = lp.make_kernel(
        "{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = x[i,j]", declared, lang_version=(2018, 2)
    )
    x = np.arange(6.0).reshape(2, 3)
    y = pf.compile(kernel)(x=x)
    assert y.flags.f_contiguous
    assert_array_equal(y, x)


def test_a_race_in_a_loopy_kernel_is_refused():
    kernel = lp.make_kernel("{[i]: 1<=i<n}", "a[i] = a[i-1] + 1", lang_version=(2018, 2))
    with pytest.raises(pf.PolyfuseError, match=r"a\[\d\]"):
        pf.compile(lp.tag_inames(kernel, {"i": "g.0"}))(a=np.zeros(9))


def test_a_sequential_loop_around_a_parallel_one_is_relaunched():
    kernel = pf.make_kernel("{[t,i]: 1<=t<m and 0<=i<n}", "a[t,i] = step + a[t-1,n-1-i]")
    run = pf.compile(pf.tag_inames(kernel, {"i": "g.0"}))
    a = np.zeros((4, 3))
    a[0] = [0, 1, 2]
    assert_array_equal(run(a=a, step=10.0), [[0, 1, 2], [12, 11, 10], [20, 21, 22], [32, 31, 30]])


def test_temporaries_of_any_size():
    text = ["<> t[i] = x[i]", "y[j] = t[n-1-j]"]
    run = pf.compile(pf.make_kernel("{[i,j]: 0<=i,j<n}", text))
    for n in (0, 3, 200_000):
        assert_array_equal(run(x=np.arange(n)), np.arange(n)[::-1])


def test_threads_share_a_kernel():
    kernel = pf.make_kernel(LINE, "y[i] = x[i] + k")
    run = pf.compile(pf.split_iname(kernel, "i", 64, outer_tag="g.0"))

    def work(k):
        sizes = range(k, 600, 3)
        return all((run(x=np.full(n, float(n)), k=float(k)) == n + k).all() for n in sizes)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_a_compiled_kernel_can_be_pickled(axpy):
    again = pickle.loads(pickle.dumps(axpy))
    assert_array_equal(again(x=[1.0], y=[2.0], alpha=3.0), [5])


def test_generate_code():
    kernel = pf.make_kernel(LINE, "y[i] = 2*x[i]", name="twice")
    typed = pf.add_dtypes(kernel, {"x": np.float32})
    assert "twice" in pf.generate_code(typed)
    assert pf.generate_code(typed, device="cpu") == pf.compile(typed).variant(x=[1, 2]).source
    with pytest.raises(pf.PolyfuseError, match="'x'"):
        pf.generate_code(kernel)
    assert "__global__" in pf.generate_code(typed, target="cuda")
    with pytest.raises(pf.DeviceError, match="CUDA is for"):
        pf.generate_code(typed, target="cuda", device="cpu")
    with pytest.raises(pf.KernelError, match="Did you mean 'opencl'"):
        pf.generate_code(typed, target="opnecl")


def test_a_declared_stride_is_read_off_the_array():
    declared = [lp.GlobalArg("x", shape="n", strides=("step",), offset=lp.auto), ...]
    run = pf.compile(pf.make_kernel(LINE, "y[i] = x[i]", declared))
    assert_array_equal(run(x=np.arange(7.0)[1::3]), [1, 4])
    assert_array_equal(run(x=np.arange(7.0)[::-3]), [6, 3, 0])


def test_a_schedule_that_came_out_slower_is_a_warning():
    kernel = pf.tag_inames(pf.make_kernel(LINE, "y[i] = x[i]*x[i]"), {"i": "vec"})
    with pytest.warns(pf.PolyfuseWarning, match="not vectorised"):
        assert_array_equal(pf.compile(kernel)(x=np.array([1j, 2])), [-1, 4])


def test_a_misspelt_function_gets_the_nearest_names():
    with pytest.raises(pf.KernelError, match="no function 'sqrtt'. Did you mean 'sqrt'"):
        pf.make_kernel("{[i]: 0<=i<n}", "y[i] = sqrtt(x[i])")


def test_a_fixed_index_beside_a_loop_leaves_no_size_open():
    scan = pf.make_kernel("{[i]: 1<=i<n}", ["y[0] = x[0]", "y[i] = y[i-1] + x[i]"])
    for x in ([5.0], [5.0, 1.0]):
        assert_array_equal(pf.compile(scan)(x=x), np.cumsum(x))


def test_a_dtype_without_a_byte_order_is_named(axpy):
    words = np.array(["a"], np.dtypes.StringDType())
    with pytest.raises(pf.ArgumentError, match="'x' has dtype StringDType"):
        axpy(x=words, y=np.ones(1), alpha=1.0)


def test_a_declared_byte_order_does_not_matter():
    swapped = np.dtype(np.float32).newbyteorder()
    kernel = pf.make_kernel(LINE, "y[i] = 2*x[i]", [lp.GlobalArg("x", swapped, shape="n"), ...])
    assert_array_equal(pf.compile(kernel)(x=np.arange(3, dtype=swapped)), [0, 2, 4])


def test_a_constant_beyond_64_bits_is_not_wrapped():
    with pytest.raises(pf.KernelError, match="doesn't fit 64 bits"):
        pf.compile(pf.make_kernel(LINE, f"y[i] = i*{10**20}"))(n=2)


def test_the_compiler_prints_no_warnings(capfd):
    kernel = pf.make_kernel(LINE, "y[i] = x[i]", preambles=[("noisy", "#warning noisy")])
    assert_array_equal(pf.compile(kernel)(x=[1.0]), [1.0])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("cores", [1, 3])
def test_a_long_launch_runs_each_group_once(monkeypatch, cores):
    monkeypatch.setattr(get_device(), "target", replace(get_device().target, cores=cores))
    kernel = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "x[i,j] = x[i,j] + i")
    function = pf.compile(pf.tag_inames(kernel, "i:g.0"))
    for shape in (5, 500_000), (100_003, 21):
        x = np.ones(shape, np.int32)
        function(x=x)
        assert (x == np.arange(1, len(x) + 1)[:, None]).all()
