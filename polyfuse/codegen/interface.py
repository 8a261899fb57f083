"""What a call tells the generator, and what the generator hands to the runtime."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polyfuse.ir.expressions import Expr
from polyfuse.target import Strided

NARROW_LIMIT = 1 << 28
"""Without wide indices, sizes, strides and offsets stay below this, so that small sums fit."""


@dataclass(frozen=True)
class Signature:
    """Everything about a call that changes the code."""

    dtypes: Mapping[str, Any] = field(default_factory=dict)
    """A `numpy.dtype` per argument, or bool, int, float or complex for a Python scalar."""
    layouts: Mapping[str, Strided] = field(default_factory=dict)
    """The arrays that don't have their declared strides and offset 0."""
    wide_indices: bool = True
    check_bounds: bool = True
    dry_run: bool = False
    """Make the bounds checks, but write no argument."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """Those that are compiled in. The code serves no others."""


@dataclass(frozen=True)
class DeviceParameter:
    """One parameter of a device function."""

    kind: str
    """"array", "offset" or "stride" of an argument; "scalar", an argument or a host loop's iname;
    "scratch", a buffer; "status", the int32 buffer in which a failed check leaves its number, from
    1; "groups", the launch's logical group count along an axis; or "work_queues", null or the fresh
    counters of `work_stealing.py`, from which a persistent launch's groups take their work."""
    name: str = ""
    dtype: np.dtype[Any] | None = None
    """The type in which a value is passed. None for a buffer."""
    axis: int = 0


@dataclass(frozen=True)
class Launch:
    """A device function and its grid, in terms of the sizes and the host loops' inames."""

    function: str
    parameters: tuple[DeviceParameter, ...]
    groups: tuple[Expr, ...]
    group_size: tuple[Expr, ...]
    persistent: bool = False
    """The function shares the logical groups out among however many groups are started, on one
    axis, with one work-item each."""
    work: Expr = 1
    """A rough count of the statement instances, to choose how many groups to start."""


@dataclass(frozen=True)
class HostLoop:
    """A sequential loop around launches. It includes `last`."""

    iname: str
    first: Expr
    last: Expr
    body: tuple[Launch | HostLoop, ...]


def launches_in(schedule: Iterable[Launch | HostLoop]) -> Iterator[Launch]:
    for item in schedule:
        yield from launches_in(item.body) if isinstance(item, HostLoop) else (item,)


@dataclass(frozen=True)
class Scratch:
    """A temporary in global memory."""

    name: str
    dtype: np.dtype[Any]
    elements: Expr
    per_started_group: bool = False
    """Each started group of a persistent launch needs that many elements."""


@dataclass(frozen=True)
class Generated:
    source: str
    schedule: tuple[Launch | HostLoop, ...]
    dtypes: Mapping[str, np.dtype[Any]]
    """The type of each argument, inferred outputs included."""
    scratch: tuple[Scratch, ...] = ()
    checks: tuple[str, ...] = ()
    """The message of each run-time bounds check."""
    allows_dry_run: bool = True
    """False if a checked index depends on an argument that the kernel writes."""
    narrowed: Mapping[str, np.dtype[Any]] = field(default_factory=dict)
    """Python integer arguments that must fit a narrower type."""
    build_options: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """Whatever came out slower than the schedule asked for, such as a scalar `vec` loop."""
