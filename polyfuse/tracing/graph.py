"""The immutable graph of a traced call.

Each kind of node has its fields and its lowering in its class, and its shape and type in the method
of `Graph` that makes it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from types import UnionType
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from polyfuse.ir.kernel import Kernel
from polyfuse.runtime.variants import Scheduler
from polyfuse.tracing.origins import Origins
from polyfuse.tracing.views import Shape, View

DType: TypeAlias = "np.dtype[Any]"
Index = TypeVar("Index")
Op = TypeVar("Op")
Lowering: TypeAlias = Generator[tuple["Node", Index], Op, Op]
"""It yields each operand with an index, and is sent the operation for that element."""


class NestBuilder(Protocol[Index, Op]):
    """What a node is lowered to: operations on single elements, in a loop nest."""

    def load(self, dtype: DType, buffer: Node, view: View, index: Index) -> Op: ...

    def literal(self, dtype: DType, bits: bytes, is_size: bool) -> Op: ...

    def tape(self, dtype: DType, slot: int) -> Op: ...

    def apply(self, name: str, dtype: DType, operands: Sequence[Op]) -> Op: ...

    def reduction(self, node: ReduceNode, index: Index) -> tuple[Index, Callable[[Op], Op]]:
        """Open its loops. Returns the index of a term, and what makes the total from that term."""

    def reindexed(self, node: Node, view: View, index: Index, whole: View) -> Index:
        """The index in the layout `whole` of an element of the view."""

    def require_cheap(self, node: Node, name: str, index: Index) -> None:
        """Have the node stored instead, if this function would be computed too often."""


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A value, which broadcasts to the shape of whatever uses it, or else a flat buffer."""

    number: int
    dtype: DType
    layout: View
    """Its shape, and the strides to give it if it has to be stored."""
    operands: tuple[Node, ...]
    is_view: ClassVar[bool] = False
    """It only changes the index, and adds no operation to a nest."""

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def attributes(self) -> tuple[Any, ...]:
        """The fields that its subclass adds."""
        return tuple(getattr(self, field.name) for field in fields(self)[len(fields(Node)) :])

    @property
    def is_product(self) -> bool:
        return False

    @property
    def is_contraction(self) -> bool:
        """A product of matrices, or of a matrix and a vector."""
        return False

    def lower(self, nest: NestBuilder[Index, Op], index: Index) -> Op | Lowering[Index, Op]:
        """The operation for one element. Buffers and calls have none."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class InputNode(Node):
    """A buffer of the caller's."""

    position: int
    """Among the call's arrays."""


@dataclass(frozen=True, eq=False, repr=False)
class AssembledNode(Node):
    """A buffer, to which each operand is written in turn."""

    views: tuple[View, ...]


class PositionsNode(Node):
    """A buffer that holds 0, 1, 2, ... and takes no memory."""


@dataclass(frozen=True, eq=False, repr=False)
class LoadNode(Node):
    """A view of its operand, which is a buffer."""

    view: View

    def lower(self, nest: NestBuilder[Index, Op], index: Index) -> Op:
        return nest.load(self.dtype, self.operands[0], self.view, index)


@dataclass(frozen=True, eq=False, repr=False)
class ReindexNode(Node):
    """A view of its operand, which is a value, as if that were stored with the layout `whole`."""

    whole: View
    view: View
    is_view = True

    def lower(self, nest: NestBuilder[Index, Op], index: Index) -> Lowering[Index, Op]:
        return (yield self.operands[0], nest.reindexed(self, self.view, index, self.whole))


@dataclass(frozen=True, eq=False, repr=False)
class LiteralNode(Node):
    bits: bytes
    is_size: bool
    """It is expected to change with the shapes."""

    def lower(self, nest: NestBuilder[Index, Op], index: Index) -> Op:
        return nest.literal(self.dtype, self.bits, self.is_size)


@dataclass(frozen=True, eq=False, repr=False)
class TapeNode(Node):
    """A number that each call computes anew."""

    slot: int

    def lower(self, nest: NestBuilder[Index, Op], index: Index) -> Op:
        return nest.tape(self.dtype, self.slot)


@dataclass(frozen=True, eq=False, repr=False)
class ReduceNode(Node):
    """The reduced axes stay, with length 1."""

    operation: str
    axes: tuple[int, ...]
    """From the outermost loop to the innermost."""
    operand_shape: Shape
    in_blocks: bool
    of_matrices: bool
    """It is a product of matrices, in which each element of an operand is used many times."""

    @property
    def is_product(self) -> bool:
        return self.of_matrices

    @property
    def is_contraction(self) -> bool:
        (term,) = self.operands
        is_of_products = isinstance(term, ApplyNode) and term.name == "multiply"
        return self.of_matrices or (
            self.operation == "sum" and is_of_products and not self.in_blocks
        )

    def lower(self, nest: NestBuilder[Index, Op], index: Index) -> Lowering[Index, Op]:
        inner, total = nest.reduction(self, index)
        return total((yield self.operands[0], inner))


@dataclass(frozen=True, eq=False, repr=False)
class ApplyNode(Node):
    name: str
    """That of an elementwise operation, in `operations.py`."""

    def lower(self, nest: NestBuilder[Index, Op], index: Index) -> Lowering[Index, Op]:
        nest.require_cheap(self, self.name, index)
        operands = []
        for operand in self.operands:
            operands.append((yield operand, index))
        return nest.apply(self.name, self.dtype, operands)


