"""If-conversion: branches that set one element become a single store of a select."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import type_cast
from polyfuse.ir.expressions import Expr, free_names, identical
from polyfuse.ir.nest import Nest
from polyfuse.ir.statements import Statement
from polyfuse.ir.variables import declared_dtype


def with_selects(nest: Nest) -> Nest:
    """An equivalent nest with such branches joined in `vec` loops, where a masked store is slow.

    Before: `if c: y[i] = a`, `else: y[i] = b`. After: `y[i] = a if c else b`.
    """
    statements: list[Statement] = []
    for statement in nest.statements:
        while statements and (both := _joined(nest, statements[-1], statement)):
            statement = both
            statements.pop()
        statements.append(statement)
    return nest.with_statements(statements)


def _joined(nest: Nest, then: Statement, else_: Statement) -> Statement | None:
    if not then.guards or then.loops != else_.loops or "vec" not in map(nest.tags.get, then.loops):
        return None
    *outer, test = then.guards
    if not identical((then.target, *outer, p.LogicalNot(test)), (else_.target, *else_.guards)):
        return None
    dtype = declared_dtype(nest.arrays[then.writes or ""])
    # The first branch could change the test, and an accumulation must stay one.
    is_plain = then.writes not in free_names((then.guards, getattr(then.target, "index", ())))
    if not is_plain or any(s.accumulation or s.atomic for s in (then, else_)):
        return None
    if dtype is None or not then.region.is_equal(else_.region):
        return None
    # Each branch is converted as its store would have, not to the type that the two have together.
    arms = (_converted(branch.value, dtype) for branch in (then, else_))
    return replace(then, value=p.If(test, *arms), guards=tuple(outer))


def _converted(value: Expr, dtype: Any) -> Expr:
    # Loopy has no cast to bool.
    return p.Comparison(value, "!=", 0) if dtype.kind == "b" else type_cast(dtype, value)
