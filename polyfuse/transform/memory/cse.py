"""Keeping a costly value from one loop for a later loop that would compute it again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import pymbolic.primitives as p

from polyfuse.adapter import Assignment, Reduction, TemporaryVariable
from polyfuse.errors import TransformError
from polyfuse.ir.conversions import is_negative_product
from polyfuse.ir.draft import Draft, Item, assignment
from polyfuse.ir.expressions import (
    Expr,
    contains,
    eager_operands,
    element,
    free_names,
    identical,
    name_of,
    rewrite,
    substitute,
    walk,
)
from polyfuse.ir.functions import COSTLY
from polyfuse.ir.instructions import written_names
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.rules import expand_rules
from polyfuse.transform.core import proved, transform
from polyfuse.transform.selection import inames_of


@dataclass(frozen=True)
class _Value:
    item: Item
    loops: frozenset[str]
    expr: Expr


def _costly_values(draft: Draft, iname: str) -> Iterator[_Value]:
    """The costly expressions that are evaluated in each iteration of a loop, largest first."""

    def inside(item: Item, expr: Expr, loops: frozenset[str]) -> Iterator[_Value]:
        if not any(isinstance(node, p.Call) and name_of(node) in COSTLY for node in walk(expr)):
            return
        if isinstance(expr, Reduction):
            loops = loops.union(expr.inames)
        elif is_negative_product(expr):
            pass  # The sign may belong to a subtraction, so it stays behind.
        elif iname in loops & free_names(expr) and not contains(expr, Reduction):
            yield _Value(item, loops, expr)
        for operand in eager_operands(expr):
            yield from inside(item, operand, loops)

    for item in draft.items:
        if isinstance(item.insn, Assignment) and not item.insn.predicates:
            yield from inside(item, expand_rules(item.insn.expression, draft.rules), item.own_loops)


def _common_value(draft: Draft, first: str, second: str) -> tuple[_Value, _Value] | None:
    earlier = list(_costly_values(draft, first))
    for late in _costly_values(draft, second):
        renamed = substitute(late.expr, {second: p.Variable(first)})
        for early in earlier:
            if early.loops - {first} == late.loops - {second} and identical(early.expr, renamed):
                return early, late
    return None


def shares_a_value(kernel: Kernel, first: str, second: str) -> bool:
    return _common_value(Draft(kernel), first, second) is not None


@transform
def reuse_values(kernel: Kernel, first: str, second: str, *, in_output: bool = False) -> Kernel:
    """Keep the largest costly expression that two loops both compute, from the first to the second.

    The values go into a temporary. With `in_output`, they wait in the elements that the second
    loop is about to write, which needs no memory but needs that array to have their type.

    >>> from polyfuse import make_kernel
    >>> knl = make_kernel("{[j]: 0<=j<n}", "<> s = sum(j, exp(x[j])) \\n y[j] = exp(x[j]) / s")
    >>> print(reuse_values(knl, "j", "j_1"))
    s_sum = 0
    for j in range(n):
        kept[j] = exp(x[j])
        s_sum = s_sum + kept[j]
    s = s_sum
    for j_1 in range(n):
        y[j_1] = kept[j_1] / s
    """
    inames_of(kernel, [first, second])
    nest, draft = kernel.nest, Draft(kernel)
    found = _common_value(draft, first, second)
    if found is None:
        raise TransformError(f"The loops {first} and {second} compute no costly value in common.")
    early, late = found
    if in_output:
        is_temporary = written_names(late.item.insn) <= nest.temporaries.keys()
        if late.loops != late.item.own_loops or is_temporary:
            raise TransformError(
                f"The loop {second} writes no element of an output with the value."
            )
        place = substitute(late.item.insn.assignee, {second: p.Variable(first)})
    else:
        name = draft.fresh_name("kept")
        draft.temporaries[name] = TemporaryVariable(name, shape=(nest.extent(first),))
        place = element(name, [nest.offset(first)])

    def reading(item: Item, value: Expr, slot: Expr) -> Item:
        def rule(node: Expr) -> Expr | None:
            return slot if identical(node, value) else None

        return draft.without_rules(item).mapped(partial(rewrite, rule=rule))

    start_at, stop_at = draft.items.index(early.item), draft.items.index(late.item)
    draft.items[start_at] = reading(early.item, early.expr, place)
    later_place = substitute(place, {first: p.Variable(second)})
    draft.items[stop_at] = reading(draft.items[stop_at], late.expr, later_place)
    region = early.item.regions[early.loops]
    keep = assignment(draft.fresh_id("keep"), place, early.expr, early.loops, region)
    draft.items.insert(start_at, keep)
    return proved(kernel, draft.build())
