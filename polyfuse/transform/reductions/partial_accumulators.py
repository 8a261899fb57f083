"""`partial_totals`: adding up a loop's terms apart, and only then into their target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pymbolic.primitives as p

from polyfuse.analysis.accesses import Model
from polyfuse.analysis.types.assumptions import assume_any_order
from polyfuse.errors import TransformError
from polyfuse.ir.accumulators import PartialTotal
from polyfuse.ir.draft import Draft, as_item
from polyfuse.ir.expressions import Expr, free_names, indices, name_of
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.listing import show
from polyfuse.ir.nest import Nest
from polyfuse.ir.reductions import Operation
from polyfuse.ir.statements import Statement
from polyfuse.ir.variables import temporary_like
from polyfuse.transform.core import proved, transform
from polyfuse.transform.reductions.realization import realized
from polyfuse.transform.selection import Names, inames_of, matching


@transform
def partial_totals(kernel: Kernel, inames: Names, within: Any = None) -> Kernel:
    """Let each accumulation over the loops `inames` collect its terms in a total of its own.

    After a split, that adds in blocks, which is more accurate. If `distribute` then moves the last
    statement out of the outer loop, the blocks can run in parallel.

    >>> from polyfuse import make_kernel
    >>> knl = make_kernel("{[i,k]: 0<=i<n and 0<=k<4}", "y[i] = y[i] + x[i,k]")
    >>> print(partial_totals(knl, "k"))
    for i in range(n):
        y_part = 0
        for k in range(4):
            y_part = y_part + x[i, k]
        y[i] = y[i] + y_part
    """
    summed, ids = inames_of(kernel, inames), matching(kernel, within)
    inside = {s.instruction for s in kernel.nest.statements if set(summed) <= set(s.loops)} & ids
    others = kernel.entry.id_to_insn.keys() - inside
    kernel = realized(kernel, inside)
    updates = [
        statement
        for statement in kernel.nest.statements
        if statement.instruction not in others and _accumulates_over(kernel, statement, summed)
    ]
    if not summed or not updates:
        raise TransformError(
            f"No matching statement accumulates over {', '.join(summed) or 'no loops'}, as "
            "`y[i] = y[i] + x[i,k]` does over k."
        )
    return with_partial_totals(kernel, {update.id: summed for update in updates})


def _accumulates_over(kernel: Kernel, statement: Statement, summed: Sequence[str]) -> bool:
    if statement.accumulation is None or not set(summed) <= set(statement.loops):
        return False
    nest, name = kernel.nest, name_of(statement.target)
    picks = free_names((indices(statement.target), nest.private_index(name, statement)))
    is_inside = name in nest.temporaries and all(summed[0] in u.loops for u in nest.users[name])
    return picks.isdisjoint(summed) and not is_inside


def with_partial_totals(kernel: Kernel, summed: Mapping[str, Sequence[str]]) -> Kernel:
    """The kernel with a total for each of these instructions, over its loops. Their ids stay.

    The checker proves a form in which the total is copied from the target and back, so nothing
    else uses either in between. To start from the neutral element instead only reassociates.
    """
    draft, nest = Draft(kernel), kernel.nest
    afresh: dict[str, Expr] = {}
    for update in (statement for statement in nest.statements if statement.id in summed):
        target, loops = update.target, summed[update.id]
        if update.atomic or Model.of(nest).accesses(update)[-1].accumulates is None:
            raise TransformError(
                f"The order of the terms of {show(target)} matters: it is atomic, or each store "
                "truncates it."
            )
        assume_any_order(nest, name_of(target))
        part = p.Variable(draft.fresh_name(f"{name_of(target)}_part"))
        draft.temporaries[part.name] = temporary_like(nest.arrays[name_of(target)], part.name)
        partial = PartialTotal(update, part, loops)
        start = partial.start(draft.fresh_id(f"start_{part.name}"))
        fold = partial.fold(draft.fresh_id(f"fold_{part.name}"))
        afresh |= {start.id: start.value, fold.id: fold.value}
        scope = next(loop for loop in nest.paths[update] if loop.iname in loops)
        copy_in, copy_out = replace(start, value=target), replace(fold, value=part)
        partial.in_draft(draft, scope, [as_item(copy_in)], [as_item(copy_out)])
    entry = proved(kernel, result := draft.build()).entry
    instructions = [
        insn.copy(expression=afresh[insn.id]) if insn.id in afresh else insn
        for insn in entry.instructions
    ]
    return result.with_entry(entry.copy(instructions=instructions))


def exact_start(nest: Nest, name: str, operation: Operation) -> Expr:
    """What a copy starts from. Adding 0.0 would change the sign of a negative zero."""
    known = Model.of(nest).likely_types.variables.get(name)
    # A float would widen a temporary whose type is inferred.
    may_be_float = name not in nest.temporaries or (known is not None and known.kind in "fc")
    return -0.0 if operation.name == "sum" and may_be_float else operation.start
