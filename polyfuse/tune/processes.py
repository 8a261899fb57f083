"""A worker process, which a candidate may crash or hang.

It is a new interpreter. A fork could not use OpenCL, and `multiprocessing` would run the user's
script again, or refuse to start from a Dask worker.
"""

from __future__ import annotations

import os
import pickle
import platform
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from polyfuse.errors import TuningError
from polyfuse.runtime import cache
from polyfuse.tune.server import send
from polyfuse.tune.worker import DeviceInfo, Failure

# Whatever a recipe, a kernel or an import prints must stay out of the replies.
_PROGRAM = """
import os
replies = os.dup(1)
os.dup2(2, 1)
from polyfuse.tune.server import serve
serve(replies)
"""
_TICK_SECONDS = 0.1


class WorkerLost(Exception):
    """A worker is gone through no fault of its candidate's."""


class WorkerProcess:
    """Starts when it is first needed, and again after a crash. Any thread may close it."""

    def __init__(
        self, job: bytes, device: str | None, device_info: DeviceInfo | None = None
    ) -> None:
        self._job, self._device, self._device_info = job, device, device_info
        self._caching, self._environment = cache.is_enabled(), dict(os.environ)
        if device_info is None:
            # Dask limits its workers to one thread, but a winner is for the whole machine.
            self._environment.pop("OMP_NUM_THREADS", None)
        elif device_info.target.kind == "cpu":
            # The times are filed under this many threads, whatever the environment now says.
            self._environment["POLYFUSE_NUM_THREADS"] = str(device_info.target.cores)
        self._child: _Child | None = None
        self._is_closed, self._lock = False, threading.Lock()

    def machine(self) -> str:
        return platform.node()

    def device_info(self) -> DeviceInfo:
        return self._device_info or self.call("device_info")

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
        self._last_output, self._stopping = "", threading.Lock()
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
            send(self.process.stdin, (method, arguments, limit))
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
                raise Failure("crashed", self._exit_message())
            if isinstance(reply[0], Exception):
                raise reply[0]
            return reply[0]
        raise Failure("hung", f"no answer came in {limit:.3g} s.")

    def _exit_message(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self.stop()
        status = self.process.returncode
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"the process ended ({cause}). {self._last_output}".strip()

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
                self._last_output = output.read().decode(errors="replace").strip().split("\n")[-1]
            assert self.process.stdin is not None
            with suppress(OSError):
                self.process.stdin.close()
