"""A softmax between two matrix products, as one nest that never stores the matrix between them.

The nest makes a pass over each row for the maximum, for each sum and for the second product. The
rules make one of those, with `fuse_reductions`.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from polyfuse.ir.dtypes import is_half
from polyfuse.ir.reachability import reachable
from polyfuse.schedule.gpu.chained_products import WIDEST_HEAD
from polyfuse.tracing.fusion.nests import (
    ApplyOp,
    AttentionChain,
    FusedLoop,
    FusedNest,
    LoadOp,
    Op,
    Passes,
    ReduceOp,
    RowOp,
    StoreOp,
)
from polyfuse.tracing.graph import ApplyNode, Node, ReduceNode, ReindexNode, Users

_MOST_MEMBERS = 64


def find_chains(users: Users) -> dict[Node, AttentionChain]:
    """The chain of each node that is in one."""
    found: dict[Node, AttentionChain] = {}
    for node in sorted((node for node in users if node.is_product), key=lambda x: x.number):
        if node not in found and (chain := _chain_from(node, users)):
            found |= dict.fromkeys(chain.members, chain)
    return found


def _chain_from(first: Node, users: Users) -> AttentionChain | None:
    """All that follows from a product, up to one value that has a second product in it."""
    members: list[Node] = []
    waiting = [(first.number, first)]
    while len(members) < _MOST_MEMBERS:
        members.append(node := heapq.heappop(waiting)[1])
        reductions = [each for each in members if isinstance(each, ReduceNode)]
        products = sum(each.is_product for each in reductions)
        if not isinstance(node, ApplyNode | ReindexNode | ReduceNode) or products > 2:
            return None
        if products == 2 and not waiting:
            if sum(each.operation == "max" for each in reductions) != 1:
                return None
            return AttentionChain(frozenset(members), _as_it_is_read(node, users))
        for user in users[node]:
            if user is None:
                return None
            if (user.number, user) not in waiting:
                heapq.heappush(waiting, (user.number, user))
    return None


def _as_it_is_read(node: Node, users: Users) -> Node:
    """The last view of all of a value, whose layout suits its reader: heads side by side, say."""
    while len(users[node]) == 1:
        (user,) = users[node]
        if not isinstance(user, ReindexNode) or user.layout.size != node.layout.size:
            break
        node = user
    return node


def below(ops: Iterable[Op]) -> set[Op]:
    """The operations, and all that they are made of."""
    return reachable(ops, lambda op: op.operands)


def replace_uses(nest: FusedNest, new: Mapping[Op, Op]) -> None:
    """Then drop the operations that no store needs."""
    for op in nest.ops:
        op.operands = [new.get(x, x) for x in op.operands]
        if isinstance(op, RowOp):
            op.source = new.get(op.source, op.source)
    needed = below(op for op in nest.ops if isinstance(op, StoreOp))
    nest.ops = [op for op in nest.ops if op in needed]


def link_passes(nest: FusedNest, *, on_tensor_cores: bool) -> bool:
    """Let the later passes read rows, where they would compute the first product again.

    Returns whether the nest is one that `fuse_reductions` and the rules for its tiles can take.
    """
    loops = _loops_of(nest.ops)
    passes = _find_passes(nest, loops)
    if passes is None or (on_tensor_cores and not _suits_tensor_cores(nest, passes)):
        return False
    meanings = _meanings(nest.ops, loops, passes)
    scores = set(nest.reductions).difference(passes.reductions)
    derived = set[Op](scores)
    derived.update(op for op in nest.ops if not derived.isdisjoint(op.operands))
    first: dict[int, Op] = {}
    rows: dict[Op, Op] = {}
    for reduction in passes.reductions:
        (loop,) = reduction.loops
        reduction.in_blocks = False
        for op in (op for op in nest.ops if op in derived and loop in loops[op]):
            if (source := first.setdefault(meanings[op], op)) is not op:
                rows[op] = RowOp(op.dtype, (), source, loop)
    nest.ops = [rows.get(op, op) for op in nest.ops]
    replace_uses(nest, rows)
    derived.update(rows.values())
    loops |= {row: loops[op] for op, row in rows.items()}
    nest.loops = [x for x in nest.loops if x not in (passes.row, passes.column)]
    nest.loops += [passes.row, passes.column]
    nest.passes = passes
    terms = _Terms(passes.reductions[0], derived, loops, on_tensor_cores)
    is_one_product = len(nest.reductions) == len(passes.reductions) + 1
    return is_one_product and all(terms.has_weight(x.operands[0]) for x in passes.reductions[1:])


def _suits_tensor_cores(nest: FusedNest, passes: Passes) -> bool:
    """Whether both products are of 16-bit floats, and their operands are narrow."""
    first = [op for op in nest.reductions if op not in passes.reductions]
    for product in (*first, passes.reductions[-1]):
        term = product.operands[0]
        dtypes = {(x.operands[0] if _is_cast(x) else x).dtype for x in term.operands}
        is_pair = term.function == "multiply" and len(dtypes) == 1
        if not (is_pair and is_half(*dtypes) and term.dtype == np.float32):
            return False
    return all(x.extent <= WIDEST_HEAD for x in (passes.column, *(op.loops[0] for op in first)))


def _is_cast(op: Op) -> bool:
    return op.function == "cast"


def _loops_of(ops: Sequence[Op]) -> dict[Op, frozenset[FusedLoop]]:
    """Those along which each changes."""
    found: dict[Op, frozenset[FusedLoop]] = {}
    for op in ops:
        own = frozenset(op.access.strides if isinstance(op, LoadOp) else ())
        reduced = op.loops if isinstance(op, ReduceOp) else ()
        found[op] = own.union(*(found[x] for x in op.operands)).difference(reduced)
    return found


def _find_passes(nest: FusedNest, loops: Mapping[Op, frozenset[FusedLoop]]) -> Passes | None:
    reductions = nest.reductions
    outer = [op for op in reductions if op.around.issubset(nest.loops)]
    inner = [op for op in reductions if op not in outer]
    if not inner or not outer or any(len(op.loops) != 1 for op in reductions):
        return None
    *totals, last = sorted(outer, key=lambda op: op.node.is_product)
    operations = [op.node.operation for op in (*totals, last)]
    if not totals or operations != ["max", *["sum"] * len(totals)] or not last.node.is_product:
        return None
    columns, top = last.around - totals[0].around, totals[0]
    if len(columns) != 1 or last.around != set(nest.loops) or not top.around:
        return None
    if any(op.around != top.around or op.node.is_product for op in totals):
        return None
    if len({op.loops[0].extent for op in outer}) > 1 or not all(x.node.is_product for x in inner):
        return None
    # The loops that no right operand has.
    sides = [(op.loops[0], each.loops[0]) for op in outer for each in inner]
    (column,) = columns
    sides.append((last.loops[0], column))
    loads = (loops[op] for op in nest.ops if isinstance(op, LoadOp))
    rows = top.around.difference(*(x for x in loads if any(x.issuperset(y) for y in sides)))
    row = max((x for x in reversed(nest.loops) if x in rows), key=lambda x: x.extent, default=None)
    return None if row is None else Passes((*totals, last), row, column)


def _meanings(
    ops: Sequence[Op], loops: Mapping[Op, frozenset[FusedLoop]], passes: Passes
) -> dict[Op, int]:
    """One number for the operations that give the same values, each in its own pass."""
    roles = {op.loops[0]: op in passes.reductions for op in ops if isinstance(op, ReduceOp)}
    numbers: dict[Any, int] = {}
    found: dict[Op, int] = {}
    for op in ops:
        meaning = op if roles.keys().isdisjoint(loops[op]) else _meaning(op, roles, found)
        found[op] = numbers.setdefault(meaning, len(numbers))
    return found


def _meaning(op: Op, roles: Mapping[FusedLoop, bool], found: Mapping[Op, int]) -> Any:
    if isinstance(op, LoadOp):
        strides = frozenset((roles.get(at, at), n) for at, n in op.access.strides.items())
        return (op.access.buffer, op.access.offset, strides)
    what = op.node.attributes if isinstance(op, ReduceOp) else op.function
    return (what, op.dtype, *(found[x] for x in op.operands))


class _Terms:
    """The terms of the sums must be `exp(score - top)` times factors that hold no score."""

    def __init__(
        self, top: Op, derived: set[Op], loops: Mapping[Op, frozenset[FusedLoop]], may_round: bool
    ) -> None:
        """With `may_round`, a cast of the weights to 16 bits may come before their division."""
        self._may_round = may_round
        self._top, self._derived, self._loops = top, derived, loops

    def has_weight(self, op: Op) -> bool:
        if isinstance(op, RowOp):
            return self.has_weight(op.source)
        is_wide = op.dtype in (np.float32, np.float64)
        if not isinstance(op, ApplyOp) or not (
            is_wide or (self._may_round and _is_cast(op) and is_half(op.dtype))
        ):
            return False
        if op.function == "exp":
            return self._is_shifted_score(op.operands[0])
        varying = list(self._varying(op.operands))
        is_scaling = op.function in ("multiply", "cast") or (
            op.function == "divide" and varying == [op.operands[0]]
        )
        return is_scaling and bool(varying) and all(map(self.has_weight, varying))

    def _is_shifted_score(self, op: Op) -> bool:
        if op.function != "subtract":
            return False
        score, shift = op.operands
        is_score = isinstance(score, RowOp) and score.source is self._top.operands[0]
        return is_score and not any(self._varying([shift])) and self._top in below([shift])

    def _varying(self, ops: Iterable[Op]) -> Iterator[Op]:
        """Those that follow from the scores, and change during a pass."""
        return (x for x in ops if x in self._derived and any(at.around for at in self._loops[x]))
