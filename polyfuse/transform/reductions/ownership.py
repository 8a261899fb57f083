"""`partition_scatter`: each of several owners adds only to its own blocks of an array."""

from __future__ import annotations

import pymbolic.primitives as p

from polyfuse.analysis.accesses import Model
from polyfuse.analysis.dataflow import sources
from polyfuse.errors import TransformError
from polyfuse.ir import regions
from polyfuse.ir.conversions import as_index
from polyfuse.ir.draft import Draft, Item
from polyfuse.ir.expressions import Expr, free_names, indices
from polyfuse.ir.instructions import as_predicates, sorted_predicates
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Loop, Nest
from polyfuse.ir.statements import Statement
from polyfuse.transform.core import transform
from polyfuse.transform.reductions.realization import realized
from polyfuse.transform.reductions.scatter import scattered_arrays
from polyfuse.transform.selection import one_iname, positive, sequential_loop


@transform
def partition_scatter(kernel: Kernel, iname: str, owners: int, block: int = 1024) -> Kernel:
    """Run a loop that scatters sums once for each owner, who adds only to the rows that it owns.

    Blocks of rows go to the owners in turn. They can then run in parallel, with no copies and no
    atomics, and each element gets its terms in the written order. All owners read all indices.

    >>> from polyfuse import make_kernel
    >>> print(partition_scatter(make_kernel("{[i]: 0<=i<n}", "h[ix[i]] += w[i]"), "i", 4))
    for i_owner in range(4):
        for i in range(n):
            if (index(ix[i]) // 1024) % 4 == i_owner: h[ix[i]] = h[ix[i]] + w[i]
    """
    iname, owners = one_iname(kernel, iname), positive("The number of owners", owners)
    block = positive("The length of a block", block)
    kernel = realized(kernel, sequential_loop(kernel.nest, iname).instructions)
    nest, draft = kernel.nest, Draft(kernel)
    loop = sequential_loop(nest, iname)
    if reason := why_not_partitioned(nest, loop):
        raise TransformError(reason)
    owner, names = draft.fresh_name(f"{iname}_owner"), scattered_arrays(nest, loop)
    draft.loop_order.insert(draft.loop_order.index(iname), owner)
    tests: dict[str, Expr] = {}
    for update in (statement for statement in loop.statements if statement.writes in names):
        turn = p.Remainder(p.FloorDiv(as_index(indices(update.target)[0]), block), owners)
        test = p.Comparison(turn, "==", p.Variable(owner))
        tests |= {each.id: test for each in (update, *_sums_for(nest, loop, update))}

    def guarded(item: Item) -> Item:
        return item.copy(predicates=as_predicates([*sorted_predicates(item.insn), tests[item.id]]))

    each_owner = regions.between(0, p.Variable(owner), owners)
    draft.update(guarded, tests)
    draft.update(lambda item: item.inside([owner], each_owner), loop.instructions)
    return draft.build()


def why_not_partitioned(nest: Nest, loop: Loop) -> str | None:
    """Each update runs for exactly one owner. The rest of the loop must bear to run for all."""
    if not (names := scattered_arrays(nest, loop)):
        return f"Loop {loop.iname} has no array that it only accumulates into at indices from data."
    inside = set(loop.statements)
    for name in dict.fromkeys(s.writes or "" for s in loop.statements if s.writes not in names):
        if name not in nest.temporaries or not inside.issuperset(nest.users[name]):
            return f"Loop {loop.iname} also writes {name!r}, which each owner would do again."
        if _is_carried(Model.of(nest), loop, name):
            return f"Loop {loop.iname} may carry {name!r} from one iteration to the next."
    return None


def _is_carried(model: Model, loop: Loop, name: str) -> bool:
    depth = len(loop.outer) + 1
    return any(
        write is None or not pairs.is_subset(regions.in_one_iteration(pairs, depth))
        for read in model.reads(name)
        for write, pairs in sources(model, read).last
        if not pairs.is_empty()
    )


def _sums_for(nest: Nest, loop: Loop, update: Statement) -> list[Statement]:
    """The reductions that only make this update's term, and so can be left to its owner."""
    if not loop.written.isdisjoint(free_names(indices(update.target)[0])):
        return []
    users = (nest.users[name] for name in update.reads & nest.accumulators.keys())
    return [
        each[1]
        for each in users
        if len(each) == 3
        and each[2] is update
        and each[1].loops[: len(update.loops)] == update.loops
        if each[1].guards == update.guards and each[1].region.is_subset(update.region)
    ]
