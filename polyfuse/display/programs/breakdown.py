"""Where the time of a call goes: its report, with the time of each part."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from polyfuse.display.programs.calling import Caller
from polyfuse.display.programs.launches import ListedLaunch
from polyfuse.display.programs.observation import PartTimer, Performed
from polyfuse.display.programs.reports import report_of, segment_launches
from polyfuse.display.programs.sources import lines_of
from polyfuse.imperative.driver import Remark
from polyfuse.imperative.segments import Segment
from polyfuse.program.steps import LaunchStep
from polyfuse.runtime.devices import get_device
from polyfuse.testing.timing import Timing, time_calls


@dataclass
class Spent:
    """By one launch, in one call."""

    seconds: float = 0
    runs: int = 0
    steps: dict[LaunchStep, tuple[float, int]] = field(default_factory=dict)
    """The seconds and the runs of its kernel, for each set of sizes."""
    nest: Hashable = None
    """What the probes call its native loops, if they ran."""


class Breakdown:
    def __init__(self, caller: Caller) -> None:
        self._caller, timer = caller, PartTimer()
        caller.call()
        seconds = timer.measure(caller)
        self.report = report_of(caller.subject)
        performed = [part for part in seconds if type(part) is Performed]
        self.devices = list(dict.fromkeys(x.step.device for x in performed)) or [get_device()]
        self._add_callees(timer)
        self.launches = {launch: Spent() for launch in self.report.launches}
        self.others: defaultdict[str, float] = defaultdict(float)
        """The seconds of packing, transfers and the like."""
        for part in performed:
            self._assign(part, seconds[part], timer.runs[part])
        for launch, spent in self.launches.items():
            if (key := _nest_key(launch)) and timer.runs[key]:
                spent.seconds += seconds[key]
                spent.runs, spent.nest = spent.runs + timer.runs[key], key
        self.python: Mapping[Remark, float] = {
            x: seconds[x] for x in self.report.notes if type(x.outcome) is str and x in seconds
        }

    @property
    def seconds(self) -> float:
        """Of all the parts."""
        launched = (spent.seconds for spent in self.launches.values())
        return sum([*launched, *self.others.values(), *self.python.values()]) or 1e-9

    def _add_callees(self, timer: PartTimer) -> None:
        """Statements that Python runs may call other jitted functions, programs and kernels."""
        report = self.report
        known = {launch.segment for launch in report.launches}
        for part in timer.runs:
            if type(part) is tuple and part[0] not in known:
                known.add(segment := part[0])
                assert isinstance(segment, Segment)
                report.launches += segment_launches(segment)
        for part in (part for part in timer.runs if type(part) is Performed):
            step = part.step
            if step.kind == "call" and isinstance(step, LaunchStep) and not self._owners(part):
                kernel = step.variants.kernel
                report.launches.append(
                    ListedLaunch(lines_of([timer.stacks[part]]), "", kernel, step)
                )
        report.number_launches()

    def _owners(self, part: Performed) -> list[ListedLaunch]:
        launches = self.report.launches if part.step.kind == "call" else []
        in_segment = [
            x for x in launches if x.nest and x.nest.launch and x.nest.launch is part.within
        ]
        return in_segment or [x for x in launches if x.step is part.step]

    def _assign(self, part: Performed, seconds: float, runs: int) -> None:
        owners, step = self._owners(part), part.step
        if not owners or not isinstance(step, LaunchStep):
            self.others[step.kind] += seconds * (step.kind != "constant")
            return
        seconds, runs = seconds / len(owners), max(runs // len(owners), 1)
        for spent in (self.launches[owner] for owner in owners):
            before = spent.steps.get(step, (0.0, 0))
            spent.steps[step] = before[0] + seconds, before[1] + runs
            spent.seconds, spent.runs = spent.seconds + seconds, spent.runs + runs

    def time_whole_calls(self) -> Timing:
        """With no timer inside them."""
        first, *others = self.devices

        def call() -> None:
            self._caller.call()
            for each in others:
                each.finish()

        return time_calls(call, prepare=self._caller.restore, stopwatch=first.seconds_of)


def _nest_key(launch: ListedLaunch) -> Hashable:
    nest = launch.nest
    return nest and (launch.segment, nest.launch or nest.lines[0])
