"""The search on one kind of device. Any number of workers' threads draw their work from it."""

from __future__ import annotations

import math
import threading
from collections import Counter
from time import monotonic

from polyfuse.program.winners.records import Key, Point, Trial
from polyfuse.program.winners.store import TuningDatabase
from polyfuse.tune.budget import Budget
from polyfuse.tune.processes import WorkerLost
from polyfuse.tune.remeasure import remeasure
from polyfuse.tune.sampling import Sampler
from polyfuse.tune.trials import TrialRunner
from polyfuse.tune.worker import DeviceInfo, Job

_SLOWEST_BASELINE = 2.5
_MOST_WORKERS_LOST = 2
"""With one candidate, before it is taken for the cause."""


class Search:
    def __init__(
        self, job: Job, key: Key, device_info: DeviceInfo, budget: Budget, store: TuningDatabase
    ) -> None:
        self._job, self._budget, self._store = job, budget, store
        self.key, self.target, space = key, device_info.target, job.space
        self.trials = {point: trial for point, trial in store.trials(key).items() if point in space}
        # A candidate that hung gets another chance if it is now allowed more time.
        limits = {point: trial.time_limit or math.inf for point, trial in self.trials.items()}
        self._retries = [point for point in limits if limits[point] < budget.trial_timeout]
        self._retries += [point for point in self.trials if space.needs_trial(point, self.trials)]
        for point in self._retries:
            del self.trials[point]
        self.winner, self.warnings = store.winner(key), list[str]()
        if self.winner is not None and self.winner.point not in space:
            self.winner = None
        self.is_done = self.was_stored = self._is_settled()
        self._changed = threading.Condition()
        self._running: dict[Point, str | None] = {}
        """The candidates in flight, with their code once that is known."""
        self._losses: Counter[Point] = Counter()
        self._sampler: Sampler | None = None
        self._is_exhausted = self.is_deciding = self._is_stopped = False

    def _is_settled(self) -> bool:
        winner = self.winner
        if winner is None or self._retries or winner.trials < len(self.trials):
            return False
        space, done = self._job.space, len(self.trials) or winner.trials
        is_spent = done >= (self._budget.trials or math.inf)
        is_complete = is_spent or space.is_searched(winner, self.trials)
        return is_complete and space.has_default_of(winner, self.trials)

    @property
    def size(self) -> int | None:
        """How many trials there will be, if that is known."""
        bounds = [self._budget.trials, self._sampler.size if self._sampler else None]
        return min(filter(None, bounds), default=None)

    def snapshot(self) -> dict[Point, Trial]:
        return self.trials.copy()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()

    def serve(self, runner: TrialRunner) -> None:
        """Work until the search is done. Whoever finds no trial left picks the winner."""
        while True:
            with self._changed:
                self._changed.wait_for(self._has_news)
                if self.is_done or self._is_stopped:
                    return
                self.is_deciding = is_final = not self._has_candidates()
            if is_final:
                self._decide(runner)
                continue
            # Choosing takes a core too.
            with runner.machine.shared(), self._changed:
                point = self._take()
            if point is not None:
                self._try(point, runner)

    def _has_news(self) -> bool:
        is_idle = not (self._running or self.is_deciding)
        can_take = not self.is_deciding and self._has_candidates()
        return self.is_done or self._is_stopped or is_idle or can_take

    def _has_candidates(self) -> bool:
        budget, count = self._budget, len(self.trials) + len(self._running)
        if count and budget.deadline is not None and monotonic() > budget.deadline:
            return False
        return bool(self._retries) or not (
            self._is_exhausted or count >= (budget.trials or math.inf)
        )

    def _plan(self) -> Sampler:
        if self._sampler is None:
            job, budget = self._job, self._budget
            axes = job.space.axes(job.problem.kernel, self.target)
            has_deadline = budget.deadline is not None
            self._sampler = Sampler(job.space, axes, budget.trials, has_deadline, job.seed)
            # A database that can't be written should show before any time is spent.
            self._store.save(self.key, {})
        return self._sampler

    def _take(self) -> Point | None:
        if self.is_deciding or self.is_done or not self._has_candidates():
            return None
        if self._retries:
            point: Point | None = self._retries.pop()
        else:
            by_code = {t.code: t.seconds for t in self.trials.values() if t.seconds is not None}
            times = {point: by_code.get(t.code, math.inf) for point, t in self.trials.items()}
            point = self._plan().choose(times, {*self.trials, *self._running})
        if point is None:
            self._is_exhausted = True
            self._changed.notify_all()
        else:
            self._running[point] = None
        return point

    def _try(self, point: Point, runner: TrialRunner) -> None:
        try:
            runner.run_trial(point, self)
        except WorkerLost:
            self._losses[point] += 1
            if self._losses[point] >= _MOST_WORKERS_LOST and not self._is_stopped:
                detail = f"{_MOST_WORKERS_LOST} workers were lost while they had it."
                self.record(point, Trial("crashed", detail))
            raise
        finally:
            with self._changed:
                if point in self._running:
                    del self._running[point]
                    self._retries.append(point)
                    self._changed.notify_all()

    def earlier_with(self, point: Point, code: str) -> Point | None:
        """The candidate that has this code already. If none has, `point` now does."""
        is_default = self._job.space.is_default
        with self._changed:
            # The default must not be the one that is dropped.
            self._changed.wait_for(
                lambda: (
                    is_default(point)
                    or all(known or not is_default(p) for p, known in self._running.items())
                )
            )
            owners = {t.code: p for p, t in self.trials.items() if t.status != "duplicate"}
            owners |= {known: other for other, known in self._running.items()}
            if code in owners and not is_default(point):
                return owners[code]
            self._running[point] = code
            self._changed.notify_all()
            return None

    def best_seconds(self) -> float:
        return min((t.seconds for t in self.snapshot().values() if t.seconds), default=math.inf)

    def baseline(self) -> tuple[Point, float] | None:
        """The first candidate that is not much slower than the best, so that it seldom changes."""
        slowest = _SLOWEST_BASELINE * self.best_seconds()
        timed = ((p, t.seconds) for p, t in self.snapshot().items() if t.seconds is not None)
        return next((pair for pair in timed if pair[1] <= slowest), None)

    def record(self, point: Point, trial: Trial) -> None:
        self._store.save(self.key, {point: trial})
        with self._changed:
            self.trials[point] = trial
            del self._running[point]
            self._changed.notify_all()

    def _decide(self, runner: TrialRunner) -> None:
        try:
            final = remeasure(self._job.space, self.snapshot(), runner)
            trials = self.trials | final.trials
            winner = None
            if final.point is not None:
                is_exhaustive = self._plan().any_untried(trials) is None
                winner = final.winner(self.key, len(trials), is_exhaustive)
            self._store.save(self.key, final.trials, winner)
            self.trials, self.winner, self.is_done = trials, winner, True
            self.warnings += final.warnings
        finally:
            with self._changed:
                self.is_deciding = False
                self._changed.notify_all()
