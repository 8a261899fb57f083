"""What the runtime asks of a device. The host, OpenCL and CUDA each answer in their own way.

A buffer is whatever the device makes it. Work that is started returns the events that end it, for
later work to wait for. A device that keeps its work in order returns none.
"""

from __future__ import annotations

import ctypes
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from polyfuse.codegen.interface import Generated
from polyfuse.errors import DeviceError, KernelError, PolyfuseError, unknown_name
from polyfuse.ir.functions import ARITIES
from polyfuse.runtime.memory import Array
from polyfuse.target import Target

# Waking another core costs about as much as this many statement instances.
WORK_PER_GROUP = 1 << 15
# Several groups per core even out cores that are slowed by other work.
GROUPS_PER_CORE = 16
# PoCL hands a core many groups at once, so heavy ones can end up together. From this much work on,
# it pays to start one group per core and let them steal work: see work_stealing.py.
_WORK_FOR_STEALING = 1 << 20
_UNKNOWN_FUNCTION = re.compile(
    r"""(?:(?:declaration of|undeclared) function '|identifier ")(\w+)(?:'|" is undefined)"""
)


class Binary(Protocol):
    """Built code."""

    functions: Mapping[str, Any]

    def binary(self) -> bytes: ...


class PackedLaunch(Protocol):
    """One launch."""

    grid: tuple[int, ...]
    """The number of work-items along each axis."""
    group_size: tuple[int, ...]
    buffers: list[tuple[int, str]]
    """The position and the name of each parameter that is a buffer."""
    work_queues: tuple[int, bool] | None
    """The position of a persistent launch's counter, and whether it gets one or null."""
    ns: ctypes.c_int64
    """How long one core would take. A device may correct it."""

    @property
    def function(self) -> Any: ...


class Rows(NamedTuple):
    """`height` runs of `width` bytes, which start `pitch` bytes apart."""

    width: int
    height: int
    pitch: int


class Device(ABC):
    forked = False
    """Whether this process is a fork of one that had a device open, and so lacks its threads."""
    builds_apart = False
    """Whether its compiler is another process, so that `build` may run in a thread beside isl."""

    name: str
    target: Target
    max_allocation: int
    identity: tuple[Any, ...]
    """Whatever decides if a binary that was built elsewhere suits this device."""
    context: Any
    """The device can use the device arrays that have an equal one."""
    site: Hashable
    """Devices with equal ones can share a program."""
    errors: tuple[type[Exception], ...]
    """What the driver raises."""
    fallback: Callable[[], Device] | None = None
    """Opens the device for code that this one can't run."""
    has_graphs = False
    """Whether it runs its work in order, and `enqueue_repeatedly` saves time."""

    @property
    def works_in_host_memory(self) -> bool:
        """Whether a buffer over a NumPy array is that array, with no need to update it."""
        return False

    def require_usable(self) -> None:
        if Device.forked:
            raise DeviceError(
                "OpenCL and CUDA can't be used in a forked process once its parent has used them. "
                "Start processes with multiprocessing.get_context('spawn')."
            )

    def started_groups(self, groups: Sequence[int], work: int) -> tuple[int, bool]:
        """How many groups a persistent launch starts, and whether they steal each other's work."""
        cores = self.target.cores
        started = min(max(work // WORK_PER_GROUP, 1), math.prod(groups), cores * GROUPS_PER_CORE)
        steals = work >= _WORK_FOR_STEALING and started > cores
        return cores if steals else started, steals

    def check_launch(self, groups: Sequence[int], group_size: Sequence[int]) -> None:
        if math.prod(group_size) > self.target.max_group_size:
            raise DeviceError(
                f"The kernel needs groups of {' x '.join(map(str, group_size))} work-items, but "
                f"{self.name!r} allows {self.target.max_group_size}. Split the loops tagged l.N."
            )

    @abstractmethod
    def build(self, generated: Generated) -> Binary: ...

    @abstractmethod
    def load(self, binary: bytes, generated: Generated) -> Binary: ...

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """A buffer of uninitialised bytes."""

    @abstractmethod
    def mirror(self, array: Array, is_written: bool) -> Any:
        """A buffer with the contents of a contiguous NumPy array."""

    @abstractmethod
    def receiver(self, array: Array) -> Any:
        """A buffer whose contents are meant for a contiguous NumPy array, which has none yet."""

    @abstractmethod
    def update_host(self, buffer: Any, wait_for: list[Any]) -> None:
        """Make what the device wrote to a mirror or a receiver visible in its array."""

    @abstractmethod
    def view(self, buffer: Any, shape: Any, dtype: Any, strides: Any, offset: int) -> Any:
        """A device array. The strides and the offset are in bytes."""

    @abstractmethod
    def zero(self, buffer: Any, size: int) -> list[Any]: ...

    @abstractmethod
    def copy(
        self, target: Any, to: int, source: Any, start: int, size: int, wait_for: Any
    ) -> list[Any]: ...

    @abstractmethod
    def copy_rows(
        self, target: Any, to: int, source: Any, start: int, rows: Rows, wait_for: Any
    ) -> list[Any]:
        """Like `copy`, but the bytes between the rows stay as they are."""

    @abstractmethod
    def start(
        self,
        program: Any,
        step: PackedLaunch,
        buffers: Mapping[str, Any],
        scalars: Sequence[Any],
        wait_for: list[Any],
    ) -> list[Any]:
        """Enqueue a launch. In `scalars`, each position is followed by that parameter's bytes."""

    @abstractmethod
    def wait(self, events: list[Any]) -> None: ...

    @abstractmethod
    def flush(self) -> None:
        """See to it that enqueued work starts."""

    @abstractmethod
    def finish(self) -> None:
        """Wait for all enqueued work."""

    def enqueue_repeatedly(self, key: Hashable, enqueue: Callable[[], None]) -> None:
        """Start the work that `enqueue` would, which is the same whenever the key is."""
        enqueue()

    def seconds_of(self, call: Callable[[], object]) -> float:
        """How long the work takes that `call` starts. A GPU tells that by its own events."""
        start = perf_counter()
        call()
        self.finish()
        return perf_counter() - start

    def __repr__(self) -> str:
        return f"<polyfuse device {self.name!r}>"


def build_failure(device_name: str, log: str) -> PolyfuseError:
    """The error to raise for a compiler's log."""
    if unknown := _UNKNOWN_FUNCTION.search(log):
        public = (name for name in ARITIES if not name.startswith("_"))
        return KernelError(unknown_name("function", unknown[1], public))
    if "unknown target CPU" in log:
        return DeviceError(
            f"{device_name!r} can't build kernels, because this PoCL is older than the CPU. "
            "Install another, with `apt install pocl-opencl-icd` or `conda install -c conda-forge "
            "pocl`, and choose it with POLYFUSE_DEVICE. `polyfuse devices` lists them."
        )
    lines = [line.strip() for line in log.splitlines()]
    causes = [line for line in lines if "error" in line.lower()][:3] or lines[:1]
    return DeviceError(
        f"{device_name!r} can't build the kernel. pf.generate_code shows its source.\n  "
        + "\n  ".join(causes)
    )
