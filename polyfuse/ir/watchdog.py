"""Aborting isl once the calling thread has used a given amount of CPU time.

isl's own limit counts a pivot as one operation however long its integers have grown, so it is no
bound on time. islpy holds the GIL during a call, so the abort must come from a thread that runs no
Python: a POSIX timer whose callback is `isl_ctx_abort` itself.
"""

from __future__ import annotations

import ctypes
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import islpy as isl

_SIGEV_THREAD = 2


class _SigEvent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("unused", ctypes.c_char * 40),
    )


_TimerSpec = ctypes.c_long * 4
"""`struct itimerspec`: the interval and then the time left, each in seconds and nanoseconds."""


def _abort_event() -> _SigEvent:
    # nanobind stores, after the object's header, the offset of islpy's wrapper of the isl_ctx*.
    wrapper = id(isl.DEFAULT_CONTEXT)
    offset = ctypes.c_int32.from_address(wrapper + object.__basicsize__).value
    context = ctypes.c_void_p.from_address(wrapper + offset)
    abort = ctypes.cast(ctypes.CDLL(isl._isl.__file__).isl_ctx_abort, ctypes.c_void_p)
    return _SigEvent(value=context, notify=_SIGEV_THREAD, function=abort)


@contextmanager
def _posix_timer(seconds: float) -> Iterator[None]:
    timer, left = ctypes.c_void_p(), _TimerSpec()
    if _librt.timer_create(time.CLOCK_THREAD_CPUTIME_ID, ctypes.byref(_event), ctypes.byref(timer)):
        raise OSError(ctypes.get_errno(), "The timer that bounds an analysis could not be made")
    _librt.timer_settime(timer, 0, _TimerSpec(0, 0, *divmod(int(seconds * 1e9) + 1, 10**9)), None)
    try:
        yield
    finally:
        _librt.timer_settime(timer, 0, _TimerSpec(), left)
        # An abort that is still on its way must not hit the next analysis.
        patience = time.monotonic() + 1
        while not any(left) and not isl.DEFAULT_CONTEXT.aborted() and time.monotonic() < patience:
            time.sleep(0.001)
        _librt.timer_delete(timer)


@contextmanager
def _python_timer(seconds: float) -> Iterator[None]:
    """Without POSIX timers, the abort comes by the wall clock, and only between isl's calls."""
    timer = threading.Timer(seconds, isl.DEFAULT_CONTEXT.abort)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


if sys.platform == "linux":
    _librt, _event = ctypes.CDLL("librt.so.1", use_errno=True), _abort_event()


def abort_isl_after(seconds: float) -> AbstractContextManager[None]:
    """If the time runs out in the block, isl fails every call until `Context.resume`."""
    return _posix_timer(seconds) if sys.platform == "linux" else _python_timer(seconds)
