"""Measurements, set against the ceilings of their devices."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from polyfuse.display.markup import Html, HtmlView, join, note, table, text_table
from polyfuse.display.measuring import Measurement
from polyfuse.display.plots import plot_or
from polyfuse.display.roofline import Roofs, draw
from polyfuse.errors import ArgumentError
from polyfuse.formatting import format_seconds, percentage

_HEADER = ("kernel", "time", "GFLOP/s", "GB/s", "FLOP/byte", "of the roof")


def number(value: float | None) -> str:
    return "?" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


class _Table(HtmlView):
    def _rows(self) -> Mapping[Any, Profile]:
        raise NotImplementedError

    def figure(self) -> Any:
        """The roofline plot, as a new `matplotlib.figure.Figure`."""
        rows = {str(name): row.measurement for name, row in self._rows().items()}
        if not any(row.intensity for row in rows.values()):
            raise ArgumentError("A roofline needs a known count of floating-point operations.")
        return draw(rows)

    def content(self) -> Html:
        has_plot = any(row.measurement.intensity for row in self._rows().values())
        plot = plot_or(self.figure) if has_plot else ""
        return join([table(_HEADER, self._cells(), range(1, 6)), plot, *map(note, self._notes())])

    def __str__(self) -> str:
        return "\n".join([text_table(_HEADER, self._cells()), *self._notes()])

    def _cells(self) -> list[list[str]]:
        return [
            [
                str(name),
                format_seconds(row.seconds),
                *map(number, (row.gflops, row.bandwidth, row.measurement.intensity)),
                percentage(row.share),
            ]
            for name, row in self._rows().items()
        ]

    def _notes(self) -> list[str]:
        notes = []
        for name, row in self._rows().items():
            measured = row.measurement
            where = measured.setting or "Fixed sizes"
            notes.append(f"{where}, on {measured.device.name}.")
            if measured.counts.flops is None:
                notes.append(f"The operations of {name} can't be counted from the sizes alone.")
            elif not measured.counts.exact:
                notes.append(f"The work of {name} depends on data. Its counts are upper bounds.")
            if row.share > 1:
                notes.append("The roof is for data in memory. Data in a cache can pass it.")
        roofs = dict.fromkeys(Roofs.of(row.measurement) for row in self._rows().values())
        ceilings = [roof for roof in roofs if roof.flops] or roofs
        return list(dict.fromkeys([*notes, *map(str, ceilings)]))


class Profile(_Table):
    """What `profile` found. The ceilings are measured when they are first needed."""

    def __init__(self, measurement: Measurement) -> None:
        self.measurement = measurement
        self.seconds = measurement.timing.median
        """Of one call, with its arrays on the device."""
        self.flops, self.bytes = measurement.counts.flops, measurement.counts.bytes
        self.gflops = None if self.flops is None else self.flops / self.seconds / 1e9
        self.bandwidth = self.bytes / self.seconds / 1e9
        """In GB/s."""

    @property
    def share(self) -> float:
        """The least time that the device's ceilings allow, as a fraction of the time taken."""
        return Roofs.of(self.measurement).least_seconds(self.measurement.counts) / self.seconds

    def _rows(self) -> Mapping[Any, Profile]:
        return {self.measurement.name: self}


class Profiles(_Table, dict[Any, Profile]):
    def _rows(self) -> Mapping[Any, Profile]:
        return self
