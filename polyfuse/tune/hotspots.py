"""Which of a call's launches are worth tuning, and how many trials each gets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from polyfuse.display.programs.breakdown import Breakdown
from polyfuse.display.programs.calling import Caller
from polyfuse.display.programs.observation import StepObserver
from polyfuse.errors import TuningError
from polyfuse.program.execution import Plan
from polyfuse.program.steps import LaunchStep, ProgramStep, Run
from polyfuse.program.winners.records import distance
from polyfuse.runtime.device_arrays import on_host
from polyfuse.runtime.layouts import Placement
from polyfuse.tune.problem import Problem
from polyfuse.tune.spaces import Space, as_space

_LEAST_SHARE = 0.02
_FEWEST_TRIALS = 2
"""The default, and one to compare it with."""


@dataclass(eq=False)
class Hotspot:
    """A kernel at some sizes, with all the launches that its winner would serve."""

    step: LaunchStep
    numbers: list[int] = field(default_factory=list)
    share: float = 0
    """Of the call's time."""

    def serves(self, other: LaunchStep) -> bool:
        ours, theirs = (
            (step.variants.kernel, step.device, step.launcher.variant.signature)
            for step in (self.step, other)
        )
        return (
            ours == theirs and distance(self.step.launcher.sizes, other.launcher.sizes) is not None
        )


def hotspots(parts: Breakdown) -> list[Hotspot]:
    """The longest first."""
    steps = [
        (seconds, launch.number, step)
        for launch, spent in parts.launches.items()
        for step, (seconds, _) in spent.steps.items()
    ]
    found: list[Hotspot] = []
    for seconds, number, step in sorted(steps, key=lambda each: -each[0]):
        if (spot := next((each for each in found if each.serves(step)), None)) is None:
            found.append(spot := Hotspot(step))
        spot.numbers, spot.share = (
            sorted({*spot.numbers, number}),
            spot.share + seconds / parts.seconds,
        )
    return sorted(found, key=lambda spot: -spot.share)


@dataclass(eq=False)
class Task:
    """The search for one hotspot."""

    spot: Hotspot
    problem: Problem
    space: Space
    most: int | None
    """The number of candidates, unless that is over the budget."""
    trials: int = 0


def task_for(spot: Hotspot, recipes: Mapping[int, Any] | None, budget: int | None) -> Task | str:
    """Or else why it is not tuned."""
    own = [recipes[number] for number in spot.numbers if number in recipes] if recipes else []
    if recipes and not own:
        return "it was not asked for"
    if not recipes and spot.share < _LEAST_SHARE:
        return f"it takes less than {_LEAST_SHARE:.0%} of the time"
    if any(recipe is not own[0] for recipe in own):
        raise TuningError(f"The launches {spot.numbers} run one kernel, so they take one recipe.")
    if spot.step.variants.schedule is None:
        return "it comes from pf.compile, which runs a kernel as it is"
    problem = Problem.of_launch(spot.step)
    space = as_space(own[0] if own else None, problem.layouts)
    if space.starts_from_rules and problem.schedule is not None:
        return "it has a schedule of its own, and no recipe"
    axes = space.axes(problem.kernel, spot.step.device.target)
    if space.starts_from_rules and not axes:
        return "its rule has no parameter, and it has no recipe"
    count = sum(1 for _ in islice(space.points(axes), budget + 1)) if budget else None
    return Task(spot, problem, space, count)


def apportion(tasks: Sequence[Task], budget: int) -> None:
    """Each trial goes to the launch that has most time for each (D'Hondt's method).

    `trials` starts at those that are stored, so that a noisy profile can't start more of them.
    """
    left = budget - sum(task.trials for task in tasks)
    while unfinished := [x for x in tasks if x.trials < (x.most or budget) and _next(x) <= left]:
        task = max(unfinished, key=lambda each: each.spot.share / (each.trials + _next(each)))
        left, task.trials = left - _next(task), task.trials + _next(task)


def _next(task: Task) -> int:
    return max(min(_FEWEST_TRIALS, task.most or _FEWEST_TRIALS) - task.trials, 1)


class _Capture(StepObserver):
    def __init__(self, wanted: Hotspot) -> None:
        super().__init__()
        self._wanted = wanted
        self.arguments: dict[str, Any] | None = None

    def perform(self, plan: Plan, step: ProgramStep, run: Run) -> None:
        is_open = self.arguments is None and step.kind == "call"
        if is_open and isinstance(step, LaunchStep) and self._is_wanted(step):
            self.arguments = {**step.arguments(run.values), **dict(_arrays(step, run))}
        step.perform(run)

    def _is_wanted(self, step: LaunchStep) -> bool:
        return step.launcher.sizes == self._wanted.step.launcher.sizes and self._wanted.serves(step)


def _arrays(step: LaunchStep, run: Run) -> Iterator[tuple[str, Any]]:
    launcher, device = step.launcher, step.device
    dtypes = Problem.of_launch(step).dtypes
    device.finish()
    for name, number in (pair for pair in step.buffers if pair[0] in launcher.placements):
        place: Placement = launcher.placements[name]
        dtype, memory = dtypes[name], run.buffers[number]
        if isinstance(memory, np.ndarray):
            memory = memory.ravel("K").view(np.uint8)
        else:
            memory = on_host(device.view(memory, (place.span,), dtype, (dtype.itemsize,), 0))
        strides = [stride * dtype.itemsize for stride in place.strides]
        yield (
            name,
            np.ndarray(place.shape, dtype, memory, place.offset * dtype.itemsize, strides).copy(),
        )


def with_real_inputs(task: Task, caller: Caller) -> Problem:
    """Random values might be no valid indices, or take other branches."""
    capture, problem = _Capture(task.spot), task.problem
    capture.watch(caller)
    if capture.arguments is None:
        raise TuningError("Another call with the same arguments did not make this launch.")
    return replace(problem, inputs=problem.inputs_among(capture.arguments))
