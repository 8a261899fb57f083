"""What a search may spend."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from time import monotonic
from typing import Any

from polyfuse.errors import TuningError

_TRIAL_TIMEOUT, _LEAST_TRIAL_TIMEOUT = 60.0, 10.0


@dataclass(frozen=True)
class Budget:
    trials: int | None
    deadline: float | None
    """By `time.monotonic`."""
    trial_timeout: float

    @staticmethod
    def of(trials: int | None, timeout: Any, trial_timeout: Any) -> Budget:
        for name, value in (("timeout", timeout), ("trial_timeout", trial_timeout)):
            if value is not None and not (isinstance(value, Real) and float(value) > 0):
                raise TuningError(f"{name} must be a positive number of seconds, not {value!r}.")
        if trial_timeout is None:
            # One candidate that hangs should not use up a short search.
            trial_timeout = min(
                _TRIAL_TIMEOUT, max(_LEAST_TRIAL_TIMEOUT, (timeout or math.inf) / 4)
            )
        deadline = None if timeout is None else monotonic() + float(timeout)
        return Budget(trials and int(trials), deadline, float(trial_timeout))
