"""Tagging loops: groups, work-items, vector lanes and unrolling."""

from __future__ import annotations

import fnmatch
from collections.abc import Mapping
from itertools import combinations
from typing import Any

from polyfuse.adapter.tags import InameImplementationTag, parse_tag
from polyfuse.errors import TransformError, unknown_name
from polyfuse.ir import regions, tags
from polyfuse.ir.draft import Draft
from polyfuse.ir.instructions import written_names
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.parallel.hardware import GROUP_AXES, LOCAL_AXES
from polyfuse.transform.core import proved, transform
from polyfuse.transform.loops.remapping import enclosing_their_statements
from polyfuse.transform.memory.live_ranges import with_separate_live_ranges
from polyfuse.transform.selection import matching, name_list, one_iname, positive
from polyfuse.transform.tag_rules import require_distinct_axes

_TAGS = (*GROUP_AXES, *LOCAL_AXES, "l.auto", "vec", "ilp", "ilp.seq", "unr", "unr_hint", "for")


@transform
def tag_inames(
    kernel: Kernel, iname_to_tag: Any, force: bool = False, ignore_nonexistent: bool = False
) -> Kernel:
    """Tag loops, given as `{"i": "g.0"}` or `"i:g.0, j:vec"`. A new tag replaces the old one.

    The tags are g.N (groups), l.N (work-items), vec (vector lanes), ilp (independent, unrolled
    innermost), unr, unr_hint, and None or "for". The first four need independent iterations.

    >>> from polyfuse import make_kernel
    >>> print(tag_inames(make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]"), "i:vec"))
    for i in range(n):  # vec
        y[i] = 2*x[i]
    """
    result, named = kernel, []
    pairs = tag_pairs(iname_to_tag)
    for (pattern, tag), (other, second) in combinations(pairs, 2):
        if pattern == other and tag != second and tag in _TAGS and second in _TAGS:
            raise TransformError(f"The loop {pattern} can't be both {tag} and {second}.")
    for pattern, tag in pairs:
        inames = fnmatch.filter(kernel.loop_order, pattern)
        if not inames and not ignore_nonexistent:
            raise TransformError(unknown_name("iname", pattern, kernel.loop_order))
        for iname in inames:
            result = _with_tag(result, iname, tag)
            named.append(iname)
    require_distinct_axes(result.nest)
    parallel = [iname for iname in named if tags.is_parallel(result.nest.tags[iname])]
    result = proved(kernel, with_separate_live_ranges(result, parallel))
    # Independence was proved where the loop stood. Now it can move in.
    sunk = with_ilp_innermost(result)
    if sunk.loop_order != result.loop_order or sunk.entry.inames != result.entry.inames:
        result = proved(result, sunk)
    return result


def tag_pairs(given: Any) -> list[tuple[str, Any]]:
    try:
        if isinstance(given, str):
            given = [[part.strip() for part in entry.split(":")] for entry in name_list(given)]
        pairs = given.items() if isinstance(given, Mapping) else given
        return [
            (iname, tag)
            for inames, wanted in pairs
            for iname in name_list(inames)
            for tag in (wanted if isinstance(wanted, list | tuple | set | frozenset) else [wanted])
        ]
    except (TypeError, ValueError):
        raise TransformError('Write the tags like {"i": "g.0"} or "i:g.0, j:vec".') from None


def _with_tag(kernel: Kernel, iname: str, tag: Any) -> Kernel:
    entry = kernel.entry
    if isinstance(tag, str) and tag.startswith("like.") and tag[5:] in kernel.loop_order:
        tag = tags.tag_name(entry, tag[5:])
    if tag in ("l.auto", "unused.l", "unused.g"):
        nest, kind = kernel.nest, "g" if tag == "unused.g" else "l"
        taken = {nest.tags[i] for s in nest.statements if iname in s.loops for i in s.loops}
        tag = next(
            f"{kind}.{axis}" for axis in range(len(taken) + 1) if f"{kind}.{axis}" not in taken
        )
    try:
        parsed = parse_tag(tag)
    except ValueError:
        raise TransformError(unknown_name("tag", tag, _TAGS)) from None
    if not 0 <= getattr(parsed, "axis", 0) <= 2:
        raise TransformError(f"Devices have the axes 0, 1 and 2, so {tag} can't be used.")
    loop = entry.inames[iname]
    if parsed is None or isinstance(parsed, InameImplementationTag):
        loop = loop.without_tags(
            loop.tags_of_type(InameImplementationTag) | loop.tags_of_type(tags.FromAuto)
        )
    loop = loop if parsed is None else loop.tagged(parsed)
    return kernel.with_entry(entry.copy(inames={**entry.inames, iname: loop}))


@transform
def set_occupancy(kernel: Kernel, iname: str, groups_per_core: int) -> Kernel:
    """Ask that so many groups fit a GPU's core at once, in the launch that has this hardware loop.

    CUDA's compiler then limits each work-item's registers. Other targets ignore it, and so do
    calls whose arrays need indices of 64 bits.
    """
    if not tags.is_hardware(kernel.nest.tags[one_iname(kernel, iname)]):
        raise TransformError(f"The loop {iname} must be tagged g.N or l.N first.")
    return with_loop_tag(
        kernel, iname, tags.Occupancy(positive("groups_per_core", groups_per_core))
    )


def with_loop_tag(kernel: Kernel, iname: str, tag: Any) -> Kernel:
    """The kernel with a tag on a loop that changes no result, in place of any other of its kind."""
    entry, loop = kernel.entry, kernel.entry.inames[iname]
    loop = loop.without_tags(loop.tags_of_type(type(tag))).tagged(tag)
    return kernel.with_entry(entry.copy(inames={**entry.inames, iname: loop}))


def with_ilp_innermost(kernel: Kernel) -> Kernel:
    entry = tags.without_ilp_around_bounds(kernel.entry)
    order = sorted(kernel.loop_order, key=lambda i: tags.is_ilp(tags.tag_name(entry, i)))
    return kernel.with_entry(entry, order)


@transform
def add_inames_for_unused_hw_axes(
    kernel: Kernel, within: Any = None, *, work_items: bool = False
) -> Kernel:
    """Repeat the statements that fill a temporary in every group that reads it.

    Before, one group fills the temporary and a second launch reads it. After, each group has a
    copy of its own. Other statements need no such step: they run in one group or work-item.
    With `work_items`, each work-item that reads it has a copy too, which saves a barrier.
    """
    is_wanted = tags.is_hardware if work_items else tags.is_group
    nest, draft, chosen = kernel.nest, Draft(kernel), matching(kernel, within)
    for position, item in reversed(list(enumerate(draft.items))):
        names = written_names(item.insn)
        if item.id not in chosen or not names or not names <= draft.temporaries.keys():
            continue
        users = {user.instruction for name in names for user in nest.users[name]} - {item.id}
        readers = [other for other in draft.items if other.id in users]
        used = {nest.axis(iname) for iname in item.all_loops}
        common = frozenset.intersection(*(r.own_loops for r in readers)) if readers else frozenset()
        missing = {i for i in common if is_wanted(nest.tags[i]) and nest.axis(i) not in used}
        if missing:
            extent = regions.intersect(nest.values_of(iname) for iname in sorted(missing))
            draft.items[position] = item.inside(missing, extent)
    if all(
        item.own_loops == i.within_inames for item, i in zip(draft.items, kernel.entry.instructions)
    ):
        return kernel
    groups = [iname for iname in kernel.loop_order if tags.is_group(nest.tags[iname])]
    return proved(kernel, enclosing_their_statements(draft.build(), groups))
