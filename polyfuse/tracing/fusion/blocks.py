"""A nest's operations in their loops: contiguous loops joined, and costly values kept in rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from polyfuse.ir.reachability import reachable
from polyfuse.runtime.symbols import has_symbols
from polyfuse.tracing.fusion.narrow_loops import narrow_loops, small_matrices
from polyfuse.tracing.fusion.nests import (
    ApplyOp,
    Band,
    FusedLoop,
    FusedNest,
    LoadOp,
    Op,
    ReduceOp,
    RowOp,
    StoreOp,
    StridedAccess,
)
from polyfuse.tracing.operations import COSTLY

_COST_OF_KEEPING = 8
"""A value that takes this many cheap operations is kept in a row, and not computed again."""
_SHORT_ROW = 1 << 14


@dataclass(eq=False, repr=False)
class LoopBlock:
    """Perfectly nested loops and what they hold. An inner block comes after the operations."""

    loops: list[FusedLoop]
    parent: LoopBlock | None
    ops: list[Op] = field(default_factory=list)
    inner: LoopBlock | None = None

    @property
    def depth(self) -> int:
        return 0 if self.parent is None else self.parent.depth + 1

    @property
    def all_loops(self) -> list[FusedLoop]:
        """Those around its operations, outermost first."""
        return self.loops if self.parent is None else [*self.parent.all_loops, *self.loops]


class Blocks:
    def __init__(self, nest: FusedNest, *, for_cpu: bool) -> None:
        self._accesses = nest.accesses
        reductions = nest.reductions
        self._for_cpu = for_cpu
        self.passes, self.band = nest.passes, nest.band
        self._whole = nest.passes.row if nest.passes and nest.band != Band() else None
        """A loop that bounds others, and so can't be joined."""
        if not nest.loops and not reductions:
            self._give_a_loop(nest)
        self._of_loop: dict[FusedLoop, LoopBlock] = {}
        levels = {op.around for op in reductions if op.around.issubset(nest.loops)}
        runs = groupby(nest.loops, key=lambda loop: sum(loop in level for level in levels))
        self._spine: list[LoopBlock] = []
        for loops in [list(run) for _, run in runs] or [[]]:
            self._spine.append(self._block(loops, self._spine[-1] if self._spine else None))
        for block, inner in zip(self._spine, self._spine[1:]):
            block.inner = inner
        self.root = self._spine[0]
        self.bodies: dict[Op, LoopBlock] = {}
        """The block of each reduction's own loops."""
        for each in reversed(reductions):
            self.bodies[each] = self._block(each.loops, self._innermost(each.around))
        self.homes: dict[Op, LoopBlock] = {}
        for op in nest.ops:
            self.homes[op] = self._home(op)
        self.kept: dict[Op, Op] = {op: op.source for op in nest.ops if isinstance(op, RowOp)}
        """For an operation that reads a row, the one in an earlier loop that fills it."""
        # On a GPU each work-item's row would be global memory, and computing is cheaper than that.
        twins = self._twins(nest.ops, reductions) if for_cpu and not self.kept else self.kept
        self.ops = self._needed(nest.ops, twins)
        for op in self.ops:
            self.homes[op].ops.append(op)
        paths = (block.all_loops for block in (*self._spine, *self.bodies.values()))
        found = small_matrices(paths) if nest.products else narrow_loops(paths, self._accesses)
        self.narrow = frozenset(found if for_cpu else ())
        if nest.passes:
            # The widths of attention's heads belong to the model, and not to the call.
            depths = (op.loops[0] for op in reductions if op not in nest.passes.reductions)
            self.narrow = frozenset([nest.passes.column, *depths])

    def sums_in_blocks(self, op: ReduceOp) -> bool:
        """On a GPU, each work-item has few terms of a short row, and so a small error anyway."""
        length = math.prod(loop.extent for loop in self.bodies[op].loops)
        is_short = op.around and not has_symbols(length) and length <= _SHORT_ROW
        return op.in_blocks and (self._for_cpu or not is_short)

    def _give_a_loop(self, nest: FusedNest) -> None:
        """One element then takes the same kernel as many."""
        nest.loops.append(FusedLoop(1, 0, (None, 0)))
        for access in self._accesses:
            access.strides[nest.loops[0]] = 1

    def _block(self, loops: Sequence[FusedLoop], parent: LoopBlock | None) -> LoopBlock:
        block = LoopBlock([], parent)
        for loop in loops:
            self._of_loop[loop] = block
            may_join = block.loops and loop is not self._whole
            if may_join and all(_is_run(each, block.loops[-1], loop) for each in self._accesses):
                outer = block.loops.pop()
                loop.extent *= outer.extent
                for access in self._accesses:
                    access.strides.pop(outer, None)
            block.loops.append(loop)
        return block

    def _innermost(self, loops: Any) -> LoopBlock:
        return max((self._of_loop[loop] for loop in loops), key=_depth, default=self.root)

    def _home(self, op: Op) -> LoopBlock:
        if isinstance(op, StoreOp):
            return self._spine[-1]
        if isinstance(op, LoadOp):
            return self._innermost(op.access.strides)
        if isinstance(op, ReduceOp):
            return self._innermost(op.around)
        if isinstance(op, RowOp):
            return self._of_loop[op.loop]
        return max((self.homes[each] for each in op.operands), key=_depth, default=self.root)

    def _twins(self, ops: Sequence[Op], reductions: Sequence[Op]) -> dict[Op, Op]:
        """The costly operations whose values an earlier loop beside theirs has computed."""
        in_order = [*(self.bodies[op] for op in reductions), *self._spine]
        rank = {block: position for position, block in enumerate(in_order)}
        meanings: dict[Op, int] = {}
        numbers: dict[Any, int] = {}
        costs: dict[Op, int] = {}
        alike: dict[int, list[Op]] = {}
        for op in ops:
            home = self.homes[op]
            if len(home.loops) != 1 or home.parent is None or not home.parent.loops:
                continue
            (loop,) = home.loops
            own = [each for each in op.operands if self.homes[each] is home]
            meaning: Any = op
            costs[op] = 0
            if isinstance(op, LoadOp):
                strides = {(None if at is loop else at, n) for at, n in op.access.strides.items()}
                meaning = (op.access.buffer, op.access.offset, frozenset(strides))
            elif isinstance(op, ApplyOp):
                meaning = (
                    op.name,
                    op.dtype,
                    *(meanings[x] if x in own else x for x in op.operands),
                )
                cost = _COST_OF_KEEPING if op.name in COSTLY else 1
                costs[op] = min(cost + sum(costs[each] for each in set(own)), _COST_OF_KEEPING)
            meanings[op] = numbers.setdefault((home.parent, loop.extent, meaning), len(numbers))
            if costs[op] >= _COST_OF_KEEPING:
                alike.setdefault(meanings[op], []).append(op)
        twins = {}
        for group in alike.values():
            first = min(group, key=lambda op: rank[self.homes[op]])
            twins.update({op: first for op in group if self.homes[op] is not self.homes[first]})
        return twins

    def _needed(self, ops: Sequence[Op], twins: dict[Op, Op]) -> list[Op]:
        roots: list[Op] = [op for op in ops if isinstance(op, StoreOp | ReduceOp)]
        needed = reachable(roots, lambda op: [twins[op]] if op in twins else op.operands)
        self.kept = {op: twins[op] for op in ops if op in needed and op in twins}
        return [op for op in ops if op in needed]


def _depth(block: LoopBlock) -> int:
    return block.depth


def _is_run(access: StridedAccess, outer: FusedLoop, inner: FusedLoop) -> bool:
    """Whether a step of the outer loop continues where the inner one ends."""
    return access.strides.get(outer, 0) == access.strides.get(inner, 0) * inner.extent
