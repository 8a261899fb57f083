"""Choosing the loops that may be shared among the cores. Each run decides whether that pays.

A loop with totals is cut into blocks, each with its own part of them. The number of blocks depends
only on the sizes, so the result is the same whichever threads take part.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from polyfuse.imperative.ir.blocks import contains, splice, walk, written_in
from polyfuse.imperative.ir.buffers import Buffer, Input, Numbering, Pointer, origins
from polyfuse.imperative.ir.expressions import (
    INDEX,
    REAL,
    Expr,
    Load,
    TypedExpr,
    Var,
    any_of,
    apply,
    cast,
    compare,
    constant,
    example_of,
    neutral,
    product,
    rewrite,
    substitute,
    value_of,
)
from polyfuse.imperative.ir.statements import (
    IS_RERUN,
    Accumulate,
    Allocate,
    ArrayDescriptor,
    ArrayStore,
    Block,
    Check,
    For,
    If,
    KernelLaunch,
    Let,
    Move,
)
from polyfuse.imperative.passes.dependences import DependenceTest, names_crossing, private_to
from polyfuse.imperative.passes.scans import in_two_passes
from polyfuse.imperative.passes.work import middle_of, work_of
from polyfuse.runtime.host import cpu

_LEAST_WORK = 8192
"""Fewer operations than this never pay for another thread."""
_FEWEST_TRIPS = 4
_MOST_BLOCKS = 64
_WORK_PER_COPIED_ELEMENT = 8


def share_loops(body: Block, dependences: DependenceTest, numbers: Numbering) -> None:
    crossing = names_crossing(body)

    def visit(block: Block, middles: Mapping[Var, Expr]) -> None:
        """`middles` has a typical value for the counter of each loop around the block."""
        for statement in list(block):
            shared = None
            if isinstance(statement, For) and _is_worth_sharing(statement, middles):
                shared = _Sharing(statement, numbers).statements()
            elif isinstance(statement, For) and len(middles) < 2:
                shared = in_two_passes(statement, crossing[statement], dependences, numbers)
            if shared is not None:
                splice(block, statement, shared)
                continue
            for inner in statement.blocks:
                visit(inner, {**middles, **middle_of(statement, middles)})

    visit(body, {})


def _is_worth_sharing(loop: For, middles: Mapping[Var, Expr]) -> bool:
    is_few = (value_of(loop.trips) or _FEWEST_TRIPS) < _FEWEST_TRIPS
    if is_few or not (loop.is_independent or loop.scattered):
        return False
    if contains(loop.body, KernelLaunch) or not all(x.is_dense for x in _to_save(loop)):
        return False
    work = work_of(loop)
    if value_of(work) is not None or len(middles) > 1:
        # Deep in a nest, even asking costs too much, unless the present call shows otherwise.
        return (example_of(substitute(work, middles)) or 0) >= _LEAST_WORK
    return True


def _to_save(loop: For) -> list[Buffer]:
    """After an exception, the caller's arrays must be as Python would have left them."""
    own = private_to(loop)
    written = dict.fromkeys(x for x in written_in(loop.body) if x.root not in own)
    is_seen = any(isinstance(origin, Input) for each in written for origin in origins(each))
    return list(written) if is_seen and contains(loop.body, Check) else []


