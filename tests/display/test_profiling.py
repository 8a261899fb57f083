import numpy as np
import pytest
from IPython.lib.pretty import pretty

import polyfuse as pf
from polyfuse.display import measuring
from polyfuse.testing.timing import Timing

AXPY = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = y[i] + 2*x[i]", name="axpy")
MATMUL = pf.make_kernel("{[i,j,k]: 0<=i,j,k<n}", "c[i,j] = sum(k, a[i,k]*b[k,j])")

pytestmark = pytest.mark.usefixtures("known_ceilings")


@pytest.fixture
def one_millisecond(monkeypatch):
    monkeypatch.setattr(measuring, "time_resident", lambda *_: Timing((9e-3, 1e-3, 1e-3)))


def test_a_real_run_leaves_the_arrays_alone():
    y = np.ones(1000)
    found = pf.profile(pf.jit(AXPY), {"y": y})
    assert (found.flops, found.bytes) == (2000, 1000 * (8 + 8 + 4))
    assert found.gflops == 2000 / found.seconds / 1e9
    assert (y == 1).all()


def test_a_numpy_function_and_a_program():
    @pf.jit
    def scale(x, by):
        x *= by

    x = np.ones((10, 100), np.float32)
    found = pf.profile(scale, {"x": x, "by": 2.0})
    assert (found.flops, found.bytes) == (1000, 8000)
    assert "scale" in str(found) and "x[10, 100]" in str(found)
    twice = pf.profile(pf.Program([AXPY, AXPY]), {"x": x[0], "y": x[1]})
    assert (twice.flops, twice.bytes) == (400, 2400)
    assert (x == 1).all()


def test_rates_and_the_nearer_roof(one_millisecond, page):
    streaming = pf.profile(AXPY, {"n": 500_000})
    assert (streaming.gflops, streaming.bandwidth, streaming.share) == pytest.approx((1, 6, 0.6))
    assert pretty(streaming).splitlines()[1].split() == [
        "axpy",
        "1",
        "ms",
        "1",
        "6",
        "0.167",
        "60%",
    ]
    computing = pf.profile(MATMUL, {"n": 300})
    assert computing.share == pytest.approx(54 / 100)
    assert "100 GFLOP/s in float32, 10.0 GB/s" in page(computing).text
    (axes,) = computing.figure().axes
    assert list(axes.collections[0].get_offsets()[0]) == pytest.approx([50, 54])
    assert list(axes.lines[0].get_xydata()[1]) == pytest.approx([10, 100])


def test_several_kernels_share_sizes_and_a_plot(one_millisecond, page):
    name = "_<b>$x^$</b>"
    found = pf.profile({"plain": MATMUL, name: pf.add_prefetch(MATMUL, "b", "k")})
    assert found["plain"].flops == found[name].flops == 2 * 512**3
    shown = page(found)
    assert "b" not in shown.tags and shown.text.count(name) == 2
    assert name in pretty(found) and "n=512" in repr(found)


def test_a_kernel_without_arithmetic_has_no_plot(one_millisecond, page):
    found = pf.profile(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i]"), {"n": 1000})
    assert (found.gflops, found.bytes) == (0, 8000)
    assert "svg" not in page(found).tags
    with pytest.raises(pf.ArgumentError, match="floating-point operations"):
        found.figure()


def test_bad_requests():
    for arguments, message in [
        (({},), "no kernel"),
        ((AXPY, 100), "takes a dict"),
        ((AXPY, {"m": 100}), "no argument 'm'"),
        ((MATMUL, {"n": 10**7}), "don't fit in memory"),
        ((print,), "Expected a kernel"),
        ((pf.jit(lambda x: x + 1),), "on its arguments"),
        ((pf.jit(lambda x: x + 1), {"n": 5}), "missing a required argument: 'x'"),
    ]:
        with pytest.raises(pf.PolyfuseError, match=message):
            pf.profile(*arguments)
