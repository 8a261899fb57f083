"""A nest in two parts: what its kernel depends on, and the numbers that a call passes to it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

from pytools import UniqueNameGenerator

from polyfuse.runtime.layouts import Placement
from polyfuse.tracing.fusion.blocks import Blocks, LoopBlock
from polyfuse.tracing.fusion.nests import (
    ApplyOp,
    FusedLoop,
    LiteralOp,
    LoadOp,
    Op,
    ReduceOp,
    StoreOp,
    StridedAccess,
    TapeOp,
)
from polyfuse.tracing.fusion.stencil_windows import WindowSlice, find_window_slices, loops_by_stride
from polyfuse.tracing.graph import DType, InputNode, PositionsNode

Axes: TypeAlias = tuple[tuple[str, ...], ...]
"""For each axis, the loops whose sum indexes it. Only a sliding window has several."""


@dataclass(frozen=True)
class OutlineStep:
    """An operation. Its operands are the numbers of other steps."""

    number: int
    dtype: DType
    operands: tuple[int, ...]


@dataclass(frozen=True)
class ElementStep(OutlineStep):
    array: str
    axes: Axes
    shift: tuple[int, ...]


class ReadStep(ElementStep):
    pass


class WriteStep(ElementStep):
    pass


@dataclass(frozen=True)
class PositionStep(OutlineStep):
    start: int | str
    strides: tuple[tuple[str, int | str], ...]


@dataclass(frozen=True)
class RowStep(OutlineStep):
    source: int
    """The step that fills the row."""


@dataclass(frozen=True)
class ReduceStep(OutlineStep):
    operation: str
    in_blocks: bool
    body: Body


@dataclass(frozen=True)
class ApplyStep(OutlineStep):
    name: str


@dataclass(frozen=True)
class NumberStep(OutlineStep):
    name: str


class Body(NamedTuple):
    loops: tuple[str, ...]
    steps: tuple[OutlineStep, ...]
    inner: Body | None


class OutlineArray(NamedTuple):
    name: str
    dtype: DType
    axes: Axes
    margin: tuple[int, ...]
    """How far each axis reaches past its loops."""


class Outline(NamedTuple):
    """It holds no extent, stride, offset or constant."""

    body: Body
    sizes: tuple[tuple[str, str], ...]
    """Each loop with the name of its extent."""
    arrays: tuple[OutlineArray, ...]
    bounds: tuple[tuple[str, str, str, str], ...] = ()
    """A loop, an operator, and the loop and the size whose sum it is compared with."""
    offsets: tuple[str, ...] = ()
    """The sizes that positions are made of."""


class Outliner:
    """Each distinct view of a buffer becomes an array argument, unless it has neighbours."""

    def __init__(self, blocks: Blocks, names: Mapping[Any, str] | None) -> None:
        """`names` suggests names for buffers, and for slots of the tape. None only numbers them."""
        self._blocks, self._names = blocks, names
        self._fresh = UniqueNameGenerator()
        self._numbers = {op: number for number, op in enumerate(blocks.ops)}
        self._inames: dict[FusedLoop, str] = {}
        self._as_long: dict[FusedLoop, FusedLoop] = {}
        self._slices = find_window_slices(blocks.ops)
        # A product is tiled as one of matrices, even if its operand is a sliding window.
        self._may_slide = not any(
            isinstance(op, ReduceOp) and op.node.is_product for op in blocks.ops
        )
        self._arrays: dict[tuple[Any, ...], tuple[OutlineArray, list[FusedLoop]]] = {}
        self.constants: dict[str, Any] = {}
        self.varying: set[str] = set()
        """The constants that follow from the shapes."""
        self._offsets: dict[str, int] = {}
        self.slots: dict[str, int] = {}
        self._name_loops(blocks.root)
        body = self._body(blocks.root)
        leaders = dict.fromkeys(map(self._leader, self._inames))
        sizes = {loop: self._fresh(f"n{self._inames[loop]}") for loop in leaders}
        self.sizes = {name: loop.extent for loop, name in sizes.items()} | self._offsets
        self.narrow = {sizes[self._leader(loop)] for loop in blocks.narrow}
        """The sizes that are worth compiling in."""
        bounds = tuple(self._bounds())
        self.windows = {array.name: key[:2] for key, (array, _) in self._arrays.items()}
        """Each array's buffer, and its place in that."""
        self.outline = Outline(
            body,
            tuple((iname, sizes[self._leader(loop)]) for loop, iname in self._inames.items()),
            tuple(array for array, _ in self._arrays.values()),
            bounds,
            tuple(self._offsets),
        )

    @property
    def arguments(self) -> list[str]:
        return [*self.windows, *self.sizes, *self.constants, *self.slots]

    def _bounds(self) -> Iterator[tuple[str, str, str, str]]:
        passes = self._blocks.passes
        for operator, diagonal in zip((">=", "<="), self._blocks.band):
            if passes is not None and diagonal is not None:
                self.sizes[name := self._fresh("diagonal")] = diagonal
                self.narrow.add(name)
                for op in passes.reductions:
                    yield self._inames[op.loops[0]], operator, self._inames[passes.row], name

    def _name(self, item: Any, usual: str) -> str:
        return self._fresh("argument" if self._names is None else self._names.get(item, usual))

    def _name_loops(self, root: LoopBlock) -> None:
        block: LoopBlock | None = root
        while block is not None:
            for loop in block.loops:
                self._inames[loop] = self._fresh("ijkl"[min(len(self._inames), 3)])
            block = block.inner
        for op in self._blocks.ops:
            for loop in self._blocks.bodies[op].loops if isinstance(op, ReduceOp) else ():
                self._inames[loop] = self._fresh("r")

    def _leader(self, loop: FusedLoop) -> FusedLoop:
        while loop in self._as_long:
            loop = self._as_long[loop]
        return loop

    def _share_extent(self, a: FusedLoop, b: FusedLoop) -> None:
        first, last = sorted(map(self._leader, (a, b)), key=lambda loop: loop.number)
        if first is not last:
            self._as_long[last] = first

    def _body(self, block: LoopBlock) -> Body:
        steps = tuple(map(self._step, block.ops))
        inner = None if block.inner is None else self._body(block.inner)
        return Body(tuple(self._inames[loop] for loop in block.loops), steps, inner)

    def _step(self, op: Op) -> OutlineStep:
        blocks, number = self._blocks, self._numbers[op]
        if op in blocks.kept:
            source = blocks.kept[op]
            self._share_extent(blocks.homes[op].loops[0], blocks.homes[source].loops[0])
            return RowStep(number, op.dtype, (), self._numbers[source])
        head = (number, op.dtype, tuple(self._numbers[x] for x in op.operands))
        match op:
            case LoadOp(access=StridedAccess(PositionsNode(), offset, strides)):
                terms = tuple((self._inames[at], self._integer(n, 1)) for at, n in strides.items())
                return PositionStep(*head, self._integer(offset, 0), terms)
            case LoadOp():
                return ReadStep(*head, *self._element(op.access))
            case StoreOp():
                return WriteStep(*head, *self._element(op.access))
            case ReduceOp():
                body = self._body(blocks.bodies[op])
                return ReduceStep(*head, op.node.operation, blocks.sums_in_blocks(op), body)
            case LiteralOp():
                return NumberStep(*head, self._constant(op.value, op.is_size))
            case TapeOp():
                return NumberStep(*head, self._scalar(op.slot))
        assert isinstance(op, ApplyOp)
        return ApplyStep(*head, op.name)

    def _scalar(self, slot: int) -> str:
        # So one kernel serves a length that is read from a shape, and a symbol for that.
        name = self._fresh("constant") if self._names is None else self._name(slot, "scalar")
        self.slots[name] = slot
        return name

    def _constant(self, value: Any, is_size: bool) -> str:
        name = self._fresh("constant")
        self.constants[name] = value
        self.varying.update([name] if is_size else [])
        return name

    def _integer(self, value: int, usual: int) -> int | str:
        if value == usual:
            return value
        self._offsets[name := self._fresh("offset")] = value
        return name

    def _element(self, access: StridedAccess) -> tuple[str, Axes, tuple[int, ...]]:
        loops, buffer, runs = loops_by_stride(access), access.buffer, self._axes(access)
        axes, none = tuple(tuple(self._inames[at] for at in run) for run in runs), (0,) * len(runs)
        offset, shift, margin = self._slices.get(access, WindowSlice(access.offset, none, none))
        shape = (1 + more + sum(at.extent - 1 for at in run) for run, more in zip(runs, margin))
        place = Placement(tuple(shape), tuple(access.strides[run[0]] for run in runs), offset)
        key = (buffer, place, *(tuple(at.extent for at in run) for run in runs))
        if key not in self._arrays:
            usual = "captured" if isinstance(buffer, InputNode) else "stored"
            name = self._name(buffer, usual)
            self._arrays[key] = (OutlineArray(name, buffer.dtype, axes, margin), loops)
        array, earlier = self._arrays[key]
        for a, b in zip(earlier, loops):
            self._share_extent(a, b)
        return array.name, axes, shift

    def _axes(self, access: StridedAccess) -> list[list[FusedLoop]]:
        loops = loops_by_stride(access)
        if self._may_slide and access not in self._slices:
            return [list(run) for _, run in groupby(loops, key=access.strides.get)]
        return [[loop] for loop in loops]
