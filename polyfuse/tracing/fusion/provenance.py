"""What a nest computes of the user's source, and why it is a launch of its own."""

from __future__ import annotations

from collections.abc import Sequence

from polyfuse.tracing.fusion.nests import FusedNest
from polyfuse.tracing.graph import AssembledNode, LoadNode, Node, ReduceNode
from polyfuse.tracing.origins import Origins, Provenance


def provenances(nests: Sequence[FusedNest], origins: Origins) -> list[Provenance]:
    read = {buffer for nest in nests for buffer in nest.buffers}
    found = [_provenance(nest, origins, read) for nest in nests]
    return [*found[:-1], *(last._replace(stored=(), reason="") for last in found[-1:])]


def _provenance(nest: FusedNest, origins: Origins, read: set[Node]) -> Provenance:
    if nest.call is not None:
        return Provenance(origins.of([nest.call]), (), "a kernel that was given is not fused")
    computed = (node for node in nest.nodes if not isinstance(node, LoadNode))
    heaviest_first = sorted(
        computed, key=lambda x: (not x.is_product, not isinstance(x, ReduceNode), -x.number)
    )
    writes = [(store.view, store.value) for store in nest.stores]
    # Many launches share the loads of an argument, so those count only for a plain copy.
    stacks = origins.of([*heaviest_first, *writes]) or origins.of(nest.nodes)
    for store in nest.stores:
        if reason := origins.reasons.get(store.buffer):
            if store.value.is_product:
                reason = "a matrix product is tiled only in a loop nest of its own"
            stored = origins.of([store.value] if not isinstance(store.value, LoadNode) else [])
            return Provenance(stacks, next(iter(stored), ()), reason)
    if any(
        isinstance(store.buffer, AssembledNode) and store.buffer in read for store in nest.stores
    ):
        return Provenance(stacks, (), "it fills an array that a later launch reads as a whole")
    return Provenance(stacks, (), "later launches write other shapes, or overlap what it writes")
