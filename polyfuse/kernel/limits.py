"""Limits that turn a hang into a quick refusal. doc/limits.md lists them."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import islpy as isl

from polyfuse.errors import LimitError

MAX_LOOP_DEPTH = 24
MAX_STATEMENTS = 2000
MAX_UNROLLED_STATEMENTS = 8192
MAX_RULE_INVOCATIONS = 4096
MAX_ISL_OPERATIONS = 30_000_000
MAX_SCHEDULER_OPERATIONS = 2_000_000
MAX_LIVENESS_OPERATIONS = 1_000_000

# isl has one context, and so one operation counter, for the whole process.
_isl_lock = threading.RLock()
_budget_depth = 0


def require_within(count: int, limit: int, what: str, remedy: str) -> None:
    if count > limit:
        raise LimitError(f"{what} is {count}, and the limit is {limit}. {remedy}")


@contextmanager
def analysis_budget(activity: str) -> Iterator[None]:
    """Bound isl's effort inside the block. Nested blocks share the outermost budget."""
    global _budget_depth
    context = isl.DEFAULT_CONTEXT
    with _isl_lock:
        if _budget_depth == 0:
            context.reset_operations()
            context.set_max_operations(MAX_ISL_OPERATIONS)
        _budget_depth += 1
        try:
            yield
        except RecursionError as error:
            raise LimitError(
                f"{activity}: an expression nests too deeply. Give its parts names."
            ) from error
        except isl.Error as error:
            if not _budget_is_spent():
                raise
            raise LimitError(
                f"{activity} needs more than {MAX_ISL_OPERATIONS:,} isl operations, the limit on "
                "analysis effort. Simplify the index expressions or split the kernel; a "
                "transform can also be asserted inside `with pf.unchecked():`."
            ) from error
        finally:
            _budget_depth -= 1
            if _budget_depth == 0:
                context.set_max_operations(0)


@contextmanager
def allowance(spender: str, operations: int) -> Iterator[None]:
    """A smaller budget for optional work. What follows it starts with the whole budget again."""
    context = isl.DEFAULT_CONTEXT
    with analysis_budget(spender):
        context.reset_operations()
        context.set_max_operations(operations)
        try:
            yield
        except isl.Error as error:
            if not _budget_is_spent():
                raise
            raise LimitError(f"{spender} exceeded its budget of {operations:,} steps.") from error
        finally:
            context.reset_operations()
            context.set_max_operations(MAX_ISL_OPERATIONS)


def _budget_is_spent() -> bool:
    # The error that surfaces may be a later symptom, but a spent budget fails every allocation.
    try:
        isl.Val.int_from_si(isl.DEFAULT_CONTEXT, 0)
    except isl.Error:
        return True
    return False
