"""Indices without the divisions that a `vec` loop's range settles."""

from __future__ import annotations

from dataclasses import replace

import pymbolic.primitives as p

from polyfuse.ir import regions
from polyfuse.ir.expressions import Expr, free_names, map_operands, simplify_index, substitute, walk
from polyfuse.ir.nest import Nest
from polyfuse.ir.statements import Statement


def with_plain_lane_indices(nest: Nest) -> Nest:
    """An equivalent nest, in which more accesses are seen to run along memory.

    With 16 lanes, `a[(16*t + lane) // 16, (16*t + lane) % 16]` becomes `a[t, lane]`.
    """
    return nest.with_statements(_simplified(nest, statement) for statement in nest.statements)


def _without_idle_loops(nest: Nest, statement: Statement, index: Expr) -> Expr:
    """`(8*item + lane) // 64` is the same in all 8 lanes, so they can share one load."""
    for iname in statement.loops if regions.to_affine(index, nest.integers) is not None else ():
        if nest.tags[iname] in ("vec", "unr") and iname in free_names(index):
            simpler = simplify_index(substitute(index, {iname: 0}))
            if statement.region.is_subset(regions.compare(index, "==", simpler)):
                index = simpler
    return index


def _simplified(nest: Nest, statement: Statement) -> Statement:
    lanes = {iname for iname in statement.loops if nest.tags[iname] == "vec"}

    def divides_lanes(expr: Expr) -> bool:
        divisions = (node for node in walk(expr) if isinstance(node, p.FloorDiv | p.Remainder))
        return any(lanes & free_names(division) for division in divisions)

    def plain_index(index: Expr) -> Expr:
        if not divides_lanes(index):
            return index
        simpler = regions.simplest_in(statement.region, index, nest.integers)
        return _without_idle_loops(nest, statement, index) if divides_lanes(simpler) else simpler

    def plain(expr: Expr) -> Expr:
        expr = map_operands(expr, plain)
        return map_operands(expr, plain_index) if isinstance(expr, p.Subscript) else expr

    if not lanes or not divides_lanes((statement.target, statement.value)):
        return statement
    return replace(statement, target=plain(statement.target), value=plain(statement.value))
