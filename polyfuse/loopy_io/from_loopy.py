"""Kernels made by loopy, whose meaning is the order in which loopy would run them."""

from __future__ import annotations

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pymbolic.primitives as p
from constantdict import constantdict
from pytools.graph import CycleError

from polyfuse.adapter import (
    Assignment,
    AtomicType,
    BarrierInstruction,
    CInstruction,
    LoopKernel,
    LoopyError,
    MultiAssignmentBase,
    NoOpInstruction,
    Reduction,
    TemporaryVariable,
    TranslationUnit,
    TypeCast,
    ValueArg,
    make_program,
    to_loopy_type,
)
from polyfuse.adapter.callables import ResolvedFunction, is_built_in
from polyfuse.adapter.library import KernelState
from polyfuse.adapter.linearization import (
    Barrier,
    EnterLoop,
    LeaveLoop,
    MissingBarrierError,
    RunInstruction,
    linearization_of,
)
from polyfuse.errors import KernelError, PolyfuseError, first_line, unknown_name
from polyfuse.frontend.array_layouts import (
    with_declared_layouts,
    with_indices_of,
    with_separate_arrays,
)
from polyfuse.frontend.declarations import (
    as_plain_array,
    with_assumed_sizes,
    with_inferred_shapes,
    with_offset_arguments,
)
from polyfuse.frontend.foreign_code import c_code_as_call, symbols_as_calls
from polyfuse.frontend.loopy_fields import check_fields
from polyfuse.frontend.scalarization import REDUCTION_STEP, scalarized
from polyfuse.ir import limits, tags
from polyfuse.ir.arithmetic_marks import with_marks
from polyfuse.ir.expressions import (
    Expr,
    call,
    is_constant,
    is_integer,
    is_named_call,
    nan_as_number,
    operands,
    rewrite,
)
from polyfuse.ir.instructions import PLACEMENT, Instruction, map_expressions, map_kernel, scopes_of
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.ordering import forced_nesting, nested
from polyfuse.ir.rules import expand_rules
from polyfuse.ir.variables import map_variables
from polyfuse.loopy_io.inlining import inline_callees, kernel_names, uncalled_kernels


def as_kernel(kernel: Any) -> Kernel:
    """`kernel` itself, or a loopy kernel as a `Kernel`."""
    if isinstance(kernel, Kernel):
        return kernel
    with limits.analysis_budget("Reading the kernel"):
        return _converted(single_kernel_unit(kernel))


def _converted(unit: Any) -> Kernel:
    unit = _unresolved(unit.with_kernel(tags.without_ilp_around_bounds(unit.default_entrypoint)))
    entry = unit.default_entrypoint
    check_fields(entry)
    try:
        instructions, loop_order = _loopy_order(unit)
    except PolyfuseError:
        raise
    except MissingBarrierError as error:
        cause = first_line(error).partition(" (add ")[0]
        raise KernelError(f"{cause}. Put `... gbarrier` between the two statements.") from error
    except (LoopyError, RuntimeError, ValueError, CycleError) as error:
        raise KernelError(f"Loopy finds no order for this kernel: {first_line(error)}") from error
    unit = scalarized(_with_foreign_code(unit.with_kernel(entry.copy(instructions=instructions))))
    entry = with_marks(with_assumed_sizes(unit.default_entrypoint))
    kernel = adopt(unit.with_kernel(entry), loop_order)
    return with_declared_layouts(kernel, entry.temporary_variables)


def _with_foreign_code(unit: Any) -> Any:
    entry, table = unit.default_entrypoint, dict(unit.callables_table)
    variables = {**entry.arg_dict, **entry.temporary_variables}
    parameters = (name for rule in entry.substitutions.values() for name in rule.arguments)
    known = entry.all_variable_names().union(parameters)
    instructions = [
        c_code_as_call(insn, variables, (), table) if isinstance(insn, CInstruction) else insn
        for insn in entry.instructions
    ]
    as_calls = partial(symbols_as_calls, entry=entry, known=known, table=table)
    entry = map_kernel(entry.copy(instructions=instructions), as_calls)
    return unit.copy(callables_table=constantdict(table)).with_kernel(entry)


