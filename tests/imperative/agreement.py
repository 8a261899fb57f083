"""Comparing a function under `pf.jit` with the same function in plain Python."""

import copy
import warnings

import numpy as np

import polyfuse as pf
from tests.tracing.agreement import assert_same


def _outcome(function, arguments):
    try:
        return function(*arguments)
    except (ArithmeticError, AssertionError, LookupError, NameError, ValueError) as error:
        return type(error)


def check(function, *calls, strict=True, ulps=64):
    """Each call is a tuple of arguments, or what makes one. Returns the jitted function."""
    jitted = pf.jit(function, strict=strict)
    for call in calls:
        ours, theirs = (call() if callable(call) else copy.deepcopy(call) for _ in range(2))
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            expected = _outcome(function, theirs)
        assert_same(_outcome(jitted, ours), expected, ulps)
        assert_same(list(map(_state, ours)), list(map(_state, theirs)), ulps)
    return jitted


def _state(value):
    value = vars(value) if hasattr(value, "__dict__") else value
    return list(value.items()) if isinstance(value, dict) else value


def source_of(jitted):
    return "\n".join(segment.source for segment in jitted._segments)


def in_a_segment(function):
    """A loop keeps the tracer away, if its bytecode can go round."""

    def looped(*arguments):
        while True:
            if arguments:
                return function(*arguments)

    return looped
