"""Kernels made by loopy, whose meaning is the order in which loopy would run them."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from constantdict import constantdict
from loopy import schedule
from loopy.symbolic import Reduction, ResolvedFunction, TypeCast

from polyfuse.errors import KernelError, PolyfuseError, first_line
from polyfuse.frontend.array_layouts import with_declared_layouts, with_separate_arrays
from polyfuse.frontend.declarations import (
    as_plain_array,
    with_inferred_shapes,
    with_offset_arguments,
)
from polyfuse.frontend.loopy_fields import check_fields
from polyfuse.ir import limits, tags
from polyfuse.ir.arithmetic_marks import with_marks
from polyfuse.ir.expressions import Expr, call, is_constant, is_integer, operands, rewrite
from polyfuse.ir.functions import ARITIES
from polyfuse.ir.instructions import Instruction, map_expressions, read_names, scopes_of
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.ordering import forced_nesting, nested
from polyfuse.ir.rules import expand_rules
from polyfuse.loopy_io.inlining import inline_callees, kernel_names

_PLACEMENT = ("id", "depends_on", "within_inames", "predicates", "priority", "groups")


def as_kernel(kernel: Any) -> Kernel:
    """`kernel` itself, or a loopy kernel as a `Kernel`."""
    if isinstance(kernel, Kernel):
        return kernel
    with limits.analysis_budget("Reading the kernel"):
        return _converted(single_kernel_unit(kernel))


def _converted(unit: Any) -> Kernel:
    unit = _unresolved(unit)
    entry = unit.default_entrypoint
    check_fields(
        entry, set().union(*(read_names(i, entry.substitutions) for i in entry.instructions))
    )
    try:
        instructions, loop_order = _loopy_order(unit)
    except PolyfuseError:
        raise
    except (lp.LoopyError, RuntimeError, ValueError) as error:
        raise KernelError(f"Loopy finds no order for this kernel: {first_line(error)}") from error
    entry = with_marks(entry.copy(instructions=instructions))
    kernel = adopt(unit.with_kernel(entry), loop_order)
    return with_declared_layouts(kernel, entry.temporary_variables)


def _unresolved(unit: Any) -> Any:
    """Calls of loopy's built-in functions by their names again, and NaN nodes as numbers."""
    entry, table = unit.default_entrypoint, unit.callables_table
    built_in = {
        key: function.name
        for key, function in table.items()
        if type(function).__module__.startswith("loopy.")
        and function.name in (*ARITIES, "max", "min")
    }

    def rule(node: Expr) -> Expr | None:
        if isinstance(node, p.NaN):
            return (node.data_type or float)("nan")
        function = node.function if isinstance(node, p.Call) else None
        if isinstance(function, ResolvedFunction) and function.name in built_in:
            return call(built_in[function.name], *rewrite(node.parameters, rule))
        return None

    rules = entry.substitutions.items()
    entry = entry.copy(
        instructions=[map_expressions(i, partial(rewrite, rule=rule)) for i in entry.instructions],
        substitutions=constantdict(
            {name: replace(each, expression=rewrite(each.expression, rule)) for name, each in rules}
        ),
    )
    table = constantdict({key: each for key, each in table.items() if key not in built_in})
    return unit.copy(callables_table=table).with_kernel(entry)


def _where_its_kernel_is(value: Any) -> str:
    if isinstance(getattr(value, "kernel", None), Kernel):
        return " Pass its .kernel, or .variant(x=x).kernel for the one that a call runs."
    if hasattr(type(value), "kernels"):
        return " Pass one of its .kernels."
    return ""


def single_kernel_unit(kernel: Any) -> Any:
    """A translation unit with one kernel, into which the kernels that it calls are inlined."""
    if isinstance(kernel, lp.LoopKernel):
        kernel = lp.make_program(kernel)
    if not isinstance(kernel, lp.TranslationUnit):
        raise KernelError(
            f"Expected a kernel from pf.make_kernel or loopy.make_kernel, not a "
            f"{type(kernel).__name__}.{_where_its_kernel_is(kernel)}"
        )
    entries = sorted(kernel.entrypoints) or kernel_names(kernel)
    if len(entries) != 1:
        raise KernelError(
            f"The translation unit has the kernels {', '.join(entries)}. Pick one with "
            "`.with_entrypoints(name)`."
        )
    return inline_callees(kernel.with_entrypoints(entries[0]))


def adopt(unit: Any, loop_order: list[str]) -> Kernel:
    """A kernel from a unit whose instruction list is in order already."""
    entry = unit.default_entrypoint
    used = {n for i in entry.instructions for s in scopes_of(i, entry.substitutions) for n in s}
    declared = entry.arg_dict
    entry = entry.copy(
        args=with_offset_arguments(
            [a if isinstance(a, lp.ValueArg) else as_plain_array(a) for a in entry.args]
        ),
        temporary_variables={n: as_plain_array(t) for n, t in entry.temporary_variables.items()},
        loop_priority=frozenset(),
        linearization=None,
        state=lp.KernelState.INITIAL,
    )
    order = tuple(iname for iname in loop_order if iname in used)
    kernel = with_inferred_shapes(Kernel(unit.with_kernel(entry), order))
    return with_separate_arrays(kernel, declared)


