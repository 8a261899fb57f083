"""A build that runs beside the caller's own work."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from threading import Thread
from typing import TypeVar

_Result = TypeVar("_Result")


@contextmanager
def in_background(work: Callable[[], _Result]) -> Iterator[Future[_Result]]:
    """The end of the block waits for it, and raises its error unless the block has one.

    So Ctrl-C, which also ends the compiler, isn't taken for a failed build. An executor would
    refuse work once the main thread has ended, when others and `atexit` may still make calls.
    """
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    try:
        Thread(target=run).start()
    except RuntimeError:
        # Python 3.12 starts no thread during `atexit`.
        run()
    try:
        yield future
    finally:
        wait([future])
    future.result()
