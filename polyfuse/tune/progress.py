"""The progress bar."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from polyfuse.formatting import format_seconds
from polyfuse.program.winners.records import FAILED
from polyfuse.tune.search import Search

# Redrawing takes a core from the candidate that is being timed, so it is rare.
_STYLE = {"unit": "trial", "leave": False, "mininterval": 1, "miniters": 0, "smoothing": 0}


class Progress:
    """With `shown=None` it appears in a terminal or a notebook, and stays out of logs."""

    def __init__(self, title: str, shown: bool | None) -> None:
        is_watched = "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()
        self._title, self._is_shown = title, is_watched if shown is None else shown
        self._bar: Any = None
        if self._is_shown:
            # Without ipywidgets, it warns that a notebook gets the bar as text.
            with warnings.catch_warnings(action="ignore"):
                from tqdm.auto import tqdm
            self._new_bar = tqdm

    def show(self, searches: Sequence[Search]) -> None:
        if not self._is_shown or all(search.was_stored for search in searches):
            return
        trials = [trial for search in searches for trial in search.snapshot().values()]
        if self._bar is None:
            self._bar = self._new_bar(desc=self._title, initial=len(trials), **_STYLE)
        sizes = [search.size for search in searches]
        total = None if None in sizes else max(sum(filter(None, sizes)), len(trials))
        if total != self._bar.total:
            self._bar.reset(total)
            self._bar.initial = self._bar.n = self._bar.last_print_n = len(trials)
        best, failed = searches[0].best_seconds(), sum(t.status in FAILED for t in trials)
        remarks = {
            f"best {format_seconds(best)}": best < math.inf and len(searches) == 1,
            f"{failed} failed": failed,
            "timing the finalists": any(search.is_deciding for search in searches),
        }
        text = ", ".join(remark for remark, holds in remarks.items() if holds)
        self._bar.set_postfix_str(text, refresh=text != (self._bar.postfix or ""))
        self._bar.update(len(trials) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
