"""A kernel's instructions as plain assignments: rules expanded, and reductions spelled out."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import (
    AtomicUpdate,
    BarrierInstruction,
    LoopyError,
    MultiAssignmentBase,
    NoOpInstruction,
    Reduction,
)
from polyfuse.adapter.domains import domains_of
from polyfuse.errors import KernelError
from polyfuse.ir.domains import DomainReader
from polyfuse.ir.expressions import Expr, contains, identical, name_of, rewrite
from polyfuse.ir.instructions import Instruction, sorted_predicates
from polyfuse.ir.reductions import OPERATIONS, Operation
from polyfuse.ir.rules import expand_rules
from polyfuse.ir.statements import Statement, split_conditions


class StatementBuilder:
    """Turns instructions into statements, and collects the accumulators that they need."""

    def __init__(
        self, kernel: Any, loop_order: Sequence[str], integers: Collection[str], flatten: bool
    ) -> None:
        self._rules, self._integers, self._flatten = kernel.substitutions, integers, flatten
        self._domains = DomainReader(domains_of(kernel))
        self._rank = {iname: position for position, iname in enumerate(loop_order)}
        self._fresh_name = kernel.get_var_name_generator()
        self._statements: list[Statement] = []
        self._reductions_seen, self._target = 0, ""
        self.accumulators: dict[str, Operation | None] = {}
        for insn in kernel.instructions:
            self._add_instruction(insn)
        self.statements = _share_reduction_loops(self._statements)

    def _add_instruction(self, insn: Instruction) -> None:
        if isinstance(insn, NoOpInstruction):
            return
        self._reductions_seen = 0
        loops = self._ordered(insn.within_inames)
        frame = Statement(insn.id, insn.id, loops, self._domains.region(loops))
        if isinstance(insn, BarrierInstruction):
            self._statements.append(replace(frame, barrier=insn.synchronization_kind))
            return
        if not isinstance(insn, MultiAssignmentBase):
            raise KernelError(f"Instruction {insn.id!r} is C code, which only make_kernel can add.")
        self._target = name_of(insn.assignees[0]) if insn.assignees else insn.id
        for predicate in expand_rules(sorted_predicates(insn), self._rules):
            frame = self._under(frame, self._realize(predicate, frame))
        targets, value = expand_rules((insn.assignees, insn.expression), self._rules)
        if len(targets) == 1:
            values = [self._realize(value, frame)]
        elif isinstance(value, Reduction):
            values = self._reduce(value, frame)
        else:
            raise KernelError(f"`{insn}` has {len(targets)} results, which a step can't add.")
        for number, (target, result) in enumerate(zip(targets, values)):
            self._statements.append(
                replace(
                    frame,
                    id=f"{insn.id}.result{number}" if number else insn.id,
                    target=self._realize(target, frame),
                    value=result,
                    atomic=any(isinstance(a, AtomicUpdate) for a in insn.atomicity),
                )
            )

    def _ordered(self, loops: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(loops, key=self._rank.__getitem__))

    def _under(self, frame: Statement, condition: Expr) -> Statement:
        region, guards = split_conditions([condition], frame.region, self._integers)
        return replace(frame, region=region, guards=frame.guards + guards)

    def _realize(self, expr: Expr, frame: Statement) -> Expr:
        """`expr` with accumulators for its reductions, whose statements go on the list."""

        def rule(node: Expr) -> Expr | None:
            if isinstance(node, Reduction):
                if node.is_tuple_typed:
                    raise KernelError(f"`{node}` has two results: assign it to two variables.")
                return self._reduce(node, frame)[0]
            if isinstance(node, p.Subscript) and not isinstance(node.index, tuple):
                # `a[i]` and `a[(i,)]` must compare equal.
                return p.Subscript(node.aggregate, (self._realize(node.index, frame),))
            if isinstance(node, p.If) and contains(node, Reduction):
                # A reduction in a branch that is not taken must not read anything.
                test = self._realize(node.condition, frame)
                then = self._realize(node.then, self._under(frame, test))
                else_ = self._realize(node.else_, self._under(frame, p.LogicalNot(test)))
                return p.If(test, then, else_)
            if isinstance(node, p.LogicalAnd | p.LogicalOr) and contains(node, Reduction):
                return self._realize_in_turn(node, frame)
            return None

        return rewrite(expr, rule)

    def _realize_in_turn(self, node: Expr, frame: Statement) -> Expr:
        """An `and` or an `or`, whose reductions run only if the operands before leave it open."""
        tests = []
        for child in node.children:
            tests.append(self._realize(child, frame))
            is_and = isinstance(node, p.LogicalAnd)
            frame = self._under(frame, tests[-1] if is_and else p.LogicalNot(tests[-1]))
        return type(node)(tuple(tests))

    def _reduce(self, reduction: Any, outer: Statement) -> list[Expr]:
        name, body, inames = str(reduction.operation), reduction.expr, set(reduction.inames)
        while self._flatten and isinstance(body, Reduction) and str(body.operation) == name:
            inames, body = inames.union(body.inames), body.expr
        if not inames.isdisjoint(outer.loops):
            raise KernelError(f"`{reduction}` reduces over a loop that already encloses it.")
        label = f"{outer.instruction}.{self._reductions_seen}"
        self._reductions_seen += 1
        loops = self._ordered(inames.union(outer.loops))
        region = self._domains.region(loops)
        if outer.region is not self._domains.region(outer.loops):
            region = region.intersect(outer.region)
        inner = replace(outer, loops=loops, region=region, part="update")
        operation = OPERATIONS.get(name)
        # Each transform may have added a mask of its own.
        while operation and isinstance(body, p.If) and identical(body.else_, operation.neutral):
            narrowed = self._under(inner, body.condition)
            if narrowed.guards != inner.guards:
                break
            inner, body = narrowed, body.then

        stem = f"{self._target}_{name.partition('(')[0]}"
        totals = [p.Variable(self._fresh_name(stem)) for _ in range(reduction.operation.arg_count)]
        self.accumulators.update({total.name: operation for total in totals})
        start = replace(outer, guards=(), part="start")
        for number, (total, value) in enumerate(zip(totals, _starts(reduction.operation))):
            self._statements.append(
                replace(start, id=f"{label}.start{number}", target=total, value=value)
            )
        if len(totals) > 1 and isinstance(body, Reduction):
            values = self._reduce(body, inner)
        else:
            values = [self._realize(v, inner) for v in (body if len(totals) > 1 else [body])]
        inner = replace(inner, selects=name if name.startswith(("argmax", "argmin")) else None)
        for number, (total, value) in enumerate(
            reduction_updates(reduction.operation, totals, values)
        ):
            self._statements.append(
                replace(inner, id=f"{label}.update{number}", target=total, value=value)
            )
        return totals


def _starts(operation: Any) -> list[Expr]:
    if (name := str(operation)) in OPERATIONS:
        return [OPERATIONS[name].start]
    if name.startswith(("argmax", "argmin")):
        return [OPERATIONS[name[3:6]].start, -1]
    if name.startswith("segmented("):
        return [OPERATIONS[name[10:-1]].start, 0]
    return [_asked(operation, operation.neutral_element, None)]


def _asked(operation: Any, method: Any, *arguments: Expr) -> Expr:
    """The expression that a user's own reduction gives, before any type is known."""
    try:
        expr, table = method(*arguments, callables_table={}, target=None)
    except (AttributeError, TypeError, ValueError, AssertionError, LoopyError):
        expr = table = None
    if table != {} or operation.arg_count != 1:
        raise KernelError(
            f"The reduction {str(operation)!r} needs types or callables of its own, or has several "
            "results. Write it as a loop."
        )
    return expr


