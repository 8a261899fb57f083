"""Visiting an instruction's expressions, each with the loops and conditions around it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

from polyfuse.adapter import Reduction
from polyfuse.ir.draft import Item
from polyfuse.ir.expressions import Expr, guarded_operands, operands, with_operands
from polyfuse.ir.instructions import sorted_predicates
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.regions import Region
from polyfuse.ir.statements import split_conditions


@dataclass(frozen=True)
class Use:
    """An expression at its place in an instruction."""

    item: Item
    node: Expr
    loops: frozenset[str]
    region: Region
    is_write: bool = False
    conditions: tuple[Expr, ...] = ()
    """Those on data under which it is evaluated, in the order in which they are tested."""


def visit_uses(kernel: Kernel, item: Item, visit: Callable[[Use], Expr | None]) -> Item:
    """Offer each node to `visit`, operands first, and put what it returns in the node's place."""

    def given(place: Use, condition: Expr) -> Use:
        region, rest = split_conditions([condition], place.region, kernel.nest.integers)
        return replace(place, region=region, conditions=place.conditions + rest)

    def rebuild(node: Expr, place: Use, is_write: bool = False) -> Expr:
        if isinstance(node, Reduction):
            loops = place.loops.union(node.inames)
            place = replace(place, loops=loops, region=place.region.intersect(item.regions[loops]))
        parts = [rebuild(*each) for each in guarded_operands(node, place, given)]
        if any(new is not old for new, old in zip(parts, operands(node))):
            node = with_operands(node, parts)
        replacement = visit(Use(item, node, place.loops, place.region, is_write, place.conditions))
        return node if replacement is None else replacement

    targets, predicates = getattr(item.insn, "assignees", ()), item.insn.predicates
    outside = Use(item, None, item.own_loops, item.region)
    inside = reduce(given, sorted_predicates(item.insn), outside)
    return item.mapped(
        lambda e: rebuild(
            e, outside if any(e is c for c in predicates) else inside, any(e is t for t in targets)
        )
    )
