"""The order in which loopy runs a kernel."""

from __future__ import annotations

import warnings
from typing import Any

import loopy
from loopy.diagnostic import MissingBarrierError
from loopy.schedule import Barrier, EnterLoop, LeaveLoop, RunInstruction


def linearization_of(kernel: Any) -> list[Any]:
    """The items that loopy's linearizer gives for a kernel whose types are known."""
    with loopy.CacheMode(False), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        unit = loopy.preprocess_program(loopy.make_program(kernel))
        linear = loopy.get_one_linearized_kernel(unit.default_entrypoint, unit.callables_table)
    return linear.linearization


def linearized(unit: Any) -> Any:
    return loopy.linearize(loopy.preprocess_program(unit)).default_entrypoint


def preprocessed(kernel: Any, callables_table: Any) -> tuple[Any, Any]:
    """The kernel and its table, ready for a linearizer."""
    if kernel.state >= loopy.KernelState.PREPROCESSED:
        return kernel, callables_table
    unit = loopy.make_program(kernel).copy(callables_table=callables_table)
    unit = loopy.preprocess_program(unit.with_kernel(kernel).with_entrypoints(kernel.name))
    return unit[kernel.name], unit.callables_table
