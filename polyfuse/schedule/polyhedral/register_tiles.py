"""Register tiles for the contractions inside a tile, also those that work in place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import islpy as isl
import pymbolic.primitives as p

from polyfuse.ir.regions import SET
from polyfuse.schedule.polyhedral.partial_schedule import (
    DependenceGraph,
    Group,
    InstanceSet,
    entered,
    tiled,
)

_ROWS, _VECTORS = 4, 2
"""Eight totals keep two multiply-add units busy, and leave registers for any term."""
_DEPTH_BLOCK = 128
_DOT_PRODUCT_BLOCK = 512


def tile_loops(subset: InstanceSet) -> tuple[str, str] | None:
    """A contraction's row and column loop, if they and some loop that it sums over are long."""
    found, long = subset.block.contraction, subset.long
    if found is None or set(found.depth).isdisjoint(long):
        return None
    rows, columns = ([i for i in side if i in long] for side in (found.rows, found.columns))
    if not rows or not columns:
        return None
    row, column = sorted((rows[-1], columns[-1]), key=lambda i: -subset.block.stride_costs[i])
    return row, column


def with_products_apart(graph: DependenceGraph, group: Group) -> list[InstanceSet]:
    """Split each contraction in a tile into the terms that need nothing else in it, and the rest.

    In a factorisation those are the terms from earlier tiles: nearly all of them.
    """
    parts = {
        subset: _split(graph, subset, component)
        for component in graph.components(group)
        for subset in component
    }
    return [part for subset in group for part in parts[subset]]


def _split(graph: DependenceGraph, subset: InstanceSet, cycle: Group) -> list[InstanceSet]:
    found, loops, whole = subset.block.contraction, tile_loops(subset), subset.instances
    if found is None or loops is None:
        return [subset]
    # A register tile needs the same terms for each of its elements.
    box = subset.regardless_of(whole, loops).intersect(subset.regardless_of(whole, found.depth))
    waiting = [relation.range() for other in cycle for relation in graph.ordered(other, subset)]
    awaited = [relation.domain() for other in cycle for relation in graph.ordered(subset, other)]
    for bound in (waiting, awaited):
        unfit = subset.regardless_of(reduce(isl.Set.union, bound, box.subtract(whole)), loops)
        cuts = _cuts(subset, unfit.remove_divs().coalesce(), found.depth)
        if cuts is not None:
            rest = []
            for cut in cuts:
                rest.append(replace(subset, instances=whole.subtract(cut).coalesce()))
                whole = whole.intersect(cut)
            return [replace(subset, instances=whole, in_registers=True), *rest]
    return [subset]


def _cuts(subset: InstanceSet, unfit: Any, depth: Sequence[str]) -> list[Any] | None:
    """Half-spaces that keep a long contraction and nothing unfit, or None if there are none."""
    axes = [subset.block.loops.index(iname) for iname in depth]

    def kept(cuts: Sequence[Any]) -> Any:
        return reduce(isl.Set.intersect, cuts, subset.instances)

    cuts: list[Any] = []
    for convex in unfit.get_basic_sets():
        if kept(cuts).is_disjoint(convex):
            continue
        outsides = (
            side.to_set()
            for constraint in convex.get_constraints()
            if any(constraint.involves_dims(SET, axis, 1) for axis in axes)
            for side in isl.BasicSet.from_constraint(constraint)
            .to_set()
            .complement()
            .get_basic_sets()
        )
        for outside in outsides:
            if tile_loops(replace(subset, instances=kept([*cuts, outside]))):
                cuts.append(outside)
                break
        else:
            return None
    for cut in list(cuts):
        others = [other for other in cuts if other is not cut]
        cuts = others if kept(others).is_disjoint(unfit) else cuts
    return cuts


def register_tile(graph: DependenceGraph, subset: InstanceSet, lanes: int) -> list[InstanceSet]:
    """Loops that the code generator turns into a block of totals in vector registers."""
    found, loops, costs = subset.block.contraction, tile_loops(subset), subset.block.stride_costs
    assert found is not None and loops is not None
    row, column = loops
    depth = sorted((i for i in found.depth if i in subset.open), key=lambda i: -costs[i])
    # If both operands run along the sum, so do the lanes, and each total is a dot product.
    is_dot = lanes > 1 and costs[column] > 0 and costs[depth[-1]] == 0 and depth[-1] in subset.long
    group = [subset]

    def enter(iname: str, tag: str | None = None) -> list[InstanceSet]:
        return entered(group, [p.Variable(iname)], graph.new_loop(iname), tag)

    def tile(iname: str, size: int, suffix: str) -> list[InstanceSet]:
        return tiled(group, [p.Variable(iname)], size, graph.new_loop(f"{iname}_{suffix}"))

    for iname in (i for i in subset.open if i not in (row, column, *depth)):
        group = enter(iname)
    block = _DOT_PRODUCT_BLOCK if is_dot else _DEPTH_BLOCK
    for iname in [i for i in depth if i in subset.longer_than(block)][:1]:
        group = tile(iname, block, "block")
    group = tile(column, _VECTORS * (1 if is_dot else lanes), "panel")
    group = tile(row, _ROWS, "panel")
    for iname in depth:
        group = enter(iname, "vec" if is_dot and iname == depth[-1] else None)
    group = enter(row, "unr")
    return enter(column, "unr" if is_dot or lanes == 1 else "vec")