@dataclass(frozen=True, eq=False, repr=False)
class CallNode(Node):
    """Its operands are loads and numbers. It fills the buffers of its outputs."""

    kernel: Kernel
    scheduler: Scheduler
    names: tuple[str, ...]
    """The kernel's argument for each operand."""
    sizes: tuple[tuple[str, int], ...]


class Store(NamedTuple):
    buffer: Node
    view: View
    value: Node


NO_AXES = View((), ())
UNTYPED = np.dtype(np.void)
N = TypeVar("N", bound=Node)


class Graph:
    """Makes nodes. Equal ones are one object, so common subexpressions are computed once."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Any] = {}
        self.arrays: list[Any] = []
        """What the inputs hold in the traced call. Other calls have other values."""
        self.calls: list[CallNode] = []
        self.updates: dict[Node, Node] = {}
        """Assembled buffers that lie in an argument's memory, each with what that held before."""
        self.origins = Origins()

    def key(self) -> tuple[Any, ...]:
        return tuple(self._nodes)

    def _node(
        self, kind: type[N], dtype: DType, layout: View, operands: Sequence[Node], *own: Any
    ) -> N:
        key = (kind, dtype, layout, *own, *[operand.number for operand in operands])
        node = self._nodes.get(key)
        if node is None:
            node = kind(len(self._nodes), dtype, layout, tuple(operands), *own)
            self._nodes[key] = node
        if operands:
            self.origins.note(node)
        return node

    def with_operands(self, node: Node, operands: Sequence[Node]) -> Node:
        return self._node(type(node), node.dtype, node.layout, operands, *node.attributes)

    def input(self, array: Any, dtype: DType, span: int) -> InputNode:
        node = self._node(InputNode, dtype, View.dense((span,)), (), len(self.arrays))
        self.arrays.append(array)
        return node

    def tape(self, dtype: DType, slot: int) -> TapeNode:
        return self._node(TapeNode, dtype, NO_AXES, (), slot)

    def constant(self, value: np.generic, *, is_size: bool = False) -> LiteralNode:
        return self._node(LiteralNode, value.dtype, NO_AXES, (), value.tobytes(), is_size)

    def load(self, buffer: Node, view: View) -> LoadNode:
        return self._node(LoadNode, buffer.dtype, View.dense(view.shape), [buffer], view)

    def cast(self, value: Node, dtype: DType) -> Node:
        if value.dtype == dtype:
            return value
        return self.apply("cast", dtype, value.layout, value)

    def apply(self, name: str, dtype: Any, layout: View, *operands: Node) -> ApplyNode:
        return self._node(ApplyNode, np.dtype(dtype), layout, operands, name)

    def reduce(
        self,
        operation: str,
        term: Node,
        view: View,
        axes: Collection[int],
        *,
        in_blocks: bool = False,
        of_matrices: bool = False,
    ) -> ReduceNode:
        """`view` has the shape of the terms, and their order in memory."""
        loops = tuple(axis for axis in view.order if axis in axes and view.shape[axis] > 1)
        how = (operation, loops, view.shape, in_blocks, of_matrices)
        return self._node(ReduceNode, term.dtype, view.reduced(axes), [term], *how)

    def call(
        self,
        kernel: Kernel,
        scheduler: Scheduler,
        arguments: Mapping[str, Node],
        sizes: Mapping[str, int],
    ) -> CallNode:
        own = (kernel, scheduler, tuple(arguments), tuple(sizes.items()))
        return self._node(CallNode, UNTYPED, NO_AXES, list(arguments.values()), *own)

    def reindex(self, value: Node, whole: View, view: View) -> ReindexNode:
        layout = View.dense(view.shape, view.order)
        return self._node(ReindexNode, value.dtype, layout, [value], whole, view)

    def positions(self, dtype: Any, view: View) -> LoadNode:
        """The place of each element of a view."""
        return self.load(self._node(PositionsNode, np.dtype(dtype), View.dense((1,)), ()), view)

    def assembled(
        self, dtype: DType, size: int, parts: Sequence[tuple[View, Node]]
    ) -> AssembledNode:
        """A new buffer. Two with the same contents stay two, as both may be returned."""
        views, values = tuple(view for view, _ in parts), tuple(value for _, value in parts)
        node = AssembledNode(len(self._nodes), dtype, View.dense((size,)), values, views)
        self._nodes[node.number, dtype, size, views, *[value.number for value in values]] = node
        return node


Users: TypeAlias = Mapping[Node, Collection[Node | None]]
"""For each node that is needed, those that have it for an operand. None is the call itself."""


def users_of(roots: Iterable[Node]) -> Users:
    users: dict[Node, dict[Node | None, None]] = {}
    pending: list[tuple[Node, Node | None]] = [(root, None) for root in roots]
    while pending:
        node, user = pending.pop()
        pending += [(operand, node) for operand in node.operands if node not in users]
        users.setdefault(node, {})[user] = None
    return users


def made_of(
    value: Node, through: type | UnionType = ApplyNode | ReindexNode, most: float = math.inf
) -> list[Node]:
    """The value and the work of these kinds that leads to it, operands first.

    It is empty if that is more than `most` nodes.
    """
    found, pending = set[Node](), [value]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.operands if isinstance(node, through) else ()
        if len(found) > most:
            return []
    return sorted(found, key=lambda node: node.number)


def stores_of(buffer: Node) -> list[Store]:
    """Those that fill it. Only an assembled buffer has any."""
    views = buffer.views if isinstance(buffer, AssembledNode) else ()
    return [Store(buffer, view, value) for view, value in zip(views, buffer.operands)]
