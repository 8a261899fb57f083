"""What the runtime asks of a device. OpenCL and CUDA each answer in their own way.

A buffer is whatever the device makes it. Work that is started returns the events that end it, for
later work to wait for. A device that keeps its work in order returns none.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from polyfuse.codegen.interface import Target
from polyfuse.errors import DeviceError
from polyfuse.runtime.memory import Array


class Program(Protocol):
    """Built code."""

    functions: Mapping[str, Any]

    def binary(self) -> bytes: ...


class Step(Protocol):
    """One launch."""

    function: Any
    grid: tuple[int, ...]
    """The number of work-items along each axis."""
    group_size: tuple[int, ...]
    buffers: list[tuple[int, str]]
    """The position and the name of each parameter that is a buffer."""
    tickets: tuple[int, bool] | None
    """The position of a persistent launch's counter, and whether it gets one or null."""


class Rows(NamedTuple):
    """`height` runs of `width` bytes, which start `pitch` bytes apart."""

    width: int
    height: int
    pitch: int


class Device(ABC):
    forked = False
    """Whether this process is a fork of one that had a device open, and so lacks its threads."""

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

    @property
    def works_in_host_memory(self) -> bool:
        """Whether a buffer over a NumPy array is that array, with no need to update it."""
        return False

    def check_launch(self, groups: Sequence[int], group_size: Sequence[int]) -> None:
        if math.prod(group_size) > self.target.max_group_size:
            raise DeviceError(
                f"The kernel needs groups of {' x '.join(map(str, group_size))} work-items, but "
                f"{self.name!r} allows {self.target.max_group_size}. Split the loops tagged l.N."
            )

    @abstractmethod
    def build(self, source: str, options: tuple[str, ...]) -> Program: ...

    @abstractmethod
    def load(self, binary: bytes, options: tuple[str, ...]) -> Program: ...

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
        step: Step,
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

    def __repr__(self) -> str:
        return f"<polyfuse device {self.name!r}>"
