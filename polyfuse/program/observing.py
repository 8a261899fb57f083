"""Watching each launch of a call, and making all that is callable plan anew.

A call that has a shortcut runs no Python between its launches. So watching starts by taking all
shortcuts away, and ordinary calls pay nothing for it.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol
from weakref import WeakSet


class Observer(Protocol):
    def perform(self, plan: Any, step: Any, run: Any) -> None:
        """Perform a step of a plan."""


class Planner(Protocol):
    def forget_plans(self) -> None: ...

    def forget_shortcuts(self) -> None: ...


OBSERVER: ContextVar[Any] = ContextVar("observer", default=None)
WATCHING: list[Observer] = []
"""Those of all threads. No shortcut is made while there is one."""
_planners: WeakSet[Planner] = WeakSet()
_lock = threading.RLock()


def register(planner: Planner) -> None:
    with _lock:
        _planners.add(planner)


def _all_planners() -> list[Planner]:
    with _lock:
        return list(_planners)


def forget_all_plans() -> None:
    for planner in _all_planners():
        planner.forget_plans()


@contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    WATCHING.append(observer)
    token = OBSERVER.set(observer)
    try:
        for planner in _all_planners():
            planner.forget_shortcuts()
        yield
    finally:
        OBSERVER.reset(token)
        WATCHING.remove(observer)
