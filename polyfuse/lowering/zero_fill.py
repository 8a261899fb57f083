"""Zeros for the temporaries that data may cause to be read before they are written."""

from __future__ import annotations

from dataclasses import replace

import pymbolic.primitives as p

from polyfuse.adapter import TemporaryVariable
from polyfuse.analysis.unset import needing_zeros
from polyfuse.ir import regions, tags
from polyfuse.ir.expressions import Expr, add, element, multiply
from polyfuse.ir.nest import Nest
from polyfuse.ir.parallel.reductions import name_generator
from polyfuse.ir.statements import Statement

_BLOCK = 4096
_GROUP_SIZE = 64


def with_zero_fills(nest: Nest) -> Nest:
    for name in needing_zeros(nest):
        nest = _filled(nest, name)
    return nest


def _filled(nest: Nest, name: str) -> Nest:
    """Each private copy is filled once, as late as that can be."""
    private, first = nest.private_axes[name], nest.users[name][0]
    copies: dict[tuple[str, ...], list[Statement]] = {}
    for user in nest.users[name]:
        copies.setdefault(tuple(i for i in user.loops if nest.axis(i) in private), []).append(user)
    inside = next(iter(copies)) if len(copies) == 1 else ()
    ahead = next((loop for loop in nest.paths[first] if loop.iname not in inside), None)
    place = nest.positions[first if ahead is None else ahead.statements[0]]

    elements = _Elements(nest, name)
    fills = []
    for number, (loops, users) in enumerate(copies.items()):
        used = regions.unite(regions.only(user.region, nest.sizes.union(loops)) for user in users)
        region, label = used.intersect(elements.region), f"{name}.zero{number}"
        # False is the one constant that widens no type.
        target = element(name, elements.index)
        fills.append(Statement(label, label, (*loops, *elements.loops), region, target, False))
    return replace(
        nest,
        statements=(*elements.setup, *nest.statements[:place], *fills, *nest.statements[place:]),
        temporaries={**nest.temporaries, **elements.bounds},
        tags={**nest.tags, **elements.loops},
    )


class _Elements:
    """Loops over all the elements of one copy of a temporary."""

    def __init__(self, nest: Nest, name: str) -> None:
        self._nest, self._name, self._fresh = nest, name, name_generator(nest)
        self.loops: dict[str, str | None] = {}
        self.region = regions.EVERYWHERE
        self.index: list[Expr] = []
        self.bounds: dict[str, TemporaryVariable] = {}
        self.setup: list[Statement] = []
        shape = [self._affine(extent) for extent in nest.temporaries[name].shape]
        used = {nest.tags[iname] for user in nest.users[name] for iname in user.loops}
        is_shared = any(map(tags.is_group, used)) and not nest.private_axes[name]
        for extent in shape:
            if is_shared and not self.index and not self.bounds:
                index = self._in_groups(any(map(tags.is_local, used)), len(shape) > 1)
            else:
                index = self._loop(None)
            self.index.append(index)
            self.region = self.region.intersect(regions.between(0, index, extent))

    def _loop(self, tag: str | None, length: int | None = None) -> Expr:
        iname = p.Variable(self._fresh(f"{self._name}_zero"))
        self.loops[iname.name] = tag
        if length is not None:
            self.region = self.region.intersect(regions.between(0, iname, length))
        return iname

    def _in_groups(self, has_items: bool, has_rows: bool) -> Expr:
        group, length = self._loop("g.0"), _GROUP_SIZE if has_items else _BLOCK
        if has_rows and not has_items:
            return group
        return add(multiply(length, group), self._loop("l.0" if has_items else None, length))

    def _affine(self, extent: Expr) -> Expr:
        """A length such as `n*m` bounds a loop by way of a scalar."""
        if regions.to_affine(extent, self._nest.sizes) is not None:
            return extent
        length = p.Variable(self._fresh(f"{self._name}_length"))
        self.bounds[length.name] = TemporaryVariable(length.name, shape=())
        label = f"{length.name}.set"
        self.setup.append(Statement(label, label, (), regions.EVERYWHERE, length, extent))
        return length
