"""Telling a sum over a loop, whose terms may use multiply-adds, from any other update."""

from __future__ import annotations

from polyfuse.analysis.accesses import Access, Model
from polyfuse.ir.expressions import identical, walk
from polyfuse.ir.nest import Nest
from polyfuse.ir.regions import IN, OUT, in_one_iteration
from polyfuse.ir.statements import Statement


def is_loop_sum(nest: Nest, update: Statement) -> bool:
    """Whether a loop adds several terms to one element, which is left alone between them.

    `c[i,j] = c[i,j] - a[i,k]*b[k,j]` is such a sum. `y[i] = y[i] + a*x[i]` is not, nor is an
    update of a value that each iteration sets afresh or reads.
    """
    accumulation = update.accumulation
    if accumulation is None or accumulation.operation.name != "sum":
        return False
    if update.writes in nest.accumulators:
        return True
    if any(identical(node, update.target) for node in walk(accumulation.contribution)):
        return False
    model = Model.of(nest)
    write = model.accesses(update)[-1]
    for depth, loop in reversed(list(enumerate(nest.paths[update]))):
        if not _follows(model, write, write, depth):
            continue
        others = (
            access
            for statement in loop.statements
            for access in model.accesses(statement)
            if access.array == write.array and access.accumulates != "sum"
        )
        return not any(
            (other.affine or identical(other.node, update.target))
            and _follows(model, other, write, depth)
            and _follows(model, write, other, depth)
            for other in others
        )
    return False


def _follows(model: Model, earlier: Access, later: Access, depth: int) -> bool:
    """Whether `later` may touch an element of `earlier` in a later iteration of this loop."""
    pairs = model.conflict(earlier, later).order_lt(IN, depth, OUT, depth)
    return not in_one_iteration(pairs, depth).is_empty()
