"""Small questions about loopy instructions, and their dependencies."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import pymbolic.primitives as p
from constantdict import constantdict

from polyfuse.adapter import (
    Assignment,
    BarrierInstruction,
    CallInstruction,
    MultiAssignmentBase,
    Reduction,
)
from polyfuse.adapter.domains import domains_of
from polyfuse.ir.expressions import Expr, conjunction, free_names, name_of, operands
from polyfuse.ir.rules import expand_rules

Instruction: TypeAlias = Any
PLACEMENT = ("id", "depends_on", "within_inames", "predicates", "priority", "groups")
"""The fields that say where an instruction runs."""


def sorted_predicates(insn: Instruction) -> tuple[Expr, ...]:
    return tuple(sorted(insn.predicates, key=str))


def as_predicates(conditions: Sequence[Expr]) -> frozenset[Expr]:
    """One predicate for all: loopy keeps a set, which would lose the order of the tests."""
    return frozenset([conjunction(conditions)] if conditions else [])


def expressions_of(insn: Instruction, rules: Mapping[str, Any]) -> tuple[Expr, ...]:
    """The targets, the value and the conditions, with rules expanded."""
    assigns = isinstance(insn, MultiAssignmentBase)
    parts = (*insn.assignees, insn.expression) if assigns else ()
    return expand_rules((*parts, *sorted_predicates(insn)), rules)


def map_expressions(insn: Instruction, function: Callable[[Expr], Expr]) -> Instruction:
    changes: dict[str, Any] = {"predicates": frozenset(map(function, insn.predicates))}
    if isinstance(insn, Assignment):
        changes.update(assignee=function(insn.assignee), expression=function(insn.expression))
    elif isinstance(insn, CallInstruction):
        targets = tuple(map(function, insn.assignees))
        changes.update(assignees=targets, expression=function(insn.expression))
    return insn.copy(**changes)


def written_names(insn: Instruction) -> set[str]:
    return {name_of(target) for target in getattr(insn, "assignees", ())}


def read_names(insn: Instruction, rules: Mapping[str, Any]) -> set[str]:
    parts, targets = expressions_of(insn, rules), len(getattr(insn, "assignees", ()))
    subscripts = tuple(index for target in parts[:targets] for index in _subscripts(target))
    return free_names((*subscripts, *parts[targets:]))


def _subscripts(target: Expr) -> tuple[Expr, ...]:
    return operands(target.aggregate if isinstance(target, p.Lookup) else target)


def scopes_of(insn: Instruction, rules: Mapping[str, Any]) -> list[frozenset[str]]:
    """The loops around the instruction, then those around each of its reductions' bodies."""

    def inside(expr: Expr, loops: frozenset[str]) -> Iterator[frozenset[str]]:
        if isinstance(expr, Reduction):
            loops = loops.union(expr.inames)
            yield loops
        for operand in operands(expr):
            yield from inside(operand, loops)

    own = frozenset(insn.within_inames)
    return list(dict.fromkeys([own, *inside(expressions_of(insn, rules), own)]))


def order_by_name(accesses: Sequence[tuple[set[str], set[str]]]) -> list[set[int]]:
    """For each (reads, writes), the earlier ones that it must follow, judged by names alone."""
    writer: dict[str, int] = {}
    readers: dict[str, set[int]] = {}
    result = []
    for position, (reads, writes) in enumerate(accesses):
        earlier = {writer[name] for name in reads | writes if name in writer}
        for name in reads:
            readers.setdefault(name, set()).add(position)
        for name in writes:
            earlier |= readers.pop(name, set())
            writer[name] = position
        result.append(earlier - {position})
    return result


def with_dependencies(kernel: Any, *, chained: bool = False) -> Any:
    """The loopy kernel with its list order spelled out as dependencies, for loopy to see.

    Unless `chained`, only instructions that share a variable are ordered, which leaves loopy's
    transforms room to move the others.
    """
    instructions, variables = kernel.instructions, kernel.all_variable_names()
    bounds = {
        iname: set(domain.get_var_dict()) & kernel.temporary_variables.keys()
        for domain in domains_of(kernel)
        for iname in domain.get_var_dict()
    }
    accesses = []
    for insn in instructions:
        reads = read_names(insn, kernel.substitutions)
        for scope in scopes_of(insn, kernel.substitutions):
            reads = reads.union(*(bounds[iname] for iname in scope))
        is_barrier = isinstance(insn, BarrierInstruction)
        accesses.append((reads, set(variables) if is_barrier else written_names(insn)))
    result = []
    for position, (insn, earlier) in enumerate(zip(instructions, order_by_name(accesses))):
        if chained and position:
            earlier = earlier | {position - 1}
        names = frozenset(instructions[other].id for other in earlier)
        result.append(insn.copy(depends_on=names, depends_on_is_final=True))
    return kernel.copy(instructions=result)


def map_kernel(entry: Any, function: Callable[[Expr], Expr]) -> Any:
    """The loopy kernel with `function` applied in its instructions and its rules."""
    rules = {
        name: replace(rule, expression=function(rule.expression))
        for name, rule in entry.substitutions.items()
    }
    instructions = [map_expressions(insn, function) for insn in entry.instructions]
    return entry.copy(instructions=instructions, substitutions=constantdict(rules))