def _unresolved(unit: Any) -> Any:
    """Calls of loopy's built-in functions by their names again, and NaN nodes as numbers."""
    entry, table = unit.default_entrypoint, unit.callables_table
    built_in = {key: function.name for key, function in table.items() if is_built_in(function)}

    def rule(node: Expr) -> Expr | None:
        if isinstance(node, p.NaN):
            return nan_as_number(node)
        if isinstance(node, Reduction) and not node.inames and not node.is_tuple_typed:
            return rewrite(node.expr, rule)
        if not isinstance(node, p.Call):
            return None
        if not is_named_call(node):
            operation = getattr(node.function, "function", node.function).reduction_op
            return call(f"{REDUCTION_STEP}{operation}", *rewrite(node.parameters, rule))
        if isinstance(node.function, ResolvedFunction) and node.function.name in built_in:
            return call(built_in[node.function.name], *rewrite(node.parameters, rule))
        return None

    table = constantdict({key: each for key, each in table.items() if key not in built_in})
    entry = map_kernel(entry, partial(rewrite, rule=rule))
    return unit.copy(callables_table=table).with_kernel(entry)


def is_kernel(value: Any) -> bool:
    """Whether `as_kernel` takes it."""
    return isinstance(value, Kernel | TranslationUnit | LoopKernel)


def has_kernel(value: Any) -> bool:
    """Whether it is the result of `jit` or `compile` for a kernel, or one of its variants."""
    return isinstance(getattr(value, "kernel", None), Kernel)


def unwrapped(value: Any) -> Any:
    return value.kernel if has_kernel(value) else value


def _where_its_kernel_is(value: Any) -> str:
    if has_kernel(value):
        return " Pass its .kernel, or .variant(x=x).kernel for the one that a call runs."
    if hasattr(type(value), "kernels"):
        return " Pass one of its .kernels."
    return ""


def with_entrypoint(kernel: Any, name: str | None) -> Any:
    """The kernel, or that kernel of a translation unit, which `name` picks."""
    if name is None:
        return kernel
    known = kernel_names(kernel) if isinstance(kernel, TranslationUnit) else [kernel.name]
    if name not in known:
        raise KernelError(unknown_name("entrypoint", name, known))
    return kernel.with_entrypoints(name) if isinstance(kernel, TranslationUnit) else kernel


def single_kernel_unit(kernel: Any) -> Any:
    """A translation unit with one kernel, into which the kernels that it calls are inlined."""
    if isinstance(kernel, LoopKernel):
        kernel = make_program(kernel)
    if not isinstance(kernel, TranslationUnit):
        raise KernelError(
            f"Expected a kernel from pf.make_kernel or loopy.make_kernel, not a "
            f"{type(kernel).__name__}.{_where_its_kernel_is(kernel)}"
        )
    entries = sorted(kernel.entrypoints) or sorted(uncalled_kernels(kernel))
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
    entry = map_variables(entry, lambda v: v if isinstance(v, ValueArg) else as_plain_array(v))
    entry = entry.copy(
        args=with_offset_arguments(entry.args),
        loop_priority=frozenset(),
        linearization=None,
        state=KernelState.INITIAL,
    )
    order = tuple(iname for iname in loop_order if iname in used)
    kernel = with_inferred_shapes(Kernel(unit.with_kernel(entry), order))
    return with_separate_arrays(with_indices_of(kernel, declared), declared)


