"""Whether some code is so brief that Python runs it sooner than a segment can be entered."""

from __future__ import annotations

from collections.abc import Iterator
from time import perf_counter
from typing import Any

_BRIEF = 20e-6
"""The seconds of a run that is mostly the driver's own work."""
_TRIALS = 4


class Pace:
    def __init__(self) -> None:
        self._brief_runs, self.prefers_python = 0, False

    def note(self, began: float, *, is_exact: bool) -> None:
        """After a run through segments. The clock may choose only if both give the same bits."""
        is_brief = is_exact and perf_counter() - began < _BRIEF
        self._brief_runs = (self._brief_runs + 1) * is_brief
        self.prefers_python = self._brief_runs >= _TRIALS

    def note_python(self, began: float) -> None:
        self.prefers_python = perf_counter() - began < _BRIEF


class BriefItems:
    """A loop's items, until one takes long."""

    def __init__(self, items: Iterator[Any], pace: Pace) -> None:
        self._items, self._pace = items, pace
        self.was_left = True
        """Whether the loop over them ended by a `break` or a `return`."""

    def __iter__(self) -> Iterator[Any]:
        began = perf_counter()
        for item in self._items:
            yield item
            if (now := perf_counter()) - began > _BRIEF:
                self._pace.prefers_python = False
                break
            began = now
        self.was_left = False
