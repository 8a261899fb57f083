"""A long running total on every core: each block's total first, and then its scan from there.

The number of blocks depends only on the length, so the result doesn't vary from run to run.
"""

from __future__ import annotations

from copy import copy
from functools import partial
from typing import Any, NamedTuple

from polyfuse.imperative.ir.blocks import consists_of
from polyfuse.imperative.ir.buffers import Numbering, may_alias
from polyfuse.imperative.ir.expressions import (
    INDEX,
    Expr,
    Load,
    Var,
    apply,
    compare,
    constant,
    interval_of,
    loads_of,
    neutral,
    rewrite,
    substitute,
    variables_of,
    where,
)
from polyfuse.imperative.ir.statements import (
    Accumulate,
    Allocate,
    ArrayStore,
    Block,
    For,
    If,
    Let,
    Move,
    StructuredStatement,
)
from polyfuse.imperative.passes.accumulators import as_update
from polyfuse.imperative.passes.dependences import DependenceTest, private_to
from polyfuse.imperative.passes.work import work_of
from polyfuse.runtime.host import cpu
from polyfuse.schedule.cpu.scans import bears_regrouping

_OPERATIONS = {"add": "sum", "multiply": "product"}
_BLOCKS = 64
_LEAST_LENGTH = 1 << 17
"""A shorter scan ends before a sleeping thread has woken up."""


class _Scan(NamedTuple):
    total: Var
    name: str
    terms: Block
    """The statements that compute a term."""
    term: Expr


def in_two_passes(
    loop: For, outside: frozenset[Any], dependences: DependenceTest, numbers: Numbering
) -> Block | None:
    """None unless a running total is all that joins the iterations."""
    flags = [each for each in loop.body if _raises_a_flag(each)]
    rest = copy(loop)
    rest.body = [each for each in loop.body if each not in flags]
    is_plain = bool(rest.body) and consists_of(rest.body, Let | ArrayStore | Move)
    is_short = interval_of(loop.trips)[1] < _LEAST_LENGTH
    if not is_plain or loop.is_independent or is_short or cpu.host_target().cores < 2:
        return None
    carried, start = (rest, []) if isinstance(rest.body[-1], Move) else _in_a_scalar(rest, numbers)
    if (scan := _scan_of(carried)) is None:
        return None
    if not dependences.is_independent(carried, outside - {scan.total}):
        return None
    is_long = compare("greater_equal", loop.trips, _LEAST_LENGTH)
    passes = _Passes(carried, scan, numbers).statements()
    return [If(is_long, [*start, *passes, *map(copy, flags)], [loop], line=loop.line)]


def _raises_a_flag(statement: StructuredStatement) -> bool:
    """As where a total turns from a Python float into NumPy's. To do that once is enough."""
    is_maximum = isinstance(statement, Accumulate) and statement.name == "maximum"
    return is_maximum and isinstance(statement.expressions[0], int)


def _in_a_scalar(loop: For, numbers: Numbering) -> tuple[For, Block]:
    """The loop with a phi for the `y[i-1]` of `y[i] = y[i-1] + x[i]`, and what starts the phi."""
    *lets, store = loop.body
    if not isinstance(store, ArrayStore) or not consists_of(lets, Let):
        return loop, []
    counter, element = loop.counter, store.element
    if element.variables & private_to(loop) != {counter} or loads_of(*element.operands):
        return loop, []
    previous = substitute(element, {counter: counter - 1})
    last, new = (numbers.variable("last", element.dtype) for _ in range(2))
    result = copy(loop)
    place = {"line": store.line, "facts": store.facts}
    steps = [*map(copy, lets), Let(new, store.value, **place), ArrayStore(element, new, **place)]  # type: ignore[arg-type]
    for each in steps:
        each.change(partial(rewrite, rule={previous: last}.get))
    result.body = [*steps, Move({last: new})]
    return result, [Move({last: substitute(previous, {counter: loop.start})})]


