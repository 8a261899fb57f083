"""Cutting a graph into loop nests, with a buffer wherever one nest can't do the work once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from polyfuse.schedule.gpu.tensor_cores import has_tensor_cores
from polyfuse.target import Target
from polyfuse.tracing.fusion.bands import narrow_to_band
from polyfuse.tracing.fusion.chains import find_chains, link_passes
from polyfuse.tracing.fusion.joins import in_cells
from polyfuse.tracing.fusion.nest_builder import MustStore, build_nest
from polyfuse.tracing.fusion.nests import (
    AttentionChain,
    FusedNest,
    LoadOp,
    StoreOp,
    StridedAccess,
)
from polyfuse.tracing.fusion.sharing import repeated_products, worth_storing
from polyfuse.tracing.gathers import check
from polyfuse.tracing.graph import (
    AssembledNode,
    CallNode,
    Graph,
    InputNode,
    LoadNode,
    Node,
    ReindexNode,
    Store,
    stores_of,
    users_of,
)
from polyfuse.tracing.views import View


def partition(
    graph: Graph, buffers: Sequence[Node], stores: Sequence[Store], *, target: Target, skips: bool
) -> list[FusedNest]:
    """The nests, in order, that fill `buffers` and make `stores`, which may write arguments.

    Attention is one nest on a CPU, and where tensor cores can take it. With `skips`, a CPU's nest
    leaves out what a mask hides, after a check that this is exact.
    """
    users = users_of([*buffers, *graph.updates, *graph.calls, *(store.value for store in stores)])
    is_cpu = target.kind == "cpu"
    chains = find_chains(users) if is_cpu or has_tensor_cores(target) else {}
    results = {s.value: s for s in stores if s.buffer in buffers and s.value.shape == s.view.shape}
    shared: list[Node] = []
    while True:
        partitioner = _Partitioner(graph, shared, results, chains, skips and is_cpu, is_cpu)
        partitioner.run(buffers, stores)
        nests, stored = partitioner.nests, partitioner.stored
        more = [node for node in repeated_products(nests, stored, users) if node not in shared]
        more = more or worth_storing(nests, stored, results)
        # A result that has to be stored anyway is stored in its own array, and not copied there.
        more = more or [node for node in stored if node in results and node not in shared]
        if not more:
            break
        shared += more
    for buffer in dict.fromkeys(s.buffer for s in stores if isinstance(s.buffer, InputNode)):
        nests = _with_old_values_saved(graph, nests, buffer)
    _update_in_place(graph, nests)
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
    def __init__(
        self,
        graph: Graph,
        shared: Sequence[Node],
        results: Mapping[Node, Store],
        chains: dict[Node, AttentionChain],
        skips: bool,
        is_cpu: bool,
    ) -> None:
        """`shared` are values to store, as several nests would compute them."""
        self._graph, self._chains, self._skips, self._is_cpu = graph, chains, skips, is_cpu
        self._checks: dict[FusedNest, CallNode] = {}
        self.stored: dict[Node, Node] = {}
        self._early = {results[node].buffer: [results[node]] for node in shared if node in results}
        """The results that other nests load."""
        self._filled: set[Node] = set()
        self.nests: list[FusedNest] = []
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
            self._run([FusedNest([], [], [], call=call)])
        for buffer in (*buffers, *self._graph.updates):
            self._run([buffer])
        for group in _groups(self._graph, [s for s in stores if s.buffer not in self._early]):
            self._run([self._nest(group)])
            # A call whose check fails is made again, so no argument may have changed by then.
            self._skips &= all(not isinstance(store.buffer, InputNode) for store in group)

    def _run(self, pending: list[Node | FusedNest]) -> None:
        """Add the nests, each after those that fill the buffers that it loads."""
        while pending:
            task = pending.pop()
            if isinstance(task, FusedNest):
                missing = [
                    b
                    for b in task.buffers
                    if isinstance(b, AssembledNode) and b not in self._filled
                ]
                if missing:
                    pending += [task, *dict.fromkeys(missing)]
                elif task in self._checks:
                    pending += [task, FusedNest([], [], [], call=self._checks.pop(task))]
                else:
                    self.nests.append(task)
            elif task not in self._filled:
                self._filled.add(task)
                before = self._graph.updates.get(task)
                stores = self._early.get(task) or stores_of(task)[before is not None :]
                pending += map(self._nest, reversed(_groups(self._graph, stores)))
                pending += [before] if isinstance(before, AssembledNode) else []

    def _nest(self, group: Sequence[Store]) -> FusedNest:
        buffer = group[0].buffer
        while True:
            # The nest that fills a buffer must compute what the others load from it.
            stored = {node: x for node, x in self.stored.items() if x.operands[0] is not buffer}
            try:
                nest = build_nest(group, stored, self._chains)
            except MustStore as request:
                if request.node in self.stored and request.node in self._ends:
                    self._dissolve(self._ends[request.node])
                else:
                    self._store(request.node, request.reason)
                continue
            if nest.chain is None:
                return nest
            if link_passes(nest, on_tensor_cores=not self._is_cpu):
                if self._skips and (is_exact := narrow_to_band(self._graph, nest)):
                    self._checks[nest] = check(self._graph, is_exact)
                return nest
            if nest.chain.end in self.stored:
                self._dissolve(nest.chain)
            else:
                self._store(nest.chain.end, "attention is tiled only in a loop nest of its own")

    @property
    def _ends(self) -> dict[Node, AttentionChain]:
        return {chain.end: chain for chain in self._chains.values()}

    def _dissolve(self, chain: AttentionChain) -> None:
        """It doesn't fit even a nest of its own, so its nodes are like any others."""
        for member in chain.members:
            del self._chains[member]

    def _store(self, node: Node, reason: str) -> None:
        value, whole, view = node, node.layout, node.layout
        if isinstance(node, ReindexNode):
            (value,), whole, view = node.operands, node.whole, node.view
        memory = self._graph.assembled(node.dtype, whole.size, [(whole, value)])
        self.stored[node] = self._graph.load(memory, view)
        self._graph.origins.reasons |= {node: reason, memory: reason}


