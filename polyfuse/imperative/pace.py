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

    def while_brief(self, items: Iterator[Any], ended: list[bool]) -> Iterator[Any]:
        """The items, until one takes long. `ended` stays empty if the loop over them is left."""
        began = perf_counter()
        for item in items:
            yield item
            if (now := perf_counter()) - began > _BRIEF:
                self.prefers_python = False
                break
            began = now
        ended.append(True)
