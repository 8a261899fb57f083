"""Between loopy's list of domains and the region over which each statement runs.

Loopy runs a statement over the projection of its inames' domains. With one domain for a whole
kernel, an empty inner loop would switch off the statements around it. So polyfuse gives one domain
to each set of loops that enclose the same statements: a perfect nest stays in one domain, and an
inner loop's domain takes the outer inames as parameters.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

import islpy as isl

from polyfuse.ir import regions
from polyfuse.ir.regions import SET, Region

Scope: TypeAlias = tuple[frozenset[str], Region]
"""The loops around a statement or a reduction's body, and the points at which it runs."""


class DomainReader:
    """Gives the region of a set of loops, as loopy defines it. Equal questions share an answer."""

    def __init__(self, domains: Iterable[Any]) -> None:
        self._home: dict[str, Region] = {}
        for domain in domains:
            self._home.update(dict.fromkeys(domain.get_var_names(SET), regions.from_domain(domain)))
        self._known: dict[frozenset[str], Region] = {}

    def region(self, loops: Iterable[str]) -> Region:
        loops = frozenset(loops)
        if loops not in self._known:
            parts: dict[int, Region] = {}
            seen, pending = set(loops), sorted(loops)
            while pending:
                home = parts.setdefault(id(self._home[pending[0]]), self._home[pending.pop(0)])
                parents = [name for name in regions.names_in(home) if name in self._home]
                pending += [name for name in parents if name not in seen]
                seen.update(parents)
            whole = regions.intersect(parts.values())
            others = [n for n in whole.get_var_dict() if n in self._home and n not in loops]
            self._known[loops] = regions.without(whole, others)
        return self._known[loops]


def build_domains(scopes: Sequence[Scope], loop_order: Sequence[str]) -> list[Any]:
    """Domains under which each scope runs at least over its region, and exactly if they can."""
    distinct = list({(loops, id(region)): (loops, region) for loops, region in scopes}.values())
    users: dict[str, set[int]] = {iname: set() for iname in loop_order}
    for number, (loops, _) in enumerate(distinct):
        for iname in loops:
            users[iname].add(number)
    nests: dict[frozenset[int], list[str]] = {}
    for iname, numbers in users.items():
        if numbers:
            nests.setdefault(frozenset(numbers), []).append(iname)

    built: dict[str, Region] = {}
    domains = []
    # Loopy wants each domain after the domains that it nests in.
    for members, inames in sorted(nests.items(), key=lambda nest: (min(nest[0]), -len(nest[0]))):
        inside = [distinct[number] for number in sorted(members)]
        shared = frozenset.intersection(*(loops for loops, _ in inside))
        reach = regions.unite(regions.without(region, loops - shared) for loops, region in inside)
        outer = regions.intersect(built[iname] for iname in sorted(shared.difference(inames)))
        own = _relative_to(regions.hull(reach), outer)
        built.update(dict.fromkeys(inames, own))
        domains.append(to_domain(own, inames))
    return domains or [isl.BasicSet("{:}")]


def _relative_to(region: Region, outer: Region) -> Region:
    if region.is_empty():
        return region
    simpler = region.gist(outer).coalesce()
    return simpler if simpler.n_basic_set() == 1 else region


def to_domain(region: Region, inames: Collection[str]) -> Any:
    """A convex region as a loopy domain."""
    used = sorted(set(regions.names_in(region)).difference(inames))
    ordered = regions.over(regions.only(region, [*used, *inames]), [*inames, *used])
    domain = ordered.move_dims(regions.PARAM, 0, SET, len(inames), len(used)).compute_divs()
    if domain.is_empty():
        return isl.BasicSet.empty(domain.get_space())
    parts = domain.coalesce().get_basic_sets()
    return parts[0] if len(parts) == 1 else domain.simple_hull()
