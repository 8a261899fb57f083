"""What `tune` returns."""

from __future__ import annotations

import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from textwrap import shorten
from typing import Any

from polyfuse.display.markup import Html, HtmlView, text_table
from polyfuse.errors import PolyfuseError
from polyfuse.formatting import format_seconds
from polyfuse.ir.kernel import Kernel
from polyfuse.program.winners.lookup import as_winner, why_unused
from polyfuse.program.winners.records import STATUSES, Point, Trial, called
from polyfuse.program.winners.replaying import replay_winner
from polyfuse.tune.remeasure import ranking
from polyfuse.tune.search import Search
from polyfuse.tune.views import result_html, search_figure
from polyfuse.tune.worker import Job

_SHOWN_TRIALS = 10
_SHOWN_DETAIL = 100


class TuningResult(HtmlView):
    """The outcome of a search on one kind of device."""

    def __init__(self, job: Job, search: Search, others: tuple[TuningResult, ...] = ()) -> None:
        self._problem, self._space, self._target = job.problem, job.space, search.target
        self._key, self._trials = search.key, search.snapshot()
        self._winner = winner = search.winner if search.is_done or not self._trials else None
        self._point = winner.point if winner else ranking(self._trials)[0]
        self._defaults = [t.seconds for p, t in self._trials.items() if self._space.is_default(p)]

        self.values: dict[str, Any] = self._space.values(self._point)
        """The winning value of each parameter."""
        self.seconds: float = winner.seconds if winner else search.best_seconds()
        """The winner's time per call."""
        self.default_seconds = (
            winner.default_seconds if winner else next(iter(self._defaults), None)
        )
        """The time with the default values, or None if those don't work."""
        self.trials: tuple[Trial, ...] = tuple(
            replace(trial, values=self._space.values(point))
            for point, trial in self._trials.items()
        )
        """Every candidate, in the order in which they ended."""
        self.is_final = winner is not None
        """False after Ctrl-C: the best so far was not measured again, and is not stored."""
        self.device = search.key.device
        self.others = others
        """The results on a cluster's other kinds of device."""

    @cached_property
    def best(self) -> Kernel:
        """The winning kernel."""
        problem, winner = self._problem, self._winner
        if winner is not None and winner.steps is not None:
            # Unlike the recipe, the steps can't give another kernel than the one that was timed.
            with suppress(PolyfuseError):
                return as_winner(replay_winner(problem.kernel, winner.steps, problem.sizes), winner)
        return self._space.apply(problem.kernel, self._target, self._point)

    @property
    def changes_the_schedule(self) -> bool:
        """Whether `jit` now runs something else than it would have."""
        winner = self._winner
        is_usual = self._space.starts_from_rules and self._space.is_default(self._point)
        return (
            winner is not None
            and not why_unused(winner)
            and (not is_usual or bool(winner.automatic_seconds))
        )

    def table(self, rows: int | None = None) -> str:
        """The trials as text, best first."""
        header, cells = self._header(), [self._cells(point) for point in self._ranked()[:rows]]
        for row in cells:
            row[-1] = shorten(row[-1], _SHOWN_DETAIL, placeholder=" ...") if rows else row[-1]
        return text_table(header, cells)

    def plot(self) -> Any:
        """The course of the search, and the times by each parameter, as a matplotlib figure."""
        tried = {name: {dict(p)[name] for p in self._trials} for name, _ in self._point}
        axes = {name: self._space.in_order(name, labels) for name, labels in tried.items()}
        # The other points are first times too, and the machine's speed may have drifted since.
        usual = next(iter(self._defaults), self.default_seconds)
        return search_figure(self._trials, axes, self._point, usual)

    def summary(self) -> list[str]:
        """The outcome in sentences, the answer first."""
        default, key = self.default_seconds, self._key
        title = "Winner" if self.is_final else "Best so far"
        outcome = f"{title}: {called(key.recipe, self._point)}, {format_seconds(self.seconds)}"
        if self._space.is_default(self._point):
            outcome += ". That is the default."
        elif default is not None:
            speedup = default / self.seconds
            outcome += f", {speedup:.2f}x the speed of the default ({format_seconds(default)})."
        counts = Counter(trial.status for trial in self.trials)
        tally = ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status])
        lines = [outcome, f"For {key}."]
        lines.append(f"Trials: {tally}." if tally else "The winner was imported, without trials.")
        lines += self._why_not_the_fastest()
        if not self._point:
            lines.append("There was no parameter to search. A recipe can declare some.")
        if self._winner is None:
            lines.append("The search did not end. The same call goes on from here.")
        elif reason := why_unused(self._winner):
            lines.append(f"pf.jit keeps its own schedule: {reason}.")
        return lines + [f"On {other.device}: {other.summary()[0]}" for other in self.others]

    def _why_not_the_fastest(self) -> list[str]:
        own = self._trials.get(self._point)
        if own is None or own.seconds is None or own.final_seconds is None:
            return []
        others = self._trials.values()
        if any(t.final_seconds and t.final_seconds < own.final_seconds for t in others):
            return [
                "Some final times are lower, but a candidate wins only if it is over 1% faster, "
                "in more rounds than noise would explain."
            ]
        if any(t.seconds and t.seconds < own.seconds for t in others):
            return ["Some medians are lower, but the final times decide: first timings are noisy."]
        return []

    def _ranked(self) -> list[Point]:
        def rank(point: Point) -> tuple[Any, ...]:
            trial = self._trials[point]
            times = trial.final_seconds or math.inf, trial.seconds or math.inf
            return point != self._point, *times, -STATUSES.index(trial.status)

        return sorted(self._trials, key=rank)

    def _header(self) -> list[str]:
        names = list(dict(self._point))
        if len({name.rpartition(".")[0] for name in names}) == 1:
            names = [name.rpartition(".")[2] for name in names]
        return [*names, "status", "median", "spread", "calls", "final", "note"]

    def _cells(self, point: Point) -> list[str]:
        trial = self._trials[point]
        roles = {"best": point == self._point, "default": self._space.is_default(point)}
        role = ", ".join(name for name, holds in roles.items() if holds)
        return [
            *dict(point).values(),
            trial.status,
            "" if trial.seconds is None else format_seconds(trial.seconds),
            "" if trial.spread is None else f"{trial.spread:.0%}",
            str(trial.calls or ""),
            "" if trial.final_seconds is None else format_seconds(trial.final_seconds),
            ": ".join(filter(None, [role, trial.detail])),
        ]

    def __str__(self) -> str:
        lines = self.summary()
        if self.trials:
            lines += ["", self.table(_SHOWN_TRIALS)]
        if (hidden := len(self.trials) - _SHOWN_TRIALS) > 0:
            lines.append(f"and {hidden} more")
        return "\n".join(lines)

    def content(self) -> Html:
        rows = [self._cells(point) for point in self._ranked()]
        return result_html(self.summary(), self._header(), rows, _SHOWN_TRIALS, self.plot)
