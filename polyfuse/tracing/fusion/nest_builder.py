"""Building one loop nest for stores of one shape, or finding what must be stored first."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from polyfuse.runtime.symbols import traced_value
from polyfuse.tracing.fusion.nests import (
    ApplyOp,
    AttentionChain,
    FusedLoop,
    FusedNest,
    LiteralOp,
    LoadOp,
    Op,
    ReduceOp,
    StoreOp,
    StridedAccess,
    TapeOp,
)
from polyfuse.tracing.graph import (
    ApplyNode,
    DType,
    Lowering,
    NestBuilder,
    Node,
    ReduceNode,
    Store,
)
from polyfuse.tracing.operations import COSTLY
from polyfuse.tracing.views import Shape, View

MAX_RECOMPUTATIONS = 9
"""At how many indices a nest may compute one value: enough for the producer of a 3x3 stencil."""
_MOST_COSTLY_NEIGHBOURS = 3
"""The same for a costly function, at indices that lie a step apart."""
_MOST_REDUCTIONS = 12
"""Each is scheduled by steps on the whole kernel, so the time for a nest grows as their square."""
_MOST_READ_AGAINST_THE_GRAIN = 1 << 14
"""So many elements stay in a cache, where the order of reading matters less than a launch."""


class AffineIndex(NamedTuple):
    """A constant plus multiples of loop counters."""

    start: int = 0
    steps: tuple[tuple[FusedLoop, int], ...] = ()


Indices: TypeAlias = tuple[AffineIndex, ...]


class MustStore(Exception):
    """A node would be computed too often, or can't be indexed, unless it is in memory."""

    def __init__(self, node: Node, reason: str) -> None:
        """`reason` is for `explain`, where it follows "is stored, because"."""
        self.node, self.reason = node, reason


class _MustSplit(Exception):
    """A loop crosses the end of a reshaped row, so it has to become two."""

    def __init__(self, loop: FusedLoop, inner: int) -> None:
        self.loop, self.inner = loop, inner