def _scan_of(loop: For) -> _Scan | None:
    *steps, last = loop.body
    if not isinstance(last, Move) or len(last.values) != 1 or last.pointers:
        return None
    ((total, value),) = last.values.items()
    # A block's own total takes its place in expressions, but not in the address of a view.
    if any(total in buffer.variables for each in loop.body for buffer in each.buffers):
        return None
    lets = {each.variable: each for each in steps if isinstance(each, Let)}
    update = lets.get(value, last) if isinstance(value, Var) else last
    name, term = as_update(update.expressions[0], total) or ("", 0)
    if not name or not bears_regrouping(_OPERATIONS.get(name, name), total.dtype):
        return None
    needed, loads, terms = set(variables_of(term)), set(loads_of(term)), list[Let]()
    for each in reversed(loop.body[: loop.body.index(update)]):
        if isinstance(each, Let) and each.variable in needed:
            terms.insert(0, each)
            needed, loads = needed | each.variables, loads | each.loads
        elif isinstance(each, Move) or (
            each.target and any(may_alias(each.target.buffer, x.buffer) for x in loads)
        ):
            return None
    needed |= Let(total, term).variables
    is_closed = total not in needed and needed & lets.keys() <= {x.variable for x in terms}
    return _Scan(total, name, [*terms], term) if is_closed else None


class _Passes:
    def __init__(self, loop: For, scan: _Scan, numbers: Numbering) -> None:
        self._loop, self._scan, self._numbers = loop, scan, numbers
        self._starts, self._ends = (
            numbers.buffer(stem, scan.total.dtype, _BLOCKS) for stem in ("starts", "ends")
        )

    def statements(self) -> Block:
        total, name, starts = self._scan.total, self._scan.name, self._starts
        block = self._numbers.counter("block", _BLOCKS)
        earlier, own = Load(starts, [block - 1]), Load(starts, [block])
        offsets = For([ArrayStore(own, apply(name, total.dtype, earlier, own))], block, 1, _BLOCKS)
        return [
            *map(Allocate, (starts, self._ends)),
            ArrayStore(Load(starts, [0]), total),
            self._totals(),
            offsets,
            self._scans(),
            Move({total: Load(self._ends, [_BLOCKS - 1])}),
        ]

    def _totals(self) -> For:
        (total, name, terms, term), block = self._scan, self._numbers.counter("block", _BLOCKS)
        part = self._numbers.variable(total.stem, total.dtype)
        # Adding 0.0 would change the sign of a sum of negative zeros.
        is_sum = name == "add" and total.dtype.kind == "f"
        start = Let(part, constant(-0.0, total.dtype) if is_sum else neutral(name, total.dtype))
        steps = self._over(block, [*map(copy, terms), Accumulate(part, name, term)])
        body = [start, steps, ArrayStore(Load(self._starts, [block + 1]), part)]
        return self._shared(For(body, block, 0, _BLOCKS - 1, True))

    def _scans(self) -> For:
        total, block = self._scan.total, self._numbers.counter("block", _BLOCKS)
        own = self._numbers.variable(total.stem, total.dtype)
        *steps, last = map(copy, self._loop.body)
        for each in (*steps, last):
            each.change(partial(substitute, values={total: own}))
        scan = self._over(block, [*steps, Move({own: last.expressions[0]})])
        body = [Move({own: Load(self._starts, [block])}), scan]
        body.append(ArrayStore(Load(self._ends, [block]), own))
        return self._shared(For(body, block, 0, _BLOCKS, True))

    def _over(self, block: Var, body: Block) -> For:
        loop = self._loop
        length = apply("floor_divide", INDEX, loop.trips, _BLOCKS)
        start = loop.start + block * length
        stop = where(compare("equal", block, _BLOCKS - 1), loop.stop, start + length)
        return For(body, loop.counter, start, stop, line=loop.line)

    def _shared(self, loop: For) -> For:
        loop.work, loop.line = work_of(self._loop), self._loop.line
        return loop
