"""Cutting a graph into loop nests, with a buffer wherever one nest can't do the work once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from polyfuse.tracing.graph import Graph, Node, Store, stores_of
from polyfuse.tracing.nests import Access, MustStore, Nest, build_nest
from polyfuse.tracing.pieces import in_cells
from polyfuse.tracing.views import View


def partition(graph: Graph, buffers: Sequence[Node], stores: Sequence[Store]) -> list[Nest]:
    """The nests, in order, that fill `buffers` and make `stores`, which may write arguments."""
    shared: list[Node] = []
    while True:
        partitioner = _Partitioner(graph, shared)
        for buffer in buffers:
            partitioner.fill(buffer)
        for group in _groups(graph, stores):
            partitioner.add(group)
        nests = partitioner.nests
        counts = Counter(product for nest in nests for product in nest.products)
        if not (repeated := [product for product, count in counts.items() if count > 1]):
            break
        shared += repeated
    for buffer in dict.fromkeys(store.buffer for store in stores if store.buffer.kind == "input"):
        nests = _with_old_values_saved(graph, nests, buffer)
    return nests


def _groups(graph: Graph, stores: Sequence[Store]) -> list[list[Store]]:
    """Stores of one shape share a nest, unless one must wait for another."""
    groups: list[list[Store]] = []
    for store in (cell for each in stores if each.view.size for cell in in_cells(graph, each)):
        for group in reversed(groups):
            if any(s.buffer is store.buffer and s.view.overlaps(store.view) for s in group):
                groups.append([store])
                break
            if _long_axes(group[0]) == _long_axes(store):
                group.append(store)
                break
        else:
            groups.append([store])
    return groups


def _long_axes(store: Store) -> list[int]:
    return [length for length in store.view.shape if length > 1]


class _Partitioner:
    def __init__(self, graph: Graph, shared: Sequence[Node]) -> None:
        """`shared` are values to store, as several nests would compute them."""
        self._graph = graph
        self._stored: dict[Node, Node] = {}
        self._filled: set[Node] = set()
        self.nests: list[Nest] = []
        for node in shared:
            self._store(node)

    def fill(self, buffer: Node) -> None:
        self._run([buffer])

    def add(self, group: Sequence[Store]) -> None:
        self._run([self._nest(group)])

    def _run(self, pending: list[Node | Nest]) -> None:
        """Add the nests, each after those that fill the buffers that it loads."""
        while pending:
            task = pending.pop()
            if isinstance(task, Nest):
                loaded = [op.detail.buffer for op in task.ops if op.kind == "load"]
                missing = [b for b in loaded if b.kind == "assembled" and b not in self._filled]
                if missing:
                    pending += [task, *dict.fromkeys(missing)]
                else:
                    self.nests.append(task)
            elif task not in self._filled:
                self._filled.add(task)
                groups = _groups(self._graph, stores_of(task))
                pending += [self._nest(group) for group in reversed(groups)]

    def _nest(self, group: Sequence[Store]) -> Nest:
        buffer = group[0].buffer
        while True:
            # The nest that fills a buffer must compute what the others load from it.
            stored = {node: x for node, x in self._stored.items() if x.operands[0] is not buffer}
            try:
                return build_nest(group, stored)
            except MustStore as request:
                self._store(request.node)

    def _store(self, node: Node) -> None:
        value, whole, view = node, node.layout, node.layout
        if node.kind == "view":
            (value,), (whole, view) = node.operands, node.detail
        memory = self._graph.assembled(node.dtype, whole.size, [(whole, value)])
        self._stored[node] = self._graph.load(memory, view)


def _with_old_values_saved(graph: Graph, nests: list[Nest], buffer: Node) -> list[Nest]:
    """A load of an argument means its value before the call. Copy what would be overwritten."""
    written: list[tuple[Nest, Access]] = []
    copies: dict[View, Node] = {}
    for nest in nests:
        own = [op for op in nest.ops if op.kind in ("load", "store") and op.detail.buffer is buffer]
        written += [(nest, op.detail) for op in own if op.kind == "store"]
        for load in (op.detail for op in own if op.kind == "load"):
            view = _view(load)
            if any(
                _view(store).overlaps(view)
                and (at is not nest or (store.offset, store.strides) != (load.offset, load.strides))
                for at, store in written
            ):
                layout = View.dense(view.shape, view.order)
                if view not in copies:
                    parts = [(layout, graph.load(buffer, view))]
                    copies[view] = graph.assembled(buffer.dtype, view.size, parts)
                load.buffer, load.offset = copies[view], 0
                load.strides = dict(zip(load.strides, layout.strides))
    return [*(build_nest(stores_of(copy), {}) for copy in copies.values()), *nests]


def _view(access: Access) -> View:
    shape = [loop.extent for loop in access.strides]
    return View.of(shape, list(access.strides.values()), access.offset)