def reduction_updates(
    operation: Any, totals: list[Expr], values: list[Expr]
) -> list[tuple[Expr, Expr]]:
    """`operation` is loopy's, or the name of one that is built in."""
    if (name := str(operation)) in OPERATIONS:
        return [(totals[0], OPERATIONS[name].update(totals[0], values[0]))]
    if len(totals) == 1:
        return [(totals[0], _asked(operation, operation, None, totals[0], values[0]))]
    (total, extra), (value, new_extra) = totals, values
    if name.startswith("segmented("):
        continued = OPERATIONS[name[10:-1]].update(total, value)
        return [
            (total, p.If(new_extra, value, continued)),
            (extra, p.BitwiseOr((extra, new_extra))),
        ]
    if name.endswith("(last)"):
        wins = p.Comparison(value, ">=" if name.startswith("argmax") else "<=", total)
        return [(extra, p.If(wins, new_extra, extra)), (total, p.If(wins, value, total))]
    # As in NumPy, the first of equal values wins, and a NaN beats every number.
    beaten = p.LogicalNot(p.Comparison(value, "<=" if name == "argmax" else ">=", total))
    better = p.LogicalAnd((p.Comparison(total, "==", total), beaten))
    takes_over = p.LogicalOr((p.Comparison(extra, "==", -1), better))
    return [(extra, p.If(takes_over, new_extra, extra)), (total, p.If(better, value, total))]


def _shared_depth(a: Statement, b: Statement) -> int:
    pairs = enumerate(zip(a.loops, b.loops))
    return next((depth for depth, (x, y) in pairs if x != y), min(len(a.loops), len(b.loops)))


def _share_reduction_loops(statements: list[Statement]) -> list[Statement]:
    """Move the start and the use of each reduction out of the way of its loop's other statements.

    Other instructions run in a reduction's loop after a prefetch or a fusion.
    """
    result = list(statements)
    for position in range(len(result) - 2, 0, -1):
        update, user = result[position - 1], result[position]
        if update.part != "update" or not user.touches(update.writes):
            continue
        last = position
        for later in range(position + 1, len(result)):
            other = result[later]
            if other.touches(user.writes) or user.touches(other.writes):
                break
            if _shared_depth(other, update) > _shared_depth(user, update):
                last = later
            elif other.part != "start":
                break
        result.insert(last, result.pop(position))
    updates = {s.writes: s for s in result if s.part == "update"}
    for start in [s for s in result if s.part == "start"]:
        update, position = updates[start.writes], result.index(start)
        first = earlier = position
        while (earlier := earlier - 1) >= 0:
            if _shared_depth(result[earlier], update) > _shared_depth(start, update):
                first = earlier
            elif result[earlier].part != "start":
                break
        result.insert(first, result.pop(position))
    return result
