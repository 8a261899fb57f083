"""`profile` of a whole call: each launch, beside the user's lines."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from polyfuse.analysis.counts import Counts, total
from polyfuse.display.markup import Html, element, folded, join, note, table, text_table
from polyfuse.display.measuring import count_at
from polyfuse.display.plots import plot_or
from polyfuse.display.profiles import Profile, number
from polyfuse.display.programs.breakdown import Breakdown, Spent
from polyfuse.display.programs.calling import Caller
from polyfuse.display.programs.launches import ListedLaunch
from polyfuse.display.programs.listing import Listing, badge
from polyfuse.display.programs.observation import WorkCounter
from polyfuse.display.programs.timeline import Bar, draw
from polyfuse.formatting import format_bytes, format_seconds, percentage
from polyfuse.imperative.ir.blocks import walk
from polyfuse.imperative.ir.statements import Line
from polyfuse.imperative.native.probes import operations_of
from polyfuse.runtime.devices import get_device
from polyfuse.testing.timing import Timing

_BESIDE_LINES = ("time", "of the call", "bytes", "of the roof")
_HEADER = ("launch", "runs", *_BESIDE_LINES[:3], "GB/s", "GFLOP/s", "of the roof")
_NUMBERS = range(1, len(_HEADER))
_MOST_UNFOLDED = 12


@dataclass(eq=False, repr=False)
class LaunchProfile(Profile):
    """Its figures are for all of the launch's runs in one call."""

    launch: ListedLaunch
    runs: int


class _Other(NamedTuple):
    name: str
    seconds: float


class CallProfile(Profile):
    def __init__(self, subject: Any, parameters: Any) -> None:
        caller = Caller(subject, parameters)
        self._parts = parts = Breakdown(caller)
        timing = parts.time_whole_calls()
        self.launches = {x.launch.number: x for x in _launch_profiles(parts, caller)}
        """The profile of each launch that ran, by its number."""
        self.python_seconds = (
            timing.median if parts.report.is_python else sum(parts.python.values())
        )
        """Of the statements that are left to Python."""
        counts = total([each.counts for each in self.launches.values()])
        if self.python_seconds:
            counts = replace(counts, flops=None)
        name, device = parts.report.name, parts.devices[0]
        super().__init__(name, device, {}, caller.setting, timing, counts)
        self._listing = Listing(parts.report)
        parted = [
            *(x.seconds for x in self.launches.values()),
            *(x.seconds for x in self._others()),
        ]
        # The parts were timed in other calls than the whole, and may add up to more.
        self._whole = max(self.seconds, sum(parted))
        self._rest = self._whole - sum(parted)

    def _others(self) -> list[_Other]:
        others = [("Python", self.python_seconds), *self._parts.others.items()]
        return [_Other(name, seconds) for name, seconds in others if seconds]

    def _all_others(self) -> list[_Other]:
        return [*self._others(), *[_Other("the rest", self._rest)] * (self._rest > 0)]

    def _times(self, seconds: float) -> list[str]:
        return [format_seconds(seconds), percentage(seconds / self._whole)]

    def _beside_lines(self) -> dict[Line, list[str]]:
        """A launch's figures stand at the line that does most of its work."""
        launches: dict[Line, list[LaunchProfile]] = {}
        for each in (each for each in self.launches.values() if each.launch.lines):
            launches.setdefault(each.launch.lines[0], []).append(each)
        times = {line: sum(x.seconds for x in own) for line, own in launches.items()}
        for statements, seconds in self._parts.python.items():
            line = Line(statements.file, statements.lines.start)
            times[line] = times.get(line, 0) + seconds
        cells = {line: [*self._times(seconds), "", ""] for line, seconds in times.items()}
        for line, own in launches.items():
            share = sum(x.share * x.seconds for x in own) / sum(x.seconds for x in own)
            cells[line][2:] = format_bytes(sum(x.bytes for x in own)), percentage(share)
        return cells

    def _launch_cells(self) -> list[list[str]]:
        rows = [
            [
                *(str(n), str(x.runs), *self._times(x.seconds), format_bytes(x.bytes)),
                *(number(x.bandwidth), number(x.gflops), percentage(x.share)),
            ]
            for n, x in self.launches.items()
        ]
        return rows + [[name, "", *self._times(t), *[""] * 4] for name, t in self._all_others()]

    def _answer(self) -> str:
        answer = f"A call of {self.name} takes {format_seconds(self.seconds)}."
        slowest = max(self.launches.values(), key=lambda each: each.seconds, default=None)
        if slowest is None or self.python_seconds > slowest.seconds:
            share = percentage(self.python_seconds / self._whole)
            return answer + f" Python takes {share} of that." * bool(self.python_seconds)
        lines = self._listing.sources.named(slowest.launch.lines)
        return (
            f"{answer} Launch {slowest.launch.number}{f' ({lines})' * bool(lines)} takes "
            f"{percentage(slowest.seconds / self._whole)} of that, at "
            f"{percentage(slowest.share)} of the roof."
        )

    def _rows(self) -> Mapping[Any, Profile]:
        return {f"launch {n}": each for n, each in self.launches.items()}

    def figure(self) -> Any:
        """The time of each launch, beside the roofline, as a new `matplotlib.figure.Figure`."""
        named = self._listing.sources.named
        bars = [
            Bar(": ".join(filter(None, [str(n), named(x.launch.lines[:1])])), x.seconds, n, x)
            for n, x in self.launches.items()
        ]
        return draw([*bars, *(Bar(*other) for other in self._all_others())])

    def content(self) -> Html:
        cells: list[list[Any]] = self._launch_cells()
        for row, n in zip(cells, self.launches):
            row[0] = badge(n)
        listed = table(_HEADER, cells, _NUMBERS)
        return join(
            [
                element("div", element("b", self._answer())),
                self._listing.html(_BESIDE_LINES, self._beside_lines()),
                plot_or(self.figure),
                listed if len(cells) <= _MOST_UNFOLDED else folded("All launches", listed),
                *map(note, self._notes()),
            ]
        )

    def __str__(self) -> str:
        listing = self._listing.text(_BESIDE_LINES, self._beside_lines())
        listed = "\n".join([text_table(_HEADER, self._launch_cells(), _NUMBERS), *self._notes()])
        return "\n\n".join([self._answer(), listing, listed])


