"""Bounds checks that one test before a loop can make for all of its iterations."""

from __future__ import annotations

from polyfuse.analysis import bounds
from polyfuse.codegen import ranges
from polyfuse.codegen.module import Module
from polyfuse.codegen.ranges import Range
from polyfuse.codegen.scope import Scope
from polyfuse.ir import regions
from polyfuse.ir.expressions import indices, name_of
from polyfuse.ir.nest import Loop
from polyfuse.ir.regions import Region


def all_inside(module: Module, loop: Loop, span: Range, scope: Scope) -> Region | None:
    """A condition, known before the loop, that settles some of its checks. None if none does.

    Over the row `lo <= j < hi` of a sparse matrix, that for `val[j]` is `0 <= lo and hi <= len`.
    """
    if not module.signature.check_bounds or any(s.barrier for s in loop.statements):
        return None
    nest, running = module.nest, scope.context.intersect(span.region)
    unsettled, wanted = ranges.set_inside(loop) - {loop.iname}, []
    for statement in loop.statements:
        for reference, axes in module.bounds.checked(statement).items():
            shape = bounds.extents(reference, module.array(name_of(reference)).shape)
            for axis in sorted(axes):
                holds = bounds.known_inside(indices(reference)[axis], shape[axis], nest.integers)
                if holds is not None and unsettled.isdisjoint(regions.names_in(holds)):
                    wanted.append(holds)
    safe = regions.EVERYWHERE
    for holds in wanted:
        outside = running.subtract(holds).subtract(module.bounds.refused)
        both = safe.subtract(regions.without(outside, [loop.iname]))
        # An access that only its own condition keeps in range would fail the test every time.
        if not both.is_disjoint(regions.without(running, [loop.iname])):
            safe = both.coalesce()
    safe = safe.gist(regions.without(running, [loop.iname]))
    return None if scope.context.is_subset(safe) else safe
