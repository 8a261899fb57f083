"""The host launcher and PyOpenCL run the same source, and must agree."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import polyfuse as pf
from polyfuse.program.constants import snapshot_of
from polyfuse.runtime.devices import get_device
from polyfuse.runtime.host.programs import compile_program
from polyfuse.runtime.host.toolchain import BuildError

LINE = "{[i]: 0<=i<n}"
RNG = np.random.default_rng(0)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ x.T,
        lambda x: x @ x[0],
        lambda x: x[:, :301] + x[:, :301].T,
        lambda x: (x.sum(0), x.argmax(1), x.min()),
        lambda x: x[2:, 1:-1] + x[:-2, 1:-1] - 4 * x[1:-1, 2:],
        lambda x: (x * 100).astype(np.int8) // 3 % 5,
        lambda x: np.sqrt(abs(x + 1j * x[::-1]) ** 2).round(),
        lambda x: x.astype(np.float16) * np.float16(0.1),
    ],
)
def test_both_launchers_give_numpys_result(function):
    x = RNG.integers(-1, 2, (301, 517)).astype(np.float32)
    for device in ("host", "cpu"):
        run = pf.jit(function, device=device)
        # The third call takes the shortcut.
        for _ in range(3):
            np.testing.assert_equal(run(x), function(x))
        assert run.program.traced_plan.is_native == (device == "host")


def test_inline_math_is_the_same_on_both():
    x = RNG.normal(size=(64, 1000))
    on_host, on_opencl = (pf.jit(softmax, device=device)(x) for device in ("host", "cpu"))
    np.testing.assert_allclose(on_host, on_opencl, rtol=1e-15)


def test_work_items_go_to_opencl_unless_the_host_was_named():
    kernel = pf.split_iname(pf.make_kernel(LINE, "y[i] = 2*x[i]"), "i", 4, inner_tag="l.0")
    x = np.arange(9.0)
    assert pf.compile(kernel).plan(x=x).device is get_device("cpu")
    assert_array_equal(pf.compile(kernel)(x=x), 2 * x)
    with pytest.raises(pf.DeviceError, match="has no work-items"):
        pf.compile(kernel, "host")(x=x)


def test_a_built_in_that_the_host_lacks_goes_to_opencl():
    kernel = pf.make_kernel(LINE, "y[i] = mul_hi(x[i], x[i])")
    assert pf.compile(kernel)(x=np.int32([1 << 20])) == 256


def test_pyopencl_ctx_selects_opencl(monkeypatch):
    assert get_device() == get_device("host")
    monkeypatch.setenv("PYOPENCL_CTX", "0")
    assert get_device() is get_device("0")


def unlike_calls(x):
    """Each differs from `x` in one thing that a shortcut must notice."""
    yield x.astype(np.float32)
    yield x.astype(">f8")
    yield x.T
    yield x[:3]
    yield x[::-1]
    yield x.reshape(2, 8)
    yield np.frombuffer(b"\0" + x.tobytes(), offset=1).reshape(x.shape)
    yield pf.constant(x)


def test_a_shortcut_takes_only_calls_like_its_own():
    kernel = pf.jit(pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = s*x[i,j] + i"))
    function = pf.jit(lambda x, s: s * x + np.arange(len(x), dtype=x.dtype)[:, None])
    x = np.arange(16.0).reshape(4, 4)
    for other in unlike_calls(x):
        for given, s in [(x, 2.0), (x, 2.0), (x, 3.0), (other, 2.0), (x, 2), (x, 1j)]:
            wanted = s * given + np.arange(len(given))[:, None]
            assert_array_equal(kernel(x=given, s=s), wanted)
            assert_array_equal(function(given, s), wanted)


def test_a_shortcut_notices_arrays_that_overlap():
    def reverse(x, out):
        out[:] = x[::-1]

    kernel, function = pf.compile(pf.make_kernel(LINE, "y[i] = x[n-1-i]")), pf.jit(reverse)
    for run in (lambda x, y: kernel(x=x, y=y), function):
        x = np.arange(100.0)
        for _ in range(3):
            run(x, np.empty(100))
        run(x, x)
        assert_array_equal(x, np.arange(100.0)[::-1])


def test_results_never_share_memory_with_one_that_is_still_held():
    run, x = pf.jit(lambda x, s: x * s), np.ones(1 << 17)
    held = [run(x, float(s))[5:9] for s in range(6)]
    assert [each[0] for each in held] == list(range(6))


def test_a_shortcut_tells_constants_apart_and_keeps_none_alive():
    run, x = pf.jit(lambda x, w: x @ w), np.ones((1, 40))
    read_only = np.full((40, 50), 3.0)
    read_only.flags.writeable = False
    for value in (1, 2, 1):
        w = pf.constant(np.full((40, 50), float(value)))
        for _ in range(4):
            assert_array_equal(run(x, w), 40 * value)
            assert_array_equal(run(x, np.asarray(w)), 40 * value)
            assert_array_equal(run(x, read_only), 120)
        owner = weakref.ref(snapshot_of(w))
        del w
        gc.collect()
        assert owner() is None


def test_a_build_that_fails_beside_the_scheduler_is_raised_and_tried_again(monkeypatch):
    def second_fails(generated):
        calls.append(generated)
        if len(calls) == 2:
            raise BuildError("error: no room")
        return compile_program(generated)

    calls, x = [], np.arange(12.0).reshape(3, 4)
    monkeypatch.setenv("POLYFUSE_NO_CACHE", "1")
    monkeypatch.setattr("polyfuse.runtime.host.device.compile_program", second_fails)
    jitted = pf.jit(lambda x: (x + 1, x[0] * 2), device="host", strict=True)
    with pytest.raises(pf.PolyfuseError, match="no room"):
        jitted(x)
    assert_array_equal(jitted(x)[1], x[0] * 2)
    assert len(calls) == 3


def test_short_launches_run_each_group_once():
    """After its first run, a launch that is known to be short takes several chunks at a time."""
    kernel = pf.make_kernel("{[i,j]: 0<=i<m and 0<=j<n}", "counts[i,j] += 1")
    add_one = pf.compile(pf.tag_inames(kernel, {"i": "g.0"}))
    for rows in (3, 64, 101):
        counts = np.zeros((rows, 50_000 // rows))
        for _ in range(300):
            add_one(counts=counts)
        assert (counts == 300).all()
