"""The convolutions of a ResNet, and depthwise ones, as NumPy functions under `jit`.

Each library has its arrays in the layout that the row names. PyTorch and JAX call their own
convolutions, and NumPy copies the windows out for its BLAS.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import polyfuse as pf
from benchmarks.comparison import mean_row, measure
from benchmarks.fusion import random_arrays
from benchmarks.harness import Options, Row
from benchmarks.workload import OWN, Workload, called, close_to, with_jax, with_torch

MEAN, LEAST = 1, 0.85
_PEERS = "the fastest of NumPy, PyTorch, `torch.compile` and JAX"


class Layer(NamedTuple):
    batch: int
    channels: int
    filters: int
    """0 for a depthwise layer."""
    side: int
    taps: int
    stride: int


LAYERS = [
    Layer(4, 3, 64, 224, 7, 2),
    Layer(4, 64, 64, 56, 3, 1),
    Layer(4, 256, 64, 56, 1, 1),
    Layer(4, 128, 128, 56, 3, 2),
    Layer(4, 512, 1024, 28, 1, 2),
    Layer(1, 256, 256, 14, 3, 1),
    Layer(4, 512, 512, 7, 3, 1),
    Layer(4, 144, 0, 56, 3, 2),
    Layer(4, 512, 0, 14, 3, 1),
]


def with_numpy(layer: Layer, layout: str) -> Callable[..., Any]:
    reach, stride, window = layer.taps // 2, layer.stride, (layer.taps,) * 2

    def channels_first(x: Any, w: Any) -> Any:
        x = np.pad(x, ((0, 0), (0, 0), (reach, reach), (reach, reach))) if reach else x
        windows = sliding_window_view(x, window, (2, 3))[:, :, ::stride, ::stride]
        spec = "nchwrs,ocrs->nohw" if layer.filters else "nchwrs,crs->nchw"
        return np.einsum(spec, windows, w, optimize=True)

    def channels_last(x: Any, w: Any) -> Any:
        x = np.pad(x, ((0, 0), (reach, reach), (reach, reach), (0, 0))) if reach else x
        windows = sliding_window_view(x, window, (1, 2))[:, ::stride, ::stride]
        spec = "nhwcrs,rsco->nhwo" if layer.filters else "nhwcrs,rsc->nhwc"
        return np.einsum(spec, windows, w, optimize=True)

    return channels_first if layout == "NCHW" else channels_last


def _in_torch(layer: Layer, layout: str, *, compiled: bool) -> Callable[..., Any]:
    def make() -> Callable[..., Any]:
        from torch.compiler import reset
        from torch.nn.functional import conv2d

        # All layers share this code, and Dynamo compiles one function only so many times.
        reset()
        groups = 1 if layer.filters else layer.channels
        options = {"stride": layer.stride, "padding": layer.taps // 2, "groups": groups}
        if layout == "NCHW":
            return lambda x, w: conv2d(x, w, **options)
        return lambda x, w: conv2d(x.permute(0, 3, 1, 2), w, **options).permute(0, 2, 3, 1)

    def prepare(x: Any, w: Any) -> Callable[[], Any]:
        if layout == "NCHW":
            w = w if layer.filters else w[:, None]
        else:
            # PyTorch's channels-last weights lie in the order OHWI.
            w = np.moveaxis(w if layer.filters else w[:, :, None], 3, 0).copy()
            w = w.transpose(0, 3, 1, 2)
        return with_torch(make, compiled=compiled)(x, w)

    return prepare


def _in_jax(layer: Layer, layout: str) -> Callable[..., Any]:
    from jax.lax import conv_general_dilated

    axes = (layout, "OIHW" if layout == "NCHW" else "HWIO", layout)

    def convolve(x: Any, w: Any) -> Any:
        if not layer.filters:
            w = w[:, None] if layout == "NCHW" else w[:, :, None]
        return conv_general_dilated(
            x,
            w,
            (layer.stride,) * 2,
            [(layer.taps // 2,) * 2] * 2,
            dimension_numbers=axes,
            feature_group_count=1 if layer.filters else layer.channels,
        )

    return convolve


def _workload(layer: Layer, layout: str) -> Workload:
    batch, channels, filters, side, taps, stride = layer
    own = [filters] if filters else []
    shapes = {
        "NCHW": [(batch, channels, side, side), (*own, channels, taps, taps)],
        "NHWC": [(batch, side, side, channels), (taps, taps, channels, *own)],
    }[layout]
    function, pixels = with_numpy(layer, layout), batch * (side // stride) ** 2
    kind = f"{channels} to {filters} channels" if filters else f"depthwise, {channels} channels"
    return Workload(
        f"{taps}x{taps}, stride {stride}, {kind}, {batch}x{side}x{side}, {layout}",
        partial(random_arrays, shapes),
        {
            OWN: lambda *arrays: partial(pf.jit(function, strict=True), *arrays),
            "NumPy": called(function),
            "PyTorch": _in_torch(layer, layout, compiled=False),
            "torch.compile": _in_torch(layer, layout, compiled=True),
            "JAX": with_jax(partial(_in_jax, layer, layout)),
        },
        close_to(function, 1e-5),
        flops=2 * pixels * channels * taps**2 * max(filters, 1),
        bytes=4 * (sum(map(np.prod, shapes)).item() + pixels * (filters or channels)),
    )


def workloads(options: Options) -> Iterator[Workload]:
    for layer in [Layer(1, 16, 32, 14, 3, 1)] if options.quick else LAYERS:
        for layout in ("NCHW", "NHWC"):
            yield _workload(layer, layout)


def rows(options: Options) -> Iterator[Row]:
    measurements = []
    for each in measure(workloads, options):
        measurements.append(each)
        yield each.row(LEAST)
    if measurements:
        yield mean_row("Convolutions", measurements, MEAN, baseline=_PEERS, least=LEAST)
