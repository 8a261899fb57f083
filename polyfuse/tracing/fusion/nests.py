"""A fused loop nest: the graph's nodes as operations on single elements."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from polyfuse.tracing.graph import (
    CallNode,
    DType,
    Node,
    ReduceNode,
    Store,
)


@dataclass(eq=False)
class FusedLoop:
    extent: int
    number: int
    origin: tuple[Node | None, int]
    """The reduction, or None for the stores, and the axis that it runs along."""
    around: frozenset[FusedLoop] = frozenset()
    """For a reduction's loop: all the loops that its body is inside."""


@dataclass(eq=False)
class StridedAccess:
    buffer: Node
    offset: int
    strides: dict[FusedLoop, int]


@dataclass(eq=False, repr=False)
class Op:
    """A node at one index."""

    dtype: DType
    operands: Sequence[Op]

    @property
    def function(self) -> str | None:
        """The name of the elementwise operation, if it is one."""
        return self.name if isinstance(self, ApplyOp) else None


@dataclass(eq=False, repr=False)
class ApplyOp(Op):
    name: str


@dataclass(eq=False, repr=False)
class LiteralOp(Op):
    bits: bytes
    is_size: bool

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0]


@dataclass(eq=False, repr=False)
class TapeOp(Op):
    slot: int


@dataclass(eq=False, repr=False)
class RowOp(Op):
    """It reads the values that an earlier pass has computed."""

    source: Op
    loop: FusedLoop
    """Its own pass."""


@dataclass(eq=False, repr=False)
class LoadOp(Op):
    access: StridedAccess


@dataclass(eq=False, repr=False)
class StoreOp(Op):
    access: StridedAccess


@dataclass(eq=False, repr=False)
class ReduceOp(Op):
    node: ReduceNode
    loops: list[FusedLoop]
    around: frozenset[FusedLoop]
    """The loops that it is inside."""
    in_blocks: bool


class AttentionChain(NamedTuple):
    """The nodes of a softmax and of the matrix products on either side."""

    members: frozenset[Node]
    end: Node
    """The one value that leaves it."""


class Passes(NamedTuple):
    """Of a chain's nest."""

    reductions: tuple[ReduceOp, ...]
    """The maximum, the sums, and the second product."""
    row: FusedLoop
    column: FusedLoop


class Band(NamedTuple):
    """The diagonals that the passes cover: how far their counter is ahead of the row's."""

    first: int | None = None
    last: int | None = None


@dataclass(eq=False)
class FusedNest:
    loops: list[FusedLoop]
    """The stores' loops, outermost first."""
    ops: list[Op]
    """Each after its operands."""
    products: list[Node]
    values: Collection[Node] = ()
    """Those of which it computes or loads every element."""
    call: CallNode | None = None
    """A kernel that stands in the nest's place. It then has no loops and no operations."""
    stores: Sequence[Store] = ()
    nodes: Collection[Node] = ()
    """Those of which it computes or loads any element."""
    chain: AttentionChain | None = None
    passes: Passes | None = None
    band: Band = field(default_factory=Band)

    @property
    def accesses(self) -> list[StridedAccess]:
        return [op.access for op in self.ops if isinstance(op, LoadOp | StoreOp)]

    @property
    def reductions(self) -> list[ReduceOp]:
        return [op for op in self.ops if isinstance(op, ReduceOp)]

    @property
    def buffers(self) -> list[Node]:
        """Those that it loads, and those that its kernel is passed."""
        passed = (x.operands[0] for x in (self.call.operands if self.call else ()) if x.operands)
        return [*(op.access.buffer for op in self.ops if isinstance(op, LoadOp)), *passed]
