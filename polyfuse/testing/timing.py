"""Timing of calls, after a warm-up, with the spread."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter

from polyfuse.formatting import format_seconds

_MIN_RUNS, _MAX_RUNS = 3, 1000


@dataclass(frozen=True)
class Timing:
    """The seconds that each timed call took."""

    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def quartiles(self) -> tuple[float, float]:
        """The middle half of the calls took between these two times."""
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return low, high

    def __repr__(self) -> str:
        return f"<Timing of {len(self.samples)} calls, median {format_seconds(self.median)}>"

    def __str__(self) -> str:
        low, high = map(format_seconds, self.quartiles)
        return (
            f"{format_seconds(self.median)} (quartiles {low} to {high}, {len(self.samples)} calls)"
        )


def time_calls(
    call: Callable[[], object],
    *,
    seconds: float = 0.2,
    prepare: Callable[[], object] | None = None,
    clock: Callable[[], float] = perf_counter,
    stopwatch: Callable[[Callable[[], object]], float] | None = None,
) -> Timing:
    """Time `call` for about `seconds`, and at least three times. It must wait for its own work.

    A first call, which may compile, is not counted. Nor is `prepare`, which runs before each call.
    A `stopwatch`, such as a device's `seconds_of`, makes the call and tells its time.
    """

    def sample() -> float:
        if prepare is not None:
            prepare()
        if stopwatch is not None:
            return stopwatch(call)
        start = clock()
        call()
        return clock() - start

    sample()
    return Timing(tuple(sample() for _ in rounds(seconds, _MIN_RUNS, _MAX_RUNS, clock)))


def rounds(
    seconds: float, fewest: int, most: int, clock: Callable[[], float] = perf_counter
) -> Iterator[int]:
    """The rounds of a timing loop: the fewest, and then more until the time is up."""
    deadline = clock() + seconds
    for count in range(most):
        if count >= fewest and clock() >= deadline:
            return
        yield count
