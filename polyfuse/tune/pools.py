"""Workers on this machine."""

from __future__ import annotations

import os
from typing import Any, Protocol

from polyfuse.runtime.backend import Device
from polyfuse.runtime.devices import get_device, list_devices
from polyfuse.runtime.host.device import HostDevice
from polyfuse.runtime.opencl.device import OpenCLDevice
from polyfuse.tune.processes import WorkerProcess
from polyfuse.tune.worker import DeviceInfo

# Each holds several copies of the arrays, and only one can be timed at once.
_MOST_LOCAL_WORKERS = 4


class Worker(Protocol):
    """See `WorkerProcess`."""

    def machine(self) -> str: ...

    def device_info(self) -> DeviceInfo: ...

    def call(self, method: str, *arguments: Any, limit: float | None = None) -> Any: ...


class LocalPool:
    patience = 0.0
    """How many seconds to wait for another worker when none is left."""

    def __init__(self, job: bytes, device: Any, count: int | None) -> None:
        opened = get_device(device)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        count = count or min(cores or 1, _MOST_LOCAL_WORKERS)
        name = device if device is None or isinstance(device, str) else device_name(opened)
        self._workers = [WorkerProcess(job, name, DeviceInfo.of(opened)) for _ in range(count)]
        self._new: list[Worker] = list(self._workers)

    def newcomers(self) -> list[Worker]:
        new, self._new = self._new, []
        return new

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


def device_name(device: Device) -> str | None:
    """What another process on this machine calls the device."""
    if isinstance(device, HostDevice):
        return None if device.fallback else "host"
    if not isinstance(device, OpenCLDevice):
        return f"cuda:{device.context}"
    numbers = (number for number, each in list_devices().items() if each == device.cl_device)
    return next(numbers, device.name)
