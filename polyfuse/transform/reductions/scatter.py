"""`privatize_scatter`: a copy of a histogram, or of a mesh's nodes, for each part of a loop."""

from __future__ import annotations

from collections.abc import Sequence

import pymbolic.primitives as p

from polyfuse.adapter import AtomicUpdate
from polyfuse.analysis.accesses import Model
from polyfuse.analysis.types.assumptions import assume_any_order
from polyfuse.errors import TransformError
from polyfuse.ir import regions
from polyfuse.ir.accumulators import PartialTotal
from polyfuse.ir.draft import Draft, assignment
from polyfuse.ir.expressions import Expr, add, element, free_names, indices
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Loop, Nest, reach
from polyfuse.ir.variables import has_shape, temporary_like
from polyfuse.transform.core import transform
from polyfuse.transform.reductions.partial_accumulators import exact_start
from polyfuse.transform.reductions.realization import realized
from polyfuse.transform.selection import one_iname, sequential_loop


@transform
def privatize_scatter(kernel: Kernel, iname: str) -> Kernel:
    """Give each iteration of a short loop its own copy of the arrays that it scatters sums into.

    The copies are added up afterwards, in order. After `chunk_iname`, the chunks can then run in
    parallel with no atomics, and give the same result in every run. It takes any reduction.

    >>> from polyfuse import make_kernel
    >>> knl = make_kernel("{[c,i]: 0<=c<2 and 0<=i<9}", "h[ix[c,i]] += 1")
    >>> print(privatize_scatter(knl, "c"))
    for c in range(2):
        for h_clear in range(h_shape0):
            h_copies[c, h_clear] = -0.0
        for i in range(9):
            h_copies[c, ix[c, i]] = h_copies[c, ix[c, i]] + 1
    for h_fold in range(h_shape0):
        for h_copy in range(2):
            h[h_fold] = h[h_fold] + h_copies[h_copy, h_fold]
    """
    kernel, names = _with_scatters_realized(kernel, iname)
    for name in names:
        kernel = _with_copies(kernel, sequential_loop(kernel.nest, iname), name)
    return kernel


def _with_scatters_realized(kernel: Kernel, iname: str) -> tuple[Kernel, list[str]]:
    loop = sequential_loop(kernel.nest, one_iname(kernel, iname))
    if not (names := scattered_arrays(kernel.nest, loop)):
        raise TransformError(
            f"Loop {iname} has no array that it only accumulates into at indices from data, as "
            "`h[ix[i]] += w[i]` does."
        )
    return realized(kernel, {s.instruction for s in loop.statements if s.writes in names}), names


@transform
def atomic_scatter(kernel: Kernel, iname: str) -> Kernel:
    """Make a loop's updates at indices from data atomic, so that its iterations can run at once.

    Unlike with `privatize_scatter`, the order of a sum's terms then differs from run to run.
    """
    kernel, names = _with_scatters_realized(kernel, iname)
    loop, draft = sequential_loop(kernel.nest, iname), Draft(kernel)
    for name in names:
        assume_any_order(kernel.nest, name)
    updates = {s.id: (AtomicUpdate(s.writes),) for s in loop.statements if s.writes in names}
    draft.update(lambda item: item.copy(atomicity=updates[item.id]), updates)
    return draft.build()


def scattered_arrays(nest: Nest, loop: Loop) -> list[str]:
    """Those whose every use in the loop is an update by one operation, in an order that is free."""
    model, found = Model.of(nest), []
    for name in dict.fromkeys(s.writes for s in loop.statements if s.writes):
        users = [s for s in loop.statements if s.touches(name)]
        uses = [use for s in users for use in model.accesses(s) if use.array == name]
        operations = {use.accumulates for use in uses}
        is_plain = all(type(use.node) is p.Subscript and not use.statement.atomic for use in uses)
        is_indirect = not all(use.affine for use in uses)
        if is_plain and is_indirect and len(operations) == 1 and None not in operations:
            found.append(name)
    return found


def _with_copies(kernel: Kernel, loop: Loop, name: str) -> Kernel:
    """It only regroups the terms of each element, so it needs no other proof."""
    nest, draft, own = kernel.nest, Draft(kernel), p.Variable(loop.iname)
    span = nest.span(loop.iname)
    array, updates = nest.arrays[name], [s for s in loop.statements if s.writes == name]
    if span is None:
        raise TransformError(f"Loop {loop.iname} needs a constant length. Use chunk_iname first.")
    if not has_shape(array):
        raise TransformError(f"Declare the shape of {name!r}, which its copies need.")
    assume_any_order(nest, name)
    outer, runs = loop.outer, reach(updates, nest.sizes.union(loop.outer))
    copies = draft.fresh_name(f"{name}_copies")
    sizes = regions.without(runs, outer)
    shape = (len(span), *(_needed(extent, sizes) for extent in array.shape))
    draft.temporaries[copies] = temporary_like(array, copies, shape)

    def sweep(role: str) -> tuple[list[Expr], regions.Region]:
        index = [p.Variable(draft.fresh_name(f"{name}_{role}")) for _ in array.shape]
        draft.loop_order += [each.name for each in index]
        return index, runs.intersect(regions.box(index, array.shape))

    def in_copy(index: Sequence[Expr]) -> Expr:
        return element(copies, [add(own, -span.start), *index])

    first, *others = (PartialTotal(update, in_copy(indices(update.target))) for update in updates)
    operation = first.operation
    index, region = sweep("clear")
    start = exact_start(nest, name, operation)
    region = region.intersect(regions.between(span.start, own, span.stop))
    loops = free_names(tuple(index)).union(outer, [loop.iname])
    clear = assignment(draft.fresh_id(f"clear_{copies}"), in_copy(index), start, loops, region)

    index, region = sweep("fold")
    draft.loop_order.append((copy := p.Variable(draft.fresh_name(f"{name}_copy"))).name)
    value = operation.combine(element(name, index), element(copies, [copy, *index]))
    region = region.intersect(regions.between(0, copy, len(span)))
    loops = free_names((*index, copy)).union(outer)
    fold = assignment(draft.fresh_id(f"fold_{copies}"), element(name, index), value, loops, region)

    first.in_draft(draft, loop, [clear], [fold])
    for other in others:
        other.in_draft(draft, loop)
    return draft.build()


def _needed(extent: Expr, sizes: regions.Region) -> Expr:
    """Where the loop runs only for a small array, a large one gets no large copies."""
    most = isinstance(extent, p.Variable) and regions.outer_bound(sizes, extent.name, upper=True)
    return extent if most is None or most is False else p.Min((extent, most))
