"""Dropping the divisions of loop counters that a split has settled."""

from __future__ import annotations

from functools import partial

import pymbolic.primitives as p

from polyfuse.ir import regions
from polyfuse.ir.draft import Draft, Item
from polyfuse.ir.expressions import (
    Expr,
    Index,
    free_names,
    is_integer,
    linear_form,
    map_operands,
    rewrite,
    simplify_index,
)
from polyfuse.ir.kernel import Kernel
from polyfuse.transform.core import proved, transform


@transform
def simplify_divisions(kernel: Kernel) -> Kernel:
    """Replace each `//` and `%` of inames that is linear within the loops' bounds.

    >>> import polyfuse as pf
    >>> knl = pf.make_kernel("{[k]: 0<=k<64}", "y[k] = q[k//2] >> 4*(k%2)")
    >>> print(simplify_divisions(pf.split_iname(knl, "k", 2)))
    for k_outer in range(32):
        for k_inner in range(2):
            y[k_inner + 2*k_outer] = q[k_outer] >> 4*k_inner
    """
    draft = Draft(kernel)
    draft.update(lambda item: item.mapped(partial(_simplified, item)))
    return proved(kernel, draft.build())


def _simplified(item: Item, expr: Expr) -> Expr:
    def rule(node: Expr) -> Expr | None:
        if isinstance(node, p.Subscript):
            new = map_operands(node, partial(_simplified, item))
            return map_operands(new, lambda x: simplify_index(x) if is_counted(x) else x)
        if not (isinstance(node, p.FloorDiv | p.Remainder) and is_counted(node)):
            return None
        # Of the instruction's regions, the widest in which all its loops are open.
        loops = min((own for own in item.regions if free_names(node) <= own), key=len)
        simpler = regions.simplest_in(item.regions[loops], node, loops)
        if linear_form(simpler) is None:
            return None
        return Index(simpler) if is_integer(simpler) else simpler

    def is_counted(node: Expr) -> bool:
        names = free_names(node)
        return bool(names) and any(names <= loops for loops in item.regions)

    return rewrite(expr, rule)
