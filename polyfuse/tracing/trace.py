"""The state of a call while it is traced."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from inspect import currentframe
from types import FrameType
from typing import Any

import numpy as np

from polyfuse.errors import TraceError
from polyfuse.ir.dtypes import is_bfloat16, is_supported
from polyfuse.runtime.layouts import Placement
from polyfuse.runtime.symbols import Size
from polyfuse.tracing.graph import (
    AssembledNode,
    DType,
    Graph,
    InputNode,
    LiteralNode,
    Node,
    Store,
    TapeNode,
)
from polyfuse.tracing.origins import LIBRARIES
from polyfuse.tracing.views import View

LOCK = threading.RLock()
"""Held while a function is traced, and while a call reads or writes the state that it reaches."""
ACTIVE: list[Trace] = []
"""The trace that the holder of `LOCK` is making, if any."""


class NeedsPython(BaseException):
    """The call must run as plain Python, for this reason. `except Exception` lets it pass."""


def users_frame() -> FrameType | None:
    frame = currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(LIBRARIES):
        frame = frame.f_back
    return frame


def users_line() -> str:
    return line_of(users_frame())


def line_of(frame: FrameType | None) -> str:
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}: " if frame else ""


def untraceable(what: str, remedy: str) -> TraceError:
    """An error that names the operation and the user's line."""
    error = TraceError(f"{users_line()}jit can't trace {what}. {remedy}")
    for trace in ACTIVE:
        trace.refusal = trace.refusal or str(error)
    return error


def supported(dtype: Any) -> DType:
    dtype = np.dtype(dtype)
    if not is_supported(dtype):
        raise untraceable(
            f"the dtype {dtype}", "Use bool, integers, or floats of 16, 32 or 64 bits."
        )
    return dtype if is_bfloat16(dtype) else np.dtype(f"{dtype.kind}{dtype.itemsize}")


class Tape:
    """The Python arithmetic on scalar arguments, which each call repeats on the host."""

    def __init__(self) -> None:
        self._steps: list[tuple[Callable[..., Any], Sequence[int], str | None]] = []

    def append(self, function: Callable[..., Any], slots: Sequence[int], fixed: str | None) -> None:
        self._steps.append((function, slots, fixed))

    @property
    def has_steps(self) -> bool:
        return bool(self._steps)

    def replay_on(self, *arguments: Any) -> list[Any] | None:
        return self.replay(list(arguments))

    def replay(self, arguments: list[Any]) -> list[Any] | None:
        """The value of each slot, or None if a value that the trace relied on is different."""
        if not self._steps:
            return arguments
        values = arguments.copy()
        for function, slots, fixed in self._steps:
            try:
                values.append(function(*[values[slot] for slot in slots]))
            except Exception:
                # The function may catch it, or have effects before it.
                return None
            if fixed is not None and repr(values[-1]) != fixed:
                return None
        return values


class Trace:
    def __init__(self, scalars: Sequence[Any], lift: Callable[[Trace, Any], Any]) -> None:
        self.lift = partial(lift, self)
        """It makes a tracer of a plain array."""
        self._slots_of_sizes: dict[Size, int] = {}
        self._argument_count = len(scalars)
        self.graph, self.tape = Graph(), Tape()
        self.values = list(scalars)
        """What each slot of the tape holds in this call."""
        self.arrays = self.graph.arrays
        """The array arguments, and then copies of the other arrays that the function used."""
        self.lengths_read: set[int] = set()
        self.written: dict[int, TracedStorage] = {}
        self.read_after_write: set[tuple[int, int]] = set()
        """Pairs of arguments that can't share memory: one is written, and then the other read."""
        self.checks: list[tuple[Callable[..., Any], Callable[[], tuple[Any, ...]]]] = []
        """What may raise once the kernels have run, each with what gives the arrays to pass it."""
        self.is_finished = False
        self.refusal: str | None = None
        """Why the trace is void even if the function returns: it may have caught an error."""
        self.stopped_by: BaseException | None = None
        self.varies: str | None = None
        """Why the trace holds for this call only."""

    def stop(self, signal: BaseException) -> BaseException:
        """Note a signal that is about to be raised, as the function may swallow it."""
        self.stopped_by = self.stopped_by or signal
        return signal

    def differs(self, reason: str) -> None:
        self.varies = self.varies or reason

    def require_open(self) -> None:
        if self.is_finished:
            raise untraceable(
                "a value that was kept from an earlier call", "Return it from the function."
            )

    def compute(self, function: Callable[..., Any], *slots: int, fixed: bool = False) -> int:
        """Put a step on the tape. The trace holds only for calls that repeat a `fixed` result."""
        self.require_open()
        try:
            self.values.append(function(*[self.values[slot] for slot in slots]))
        except Exception as error:
            self.differs(f"it catches a {type(error).__name__} from a number that may change")
            raise
        self.tape.append(function, slots, repr(self.values[-1]) if fixed else None)
        return len(self.values) - 1

    def slot_of(self, size: Any) -> int:
        if size not in self._slots_of_sizes:
            function = eval(f"lambda *given: {size.source}")
            self._slots_of_sizes[size] = self.compute(function, *range(self._argument_count))
        return self._slots_of_sizes[size]

    def input(self, array: Any, view: View | None = None) -> TracedStorage:
        """`view` has its shape and strides, if they are symbolic."""
        place, dtype = Placement(*view) if view else Placement.of(array), supported(array.dtype)
        storage = TracedStorage(
            self, dtype, View.of(place.shape, place.strides, place.offset), place.span
        )
        storage.input = storage.contents = self.graph.input(array, dtype, place.span)
        return storage


