"""How loops step through memory: which one is best innermost, and which two are one run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from polyfuse.imperative.ir.buffers import Numbering, rough_size
from polyfuse.imperative.ir.expressions import (
    INDEX,
    Axis,
    Expr,
    Load,
    TypedExpr,
    Var,
    apply,
    example_of,
    loads_of,
    product,
    rewrite,
    substitute,
    variables_of,
)

_SHORT, _LONG = 4, 64
_CONTIGUOUS_TILE = 512
_STRIDED_TILE = 8
"""Enough recurrences to hide each other's latency, and few enough for one set of the cache."""


def _stride(element: Load, axis: Axis) -> int:
    counter = axis.counter
    if counter not in element.variables:
        return 0
    if any(counter in load.variables for load in loads_of(*element.operands)):
        return 1 << 20
    step = _step(element, counter)
    return rough_size(step) if counter not in variables_of(step) else 1 << 20


def _step(element: Load, counter: Var) -> Expr:
    address = element.buffer.address(element.operands)
    return substitute(address, {counter: counter + 1}) - address


def innermost_cost(axis: Axis, elements: Iterable[Load]) -> tuple[int, int]:
    """The accesses that can't be vectors, and then how far apart they all are."""
    strides = [_stride(each, axis) for each in elements]
    is_short = (example_of(axis.extent) or _SHORT + 1) <= _SHORT
    return sum(stride > 1 for stride in strides) + is_short * len(strides) // 2, sum(strides)


def tile_length(axis: Axis, elements: Iterable[Load]) -> int:
    """How many recurrences along this axis to run side by side."""
    return _STRIDED_TILE if innermost_cost(axis, elements)[0] else _CONTIGUOUS_TILE


def in_memory_order(axes: Sequence[Axis], elements: Iterable[Load]) -> list[Axis]:
    if len(axes) < 2:
        return list(axes)
    last = min(reversed(axes), key=lambda axis: innermost_cost(axis, elements))
    others = [axis for axis in axes if axis is not last]
    return [*sorted(others, key=lambda axis: -innermost_cost(axis, elements)[1]), last]


def collapsed(
    axes: list[Axis], exprs: Sequence[Expr], numbers: Numbering
) -> tuple[list[Axis], dict[Var, Expr]]:
    """The axes with the last ones joined where rows are short and lie end to end in all arrays.

    The old counters' values give the right addresses, by indices that pass the end of a row.
    """
    first = len(axes) - 1
    while first > 0 and _is_one_run(axes[first - 1], axes[first], exprs):
        first -= 1
    if first == len(axes) - 1 or (example_of(axes[-1].extent) or _LONG) >= _LONG:
        return axes, {}
    counter = numbers.counter(axes[-1].counter.stem)
    length = product([apply("maximum", INDEX, axis.extent, 0) for axis in axes[first:]])
    values: dict[Var, Expr] = {axis.counter: 0 for axis in axes[first:]}
    return [*axes[:first], Axis(counter, length)], values | {axes[-1].counter: counter}


def _is_one_run(rows: Axis, columns: Axis, exprs: Sequence[Expr]) -> bool:
    counters = {rows.counter, columns.counter}

    def without_runs(node: TypedExpr) -> Expr | None:
        if not isinstance(node, Load) or loads_of(*node.operands):
            return None
        down, along = _step(node, rows.counter), _step(node, columns.counter)
        is_run = down == along * columns.extent and counters.isdisjoint(variables_of(down, along))
        # With one name for all, `where(c, a[i, j], b[i, j])` would fold, and lose its condition.
        return Var(node.key, 0, node.dtype, None) if is_run else None

    rest = (rewrite(expr, without_runs) for expr in exprs)
    return counters.isdisjoint(variables_of(columns.extent, *rest))
