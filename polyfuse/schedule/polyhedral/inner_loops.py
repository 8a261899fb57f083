"""The loops that one core runs: distributed, interchanged and fused again to suit vectors."""

from __future__ import annotations

import pymbolic.primitives as p

from polyfuse.ir.expressions import add, multiply, subtract, walk
from polyfuse.ir.regions import IN, OUT
from polyfuse.schedule.polyhedral.dependences import Block
from polyfuse.schedule.polyhedral.partial_schedule import (
    DependenceGraph,
    Group,
    InstanceSet,
    Row,
    entered,
    fused,
    lead,
    tiled,
)
from polyfuse.schedule.polyhedral.register_tiles import register_tile

STRIP = 8
"""The rows that lanes walk together. More could evict each other from the first cache."""
_STRIDED, _ALL_STRIDED = 0.25, 0.75
_LAG_BYTES = 32
"""With less, rows whose length is a power of two share cache sets. More lengthens the ends."""


class InnerLoops:
    def __init__(
        self, graph: DependenceGraph, lanes: int, item_bytes: int, *, has_long_rows: bool = True
    ) -> None:
        self._graph, self._lanes, self._has_long_rows = graph, lanes, has_long_rows
        self._lag = _LAG_BYTES // item_bytes + 1
        self._vector_loops: dict[InstanceSet, str | None] = {}

    def schedule(self, group: Group) -> list[InstanceSet]:
        """The subsets in the order in which they run, with all their loops."""
        parts: list[Group] = []
        for tied in self._graph.components(group, tied=True):
            # Parting the users of a temporary takes an array of it, so that is the last resort.
            parts += [tied] if self._may_stay_tied(tied) else self._graph.components(tied)
        clusters = fused(parts, self._fusing_row)
        return [subset for cluster in clusters for subset in self._cluster(cluster)]

    def vector_loop(self, subset: InstanceSet) -> str | None:
        """The old loop that the subset would like to have innermost, as lanes."""
        if subset not in self._vector_loops:
            self._vector_loops[subset] = self._best_for_lanes(subset)
        return self._vector_loops[subset]

    def _best_for_lanes(self, subset: InstanceSet) -> str | None:
        if self._lanes == 1:
            return None
        costs = subset.block.stride_costs
        moving = [i for i in subset.long if any(i in names for names in subset.block.subscripts)]
        free = [i for i in moving or subset.long if self._can_be_innermost(subset, i)]
        best = min(reversed(free), key=costs.__getitem__, default=None)
        if best is None or costs[best] <= _STRIDED:
            return best
        if costs[best] < _ALL_STRIDED and all(costs[i] >= costs[best] for i in moving):
            return best
        # Gathering the lanes pays only where the scalar code would wait for its last result.
        waits = self._graph.dependences.between(subset.block, subset.block) and is_slow(
            subset.block
        )
        return best if waits and not self._graph.around_pivot(subset, subset.long[-1]) else None

    def _can_be_innermost(self, subset: InstanceSet, iname: str) -> bool:
        for found in self._graph.between(subset, subset):
            relation = found.relation
            for level, other in enumerate(subset.block.loops):
                relation = relation if other == iname else relation.equate(IN, level, OUT, level)
            if (found.is_ordered or iname in found.picks) and not relation.is_empty():
                return False
        return True

    def is_strided(self, subset: InstanceSet) -> bool:
        """Whether its lanes lie in different rows, so that only a few should run together."""
        iname = self.vector_loop(subset)
        is_strided = iname is not None and subset.block.stride_costs[iname] > _STRIDED
        return is_strided and iname != subset.long[-1]

    def _next_loops(self, subset: InstanceSet) -> list[str]:
        """The old loops that the subset could run next and keep its vectors."""
        lanes = self.vector_loop(subset)
        if lanes is None:
            return subset.open[:1]
        return [iname for iname in subset.open if iname != lanes] or [lanes]

    def _fusing_row(self, group: Group) -> Row | None:
        """A loop that the subsets shared as written, and can go on sharing at no one's cost."""
        # Parts of one block are apart for a reason.
        if len({subset.block for subset in group}) < len(group) or any(
            x.in_registers for x in group
        ):
            return None
        for iname in self._next_loops(lead(group)):
            row = self._graph.shared(group, iname)
            if row is None or not all(iname in subset.open for subset in group):
                continue
            depth = len(lead(group).open)
            wanting = [x for x in group if len(x.open) >= depth and self.vector_loop(x) == iname]
            if not wanting or (depth == 1 and self._graph.suits_lanes(group, row)):
                return row
        return None

    def _may_stay_tied(self, group: Group) -> bool:
        if self._fusing_row(group):
            return True
        # Whatever a subset would like, a loop that carries a cycle can't become its lanes.
        row = None if any(x.in_registers for x in group) else self._graph.as_written(group)
        return row is not None and not self._graph.suits_lanes(group, row)

    def _cluster(self, group: Group) -> list[InstanceSet]:
        first, graph = lead(group), self._graph
        if len(group) == 1 and first.in_registers:
            return register_tile(graph, first, self._lanes)
        if len(group) == 1 and not first.open:
            return [first]
        lanes = self.vector_loop(first)
        needs_strips = lanes in first.longer_than(STRIP) and self.is_strided(first)
        if lanes and needs_strips and (strips := graph.shared(group, lanes)):
            return self.schedule(
                tiled(group, strips, STRIP, self._graph.new_loop(f"{lanes}_strip"))
            )
        is_blocked = len(group) == 1 and lanes is None and first.long == first.open
        if is_blocked and len(first.open) == 1 and (parts := self._around_pivot(first)):
            return self.schedule(parts)
        is_last = len(group) == 1 and len(first.open) == 1
        # Masked stores and gathers are slower than scalar code, unless there is much to compute.
        if is_last and not is_costly(first.block) and (counter := first.counter(first.open[0])):
            return entered(group, [counter], graph.new_loop(first.open[0]))
        if is_blocked and self._has_long_rows and (staggered := self._staggered(first)):
            return staggered
        rows = (graph.aligned(group, first, iname) for iname in self._next_loops(first))
        row = self._fusing_row(group) or next(filter(None, rows), None) or graph.as_written(group)
        assert row is not None, "The subsets of a cycle share a loop that carries it."
        iname = str(row[group.index(first)])
        is_vector = iname == lanes and len(first.open) == 1 and graph.suits_lanes(group, row)
        return self.schedule(
            entered(group, row, self._graph.new_loop(iname), "vec" if is_vector else None)
        )

    def _around_pivot(self, subset: InstanceSet) -> list[InstanceSet] | None:
        (iname,) = subset.open
        waits = self._lanes > 1 and not self._can_be_innermost(subset, iname)
        return self._graph.around_pivot(subset, iname) if waits else None

    def _staggered(self, subset: InstanceSet) -> list[InstanceSet] | None:
        """A recurrence along both loops, as a few rows at a time, each some steps behind the last.

        The rows' chains of dependences then overlap in the processor.
        """
        if len(subset.open) != 2 or self._graph.around_pivot(subset, subset.open[0]):
            return None
        outer, inner = map(p.Variable, subset.open)
        strip = tiled([subset], [outer], STRIP, self._graph.new_loop(f"{outer}_strip"))
        row = [add(inner, multiply(self._lag, subtract(outer, strip[0].bases[outer.name])))]
        if not self._graph.is_legal(strip, row):
            return None
        step = entered(strip, row, self._graph.new_loop(f"{inner}_front"))
        if not self._graph.is_parallel(step, [outer]):
            return None
        tag = "vec" if self._lanes > 1 and is_slow(subset.block) else "unr"
        return entered(step, [outer], self._graph.new_loop(outer.name), tag)


def is_costly(block: Block) -> bool:
    return block.has(p.Call | p.Power)


def is_slow(block: Block) -> bool:
    """Whether an iteration takes much longer to finish than to start, or may branch."""
    nodes = walk([statement.value for statement in block.statements])
    return block.has(p.Quotient | p.Call | p.Power | p.If | p.Min | p.Max) or any(
        isinstance(node, p.Product) and not any(type(factor) is int for factor in node.children)
        for node in nodes
    )