class TracedStorage:
    """The memory that an array shares with its views, as it is at this point of the function."""

    def __init__(self, trace: Trace, dtype: DType, whole: View, size: int) -> None:
        self.trace, self.dtype, self.whole, self._size = trace, dtype, whole, size
        self.input: InputNode | None = None
        """The caller's memory, if this is an argument."""
        self.contents: Node | None = None
        """A buffer or a value, from before `_pending`. None is uninitialised memory."""
        self._pending: list[tuple[View, Node]] = []
        self.writes: list[tuple[View, Node]] = []
        """All that an argument has been assigned."""
        self._versions: list[Node] = []
        """Copies of an argument, each made of the one before and of what was written since."""
        self._accesses: list[tuple[View, bool]] = []
        """An argument's, in order, each with whether it is a write."""

    def read(self, view: View) -> Node:
        trace = self.trace
        trace.require_open()
        if self.input is not None:
            own = self.input.position
            self._accesses.append((view, False))
            trace.read_after_write.update((other, own) for other in trace.written if other != own)
        for written, value in reversed(self._pending):
            if written == view:
                return value
            if written.size == self._size and written == View.dense(written.shape, written.order):
                return self._part_of(value, written, view)
            if written.overlaps(view):
                return trace.graph.load(self.in_memory(), view)
        return self._earlier(view)

    def _earlier(self, view: View) -> Node:
        graph, contents = self.trace.graph, self.contents
        if contents is None:
            return graph.constant(self.dtype.type(0))
        if isinstance(contents, InputNode | AssembledNode):
            return graph.load(contents, view)
        return self._part_of(contents, self.whole, view)

    def _part_of(self, value: Node, whole: View, view: View) -> Node:
        """A view of a value that fills all the memory, with the layout `whole`."""
        if view == whole or isinstance(value, LiteralNode | TapeNode):
            return value
        return self.trace.graph.reindex(value, whole, view)

    def write(self, view: View, value: Node) -> None:
        self.trace.require_open()
        if not view.size:
            return
        self.trace.graph.origins.note((view, value))
        if self.input is not None:
            self.trace.written[self.input.position] = self
            self._accesses.append((view, True))
            self.writes = self._after(self.writes, view, value)
        is_dense = self.whole.size == self._size and min(self.whole.strides, default=0) >= 0
        if view == self.whole and is_dense:
            self.contents, self._pending = value, []
        else:
            self._pending = self._after(self._pending, view, value)

    def _after(
        self, writes: list[tuple[View, Node]], view: View, value: Node
    ) -> list[tuple[View, Node]]:
        kept = [] if view == self.whole else [write for write in writes if write[0] != view]
        return [*kept, (view, value)]

    @property
    def is_in_pieces(self) -> bool:
        return (
            bool(self._pending) or self.contents is None or isinstance(self.contents, AssembledNode)
        )

    def in_memory(self) -> Node:
        """A buffer with the present contents."""
        if self._pending or not isinstance(self.contents, AssembledNode):
            parts, is_version = self._pending, False
            if self.contents is not None and not self._is_covered():
                parts = [(self.whole, self._earlier(self.whole)), *parts]
                is_version = self.contents is self._latest_version
            self.contents = self.trace.graph.assembled(self.dtype, self._size, parts)
            self._versions += [self.contents] * is_version
            self._pending = []
        return self.contents

    @property
    def _latest_version(self) -> Node | None:
        return self._versions[-1] if self._versions else self.input

    def finish_argument(self) -> list[Store]:
        """The stores that are left to make at the end of the call.

        An argument that is only filled, as a cache is, needs no copies: nothing that is read from
        it changes later. So it is written in place, and running the call twice does no harm.
        """
        assert self.input is not None
        writes, graph = self.writes, self.trace.graph
        if self._versions and self.contents is self._latest_version and self._is_only_filled():
            graph.updates |= dict(zip(self._versions, [self.input, *self._versions]))
            writes = self._pending
        return [Store(self.input, view, value) for view, value in writes]

    def _is_only_filled(self) -> bool:
        read: set[View] = set()
        for view, is_write in self._accesses:
            if not is_write:
                read.add(view)
            elif any(map(view.overlaps, read)):
                return False
        return True

    def _is_covered(self) -> bool:
        views = [view for view, _ in self._pending]
        return sum(view.size for view in views) == self.whole.size and not any(
            view.overlaps(other) for count, view in enumerate(views) for other in views[:count]
        )


class DerivedStorage(TracedStorage):
    """What is a view in NumPy, but is computed here: it follows the writes to its source."""

    def __init__(self, trace: Trace, dtype: DType, whole: View, value: Callable[[], Node]) -> None:
        super().__init__(trace, dtype, whole, whole.size)
        self._value, self.contents = value, value()

    def read(self, view: View) -> Node:
        self.contents = self._value()
        return super().read(view)

    def in_memory(self) -> Node:
        self.contents = self._value()
        return super().in_memory()
