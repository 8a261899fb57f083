"""Measuring the best candidates again, in turns with the default, and choosing among them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from polyfuse.testing.timing import Timing
from polyfuse.tune.examination import Examiner
from polyfuse.tune.laboratory import Failure
from polyfuse.tune.records import Key, Point, Trial, Winner, spell
from polyfuse.tune.spaces import Space

_FINALISTS = 6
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
    final, ranked = Final(earlier), ranking(trials)
    default = next(filter(space.is_default, ranked), None)
    entrants: list[Point | None] = []
    # The best of an earlier, shorter search has a seat, whatever its first time was.
    holder = min(earlier, key=lambda point: trials[point].final_seconds or 0, default=None)
    for point in sorted(ranked, key=lambda point: point not in (default, holder)):
        if len(entrants) < _FINALISTS + (default is not None):
            try:
                examiner.check(point)
                entrants.append(point)
            except Failure as failure:
                final.trials[point] = examiner.failed(failure, trials[point].code)
    if not entrants:
        return final
    if not space.is_automatic:
        with suppress(Failure):
            examiner.check(None)
            entrants.append(None)
    try:
        timings = dict(zip(entrants, examiner.race(entrants)))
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


def choose(timings: Mapping[Point, Timing], default: Point | None) -> Point:
    """The fastest candidate that beats the default beyond doubt, or else the default."""
    rounds = max(len(timing.samples) for timing in timings.values())
    stayers = [point for point, timing in timings.items() if len(timing.samples) == rounds]
    ranked = sorted(stayers, key=lambda point: timings[point].median)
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
