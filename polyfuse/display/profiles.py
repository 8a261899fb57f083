"""Measurements, set against the ceilings of their devices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from polyfuse.analysis.counts import Counts
from polyfuse.display.markup import Html, HtmlView, join, note, table, text_table
from polyfuse.display.plots import plot_or
from polyfuse.display.roofline import Dot, Roofs, draw
from polyfuse.errors import ArgumentError
from polyfuse.formatting import format_seconds, percentage
from polyfuse.runtime.backend import Device
from polyfuse.testing.timing import Timing

_HEADER = ("kernel", "time", "GFLOP/s", "GB/s", "FLOP/byte", "of the roof")
_NUMBERS = range(1, len(_HEADER))


def number(value: float | None) -> str:
    return "?" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


class _Table(HtmlView):
    def _rows(self) -> Mapping[Any, Profile]:
        raise NotImplementedError

    def figure(self) -> Any:
        """The roofline plot, as a new `matplotlib.figure.Figure`."""
        dots = {str(name): row.dot for name, row in self._rows().items() if row.dot}
        if not dots:
            raise ArgumentError("A roofline needs a known count of floating-point operations.")
        return draw(dots)

    def content(self) -> Html:
        has_plot = any(row.intensity for row in self._rows().values())
        plot = plot_or(self.figure) if has_plot else ""
        return join([table(_HEADER, self._cells(), _NUMBERS), plot, *map(note, self._notes())])

    def __str__(self) -> str:
        return "\n".join([text_table(_HEADER, self._cells(), _NUMBERS), *self._notes()])

    def _cells(self) -> list[list[str]]:
        return [
            [
                str(name),
                format_seconds(row.seconds),
                *map(number, (row.gflops, row.bandwidth, row.intensity)),
                percentage(row.share),
            ]
            for name, row in self._rows().items()
        ]

    def _notes(self) -> list[str]:
        notes = []
        for name, row in self._rows().items():
            where = row.setting or "Fixed sizes"
            notes.append(f"{where}, on {row.device.name}.")
            if row.counts.flops is None:
                notes.append(f"The operations of {name} can't be counted from the sizes alone.")
            elif not row.counts.exact:
                notes.append(f"The work of {name} depends on data. Its counts are upper bounds.")
            if row.share > 1:
                notes.append("The roof is for data in memory. Data in a cache can pass it.")
        roofs = dict.fromkeys(row.roofs for row in self._rows().values())
        ceilings = [roof for roof in roofs if roof.flops] or roofs
        return list(dict.fromkeys([*notes, *map(str, ceilings)]))


@dataclass(eq=False, repr=False)
class Profile(_Table):
    """What `profile` found. The ceilings are measured when they are first needed."""

    name: str
    device: Device
    sizes: Mapping[str, int]
    setting: str
    """The sizes or the shapes, in words."""
    timing: Timing
    counts: Counts

    def __post_init__(self) -> None:
        self.seconds = self.timing.median
        """Of one call, with its arrays on the device."""
        self.flops, self.bytes = self.counts.flops, self.counts.bytes
        self.gflops = None if self.flops is None else self.flops / self.seconds / 1e9
        self.bandwidth = self.bytes / self.seconds / 1e9
        """In GB/s."""
        self.intensity = None if self.flops is None or not self.bytes else self.flops / self.bytes
        """Operations per byte."""

    @property
    def roofs(self) -> Roofs:
        return Roofs.of(self.device, self.counts.dtype)

    @property
    def share(self) -> float:
        """The least time that the device's ceilings allow, as a fraction of the time taken."""
        return self.roofs.least_seconds(self.counts) / self.seconds

    @property
    def dot(self) -> Dot | None:
        return (
            Dot(self.intensity, self.gflops, self.roofs) if self.intensity and self.gflops else None
        )

    def _rows(self) -> Mapping[Any, Profile]:
        return {self.name: self}


class Profiles(_Table, dict[Any, Profile]):
    def _rows(self) -> Mapping[Any, Profile]:
        return self
