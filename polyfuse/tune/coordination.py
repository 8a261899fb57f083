"""Keeping a pool's workers busy, each with the search for its kind of device."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable
from time import monotonic

from polyfuse.errors import TuningError
from polyfuse.program.winners.records import Hardware
from polyfuse.tune.cluster import DaskPool
from polyfuse.tune.machines import MachineLock
from polyfuse.tune.pools import LocalPool, Worker
from polyfuse.tune.processes import WorkerLost
from polyfuse.tune.search import Search
from polyfuse.tune.trials import TrialRunner
from polyfuse.tune.worker import DeviceInfo

_POLL_SECONDS = 0.25


class Coordinator:
    """A thread serves each worker. The caller's own only watches, so that it can take Ctrl-C."""

    def __init__(
        self,
        pool: LocalPool | DaskPool,
        begin: Callable[[DeviceInfo], Search],
        trial_timeout: float,
    ) -> None:
        self._pool, self._begin, self._trial_timeout = pool, begin, trial_timeout
        self.searches: dict[Hardware, Search] = {}
        self.errors: list[Exception] = []
        """Why workers had to give up."""
        self._machines: defaultdict[str, MachineLock] = defaultdict(MachineLock)
        self._threads: list[threading.Thread] = []
        self._lock, self._has_ended = threading.Lock(), threading.Event()
        self._serving: set[Worker] = set()
        self._was_lost = self._is_stopped = False

    def run(self, on_progress: Callable[[list[Search]], None]) -> None:
        """Return when every search is done, or has no worker left."""
        try:
            last_busy = monotonic()
            while True:
                for worker in self._pool.newcomers():
                    self._start(worker)
                is_served, searches = bool(self._serving), list(self.searches.values())
                is_done = bool(searches) and all(search.is_done for search in searches)
                if not is_served and (is_done or (self.errors and not self._was_lost)):
                    return
                if is_served and not is_done:
                    last_busy = monotonic()
                # What is awaited is a new worker, or one that has not yet said what device it has.
                elif monotonic() - last_busy >= self._pool.patience:
                    if not (is_done or self.errors):
                        self.errors.append(TuningError(_NO_WORKERS.format(self._pool.patience)))
                    return
                on_progress(searches)
                self._has_ended.wait(_POLL_SECONDS)
                self._has_ended.clear()
        finally:
            self._stop()

    def _start(self, worker: Worker) -> None:
        thread = threading.Thread(target=self._serve, args=[worker], daemon=True)
        self._serving.add(worker)
        thread.start()
        self._threads.append(thread)

    def _stop(self) -> None:
        self._is_stopped = True
        for search in list(self.searches.values()):
            search.stop()
        self._pool.close()
        for thread in self._threads:
            thread.join()

    def _serve(self, worker: Worker) -> None:
        try:
            name = worker.machine()
            with self._lock:
                machine = self._machines[name]
            with machine.shared():
                device_info = worker.device_info()
            with self._lock:
                if device_info.hardware not in self.searches:
                    self.searches[device_info.hardware] = self._begin(device_info)
                search = self.searches[device_info.hardware]
            if not self._is_stopped:
                search.serve(TrialRunner(worker, machine, self._trial_timeout))
        except WorkerLost:
            self._was_lost = True
        except Exception as error:
            self.errors.append(error)
        finally:
            self._serving.discard(worker)
            self._has_ended.set()


_NO_WORKERS = (
    "The cluster has had no suitable worker for {:g} s. The finished trials are stored, so the "
    "same call goes on from there."
)
