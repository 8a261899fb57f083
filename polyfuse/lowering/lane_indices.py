"""Indices without the divisions that a `vec` loop's range settles."""

from __future__ import annotations

from dataclasses import replace

import pymbolic.primitives as p

from polyfuse.ir import regions
from polyfuse.ir.expressions import Expr, free_names, map_operands, walk
from polyfuse.ir.nest import Nest
from polyfuse.ir.statements import Statement


def with_plain_lane_indices(nest: Nest) -> Nest:
    """An equivalent nest, in which more accesses are seen to run along memory.

    With 16 lanes, `a[(16*t + lane) // 16, (16*t + lane) % 16]` becomes `a[t, lane]`.
    """
    statements = tuple(_simplified(nest, statement) for statement in nest.statements)
    is_same = all(new is old for new, old in zip(statements, nest.statements))
    return nest if is_same else replace(nest, statements=statements)


def _simplified(nest: Nest, statement: Statement) -> Statement:
    lanes = {iname for iname in statement.loops if nest.tags[iname] == "vec"}

    def divides_lanes(expr: Expr) -> bool:
        divisions = (node for node in walk(expr) if isinstance(node, p.FloorDiv | p.Remainder))
        return any(lanes & free_names(division) for division in divisions)

    def plain_index(index: Expr) -> Expr:
        if not divides_lanes(index):
            return index
        simpler = regions.simplest_in(statement.region, index, nest.integers)
        return index if divides_lanes(simpler) else simpler

    def plain(expr: Expr) -> Expr:
        expr = map_operands(expr, plain)
        return map_operands(expr, plain_index) if isinstance(expr, p.Subscript) else expr

    if not lanes or not divides_lanes((statement.target, statement.value)):
        return statement
    return replace(statement, target=plain(statement.target), value=plain(statement.value))
