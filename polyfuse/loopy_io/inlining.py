"""Inlining the kernels that a loopy kernel calls, with the meaning that the calls have."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import loopy as lp
import pymbolic.primitives as p
from loopy.symbolic import SubArrayRef, pw_aff_to_expr

from polyfuse.errors import KernelError
from polyfuse.ir.expressions import Expr, add, free_names, name_of, substitute


def kernel_names(unit: Any) -> list[str]:
    return [name for name, c in unit.callables_table.items() if isinstance(c, lp.CallableKernel)]


def inline_callees(unit: Any) -> Any:
    (entry,) = unit.entrypoints
    if kernel_names(unit) == [entry]:
        return unit
    for name in kernel_names(unit):
        kernel = unit[name]
        calls = [_prepared(insn, kernel, unit) for insn in kernel.instructions]
        unit = unit.with_kernel(kernel.copy(instructions=calls))
    # Loopy makes a copy of a callee for each layout that it is called with.
    while callees := [name for name in kernel_names(unit) if name != entry]:
        unit = lp.inline_callable_kernel(unit, callees[0])
        if callees[0] in unit.callables_table:
            raise KernelError(
                f"The kernel {callees[0]!r} must be called by a statement of its own."
            )
    return unit


def _prepared(insn: Any, caller: Any, unit: Any) -> Any:
    if not isinstance(insn, lp.CallInstruction) or not isinstance(insn.expression, p.Call):
        return insn
    if name_of(insn.expression) not in kernel_names(unit):
        return insn
    _check_call(insn, unit[name_of(insn.expression)])
    parameters = tuple(_from_zero(each, caller) for each in insn.expression.parameters)
    return insn.copy(
        assignees=tuple(_from_zero(each, caller) for each in insn.assignees),
        expression=replace(insn.expression, parameters=parameters),
    )


def _from_zero(argument: Expr, caller: Any) -> Expr:
    """A sub-array starts where its loops do, but loopy's inliner takes them to start at 0."""
    if not isinstance(argument, SubArrayRef):
        return argument
    shifted = {
        iname.name: add(
            iname, pw_aff_to_expr(caller.get_iname_bounds(iname.name).lower_bound_pw_aff)
        )
        for iname in argument.swept_inames
    }
    return SubArrayRef(argument.swept_inames, substitute(argument.subscript, shifted))


def _check_call(insn: Any, callee: Any) -> None:
    """The inliner substitutes arguments as text."""
    inputs = zip((arg for arg in callee.args if arg.is_input), insn.expression.parameters)
    outputs = zip((arg for arg in callee.args if arg.is_output), insn.assignees)
    written = set(insn.assignee_var_names())
    for arg, given in (*inputs, *outputs):
        shape = getattr(arg, "shape", None)
        if not isinstance(given, SubArrayRef):
            for name in sorted(free_names(given) & written):
                raise KernelError(
                    f"`{insn.expression}` writes {name!r}, and also takes its value as "
                    f"{arg.name!r}. Store that value in a temporary first."
                )
        elif isinstance(shape, tuple) and len(shape) != len(given.swept_inames) and shape != (1,):
            raise KernelError(
                f"`{given}` has {len(given.swept_inames)} axes, but {arg.name!r} of "
                f"{callee.name!r} has {len(shape)}."
            )
