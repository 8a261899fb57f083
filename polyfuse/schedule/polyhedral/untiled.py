"""isl's schedule without tiles or tags: for devices that want many parallel loops."""

from __future__ import annotations

from polyfuse.errors import LimitError
from polyfuse.ir.expressions import free_names
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.polyhedral.application import applied, prepared
from polyfuse.schedule.polyhedral.bands import outermost_band
from polyfuse.schedule.polyhedral.partial_schedule import (
    DependenceGraph,
    Group,
    InstanceSet,
    Row,
    entered,
    fused,
    lead,
)


def with_parallel_loops(kernel: Kernel, nest: LoopNest) -> Kernel:
    """The nest as sequential loops, such as wavefronts, around nests of independent loops.

    >>> import polyfuse as pf
    >>> knl = pf.make_kernel("{[i,j]: 1<=i,j<n}", "a[i,j] = a[i-1,j]*a[i,j-1]")
    >>> result = with_parallel_loops(knl, LoopNest.first(knl))
    >>> [LoopNest.first(result).carries(iname) for iname in result.inames]
    ['dependence', None]
    """
    kernel, graph = prepared(kernel, nest)
    loops = _Loops(graph)
    result = applied(kernel, graph, loops.schedule(graph.whole()))
    return result.with_history(result.steps, (*result.notes, *loops.notes[:1]))


class _Loops:
    def __init__(self, graph: DependenceGraph) -> None:
        self._graph = graph
        self.notes: list[str] = []

    def schedule(self, group: Group) -> list[InstanceSet]:
        clusters = fused(self._graph.components(group, tied=True), self._graph.parallel_rows)
        return [subset for cluster in clusters for subset in self._cluster(cluster)]

    def _cluster(self, group: Group) -> list[InstanceSet]:
        first, graph = lead(group), self._graph
        if rows := graph.parallel_rows(group):
            iname = next(iter(rows))
            return self.schedule(entered(group, rows[iname], self._graph.new_loop(iname)))
        if len(group) == 1 and not first.open:
            return [first]
        row = graph.as_written(group)
        if row is None:
            return [subset for part in graph.components(group) for subset in self.schedule(part)]
        inside = entered(group, row, self._graph.new_loop(str(row[0])))
        if len(first.long) > 1 and not self._is_parallel(inside) and (front := self._front(group)):
            inside = entered(group, front, self._graph.new_loop("front"))
        return self.schedule(inside)

    def _is_parallel(self, group: Group) -> bool:
        """Whether the subset with the most work could run in parallel, or as a reduction."""
        first = lead(group)
        (own,) = (part for part in self._graph.components(group) if first in part)
        return bool(self._graph.parallel_rows(own)) or not any(
            self._graph.ordered(a, b) for a in own for b in own
        )

    def _front(self, group: Group) -> Row | None:
        """The row by which isl's scheduler carries as many dependences as it can."""
        try:
            band = outermost_band(self._graph, group, with_parallel_loop=True)
        except LimitError as error:
            self.notes.append(f"{error} The loops are not skewed.")
            return None
        first = lead(group)
        moves = band and not free_names(band[0][group.index(first)]).isdisjoint(first.open)
        return band[0] if moves and not self._graph.is_parallel(group, band[0]) else None
