"""A kernel as an ordinary loopy kernel, which plain loopy can generate and run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import pymbolic.primitives as p
from constantdict import constantdict

from polyfuse.adapter import Reduction
from polyfuse.adapter.domains import assumptions_of, domains_of, with_sets
from polyfuse.adapter.layouts import VectorArrayDimTag
from polyfuse.ir import limits, tags
from polyfuse.ir.arithmetic_marks import NumpyArithmetic, mark_of
from polyfuse.ir.expressions import Expr, contains, free_names, indices, rewrite, walk
from polyfuse.ir.instructions import (
    expressions_of,
    map_expressions,
    map_kernel,
    read_names,
    with_dependencies,
    written_names,
)
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Loop, Nest, Node, loops_in, statements_in
from polyfuse.ir.parallel.barriers import with_barriers
from polyfuse.ir.parallel.hardware import axes_up_to_last, in_lockstep, software_loops
from polyfuse.ir.parallel.launches import LaunchStage, Relaunch, divide, stages_in
from polyfuse.ir.parallel.reductions import lower_parallel_reductions
from polyfuse.ir.parallel.sync_dependences import SyncDependences
from polyfuse.ir.statements import Statement
from polyfuse.loopy_io.capabilities import Allocation, allocation_of, in_local_memory, plain_tags
from polyfuse.loopy_io.explicit_schedule import spell_out
from polyfuse.loopy_io.literals import data_type, with_typed_literals
from polyfuse.loopy_io.unmarking import without_marks

_MAX_NESTED_TERMS = 32


def to_loopy(kernel: Kernel) -> Any:
    """An ordinary loopy translation unit that runs in this kernel's order."""
    if "_exported" not in vars(kernel):
        entry = without_marks(_export(kernel.nest, kernel.loop_order), kernel.nest)
        vars(kernel)["_exported"] = kernel.unit.with_kernel(entry)
    return vars(kernel)["_exported"]


def _export(nest: Nest, loop_order: Sequence[str]) -> Any:
    """The kernel's own instructions where loopy can take them, and otherwise its statements."""
    with limits.analysis_budget("Exporting the kernel"):
        lowered = lower_parallel_reductions(nest)
        dependences = SyncDependences(lowered)
        parts = divide(_without_dead(lowered, in_lockstep(lowered, lowered.body)), dependences)
        stage_of = {s: stage for stage in stages_in(parts) for s in stage.statements}
        allocations = {
            name: allocation_of(dependences, name, stage_of) for name in lowered.temporaries
        }
        is_whole = lowered is nest and not any(_is_dead(nest, s) for s in nest.statements)
        if is_whole and _suits_loopy(dependences, parts, allocations):
            kernel, placed = _as_written(nest, loop_order, allocations), "global"
        else:
            kernel, placed = spell_out(dependences, parts, allocations), "any"
        kernel = _with_plain_sizes(nest, kernel)
        kernel = _without_more_barriers(with_dependencies(kernel, chained=True), placed)
        return _as_if_parsed(kernel, is_numpy=not any(map(mark_of, nest.kernel.instructions)))


def _as_if_parsed(kernel: Any, *, is_numpy: bool) -> Any:
    """`loopy.t_unit_to_python` takes only a kernel that it can read back from its text."""

    def bare(node: Expr) -> Expr | None:
        if isinstance(node, p.Sum) and 2 < len(node.children) <= _MAX_NESTED_TERMS:
            return reduce(lambda *pair: p.Sum(pair), rewrite(node.children, bare))
        if not isinstance(node, p.Subscript) or len(indices(node)) != 1:
            return None
        return p.Subscript(node.aggregate, rewrite(indices(node)[0], bare))

    instructions, later = [], set[str]()
    for insn in reversed(kernel.instructions):
        # Loopy would let a read wait for a later write, unless the dependencies are final.
        is_final = not later.isdisjoint(read_names(insn, kernel.substitutions))
        marks = {NumpyArithmetic()} if is_numpy else set()
        instructions.append(insn.copy(depends_on_is_final=is_final, tags=insn.tags | marks))
        later |= written_names(insn)
    return map_kernel(kernel.copy(instructions=instructions[::-1]), partial(rewrite, rule=bare))


def _is_dead(nest: Nest, statement: Statement) -> bool:
    return statement.region.intersect(nest.assumptions).is_empty()


