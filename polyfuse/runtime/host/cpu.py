"""This machine's CPU: its features, its caches, and how many threads the process may keep busy."""

from __future__ import annotations

import math
import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from polyfuse.errors import DeviceError
from polyfuse.target import Target

IS_X86 = platform.machine() == "x86_64"
_CGROUPS = Path("/sys/fs/cgroup")
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_MOST_THREADS = 1024
_OPENMP_LIMIT = os.environ.get("OMP_NUM_THREADS", "")
"""Dask and joblib set it for their workers, so that those don't fight over the cores.

It is read once, as OpenMP does: a local Dask cluster leaves it set in the process that starts it.
"""


@cache
def description() -> dict[str, str]:
    """What Linux says of the first core."""
    with suppress(OSError), open("/proc/cpuinfo") as file:
        first = "".join(iter(lambda: file.readline().lstrip("\n"), ""))
        return dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", first))
    return {}


def features() -> frozenset[str]:
    return frozenset(description().get("flags" if IS_X86 else "Features", "").split())


def model() -> str:
    return description().get("model name") or platform.machine()


def identity() -> tuple[str | None, ...]:
    """All that `-march=native` goes by."""
    keys = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
    return (platform.machine(), *map(description().get, keys), *sorted(features()))


def thread_count() -> int:
    """POLYFUSE_NUM_THREADS, or else the least of the process's limits."""
    if text := os.environ.get("POLYFUSE_NUM_THREADS", "").strip():
        if not (text.isdecimal() and 1 <= int(text) <= _MOST_THREADS):
            raise DeviceError(
                f"POLYFUSE_NUM_THREADS={text!r} is not a number from 1 to {_MOST_THREADS}."
            )
        return int(text)
    limits = [len(os.sched_getaffinity(0)), *_quotas()]
    with suppress(ValueError):
        limits.append(int(_OPENMP_LIMIT))
    return max(min(limits), 1)


def _quotas() -> Iterator[int]:
    """The cores that each of the process's control groups allows, and each group above those."""
    for folder in _control_groups():
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            # No limit is "max" in version 2, and -1 in version 1.
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _control_groups(memberships: Path = Path("/proc/self/cgroup")) -> Iterator[Path]:
    with suppress(OSError):
        for line in memberships.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(name.lstrip("/"))
                yield from (_CGROUPS / controllers / part for part in (group, *group.parents))


def shared_cache_bytes() -> int:
    """The size of the last level, or else a typical one."""
    sizes = {}
    for folder in sorted(_CACHES.glob("index*")):
        with suppress(OSError, ValueError):
            level, size = ((folder / name).read_text().strip() for name in ("level", "size"))
            sizes[int(level)] = int(size.removesuffix("K")) << 10
    return sizes[max(sizes)] if sizes else Target.shared_cache_bytes


def has_avx512() -> bool:
    return {"avx512f", "avx512vl", "avx512bw", "avx512dq"} <= features()


def host_target() -> Target:
    return Target(
        vector_bytes=64 if has_avx512() else 32 if "avx" in features() else 16,
        vector_registers=32 if has_avx512() or not IS_X86 else 16,
        has_byte_dots=not features().isdisjoint({"avx2", "asimddp"}),
        has_cheap_launches=True,
        cores=thread_count(),
        shared_cache_bytes=shared_cache_bytes(),
        # With one work-item to a group, local memory is the thread's stack.
        local_memory_bytes=1 << 20,
    )
