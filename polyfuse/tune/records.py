"""What a search may spend, what it is filed under, and what it leaves behind."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from polyfuse.analysis.sizes import describe
from polyfuse.runtime.backend import Device

Point: TypeAlias = tuple[tuple[str, str], ...]
"""A candidate: the name of each parameter with its value as text, sorted by name."""

TIMED = ("ok", "slow")
DROPPED = ("duplicate", "illegal", "over limit")
FAILED = ("error", "wrong", "crashed", "hung")
STATUSES = (*TIMED, *DROPPED, *FAILED)

# Two equally fast kernels differ by less than this when they are timed in turns.
_NOISE = 1.05


def spell(point: Point) -> str:
    return ", ".join(f"{name}={label}" for name, label in point)


@dataclass(frozen=True)
class Budget:
    trials: int | None
    deadline: float | None
    """By `time.monotonic`."""
    trial_timeout: float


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
        return automatic is not None and self.seconds > _NOISE * automatic

    def __str__(self) -> str:
        return f"{self.key.recipe}({spell(self.point)})"