def build_nest(
    stores: Sequence[Store], stored: Mapping[Node, Node], chains: Mapping[Node, AttentionChain]
) -> FusedNest:
    """`stored` has a load for each node that an earlier nest computes."""
    extents: dict[tuple[Node | None, int], list[int]] = {}
    while True:
        builder = _Builder(stored, extents, chains)
        try:
            return builder.build(stores)
        except _MustSplit as split:
            loop = split.loop
            siblings = builder.along[loop]
            extents[loop.origin] = [
                extent
                for each in siblings
                for extent in (
                    (each.extent // split.inner, split.inner) if each is loop else (each.extent,)
                )
            ]


class _Builder(NestBuilder[Indices, Op]):
    def __init__(
        self,
        stored: Mapping[Node, Node],
        extents: Mapping[Any, list[int]],
        chains: Mapping[Node, AttentionChain],
    ) -> None:
        self._stored, self._extents, self._chains = stored, extents, chains
        self._chain: AttentionChain | None = None
        self._has_other_reductions = False
        self._known: dict[tuple[Node, Indices], Op] = {}
        self._visits: dict[Node, list[Indices]] = {}
        self._outer: list[FusedLoop] = []
        self._levels: list[frozenset[FusedLoop]] = []
        self._ops: list[Op] = []
        self._values: set[Node] = set()
        self._reductions: dict[Node, ReduceOp] = {}
        self.along: dict[FusedLoop, list[FusedLoop]] = {}
        """For each loop, all that make up its axis."""

    def build(self, stores: Sequence[Store]) -> FusedNest:
        first = stores[0].view
        axes = [axis for axis, length in enumerate(first.shape) if length > 1]
        along = {
            axis: self._open(None, axis, first.shape[axis], self._outer)
            for axis in first.order
            if axis in axes
        }
        values = []
        for store in stores:
            # The stores' shapes may differ in axes of length 1.
            remaining = iter(axes)
            index = tuple(
                along[next(remaining)] if n > 1 else AffineIndex() for n in store.view.shape
            )
            values.append((self._evaluate(store.value, index), _access(*store[:2], index)))
        # Every load comes before the stores, which may overwrite what it reads.
        self._ops += [StoreOp(value.dtype, [value], access) for value, access in values]
        outer = sorted(self._outer, key=lambda loop: -sum(loop in each for each in self._levels))
        products = [] if self._chain else self._lone_products()
        nest = FusedNest(
            outer, self._ops, products, self._values, stores=stores, nodes=self._visits
        )
        nest.chain = self._chain
        return nest

    def _lone_products(self) -> list[Node]:
        """Only a product that has the nest to itself can be tiled, and that outweighs a buffer."""
        self._require_one_direction()
        products = [node for node in self._reductions if node.is_product]
        if products:
            (first, op), *others = self._reductions.items()
            if others or op.around != set(self._outer):
                raise MustStore(first, "a matrix product is tiled only in a loop nest of its own")
        return products

    def _require_one_direction(self) -> None:
        """Sums along rows and sums down columns want opposite orders of the loops."""
        loads = [op.access.strides for op in self._ops if isinstance(op, LoadOp)]
        counts = (math.prod(traced_value(loop.extent) for loop in each) for each in loads)
        large = [x for x, count in zip(loads, counts) if count > _MOST_READ_AGAINST_THE_GRAIN]
        directions: dict[bool, Node] = {}
        for node, op in self._reductions.items():
            own = [x for x in large if {*op.loops, *op.around} == x.keys()]
            along = {min(x, key=lambda loop: abs(x[loop])) in op.loops for x in own}
            if len(along) == 1:
                directions.setdefault(along.pop(), node)
        if len(directions) == 2:
            raise MustStore(directions[False], "row and column totals need opposite loop orders")

    def _open(
        self, owner: Node | None, axis: int, length: int, loops: list[FusedLoop]
    ) -> AffineIndex:
        own: list[FusedLoop] = []
        steps = []
        for extent in self._extents.get((owner, axis), [length]):
            own.append(FusedLoop(extent, len(self.along), (owner, axis)))
            self.along[own[-1]] = own
            length //= extent
            steps.append((own[-1], length))
        loops += own
        return AffineIndex(0, tuple(steps))

    def _evaluate(self, node: Node, index: Indices) -> Op:
        """Run `_visit` without recursion, since a graph may be deeper than Python's stack."""
        stack, result = [(node, self._visit(node, index))], None
        while stack:
            try:
                node, index = stack[-1][1].send(result)  # type: ignore[arg-type]
                stack.append((node, self._visit(node, index)))
                result = None
            except StopIteration as finished:
                stack.pop()
                result = finished.value
            except MustStore as request:
                path = [node for node, _ in stack]
                is_operand = any(user.is_product for user in path[:-1])
                reason = "a matrix product reads it many times" if is_operand else request.reason
                raise MustStore(_whole_operand(path, request.node), reason) from None
        assert result is not None
        return result

    def _visit(self, node: Node, index: Indices) -> Lowering[Indices, Op]:
        index = _broadcast(index, node.shape)
        if math.prod(loop.extent for loop in _loops_in(index)) >= node.layout.size:
            self._values.add(node)
        node = self._stored.get(node, node)
        if (node, index) in self._known:
            return self._known[node, index]
        if not node.is_view:
            self._visits.setdefault(node, []).append(index)
        lowered = node.lower(self, index)
        op = self._known[node, index] = lowered if isinstance(lowered, Op) else (yield from lowered)
        return op

    def _added(self, op: Op) -> Op:
        self._ops.append(op)
        return op

    def load(self, dtype: DType, buffer: Node, view: View, index: Indices) -> Op:
        return self._added(LoadOp(dtype, (), _access(buffer, view, index)))

    def literal(self, dtype: DType, bits: bytes, is_size: bool) -> Op:
        return self._added(LiteralOp(dtype, (), bits, is_size))

    def tape(self, dtype: DType, slot: int) -> Op:
        return self._added(TapeOp(dtype, (), slot))

    def apply(self, name: str, dtype: DType, operands: Sequence[Op]) -> Op:
        return self._added(ApplyOp(dtype, operands, name))

    def reduction(self, node: ReduceNode, index: Indices) -> tuple[Indices, Callable[[Op], Op]]:
        around = _loops_in(index)
        self._require_place(node, around)
        loops: list[FusedLoop] = []
        inner = list(index)
        for axis in node.axes:
            inner[axis] = self._open(node, axis, node.operand_shape[axis], loops)
        for loop in loops:
            loop.around = around.union(loops)

        def total(term: Op) -> Op:
            op = ReduceOp(node.dtype, [term], node, loops, around, node.in_blocks)
            self._reductions[node] = op
            return self._added(op)

        return tuple(inner), total

    def reindexed(self, node: Node, view: View, index: Indices, whole: View) -> Indices:
        return _unflattened(node, _flattened(view, index), whole)

    def require_cheap(self, node: Node, name: str, index: Indices) -> None:
        is_member = self._chain is not None and node in self._chain.members
        if not is_member and self._is_wasteful(node, name, index):
            raise MustStore(node, "computing it again for each use would cost more")

    def _require_place(self, node: Node, around: frozenset[FusedLoop]) -> None:
        """A chain has a nest to itself, in which its first product comes once for each pass."""
        chain, alone = self._chains.get(node), "attention is tiled only in a loop nest of its own"
        if chain is not None:
            if self._has_other_reductions or self._chain not in (None, chain):
                raise MustStore(chain.end, alone)
            if self._chain is None and node.is_product and around != set(self._outer):
                raise MustStore(chain.end, alone)
            self._chain = chain
            return
        self._has_other_reductions = True
        if self._chain is not None:
            raise MustStore(node, alone)
        if len(self._visits[node]) > 1:
            raise MustStore(node, "the reduction would be repeated for each index that is read")
        if len(self._reductions) >= _MOST_REDUCTIONS:
            raise MustStore(node, "its readers' loop nest has too many reductions")
        if not self._admit_reduction(around):
            raise MustStore(node, "the reduction must be complete before its readers' loops")

    def _admit_reduction(self, around: frozenset[FusedLoop]) -> bool:
        """Whether it can stand inside exactly the loops that it depends on, and so run once."""
        if any(loop.around for loop in around):
            return any(loop.around == around for loop in around)
        if self._outer and not around:
            return False
        if not all(level <= around or around <= level for level in self._levels):
            return False
        self._levels.append(around)
        return True

    def _is_wasteful(self, node: Node, name: str, index: Indices) -> bool:
        visits = self._visits[node]
        if len(visits) > MAX_RECOMPUTATIONS:
            return True
        if name not in COSTLY:
            return False
        if (
            sum(any(_are_neighbours(a, b) for b in visits) for a in visits)
            > _MOST_COSTLY_NEIGHBOURS
        ):
            return True
        around = _loops_in(index)
        if any(loop.around for loop in around):
            return not any(loop.around == around for loop in around)
        # It changes in the innermost loop, and an outer one would repeat all of that.
        return 0 < len(around) < len(self._outer) and self._outer[-1] in around


def _loops_in(index: Indices) -> frozenset[FusedLoop]:
    return frozenset(loop for axis in index for loop, _ in axis.steps)


def _are_neighbours(a: Indices, b: Indices) -> bool:
    """Whether one is the other, an iteration later."""
    return a != b and all(
        x == y or (x.steps == y.steps and [abs(x.start - y.start)] == [abs(n) for _, n in x.steps])
        for x, y in zip(a, b)
    )


def _whole_operand(path: Sequence[Node], node: Node) -> Node:
    """What to store for `node`: in a product's operand, as much as takes no more memory.

    So in a chain of layers, bias and activation go with the product that comes before them.
    """
    products = [depth for depth, user in enumerate(path[:-1]) if user.is_contraction]
    users = path[products[-1] + 1 :] if products else ()
    return next(
        (x for x in users if isinstance(x, ApplyNode) and x.layout.size == node.layout.size), node
    )


def _broadcast(index: Indices, shape: Shape) -> Indices:
    own = index[len(index) - len(shape) :]
    return (
        own if 1 not in shape else tuple(i if n > 1 else AffineIndex() for i, n in zip(own, shape))
    )


def _index(start: int, steps: Mapping[FusedLoop, int]) -> AffineIndex:
    used = [(loop, step) for loop, step in steps.items() if step != 0]
    return AffineIndex(start, tuple(sorted(used, key=lambda term: term[0].number)))


def _flattened(view: View, index: Indices) -> AffineIndex:
    start, steps = view.offset, Counter[FusedLoop]()
    for stride, axis in zip(view.strides, index):
        start += stride * axis.start
        for loop, step in axis.steps:
            steps[loop] += stride * step
    return _index(start, steps)


def _access(buffer: Node, view: View, index: Indices) -> StridedAccess:
    flat = _flattened(view, index)
    return StridedAccess(buffer, flat.start, dict(flat.steps))


def _unflattened(node: Node, flat: AffineIndex, whole: View) -> Indices:
    """The index along each axis of a dense layout. It is affine if no loop wraps around an axis."""
    result = [AffineIndex()] * len(whole.shape)
    for axis in reversed(whole.order):
        length = whole.shape[axis]
        start = flat.start % length
        steps = {loop: (start + step) % length - start for loop, step in flat.steps}
        reaches = [step * (loop.extent - 1) for loop, step in steps.items()]
        low, high = (start + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
        if low < 0 or high >= length:
            for loop, step in flat.steps:
                inner, rest = divmod(length, abs(step))
                if not rest and 1 < inner < loop.extent and loop.extent % inner == 0:
                    raise _MustSplit(loop, inner)
            raise MustStore(node, "no affine index follows it through the reshape")
        result[axis] = _index(start, steps)
        carried = {loop: (step - steps[loop]) // length for loop, step in flat.steps}
        flat = _index(flat.start // length, carried)
    return tuple(result)
