"""Measuring the best candidates again, in turns with the default, and choosing among them."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import truediv
from typing import Any

from polyfuse.testing.timing import Timing
from polyfuse.tune.records import Key, Point, Trial, Winner, spell
from polyfuse.tune.spaces import Space
from polyfuse.tune.validation import Examiner
from polyfuse.tune.worker import Failure

# Among dozens of short timings some are lucky, so first times only pick the heat.
_IN_HEAT, _IN_FINAL, _HEAT_MARGIN = 12, 4, 1.6
_HEAT, _FINAL = (5, 0.2), (11, 0.5)
"""The fewest rounds, and the seconds for each candidate."""
_LEAST_GAIN = 1.01
_DEVIATIONS = 2.5
"""Of the count of rounds won, from what chance would give: about 1 in 150 for each finalist."""


@dataclass
class Final:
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


def hold_final(space: Space, trials: Mapping[Point, Trial], examiner: Examiner) -> Final:
    """No winner comes of it if no candidate works, or if the race itself fails."""
    earlier = {p: replace(t, final_seconds=None) for p, t in trials.items() if t.final_seconds}
    final, default = Final(earlier), next(filter(space.is_default, ranking(trials)), None)
    entrants = _entrants(trials, default, examiner, final)
    if not entrants:
        return final
    try:
        challengers = [point for point in entrants if point != default]
        if len(challengers) > _IN_FINAL:
            heat = dict(zip(challengers, examiner.race(challengers, *_HEAT)))
            challengers = _fastest_first(heat)[:_IN_FINAL]
        runners: list[Point | None] = [p for p in entrants if p == default or p in challengers]
        with suppress(Failure):
            examiner.check(None)
            runners.append(None)
        timings = dict(zip(runners, examiner.race(runners, *_FINAL)))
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
        final.steps = examiner.steps(final.point)
    except Failure as failure:
        final.warnings.append(
            f"pf.jit can't use the winner {space.name}({spell(final.point)}), so pass .best to "
            f"pf.compile. {failure.args[1]}"
        )
    return final


def _entrants(
    trials: Mapping[Point, Trial], default: Point | None, examiner: Examiner, final: Final
) -> list[Point]:
    """The default and the fastest, checked again on this worker. `final` gets those that fail."""
    # The best of an earlier, shorter search has a seat, whatever its first time was.
    earlier = {point: trial.final_seconds for point, trial in trials.items() if trial.final_seconds}
    seated = default, min(earlier, key=earlier.__getitem__, default=None)
    entrants: list[Point] = []
    best = math.inf
    for point in sorted(ranking(trials), key=lambda point: point not in seated):
        seconds, others = trials[point].seconds or math.inf, len({*entrants} - {default})
        if others >= _IN_HEAT or (others >= _IN_FINAL and seconds > _HEAT_MARGIN * best):
            break
        try:
            examiner.check(point)
        except Failure as failure:
            final.trials[point] = examiner.failed(failure, trials[point].code)
        else:
            entrants.append(point)
            best = min(best, seconds)
    return entrants


def _fastest_first(timings: Mapping[Point, Timing]) -> list[Point]:
    """Those that stayed in the race. A time counts against the others of its round."""
    rounds = max(len(timing.samples) for timing in timings.values())
    stayers = {point: t.samples for point, t in timings.items() if len(t.samples) == rounds}
    typical = list(map(statistics.geometric_mean, zip(*stayers.values())))
    return sorted(stayers, key=lambda p: statistics.median(map(truediv, stayers[p], typical)))


def choose(timings: Mapping[Point, Timing], default: Point | None) -> Point:
    """The fastest candidate that beats the default beyond doubt, or else the default."""
    ranked = _fastest_first(timings)
    if default is None or default not in timings:
        return ranked[0]
    return next((point for point in ranked if _beats(timings[point], timings[default])), default)


def _beats(timing: Timing, other: Timing) -> bool:
    if len(other.samples) < len(timing.samples) and timing.median < min(other.samples):
        return True  # The other was so slow that it left the race.
    pairs = list(zip(timing.samples, other.samples))
    wins = sum(ours < theirs for ours, theirs in pairs)
    is_no_chance = wins - len(pairs) / 2 >= _DEVIATIONS * math.sqrt(len(pairs)) / 2
    return is_no_chance and timing.median * _LEAST_GAIN < other.median
