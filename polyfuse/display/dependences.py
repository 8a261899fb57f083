"""A small run of a kernel: its statement instances, and the dependences between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from polyfuse.analysis.accesses import Access, Model
from polyfuse.analysis.enumeration import Point, integer_function, run_order
from polyfuse.analysis.violations import Instance
from polyfuse.ir import regions
from polyfuse.ir.expressions import free_names, indices
from polyfuse.ir.listing import show
from polyfuse.ir.nest import Nest
from polyfuse.ir.references import references
from polyfuse.ir.statements import Statement

KINDS = ("write, then read", "running total", "read, then overwrite", "write, then overwrite")
"""From the most to the least telling."""
FLOW, TOTAL, ANTI, OUTPUT = KINDS


class InstanceDependence(NamedTuple):
    earlier: Instance
    later: Instance
    kind: str


class _Use(NamedTuple):
    access: Access
    happens: Callable[[Point], Any]
    element: Callable[[Point], Any]


@dataclass
class _Element:
    writer: Instance | None = None
    accumulates: str | None = None
    readers: list[Instance] = field(default_factory=list)
    """Since the last write."""


class InstanceGraph:
    """Conditions on data are taken to hold."""

    def __init__(self, nest: Nest, sizes: Mapping[str, int]) -> None:
        self._nest = nest
        self.instances: list[Instance] = []
        self.dependences: list[InstanceDependence] = []
        self.unknown: set[str] = set()
        """The accesses to written arrays whose elements depend on data."""
        self._touched: list[tuple[Instance, Access, Any]] = []
        uses = {statement: list(self._uses(statement)) for statement in nest.statements}
        elements: dict[object, _Element] = {}
        point = dict(sizes)
        for statement in run_order(nest, point):
            instance = Instance(statement, tuple(point[iname] for iname in statement.loops))
            self.instances.append(instance)
            for access, happens, element in uses[statement]:
                if happens(point):
                    state = elements.setdefault((access.array, element(point)), _Element())
                    self._record(instance, access, state)
                    self._touched.append((instance, access, element(point)))

    def action(
        self, iteration: Mapping[str, int], array: str | None, index: tuple[int, ...]
    ) -> str:
        """What an iteration does with an element, such as "reads". It may be nothing."""
        verbs = (
            "writes" if access.is_write else "reads"
            for instance, access, element in self._touched
            # A private temporary's own index comes after that of its copy.
            if access.array == array and tuple(element)[len(element) - len(index) :] == index
            if instance.iteration == iteration
        )
        return " and ".join(dict.fromkeys(verbs))

    def _uses(self, statement: Statement) -> Iterator[_Use]:
        nest = self._nest
        for access, use in zip(Model.of(nest).accesses(statement), references(nest, statement)):
            if access.array not in nest.written:
                continue
            index = (*nest.private_index(access.array, statement), *use.index)
            try:
                element = integer_function(index) if free_names(index) <= nest.integers else None
            except TypeError:
                element = None
            if element is None:
                self.unknown.add(show(access.node))
            else:
                yield _Use(access, integer_function(regions.to_condition(use.region)), element)

    def _record(self, instance: Instance, access: Access, state: _Element) -> None:
        if not access.is_write:
            if state.writer is not None:
                is_total = access.accumulates and access.accumulates == state.accumulates
                kind = TOTAL if is_total else FLOW
                self.dependences.append(InstanceDependence(state.writer, instance, kind))
            state.readers.append(instance)
            return
        # Reusing a scalar temporary orders nothing: iterations get copies of it where needed.
        if indices(access.node) or access.array not in self._nest.temporaries:
            self.dependences += [
                InstanceDependence(reader, instance, ANTI) for reader in state.readers
            ]
            if state.writer is not None and not state.readers:
                self.dependences.append(InstanceDependence(state.writer, instance, OUTPUT))
        state.writer, state.accumulates, state.readers = instance, access.accumulates, []
