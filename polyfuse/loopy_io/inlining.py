"""Inlining the kernels that a loopy kernel calls, with the meaning that the calls have."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import Assignment, CallableKernel, CallInstruction, library
from polyfuse.adapter.callables import SubArrayRef
from polyfuse.adapter.library import pw_aff_to_expr
from polyfuse.errors import KernelError
from polyfuse.frontend.text import needs_callee
from polyfuse.ir.expressions import (
    Expr,
    add,
    free_names,
    indices,
    is_named_call,
    name_of,
    substitute,
    walk,
)
from polyfuse.ir.instructions import PLACEMENT, expressions_of


def kernel_names(unit: Any) -> list[str]:
    return [name for name, c in unit.callables_table.items() if isinstance(c, CallableKernel)]


def _calls(unit: Any) -> list[Expr]:
    instructions = (insn for name in kernel_names(unit) for insn in unit[name].instructions)
    parts = (expressions_of(insn, {}) for insn in instructions)
    return [node for part in parts for node in walk(part) if is_named_call(node)]


def uncalled_kernels(unit: Any) -> frozenset[str]:
    return frozenset(kernel_names(unit)).difference(map(name_of, _calls(unit)))


def _open_calls(unit: Any) -> list[Any]:
    """The instructions that call what the unit lacks, or pass arrays to anything but a kernel."""
    return [
        insn
        for name in kernel_names(unit)
        for insn in unit[name].instructions
        if needs_callee(insn)
        and name_of(insn.expression) not in kernel_names(unit)
        and (_passes_arrays(insn) or name_of(insn.expression) not in unit.callables_table)
    ]


def _passes_arrays(insn: Any) -> bool:
    return any(isinstance(node, SubArrayRef) for node in walk(expressions_of(insn, {})))


def is_complete(unit: Any) -> bool:
    """Whether it can be inlined. `pack_and_unpack_args_for_call` may yet reshape a sub-array."""
    names = kernel_names(unit)
    calls = (insn for name in names for insn in unit[name].instructions if needs_callee(insn))
    return not _open_calls(unit) and not any(
        _has_other_rank(*pair)
        for insn in calls
        if name_of(insn.expression) in names
        for pair in _passed(insn, unit[name_of(insn.expression)])
    )


def _passed(insn: Any, callee: Any) -> list[tuple[Any, Expr]]:
    """The callee's arguments, each with what the call gives for it."""
    inputs = zip((arg for arg in callee.args if arg.is_input), insn.expression.parameters)
    return [*inputs, *zip((arg for arg in callee.args if arg.is_output), insn.assignees)]


def _has_other_rank(arg: Any, given: Expr) -> bool:
    shape = getattr(arg, "shape", None)
    is_array = isinstance(given, SubArrayRef) and isinstance(shape, tuple) and shape != (1,)
    return is_array and len(arg.shape) != len(given.swept_inames)


def inline_callees(unit: Any) -> Any:
    (entry,) = unit.entrypoints
    for insn in _open_calls(unit):
        name = name_of(insn.expression)
        raise KernelError(
            f"`{insn.expression}` passes arrays, so {name!r} must be a kernel. Add it first, as "
            "in pf.merge([kernel, pf.make_function(...)])."
            if _passes_arrays(insn)
            else f"`{insn.expression}` has {len(insn.assignees)} results. Define {name!r} first, "
            "with pf.register_callable or pf.merge."
        )
    if kernel_names(unit) == [entry]:
        return unit
    for name in kernel_names(unit):
        kernel = unit[name]
        calls = [_prepared(insn, kernel, unit) for insn in kernel.instructions]
        unit = unit.with_kernel(kernel.copy(instructions=calls))
    # Loopy makes a copy of a callee for each layout that it is called with.
    while callees := [name for name in kernel_names(unit) if name != entry]:
        unit = library.inline_callable_kernel(unit, callees[0])
        if callees[0] in unit.callables_table:
            raise KernelError(
                f"The kernel {callees[0]!r} must be called by a statement of its own."
            )
    return unit


def _prepared(insn: Any, caller: Any, unit: Any) -> Any:
    if not is_named_call(getattr(insn, "expression", None)):
        return insn
    if name_of(insn.expression) not in kernel_names(unit):
        return insn
    if isinstance(insn, Assignment):
        placement = {name: getattr(insn, name) for name in PLACEMENT}
        target = p.Subscript(p.Variable(name_of(insn.assignee)), indices(insn.assignee))
        insn = CallInstruction((SubArrayRef((), target),), insn.expression, **placement)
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
    written = set(insn.assignee_var_names())
    for arg, given in _passed(insn, callee):
        if not isinstance(given, SubArrayRef):
            for name in sorted(free_names(given) & written):
                raise KernelError(
                    f"`{insn.expression}` writes {name!r}, and also takes its value as "
                    f"{arg.name!r}. Store that value in a temporary first."
                )
        elif _has_other_rank(arg, given):
            raise KernelError(
                f"`{given}` has {len(given.swept_inames)} axes, but {arg.name!r} of "
                f"{callee.name!r} has {len(arg.shape)}."
            )
