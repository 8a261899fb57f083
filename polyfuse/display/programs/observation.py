"""The time and the work of each part of a call."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from inspect import currentframe
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple

from polyfuse.display.programs.calling import Caller
from polyfuse.imperative.native.build import NativeCode
from polyfuse.imperative.native.probes import CountingSource, TimedSource, take_rows
from polyfuse.imperative.segments import Segment
from polyfuse.program.execution import Plan
from polyfuse.program.observing import observed_by
from polyfuse.program.steps import LaunchStep, ProgramStep, RecordedCalls, Run
from polyfuse.runtime.host.commands import ARGUMENT, Address, CommandBuffer
from polyfuse.testing.timing import rounds
from polyfuse.tracing.origins import Stack, users_stack

_SECONDS, _FEWEST_CALLS, _MOST_CALLS = 0.3, 3, 200


class Performed(NamedTuple):
    step: ProgramStep
    within: Any
    """The statement of a segment that launched it, or the note on Python's statements, or None."""


class StepObserver:
    """It runs a call as it would run anyway, but step by step."""

    def __init__(self) -> None:
        self._within: Any = None

    def watch(self, caller: Caller) -> None:
        caller.restore()
        with observed_by(self):
            caller.call()

    def perform(self, plan: Plan, step: ProgramStep, run: Run) -> None:
        step.perform(run)

    def within(self, part: Any, function: Callable[..., Any], *arguments: Any) -> Any:
        outer, self._within = self._within, part
        try:
            return function(*arguments)
        finally:
            self._within = outer

    def run_segment(self, segment: Segment, leaves: list[Any]) -> Any:
        return segment.run(leaves)


class _Probed:
    """A segment that is built again, with probes."""

    def __init__(self, segment: Segment, source: Any, cores: int | None) -> None:
        nests = segment.nests()
        self.keys = [(segment, nest.launch or nest.lines[0]) for nest in nests]
        self._code: NativeCode = segment.build(partial(source, nests), cores)

    def run(self, leaves: list[Any]) -> tuple[Any, Any]:
        values = self._code.run(leaves)
        return values, take_rows(self._code.library, len(self.keys))


class PartTimer(StepObserver):
    """A part is a `Performed`, a note, or a segment with the line or the launch of a nest."""

    def __init__(self) -> None:
        super().__init__()
        self.runs: Counter[Hashable] = Counter()
        """Of each part, in the last call."""
        self.stacks: dict[Hashable, Stack] = {}
        self._seconds: dict[Hashable, float] = {}
        self._probed: dict[Segment, _Probed] = {}
        self._native: dict[ProgramStep, Callable[[Any], Any]] = {}
        self._inner_seconds = 0.0
        self._top: FrameType | None = None

    def measure(self, caller: Caller) -> dict[Hashable, float]:
        """The median seconds that a call spends in each part, without the parts inside it."""
        self._top = currentframe()
        self._time_call(caller)  # It builds the probes.
        calls = [self._time_call(caller) for _ in rounds(_SECONDS, _FEWEST_CALLS, _MOST_CALLS)]
        self._top = None
        return {x: statistics.median(each.get(x, 0) for each in calls) for x in self.runs}

    def _time_call(self, caller: Caller) -> dict[Hashable, float]:
        self._seconds = {}
        self.runs.clear()
        self.watch(caller)
        return self._seconds

    def _add(self, part: Hashable, seconds: float, runs: int = 1) -> None:
        self._seconds[part] = self._seconds.get(part, 0) + seconds
        self.runs[part] += runs

    def perform(self, plan: Plan, step: ProgramStep, run: Run) -> None:
        began, part = perf_counter(), Performed(step, self._within)
        if part not in self.stacks:
            self.stacks[part] = users_stack(self._top)
        if plan.is_native and isinstance(step, LaunchStep):
            if step not in self._native:
                self._native[step] = _as_commands(step)
            call = partial(self._native[step], (run.values, run.buffers))
        else:
            call = partial(step.perform, run)
        self._add(part, step.device.seconds_of(call))
        self._inner_seconds += perf_counter() - began

    def within(self, part: Any, function: Callable[..., Any], *arguments: Any) -> Any:
        before, began = self._inner_seconds, perf_counter()
        try:
            return super().within(part, function, *arguments)
        finally:
            seconds = perf_counter() - began
            self._add(part, seconds - (self._inner_seconds - before))
            self._inner_seconds = before + seconds

    def run_segment(self, segment: Segment, leaves: list[Any]) -> Any:
        if (probed := self._probed.get(segment)) is None:
            # Its nests depend on the kernels that it launches, which one run shows.
            if (values := super().run_segment(segment, leaves)) is not None:
                self._probed[segment] = _Probed(segment, TimedSource, None)
            return values
        values, rows = probed.run(leaves)
        for key, (seconds, runs, _, _) in zip(probed.keys, rows.tolist()):
            self._add(key, seconds, int(runs))
        return values


def _as_commands(step: LaunchStep) -> Callable[[Any], Any]:
    """On the host, `perform` would spend longer in Python than a small launch takes."""
    commands = CommandBuffer()
    values, buffers = (commands.fetch(ARGUMENT, n) for n in (0, 1))
    slots = {name: commands.fetch(values, name) for _, name in step.scalars}
    places = {n: Address(commands.fetch(buffers, n)) for _, n in step.buffers}
    step.record(RecordedCalls(commands, slots, places))
    commands.run()
    return commands.function()


class WorkCounter(StepObserver):
    """The operations and the bytes of each native nest, in one call on one thread."""

    def __init__(self, segments: Any) -> None:
        super().__init__()
        self.flops, self.bytes = Counter[Hashable](), Counter[Hashable]()
        self._probed = {each: _Probed(each, CountingSource, 1) for each in segments}

    def run_segment(self, segment: Segment, leaves: list[Any]) -> Any:
        if (probed := self._probed.get(segment)) is None:
            return super().run_segment(segment, leaves)
        values, rows = probed.run(leaves)
        for key, (_, _, flops, moved) in zip(probed.keys, rows.tolist()):
            self.flops[key] += int(flops)
            self.bytes[key] += int(moved)
        return values
