"""Array statements and reductions become loops over scalars, with the closest axis innermost."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from polyfuse.imperative.ir.buffers import Numbering
from polyfuse.imperative.ir.expressions import (
    INDEX,
    REAL,
    Axis,
    Expr,
    Load,
    Reduce,
    TypedExpr,
    Var,
    applies,
    apply,
    cast,
    neutral,
    rewrite,
    strips,
    substitute,
)
from polyfuse.imperative.ir.statements import (
    Accumulate,
    Allocate,
    ArrayStore,
    Block,
    For,
    Let,
    StructuredStatement,
)
from polyfuse.imperative.passes.strides import collapsed, in_memory_order, innermost_cost

_COLUMNS = 256
"""The totals of so many columns stay in the first cache while the rows go by."""
_ROWS_AT_ONCE = 4


def scalarize(block: Block, numbers: Numbering) -> None:
    result: Block = []
    for statement in block:
        for inner in statement.blocks:
            scalarize(inner, numbers)
        _Nest(statement, numbers).add_to(result)
    block[:] = result


def _outermost_totals(expr: Expr) -> list[Reduce]:
    found: list[Reduce] = []

    def note(node: TypedExpr) -> Expr | None:
        found.extend([node] if isinstance(node, Reduce) else ())
        return node if isinstance(node, Reduce | Var) else None

    rewrite(expr, note)
    return found


class _Nest:
    def __init__(self, statement: StructuredStatement, numbers: Numbering) -> None:
        self._statement, self._numbers = statement, numbers

    def _add(self, block: Block, statement: Any) -> Any:
        statement.line = self._statement.line
        block.append(statement)
        return statement

    def _enter(self, block: Block, axes: Sequence[Axis], *, is_independent: bool = True) -> Block:
        for counter, extent in axes:
            block = self._add(block, For([], counter, 0, extent, is_independent)).body
        return block

    def add_to(self, block: Block) -> None:
        statement = self._statement
        if isinstance(statement, ArrayStore) and statement.axes:
            axes = in_memory_order(statement.axes, statement.elements)
            statement.axes = ()
            totals = _outermost_totals(statement.value)
            if totals and (column := _column_axis(axes, totals)):
                others = [axis for axis in axes if axis is not column]
                return self._by_columns(self._enter(block, others), column, totals)
            if not totals:
                axes, values = collapsed(axes, (statement.element, statement.value), self._numbers)
                statement.change(partial(substitute, values=values))
            block = self._enter(block, axes)
        statement.change(lambda expr: self._without_totals(block, expr))
        return block.append(statement)

    def _without_totals(self, block: Block, expr: Expr) -> Expr:
        if not (totals := _outermost_totals(expr)):
            return expr
        values: dict[Expr, Expr] = {each: self._total(block, each) for each in totals}
        return rewrite(expr, values.get)

    def _total(self, block: Block, total: Reduce) -> Expr:
        # NumPy adds in pairs, which keeps a long sum of float32 accurate. Its products don't.
        is_plain = total.name == "add" and not applies(total.term, "multiply")
        dtype = REAL if is_plain and total.dtype == np.float32 else total.dtype
        result = self._numbers.variable("total", dtype)
        self._add(block, Let(result, neutral(total.name, dtype)))
        axes = in_memory_order(total.axes, total.loads)
        axes, values = collapsed(axes, [total.term], self._numbers)
        body = self._enter(block, axes)
        term = cast(self._without_totals(body, substitute(total.term, values)), dtype)
        self._add(body, Accumulate(result, total.name, term))
        return cast(result, total.dtype)

    def _by_columns(self, block: Block, column: Axis, totals: Sequence[Reduce]) -> None:
        """A strip of results at a time, whose totals grow side by side."""
        first: Expr = 0
        width = column.extent
        if not isinstance(width, int) or width > _COLUMNS:
            strip = self._numbers.variable("strip", INDEX, column.counter.interval)
            count, rest = strips(width, _COLUMNS, strip)
            block, first = self._enter(block, [Axis(strip, count)]), strip * _COLUMNS
            width = self._numbers.counter("width", _COLUMNS)
            self._add(block, Let(width, rest))
        lane = Axis(self._numbers.counter("lane", _COLUMNS - 1), width)
        shift = {column.counter: first + lane.counter}
        values: dict[Expr, Expr] = {}
        for total in totals:
            room = width if isinstance(width, int) else _COLUMNS
            buffer = self._numbers.buffer("totals", total.dtype, room)
            self._add(block, Allocate(buffer))
            values[total] = element = Load(buffer, [lane.counter])
            self._add(
                self._enter(block, [lane]), ArrayStore(element, neutral(total.name, total.dtype))
            )
            self._add_rows(block, substitute(total, shift), element, lane)  # type: ignore[arg-type]
        self._statement.change(lambda expr: substitute(rewrite(expr, values.get), shift))
        self._enter(block, [lane]).append(self._statement)

    def _add_rows(self, block: Block, total: Reduce, element: Load, lane: Axis) -> None:
        """Several rows are added for each load and store of the totals."""
        *outer, (row, count) = in_memory_order(total.axes, total.loads)
        block = self._enter(block, outer, is_independent=False)
        at_once = count if isinstance(count, int) and count <= 2 * _ROWS_AT_ONCE else _ROWS_AT_ONCE
        bundles = apply("floor_divide", INDEX, apply("maximum", INDEX, count, 0), max(at_once, 1))
        for start, stop, size in ((0, bundles, at_once), (bundles * at_once, count, 1)):
            if start != stop and size > 0:
                counter = self._numbers.variable(row.stem, INDEX, row.interval)
                body = self._enter(self._add(block, For([], counter, start, stop)).body, [lane])
                value: Expr = element
                for n in range(size):
                    term = self._without_totals(
                        body, substitute(total.term, {row: size * counter + n})
                    )
                    value = _combined(total, value, term)
                self._add(body, ArrayStore(element, value))


def _combined(total: Reduce, value: Expr, term: Any) -> Expr:
    if total.name == "add" and total.dtype.kind == "f" and applies(term, "multiply"):
        return apply("multiply_add", total.dtype, *term.operands, value)
    return apply(total.name, total.dtype, value, term)


def _column_axis(axes: Sequence[Axis], totals: Sequence[Reduce]) -> Axis | None:
    """An axis of the result that makes better vectors than those of the reductions do."""
    elements = {load for each in totals for load in each.loads}
    summed = min(innermost_cost(axis, elements)[0] for each in totals for axis in each.axes)
    column = min(reversed(axes), key=lambda axis: innermost_cost(axis, elements))
    return column if innermost_cost(column, elements)[0] < summed else None
