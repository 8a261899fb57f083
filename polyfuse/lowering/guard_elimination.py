"""Guard elimination: a work-item's register tile runs past the arrays' edge, where that is unseen.

A guard on each multiply-add would make the groups at the edge several times slower than the rest.
A statement needs none if it stays on the chip, and its extra results are never used. On a CPU the
last vector of a tile does likewise, if the inputs that it reads are padded.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import pymbolic.primitives as p

from polyfuse.analysis.types.powers import is_signed_power
from polyfuse.ir import functions, regions
from polyfuse.ir.expressions import Expr, free_names, indices, is_integer, name_of, walk
from polyfuse.ir.nest import Nest, is_set_first
from polyfuse.ir.references import Reference, references
from polyfuse.ir.regions import Region
from polyfuse.ir.statements import Statement
from polyfuse.lowering.lowered import Storage

_MOST_LANES = 64


class GuardElimination:
    def __init__(
        self,
        nest: Nest,
        placed: Mapping[Statement, Statement],
        storage: Mapping[str, Storage],
        items: Collection[str],
    ) -> None:
        """`placed` has a launch's statements in terms of its ids, of which `items` are local."""
        self._nest, self._placed, self._storage, self._items = nest, placed, storage, items

    def statements(self) -> dict[Statement, Statement]:
        """`placed`, with wider regions where those are harmless."""
        result = dict(self._placed)
        for given, statement in self._placed.items():
            wide = self._whole_tile(statement)
            if wide is not None:
                for each in (given, *self._scalars_for(given, wide)):
                    result[each] = replace(self._placed[each], region=wide)
        return result

    def _whole_tile(self, statement: Statement) -> Region | None:
        storage = self._storage.get(statement.writes or "")
        if storage is None or storage.space != "private" or not storage.shape:
            return None
        region, tile = statement.region, free_names(indices(statement.target)).union(self._items)
        if not self._items and not (tile := tile & self._own_lanes(statement)):
            return None
        wide = regions.only(region, tile).intersect(regions.without(region, tile))
        if wide.is_subset(region) or not self._is_harmless(statement, wide):
            return None
        users = [self._placed.get(user) for user in self._nest.users[name_of(statement.target)]]
        if None in users:
            return None
        uses = (use for user in filter(None, users) for use in references(self._nest, user))
        live = _elements(use for use in uses if use.array == statement.writes)
        extra = _elements([Reference(statement, statement.target, wide.subtract(region), True)])
        return wide if extra.is_disjoint(live) else None

    def _own_lanes(self, statement: Statement) -> set[str]:
        """Its last loop, if that is a few vectors, and holds nothing that would need a mask."""
        if not statement.loops or self._nest.tags[iname := statement.loops[-1]] != "vec":
            return set()
        span = regions.constant_range(self._nest.values_of(iname), iname)
        is_shared = any(
            statement in pair and len({each.loops[: len(statement.loops)] for each in pair}) == 1
            for pair in pairwise(self._placed.values())
        )
        return {iname} if span and len(span) <= _MOST_LANES and not is_shared else set()

    def _scalars_for(self, given: Statement, wide: Region) -> list[Statement]:
        """The statements that set a scalar just for one instance of `given`."""
        nest, found = self._nest, []
        for name in given.reads & self._storage.keys():
            first, *others = users = nest.users[name]
            if (
                self._storage[name] == Storage("private", ())
                and first in self._placed
                and all(user is given for user in others)
                and first.loops == given.loops
                and first.region.is_equal(given.region)
                and is_set_first(nest, name, users)
                and self._is_harmless(self._placed[first], wide)
            ):
                found += [first, *self._scalars_for(first, wide)]
        return found

    def _is_harmless(self, statement: Statement, region: Region) -> bool:
        """Whether all that it touches in the region lies inside arrays that it may overrun."""
        calls = (name_of(node) for node in walk(statement.value) if isinstance(node, p.Call))
        known = {*functions.ARITIES, functions.LOWEST, functions.HIGHEST}
        if statement.guards or self._nest.bound_variables(statement) or not known >= set(calls):
            return False
        # A leftover value could fail an exponent's check.
        if any(map(is_signed_power, walk(statement.value))):
            return False
        for use in references(self._nest, statement):
            shape = self._readable_shape(use.array)
            if shape is None or not _is_inside(use, shape, region):
                return False
        return True

    def _readable_shape(self, name: str) -> Sequence[Expr] | None:
        """The shape of an array whose other elements may be read at no risk and little cost."""
        if storage := self._storage.get(name):
            is_fit = storage.space in ("private", "local") and all(map(is_integer, storage.shape))
            return storage.shape if is_fit else None
        shape = getattr(self._nest.arrays[name], "shape", ())
        is_fit = not self._items and name not in self._nest.written and isinstance(shape, tuple)
        return shape if is_fit and None not in shape else None


def _is_inside(use: Reference, shape: Sequence[Expr], region: Region) -> bool:
    return len(use.index) == len(shape) and all(
        all(regions.to_affine(each) is not None for each in (index, extent))
        and region.is_subset(regions.between(0, index, extent))
        for index, extent in zip(use.index, shape)
    )


def _elements(uses: Iterable[Reference]) -> Region:
    """The elements that a work-item may touch at any time."""
    parts = []
    for use in uses:
        known = [(f"'{n}", i) for n, i in enumerate(use.index) if regions.to_affine(i) is not None]
        ties = (regions.compare(p.Variable(name), "==", index) for name, index in known)
        parts.append(regions.without(regions.intersect([use.region, *ties]), use.statement.loops))
    return regions.unite(parts)
