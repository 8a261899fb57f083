"""The inside of a worker process: it answers requests from an `Evaluator`."""

from __future__ import annotations

import faulthandler
import os
import pickle
import platform
import queue
import threading
import warnings
from typing import IO, Any

import numpy as np
import pyopencl as cl

from polyfuse.errors import PolyfuseError, TuningError, first_line
from polyfuse.program.winners.lookup import without_winners
from polyfuse.runtime import cache
from polyfuse.runtime.backend import Device
from polyfuse.runtime.devices import get_device
from polyfuse.tune.worker import DeviceInfo, Evaluator, Failure

_ABANDONED_SECONDS = 900


def send(pipe: IO[bytes] | None, message: Any) -> None:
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
                elif method == "device_info":
                    result = DeviceInfo.of(device)
                else:
                    result = getattr(evaluator, method)(*arguments)
            except Exception as error:
                if limit is not None and (fault := _driver_fault(error, device)):
                    result = Failure("crashed", f"the device failed ({first_line(fault)}).")
                elif isinstance(error, Failure | PolyfuseError):
                    result = error
                else:
                    result = Failure("error", f"{type(error).__name__}: {first_line(error)}")
            send(pipe, (result,))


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
