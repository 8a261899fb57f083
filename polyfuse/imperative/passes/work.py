"""Estimates of how many operations a statement takes, as expressions for run time."""

from __future__ import annotations

from collections.abc import Mapping

from polyfuse.imperative.ir.expressions import (
    INDEX,
    REAL,
    Expr,
    Var,
    apply,
    cast,
    constant,
    loads_of,
    substitute,
    variables_of,
)
from polyfuse.imperative.ir.statements import EndlessLoop, For, StructuredStatement, walk
from polyfuse.imperative.passes.inlining import cost_of
from polyfuse.imperative.passes.raising import axes_of

_UNKNOWN_TRIPS = 16


def _times(count: Expr, work: Expr) -> Expr:
    return apply("multiply", REAL, cast(apply("maximum", INDEX, count, 0), REAL), work)


def middle_of(statement: StructuredStatement, middles: Mapping[Var, Expr]) -> dict[Var, Expr]:
    """A typical value of its counter, if it has one."""
    if not isinstance(statement, For):
        return {}
    middle = apply("floor_divide", INDEX, statement.start + statement.stop, 2)
    return {statement.counter: substitute(middle, middles)}


def work_of(
    statement: StructuredStatement, middles: Mapping[Var, Expr | None] | None = None
) -> Expr:
    """About how many operations it takes, in terms of what is known before it starts.

    `middles` has a typical value, or None, for each variable that is set on the way to it.
    """
    known = dict(middles or {})

    def typical(expr: Expr) -> Expr | None:
        used = {each: known[each] for each in variables_of(expr) if each in known}
        return None if None in used.values() or loads_of(expr) else substitute(expr, used)  # type: ignore[arg-type]

    own = sum(1 + cost_of(each) for each in statement.expressions)
    work = constant(0 if isinstance(statement, EndlessLoop) else own, REAL)
    counts = [axis.extent for axis in axes_of(statement)]
    if isinstance(statement, For):
        counts = [statement.stop - statement.start]
        known[statement.counter] = typical(
            apply("floor_divide", INDEX, statement.start + statement.stop, 2)
        )
    elif isinstance(statement, EndlessLoop):
        counts = [_UNKNOWN_TRIPS]
    inside = [each for block in statement.blocks for each in block]
    known |= {x: None for each in walk(inside) for x in each.assigned}
    for each in inside:
        work = apply("add", REAL, work, work_of(each, known))
    for count in map(typical, counts):
        work = _times(_UNKNOWN_TRIPS if count is None else count, work)
    return work
