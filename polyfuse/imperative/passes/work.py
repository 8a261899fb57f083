"""Estimates of how many operations a statement takes, as expressions for run time."""

from __future__ import annotations

from collections.abc import Mapping

from polyfuse.imperative.ir.blocks import expressions_in, walk
from polyfuse.imperative.ir.expressions import (
    INDEX,
    REAL,
    Apply,
    Expr,
    Var,
    apply,
    cast,
    constant,
    dtype_of,
    loads_of,
    substitute,
    variables_of,
)
from polyfuse.imperative.ir.expressions import walk as walk_expression
from polyfuse.imperative.ir.statements import Block, EndlessLoop, For, StructuredStatement
from polyfuse.tracing.operations import COSTLY

_UNKNOWN_TRIPS = 16
_COSTS = {"cast": 0, "divide": 6, "sqrt": 6, "floor_divide": 12, "remainder": 12}
_COSTLY = 40


def cost_of(expr: Expr) -> int:
    """In additions. Of a reduction, it is that of one term."""

    def own(node: Apply) -> int:
        if node.name == "absolute" and dtype_of(node.operands[0]).kind == "c":
            return _COSTS["divide"] + _COSTS["sqrt"] + 4
        cost = _COSTLY if node.name.removeprefix("math.") in COSTLY else _COSTS.get(node.name, 1)
        return 4 * cost if node.dtype.kind == "c" else cost

    return sum(own(node) for node in walk_expression(expr) if isinstance(node, Apply))


def cost_of_block(block: Block) -> int:
    """Of one run of each statement."""
    return sum(map(cost_of, expressions_in(block)))


def _middle(loop: For) -> Expr:
    return apply("floor_divide", INDEX, loop.start + loop.stop, 2)


def _times(count: Expr, work: Expr) -> Expr:
    return apply("multiply", REAL, cast(apply("maximum", INDEX, count, 0), REAL), work)


def middle_of(statement: StructuredStatement, middles: Mapping[Var, Expr]) -> dict[Var, Expr]:
    """A typical value of its counter, if it has one."""
    if not isinstance(statement, For):
        return {}
    return {statement.counter: substitute(_middle(statement), middles)}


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
    counts = [axis.extent for axis in statement.all_axes]
    if isinstance(statement, For):
        counts = [statement.trips]
        known[statement.counter] = typical(_middle(statement))
    elif isinstance(statement, EndlessLoop):
        counts = [_UNKNOWN_TRIPS]
    inside = [each for block in statement.blocks for each in block]
    known |= {x: None for each in walk(inside) for x in each.assigned}
    for each in inside:
        work = apply("add", REAL, work, work_of(each, known))
    for count in map(typical, counts):
        work = _times(_UNKNOWN_TRIPS if count is None else count, work)
    return work
