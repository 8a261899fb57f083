"""Accumulators that stay in registers while a loop adds to a small block of an array."""

from __future__ import annotations

from itertools import takewhile

import pymbolic.primitives as p

from polyfuse.analysis.accesses import Model
from polyfuse.ir import regions
from polyfuse.ir.accumulators import PartialTotal
from polyfuse.ir.expressions import free_names, indices, is_integer
from polyfuse.ir.nest import Loop, Nest
from polyfuse.ir.parallel.reductions import name_generator
from polyfuse.ir.statements import Statement

_MOST_ELEMENTS = 1024


def with_register_accumulators(nest: Nest) -> Nest:
    """An equivalent nest in which such blocks are updated once, after the loop.

    Before: `for k: for i (unr): for j (vec): c[i,j] += x`. After: `t = 0` for each i and j, the
    same loops with `t += x`, and `c[i,j] += t`. The compiler can't do that, since for all it
    knows the rows of `c` overlap.
    """
    for update in nest.statements:
        block = _block_loops(nest, update)
        if block and (scope := _summing_loop(nest, update, block)):
            nest = _with_accumulator(nest, update, block, scope)
    return nest


def _block_loops(nest: Nest, update: Statement) -> tuple[str, ...]:
    """The short unrolled and vector loops that pick the element of a large array."""
    if update.accumulation is None or update.atomic or update.guards or not indices(update.target):
        return ()
    picks = free_names(indices(update.target))
    inner = takewhile(lambda i: nest.tags[i] in ("unr", "vec") and i in picks, update.loops[::-1])
    block, elements = tuple(inner)[::-1], 1
    if {nest.tags[iname] for iname in block} != {"unr", "vec"}:
        return ()
    for iname in block:
        span = nest.span(iname)
        elements *= len(span) if span else _MOST_ELEMENTS + 1
    name = update.writes or ""
    # The compiler keeps a temporary in registers by itself, if all its indices are constants.
    is_small = (
        name in nest.temporaries
        and all(map(is_integer, nest.temporaries[name].shape))
        and picks <= set(block)
    )
    return () if is_small or elements > _MOST_ELEMENTS or nest.bound_variables(update) else block


def _summing_loop(nest: Nest, update: Statement, block: tuple[str, ...]) -> Loop | None:
    """The outermost loop in which the block stays the same, and nothing else touches it."""
    model, path, found = Model.of(nest), nest.paths[update], None
    write = model.accesses(update)[-1]
    if not (write.accumulates and write.exact):
        return None
    picks = free_names((indices(update.target), nest.private_index(write.array, update)))
    for depth in reversed(range(len(path) - len(block))):
        loop = path[depth]
        if nest.tags[loop.iname] or loop.iname in picks:
            break
        for access in (a for s in loop.statements for a in model.accesses(s)):
            if access.array == write.array and not (
                access.statement is update and access.accumulates
            ):
                pairs = model.conflict(write, access)
                pairs = regions.in_one_iteration(pairs, depth)
                if not pairs.is_empty():
                    return found
        found = loop
    return found


def _with_accumulator(nest: Nest, update: Statement, block: tuple[str, ...], scope: Loop) -> Nest:
    total = p.Variable(name_generator(nest)(f"{update.writes}_total"))
    partial = PartialTotal(update, total, update.loops[len(scope.outer) : -len(block)])
    start, fold = partial.start(f"{update.id}.start"), partial.fold(f"{update.id}.end")
    return partial.in_nest(nest, scope, [start], [fold])
