"""Python's `max` and `min` of floats over a loop, as totals whose terms have no order.

`max(t, x)` keeps a `t` that is NaN, and passes over an `x` that is. So does NumPy's `maximum` of
`t` and `fmax(x, -inf)`. `if x > t: t = x` is the same.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from polyfuse.imperative.ir.blocks import walk
from polyfuse.imperative.ir.expressions import (
    FALSE,
    TRUE,
    Apply,
    Expr,
    Var,
    apply,
    constant,
    rewrite,
    substitute,
    value_of,
    variables_of,
    where,
)
from polyfuse.imperative.ir.statements import Block, For, If, Let, Move, StructuredStatement
from polyfuse.imperative.passes.accumulators import is_total


class _Extremum(NamedTuple):
    name: str
    total: Var
    term: Expr
    test: Expr
    """Whether the term takes over."""

    @property
    def update(self) -> Expr:
        dtype, is_max = self.total.dtype, self.name == "maximum"
        neutral = constant(-np.inf if is_max else np.inf, dtype)
        term = apply("fmax" if is_max else "fmin", dtype, self.term, neutral)
        return apply(self.name, dtype, self.total, term)


def find_extrema(body: Block) -> None:
    for loop in [each for each in walk(body) if isinstance(each, For)]:
        for position in range(len(loop.body)):
            for target in list(getattr(_as_move(loop.body, position), "values", ())):
                _reorder(body, loop, position, target)


def _reorder(body: Block, loop: For, position: int, target: Var) -> None:
    """Where the loop does more with the value than to pass it on, all stays as it was."""
    move, original = _as_move(loop.body, position), loop.body[position]
    if move is None or (found := _extremum(move.values[target])) is None:
        return
    values = move.values | {target: found.update}
    for name, value in move.values.items():
        if name is not target and found.total in variables_of(value):
            values[name] = _tag_update(body, original, name, value, found) or value
    loop.body[position] = Move(values, move.pointers, line=move.line, facts=move.facts)
    if not is_total(loop, found.total):
        loop.body[position] = original


def _as_move(block: Block, position: int) -> Move | None:
    """A move, or the one that does what an `if` of two moves does."""
    statement = block[position]
    if not isinstance(statement, If):
        return statement if isinstance(statement, Move) else None
    if not all(len(arm) == 1 and isinstance(arm[0], Move) for arm in statement.blocks):
        return None
    then, otherwise = statement.then[0], statement.otherwise[0]
    assert isinstance(then, Move) and isinstance(otherwise, Move)
    loaded: dict[Expr, Expr] = {}
    for each in block[:position]:
        loaded = loaded | {each.value: each.variable} if isinstance(each, Let) else {}
    test = rewrite(statement.condition, loaded.get)
    values = {
        name: where(test, *(rewrite(arm.values[name], loaded.get) for arm in (then, otherwise)))
        for name in then.values.keys() & otherwise.values.keys()
    }
    move = Move(dict(sorted(values.items(), key=lambda item: item[0].number)))
    move.line, move.facts = statement.line, statement.facts
    is_whole = len(values) == len(then.values) == len(otherwise.values) and not then.pointers
    return move if is_whole and move.loads <= statement.loads else None


def _extremum(value: Expr) -> _Extremum | None:
    if not isinstance(value, Apply) or value.name != "where" or value.dtype.kind != "f":
        return None
    test, term, total = value.operands
    if not isinstance(total, Var) or total in variables_of(term) or not isinstance(test, Apply):
        return None
    if test.name not in ("greater", "less") or {*test.operands} != {term, total}:
        return None
    is_max = (test.name == "greater") == (test.operands[0] == term)
    return _Extremum("maximum" if is_max else "minimum", total, term, test)


def _tag_update(
    body: Block, update: StructuredStatement, tag: Var, value: Expr, found: _Extremum
) -> Expr | None:
    """A total that starts as a Python float has its terms' type once any of them beats that start.

    So the tag that says which type it has need not read the total.
    """
    earlier = list(variables_of(value) - variables_of(found.test))
    if len(earlier) != 1 or tag.stem != "type" or tag.interval != (0, 1):
        return None
    taken, passed = (rewrite(value, {found.test: x}.get) for x in (TRUE, FALSE))
    cases = [substitute(x, {earlier[0]: n}) for x in (taken, passed) for n in (0, 1)]
    start = _sole_start(body, found.total, update)
    if cases != [1, 1, 0, 1] or start is None or _sole_start(body, earlier[0], update) != 0:
        return None
    beats = substitute(found.test, {found.total: start})
    return apply("maximum", tag.dtype, earlier[0], where(beats, 1, 0))


def _sole_start(body: Block, variable: Var, update: StructuredStatement) -> Expr | None:
    """The constant that is, besides the update, the only source of a variable's values."""
    seen, pending, sources = {variable}, [variable], list[Expr]()
    own = set(walk([update]))
    while pending:
        name = pending.pop()
        for statement in (each for each in walk(body) if name in each.assigned and each not in own):
            if not isinstance(statement, Move):
                return None
            if isinstance(value := statement.values[name], Var):
                pending += {value} - seen
                seen.add(value)
            else:
                sources.append(value)
    return sources[0] if len(sources) == 1 and value_of(sources[0]) is not None else None
