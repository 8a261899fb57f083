"""The stages of a trial, as one worker goes through them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from polyfuse.program.winners.records import Point, Trial, spell
from polyfuse.testing.timing import Timing
from polyfuse.tune.machines import MachineLock
from polyfuse.tune.pools import Worker
from polyfuse.tune.worker import Failure

# A candidate may be as slow as the reference, and a check may have to run that again.
_REFERENCE_RUNS = 8
_STAGES = {
    "generate": "the recipe or the code generator",
    "check": "the build or the first run",
    "time": "the timing",
    "time_in_turns": "the remeasurement",
    "steps": "the replay of its steps",
}


class SearchState(Protocol):
    """See `Search`."""

    def earlier_with(self, point: Point, code: str) -> Point | None: ...

    def best_seconds(self) -> float: ...

    def baseline(self) -> tuple[Point, float] | None: ...

    def record(self, point: Point, trial: Trial) -> None: ...


class TrialRunner:
    """Its methods take the machine's lock, so no waiting counts against a candidate's time."""

    def __init__(self, worker: Worker, machine: MachineLock, trial_timeout: float) -> None:
        self._worker, self.machine, self._trial_timeout = worker, machine, trial_timeout
        self._usable: dict[Point, bool] = {}
        """Whether a candidate that was checked on this worker passed."""

    def _call(self, stage: str, *arguments: Any, timeouts: int = 1) -> Any:
        limit, reference_seconds = self._trial_timeout, self._worker.call("run_reference")
        if stage in ("check", "time", "time_in_turns"):
            limit += _REFERENCE_RUNS * reference_seconds
        try:
            return self._worker.call(stage, *arguments, limit=timeouts * limit)
        except Failure as failure:
            status, detail = failure.args
            if status in ("crashed", "hung"):
                raise Failure(status, f"In {_STAGES[stage]}: {detail}") from None
            raise

    def run_trial(self, point: Point, search: SearchState) -> None:
        code = None
        try:
            with self.machine.shared():
                code = self._call("generate", point)
            if (earlier := search.earlier_with(point, code)) is not None:
                raise Failure("duplicate", f"It has the code of {spell(earlier)}.")
            with self.machine.shared():
                self._call("check", point)
                self._usable[point] = True
                self._if_usable(search.baseline())
            with self.machine.alone():
                # Another worker may have ended the very first trial meanwhile.
                baseline = self._if_usable(search.baseline())
                timing, is_slow = self._call("time", point, search.best_seconds(), baseline)
                search.record(point, _timed("slow" if is_slow else "ok", timing, code))
        except Failure as failure:
            with self.machine.shared():
                search.record(point, self.failed(failure, code))

    def _if_usable(self, baseline: tuple[Point, float] | None) -> tuple[Point, float] | None:
        if baseline is not None and baseline[0] not in self._usable:
            self._usable[baseline[0]] = False
            with suppress(Failure):
                self._call("check", baseline[0])
                self._usable[baseline[0]] = True
        return baseline if baseline is not None and self._usable[baseline[0]] else None

    def failed(self, failure: Failure, code: str | None) -> Trial:
        status, detail = failure.args
        limit = self._trial_timeout if status == "hung" else None
        text = detail.encode(errors="backslashreplace").decode()
        return Trial(status, text, code=code, time_limit=limit)

    def check(self, point: Point | None) -> None:
        with self.machine.shared():
            self._call("check", point)

    def time_in_turns(
        self, points: Sequence[Point | None], fewest_rounds: int, seconds_each: float
    ) -> list[Timing]:
        with self.machine.alone():
            return self._call(
                "time_in_turns", points, fewest_rounds, seconds_each, timeouts=4 * len(points)
            )

    def steps(self, point: Point) -> Any:
        with self.machine.shared():
            return self._call("steps", point)


def _timed(status: str, timing: Timing, code: str) -> Trial:
    spread = None
    if len(timing.samples) > 1:
        low, high = timing.quartiles
        spread = (high - low) / timing.median
    return Trial(status, "", timing.median, spread, len(timing.samples), code=code)
