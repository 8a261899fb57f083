"""Which candidate to try next."""

from __future__ import annotations

import math
import random
import threading
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import combinations_with_replacement, islice
from typing import Any

from polyfuse.extras import require
from polyfuse.program.winners.records import NOISE, Point
from polyfuse.tune.spaces import Axes, Space

_SMALL = 32
"""A model of so few candidates would do no better than chance."""
_OPENING_TRIALS, _OPENING_SHARE, _DRAWS = 16, 0.4, 100
_ESTIMATOR_TURN = 3
_WALKS, _LONGEST_WALK = 20, 12

# Optuna's log level and Python's warning filters belong to the whole process.
_silencing = threading.Lock()


@contextmanager
def _quiet(optuna: Any) -> Iterator[None]:
    with _silencing, warnings.catch_warnings(action="ignore"):
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            yield
        finally:
            optuna.logging.set_verbosity(verbosity)


def _pairs(point: Point) -> Iterator[Any]:
    """Of its values, each with itself too."""
    return combinations_with_replacement(point, 2)


def _tried_pairs(taken: Collection[Point]) -> Counter[Any]:
    return Counter(pair for point in taken for pair in _pairs(point))


class Sampler:
    """Goes through a small space. In a large one it first spreads out, and then closes in.

    Optuna's estimator finds good regions, but can step over a narrow optimum. So it takes turns
    with single steps from the best point.

    A choice depends only on the trials so far, so a search can go on in another process.
    """

    def __init__(
        self, space: Space, axes: Axes, trials: int | None, has_deadline: bool, seed: int
    ) -> None:
        self._space, self._axes, self._seed = space, axes, seed
        self.default = space.default(axes)
        self._opening = min(_OPENING_TRIALS, _OPENING_SHARE * (trials or math.inf))
        most = None if trials is None and not has_deadline else max(trials or 0, _SMALL)
        points = list(islice(space.points(axes), None if most is None else most + 1))
        self._listed: list[Point] | None = None
        if most is None or len(points) <= most:
            self._listed = list(dict.fromkeys([self.default, *points]))
            if has_deadline or len(self._listed) > (trials or math.inf):
                # The search may stop early, and the first points differ in the last parameter only.
                random.Random(seed).shuffle(self._listed)
        else:
            purpose = f"Searching among more than {most} candidates"
            self._optuna = require("optuna", extra="tune", purpose=purpose)
        self._ladders = {
            name: space.in_order(name, labels) if space.is_numeric(name) else None
            for name, labels in axes.items()
        }
        """Numbers that are neighbours tend to be alike in speed."""

    @property
    def size(self) -> int | None:
        """The number of candidates, if they were counted."""
        return None if self._listed is None else len(self._listed)

    def any_untried(self, taken: Collection[Point]) -> Point | None:
        points = self._space.points(self._axes) if self._listed is None else self._listed
        return next((point for point in points if point not in taken), None)

    def choose(self, times: Mapping[Point, float], taken: Collection[Point]) -> Point | None:
        """`times` is infinite for a candidate that failed. None means that all are taken."""
        if self.default not in taken:
            return self.default
        if self._listed is not None:
            return self.any_untried(taken)
        generator = random.Random(f"{self._seed} {len(taken)}")
        if len(taken) < self._opening:
            point = self._most_novel(taken, generator)
        elif len(taken) % _ESTIMATOR_TURN:
            point = self._beside_the_best(times, taken, generator)
        else:
            point = None
        return point or self._estimate(times, taken, generator) or self.any_untried(taken)

    def _is_open(self, point: Point, taken: Collection[Point]) -> bool:
        return point not in taken and self._space.allows(point)

    def _most_novel(self, taken: Collection[Point], generator: random.Random) -> Point | None:
        """Of some random points, the one whose values and pairs of values were tried least."""
        seen = _tried_pairs(taken)
        drawn = (
            tuple((name, generator.choice(labels)) for name, labels in self._axes.items())
            for _ in range(_DRAWS)
        )
        return min(
            (point for point in drawn if self._is_open(point, taken)),
            key=lambda point: sum(seen[pair] for pair in _pairs(point)),
            default=None,
        )

    def _beside_the_best(
        self, times: Mapping[Point, float], taken: Collection[Point], generator: random.Random
    ) -> Point | None:
        """A step in one parameter from the fastest point that has such a step left.

        On a plateau, noise would decide which that is. So any that is about as fast will do, and
        the step is the one with the most values and pairs of values that were never tried.
        """
        steps: list[Point] = []
        slowest = math.inf
        for start in sorted(times, key=times.__getitem__):
            if times[start] > slowest:
                break
            steps += (point for point in self._neighbours(start) if self._is_open(point, taken))
            if steps:
                slowest = min(slowest, NOISE * times[start])
        seen = _tried_pairs(taken)
        generator.shuffle(steps)
        return min(steps, key=lambda p: sum(pair in seen for pair in _pairs(p)), default=None)

    def _neighbours(self, point: Point) -> Iterator[Point]:
        for name, label in point:
            near = self._axes[name]
            if (ladder := self._ladders[name]) is not None and label in ladder:
                rung = ladder.index(label)
                near = ladder[max(rung - 1, 0) : rung + 2]
            yield from (tuple({**dict(point), name: n}.items()) for n in near if n != label)

    def _estimate(
        self, times: Mapping[Point, float], taken: Collection[Point], generator: random.Random
    ) -> Point | None:
        with _quiet(self._optuna):
            suggestion = self._suggest(times, generator.getrandbits(31))
        # The estimator likes to repeat its best point, and knows nothing of the constraints.
        for length in range(_LONGEST_WALK):
            for _ in range(_WALKS if length else 1):
                point = suggestion
                for _ in range(length):
                    point = generator.choice(list(self._neighbours(point)))
                if self._is_open(point, taken):
                    return point
        return None

    def _suggest(self, times: Mapping[Point, float], seed: int) -> Point:
        optuna = self._optuna
        kinds = {
            name: optuna.distributions.CategoricalDistribution(self._axes[name])
            if ladder is None
            else optuna.distributions.IntDistribution(0, len(ladder) - 1)
            for name, ladder in self._ladders.items()
        }
        history = [
            optuna.trial.create_trial(params=self._encode(point), distributions=kinds, value=time)
            for point, time in times.items()
            if all(label in self._axes[name] for name, label in point)
        ]
        estimator = optuna.samplers.TPESampler(n_startup_trials=1, multivariate=True, seed=seed)
        study = optuna.create_study(sampler=estimator)
        study.add_trials(history)
        chosen = study.ask(kinds).params
        return tuple(
            (name, chosen[name] if ladder is None else ladder[chosen[name]])
            for name, ladder in self._ladders.items()
        )

    def _encode(self, point: Point) -> dict[str, Any]:
        return {
            name: label if (ladder := self._ladders[name]) is None else ladder.index(label)
            for name, label in point
        }
