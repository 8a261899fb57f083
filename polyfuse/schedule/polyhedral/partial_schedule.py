"""A schedule in the making: instances of blocks, inside the new loops chosen so far.

The new loops are isl parameters. Entering one fixes a function of the instances to it, so the
dependences that are left between the subsets are those that the loop does not carry.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, product
from typing import Any, TypeAlias

import islpy as isl
import pymbolic.primitives as p

from polyfuse.ir import regions
from polyfuse.ir.expressions import Expr, add, multiply, subtract
from polyfuse.ir.regions import IN, OUT, PARAM, SET, Region
from polyfuse.schedule.polyhedral.dependences import SHORT, Block, Dependence, Dependences

LOOP_NUMBER = "#"


@dataclass(frozen=True, eq=False)
class InstanceSet:
    """A subset of a block's instances, which the same new loops enclose."""

    block: Block
    instances: Any
    loops: tuple[tuple[str, str | None], ...] = ()
    """The name and tag of each new loop around it."""
    bases: Mapping[str, Expr] = field(default_factory=dict)
    """Where the current tile starts along an old loop. Loops inside the tile count from there."""
    in_registers: bool = False
    """It is a part of a contraction whose instances may run in any order."""

    @cached_property
    def distances(self) -> Any:
        """The differences between its instances in one iteration of the new loops."""
        return isl.Map.from_domain_and_range(self.instances, self.instances).deltas()

    @cached_property
    def trips(self) -> dict[str, int | None]:
        """The most values that each old loop takes in one iteration of the new ones."""
        spans = (self.distances.dim_max_val(axis) for axis in range(len(self.block.loops)))
        return {
            iname: None if span.is_infty() else span.to_python() + 1 if span.is_int() else 0
            for iname, span in zip(self.block.loops, spans)
        }

    def longer_than(self, trips: int) -> list[str]:
        return [iname for iname, most in self.trips.items() if most is None or most > trips]

    @property
    def open(self) -> list[str]:
        """The old loops that the new ones don't determine yet."""
        return self.longer_than(1)

    @property
    def long(self) -> list[str]:
        return self.longer_than(SHORT)

    def counter(self, iname: str) -> Expr | None:
        """What counts an old loop's values if they have gaps, as under `if (i + j) % 2 == 0`."""
        found = self.instances.get_stride_info(self.block.loops.index(iname))
        if (stride := found.get_stride().to_python()) == 1:
            return None
        return p.FloorDiv(subtract(p.Variable(iname), self.expression(found.get_offset())), stride)

    def expression(self, function: Any) -> Expr:
        """An `isl.Aff` on the instances, in terms of the old loops."""
        for position, iname in enumerate(self.block.loops):
            function = function.set_dim_name(IN, position, iname)
        moved = function.move_dims(PARAM, function.dim(PARAM), IN, 0, function.dim(IN))
        return regions.aff_expression(moved)

    def where(self, region: Region) -> InstanceSet:
        """The part in a region of the old loops, the new ones and the sizes."""
        inside = self.instances.intersect(regions.over(region, self.block.loops))
        return replace(self, instances=inside)

    def values(self, expr: Expr) -> Any:
        """An isl map from all points of the block's loops to the value of `expr`."""
        graph = regions.compare(p.Variable("'"), "==", expr)
        relation = isl.Map.from_range(regions.over(graph, [*self.block.loops, "'"]))
        return relation.move_dims(IN, 0, OUT, 0, len(self.block.loops))

    def regardless_of(self, instances: Any, inames: Sequence[str]) -> Any:
        for iname in inames:
            instances = instances.eliminate(SET, self.block.loops.index(iname), 1)
        return instances


Group: TypeAlias = Sequence[InstanceSet]
"""Subsets inside the same new loops."""
Row: TypeAlias = Sequence[Expr]
"""A candidate for the next loop: for each subset of a group, a function of its old loops."""


def lead(group: Group) -> InstanceSet:
    """The subset that has the most work."""
    return max(group, key=lambda subset: (len(subset.long), len(subset.open)))


