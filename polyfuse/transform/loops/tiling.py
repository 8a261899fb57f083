"""Tiling and unroll-and-jam, with the full tiles apart from the partial ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pymbolic.primitives as p

from polyfuse.analysis.checker.origins import Origin
from polyfuse.errors import TransformError
from polyfuse.ir import regions, tags
from polyfuse.ir.draft import Draft
from polyfuse.ir.expressions import is_integer
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Loop, Nest, Node, loops_in, reach
from polyfuse.ir.regions import Region
from polyfuse.transform.core import proved, transform
from polyfuse.transform.loops.inames import prioritize_loops, split_iname
from polyfuse.transform.loops.remapping import Remapping
from polyfuse.transform.loops.tags import tag_inames
from polyfuse.transform.memory.privatization import expand_temporary
from polyfuse.transform.reductions.realization import realized
from polyfuse.transform.selection import Names, inames_of, one_iname


def _split(kernel: Kernel, iname: str, length: int) -> tuple[Kernel, str, str]:
    fresh_name = kernel.entry.get_var_name_generator()
    outer, inner = fresh_name(f"{iname}_outer"), fresh_name(f"{iname}_inner")
    return split_iname(kernel, iname, length, outer_iname=outer, inner_iname=inner), outer, inner


@transform
def tile(
    kernel: Kernel, inames: Names | Mapping[str, int], sizes: Any = None, *, separate: bool = True
) -> Kernel:
    """Split the loops, and move all their outer parts outside their inner parts.

    Call it as `tile(knl, "i,j", 16)`, `tile(knl, "i,j", (16, 32))` or `tile(knl, {"i": 16})`.
    Before: `for i: for j`. After: `for i_outer: for j_outer: for i_inner: for j_inner`. With
    `separate`, partial tiles get loops of their own; see `separate_full_tiles`.
    """
    names = inames_of(kernel, list(inames) if isinstance(inames, Mapping) else inames)
    if isinstance(inames, Mapping):
        if sizes is not None:
            raise TransformError(f"The dict gives the tile sizes, so leave out sizes={sizes!r}.")
        sizes = list(inames.values())
    lengths = [sizes] * len(names) if is_integer(sizes) else sizes
    if not isinstance(lengths, Sequence) or len(lengths) != len(names) or not names:
        raise TransformError("Give one tile size for all the loops, or one for each.")
    result, outers, inners = kernel, [], []
    for iname, length in zip(names, lengths):
        result, outer, inner = _split(result, iname, length)
        outers.append(outer)
        inners.append(inner)
    ordered = prioritize_loops(result, [*outers, *inners])
    return separate_full_tiles(ordered, inners) if separate else ordered


@transform
def unroll_and_jam(kernel: Kernel, iname: str, factor: int, *, separate: bool = True) -> Kernel:
    """Run `factor` iterations of an outer loop together, unrolled inside all its inner loops.

    Before: `for i: for j: S`. After: `for i_outer: for j: for i_inner (unr): S`.
    """
    result, outer, inner = _split(kernel, one_iname(kernel, iname), factor)
    order = [name for name in result.loop_order if name != inner]
    result = proved(result, result.with_entry(result.entry, [*order, inner]))
    if separate:
        result = _separate(result, [inner], below=[outer])
    return tag_inames(result, {inner: "unr"})


@transform
def separate_full_tiles(kernel: Kernel, inames: Names) -> Kernel:
    """Give loops of bounded length constant bounds, and move the partial tiles to copies.

    The copies' names end in `_rest`. Transforms of the original loops then affect full tiles only.

    >>> from polyfuse import make_kernel
    >>> knl = split_iname(make_kernel("{[i]: 0<=i<10}", "y[i] = 0"), "i", 4)
    >>> print(separate_full_tiles(knl, "i_inner"))
    for i_outer in range(3):
        for i_inner in range(4):
            if i_outer <= 1: y[i_inner + 4*i_outer] = 0
        for i_inner_rest in range(2):
            if i_outer == 2: y[i_inner_rest + 4*i_outer] = 0
    """
    return _separate(kernel, inames_of(kernel, inames), below=())


def _separate(kernel: Kernel, inames: Sequence[str], below: Sequence[str]) -> Kernel:
    """The copied nests start at the outermost of `inames`, or just inside the loop in `below`."""
    box = regions.EVERYWHERE
    for iname in inames:
        span = kernel.nest.span(iname)
        if span is None:
            raise TransformError(f"The length of {iname} has no constant bound. Split it first.")
        box = box.intersect(regions.between(span.start, p.Variable(iname), span.stop))

    def ragged_nests(nest: Nest) -> list[tuple[Loop, Region]]:
        loops = _tile_nests(nest.body, inames, below)
        found = ((loop, _full_tiles(nest, loop, inames, box)) for loop in loops)
        return [(loop, full) for loop, full in found if full is not None]

    # A reduction that reaches outside a copied nest can't be copied as an expression.
    spread: set[str] = set()
    for loop, _ in ragged_nests(kernel.nest):
        outside = {s.instruction for s in kernel.nest.statements if s not in loop.statements}
        spread |= loop.instructions & outside
    kernel = realized(kernel, spread)
    nest, draft = kernel.nest, Draft(kernel)
    nests = ragged_nests(nest)
    if not nests:
        return kernel
    copied = {inner.iname for loop, _ in nests for inner in loops_in([loop])}
    for name in draft.temporaries.copy():
        spans = {loop for loop, _ in nests if not set(nest.users[name]).isdisjoint(loop.statements)}
        is_confined = any(set(nest.users[name]) <= set(loop.statements) for loop in spans)
        axes = [axis for axis in nest.private_axes[name] if axis in copied]
        axes = [axis for axis in axes if not (is_confined and tags.is_parallel(nest.tags[axis]))]
        expand_temporary(draft, name, axes)
    names = {
        iname: draft.fresh_name(f"{iname}_rest") for iname in kernel.loop_order if iname in copied
    }
    for old, new in names.items():
        draft.loop_order.insert(draft.loop_order.index(old) + 1, new)
        draft.iname_tags[new] = draft.iname_tags[old]

    origins: dict[str, Origin] = {}
    for loop, full in nests:
        places = sorted(map(draft.position, loop.instructions))
        rest = []
        for position in places:
            item = draft.without_rules_over(draft.items[position], names)
            parts = (statement for statement in loop.statements if statement.instruction == item.id)
            own = {i: names[i] for part in parts for i in part.loops[len(loop.outer) :]}
            copy = item.restricted(full.complement())
            for old, new in own.items():
                copy = Remapping.renaming({old: new}).item(copy, draft.loop_order, draft.data)
            rest.append(copy.copy(id=draft.fresh_id(f"{item.id}_rest")))
            origins[rest[-1].id] = Origin(item.id, Remapping.renaming(own).values)
            draft.items[position] = item.restricted(full)
        draft.items[places[-1] + 1 : places[-1] + 1] = rest
    return proved(kernel, draft.build(), origins)


def _tile_nests(nodes: Sequence[Node], inames: Sequence[str], below: Sequence[str]) -> list[Loop]:
    found = []
    for loop in (node for node in nodes if isinstance(node, Loop)):
        if loop.iname in below:
            inner = (node for node in loop.body if isinstance(node, Loop))
            found += [n for n in inner if any(i.iname in inames for i in loops_in([n]))]
        else:
            found += [loop] if loop.iname in inames else _tile_nests(loop.body, inames, below)
    return found


def _full_tiles(nest: Nest, loop: Loop, inames: Sequence[str], box: Region) -> Region | None:
    """The outer iterations in which the tile's loops run over the whole box. None if that is all
    of them, or none."""
    outer = nest.sizes.union(loop.outer)
    full, reached = regions.EVERYWHERE, regions.NOWHERE
    present = {frozenset(inames).intersection(statement.loops) for statement in loop.statements}
    for tiled in present:
        alike = (s for s in loop.statements if tiled == set(inames).intersection(s.loops))
        covered = reach(alike, outer | tiled)
        started = regions.without(covered, tiled)
        reached = reached.union(started)
        # A tile is partial if it has some points of the box and lacks others.
        missing = regions.only(box, tiled).subtract(covered).intersect(started)
        full = full.subtract(regions.without(missing, tiled))
    reached = reached.intersect(nest.assumptions)
    if reached.is_subset(full) or reached.intersect(full).is_empty():
        return None
    return full.intersect(reached).coalesce().gist(reached)
