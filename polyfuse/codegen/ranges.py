"""Where loops start and stop, and which conditions the code inside them must still test."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import pymbolic.primitives as p

from polyfuse.errors import KernelError
from polyfuse.ir import regions
from polyfuse.ir.expressions import Expr, add, subtract
from polyfuse.ir.nest import Loop, Node, loops_in
from polyfuse.ir.regions import Region
from polyfuse.ir.statements import Statement

_COUNTER = "'trips"


@dataclass(frozen=True)
class Range:
    """The values of a loop, from `first` up to but not including `stop`."""

    iname: str
    first: Expr
    stop: Expr

    @property
    def region(self) -> Region:
        """Where the iname is in range, or a simpler superset of that."""
        return regions.in_range(self.first, self.iname, self.stop)

    def most_trips(self, context: Region) -> int | None:
        distance = subtract(p.Variable(self.iname), self.first)
        largest = greatest(context.intersect(self.region), distance)
        return None if largest is None else largest + 1

    def always_takes(self, trips: int, context: Region) -> bool:
        return context.is_subset(regions.compare(add(self.first, trips), "==", self.stop))


def greatest(region: Region, expr: Expr) -> int | None:
    """The largest value of an affine expression, if it has one whatever the sizes."""
    reached = region.intersect(regions.compare(p.Variable(_COUNTER), "==", expr))
    values = regions.over(reached, [_COUNTER])
    if values.is_empty():
        return -1
    largest = values.dim_max_val(0)
    return largest.to_python() if largest.is_int() else None


def regardless_of(region: Region, names: Iterable[str]) -> Region:
    """Drop the constraints that mention `names`. Unlike a projection, this invents none."""
    for name in names:
        position = region.find_dim_by_name(regions.PARAM, name)
        if position >= 0:
            region = region.drop_constraints_involving_dims(regions.PARAM, position, 1)
    return region


def distinct_regions(statements: Iterable[Statement]) -> list[Region]:
    return list({id(statement.region): statement.region for statement in statements}.values())


def deciding_statements(loop: Loop) -> list[Statement]:
    """Those that decide how long a loop runs. With barriers, that is the same for a whole group."""
    return [statement for statement in loop.statements if statement.barrier] or [*loop.statements]


def set_inside(loop: Loop) -> set[str]:
    """The names that have no settled value before the loop."""
    return {*loop.written, *(inner.iname for inner in loops_in([loop]))}


def needed_by(node: Node) -> Region:
    """A condition, on what is known before it, outside which a node does nothing."""
    if isinstance(node, Statement):
        return regions.EVERYWHERE if node.barrier else node.region
    unsettled = set_inside(node)
    parts = distinct_regions(deciding_statements(node))
    return regions.unite(regardless_of(region, _among(region, unsettled)) for region in parts)


def _among(region: Region, names: Collection[str]) -> list[str]:
    return [name for name in region.get_var_names(regions.PARAM) if name in names]


def loop_range(loop: Loop, context: Region) -> Range | None:
    """None if nothing in the loop runs."""
    unsettled = set_inside(loop) - {loop.iname}
    parts = distinct_regions(deciding_statements(loop))
    reach = regions.unite(regions.without(region, _among(region, unsettled)) for region in parts)
    if reach.is_disjoint(context):
        return None
    # The bounds ignore strides anyway, and isl would split the region into cases to know them.
    reach = reach.remove_unknown_divs().gist(context)
    first, last = (regions.outer_bound(reach, loop.iname, upper=up) for up in (False, True))
    if first is None or last is None:
        raise KernelError(
            f"Loop {loop.iname!r} has no {'lower' if first is None else 'upper'} bound that is "
            "known when it starts. Bound it in the domain, by sizes or by variables set before it."
        )
    return Range(loop.iname, first, _successor(last))


def _successor(last: Expr) -> Expr:
    if isinstance(last, p.Min | p.Max):
        return type(last)(tuple(map(_successor, last.children)))
    return add(last, 1)
