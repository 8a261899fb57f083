"""A process for each implementation, which prepares, checks and times one workload at a time.

The workers take turns. The threads of OpenBLAS and OpenMP keep spinning after a call, so a worker
answers only once its own have gone to sleep.
"""

from __future__ import annotations

import ctypes
import importlib
import multiprocessing
import os
import pickle
import signal
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Literal

import numpy as np

from benchmarks.harness import Options
from benchmarks.workload import LAUNCHERS, OWN, NoParallelLoop, Workload
from polyfuse.testing.timing import time_calls

_LONG_CALL = 0.1
"""A call that takes more seconds than this is timed once in each round."""
_ROUND = 0.1
"""The seconds for which a shorter one is timed in each round."""

# A worker that is forked from a server need not import polyfuse again.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__])


@dataclass(frozen=True)
class Job:
    workload: str
    inputs: Path
    """A pickle of the arguments and the check."""
    goal: Literal["build", "first call", "timing"] = "timing"
    bound: float = 0
    """Unless it is 0, the seconds after which the first call is stopped."""


@dataclass(frozen=True)
class Sample:
    first_seconds: float = 0
    """The first call, with its preparation."""
    seconds: float = 0
    """The median of the later calls in this round."""


class Stopped(Exception):
    """The first call passed its bound."""


class Failed(Exception):
    """The implementation raised, crashed or gave a wrong result."""


class Worker:
    """Its process starts with the first job, and again after it was stopped."""

    def __init__(self, suite: str, options: Options, implementation: str, **environment: str):
        self._settings = (suite, options, implementation, environment)
        self._process: BaseProcess | None = None

    def run(self, job: Job) -> Sample:
        """The same job again gives the next round."""
        if self._process is None:
            self._pipe, theirs = _PROCESSES.Pipe()
            self._process = _PROCESSES.Process(target=_serve, args=(theirs, *self._settings))
            self._process.start()
            theirs.close()
        try:
            self._pipe.send(job)
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            code, self._process = self._process.exitcode, None
            answer = Stopped() if code == -signal.SIGALRM else Failed(f"exit code {code}")
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()


def wait_until_idle() -> None:
    """Until this process's threads have stopped spinning, or for a second."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.002:
            return


def _keep_freed_memory() -> None:
    """polyfuse reuses its outputs' memory. A peer would by chance take page faults at each call."""
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    for option, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1)):
        ctypes.CDLL(None).mallopt(option, value)


def _serve(
    pipe: Connection,
    suite: str,
    options: Options,
    implementation: str,
    environment: Mapping[str, str],
) -> None:
    os.environ.update(environment)
    # Of a whole program, polyfuse may leave a part to NumPy, which must fare as it does in a peer.
    if implementation not in LAUNCHERS or suite.endswith("npbench"):
        _keep_freed_memory()
    # Otherwise a library's locks are named ones, which a stopped worker would leave behind.
    multiprocessing.set_start_method("fork", force=True)
    workloads = {each.name: each for each in importlib.import_module(suite).workloads(options)}
    current, rounds = None, iter(list[Sample]())
    with suppress(EOFError, KeyboardInterrupt):
        while job := pipe.recv():
            if job != current:
                current = job
                rounds = _rounds(workloads[job.workload], implementation, job)
                # Otherwise each process keeps its largest heap, until memory runs out.
                ctypes.CDLL(None).malloc_trim(0)
            answer: Sample | Exception
            try:
                answer = next(rounds)
            except (Failed, NoParallelLoop) as error:
                answer = error
            except Exception as error:
                traceback.print_exc()
                answer = Failed(type(error).__name__)
            wait_until_idle()
            pipe.send(answer)


def _rounds(workload: Workload, implementation: str, job: Job) -> Iterator[Sample]:
    originals, check = pickle.loads(job.inputs.read_bytes())
    # A copy is allocated as a user's array is, which one that lies in a pickle is not.
    arguments = [np.copy(x) if isinstance(x, np.ndarray) else x for x in originals]
    is_built = workload.has_compiled_peers and implementation != OWN

    def restore() -> None:
        for array, original in zip(arguments, originals):
            if isinstance(array, np.ndarray):
                array[...] = original

    start = time.perf_counter()
    call = workload.implementations[implementation](*arguments)
    preparation = time.perf_counter() - start
    if job.goal == "build" and is_built:
        yield Sample()
    result, first = _timed(call, job.bound)
    if job.goal != "timing":
        yield Sample(preparation + first)
    try:
        check(result)
    except AssertionError:
        raise Failed("wrong result") from None
    del result
    # Any other first call may have been long only because it compiled.
    seconds = first if is_built else None
    while True:
        if seconds is None:
            if workload.in_place:
                restore()
            seconds = _timed(call)[1]
        if seconds < _LONG_CALL:
            seconds = _median(call, restore if workload.in_place else None)
        yield Sample(preparation + first, seconds)
        seconds = None


def _median(call: Callable[[], Any], prepare: Callable[[], None] | None) -> float:
    """`time_calls` stops after a number of calls, which a tiny one reaches before it is warm."""
    deadline, samples = time.perf_counter() + _ROUND, list[float]()
    while not samples or time.perf_counter() < deadline:
        samples += time_calls(call, seconds=_ROUND, prepare=prepare).samples
    return statistics.median(samples)


def _timed(call: Callable[[], Any], bound: float = 0) -> tuple[Any, float]:
    """The alarm ends the process: nothing else interrupts compiled loops."""
    signal.setitimer(signal.ITIMER_REAL, bound)
    try:
        start = time.perf_counter()
        return call(), time.perf_counter() - start
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
