"""What code is generated for, and what the generator hands to the runtime."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polyfuse.errors import DeviceError, unknown_name
from polyfuse.kernel.expressions import Expr

NARROW_LIMIT = 1 << 28
"""Without wide indices, sizes, strides and offsets stay below this, so that small sums fit."""
MAX_SIDE_GROUPS = 65_535
"""The most groups that a GPU is sure to start along axis 1 or 2."""
LANGUAGES = ("opencl", "cuda")

_TYPICAL = {
    "cpu": {"vector_bytes": 32, "cores": 1, "cache_bytes": 1 << 20},
    "gpu": {"vector_bytes": 16, "cores": 64, "cache_bytes": 32 << 10},
}


@dataclass(frozen=True)
class Target:
    """A device's properties. One can be written down without owning the device.

    A property that is left at 0 takes the value that is typical of the kind.
    """

    kind: str = "cpu"
    """"cpu" or "gpu"."""
    vector_bytes: int = 0
    cores: int = 0
    """On a GPU, its multiprocessors or compute units."""
    cache_bytes: int = 0
    """The cache that a core has to itself."""
    max_group_size: int = 256
    local_memory_bytes: int = 32 << 10
    has_float64: bool = True
    language: str = "opencl"
    """"opencl" or, on a GPU, "cuda"."""
    shared_cache_bytes: int = 32 << 20
    """The last level of cache."""
    vector_registers: int = 16
    """How many a CPU's core has."""

    def __post_init__(self) -> None:
        if self.kind not in _TYPICAL:
            raise DeviceError(unknown_name("kind of target", self.kind, _TYPICAL))
        if self.language not in LANGUAGES:
            raise DeviceError(unknown_name("language", self.language, LANGUAGES))
        if self.language == "cuda" and self.kind != "gpu":
            raise DeviceError('CUDA is for targets with kind="gpu".')
        for name, typical in _TYPICAL[self.kind].items():
            object.__setattr__(self, name, getattr(self, name) or typical)

    @property
    def array_alignment(self) -> int:
        """Arrays in local and private memory start at multiples of this many bytes."""
        return max(self.vector_bytes, 16)


NAMED_TARGETS = {
    "cpu": Target(),
    "gpu": Target("gpu"),
    # An H100. Every CUDA device allows such groups, and that much static shared memory.
    "cuda": Target(
        "gpu",
        cores=132,
        cache_bytes=256 << 10,
        max_group_size=1024,
        local_memory_bytes=48 << 10,
        language="cuda",
    ),
}


@dataclass(frozen=True)
class Strided:
    """A layout whose offset and strides, in elements, are run-time arguments."""

    unit_axis: int | None = None
    """The axis whose stride is known to be 1."""


@dataclass(frozen=True)
class Signature:
    """Everything about a call that changes the code."""

    dtypes: Mapping[str, Any] = field(default_factory=dict)
    """A `numpy.dtype` per argument, or bool, int, float or complex for a Python scalar."""
    layouts: Mapping[str, Strided] = field(default_factory=dict)
    """The arrays that don't have their declared strides and offset 0."""
    wide_indices: bool = True
    check_bounds: bool = True
    rehearsal: bool = False
    """Make the bounds checks, but write no argument."""


@dataclass(frozen=True)
class Parameter:
    """One parameter of a device function."""

    kind: str
    """"array", "offset" or "stride" of an argument; "scalar", an argument or a host loop's iname;
    "scratch", a buffer; "status", the int32 buffer in which a failed check leaves its number, from
    1; "groups", the launch's logical group count along an axis; or "tickets", null or the fresh
    counters of `tickets.py`, with which a persistent launch's started groups draw their work."""
    name: str = ""
    dtype: np.dtype[Any] | None = None
    """The type in which a value is passed. None for a buffer."""
    axis: int = 0


@dataclass(frozen=True)
class Launch:
    """A device function and its grid, in terms of the sizes and the host loops' inames."""

    function: str
    parameters: tuple[Parameter, ...]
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
    can_rehearse: bool = True
    """False if a checked index depends on an argument that the kernel writes."""
    narrowed: Mapping[str, np.dtype[Any]] = field(default_factory=dict)
    """Python integer arguments that must fit a narrower type."""
    build_options: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """Whatever came out slower than the schedule asked for, such as a scalar `vec` loop."""
