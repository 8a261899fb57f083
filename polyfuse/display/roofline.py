"""The roofline plot: speed against operations per byte, under the device's two ceilings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from polyfuse.analysis.counts import Counts
from polyfuse.display.markup import BLUE, GREEN, ORANGE, PURPLE, RED
from polyfuse.display.plots import INK, drawing, matplotlib, new_figure
from polyfuse.runtime.backend import Device
from polyfuse.testing.ceilings import peak_bandwidth, peak_flops

_LABEL = {"textcoords": "offset points", "ha": "right"}


class Roofs(NamedTuple):
    """Bytes and operations per second."""

    bandwidth: float
    flops: float | None
    dtype: Any

    @staticmethod
    def of(device: Device, dtype: Any) -> Roofs:
        if dtype == np.float64 and not device.target.has_float64:
            dtype = np.dtype(np.float32)
        flops = None if dtype is None else peak_flops(dtype, device)
        return Roofs(peak_bandwidth(device), flops, dtype)

    def least_seconds(self, counts: Counts) -> float:
        computing = counts.flops / self.flops if counts.flops and self.flops else 0
        return max(counts.bytes / self.bandwidth, computing)

    def __str__(self) -> str:
        computing = f"{self.flops / 1e9:.0f} GFLOP/s in {self.dtype}, " if self.flops else ""
        return f"Measured ceilings: {computing}{self.bandwidth / 1e9:.1f} GB/s from memory."


class Dot(NamedTuple):
    """A profile's place in the plot."""

    intensity: float
    gflops: float
    roofs: Roofs


def draw(dots: Mapping[str, Dot]) -> Any:
    with drawing():
        figure = new_figure(6 + 0.08 * max(map(len, dots)), 3.4)
        axes = figure.add_subplot()
        draw_roofs(axes, list(dots.values()))
        looks = zip(cycle((BLUE, ORANGE, GREEN, PURPLE, RED)), cycle("osD^vP*"))
        marks = [
            axes.scatter(dot.intensity, dot.gflops, color=colour, marker=marker, s=45, zorder=3)
            for dot, (colour, marker) in zip(dots.values(), looks)
        ]
        axes.legend(marks, list(dots), loc="upper left", bbox_to_anchor=(1.02, 1))
    return figure


def draw_roofs(axes: Any, dots: Sequence[Dot]) -> None:
    """With room for the dots, which it leaves to the caller."""
    ridges = {roof: roof.flops / roof.bandwidth for *_, roof in dots if roof.flops}
    intensities = [*ridges.values(), *(dot.intensity for dot in dots)]
    left, right = min(min(intensities) / 4, min(ridges.values()) / 30), max(intensities) * 20
    axes.set(xscale="log", yscale="log", xlim=(left, right))
    axes.set(xlabel="FLOP per byte", ylabel="GFLOP/s")
    for roof, ridge in ridges.items():
        _roof(axes, roof, left, ridge, right)
    for bandwidth, ridge in {roof.bandwidth / 1e9: ridge for roof, ridge in ridges.items()}.items():
        halfway = (left * ridge) ** 0.5
        axes.annotate(f"{bandwidth:.0f} GB/s", (halfway, bandwidth * halfway), (-4, 4), **_LABEL)
    axes.margins(y=0.12)
    axes.grid()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(matplotlib("ticker").StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(matplotlib("ticker").NullFormatter())


def _roof(axes: Any, roof: Roofs, left: float, ridge: float, right: float) -> None:
    slope = roof.bandwidth / 1e9
    peak = slope * ridge
    axes.plot([left, ridge, right], [slope * left, peak, peak], color=INK, linewidth=1.4)
    axes.annotate(f"{peak:.0f} GFLOP/s, {roof.dtype}", (right, peak), (-2, 4), **_LABEL)
