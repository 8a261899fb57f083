"""Giving instructions new loops, each by an affine schedule of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from polyfuse.adapter.tags import parse_tag
from polyfuse.analysis.checker.origins import Origin
from polyfuse.errors import TransformError, unknown_name
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft, Item
from polyfuse.ir.expressions import Expr
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.ordering import nested
from polyfuse.ir.parallel.hardware import GROUP_AXES, LOCAL_AXES
from polyfuse.ir.regions import IN, OUT, Region
from polyfuse.ir.tags import tag_name
from polyfuse.transform.core import proved, transform
from polyfuse.transform.loops.remapping import Remapping, solved_for
from polyfuse.transform.memory.live_ranges import with_separate_live_ranges
from polyfuse.transform.selection import Names, inames_of, known, new_name, read_map

_TAGS = (*GROUP_AXES, *LOCAL_AXES, "vec", "unr", "unr_hint")
_FORM = 'Write the schedule like [("id", "{[i,j] -> [s,t]: s = i+j and t = j}"), ...].'


@transform
def reschedule(
    kernel: Kernel, schedule: Sequence[tuple[str, Any]], tags: Mapping[str, Any] | None = None
) -> Kernel:
    """Interchange, skew, shift, tile, fuse and distribute in one step.

    `schedule` pairs instruction ids with isl maps from their loops to new, named loops. The
    instructions run in the order listed, and neighbours share the loops that they name alike. One
    that is listed twice is split between the maps' domains. `tags` tags the new loops.

    >>> from polyfuse import make_kernel
    >>> knl = make_kernel("{[i,j]: 0<=i,j<n}", "t[i] = x[i] {id=a} \\n y[j] = t[j] {id=b}")
    >>> print(reschedule(knl, [("a", "{[i] -> [k = i]}"), ("b", "{[j] -> [k = j]}")]))
    for k in range(n):
        t[k] = x[k]
        y[k] = t[k]
    """
    draft, entries = Draft(kernel), _entries(kernel, schedule)
    old = {item.id: item for item in draft.items}
    moved = Counter(name for name, _ in entries)
    staying = [item for item in draft.items if item.id not in moved]
    kept = frozenset().union(*(item.all_loops for item in staying))
    loops = [relation.get_var_names(OUT) for _, relation in entries]
    new = list(dict.fromkeys(iname for inames in loops for iname in inames))
    for iname in new:
        if iname in kept:
            raise TransformError(f"The loop {iname} has instructions that the schedule lacks.")
        if iname not in kernel.loop_order:
            new_name(draft, iname, iname)
        draft.iname_tags[iname] = frozenset()
    for iname, tag in (tags or {}).items():
        if iname not in new:
            raise TransformError(unknown_name("new loop", iname, new))
        if tag not in _TAGS:
            raise TransformError(unknown_name("tag", tag, _TAGS))
        draft.iname_tags[iname] = frozenset([parse_tag(tag)])

    items: list[Item] = []
    origins: dict[str, Origin] = {}
    for name, relation in entries:
        item, values = _moved(kernel, draft, old[name], relation)
        copy = draft.fresh_id(name) if name in origins else name
        items.append(item.copy(id=copy))
        origins[copy] = Origin(name, values)
    first = next(n for n, item in enumerate(draft.items) if item.id in moved)
    draft.items = [*staying[:first], *items, *staying[first:]]
    ahead = frozenset().union(*(item.all_loops for item in staying[:first]))
    draft.loop_order = [
        *(iname for iname in kernel.loop_order if iname in ahead),
        *nested(new, {pair for inames in loops for pair in pairwise(inames)}),
        *(iname for iname in kernel.loop_order if iname in kept - ahead),
    ]
    for inames in loops:
        if sorted(inames, key=draft.loop_order.index) != inames:
            raise TransformError(f"The loops {', '.join(inames)} nest in two ways. Rename one.")
    # Each part of a split instruction may start a temporary afresh, in parallel loops of its own.
    users = kernel.nest.users
    started = [n for n in draft.temporaries if users[n] and moved[users[n][0].instruction] > 1]
    return proved(kernel, with_separate_live_ranges(draft.build(), tags or (), started), origins)


def _entries(kernel: Kernel, schedule: Any) -> list[tuple[str, Any]]:
    is_list = isinstance(schedule, list | tuple) and schedule
    if not is_list or not all(isinstance(e, list | tuple) and len(e) == 2 for e in schedule):
        raise TransformError(_FORM)
    entries = []
    for name, given in schedule:
        known("instruction", [name], kernel.entry.id_to_insn)
        relation = read_map(kernel, given, f"The map of {name!r} has a syntax error. {_FORM}")
        if relation is None:
            raise TransformError(_FORM)
        inames = relation.get_var_names(OUT)
        if not all(inames) or len(set(inames)) < len(inames):
            raise TransformError(f"Each new loop of {name!r} needs a name of its own. {_FORM}")
        known("size", regions.names_in(relation), kernel.nest.sizes)
        entries.append((name, relation))
    return entries


def _moved(kernel: Kernel, draft: Draft, item: Item, relation: Any) -> tuple[Item, dict[str, Expr]]:
    """The instances of an item that a map covers, in their new loops, and the old loops' values."""
    old, new = sorted(item.own_loops, key=kernel.loop_order.index), relation.get_var_names(OUT)
    if item.all_loops != item.own_loops:
        raise TransformError(f"{item.id!r} has a reduction. Apply realize_reduction first.")
    if relation.dim(IN) != len(old):
        raise TransformError(f"The map of {item.id!r} must start from [{', '.join(old)}].")
    if any(tag_name(kernel.entry, iname) for iname in old):
        raise TransformError(f"The loops of {item.id!r} have tags. Remove them first.")
    primed = {iname: f"'{iname}" for iname in old}
    for position, iname in enumerate(old):
        relation = relation.set_dim_name(IN, position, primed[iname])
    anywhere = regions.from_domain(relation.wrap().flatten())
    graph = anywhere.intersect(regions.rename(item.region, primed))
    values = {iname: _solved(item, [anywhere, graph], iname, primed) for iname in old}
    region = regions.without(graph, primed.values()).coalesce()
    remapping, item = Remapping(values, new), draft.without_rules_over(item, old)
    insn = item.mapped(lambda expr: remapping.expression(expr, draft.data)).insn
    return Item(insn.copy(within_inames=frozenset(new)), {frozenset(new): region}), values


def _solved(item: Item, graphs: Sequence[Region], iname: str, primed: Mapping[str, str]) -> Expr:
    """An old loop in terms of the new ones, from the equations alone if they are enough."""
    for graph in (*(graph.affine_hull().to_set() for graph in graphs), graphs[-1]):
        if (value := solved_for(graph, primed[iname], primed.values())) is not None:
            return value
    raise TransformError(f"The new loops of {item.id!r} don't determine {iname}.")


@transform
def separate_temporaries(kernel: Kernel, inames: Names) -> Kernel:
    """Rename temporaries that these loops reuse for unrelated values, so each can be private.

    Before: `for i: t = ...; y[i] = t`, `for j: t = ...; z[j] = t`. After: the second is `t_0`.
    """
    result = with_separate_live_ranges(kernel, inames_of(kernel, inames))
    return kernel if result is kernel else proved(kernel, result)
