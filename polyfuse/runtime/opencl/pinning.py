"""Gives each of PoCL's worker threads a core of its own.

After a pause, Linux often wakes two workers on one core, and a short kernel then takes twice as
long. PoCL's own POCL_AFFINITY would ignore the cores that the process is confined to.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def _threads() -> set[int]:
    with suppress(OSError):
        return set(map(int, os.listdir("/proc/self/task")))
    return set()


@contextmanager
def new_workers_pinned() -> Iterator[None]:
    """Pin the threads that start inside, if there is exactly one for each usable core."""
    before = _threads()
    yield
    workers = sorted(_threads() - before)
    if not workers or os.environ.get("POLYFUSE_NO_PINNING") or "POCL_AFFINITY" in os.environ:
        return
    cores = sorted(os.sched_getaffinity(0))
    # A worker also runs PoCL's compiler, so processes must not all use the same core for that.
    for place, worker in enumerate(workers if len(workers) == len(cores) else (), os.getpid()):
        with suppress(OSError):
            os.sched_setaffinity(worker, {cores[place % len(cores)]})
