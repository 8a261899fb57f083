"""Which accesses may leave their array: at which sizes, or else to be checked as they run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import LinearSubscript
from polyfuse.ir import regions
from polyfuse.ir.expressions import Expr, free_names, multiply, subtract, walk
from polyfuse.ir.functions import addressed_arrays
from polyfuse.ir.listing import show
from polyfuse.ir.nest import Nest
from polyfuse.ir.references import Reference, references
from polyfuse.ir.regions import Region
from polyfuse.ir.statements import Statement


def extents(node: Expr, shape: Any) -> tuple[Expr, ...]:
    """What bounds each index of a reference. None stands for an unknown extent."""
    if not isinstance(shape, tuple):
        return ()
    if isinstance(node, LinearSubscript):
        return (None if any(extent is None for extent in shape) else multiply(*shape),)
    return shape


def known_inside(index: Expr, extent: Expr, integers: frozenset[str]) -> Region | None:
    """An affine condition that is enough for an index to be in range."""
    holds = regions.inside(index, extent, integers)
    if holds is None and isinstance(index, p.Remainder):
        # Whatever wraps around stays below a positive divisor.
        return regions.inside(subtract(index.denominator, 1), extent, integers)
    return holds


def describe(node: Expr, array: str, axis: int, shape: Sequence[Expr]) -> str:
    where = f"axis {axis} of {array!r}" if len(shape) > 1 else repr(array)
    return f"`{show(node)}` is out of bounds for {where}, whose length is {show(shape[axis])}"


class Bounds:
    """The accesses of one nest against their arrays' shapes."""

    def __init__(self, nest: Nest, shapes: Mapping[str, Any] | None = None) -> None:
        self._nest = nest
        self._shapes = {name: a.shape for name, a in nest.arrays.items()} | dict(shapes or {})
        self._violations: dict[object, tuple[Region, Region | None]] = {}
        self._checked: dict[Statement, dict[Expr, set[int]]] = {}

    def _axes(self, statement: Statement) -> Iterator[tuple[Reference, int, tuple[Expr, ...]]]:
        for use in references(self._nest, statement):
            shape = extents(use.node, self._shapes[use.array])
            for axis, (_, extent) in enumerate(zip(use.index, shape)):
                if extent is not None:
                    yield use, axis, shape

    def _violation(self, region: Region, index: Expr, extent: Expr) -> Region | None:
        """The sizes at which an index leaves its range, or None if it is not affine."""
        key = (id(region), repr(index), extent)
        if key not in self._violations:
            outside = regions.inside(index, extent, self._nest.integers, region)
            holds = known_inside(index, extent, self._nest.integers) if outside is None else None
            if holds is not None and region.intersect(self._nest.assumptions).is_subset(holds):
                outside = regions.EVERYWHERE
            if outside is not None:
                outside = region.intersect(self._nest.assumptions).subtract(outside)
                is_safe = outside.is_empty()
                outside = regions.NOWHERE if is_safe else regions.only(outside, self._nest.sizes)
            self._violations[key] = (region, outside)
        return self._violations[key][1]

    def violations(self) -> list[tuple[str, Region]]:
        found: dict[str, Region] = {}
        for statement in self._nest.statements:
            for use, axis, shape in self._axes(statement):
                if not use.certain:
                    continue
                sizes = self._violation(use.region, use.index[axis], shape[axis])
                if sizes is not None and sizes is not regions.NOWHERE:
                    message = describe(use.node, use.array, axis, shape)
                    found[message] = regions.unite([found.get(message, regions.NOWHERE), sizes])
        return list(found.items())

    @cached_property
    def refused(self) -> Region:
        """The sizes at which no call runs, since an access is sure to leave its array."""
        return regions.unite(sizes for _, sizes in self.violations()).coalesce()

    def checked(self, statement: Statement) -> Mapping[Expr, set[int]]:
        """The axes of each reference that only the running kernel can check."""
        if statement not in self._checked:
            found = self._checked[statement] = {}
            for use, axis, shape in self._axes(statement):
                sizes = self._violation(use.region, use.index[axis], shape[axis])
                if sizes is None or not (use.certain or sizes is regions.NOWHERE):
                    found.setdefault(use.node, set()).add(axis)
        return self._checked[statement]

    def allows_dry_run(self) -> bool:
        """Whether the checks come out the same if no argument is written."""
        nest, stale = self._nest, set(self._nest.outputs)
        if stale & addressed_arrays(tuple(statement.value for statement in nest.statements)):
            return False
        while more := {s.writes for s in nest.statements if s.writes and s.reads & stale} - stale:
            stale |= more
        for statement in nest.statements:
            if not (checked := self.checked(statement)):
                continue
            deciding = [*statement.guards, *(operand.index for operand in checked)]
            for node in walk((statement.value, statement.target)):
                if isinstance(node, p.If) and not checked.keys().isdisjoint(walk(node)):
                    deciding.append(node.condition)
                elif isinstance(node, p.LogicalAnd | p.LogicalOr):
                    deciding += node.children[:-1]
            if stale & free_names(deciding).union(nest.bound_variables(statement)):
                return False
        return True


def out_of_bounds(nest: Nest) -> list[tuple[str, Region]]:
    """A message for each affine access that is sure to leave its array, and the sizes for that."""
    return Bounds(nest).violations()


def unguarded_reads(before: Nest, after: Nest) -> list[str]:
    """The reads at an index from data that have lost the conditions which may keep it in range."""
    old = _indirect_reads(before)
    guarded = {use.array for use in old} - {use.array for use in old if use.certain}
    new = _indirect_reads(after) if guarded else []
    return [show(use.node) for use in new if use.certain and use.array in guarded]


def _indirect_reads(nest: Nest) -> list[Reference]:
    uses = (use for statement in nest.statements for use in references(nest, statement))
    return [use for use in uses if not use.is_write and not free_names(use.index) <= nest.integers]
