"""A version of the code for full tiles, whose unrolled and vector loops need no guards."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import pymbolic.primitives as p

from polyfuse.codegen.ranges import regardless_of
from polyfuse.ir import regions, tags
from polyfuse.ir.nest import Loop, Nest, Node, loops_in, statements_in
from polyfuse.ir.references import references
from polyfuse.ir.regions import Region

UNROLLED = ("unr", "ilp")
_LONGEST_VECTORS = 128
"""A longer `vec` loop gains too little from a constant length to repay a second version."""
_LONGEST_BESIDE_A_TILE = 32
"""The same for one that is no part of the register tile that would be copied with it."""


def full_tile(
    nest: Nest, nodes: Sequence[Node], known: Collection[str], context: Region
) -> Region | None:
    """Where the nodes' constant loops run to their ends, if it pays to test that here."""
    statements = list(statements_in(nodes))
    tile = {loop.iname for loop in loops_in(nodes) if nest.tags[loop.iname] in (*UNROLLED, "vec")}
    if not tile or any(statement.barrier for statement in statements):
        return None
    unrolled = {iname for iname in tile if nest.tags[iname] in UNROLLED}
    only_loop = nodes[0].iname if len(nodes) == 1 and isinstance(nodes[0], Loop) else None
    full = regions.EVERYWHERE
    for region, loops in {id(s.region): (s.region, s.loops) for s in statements}.values():
        spans = {i: regions.constant_range(region, i) for i in loops if i in tile}
        box = {iname: span for iname, span in spans.items() if span}
        is_beside = bool(unrolled) and unrolled.isdisjoint(loops)
        longest = _LONGEST_BESIDE_A_TILE if is_beside else _LONGEST_VECTORS
        box = {i: span for i, span in box.items() if i in unrolled or len(span) <= longest}
        items = {name for name in known if tags.is_local(nest.tags.get(name))}
        for names, short in _shortfalls(region, box, items):
            if names <= set(known):
                full = full.subtract(short)
            elif only_loop in names:
                # One test inside that loop will serve for both.
                return None
    full = full.gist(context).coalesce()
    if full.n_basic_set() != 1 or context.is_subset(full) or context.is_disjoint(full):
        return None
    return full


def _shortfalls(
    region: Region, box: dict[str, range], items: set[str]
) -> Iterator[tuple[set[str], Region]]:
    """For each constraint that cuts into the box, the other names in it and where it does so.

    One that has only the work-items' ids beside the box cuts alike in every group, so is left out.
    """
    inside = regions.intersect(
        regions.between(span.start, p.Variable(iname), span.stop) for iname, span in box.items()
    )
    edges = region.gist(inside.intersect(regardless_of(region, box)))
    if not box or edges.n_basic_set() != 1:
        return
    for constraint in regions.constraints(edges.compute_divs().get_basic_sets()[0]):
        holds = regions.to_region(regions.constraint_condition(constraint))
        names = set(regions.names_in(holds))
        if holds is None or not names & box.keys() or names <= items.union(box):
            continue
        if items and any(part.dim(regions.DIV) for part in holds.get_basic_sets()):
            # A test for the whole group is far simpler than each work-item's own.
            own = items.union(box)
            short = regions.without(regions.only(region, own).subtract(holds), own)
            yield names - own, short.remove_divs()
        else:
            yield names - box.keys(), regions.without(inside.subtract(holds), box)


def starts_afresh(nest: Nest, name: str, nodes: Sequence[Node], context: Region) -> bool:
    """Whether only these nodes use a temporary, and they set each element before they read it.

    The version for full tiles then gets a copy of its own. That one is indexed by constants
    alone, so the compiler can keep it in registers.
    """
    if not set(nest.users[name]) <= set(statements_in(nodes)):
        return False
    inner = [loop.iname for loop in loops_in(nodes)]
    filled = regions.NOWHERE
    for node in nodes:
        users = (statement for statement in statements_in([node]) if statement.touches(name))
        uses = [use for user in users for use in references(nest, user) if use.array == name]
        written = []
        for use in uses:
            ties = [p.Comparison(p.Variable(f"'{n}"), "==", i) for n, i in enumerate(use.index)]
            element = regions.to_region(
                p.LogicalAnd(tuple(ties)), nest.integers.union(tie.left.name for tie in ties)
            )
            if element is None:
                return False
            touched = regions.without(use.region.intersect(element).intersect(context), inner)
            if not use.is_write and not touched.is_subset(filled):
                return False
            written += [touched] if use.is_write and use.certain else []
        filled = regions.unite([filled, *written])
    return True
