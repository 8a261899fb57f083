"""Cutting a graph into loop nests, with a buffer wherever one nest can't do the work once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from polyfuse.tracing.fusion.joins import in_cells
from polyfuse.tracing.fusion.nests import Access, MustStore, Nest, build_nest
from polyfuse.tracing.fusion.sharing import worth_storing
from polyfuse.tracing.graph import Graph, Node, Store, stores_of
from polyfuse.tracing.views import View


def partition(graph: Graph, buffers: Sequence[Node], stores: Sequence[Store]) -> list[Nest]:
    """The nests, in order, that fill `buffers` and make `stores`, which may write arguments."""
    results = {s.value: s for s in stores if s.buffer in buffers and s.value.shape == s.view.shape}
    shared: list[Node] = []
    while True:
        partitioner = _Partitioner(graph, shared, results)
        partitioner.run(buffers, stores)
        nests, stored = partitioner.nests, partitioner.stored
        counts = Counter(product for nest in nests for product in nest.products)
        more = worth_storing(nests, stored, results) or [p for p, n in counts.items() if n > 1]
        # A result that has to be stored anyway is stored in its own array, and not copied there.
        more = more or [node for node in stored if node in results and node not in shared]
        if not more:
            break
        shared += more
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
    def __init__(self, graph: Graph, shared: Sequence[Node], results: Mapping[Node, Store]) -> None:
        """`shared` are values to store, as several nests would compute them."""
        self._graph = graph
        self.stored: dict[Node, Node] = {}
        self._early = {results[node].buffer: [results[node]] for node in shared if node in results}
        """The results that other nests load."""
        self._filled: set[Node] = set()
        self.nests: list[Nest] = []
        for node in shared:
            reason = graph.origins.reasons.setdefault(node, "several launches need it")
            if node in results:
                graph.origins.reasons[results[node].buffer] = reason
                self.stored[node] = graph.load(results[node].buffer, results[node].view)
            else:
                self._store(node, reason)

    def run(self, buffers: Sequence[Node], stores: Sequence[Store]) -> None:
        # These come before any argument is written, as their loads mean the old values.
        for call in self._graph.calls:
            used = (load.operands[0] for load in call.operands if load.kind == "load")
            self._run([Nest([], [], [], call=call), *(b for b in used if b.kind == "assembled")])
        for buffer in buffers:
            self._run([buffer])
        for group in _groups(self._graph, [s for s in stores if s.buffer not in self._early]):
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
                groups = _groups(self._graph, self._early.get(task) or stores_of(task))
                pending += [self._nest(group) for group in reversed(groups)]

    def _nest(self, group: Sequence[Store]) -> Nest:
        buffer = group[0].buffer
        while True:
            # The nest that fills a buffer must compute what the others load from it.
            stored = {node: x for node, x in self.stored.items() if x.operands[0] is not buffer}
            try:
                return build_nest(group, stored)
            except MustStore as request:
                self._store(request.node, request.reason)

    def _store(self, node: Node, reason: str) -> None:
        value, whole, view = node, node.layout, node.layout
        if node.kind == "view":
            (value,), (whole, view) = node.operands, node.detail
        memory = self._graph.assembled(node.dtype, whole.size, [(whole, value)])
        self.stored[node] = self._graph.load(memory, view)
        self._graph.origins.reasons |= {node: reason, memory: reason}


def _with_old_values_saved(graph: Graph, nests: list[Nest], buffer: Node) -> list[Nest]:
    """A load of an argument means its value before the call. Copy what would be overwritten."""
    loads = list(_overwritten(nests, buffer))
    views = list(dict.fromkeys(map(_view, loads)))

    def copy_of(view: View, layout: View) -> Node:
        return graph.assembled(buffer.dtype, view.size, [(layout, graph.load(buffer, view))])

    if len(views) > 1 and sum(view.size for view in views) >= buffer.layout.size:
        # The slices of a stencil are nearly the same memory, so one copy serves them all.
        copies = [copy_of(buffer.layout, buffer.layout)]
        for load in (each for nest in nests for each in _accesses(nest, "load", buffer)):
            load.buffer = copies[0]
    else:
        layouts = [View.dense(view.shape, view.order) for view in views]
        copies = list(map(copy_of, views, layouts))
        for load in loads:
            number = views.index(_view(load))
            load.buffer, load.offset = copies[number], 0
            load.strides = dict(zip(load.strides, layouts[number].strides))
    for copy in copies:
        graph.origins.reasons[copy] = "it saves old values that an update in place would overwrite"
        for store in (x for nest in nests for x in nest.stores if x.buffer is buffer):
            graph.origins.inherit((copy.detail[0], copy.operands[0]), (store.view, store.value))
    return [*(build_nest(stores_of(copy), {}) for copy in copies), *nests]


def _overwritten(nests: Sequence[Nest], buffer: Node) -> Iterator[Access]:
    """The loads that an earlier nest, or another iteration of their own, may have spoilt."""
    written: list[tuple[Nest, Access]] = []
    for nest in nests:
        written += [(nest, store) for store in _accesses(nest, "store", buffer)]
        for load in _accesses(nest, "load", buffer):
            if any(
                _view(store).overlaps(_view(load))
                and (at is not nest or (store.offset, store.strides) != (load.offset, load.strides))
                for at, store in written
            ):
                yield load


def _accesses(nest: Nest, kind: str, buffer: Node) -> list[Access]:
    return [op.detail for op in nest.ops if op.kind == kind and op.detail.buffer is buffer]


def _view(access: Access) -> View:
    shape = [loop.extent for loop in access.strides]
    return View.of(shape, list(access.strides.values()), access.offset)
