"""What a search is filed under, and what it leaves behind."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from polyfuse.analysis.sizes import describe
from polyfuse.runtime.backend import Device

Point: TypeAlias = tuple[tuple[str, str], ...]
"""A candidate: the name of each parameter with its value as text, sorted by name."""

RULES = "rules"
"""What stands for the name of a recipe in a search of the built-in rules."""
TIMED = ("ok", "slow")
DROPPED = ("duplicate", "illegal", "over limit")
FAILED = ("error", "wrong", "crashed", "hung")
STATUSES = (*TIMED, *DROPPED, *FAILED)

# Two equally fast kernels differ by less than this when they are timed in turns.
NOISE = 1.05
_NEARBY = 2


def distance(ours: Mapping[str, int], theirs: Mapping[str, int]) -> float | None:
    """In doublings, summed over the sizes. None unless each is within a factor of two."""
    if ours.keys() != theirs.keys():
        return None
    pairs = [sorted((size, theirs[name])) for name, size in ours.items() if size != theirs[name]]
    if all(low > 0 and high <= _NEARBY * low for low, high in pairs):
        return sum(math.log2(high / low) for low, high in pairs)
    return None


def spell(point: Point) -> str:
    return ", ".join(f"{name}={label}" for name, label in point)


def called(recipe: str, point: Point) -> str:
    """Without the parameters that a built-in rule chooses itself."""
    given = tuple(pair for pair in point if recipe != RULES or pair[1] != "None")
    return f"{recipe}({spell(given)})"


@dataclass(frozen=True)
class Hardware:
    """Times are comparable only between devices for which this is equal."""

    device: str
    driver: str

    @staticmethod
    def of(device: Device) -> Hardware:
        driver = "; ".join(str(part) for part in device.identity if device.name not in str(part))
        return Hardware(f"{device.name}, {device.target.cores} compute units", driver)


@dataclass(frozen=True)
class Key:
    kernel: str
    kernel_digest: str
    sizes: Mapping[str, int]
    dtypes: Mapping[str, str]
    device: str
    driver: str
    recipe: str
    recipe_digest: str

    def __str__(self) -> str:
        dtypes = "/".join(sorted(set(self.dtypes.values())))
        return (
            f"{self.kernel} at {describe(self.sizes) or 'fixed sizes'}, {dtypes}, on {self.device}"
        )


@dataclass(frozen=True)
class Trial:
    """What became of one candidate."""

    values: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    status: str
    detail: str = ""
    seconds: float | None = None
    """The median time of a call."""
    spread: float | None = None
    """The distance between the quartiles, as a share of the median."""
    calls: int = 0
    final_seconds: float | None = None
    """A finalist's median time when it was measured again."""
    code: str | None = field(default=None, repr=False)
    """A digest of the generated code."""
    time_limit: float | None = field(default=None, repr=False)
    """The `trial_timeout` under which it hung."""


@dataclass(frozen=True)
class Winner:
    key: Key
    point: Point
    seconds: float
    default_seconds: float | None
    automatic_seconds: float | None
    """The time with the schedule that `jit` finds by itself."""
    trials: int
    exhaustive: bool
    steps: Any
    """The JSON document of the steps, or None if replaying them doesn't give the winner."""

    @property
    def loses_to_automatic(self) -> bool:
        automatic = self.automatic_seconds
        return automatic is not None and self.seconds > NOISE * automatic

    @property
    def beats_automatic(self) -> bool:
        """A search of the rules times `jit`'s own schedule only if that is not their default."""
        is_of_rules = self.key.recipe == RULES
        rival = self.automatic_seconds or (self.default_seconds if is_of_rules else None)
        return rival is None or self.seconds < rival

    def __str__(self) -> str:
        return called(self.key.recipe, self.point)
