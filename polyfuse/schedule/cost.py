"""A rough count of the cycles that a nest takes on a CPU, to choose among its schedules.

It sees arithmetic, vectors, strides, chains of additions and the cores. It doesn't see caches.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import pymbolic.primitives as p

from polyfuse.ir import regions, tags
from polyfuse.ir.expressions import Expr, free_names, indices, name_of, operands, walk
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Loop, Node
from polyfuse.ir.statements import Statement
from polyfuse.schedule.nests import LoopNest
from polyfuse.target import Target

_TYPICAL_INSTANCES, _TYPICAL_EXTENT, _TRIPS_FROM_DATA = 1 << 24, 1024, 32
_OPERATION, _ACCESS, _LANE_ACCESS, _DIVISION, _FUNCTION = 0.5, 0.5, 1.5, 4.0, 16.0
_CHEAP_FUNCTIONS = {"abs", "fabs", "max", "min", "fmax", "fmin", "fma", "floor", "ceil"}
_LATENCY, _OVERLAPPED_TRIPS = 3.0, 16
"""Each addition to a total waits for the last. The chains of short loops overlap."""
_LOOP, _VECTOR_LOOP, _FOLD, _LAUNCH = 1.0, 4.0, 8.0, 2000.0


def typical_sizes(kernel: Kernel, nest: LoopNest) -> dict[str, int]:
    """One value for all that bound its loops, at which it has work for some milliseconds."""
    ends = {i: regions.outer_bound(kernel.nest.values_of(i), i, upper=True) for i in nest.inames}
    free = {iname for iname, end in ends.items() if end is not None and nest.trips(iname) is None}
    depth = max(1, *(len(free.intersection(statement.loops)) for statement in nest.statements))
    length = round(_TYPICAL_INSTANCES ** (1 / depth))
    bounding = {name for s in nest.statements for name in regions.names_in(s.region)}
    return {
        name: length if name in bounding else _TYPICAL_EXTENT for name in sorted(kernel.nest.sizes)
    }


def cycles(
    kernel: Kernel, target: Target, nests: Iterable[LoopNest], sizes: Mapping[str, int]
) -> float:
    return sum(_Estimate(kernel, target, nest, sizes).total() for nest in nests)


class _Place(NamedTuple):
    """What encloses a statement."""

    cores: float
    """Those that the loops around it have left over."""
    lanes: str | None = None
    width: int = 1
    is_launched: bool = False


class _Estimate:
    def __init__(
        self, kernel: Kernel, target: Target, nest: LoopNest, sizes: Mapping[str, int]
    ) -> None:
        self._whole, self._nest = kernel.nest, nest
        self._cores = max(target.cores, 2)
        self._width = max(target.vector_bytes // nest.item_bytes, 2)
        self._sizes = regions.point(sizes)

    def total(self) -> float:
        own = (x for x in self._whole.body if isinstance(x, Loop) and x.iname in self._nest.inames)
        return self._nodes(list(own), _Place(self._cores))

    def _nodes(self, nodes: Sequence[Node], place: _Place) -> float:
        return sum(
            self._loop(node, place) if isinstance(node, Loop) else self._statement(node, place)
            for node in nodes
        )

    def _trips(self, loop: Loop) -> int:
        values = self._whole.values_of(loop.iname).intersect(self._sizes)
        span = regions.constant_range(values, loop.iname)
        most = self._nest.trips(loop.iname) or math.inf
        return int(min(_TRIPS_FROM_DATA if span is None else len(span), most))

    def _loop(self, loop: Loop, place: _Place) -> float:
        tag, trips = self._whole.tags[loop.iname], self._trips(loop)
        if not trips:
            return 0.0
        if tags.is_group(tag):
            inside = place._replace(cores=max(place.cores / trips, 1), is_launched=True)
            turns = math.ceil(trips / place.cores)
            return _LAUNCH * (not place.is_launched) + turns * self._nodes(loop.body, inside)
        totals = sum(self._adds_up_over(each, loop.iname) for each in loop.body)
        if tag == "vec" and (width := min(self._width, 1 << trips.bit_length() - 1)) > 1:
            body = self._nodes(loop.body, place._replace(lanes=loop.iname, width=width))
            vectors, rest = divmod(trips, width)
            rest = min(rest, 1) if trips > 8 * width else rest
            return _VECTOR_LOOP + totals * _FOLD + (vectors + rest) * body
        body = self._nodes(loop.body, place)
        if totals and trips > _OVERLAPPED_TRIPS:
            body = max(body, _LATENCY)
        return trips * body + _LOOP * (trips > _OVERLAPPED_TRIPS)

    def _adds_up_over(self, node: Node, iname: str) -> bool:
        is_update = isinstance(node, Statement) and node.accumulation is not None
        return is_update and iname not in free_names(indices(node.target))  # type: ignore[union-attr]

    def _statement(self, statement: Statement, place: _Place) -> float:
        nodes = set(walk(statement.expressions))
        subscripts = {node for node in nodes if isinstance(node, p.Subscript)}
        addresses = set(walk(tuple(map(indices, subscripts))))
        arithmetic = sum(_operation(node) for node in nodes - addresses - subscripts)
        return arithmetic + sum(self._access(node, place) for node in subscripts)

    def _access(self, node: Expr, place: _Place) -> float:
        """Lanes that are no neighbours in memory are loaded and stored one by one."""
        if place.lanes is None or self._nest.runs_along(node, place.lanes):
            return _ACCESS
        inside = (s for s in self._nest.statements if place.lanes in s.loops)
        varying = {place.lanes, *(each.writes for each in inside)}
        is_same = varying.isdisjoint(free_names(indices(node)))
        return _ACCESS if is_same else _LANE_ACCESS * place.width


def _operation(node: Expr) -> float:
    if isinstance(node, p.Call) and name_of(node) not in _CHEAP_FUNCTIONS:
        return _DIVISION if name_of(node) in ("sqrt", "rsqrt") else _FUNCTION
    if isinstance(node, p.Quotient | p.FloorDiv | p.Remainder):
        return _DIVISION
    if isinstance(node, p.Power) and not isinstance(node.exponent, int):
        return _FUNCTION
    is_operation = not isinstance(node, tuple | list) and bool(operands(node))
    return _OPERATION * max(len(operands(node)) - 1, 1) * is_operation


def comparison(costs: Mapping[str, float], sizes: Mapping[str, int]) -> str:
    where = ", ".join(f"{name}={value}" for name, value in sizes.items())
    listed = ", ".join(f"{name} {count:.2g}" for name, count in costs.items())
    return f"estimated cycles{f' at {where}' * bool(where)}: {listed}"