def entered(group: Group, row: Row, name: str, tag: str | None = None) -> list[InstanceSet]:
    """The group inside a loop over the row's values."""
    base = _base(group, row)
    return [
        replace(subset, loops=(*subset.loops, (name, tag))).where(
            regions.compare(value, "==", add(p.Variable(name), base))
        )
        for subset, value in zip(group, row)
    ]


def in_tile(group: Group, row: Row, size: int, number: Expr) -> list[InstanceSet]:
    """The parts of the group in the tile of that number along the row."""
    start = add(_base(group, row), multiply(size, number))
    return [
        replace(subset, bases={**subset.bases, str(value): start}).where(
            regions.between(0, subtract(value, start), size)
        )
        for subset, value in zip(group, row)
    ]


def with_loops(group: Group, loops: Sequence[tuple[str, str | None]]) -> list[InstanceSet]:
    return [replace(subset, loops=(*subset.loops, *loops)) for subset in group]


def tiled(
    group: Group, row: Row, size: int, name: str, tag: str | None = None
) -> list[InstanceSet]:
    """The group inside a loop over tiles of the row."""
    return with_loops(in_tile(group, row, size, p.Variable(name)), [(name, tag)])


def _base(group: Group, row: Row) -> Expr:
    first = lead(group) if len(group) > 1 else group[0]
    return first.bases.get(str(row[group.index(first)]), 0)


