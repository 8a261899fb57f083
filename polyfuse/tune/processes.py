"""A worker process, which a candidate may crash or hang.

It is a new interpreter. A fork could not use OpenCL, and `multiprocessing` would run the user's
script again, or refuse to start from a Dask worker.
"""

from __future__ import annotations

import faulthandler
import os
import pickle
import platform
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import pyopencl as cl

from polyfuse.errors import PolyfuseError, TuningError, first_line
from polyfuse.program.winners.lookup import without_winners
from polyfuse.program.winners.records import Hardware
from polyfuse.runtime import cache
from polyfuse.runtime.backend import Device
from polyfuse.runtime.devices import get_device
from polyfuse.target import Target
from polyfuse.tune.worker import Evaluator, Failure

# Whatever a recipe, a kernel or an import prints must stay out of the replies.
_PROGRAM = """
import os
replies = os.dup(1)
os.dup2(2, 1)
from polyfuse.tune.processes import serve
serve(replies)
"""
_TICK_SECONDS = 0.1
_ABANDONED_SECONDS = 900


class WorkerLost(Exception):
    """A worker is gone through no fault of its candidate's."""


@dataclass(frozen=True)
class Site:
    hardware: Hardware
    target: Target

    @staticmethod
    def of(device: Device) -> Site:
        return Site(Hardware.of(device), device.target)


class WorkerProcess:
    """Starts when it is first needed, and again after a crash. Any thread may close it."""

    def __init__(self, job: bytes, device: str | None, site: Site | None = None) -> None:
        self._job, self._device, self._site = job, device, site
        self._caching, self._environment = cache.is_enabled(), dict(os.environ)
        if site is None:
            # Dask limits its workers to one thread, but a winner is for the whole machine.
            self._environment.pop("OMP_NUM_THREADS", None)
        elif site.target.kind == "cpu":
            # The times are filed under this many threads, whatever the environment now says.
            self._environment["POLYFUSE_NUM_THREADS"] = str(site.target.cores)
        self._child: _Child | None = None
        self._is_closed, self._lock = False, threading.Lock()

    def machine(self) -> str:
        return platform.node()

    def site(self) -> Site:
        return self._site or self.call("site")

    def call(self, method: str, *arguments: Any, limit: float | None = None) -> Any:
        """Call a method of the `Evaluator`. Without a limit, no candidate is involved."""
        if limit is not None:
            return self._call(method, arguments, limit)
        # The first failure may be another's doing, such as the out-of-memory killer's.
        with suppress(Failure):
            return self._call(method, arguments, None)
        try:
            return self._call(method, arguments, None)
        except Failure as failure:
            has_started = self._child is not None and self._child.has_job
            subject = "The reference failed" if has_started else "A worker process can't start"
            raise TuningError(f"{subject}: {failure.args[1]}") from None

    def _call(self, method: str, arguments: Any, limit: float | None) -> Any:
        child = self._started()
        try:
            if not child.has_job:
                child.ask("start", (self._job, self._device, self._caching), None)
                child.has_job = True
            return child.ask(method, arguments, limit)
        except Failure as failure:
            # A kernel that wrote the wrong values may have written them anywhere.
            if failure.args[0] in ("crashed", "hung", "wrong"):
                child.stop()
            if self._is_closed:
                raise WorkerLost from None
            raise

    def _started(self) -> _Child:
        with self._lock:
            if self._is_closed:
                raise WorkerLost
            if self._child is None or self._child.process.poll() is not None:
                self._child = _Child(self._environment)
            return self._child

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._child is not None:
                self._child.stop()