class _Sharing:
    def __init__(self, loop: For, numbers: Numbering) -> None:
        self._loop, self._numbers, self._work = loop, numbers, work_of(loop)
        self._blocks, self._block = numbers.counter("blocks"), numbers.counter("block")
        self._before: Block = []
        self._first: Block = []
        self._last: Block = []
        self._after: Block = []

    def statements(self) -> Block:
        loop, saved, own = self._loop, _to_save(self._loop), private_to(self._loop)
        updates = [x for x in walk(loop.body) if isinstance(x, Accumulate) and x.total not in own]
        if not updates and not loop.scattered:
            loop.work, loop.saved = self._work, saved
            return [loop]
        count, first = apply("maximum", INDEX, loop.trips, 0), loop.start
        self._before.append(Let(self._blocks, self._block_count(count)))
        ends = (count * n for n in (self._block, self._block + 1))
        loop.start, loop.stop = (
            first + apply("floor_divide", INDEX, x, self._blocks) for x in ends
        )
        for total in dict.fromkeys(each.total for each in updates):
            self._split_total(total, [each for each in updates if each.total is total])
        for buffer in loop.scattered:
            self._split_array(buffer)
        body = [*self._first, loop, *self._last]
        outer = For(body, self._block, 0, self._blocks, True, (), self._work, saved, line=loop.line)
        return [*self._before, outer, *self._after]

    def _block_count(self, count: Expr) -> Expr:
        elements = cast(sum(product(each.shape) for each in self._loop.scattered), REAL)
        copying = apply("multiply", REAL, elements, constant(_WORK_PER_COPIED_ELEMENT, REAL))
        least = apply("maximum", REAL, copying, constant(_LEAST_WORK, REAL))
        # Copies are costly, so there is one for each core and none to spare for stealing.
        most = cpu.host_target().cores if self._loop.scattered else _MOST_BLOCKS
        wanted = apply(
            "minimum", REAL, apply("divide", REAL, self._work, least), constant(most, REAL)
        )
        return apply("maximum", INDEX, apply("minimum", INDEX, cast(wanted, INDEX), count), 1)

    def _split_total(self, total: Var, updates: list[Accumulate]) -> None:
        name, size = updates[0].name, max(_MOST_BLOCKS, cpu.host_target().cores)
        parts = self._numbers.buffer("parts", total.dtype, size)
        part = self._numbers.variable(total.stem, total.dtype)
        block = self._numbers.counter("block")
        for update in updates:
            update.total = part
        self._before.append(Allocate(parts))
        self._first.append(Let(part, neutral(name, total.dtype)))
        self._last.append(ArrayStore(Load(parts, [self._block]), part))
        self._after.append(
            For([Accumulate(total, name, Load(parts, [block]))], block, 0, self._blocks)
        )

    def _split_array(self, buffer: Buffer) -> None:
        """The first block adds to the array itself. So does each, when the loop runs again."""
        numbers, dtype, size = self._numbers, buffer.dtype, product(buffer.shape)
        # Copies don't share a line of the cache.
        copies = numbers.buffer("copies", dtype, self._blocks - 1, size + 16)
        own = Pointer(
            "own", next(numbers), dtype, buffer.shape, buffer.strides, 0, [buffer, copies]
        )
        for statement in walk(self._loop.body):
            statement.change(partial(_retargeted, buffer, own))
            if isinstance(statement, ArrayStore) and statement.element.buffer is buffer:
                statement.element = Load(own, statement.element.operands)
        at, row, block = numbers.counter("at"), self._block - 1, numbers.counter("block")
        clear = For([ArrayStore(Load(copies, [row, at]), constant(0, dtype))], at, 0, size, True)
        places = (
            ArrayDescriptor.of(buffer),
            ArrayDescriptor(Load(copies, [row, 0]), buffer.shape, buffer.strides),
        )
        direct, private = (Move(pointers={own: each}) for each in places)
        is_direct = any_of(compare("equal", self._block, 0), IS_RERUN)
        self._before.append(Allocate(copies))
        self._first.append(If(is_direct, [direct], [clear, private]))
        at, whole = numbers.counter("at"), numbers.flattened(buffer)
        total = apply("add", dtype, Load(whole, [at]), Load(copies, [block, at]))
        merge = For([ArrayStore(Load(whole, [at]), total)], at, 0, size, True, line=self._loop.line)
        merge.work = work_of(merge)
        self._after.append(For([merge], block, 0, self._blocks - 1))


def _retargeted(old: Buffer, new: Buffer, expr: Expr) -> Expr:
    def rule(node: TypedExpr) -> Expr | None:
        return Load(new, node.operands) if isinstance(node, Load) and node.buffer is old else None

    return rewrite(expr, rule)
