"""Atomic updates that may come in any order."""

from __future__ import annotations

import pymbolic.primitives as p

from polyfuse.analysis.accesses import Access
from polyfuse.ir.expressions import BITWISE, Expr, free_names, identical, name_of, operands, rewrite
from polyfuse.ir.nest import Nest


def commuting_kind(nest: Nest, access: Access) -> str | None:
    """What an atomic update does to its target, if updates of that kind commute.

    Being atomic only keeps two updates apart. Their order still shows in `h = 2*h + i`.
    """
    statement, target = access.statement, access.statement.target
    if not statement.atomic or not identical(access.node, target):
        return None
    if access.accumulates:
        return access.accumulates
    if access.array in free_names(statement.guards):
        return None
    operation, terms = _operation(statement.value), _terms(statement.value)
    others = [term for term in terms if not identical(term, target)]
    if operation and len(others) == len(terms) - 1 and access.array not in free_names(others):
        return operation
    # Such as `min(h + 1, 255)`: every instance applies the same function.
    rest = rewrite(statement.value, lambda node: 0 if identical(node, target) else None)
    is_uniform = free_names(rest).isdisjoint(nest.written.union(statement.loops))
    return f"statement {statement.id}" if is_uniform else None


def _operation(value: Expr) -> str | None:
    """Those that commute, but that no reduction has."""
    if isinstance(value, p.Call) and name_of(value) in ("fmax", "fmin"):
        return name_of(value)
    return type(value).__name__ if isinstance(value, BITWISE) else None


def _terms(value: Expr) -> list[Expr]:
    operation = _operation(value)
    if operation is None:
        return [value]
    nested = (_terms(x) if _operation(x) == operation else [x] for x in operands(value))
    return [term for terms in nested for term in terms]
