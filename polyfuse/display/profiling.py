"""`profile`: how fast a kernel runs, against how fast its device could."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from polyfuse.display.markup import Html, View, join, note, table, text_table
from polyfuse.display.measuring import Measurement, measure
from polyfuse.display.plots import plot_or
from polyfuse.display.roofline import Roofs, draw
from polyfuse.errors import ArgumentError
from polyfuse.testing.timing import format_seconds

_HEADER = ("kernel", "time", "GFLOP/s", "GB/s", "FLOP/byte", "of the roof")


def profile(
    kernel: Any, parameters: Mapping[str, Any] | None = None, device: Any = None
) -> Profile | Profiles:
    """Time a kernel on random inputs, and set that against its operations and bytes.

    `kernel` runs exactly as it is scheduled, unless it comes from `jit`. A dict of kernels gives
    a dict of profiles, which shows as one table and one roofline plot. `parameters` holds sizes,
    and any scalars and arrays that should not be random. NumPy arrays are left as they are.

    For a jitted NumPy function or a `Program`, `parameters` holds the arguments of a call.
    """
    if not isinstance(kernel, Mapping):
        return Profile(measure(kernel, parameters, device))
    if not kernel:
        raise ArgumentError("There is no kernel to profile.")
    # Those that are measured later get the sizes that were chosen for the first.
    profiles, chosen = Profiles(), dict[str, int]()
    for name, each in kernel.items():
        profiles[name] = Profile(measure(each, parameters, device, chosen))
        chosen = {**profiles[name].measurement.sizes, **chosen}
    return profiles


class _Table(View):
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
        def number(value: float | None) -> str:
            return "?" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"

        return [
            [
                str(name),
                format_seconds(row.seconds),
                *map(number, (row.gflops, row.bandwidth, row.measurement.intensity)),
                f"{row.share:.0%}" if row.share >= 0.1 else f"{row.share:.1%}",
            ]
            for name, row in self._rows().items()
        ]

    def _notes(self) -> list[str]:
        notes = []
        for name, row in self._rows().items():
            measured = row.measurement
            where = measured.setting or "Fixed sizes"
            notes += [f"{where}, on {measured.device.name}.", str(Roofs.of(measured))]
            if measured.counts.flops is None:
                notes.append(f"The operations of {name} can't be counted from the sizes alone.")
            elif not measured.counts.exact:
                notes.append(f"The work of {name} depends on data. Its counts are upper bounds.")
            if row.share > 1:
                notes.append("The roof is for data in memory. Data in a cache can pass it.")
        return list(dict.fromkeys(notes))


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
