"""CUDA graphs: work that is enqueued again and again is captured once, and then started whole."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

_MOST_KEYS = 64
_NON_BLOCKING = 1


class Graphs:
    """The graphs of one GPU, which must be the current one. `runtime` is CuPy's."""

    def __init__(self, runtime: Any) -> None:
        self._runtime, self._lock, self._thread = runtime, threading.Lock(), threading.local()
        self._graphs: OrderedDict[Hashable, int | None] = OrderedDict()
        """None for work that has come only once."""

    @property
    def capturing(self) -> int | None:
        """The stream into which this thread's work goes while it is captured."""
        return getattr(self._thread, "stream", None)

    def run(self, key: Hashable, enqueue: Callable[[], None], stream: int) -> None:
        # If the caller is capturing a graph, the launches become part of that one.
        if self._runtime.streamIsCapturing(stream):
            return enqueue()
        with self._lock:
            if key in self._graphs:
                graph = self._graphs[key] = self._graphs[key] or self._captured(enqueue)
                self._graphs.move_to_end(key)
                return self._runtime.graphLaunch(graph, stream)
            self._graphs[key] = None
            if len(self._graphs) > _MOST_KEYS and (oldest := self._graphs.popitem(last=False)[1]):
                # One that is still running is freed when it ends.
                self._runtime.graphExecDestroy(oldest)
        return enqueue()

    def _captured(self, enqueue: Callable[[], None]) -> int:
        """The default stream can't be captured, so a stream of its own stands in."""
        runtime = self._runtime
        self._thread.stream = stream = runtime.streamCreateWithFlags(_NON_BLOCKING)
        try:
            runtime.streamBeginCapture(stream)
            try:
                enqueue()
            except BaseException:
                with suppress(runtime.CUDARuntimeError):
                    runtime.graphDestroy(runtime.streamEndCapture(stream))
                raise
            graph = runtime.streamEndCapture(stream)
        finally:
            self._thread.stream = None
            runtime.streamDestroy(stream)
        try:
            return runtime.graphInstantiate(graph)
        finally:
            runtime.graphDestroy(graph)
