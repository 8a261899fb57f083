"""Choosing the loops that may be shared among the cores. Each run decides whether that pays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from polyfuse.imperative.ir.buffers import Buffer, Input, origins
from polyfuse.imperative.ir.expressions import (
    INDEX,
    REAL,
    Expr,
    Load,
    Var,
    apply,
    cast,
    constant,
    example_of,
    loads_of,
    substitute,
    value_of,
    variables_of,
)
from polyfuse.imperative.ir.statements import (
    Accumulate,
    Allocate,
    Block,
    Check,
    For,
    Launch,
    Let,
    Loop,
    Statement,
    Store,
    walk,
)
from polyfuse.imperative.passes.dependences import private_to
from polyfuse.imperative.passes.inlining import cost_of
from polyfuse.imperative.passes.raising import axes_of
from polyfuse.imperative.passes.scalarization import neutral

_UNKNOWN_TRIPS = 16
_LEAST_WORK = 8192
"""Fewer operations than this never pay for another thread."""
_FEWEST_TRIPS = 4
_MOST_BLOCKS = 64


def _times(count: Expr, work: Expr) -> Expr:
    return apply("multiply", REAL, cast(apply("maximum", INDEX, count, 0), REAL), work)


def work_of(statement: Statement, middles: Mapping[Var, Expr | None] | None = None) -> Expr:
    """About how many operations it takes, in terms of what is known before it starts.

    `middles` has a typical value, or None, for each variable that is set on the way to it.
    """
    known = dict(middles or {})

    def typical(expr: Expr) -> Expr | None:
        used = {each: known[each] for each in variables_of(expr) if each in known}
        return None if None in used.values() or loads_of(expr) else substitute(expr, used)  # type: ignore[arg-type]

    own = sum(1 + cost_of(each) for each in statement.expressions)
    work = constant(0 if isinstance(statement, Loop) else own, REAL)
    counts = [axis.extent for axis in axes_of(statement)]
    if isinstance(statement, For):
        counts = [statement.stop - statement.start]
        known[statement.counter] = typical(
            apply("floor_divide", INDEX, statement.start + statement.stop, 2)
        )
    elif isinstance(statement, Loop):
        counts = [_UNKNOWN_TRIPS]
    inside = [each for block in statement.blocks for each in block]
    known |= {x: None for each in walk(inside) for x in each.assigned}
    for each in inside:
        work = apply("add", REAL, work, work_of(each, known))
    for count in map(typical, counts):
        work = _times(_UNKNOWN_TRIPS if count is None else count, work)
    return work


def share_loops(
    block: Block, numbers: Iterator[int], middles: Mapping[Var, Expr] | None = None
) -> None:
    """`middles` has a typical value for the counter of each loop around the block."""
    middles = middles or {}
    for statement in list(block):
        if isinstance(statement, For) and _is_worth_sharing(statement, middles):
            position = block.index(statement)
            block[position : position + 1] = _shared(statement, numbers)
            continue
        inside = dict(middles)
        if isinstance(statement, For):
            middle = apply("floor_divide", INDEX, statement.start + statement.stop, 2)
            inside[statement.counter] = substitute(middle, middles)
        for inner in statement.blocks:
            share_loops(inner, numbers, inside)


def _is_worth_sharing(loop: For, middles: Mapping[Var, Expr]) -> bool:
    count = loop.stop - loop.start
    if not loop.is_independent or (isinstance(count, int) and count < _FEWEST_TRIPS):
        return False
    inside = list(walk(loop.body))
    if any(isinstance(each, Launch) for each in inside):
        return False
    if any(isinstance(each, Check) for each in inside):
        # After an exception, the caller's arrays must be as Python would have left them.
        written = (x for each in inside if each.target for x in origins(each.target.buffer))
        if any(isinstance(each, Input) for each in written):
            return False
    work = work_of(loop)
    example = example_of(substitute(work, middles))
    if value_of(work) is not None or len(middles) > 1:
        # Deep in a nest, even asking costs too much, unless the present call shows otherwise.
        return (example or 0) >= _LEAST_WORK
    return True


def _shared(loop: For, numbers: Iterator[int]) -> Block:
    """Totals get a part for each of a number of blocks that doesn't depend on the threads."""
    own, work = private_to(loop), work_of(loop)
    updates = [x for x in walk(loop.body) if isinstance(x, Accumulate) and x.total not in own]
    if not updates:
        loop.work = work
        return [loop]

    def variable(stem: str, dtype: object = INDEX) -> Var:
        return Var(stem, next(numbers), dtype, None)  # type: ignore[arg-type]

    count, first = apply("maximum", INDEX, loop.stop - loop.start, 0), loop.start
    wanted = apply(
        "minimum",
        REAL,
        apply("divide", REAL, work, constant(_LEAST_WORK, REAL)),
        constant(_MOST_BLOCKS, REAL),
    )
    blocks, number = variable("blocks"), variable("block")
    before: Block = [
        Let(blocks, apply("maximum", INDEX, apply("minimum", INDEX, cast(wanted, INDEX), count), 1))
    ]
    loop.start, loop.stop = (
        first + apply("floor_divide", INDEX, count * n, blocks) for n in (number, number + 1)
    )
    outer, after = For([loop], number, 0, blocks, True, work), For([], variable("block"), 0, blocks)
    for total, name in {each.total: each.name for each in updates}.items():
        parts = Buffer("parts", next(numbers), total.dtype, (_MOST_BLOCKS,), (1,))
        part = variable(total.stem, total.dtype)
        for update in (each for each in updates if each.total is total):
            update.total = part
        before.append(Allocate(parts))
        outer.body[:] = [
            Let(part, neutral(name, total.dtype)),
            *outer.body,
            Store(Load(parts, [number]), part),
        ]
        after.body.append(Accumulate(total, name, Load(parts, [after.counter])))
    outer.line = loop.line
    return [*before, outer, after]