class DependenceGraph:
    """Answers questions on the dependences that are left within a group."""

    def __init__(self, dependences: Dependences) -> None:
        self.dependences = dependences
        self._numbers = count()
        self._left: dict[tuple[InstanceSet, InstanceSet], list[Dependence]] = {}

    def new_loop(self, stem: str) -> str:
        """A name that no old loop has. `application` gives it its final form."""
        return f"{stem}{LOOP_NUMBER}{next(self._numbers)}"

    def whole(self) -> list[InstanceSet]:
        return [InstanceSet(block, block.instances) for block in self.dependences.blocks]

    def between(self, a: InstanceSet, b: InstanceSet) -> list[Dependence]:
        if (a, b) not in self._left:
            narrowed = (
                replace(
                    d,
                    relation=d.relation.intersect_domain(a.instances).intersect_range(b.instances),
                )
                for d in self.dependences.between(a.block, b.block)
            )
            self._left[a, b] = [d for d in narrowed if not d.relation.is_empty()]
        return self._left[a, b]

    def ordered(self, a: InstanceSet, b: InstanceSet) -> list[Any]:
        return [found.relation for found in self.between(a, b) if found.is_ordered]

    def components(self, group: Group, *, tied: bool = False) -> list[list[InstanceSet]]:
        """The subsets that depend on each other in a cycle, in an order in which they may run.

        With `tied`, the users of a private temporary stay together too.
        """
        reaches = {a: {a, *(b for b in group if self.ordered(a, b))} for a in group}
        for name in self.dependences.private if tied else ():
            users = [u for u in group if u.block.touches(name)]
            for user in users:
                reaches[user].update(users)
        for middle, subset in product(group, group):
            if middle in reaches[subset]:
                reaches[subset] |= reaches[middle]
        waiting, found = list(group), []
        while waiting:
            ready = next(
                a for a in waiting if all(b in reaches[a] for b in waiting if a in reaches[b])
            )
            found.append([b for b in waiting if ready in reaches[b]])
            waiting = [subset for subset in waiting if subset not in found[-1]]
        return found

    def _crossing(
        self, a: InstanceSet, source: Expr, b: InstanceSet, sink: Expr, *, backwards: bool
    ) -> Iterator[Dependence]:
        """The dependences along which the value falls, or else rises."""
        left = [d for d in self.between(a, b) if d.is_ordered or not backwards]
        if left:
            compare = isl.Map.lex_gt_map if backwards else isl.Map.lex_lt_map
            ours, theirs = a.values(source), b.values(sink)
            pairs = compare(ours, theirs)
            if not backwards:
                pairs = pairs.union(ours.lex_gt_map(theirs))
            yield from (d for d in left if not d.relation.is_disjoint(pairs))

    def _keeps_order(self, a: InstanceSet, source: Expr, b: InstanceSet, sink: Expr) -> bool:
        return not any(self._crossing(a, source, b, sink, backwards=True))

    def is_legal(self, group: Group, row: Row) -> bool:
        return all(self._keeps_order(*a, *b) for a, b in product(zip(group, row), repeat=2))

    def carried(self, group: Group, row: Row) -> Iterator[Dependence]:
        for a, b in product(zip(group, row), repeat=2):
            yield from self._crossing(*a, *b, backwards=False)

    def is_parallel(self, group: Group, row: Row) -> bool:
        return not any(self.carried(group, row))

    def suits_lanes(self, group: Group, row: Row) -> bool:
        """Whether the row carries no more than sums into elements that it does not pick."""
        names = set(map(str, row))
        return not any(d.is_ordered or d.picks & names for d in self.carried(group, row))

    def shared(self, group: Group, iname: str) -> Row | None:
        """An old loop as a row, if it encloses the whole group and may come next."""
        if not all(iname in subset.block.loops for subset in group):
            return None
        row = [p.Variable(iname)] * len(group)
        return row if self.is_legal(group, row) else None

    def as_written(self, group: Group) -> Row | None:
        """The outermost old loop that still matters, if it encloses the whole group.

        The written order is right for any part of a nest, so this row is always legal.
        """
        for iname in group[0].block.loops:
            if not all(iname in subset.block.loops for subset in group):
                break
            row = [p.Variable(iname)] * len(group)
            if any(iname in subset.open for subset in group) or not self.is_parallel(group, row):
                return row
        return None

    def parallel_rows(self, group: Group) -> dict[str, Row]:
        """The long old loops around the whole group that carry nothing, outermost first."""
        rows = {iname: self.shared(group, iname) for iname in lead(group).long}
        return {iname: row for iname, row in rows.items() if row and self.is_parallel(group, row)}

    def around_pivot(self, subset: InstanceSet, iname: str) -> list[InstanceSet] | None:
        """The iterations before, at and after an outer loop's value, if all wait only for that one.

        That is how an update in place uses a pivot row.
        """
        row = [p.Variable(iname)]
        if self.is_parallel([subset], row):
            return None
        for pivot in (p.Variable(i) for i in subset.block.loops if i not in subset.open):
            parts = [
                subset.where(regions.compare(row[0], sign, pivot)) for sign in ("<", "==", ">")
            ]
            parts = [part for part in parts if not part.instances.is_empty()]
            if len(parts) > 1 and all(self.is_parallel([part], row) for part in parts):
                return parts
        return None

    def aligned(self, group: Group, first: InstanceSet, iname: str) -> Row | None:
        """A legal row that is `iname` in the first subset, and one of their loops in the others."""

        def extend(
            chosen: dict[InstanceSet, Expr], subset: InstanceSet, names: Sequence[str]
        ) -> Row | None:
            for value in map(p.Variable, names):
                tried = {**chosen, subset: value}
                if all(
                    self._keeps_order(subset, value, *other)
                    and self._keeps_order(*other, subset, value)
                    for other in tried.items()
                ):
                    rest = next((other for other in group if other not in tried), None)
                    if rest is None:
                        return [tried[member] for member in group]
                    if row := extend(tried, rest, candidates(rest)):
                        return row
            return None

        def candidates(subset: InstanceSet) -> list[str]:
            level, loops = first.block.loops.index(iname), subset.block.loops
            return sorted(loops, key=lambda i: (i != iname, abs(loops.index(i) - level)))

        return extend({}, first, [iname])


def fused(
    components: Sequence[Group], may_share: Callable[[Group], object]
) -> list[list[InstanceSet]]:
    """The components, each joined with those before it as long as they may share a loop."""
    clusters: list[list[InstanceSet]] = []
    for component in components:
        if clusters and may_share([*clusters[-1], *component]):
            clusters[-1] += component
        else:
            clusters.append(list(component))
    return clusters