class _Child:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.has_job = False
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._last_words, self._stopping = "", threading.Lock()
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env={**environment, "PYTHONPATH": paths},
            # Ctrl-C is for the search, which must not take it for a crash.
            start_new_session=True,
        )
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self.process.stdout is not None
        with suppress(EOFError, OSError, pickle.UnpicklingError), self.process.stdout as replies:
            while True:
                self._replies.put(pickle.load(replies))
        self._replies.put(None)

    def ask(self, method: str, arguments: Any, limit: float | None) -> Any:
        with suppress(OSError, ValueError):  # The lack of a reply will show that it has died.
            _send(self.process.stdin, (method, arguments, limit))
        # Ticks, unlike the clock, leave out the time for which the job was suspended.
        ticks = 0
        while limit is None or ticks * _TICK_SECONDS < limit:
            try:
                reply = self._replies.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                ticks += 1
                # A process that the recipe started may hold the pipe open.
                if self.process.poll() is None or not self._replies.empty():
                    continue
                reply = None
            if reply is None:
                raise Failure("crashed", self._obituary())
            if isinstance(reply[0], Exception):
                raise reply[0]
            return reply[0]
        raise Failure("hung", f"no answer came in {limit:.3g} s.")

    def _obituary(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self.stop()
        status = self.process.returncode
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"the process ended ({cause}). {self._last_words}".strip()

    def stop(self) -> None:
        with self._stopping:
            if self._output.closed:
                return
            with suppress(OSError):
                if hasattr(os, "killpg") and self.process.returncode is None:
                    os.killpg(self.process.pid, signal.SIGKILL)  # With the compiler that it runs.
                self.process.kill()
            self.process.wait()
            with self._output as output:
                output.seek(max(output.seek(0, os.SEEK_END) - 300, 0))
                self._last_words = output.read().decode(errors="replace").strip().split("\n")[-1]
            assert self.process.stdin is not None
            with suppress(OSError):
                self.process.stdin.close()


def _send(pipe: IO[bytes] | None, message: Any) -> None:
    assert pipe is not None
    pipe.write(pickle.dumps(message))
    pipe.flush()


def serve(replies: int) -> None:
    """The worker's main function. It never outlives the search for long, even if that is killed."""
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    source = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(source))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    evaluator = None
    with os.fdopen(replies, "wb") as pipe, without_winners():
        while True:
            # Unlike the listener, this needs no GIL, which a stuck library may be holding.
            faulthandler.dump_traceback_later(_ABANDONED_SECONDS, exit=True)
            method, arguments, limit = requests.get()
            faulthandler.cancel_dump_traceback_later()
            if limit is not None:
                faulthandler.dump_traceback_later(min(limit, 1e6) + _ABANDONED_SECONDS, exit=True)
            result: Any = None
            try:
                if method == "start":
                    evaluator, device = _start(*arguments)
                elif method == "site":
                    result = Site.of(device)
                else:
                    result = getattr(evaluator, method)(*arguments)
            except Exception as error:
                if limit is not None and (fault := _driver_fault(error, device)):
                    result = Failure("crashed", f"the device failed ({first_line(fault)}).")
                elif isinstance(error, Failure | PolyfuseError):
                    result = error
                else:
                    result = Failure("error", f"{type(error).__name__}: {first_line(error)}")
            _send(pipe, (result,))


def _driver_fault(error: BaseException | None, device: Device) -> Exception | None:
    """The driver's error behind this one. It may have left the process's context dead."""
    while error is not None and not isinstance(error, device.errors):
        error = error.__cause__
    is_bad_source = isinstance(error, cl.Error) and "BUILD_PROGRAM_FAILURE" in str(error)
    return None if is_bad_source or isinstance(error, MemoryError) else error


def _start(job: bytes, name: str | None, caching: bool) -> tuple[Evaluator, Device]:
    cache.set_caching_enabled(caching)
    device = get_device(name)
    try:
        loaded = pickle.loads(job)
    except Exception as error:
        raise TuningError(
            f"A worker on {platform.node()} can't load the kernel and the recipe "
            f"({type(error).__name__}: {first_line(error)}). The modules that they use must be "
            "importable there."
        ) from error
    return Evaluator(loaded, device), device
