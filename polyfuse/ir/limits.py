"""Limits that turn a hang into a quick refusal. doc/limits.md lists them."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import islpy as isl

from polyfuse.errors import LimitError
from polyfuse.ir.watchdog import abort_isl_after

MAX_LOOP_DEPTH = 24
MAX_STATEMENTS = 2000
MAX_UNROLLED_STATEMENTS = 8192
MAX_RULE_INVOCATIONS = 4096
MAX_ISL_OPERATIONS = 30_000_000
MAX_SCHEDULER_OPERATIONS = 2_000_000
MAX_LIVENESS_OPERATIONS = 1_000_000
MAX_ANALYSIS_SECONDS = 60.0
MAX_OPTIONAL_SECONDS = 2.0

# isl has one context, and so one operation counter, for the whole process.
_isl_lock = threading.RLock()
_deadline: float | None = None
"""The thread's CPU time at which the outermost budget ends."""


def require_within(count: int, limit: int, what: str, remedy: str) -> None:
    if count > limit:
        raise LimitError(f"{what} is {count}, and the limit is {limit}. {remedy}")


@contextmanager
def analysis_budget(activity: str) -> Iterator[None]:
    """Bound isl's effort and time inside the block. Nested blocks share the outermost budget."""
    with _isl_lock, _outermost_budget() if _deadline is None else nullcontext():
        try:
            yield
        except RecursionError as error:
            raise LimitError(
                f"{activity}: an expression nests too deeply. Give its parts names."
            ) from error
        except isl.Error as error:
            if not (spent := _spent(MAX_ISL_OPERATIONS, MAX_ANALYSIS_SECONDS)):
                raise
            raise LimitError(
                f"{activity} needs more than {spent}, the limit on analysis effort. Simplify the "
                "index expressions or split the kernel; a transform can also be asserted inside "
                "`with pf.unchecked():`."
            ) from error


@contextmanager
def _outermost_budget() -> Iterator[None]:
    global _deadline
    _count_operations(MAX_ISL_OPERATIONS)
    _deadline = time.thread_time() + MAX_ANALYSIS_SECONDS
    try:
        with abort_isl_after(MAX_ANALYSIS_SECONDS):
            yield
    finally:
        _deadline = None
        _count_operations(0)
        isl.DEFAULT_CONTEXT.resume()


@contextmanager
def allowance(spender: str, operations: int) -> Iterator[None]:
    """A smaller budget for optional work. What follows it starts with all the operations again."""
    with analysis_budget(spender):
        _count_operations(operations)
        try:
            with abort_isl_after(MAX_OPTIONAL_SECONDS):
                yield
        except isl.Error as error:
            if not (spent := _spent(operations, MAX_OPTIONAL_SECONDS)):
                raise
            raise LimitError(f"{spender} exceeded its budget of {spent}.") from error
        finally:
            _count_operations(MAX_ISL_OPERATIONS)
            if _deadline is not None and time.thread_time() < _deadline:
                isl.DEFAULT_CONTEXT.resume()


def _count_operations(limit: int) -> None:
    isl.DEFAULT_CONTEXT.reset_operations()
    isl.DEFAULT_CONTEXT.set_max_operations(limit)


def is_spent() -> bool:
    return _spent(MAX_ISL_OPERATIONS, MAX_ANALYSIS_SECONDS) is not None


def _spent(operations: int, seconds: float) -> str | None:
    """The part of a budget that has run out, if any has."""
    if isl.DEFAULT_CONTEXT.aborted():
        return f"{seconds:g} s"
    # The error that surfaces may be a later symptom, but a spent budget fails every allocation.
    try:
        isl.Val.int_from_si(isl.DEFAULT_CONTEXT, 0)
    except isl.Error:
        return f"{operations:,} isl operations"
    return None
