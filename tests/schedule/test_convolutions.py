"""Convolutions reach the register tile, however they are written."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret

RNG = np.random.default_rng(0)


def operands(batch, channels, filters, height, width, taps=3):
    x = RNG.normal(size=(batch, channels, height, width)).astype("f4")
    return x, RNG.normal(size=(filters, channels, taps, taps)).astype("f4")


def by_einsum(x, w, stride=1):
    windows = sliding_window_view(x, w.shape[2:], (2, 3))[:, :, ::stride, ::stride]
    return np.einsum("nchwrs,ocrs->nohw", windows, w)


def padded_with_bias_and_relu(x, w):
    x = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)))
    return np.maximum(by_einsum(x, w, 2) + w[:, :1, 0, :1], 0)


def by_tensordot(x, w):
    windows = sliding_window_view(x, w.shape[2:], (2, 3))
    return np.tensordot(windows, w, ((1, 4, 5), (1, 2, 3))).transpose(0, 3, 1, 2)


def by_columns(x, w):
    windows = sliding_window_view(x, w.shape[2:], (2, 3)).transpose(0, 2, 3, 1, 4, 5)
    flat = windows.reshape(-1, w[0].size) @ w.reshape(len(w), -1).T
    return flat.reshape(*windows.shape[:3], -1)


def dilated(x, w):
    return np.einsum("nchwrs,ocrs->nohw", sliding_window_view(x, (5, 5), (2, 3))[..., ::2, ::2], w)


def tiling(variant):
    (step,) = (step for step in variant.kernel.steps if step.transform == "tile_contraction")
    return step.args[0]


def channels_last(array, order=(0, 2, 3, 1)):
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


@pytest.mark.parametrize(
    ("function", "shape", "is_channels_last"),
    [
        (by_einsum, (1, 41, 100, 9, 9), False),
        (by_einsum, (1, 3, 13, 45, 131, 7), False),
        (by_einsum, (3, 50, 21, 8, 13), True),
        (padded_with_bias_and_relu, (2, 9, 37, 23, 18), False),
        (by_tensordot, (2, 10, 19, 12, 11), False),
        (by_columns, (2, 10, 19, 12, 11), False),
        (dilated, (1, 12, 16, 15, 14), True),
    ],
)
def test_a_window_is_a_matrix_product(function, shape, is_channels_last):
    x, w = operands(*shape)
    if is_channels_last:
        x, w = channels_last(x), pf.constant(channels_last(w, (2, 3, 1, 0)))
    jitted = pf.jit(function, strict=True)
    assert_allclose(jitted(x, w), function(x, w), atol=2e-4)
    assert "*" in tiling(jitted.variants[-1])


def test_each_shape_of_a_kernel_gets_its_own_code():
    kernel = pf.make_kernel(
        "{[b,o,h,w,c,r,s]: 0<=b<n and 0<=o<no and 0<=h<nh and 0<=w<nw and 0<=c<nc and 0<=r,s<t}",
        "y[b,o,h,w] = sum((c,r,s), x[b,c,2*h+r,2*w+s]*f[o,c,r,s])",
    )
    jitted = pf.jit(kernel)
    for shape in ((2, 8, 24, 17, 15), (2, 8, 24, 15, 17)):
        x, f = operands(*shape)
        assert_allclose(jitted(x=x, f=f), by_einsum(x, f, 2), atol=1e-4)
        assert tiling(jitted.variant(x=x, f=f)).endswith("c*r*s")


def test_a_kernel_may_choose_zeros_at_the_border():
    inside = "0 < h+r and h+r <= nh and 0 < w+s and w+s <= nw"
    kernel = pf.make_kernel(
        "{[o,h,w,c,r,s]: 0<=o<no and 0<=h<nh and 0<=w<nw and 0<=c<nc and 0<=r,s<3}",
        f"y[o,h,w] = sum((c,r,s), (x[c,h+r-1,w+s-1] if {inside} else 0)*f[o,c,r,s])",
        [pf.GlobalArg("x", shape="nc,nh,nw"), ...],
    )
    (x,), f = operands(1, 10, 30, 13, 19)
    jitted, padded = pf.jit(kernel, device="cpu"), np.pad(x, ((0, 0), (1, 1), (1, 1)))
    assert_allclose(jitted(x=x, f=f), by_einsum(padded[None], f)[0], atol=1e-4)
    assert "h*w" in tiling(jitted.variant(x=x, f=f))


def with_scalar_loops(x, w, stride=1):
    batch, channels, height, width = x.shape
    y = np.zeros((batch, len(w), height - 2, width - 2), x.dtype)
    for b in range(batch):
        for o in range(len(w)):
            for i in range(height - 2):
                for j in range(width - 2):
                    for c in range(channels):
                        for r in range(w.shape[2]):
                            for s in range(w.shape[3]):
                                y[b, o, i, j] += x[b, c, i * stride + r, j + s] * w[o, c, r, s]
    return y


def with_slices(x, w):
    y = np.empty((len(x), len(w), x.shape[2] - 2, x.shape[3] - 2), x.dtype)
    for i in range(y.shape[2]):
        for j in range(y.shape[3]):
            y[:, :, i, j] = np.sum(x[:, None, :, i : i + 3, j : j + 3] * w, axis=(2, 3, 4))
    return y


@pytest.mark.parametrize("function", [with_scalar_loops, with_slices])
def test_pythons_loops_are_tiled_too(function):
    x, w = operands(2, 64, 64, 24, 23)
    jitted = pf.jit(function, strict=True)
    assert_allclose(jitted(x, w), by_einsum(x, w), atol=3e-4)
    assert "JoinedContraction applied" in pf.explain(jitted)


def test_joined_loops_need_constant_bounds():
    kernel = pf.make_einsum("ikl,klj->ij", "a,b")
    with pytest.raises(pf.TransformError, match="Loop l can be joined .* fix_parameters"):
        pf.tile_contraction(kernel, "i,j,k*l")
    tiled = pf.tile_contraction(pf.fix_parameters(kernel, Nl=3), "i,j,k*l", block=(12, 16, 6))
    a, b = RNG.normal(size=(13, 5, 3)), RNG.normal(size=(5, 3, 19))
    assert_allclose(pf.compile(tiled)(a=a, b=b), np.tensordot(a, b, 2))


@pytest.mark.parametrize(("is_channels_last", "stride"), [(False, 1), (True, 2)])
def test_a_depthwise_window_is_unrolled(is_channels_last, stride):
    def function(x, w):
        windows = sliding_window_view(x, (3, 3), (2, 3))[:, :, ::stride, ::stride]
        return np.einsum("nchwrs,crs->nchw", windows, w[0])

    x, w = operands(5, 77, 1, 23, 15)
    x, w = map(channels_last, (x, w)) if is_channels_last else (x, w)
    jitted = pf.jit(function, strict=True)
    assert_allclose(jitted(x, w), function(x, w), atol=1e-5)
    assert "DepthwiseWindow(pixels=4) applied" in pf.explain(jitted)


def skipping(x, w, stride, pad):
    y = np.zeros((len(w), 5, 5), x.dtype)
    for o in range(len(w)):
        for i in range(5):
            for j in range(5):
                for c in range(len(x)):
                    for r in range(3):
                        for s in range(3):
                            row, column = i * stride + r - pad, j * stride + s - pad
                            if 0 <= row < x.shape[1] and 0 <= column < x.shape[2]:
                                y[o, i, j] += x[c, row, column] * w[o, c, r, s]
    return y


def test_loops_that_skip_the_border_get_tiles(monkeypatch):
    monkeypatch.setattr("polyfuse.imperative.launches._LEAST_PRODUCT_NEST_WORK", 1)
    ((x,), w), jitted = operands(1, 26, 24, 9, 9), pf.jit(skipping)
    w[0, 0, 0, 0], w[1, 1, 2, 2] = np.inf, np.nan  # Skipped terms leave some sums finite.
    assert_allclose(jitted(x, w, 2, 1), skipping(x, w, 2, 1), atol=1e-4)
    assert "PaddedWindow applied" in pf.explain(jitted)


WINDOW = "{[i,r]: 0<=i<8 and 0<=r<3}"


@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_a_padded_window_keeps_its_sums(dtype):
    lines = ["for i, r", "if 0 <= 2*i-r < 14", "y[i] = y[i] - 3*x[2*i-r]*w[r]", "end", "end"]
    before = pf.make_kernel(WINDOW, "\n".join(lines))
    x, w, y = (RNG.integers(1, 200, n).astype(dtype) for n in (15, 3, 8))
    after = pf.pad_window(before, "r")
    assert_allclose(*(interpret(each, x=x, w=w, y=y.copy())["y"] for each in (before, after)))


def test_a_sum_over_all_of_its_loops_is_padded():
    before = pf.make_kernel("{[i,r]: 0<=i<8 and 0<=r<3 and r<=i}", "y = sum([i,r], x[i-r]*w[r])")
    x, w = np.arange(8.0), np.array([1.0, 2, 4])
    assert interpret(pf.pad_window(before, "i,r"), x=x, w=w)["y"] == np.convolve(x, w)[:8].sum()


@pytest.mark.parametrize(
    ("condition", "term", "message"),
    [
        ("r <= i", "x[i-r] + w[r]", "must be a product"),
        ("r <= i", "x[i-r]*w[i-r]", "must be a product"),
        ("r <= i and i + r < 9", "x[i-r]*w[r]", "must be a product"),
        ("r <= i", "z[i-r]*w[r]", "write 'z'"),
    ],
)
def test_other_windows_are_not_padded(condition, term, message):
    body = f"for i\n z[i] = i\n for r\n if {condition}\n y[i] = y[i] + ({term})\n end\n end\n end"
    with pytest.raises(pf.TransformError, match=message):
        pf.pad_window(pf.make_kernel(WINDOW, body), "r")


def test_the_condition_on_a_window_names_the_length_of_its_array():
    blur = pf.make_kernel(
        "{[i,r]: 0<=i<n and 0<=r<3}", "y[i] = sum(r, x[i+r-1] if 0 <= i+r-1 < n else 0)"
    )
    assert interpret(blur, x=np.ones(4))["y"].tolist() == [2, 3, 3, 2]
