"""Tuning a whole call: one search for each kernel that takes much of its time."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from time import monotonic
from typing import Any

from polyfuse.display.programs.breakdown import Breakdown
from polyfuse.display.programs.calling import Caller
from polyfuse.errors import ArgumentError, TuningError, first_line, warn
from polyfuse.program.winners.lookup import without_winners
from polyfuse.program.winners.records import Hardware
from polyfuse.program.winners.store import TuningDatabase
from polyfuse.tune import driver
from polyfuse.tune.budget import Budget
from polyfuse.tune.call_result import CallTuningResult
from polyfuse.tune.hotspots import Task, apportion, hotspots, task_for, with_real_inputs
from polyfuse.tune.pools import device_name
from polyfuse.tune.worker import Job

_ROUNDS = 3


def tune_call(
    subject: Any, recipe: Any, parameters: Any, budget: Budget, seed: int, **options: Any
) -> CallTuningResult:
    if options["device"] is not None and options["executor"] is None:
        raise TuningError("A function, a program or a pipeline has its device. Leave device= out.")
    caller = Caller(subject, parameters)
    # Where the time goes is measured as it was at first, so that a search can be resumed.
    with without_winners():
        parts = Breakdown(caller)
        result = CallTuningResult(parts)
        tasks = _tasks(parts, _recipes(recipe, parts), budget, result)
        if budget.trials is not None:
            for task in tasks if options["resume"] else ():
                task.trials = _stored_trials(task, is_local=options["executor"] is None)
            apportion(tasks, budget.trials)
            result.skip([x.spot for x in tasks if not x.trials], "no trials were left for it")
            tasks = [task for task in tasks if task.trials]
        try:
            _search(tasks, caller, budget, seed, options, result)
        except KeyboardInterrupt:
            if not result.searches:
                raise
            result.is_final = False
    if result.is_final:
        result.seconds, result.default_seconds = _compared(parts, bool(result.searches))
    return result


def _recipes(recipe: Any, parts: Breakdown) -> Mapping[int, Any] | None:
    numbers = [launch.number for launch, spent in parts.launches.items() if spent.steps]
    if recipe is None:
        return None
    if not isinstance(recipe, Mapping):
        if len(hotspots(parts)) == 1:
            return dict.fromkeys(numbers, recipe)
        recipe = {None: recipe}
    if not recipe or not recipe.keys() <= set(numbers):
        kernels = f"Its kernels are the launches {numbers}" if numbers else "It runs no kernel"
        raise TuningError(
            f"{kernels}, as pf.explain numbers them. Give each recipe the number of one, as in "
            f"pf.tune(function, {{{min(numbers, default=1)}: recipe}}, parameters=...)."
        )
    return recipe


def _tasks(
    parts: Breakdown, recipes: Mapping[int, Any] | None, budget: Budget, result: CallTuningResult
) -> list[Task]:
    found = {spot: task_for(spot, recipes, budget.trials) for spot in hotspots(parts)}
    for spot, task in found.items():
        result.skip([spot] * isinstance(task, str), str(task))
    return [task for task in found.values() if isinstance(task, Task)]


def _stored_trials(task: Task, *, is_local: bool) -> int:
    """A cluster's devices are not known yet, so there those of any device count."""
    hardware = Hardware.of(task.spot.step.device)
    key = driver.key_of(Job(task.problem, task.space, None, 0), hardware)
    store = TuningDatabase()
    keys = [key] if is_local else [replace(key, device=a, driver=b) for a, b in store.hardware()]
    return max((sum(point in task.space for point in store.trials(x)) for x in keys), default=0)


def _search(
    tasks: Sequence[Task],
    caller: Caller,
    budget: Budget,
    seed: int,
    options: Mapping[str, Any],
    result: CallTuningResult,
) -> None:
    failures = []
    for position, task in enumerate(tasks):
        spot, deadline = task.spot, budget.deadline
        if deadline is not None:
            if (left := deadline - monotonic()) <= 0 and result.searches:
                return result.skip([x.spot for x in tasks[position:]], "no time was left for it")
            deadline = monotonic() + left * spot.share / sum(x.spot.share for x in tasks[position:])
        own = replace(budget, trials=task.trials or None, deadline=deadline)
        where = {"device": options["device"] or device_name(spot.step.device)}
        title = f"{result.name}, launch {spot.numbers[0]} ({position + 1} of {len(tasks)})"
        try:
            job = Job(with_real_inputs(task, caller), task.space, None, seed)
            found = driver.run(job, own, title=title, **{**options, **where})
        except (TuningError, ArgumentError) as error:
            failures.append((spot, error))
            result.skip([spot], first_line(error).rstrip("."))
            continue
        result.add(spot, found)
        if not found.is_final:
            raise KeyboardInterrupt
    for spot, failure in failures:
        if not result.searches:
            raise failure
        warn(f"Launch {spot.numbers[0]} of {result.name} is not tuned. {failure}")
    return None


def _compared(parts: Breakdown, is_tuned: bool) -> tuple[float, float]:
    """The times of whole calls with the winners and without, taken in turns."""
    if not is_tuned:
        return (parts.time_whole_calls().median,) * 2
    tuned, plain = [], []
    for _ in range(_ROUNDS):
        with without_winners():
            plain.append(parts.time_whole_calls().median)
        tuned.append(parts.time_whole_calls().median)
    return statistics.median(tuned), statistics.median(plain)
