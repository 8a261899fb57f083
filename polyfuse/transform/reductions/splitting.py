"""Nesting reductions, and un-nesting them. To run one in parallel, split and tag its loop."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from polyfuse.adapter import Reduction
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft, Item
from polyfuse.ir.expressions import Expr, map_operands, rewrite
from polyfuse.ir.instructions import scopes_of
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.ordering import nested
from polyfuse.ir.reductions import OPERATIONS
from polyfuse.transform.core import proved, transform
from polyfuse.transform.selection import Names, inames_of, matching


def _split_reduction(kernel: Kernel, inames: Names, within: Any, *, outward: bool) -> Kernel:
    named, ids, draft = inames_of(kernel, inames), matching(kernel, within), Draft(kernel)
    pairs: set[tuple[str, str]] = set()

    def rule(node: Expr) -> Expr | None:
        if not isinstance(node, Reduction) or not set(named) < set(node.inames):
            return None
        rest = [iname for iname in node.inames if iname not in named]
        outer, inner = (named, rest) if outward else (rest, named)
        pairs.update((a, b) for a in outer for b in inner)
        node = map_operands(node, partial(rewrite, rule=rule))
        return replace(node, inames=tuple(outer), expr=replace(node, inames=tuple(inner)))

    for position, item in enumerate(draft.items):
        if item.id in ids and not item.all_loops.isdisjoint(named):
            insn = draft.without_rules_over(item, named).mapped(partial(rewrite, rule=rule)).insn
            scopes = {}
            for loops in scopes_of(insn, draft.rules):
                deeper = min((s for s in item.regions if loops <= s), key=len)
                scopes[loops] = regions.without(item.regions[deeper], deeper - loops)
            draft.items[position] = Item(insn, scopes)
    if not pairs:
        return kernel
    draft.loop_order = nested(draft.loop_order, pairs)
    return proved(kernel, draft.build(), regrouped=True)


@transform
def split_reduction_outward(kernel: Kernel, inames: Names, within: Any = None) -> Kernel:
    """Before: `sum((i, j), x)`. After, for "i": `sum(i, sum(j, x))`."""
    return _split_reduction(kernel, inames, within, outward=True)


@transform
def split_reduction_inward(kernel: Kernel, inames: Names, within: Any = None) -> Kernel:
    """Before: `sum((i, j), x)`. After, for "i": `sum(j, sum(i, x))`."""
    return _split_reduction(kernel, inames, within, outward=False)


def flattened(kernel: Kernel, ids: Collection[str]) -> Kernel:
    """The kernel with `sum((i, j), x)` for each `sum(i, sum(j, x))` in these instructions."""

    def rule(node: Expr) -> Expr | None:
        is_nested = isinstance(node, Reduction) and isinstance(node.expr, Reduction)
        if not is_nested or str(node.operation) != str(node.expr.operation):
            return None
        merged = replace(node.expr, inames=(*node.inames, *node.expr.inames))
        return rewrite(merged, rule) if str(node.operation) in OPERATIONS else None

    draft, has_changed = Draft(kernel), False
    for position, item in enumerate(draft.items):
        if item.id in ids and len(item.regions) > 2:
            insn = item.mapped(partial(rewrite, rule=rule)).insn
            scopes = {loops: item.regions[loops] for loops in scopes_of(insn, draft.rules)}
            has_changed |= len(scopes) < len(item.regions)
            draft.items[position] = Item(insn, scopes)
    return proved(kernel, draft.build(), regrouped=True) if has_changed else kernel