def _update_in_place(graph: Graph, nests: Sequence[FusedNest]) -> None:
    """Now that the nests are in order, put the arguments in the place of their versions."""
    homes: dict[Node, Node] = {}
    for version, before in graph.updates.items():
        homes[version] = homes.get(before, before)
    for nest in nests if homes else ():
        for access in nest.accesses:
            access.buffer = homes.get(access.buffer, access.buffer)
        if call := nest.call:
            operands = [
                graph.load(homes[x.operands[0]], x.view)
                if isinstance(x, LoadNode) and x.operands[0] in homes
                else x
                for x in call.operands
            ]
            nest.call = replace(call, operands=tuple(operands))


def _with_old_values_saved(graph: Graph, nests: list[FusedNest], buffer: Node) -> list[FusedNest]:
    """A load of an argument means its value before the call. Copy what would be overwritten."""
    loads = list(_overwritten(nests, buffer))
    views = list(dict.fromkeys(map(_view, loads)))

    def copy_of(view: View, layout: View) -> AssembledNode:
        return graph.assembled(buffer.dtype, view.size, [(layout, graph.load(buffer, view))])

    if len(views) > 1 and sum(view.size for view in views) >= buffer.layout.size:
        # The slices of a stencil are nearly the same memory, so one copy serves them all.
        copies = [copy_of(buffer.layout, buffer.layout)]
        for load in (each for nest in nests for each in _accesses(nest, LoadOp, buffer)):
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
            graph.origins.inherit((copy.views[0], copy.operands[0]), (store.view, store.value))
    return [*(build_nest(stores_of(copy), {}, {}) for copy in copies), *nests]


def _overwritten(nests: Sequence[FusedNest], buffer: Node) -> Iterator[StridedAccess]:
    """The loads that an earlier nest, or another iteration of their own, may have spoilt."""
    written: list[tuple[FusedNest, StridedAccess]] = []
    for nest in nests:
        written += [(nest, store) for store in _accesses(nest, StoreOp, buffer)]
        for load in _accesses(nest, LoadOp, buffer):
            if any(
                _view(store).overlaps(_view(load))
                and (at is not nest or (store.offset, store.strides) != (load.offset, load.strides))
                for at, store in written
            ):
                yield load


def _accesses(nest: FusedNest, kind: type[LoadOp | StoreOp], buffer: Node) -> list[StridedAccess]:
    return [op.access for op in nest.ops if isinstance(op, kind) and op.access.buffer is buffer]


def _view(access: StridedAccess) -> View:
    shape = [loop.extent for loop in access.strides]
    return View.of(shape, list(access.strides.values()), access.offset)