def _skeleton(entry: Any) -> Any:
    """The kernel with the same accesses and reductions, but all in integers.

    Loopy orders only kernels whose types and functions it knows, and neither changes the order.
    """

    def plain(expr: Expr) -> Expr:
        return rewrite(expand_rules(expr, entry.substitutions), simplest)

    def simplest(node: Expr) -> Expr | None:
        if isinstance(node, p.Call | p.Quotient | p.Power | p.Lookup | TypeCast):
            return p.Sum((0, *map(plain, operands(node))))
        if isinstance(node, p.Variable) and node.name not in known:
            return 1
        return 1 if is_constant(node) and not is_integer(node) else None

    def assignments(insn: Instruction) -> list[Instruction]:
        """One for each result. Loopy would rename an instruction that has several."""
        if not isinstance(insn, MultiAssignmentBase | CInstruction):
            return [map_expressions(insn, plain)]
        targets = [t.aggregate if isinstance(t, p.Lookup) else t for t in insn.assignees]
        if isinstance(insn, Assignment):
            return [map_expressions(insn.copy(assignee=targets[0]), plain)]
        common = {name: getattr(insn, name) for name in PLACEMENT}
        if not targets:
            return [map_expressions(NoOpInstruction(**common), plain)]
        value = getattr(insn, "expression", 0)
        if isinstance(value, Reduction):
            value = Reduction("sum", value.inames, p.Sum((0, *operands(value.expr))))
        first = Assignment(targets[0], value, **common)
        others = (first.copy(id=fresh_id(insn.id), assignee=t, expression=0) for t in targets[1:])
        return [map_expressions(each, plain) for each in (first, *others)]

    def as_integer(variable: Any) -> Any:
        if getattr(variable, "initializer", None) is not None:
            variable = variable.copy(initializer=None, read_only=False)
        if isinstance(variable, TemporaryVariable):
            variable = variable.copy(base_storage=None, offset=0)
        is_atomic = isinstance(variable.dtype, AtomicType)
        return variable.copy(dtype=to_loopy_type(np.int32, for_atomic=is_atomic))

    known, fresh_id = entry.all_variable_names(), entry.get_instruction_id_generator()
    instructions = [each for insn in entry.instructions for each in assignments(insn)]
    entry = entry.copy(instructions=instructions, substitutions={}, state=KernelState.INITIAL)
    return map_variables(entry, as_integer)


def _loopy_order(unit: Any) -> tuple[list[Instruction], list[str]]:
    entry = unit.default_entrypoint
    items = entry.linearization
    if items is None:
        items = linearization_of(_skeleton(entry))

    fresh_id = entry.get_instruction_id_generator()
    instructions: list[Instruction] = []
    open_loops: list[str] = []
    pairs: set[tuple[str, str]] = set()
    entered: list[str] = []
    for position, item in enumerate(items):
        if isinstance(item, EnterLoop):
            open_loops.append(item.iname)
            entered.append(item.iname)
            pairs.update(pairwise(iname for iname in open_loops if iname in entry.inames))
        elif isinstance(item, LeaveLoop):
            open_loops.pop()
        elif isinstance(item, RunInstruction) and item.insn_id in entry.id_to_insn:
            instructions.append(entry.id_to_insn[item.insn_id])
        elif isinstance(item, Barrier):
            # A barrier ends the parallel loops that it spans, whatever inames it was written in.
            loops = set(open_loops)
            if item.synchronization_kind == "local":
                ids = (getattr(later, "insn_id", None) for later in items[position:])
                following = next((entry.id_to_insn[i] for i in ids if i in entry.id_to_insn), None)
                around = following.within_inames if following else ()
                loops.update(i for i in around if tags.is_group(tags.tag_name(entry, i)))
            barrier = BarrierInstruction(
                item.originating_insn_id or fresh_id("barrier"),
                within_inames=frozenset(loops) & entry.all_inames(),
                synchronization_kind=item.synchronization_kind,
                mem_kind=item.mem_kind,
            )
            instructions.append(barrier)
    placed = {insn.id for insn in instructions}
    for insn in entry.instructions:
        if isinstance(insn, MultiAssignmentBase | CInstruction) and insn.id not in placed:
            raise KernelError(f"Loopy's order for this kernel leaves out `{insn}`.")

    hardware = [iname for iname in entry.inames if tags.is_hardware(tags.tag_name(entry, iname))]
    hardware.sort(key=lambda iname: (str(tags.tag_name(entry, iname))[0], iname))
    order = list(dict.fromkeys([*hardware, *entered, *sorted(entry.inames)]))
    forced = forced_nesting(entry.copy(instructions=instructions))
    pairs.update(pair for pair in forced if not set(pair) <= set(entered))
    return instructions, nested([iname for iname in order if iname in entry.inames], pairs)
