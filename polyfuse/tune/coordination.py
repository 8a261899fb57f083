"""Keeping a pool's workers busy, each with the search for its kind of device."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable
from time import monotonic, sleep

from polyfuse.errors import TuningError
from polyfuse.tune.examination import Examiner
from polyfuse.tune.machines import Machine
from polyfuse.tune.pools import DaskPool, LocalPool, Worker
from polyfuse.tune.processes import Site, WorkerLost
from polyfuse.tune.records import Hardware
from polyfuse.tune.search import Search

_POLL_SECONDS = 0.25


class Coordinator:
    """A thread serves each worker. The caller's own only watches, so that it can take Ctrl-C."""

    def __init__(
        self, pool: LocalPool | DaskPool, begin: Callable[[Site], Search], trial_timeout: float
    ) -> None:
        self._pool, self._begin, self._trial_timeout = pool, begin, trial_timeout
        self.searches: dict[Hardware, Search] = {}
        self.errors: list[Exception] = []
        """Why workers had to give up."""
        self._machines: defaultdict[str, Machine] = defaultdict(Machine)
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._was_lost = self._is_stopped = False

    def run(self, on_progress: Callable[[list[Search]], None]) -> None:
        """Return when every search is done, or has no worker left."""
        try:
            last_alive = monotonic()
            while True:
                for worker in self._pool.newcomers():
                    self._threads.append(
                        threading.Thread(target=self._serve, args=[worker], daemon=True)
                    )
                    self._threads[-1].start()
                if alive := [thread for thread in self._threads if thread.is_alive()]:
                    alive[0].join(_POLL_SECONDS)
                    last_alive = monotonic()
                elif not self._awaits_workers():
                    return
                elif monotonic() - last_alive < self._pool.patience:
                    sleep(_POLL_SECONDS)
                else:
                    self.errors.append(TuningError(_NO_WORKERS.format(self._pool.patience)))
                    return
                on_progress(list(self.searches.values()))
        finally:
            self._stop()

    def _awaits_workers(self) -> bool:
        is_done = bool(self.searches) and all(each.is_done for each in self.searches.values())
        return not is_done and (self._was_lost or not self.errors)

    def _stop(self) -> None:
        self._is_stopped = True
        for search in list(self.searches.values()):
            search.stop()
        self._pool.close()
        for thread in self._threads:
            thread.join()

    def _serve(self, worker: Worker) -> None:
        try:
            site = worker.site()
            with self._lock:
                if site.hardware not in self.searches:
                    self.searches[site.hardware] = self._begin(site)
                search, machine = self.searches[site.hardware], self._machines[site.machine]
            if not self._is_stopped:
                search.serve(Examiner(worker, machine, self._trial_timeout))
        except WorkerLost:
            self._was_lost = True
        except Exception as error:
            self.errors.append(error)


_NO_WORKERS = (
    "The cluster has had no suitable worker for {:g} s. The finished trials are stored, so the "
    "same call goes on from there."
)