def _skeleton(entry: Any) -> Any:
    """The kernel with the same accesses and reductions, but all in integers.

    Loopy orders only kernels whose types and functions it knows, and neither changes the order.
    """

    def plain(expr: Expr) -> Expr:
        return rewrite(expr, simplest)

    def simplest(node: Expr) -> Expr | None:
        if isinstance(node, p.Call | p.Quotient | p.Power | p.Lookup | TypeCast):
            return p.Sum((0, *map(plain, operands(node))))
        if isinstance(node, p.Variable) and node.name not in known:
            return 1
        return 1 if is_constant(node) and not is_integer(node) else None

    def assignment(insn: Instruction) -> Instruction:
        # Loopy renames an instruction with several results, and it could not be found again.
        if isinstance(insn, lp.CallInstruction) and isinstance(insn.expression, Reduction):
            terms = p.Sum((0, *operands(insn.expression.expr)))
            common = {name: getattr(insn, name) for name in _PLACEMENT}
            insn = lp.Assignment(
                insn.assignees[0], Reduction("sum", insn.expression.inames, terms), **common
            )
        return map_expressions(insn, lambda expr: plain(expand_rules(expr, entry.substitutions)))

    def as_integer(variable: Any) -> Any:
        if getattr(variable, "initializer", None) is not None:
            variable = variable.copy(initializer=None, read_only=False)
        if isinstance(variable, lp.TemporaryVariable):
            variable = variable.copy(base_storage=None, offset=0)
        return variable.copy(dtype=lp.to_loopy_type(np.int32, for_atomic=_is_atomic(variable)))

    known = entry.all_variable_names()
    return entry.copy(
        instructions=[assignment(insn) for insn in entry.instructions],
        substitutions={},
        state=lp.KernelState.INITIAL,
        args=[as_integer(arg) for arg in entry.args],
        temporary_variables={n: as_integer(t) for n, t in entry.temporary_variables.items()},
    )


def _is_atomic(variable: Any) -> bool:
    return isinstance(variable.dtype, lp.types.AtomicType)


def _loopy_order(unit: Any) -> tuple[list[Instruction], list[str]]:
    entry = unit.default_entrypoint
    items = entry.linearization
    if items is None:
        with lp.CacheMode(False), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ready = lp.preprocess_program(lp.make_program(_skeleton(entry)))
            linear = lp.get_one_linearized_kernel(ready.default_entrypoint, ready.callables_table)
        items = linear.linearization

    fresh_id = entry.get_instruction_id_generator()
    instructions: list[Instruction] = []
    open_loops: list[str] = []
    pairs: set[tuple[str, str]] = set()
    entered: list[str] = []
    for position, item in enumerate(items):
        if isinstance(item, schedule.EnterLoop):
            open_loops.append(item.iname)
            entered.append(item.iname)
            pairs.update(pairwise(iname for iname in open_loops if iname in entry.inames))
        elif isinstance(item, schedule.LeaveLoop):
            open_loops.pop()
        elif isinstance(item, schedule.RunInstruction) and item.insn_id in entry.id_to_insn:
            instructions.append(entry.id_to_insn[item.insn_id])
        elif isinstance(item, schedule.Barrier):
            # A barrier ends the parallel loops that it spans, whatever inames it was written in.
            loops = set(open_loops)
            if item.synchronization_kind == "local":
                ids = (getattr(later, "insn_id", None) for later in items[position:])
                following = next((entry.id_to_insn[i] for i in ids if i in entry.id_to_insn), None)
                around = following.within_inames if following else ()
                loops.update(i for i in around if tags.is_group(tags.tag_name(entry, i)))
            barrier = lp.BarrierInstruction(
                item.originating_insn_id or fresh_id("barrier"),
                within_inames=frozenset(loops) & entry.all_inames(),
                synchronization_kind=item.synchronization_kind,
                mem_kind=item.mem_kind,
            )
            instructions.append(barrier)
    placed = {insn.id for insn in instructions}
    for insn in entry.instructions:
        if isinstance(insn, lp.MultiAssignmentBase) and insn.id not in placed:
            raise KernelError(f"Loopy's order for this kernel leaves out `{insn}`.")

    hardware = [iname for iname in entry.inames if tags.is_hardware(tags.tag_name(entry, iname))]
    hardware.sort(key=lambda iname: (str(tags.tag_name(entry, iname))[0], iname))
    order = list(dict.fromkeys([*hardware, *entered, *sorted(entry.inames)]))
    forced = forced_nesting(entry.copy(instructions=instructions))
    pairs.update(pair for pair in forced if not set(pair) <= set(entered))
    return instructions, nested([iname for iname in order if iname in entry.inames], pairs)