def _launch_profiles(parts: Breakdown, caller: Caller) -> Iterator[LaunchProfile]:
    ran = {launch: spent for launch, spent in parts.launches.items() if spent.runs}
    counting = WorkCounter({launch.segment for launch, spent in ran.items() if spent.nest})
    if any(spent.nest for spent in ran.values()):
        counting.watch(caller)
    count = cache(_count)
    for launch, spent in ran.items():
        counts = [_native_counts(launch, spent, counting)] if spent.nest else []
        for step, (_, runs) in spent.steps.items():
            once = count(launch.written, step.launcher)
            counts.append(
                replace(once, flops=once.flops and once.flops * runs, bytes=once.bytes * runs)
            )
        device = launch.step.device if launch.step else get_device("host")
        timing = Timing((max(spent.seconds, 1e-9),))
        name, setting = f"launch {launch.number}", caller.setting
        yield LaunchProfile(
            name, device, launch.sizes, setting, timing, total(counts), launch, spent.runs
        )


def _count(kernel: Any, launcher: Any) -> Counts:
    return count_at(kernel, launcher.sizes, launcher.variant.generated.dtypes)


def _native_counts(launch: ListedLaunch, spent: Spent, counting: WorkCounter) -> Counts:
    loops: Sequence[Any] = launch.nest.loops if launch.nest else ()
    commonest = sum(map(operations_of, walk(loops)), Counter[Any]()).most_common(1)
    dtype = commonest[0][0] if commonest else None
    return Counts(counting.flops[spent.nest], counting.bytes[spent.nest], dtype, True)
