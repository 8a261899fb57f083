"""The immutable graph of a traced call."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from polyfuse.ir.kernel import Kernel
from polyfuse.runtime.variants import Scheduler
from polyfuse.tracing.origins import Origins
from polyfuse.tracing.views import Shape, View

DType: TypeAlias = "np.dtype[Any]"


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A value, which broadcasts to the shape of whatever uses it, or else a flat buffer.

    | kind        | operands        | detail                                                    |
    |-------------|-----------------|-----------------------------------------------------------|
    | "input"     |                 | a buffer: its number among the call's arrays              |
    | "assembled" | values          | a buffer: the view that each value is written to, in turn |
    | "positions" |                 | a buffer that holds 0, 1, 2, ... and takes no memory      |
    | "load"      | a buffer        | a view of it                                              |
    | "view"      | a value         | a dense layout for the value, and a view of that          |
    | "constant"  |                 | a `Constant`                                              |
    | "scalar"    |                 | its slot on the tape                                      |
    | "reduce"    | a value         | a `Reduction`; the reduced axes stay, with length 1       |
    | "apply"     | values          | the name of an elementwise operation                      |
    | "call"      | loads, scalars  | a `KernelCall`, which fills the buffers of its outputs    |
    """

    kind: str
    dtype: DType
    layout: View
    """Its shape, and the strides to give it if it has to be stored."""
    operands: tuple[Node, ...]
    detail: Any
    number: int

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def is_product(self) -> bool:
        return self.kind == "reduce" and self.detail.is_product

    @property
    def is_contraction(self) -> bool:
        """A product of matrices, or of a matrix and a vector."""
        is_sum = self.kind == "reduce" and self.detail.operation == "sum"
        is_of_products = is_sum and self.operands[0].detail == "multiply"
        return self.is_product or (is_of_products and not self.detail.in_blocks)


class Constant(NamedTuple):
    bits: bytes
    is_size: bool
    """It is expected to change with the shapes."""


class Reduction(NamedTuple):
    operation: str
    axes: tuple[int, ...]
    """From the outermost loop to the innermost."""
    shape: Shape
    """That of the operand."""
    in_blocks: bool
    is_product: bool
    """It is a product of matrices, in which each element of an operand is used many times."""


class KernelCall(NamedTuple):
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


class Graph:
    """Makes nodes. Equal ones are one object, so common subexpressions are computed once."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self.arrays: list[Any] = []
        """What the inputs hold in the traced call. Other calls have other values."""
        self.calls: list[Node] = []
        self.updates: dict[Node, Node] = {}
        """Assembled buffers that lie in an argument's memory, each with what that held before."""
        self.origins = Origins()

    def key(self) -> tuple[Any, ...]:
        return tuple(self._nodes)

    def node(
        self, kind: str, dtype: DType, layout: View, operands: Sequence[Node], detail: Any
    ) -> Node:
        key = (kind, dtype, layout, detail, *[operand.number for operand in operands])
        node = self._nodes.get(key)
        if node is None:
            node = Node(kind, dtype, layout, tuple(operands), detail, len(self._nodes))
            self._nodes[key] = node
        if operands:
            self.origins.note(node)
        return node

    def constant(self, value: np.generic, *, is_size: bool = False) -> Node:
        return self.node("constant", value.dtype, NO_AXES, (), Constant(value.tobytes(), is_size))

    def load(self, buffer: Node, view: View) -> Node:
        return self.node("load", buffer.dtype, View.dense(view.shape), [buffer], view)

    def cast(self, value: Node, dtype: DType) -> Node:
        if value.dtype == dtype:
            return value
        return self.node("apply", dtype, value.layout, [value], "cast")

    def assembled(self, dtype: DType, size: int, parts: Sequence[tuple[View, Node]]) -> Node:
        """A new buffer. Two with the same contents stay two, as both may be returned."""
        views, values = tuple(view for view, _ in parts), tuple(value for _, value in parts)
        node = Node("assembled", dtype, View.dense((size,)), values, views, len(self._nodes))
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


def stores_of(buffer: Node) -> list[Store]:
    return [Store(buffer, view, value) for view, value in zip(buffer.detail, buffer.operands)]
