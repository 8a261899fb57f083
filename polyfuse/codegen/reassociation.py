"""Refusing partial totals that the types of a call make wrong.

The checker keeps an integer total of fractions in order, but only where it knows the types.
"""

from __future__ import annotations

from polyfuse.analysis.types import Types
from polyfuse.errors import ArgumentError
from polyfuse.kernel.expressions import identical
from polyfuse.kernel.nest import Nest
from polyfuse.kernel.statements import Statement
from polyfuse.kernel.type_tags import TypedLike


def require_exact_partial_totals(nest: Nest, types: Types) -> None:
    for update in nest.statements:
        whole = _whole_total(nest, update)
        if whole is None or update.accumulation is None:
            continue
        total, term = types.variables[whole], types.of(update.accumulation.contribution)
        if total.is_integer and term is not None and term.kind == "f":
            raise ArgumentError(
                f"{whole!r} is {total.dtype}, so it is truncated after each of its {term.dtype} "
                "terms, but this schedule collects them in partial totals. Make it a float, or "
                "cast the terms, as in int64(...)."
            )


def _whole_total(nest: Nest, update: Statement) -> str | None:
    """The variable for which a sum or a product collects some terms apart, if it does."""
    operation = update.accumulation.operation if update.accumulation else None
    if operation is None or operation.name not in ("sum", "product"):
        return None
    part = update.writes or ""
    starts_afresh = any(
        user.writes == part and identical(user.value, operation.start) for user in nest.users[part]
    )
    models = (tag.name for tag in nest.arrays[part].tags_of_type(TypedLike) if starts_afresh)
    for whole in models:
        if any(user.writes == whole and user.accumulation for user in nest.users.get(whole, ())):
            return whole
    return None