def _without_dead(nest: Nest, nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Loopy refuses a loop that is empty at all sizes."""
    kept: list[Node] = []
    for node in nodes:
        if isinstance(node, Loop):
            body = _without_dead(nest, node.body)
            kept += [Loop(node.iname, body)] if body else []
        elif not _is_dead(nest, node):
            kept.append(node)
    return tuple(kept)


def _suits_loopy(
    dependences: SyncDependences,
    parts: Sequence[LaunchStage | Relaunch],
    allocations: Mapping[str, Allocation],
) -> bool:
    nest = dependences.nest
    if not parts:
        return True
    stage = parts[0]
    if (
        len(parts) > 1
        or not isinstance(stage, LaunchStage)
        or any(allocation.axes for allocation in allocations.values())
    ):
        return False
    pieces = Counter(loop.iname for loop in loops_in(in_lockstep(nest, nest.body)))
    axes = set(axes_up_to_last(stage.axes))
    if any(count > 1 for count in pieces.values()) or not _has_plain_reductions(nest):
        return False
    if any(dependences.axes[statement].keys() != axes for statement in stage.statements):
        return False
    # Loopy places the barriers for local memory by itself, but none for global memory.
    local = in_local_memory(allocations)
    synchronized = with_barriers(stage.body, SyncDependences(nest, local), ())
    return len(list(statements_in(synchronized))) == len(list(statements_in(stage.body)))


def _has_plain_reductions(nest: Nest) -> bool:
    """Whether each reduction has innermost sequential loops of its own, and always runs."""
    entry, taken = nest.kernel, {i for insn in nest.kernel.instructions for i in insn.within_inames}
    for insn in entry.instructions:
        for node in walk(expressions_of(insn, entry.substitutions)):
            if isinstance(node, p.If) and contains(node, Reduction):
                return False
            for iname in node.inames if isinstance(node, Reduction) else ():
                if iname in taken or tags.is_hardware(nest.tags[iname]):
                    return False
                taken.add(iname)
    starts = {s.writes: software_loops(nest, s) for s in nest.statements if s.part == "start"}
    return all(
        software_loops(nest, s)[: len(starts[s.writes])] == starts[s.writes]
        for s in nest.statements
        if s.part == "update"
    )


def _as_written(
    nest: Nest, loop_order: Sequence[str], allocations: Mapping[str, Allocation]
) -> Any:
    entry, rules = nest.kernel, nest.kernel.substitutions
    has_vector_arrays = any(
        isinstance(tag, VectorArrayDimTag) for a in nest.arrays.values() for tag in a.dim_tags or ()
    )
    inames = dict(entry.inames)
    for iname in loop_order:
        if not (has_vector_arrays and nest.tags[iname] == "vec"):
            inames[iname] = inames[iname].copy(tags=plain_tags(nest, iname, keep_ilp=True))

    def typed(insn: Any) -> Any:
        dtype = data_type(nest, read_names(insn, rules))
        return map_expressions(insn, partial(with_typed_literals, dtype=dtype))

    def typed_rule(rule: Any) -> Any:
        dtype = data_type(nest, free_names(rule.expression).difference(rule.arguments))
        return replace(rule, expression=with_typed_literals(rule.expression, dtype))

    nestings = (software_loops(nest, statement) for statement in nest.statements)
    return entry.copy(
        inames=constantdict(inames),
        instructions=[typed(insn) for insn in entry.instructions],
        substitutions=constantdict({name: typed_rule(rule) for name, rule in rules.items()}),
        temporary_variables={
            name: temporary.copy(address_space=allocations[name].space)
            for name, temporary in entry.temporary_variables.items()
        },
        loop_priority=frozenset(loops for loops in nestings if len(loops) > 1),
    )


def _with_plain_sizes(nest: Nest, kernel: Any) -> Any:
    """Loopy infers no type for a size that only shapes name, and fails on a shape with cases."""
    args = [
        arg.copy(dtype=kernel.index_dtype) if arg.name in nest.sizes and arg.dtype is None else arg
        for arg in kernel.args
    ]
    arrays = (*args, *kernel.temporary_variables.values())
    shapes = tuple(getattr(array, "shape", None) for array in arrays)
    options = kernel.options
    if contains(shapes, p.Max | p.Min | p.If):
        options = options.copy(enforce_array_accesses_within_bounds="no_check")
    # Its counts fail on an assumption about a size that no domain names.
    domains = list(domains_of(kernel))
    if domains and not kernel.outer_params().issuperset(assumptions_of(kernel).get_var_dict()):
        domains[0] = domains[0].align_params(assumptions_of(kernel).space)
    return with_sets(kernel, args=args, options=options, domains=domains)


def _without_more_barriers(kernel: Any, memory: str) -> Any:
    """Every barrier for this memory is in place, but loopy's rougher test would ask for more."""
    if not any(tags.is_hardware(tags.tag_name(kernel, iname)) for iname in kernel.inames):
        return kernel
    rules, instructions = kernel.substitutions, []
    names = {i.id: read_names(i, rules) | written_names(i) for i in kernel.instructions}
    written = set().union(*map(written_names, kernel.instructions))
    for insn in kernel.instructions:
        shared = names[insn.id] & written
        others = {(other, memory) for other, used in names.items() if shared & used}
        others.discard((insn.id, memory))
        instructions.append(insn.copy(no_sync_with=insn.no_sync_with | others))
    return kernel.copy(instructions=instructions)
