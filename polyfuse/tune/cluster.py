"""Workers on a Dask cluster."""

from __future__ import annotations

import sys
import uuid
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from polyfuse.errors import PolyfuseError, TuningError, first_line
from polyfuse.tune.pools import Worker
from polyfuse.tune.processes import WorkerLost, WorkerProcess
from polyfuse.tune.worker import DeviceInfo, Failure

_POLL_SECONDS = 0.5


class DaskPool:
    """A worker process beside each Dask worker, so that no candidate can bring that down."""

    patience = 60.0

    def __init__(self, job: bytes, device: Any, client: Any) -> None:
        distributed = sys.modules.get("distributed")
        if distributed is None or not isinstance(client, distributed.Client):
            raise TuningError(
                f"executor= takes a dask.distributed.Client, not a {type(client).__name__}. The "
                "dask extra has it. For more processes on this machine, pass workers=."
            )
        if client.asynchronous or client.status != "running":
            raise TuningError("executor= needs a Dask client that is open and not asynchronous.")
        if not (device is None or isinstance(device, str)):
            raise TuningError('With executor=, give the device by name, such as device="gpu".')
        self._job, self._device, self._client = job, device, client
        self._workers: dict[str, _DaskWorker] = {}

    def newcomers(self) -> list[Worker]:
        # A worker that was restarted may have its old address.
        known = {address for address, worker in self._workers.items() if not worker.is_closed}
        addresses = sorted(_addresses(self._client) - known)
        for address in addresses:
            self._workers[address] = _DaskWorker(self._client, address, self._job, self._device)
        return [self._workers[address] for address in addresses]

    def close(self) -> None:
        for worker in self._workers.values():
            worker.is_closed = True
        tokens = [worker.token for worker in self._workers.values()]
        with suppress(Exception):  # If the cluster is gone, so are its processes.
            self._client.run(_close, tokens, on_error="ignore")


def _addresses(client: Any) -> set[str]:
    try:
        return set(client.nthreads())
    except Exception as error:  # Dask has no one exception for a client that was cut off.
        raise TuningError(
            f"The Dask scheduler doesn't answer ({first_line(error)}). The finished trials are "
            "stored, so the same call goes on from there."
        ) from error


class _DaskWorker:
    def __init__(self, client: Any, address: str, job: bytes, device: str | None) -> None:
        self._client, self._address, self._job, self._device = client, address, job, device
        self.token, self.is_closed = uuid.uuid4().hex, False

    def machine(self) -> str:
        return self._run(_open, self._job, self._device)

    def device_info(self) -> DeviceInfo:
        return self.call("device_info")

    def call(self, method: str, *arguments: Any, limit: float | None = None) -> Any:
        # As one value, or Dask would look for its own keys and tasks in the points.
        result = self._run(_Request(method, arguments, limit))
        self.is_closed |= isinstance(result, WorkerLost)
        if isinstance(result, Exception):
            raise result
        return result

    def _run(self, function: Any, *arguments: Any) -> Any:
        key, place = f"polyfuse-tune-{uuid.uuid4().hex}", [self._address]
        try:
            future = self._client.submit(function, self.token, *arguments, key=key, workers=place)
            # Dask would keep the task for ever, in case a worker with that address comes back.
            while not self.is_closed:
                with suppress(TimeoutError):
                    return future.result(_POLL_SECONDS)
                if self._address not in _addresses(self._client):
                    break
        except (Exception, CancelledError) as error:
            if not self.is_closed and self._address in _addresses(self._client):
                raise TuningError(
                    f"The Dask worker {self._address} can't run trials ({type(error).__name__}: "
                    f"{first_line(error)}). It needs the same polyfuse as this process."
                ) from error
        self.is_closed = True
        raise WorkerLost


# From here on, the code runs in the Dask workers.
_processes: dict[str, WorkerProcess] = {}


def _open(token: str, job: bytes, device: str | None) -> str:
    _processes[token] = WorkerProcess(job, device)
    return _processes[token].machine()


class _Request:
    def __init__(self, method: str, arguments: tuple[Any, ...], limit: float | None) -> None:
        self._method, self._arguments, self._limit = method, arguments, limit

    def __call__(self, token: str) -> Any:
        if token not in _processes:
            return WorkerLost()
        try:
            return _processes[token].call(self._method, *self._arguments, limit=self._limit)
        except (Failure, WorkerLost, PolyfuseError) as error:
            # Dask would log a raised one as a failure of its own.
            return error


def _close(tokens: list[str]) -> None:
    for token in tokens:
        if process := _processes.pop(token, None):
            process.close()
