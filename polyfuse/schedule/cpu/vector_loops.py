"""Which loops of a nest are worth vectors on a CPU."""

from __future__ import annotations

import pymbolic.primitives as p

from polyfuse.ir.expressions import Expr, free_names, indices, is_reference, name_of, walk
from polyfuse.schedule.nests import LoopNest

_WORK_PER_GATHER = 4


def vector_tags(nest: LoopNest) -> dict[str, str]:
    """`vec` for each innermost loop that is worth it and carries at most a reduction."""
    return {
        iname: "vec"
        for iname in nest.innermost
        if nest.fills_vectors(iname) and nest.carries(iname) != "dependence"
        if not _only_gathers(nest, iname)
    }


def _only_gathers(nest: LoopNest, iname: str) -> bool:
    """Lanes that are loaded one by one, as in a sparse row, gain only from work on them."""
    statements = [statement for statement in nest.statements if iname in statement.loops]
    varying = {statement.writes for statement in statements} | {iname}
    nodes = list(walk([s.expressions for s in statements]))

    def is_gather(node: Expr) -> bool:
        parts = walk(indices(node))
        read = (x for x in parts if is_reference(x) and name_of(x) != iname)
        return any(not varying.isdisjoint(free_names(x)) for x in read)

    gathers = {node for node in nodes if is_gather(node)}
    work = sum(len(x.children) - 1 for x in nodes if isinstance(x, p.Sum | p.Product))
    has_math = any(isinstance(x, p.Call | p.Quotient | p.Power | p.Comparison) for x in nodes)
    return not has_math and work < _WORK_PER_GATHER * len(gathers)


def vector_loops(nest: LoopNest) -> list[str]:
    """The loops that make the best vectors in a small nest, where adding up lanes costs most."""
    for column in [iname for iname in nest.common if nest.carries(iname) is None][-1:]:
        is_plain = all(nest.carries(iname) != "dependence" for iname in nest.inside(column))
        if is_plain and nest.fills_vectors(column) and nest.stride_cost(column) < 0.5:
            return [column]
    return [iname for iname in vector_tags(nest) if nest.stride_cost(iname) < 0.75]
