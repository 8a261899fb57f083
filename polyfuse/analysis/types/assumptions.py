"""What a proof takes for granted of types that are not known yet, and the check once they are.

An assumption is a tag on a variable. So it is part of the kernel's fingerprint, and stays with the
variable through later steps, renaming and fusion.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from polyfuse.analysis.accesses import Model
from polyfuse.analysis.types.inference import Types, models_of
from polyfuse.analysis.types.places import negates_exactly
from polyfuse.analysis.types.promotion import Type
from polyfuse.analysis.violations import abbreviated
from polyfuse.errors import ArgumentError
from polyfuse.ir.dtypes import is_inexact
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Nest
from polyfuse.ir.ordering import hoisted
from polyfuse.ir.statements import Statement
from polyfuse.ir.type_tags import (
    ANY_ORDER,
    EXACT_STORES,
    FLOATING,
    NOT_FLOAT16,
    SIGNED,
    WIDE,
    Assumes,
    CallTypes,
)
from polyfuse.ir.variables import declared_dtype, with_variable_tags

_OF_OPERANDS: dict[str, tuple[Callable[[Type], bool], str]] = {
    WIDE[32]: (
        lambda type_: not type_.is_integer or type_.dtype.itemsize >= 4,
        "arithmetic on it may wrap around, except in a subscript",
    ),
    WIDE[64]: (
        lambda type_: not type_.is_integer or type_.dtype == np.int64,
        "arithmetic on it may wrap around, except in a subscript",
    ),
    FLOATING: (lambda type_: type_.dtype.kind == "f", "it can't be rescaled"),
    SIGNED: (negates_exactly, "its negative may wrap around, except in a subtraction"),
}

NO_IDENTITY = "`or` and `and` would make it 0 or 1 even where no update runs"
_collected: ContextVar[set[tuple[str, str]] | None] = ContextVar("assumptions", default=None)


@contextmanager
def collecting() -> Iterator[set[tuple[str, str]]]:
    """Gather the variables and conditions that are assumed during one step."""
    token = _collected.set(found := set[tuple[str, str]]())
    try:
        yield found
    finally:
        _collected.reset(token)


def assume(name: str, condition: str) -> None:
    if (found := _collected.get()) is not None:
        found.add((name, condition))


def assume_any_order(nest: Nest, name: str) -> None:
    """Note that the terms of a total were reordered, unless no later type can forbid that."""
    variable = nest.variables.get(name)
    if variable is None:
        return
    model = Model.of(nest)
    dtype = declared_dtype(variable) or declared_dtype(nest.arrays[models_of(nest, name)[-1]])
    if dtype is not None and is_inexact(dtype):
        return
    if nest.kernel.tags_of_type(CallTypes):
        # It is scheduled for a call, so only the types of scalars may change.
        is_settled = dtype is None
    else:
        values = (statement.value for statement in _stores(nest, name))
        is_settled = dtype is not None and all(map(model.known_types.if_known, values))
    updates = (s for s in _stores(nest, name) if s.accumulation)
    if not is_settled and all(model.accesses(update)[-1].accumulates for update in updates):
        assume(name, ANY_ORDER)


def recorded(before: Kernel, after: Kernel, found: Iterable[tuple[str, str]], step: str) -> Kernel:
    """`after` with a step's assumptions, and with those on the variables that it removed."""
    wanted = [(name, Assumes(condition, step)) for name, condition in sorted(found)]
    wanted += _assumptions(before.nest)
    variables = after.nest.variables
    added: dict[str, set[Assumes]] = {}
    for name, tag in wanted:
        for heir in _heirs(before.nest, name, tag, variables):
            if tag not in variables[heir].tags:
                added.setdefault(heir, set()).add(tag)
    return after.with_entry(with_variable_tags(after.entry, added)) if added else after


def _heirs(nest: Nest, name: str, tag: Assumes, kept: Collection[str]) -> set[str]:
    """The variable or, if it is gone, those whose types its own followed from."""

    def sources(name: str) -> list[str]:
        if name in kept or name not in nest.arrays or declared_dtype(nest.arrays[name]) is not None:
            return []
        writers = nest.writers(name) if tag.condition in _OF_OPERANDS else []
        return [*models_of(nest, name), *(read for writer in writers for read in writer.reads)]

    return {heir for heir in hoisted([name], sources) if heir in kept}


def _assumptions(nest: Nest) -> list[tuple[str, Assumes]]:
    return [
        (name, tag)
        for name, variable in nest.variables.items()
        for tag in sorted(variable.tags_of_type(Assumes), key=lambda tag: tag.condition)
    ]


def require_assumptions(nest: Nest, types: Types | None = None) -> None:
    """Check them against the types of a call, or else against those that the kernel declares."""
    for name, tag in _assumptions(nest):
        types = types or Model.of(nest).likely_types
        if name in types.variables and (problem := _problem(nest, types, name, tag.condition)):
            raise ArgumentError(
                f"{name!r} is {types.storage(name)}, so {problem}. The step {tag.step} came "
                "before that was known, and does not keep the result. Use other types, or declare "
                "them with pf.add_dtypes before that step."
            )


def _problem(nest: Nest, types: Types, name: str, condition: str) -> str | None:
    if condition in _OF_OPERANDS:
        holds, problem = _OF_OPERANDS[condition]
        return None if holds(types.variables[name]) else problem
    if condition == NOT_FLOAT16:
        is_short = types.storage(name) == np.float16
        return "its range is too small for a partial sum" if is_short else None
    for statement in _stores(nest, name):
        value = types.if_known(statement.value)
        if value is None:
            continue
        if condition == EXACT_STORES:
            if statement.writes == name and value.dtype != types.storage(name):
                return f"`{abbreviated(statement)}` converts its {value.dtype} value"
        elif types.lacks_identity(statement):
            return NO_IDENTITY
        elif statement.accumulation and not types.can_reassociate(statement):
            return f"it is truncated after each of its {value.dtype} terms, whose order matters"
    return None


def _stores(nest: Nest, name: str) -> Iterator[Statement]:
    """The statements that write a variable, or a buffer or partial total that stands in for it."""
    return (s for s in nest.statements if s.writes and name in models_of(nest, s.writes))
