"""A pipeline inside a jitted function: its arguments and its kernels as a part of the trace."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from polyfuse.pipeline.parameters import Parameter, accept_array
from polyfuse.tracing.arrays import Tracer, as_array, as_operand
from polyfuse.tracing.ops.kernels import check_later, in_memory
from polyfuse.tracing.scalars import Scalar, concrete, is_traced
from polyfuse.tracing.trace import ACTIVE, LOCK, NeedsPython, Trace


def current_trace() -> Trace | None:
    """The one that this thread is making."""
    if not ACTIVE:
        return None
    with LOCK:
        return ACTIVE[-1] if ACTIVE else None


def as_input(trace: Trace | None, array: Any) -> Any:
    return accept_array("array", array) if trace is None else in_memory(as_array(trace, array))


def traced_argument(trace: Trace, parameter: Parameter, value: Any) -> Tracer | Scalar:
    """Like `Parameter.argument`. Each call of the jitted function checks its own value."""
    if type(value) is Scalar:
        return value._derived(parameter.argument, value)
    if is_traced(type(value)):
        return _traced_array(trace, parameter, as_operand(trace, value))
    if parameter._is_repeatable(value):
        return Scalar(trace, trace.compute(partial(parameter.argument, value)))
    argument = parameter.argument(concrete(value))
    if np.ndim(argument):
        return as_array(trace, argument)
    return Scalar(trace, trace.compute(lambda: argument))


def _traced_array(trace: Trace, parameter: Parameter, array: Tracer) -> Tracer:
    if not array.ndim:
        raise trace.stop(NeedsPython(f"a pipeline's {parameter.name} is an array without axes"))
    if parameter.dtype is None and parameter.valid is None:
        return array
    check_later(trace, parameter.argument, array)
    converted = parameter._canonical(array)
    return converted if parameter.dtype is None else converted.astype(parameter.dtype, copy=False)


def example_of(argument: Any, *, fixed: bool) -> Any:
    """Its type and shape. If it is `fixed`, the trace holds only for a number's present value."""
    if type(argument) is Tracer:
        return np.broadcast_to(argument.dtype.type(0), argument._view.shape)
    return concrete(argument) if fixed else argument._trace.values[argument._slot]


def require(trace: Trace | None, check: Callable[..., Any], *arrays: Any) -> None:
    """Call `check` now, or else when the traced function's kernels have run."""
    if trace is None:
        check(*arrays)
    else:
        check_later(trace, lambda *own: check(*(accept_array("array", x) for x in own)), *arrays)
