"""A kernel as loopy's transforms like it, and their result as a kernel again."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter.domains import domains_of, with_sets
from polyfuse.analysis.checker.origins import Origin
from polyfuse.ir import regions
from polyfuse.ir.domains import DomainReader, to_domain
from polyfuse.ir.draft import Draft, Item
from polyfuse.ir.expressions import Expr, call, free_names, linear_form, name_of, rewrite
from polyfuse.ir.instructions import map_kernel, with_dependencies
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.ordering import forced_nesting, nested, order_instructions
from polyfuse.ir.regions import PARAM, SET, Region
from polyfuse.loopy_io.from_loopy import adopt
from polyfuse.transform.loops.tags import with_ilp_innermost


def for_loopy(kernel: Kernel) -> Any:
    """The loopy kernel with dependencies, and with all its loops in one domain where possible.

    Many of loopy's transforms refuse loops from several domains. The one domain leaves out the
    iterations in which an inner loop is empty; `from_transformed` puts them back.
    """
    entry = with_dependencies(map_kernel(kernel.entry, partial(rewrite, rule=_extremum_as_call)))
    whole = regions.intersect(map(regions.from_domain, domains_of(entry)))
    depends_on_data = not entry.temporary_variables.keys().isdisjoint(whole.get_var_names(PARAM))
    if depends_on_data or whole.is_empty() or len(domains_of(entry)) == 1:
        return entry
    return with_sets(
        entry,
        domains=[to_domain(whole, _domain_order(entry))],
    )


def with_flat_operators(entry: Any) -> Any:
    """`a*b*c` as one product, in which loopy looks for factors. It is evaluated as before."""

    def flat(node: Expr) -> Expr | None:
        if not isinstance(node, p.Product | p.Sum):
            return None
        first, *rest = rewrite(node.children, flat)
        return type(node)((*(first.children if type(first) is type(node) else [first]), *rest))

    return map_kernel(entry, partial(rewrite, rule=flat))


def _extremum_as_call(node: Expr) -> Expr | None:
    """Loopy's prefetching fails on pymbolic's Max and Min nodes, but not on such calls."""
    if isinstance(node, p.Subscript):
        return node
    if not isinstance(node, p.Max | p.Min):
        return None
    return call(type(node).__name__.lower(), *rewrite(node.children, _extremum_as_call))


def _call_as_extremum(node: Expr) -> Expr | None:
    if not isinstance(node, p.Call) or name_of(node) not in ("max", "min"):
        return None
    return (p.Max if name_of(node) == "max" else p.Min)(rewrite(node.parameters, _call_as_extremum))


def from_transformed(
    before: Kernel, given: Any, unit: Any, origins: Mapping[str, Origin]
) -> Kernel:
    """The kernel for `unit`, which a transform made of the loopy kernel `given`."""
    entry = map_kernel(unit.default_entrypoint, partial(rewrite, rule=_call_as_extremum))
    known = {
        insn.id: origins.get(insn.id) or Origin(insn.id)
        for insn in entry.instructions
        if (origins.get(insn.id) or Origin(insn.id)).instruction in given.id_to_insn
    }
    order = _loop_order(before, entry, known.values())
    places = {insn.id: position for position, insn in enumerate(given.instructions)}
    positions = {name: places[origin.instruction] for name, origin in known.items()}
    instructions = order_instructions(entry, order, positions)
    after = adopt(unit.with_kernel(entry.copy(instructions=instructions)), order)
    after = with_ilp_innermost(after).with_history(before.steps, before.notes)
    if domains_of(given) == domains_of(before.entry):
        return after
    return _with_lost_iterations(before, DomainReader(domains_of(given)), after, known)


def _loop_order(before: Kernel, entry: Any, origins: Iterable[Origin]) -> list[str]:
    """New loops take the place of those that they stand for, the slowest first."""
    heirs: dict[str, dict[str, int]] = {iname: {} for iname in before.loop_order}
    for origin in origins:
        for iname, value in origin.inames.items():
            form = linear_form(value) or {}
            for name in sorted(
                free_names(value) & entry.all_inames(), key=_domain_order(entry).index
            ):
                # In `inner + (n // 4)*outer`, a factor that is not constant marks the slow loop.
                is_added = isinstance(value, p.Sum) and p.Variable(name) in value.children
                heirs.get(iname, {}).setdefault(
                    name, abs(form.get(name, 1 if is_added else 1 << 30))
                )
    order = []
    for iname, weights in heirs.items():
        order += [
            name for name in sorted(weights, key=lambda name: -weights[name]) if name not in heirs
        ]
        order.append(iname)
    order = [
        name for name in dict.fromkeys([*order, *_domain_order(entry)]) if name in entry.inames
    ]
    # Loops that the user had broken up on purpose stay so.
    rank = before.loop_order.index
    broken = {(a, b) for a, b in forced_nesting(before.entry) if rank(a) > rank(b)}
    order = nested(order, forced_nesting(entry) - broken)
    return nested(order, {pair for priority in entry.loop_priority for pair in pairwise(priority)})


def _domain_order(entry: Any) -> list[str]:
    """Some of loopy's transforms leave an iname in several domains."""
    return list(dict.fromkeys(i for domain in domains_of(entry) for i in domain.get_var_names(SET)))


def _with_lost_iterations(
    before: Kernel, merged: DomainReader, after: Kernel, origins: Mapping[str, Origin]
) -> Kernel:
    old_items = {item.id: item for item in Draft(before).items}
    draft = Draft(after)
    nonempty = regions.only(merged.region(before.loop_order), before.nest.sizes)
    usable = after.nest.sizes.union(after.loop_order)

    def restored(item: Item, loops: frozenset[str]) -> Region:
        region, origin = item.regions[loops], origins.get(item.id)
        scopes = old_items[origin.instruction].regions if origin else {}
        for old_loops in sorted(scopes, key=len, reverse=True):
            assert origin is not None
            values = {i: origin.inames.get(i, p.Variable(i)) for i in old_loops}
            is_affine = all(regions.to_affine(v, usable) is not None for v in values.values())
            if is_affine and free_names(tuple(values.values())) - after.nest.sizes == loops:
                exact, offered = (
                    regions.substitute(r, values)
                    for r in (scopes[old_loops], merged.region(old_loops))
                )
                if regions.names_in(exact) and not set(regions.names_in(exact)) <= usable:
                    break
                return region.gist(offered.intersect(exact)).intersect(exact).coalesce()
        return region.gist(nonempty)

    draft.items = [
        Item(item.insn, {s: restored(item, s) for s in item.regions}) for item in draft.items
    ]
    return draft.build()
