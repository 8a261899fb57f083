"""`argmax` and `argmin` over hardware loops, as plain reductions: the value, then its place."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pymbolic.primitives as p
from pytools import UniqueNameGenerator

from polyfuse.adapter import TemporaryVariable, TypeCast
from polyfuse.ir import tags
from polyfuse.ir.expressions import add, substitute
from polyfuse.ir.nest import Nest
from polyfuse.ir.reductions import OPERATIONS
from polyfuse.ir.statements import Statement


def selection_loops(nest: Nest, update: Statement) -> tuple[str, ...]:
    """The loops of an `argmax` or `argmin`, if they do nothing else and so can be run again."""
    if update.selects is None or nest.bound_variables(update):
        return ()
    outer = nest.users[update.writes or ""][0].loops
    own = update.loops[len(outer) :]
    if not own or update.loops[: len(outer)] != outer:
        return ()
    private = {axis for name in update.reads for axis in nest.private_axes.get(name, ())}
    is_alone = len(nest.paths[update][len(outer)].statements) == 2
    return own if is_alone and private.isdisjoint(map(nest.axis, own)) else ()


def with_plain_reductions(nest: Nest, fresh_name: UniqueNameGenerator) -> Nest:
    statements: list[Statement] = []
    temporaries = dict(nest.temporaries)
    pending = iter(nest.statements)
    for statement in pending:
        loops = selection_loops(nest, statement)
        if not any(tags.is_hardware(nest.tags[iname]) for iname in loops):
            statements.append(statement)
            continue
        places = {iname: fresh_name(f"{iname}_found") for iname in loops}
        temporaries |= {name: TemporaryVariable(name, np.int64, ()) for name in places.values()}
        statements += _passes(nest, statement, next(pending), places)
    if len(statements) == len(nest.statements):
        return nest
    return replace(nest, statements=tuple(statements), temporaries=temporaries)


def _passes(
    nest: Nest, index: Statement, best: Statement, places: dict[str, str]
) -> list[Statement]:
    """`index` and `best` are the two updates. Each loop's place takes a pass of its own."""
    assert best.selects is not None
    value, start = best.value.then, nest.users[index.writes or ""][0]
    takes_last, is_number = best.selects.endswith("(last)"), p.Comparison(value, "==", value)
    extreme = OPERATIONS[best.selects[3:6]].combine(best.target, value)
    guards = (*best.guards, is_number) if takes_last else best.guards
    result = [replace(best, value=extreme, guards=guards, selects=None)]

    is_best = p.Comparison(value, "==", best.target)
    guards = (
        *best.guards,
        is_best if takes_last else p.LogicalOr((is_best, p.LogicalNot(is_number))),
    )
    for iname, name in places.items():
        place, here = p.Variable(name), p.Variable(iname)
        nowhere = add(nest.bound(iname, upper=not takes_last), -1 if takes_last else 1)
        nearer = (p.Max if takes_last else p.Min)((place, TypeCast(np.dtype(np.int64), here)))
        result += [
            replace(start, id=f"{start.id}.{name}", target=place, value=nowhere),
            replace(result[0], id=f"{best.id}.{name}", target=place, value=nearer, guards=guards),
        ]
        guards += (p.Comparison(here, "==", place),)
    found = substitute(
        index.value.then, {iname: p.Variable(name) for iname, name in places.items()}
    )
    is_found = p.Comparison(place, "!=", nowhere)
    return [*result, replace(start, id=index.id, value=found, guards=(is_found,), part=None)]
