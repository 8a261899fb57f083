"""Measuring the best candidates again, in turns with the default, and choosing among them."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import truediv
from typing import Any

from polyfuse.program.winners.records import Key, Point, Trial, Winner, spell
from polyfuse.testing.timing import Timing
from polyfuse.tune.spaces import Space
from polyfuse.tune.trials import TrialRunner
from polyfuse.tune.worker import Failure

# Among dozens of short timings some are lucky, so first times only make a shortlist.
_MOST_SCREENED, _MOST_FINALISTS, _SCREENING_MARGIN = 12, 4, 1.6
_SCREENING, _FINAL = (5, 0.2), (11, 0.5)
"""The fewest rounds, and the seconds for each candidate."""
_LEAST_GAIN = 1.01
_DEVIATIONS = 2.5
"""Of the count of rounds won, from what chance would give: about 1 in 150 for each finalist."""


@dataclass
class Remeasurement:
    trials: dict[Point, Trial] = field(default_factory=dict)
    """Those whose records change."""
    point: Point | None = None
    seconds: float = math.inf
    default_seconds: float | None = None
    automatic_seconds: float | None = None
    steps: Any = None
    warnings: list[str] = field(default_factory=list)

    def winner(self, key: Key, trials: int, is_exhaustive: bool) -> Winner:
        assert self.point is not None
        times = self.seconds, self.default_seconds, self.automatic_seconds
        return Winner(key, self.point, *times, trials, is_exhaustive, self.steps)


def ranking(trials: Mapping[Point, Trial]) -> list[Point]:
    """The candidates that have a time, fastest first."""
    times = {point: trial.seconds for point, trial in trials.items() if trial.seconds is not None}
    return sorted(times, key=times.__getitem__)


def remeasure(space: Space, trials: Mapping[Point, Trial], runner: TrialRunner) -> Remeasurement:
    """No winner comes of it if no candidate works, or if the timing itself fails."""
    earlier = {p: replace(t, final_seconds=None) for p, t in trials.items() if t.final_seconds}
    final, default = Remeasurement(earlier), next(filter(space.is_default, ranking(trials)), None)
    shortlist = _shortlist(trials, default, runner, final)
    if not shortlist:
        return final
    try:
        challengers = [point for point in shortlist if point != default]
        if len(challengers) > _MOST_FINALISTS:
            screened = dict(zip(challengers, runner.time_in_turns(challengers, *_SCREENING)))
            challengers = _fastest_first(screened)[:_MOST_FINALISTS]
        timed: list[Point | None] = [p for p in shortlist if p == default or p in challengers]
        with suppress(Failure):
            runner.check(None)
            timed.append(None)
        timings = dict(zip(timed, runner.time_in_turns(timed, *_FINAL)))
    except Failure as failure:
        final.warnings.append(f"No winner is stored. {failure.args[1]}")
        return final
    automatic = timings.pop(None, None)
    finalists = {point: timing for point, timing in timings.items() if point is not None}
    final.point = choose(finalists, default)
    for point, timing in finalists.items():
        final.trials[point] = replace(trials[point], final_seconds=timing.median)
    final.seconds = finalists[final.point].median
    final.default_seconds = finalists[default].median if default in finalists else None
    final.automatic_seconds = automatic.median if automatic else None
    try:
        final.steps = runner.steps(final.point)
    except Failure as failure:
        final.warnings.append(
            f"pf.jit can't use the winner {space.name}({spell(final.point)}), so pass .best to "
            f"pf.compile. {failure.args[1]}"
        )
    return final


def _shortlist(
    trials: Mapping[Point, Trial], default: Point | None, runner: TrialRunner, final: Remeasurement
) -> list[Point]:
    """The default and the fastest, checked again on this worker. `final` gets those that fail."""
    # The best of an earlier, shorter search is listed, whatever its first time was.
    earlier = {point: trial.final_seconds for point, trial in trials.items() if trial.final_seconds}
    assured = default, min(earlier, key=earlier.__getitem__, default=None)
    shortlist: list[Point] = []
    best = math.inf
    for point in sorted(ranking(trials), key=lambda point: point not in assured):
        seconds, others = trials[point].seconds or math.inf, len({*shortlist} - {default})
        if others >= _MOST_SCREENED or (
            others >= _MOST_FINALISTS and seconds > _SCREENING_MARGIN * best
        ):
            break
        try:
            runner.check(point)
        except Failure as failure:
            final.trials[point] = runner.failed(failure, trials[point].code)
        else:
            shortlist.append(point)
            best = min(best, seconds)
    return shortlist


def _fastest_first(timings: Mapping[Point, Timing]) -> list[Point]:
    """Those that were timed in every round. A time counts against the others of its round."""
    rounds = max(len(timing.samples) for timing in timings.values())
    kept = {point: t.samples for point, t in timings.items() if len(t.samples) == rounds}
    typical = list(map(statistics.geometric_mean, zip(*kept.values())))
    return sorted(kept, key=lambda p: statistics.median(map(truediv, kept[p], typical)))


def choose(timings: Mapping[Point, Timing], default: Point | None) -> Point:
    """The fastest candidate that beats the default beyond doubt, or else the default."""
    ranked = _fastest_first(timings)
    if default is None or default not in timings:
        return ranked[0]
    return next((point for point in ranked if _beats(timings[point], timings[default])), default)


def _beats(timing: Timing, other: Timing) -> bool:
    if len(other.samples) < len(timing.samples) and timing.median < min(other.samples):
        return True  # The other was so slow that it was given up.
    pairs = list(zip(timing.samples, other.samples))
    wins = sum(ours < theirs for ours, theirs in pairs)
    is_no_chance = wins - len(pairs) / 2 >= _DEVIATIONS * math.sqrt(len(pairs)) / 2
    return is_no_chance and timing.median * _LEAST_GAIN < other.median
