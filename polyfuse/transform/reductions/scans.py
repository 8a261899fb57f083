"""Scans: spelling one with a running total, and giving each block a total of its own."""

from __future__ import annotations

from collections.abc import Sequence

import pymbolic.primitives as p

from polyfuse.analysis.accesses import Access, Model
from polyfuse.analysis.types.assumptions import assume_any_order
from polyfuse.errors import TransformError
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft, Item, assignment
from polyfuse.ir.expressions import (
    Expr,
    add,
    element,
    free_names,
    identical,
    indices,
    name_of,
    rewrite,
    substitute,
    subtract,
    walk,
)
from polyfuse.ir.instructions import as_predicates
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Loop, Nest, reach
from polyfuse.ir.reductions import find_accumulation
from polyfuse.ir.regions import Region
from polyfuse.ir.statements import Statement
from polyfuse.ir.variables import temporary_like
from polyfuse.transform.core import proved, transform
from polyfuse.transform.reductions.partial_accumulators import exact_start
from polyfuse.transform.reductions.realization import realized
from polyfuse.transform.selection import one_iname, sequential_loop


@transform
def realize_scan(kernel: Kernel, iname: str) -> Kernel:
    """Keep a running total along a loop, for a sum over a prefix or for `y[i] = y[i-1] + x[i]`.

    A sum over a prefix then takes linear time. The terms keep their order. It takes any reduction.

    >>> from polyfuse import make_kernel
    >>> knl = make_kernel("{[i,j]: 0<=i<n and 0<=j<=i}", "y[i] = sum(j, x[j])")
    >>> print(realize_scan(knl, "i"))
    if 1 <= n: y_sum = 0
    for i in range(n):
        y_sum = y_sum + x[i]
        y[i] = y_sum
    """
    iname = one_iname(kernel, iname)
    sums = prefix_sums(kernel.nest, sequential_loop(kernel.nest, iname))
    result = realized(kernel, {update.instruction for update in sums})
    for name in (update.writes or "" for update in sums):
        result = _with_running_total(result, iname, name)
    for update in recurrences(result.nest, sequential_loop(result.nest, iname)):
        result = _with_carried_element(result, iname, update)
    if result is kernel:
        raise TransformError(
            f"Loop {iname} has no reduction over a prefix of terms that it leaves unchanged, and "
            "no statement like `y[i] = y[i-1] + x[i]`."
        )
    return result


def prefix_sums(nest: Nest, loop: Loop) -> list[Statement]:
    """The updates of the reductions that take one more term in each iteration."""
    changing = loop.written | {loop.iname}
    return [
        update
        for update in loop.statements
        if update.part == "update" and update.loops[-2:-1] == (loop.iname,)
        if update.accumulation and not update.guards and not nest.bound_variables(update)
        if changing.isdisjoint(free_names(update.accumulation.contribution))
        if _newest_term(update, nest.users[update.writes or ""][0].region) is not None
    ]


def _newest_term(update: Statement, runs: Region) -> Expr:
    """The `j` that iteration `i` adds to the earlier ones, if it is `i` plus a constant."""
    *_, outer, inner = update.loops
    i, j, earlier, lag = map(p.Variable, (outer, inner, "'earlier", "'lag"))
    lags = update.region.intersect(regions.compare(lag, "==", subtract(j, i)))
    most = regions.over(regions.only(lags, [lag.name]), [lag.name]).dim_max_val(0)
    if not most.is_int():
        return None
    newest = add(i, most.to_python())
    added = regions.rename(
        update.region.intersect(regions.compare(j, "==", newest)), {outer: earlier.name}
    )
    so_far = regions.without(added.intersect(regions.compare(earlier, "<=", i)), [earlier.name])
    return newest if so_far.intersect(runs).is_equal(update.region) else None


def _with_running_total(kernel: Kernel, iname: str, name: str) -> Kernel:
    """`_newest_term` has shown that each use of the total sees the same terms in the same order."""
    nest, draft = kernel.nest, Draft(kernel)
    start, update, *_ = nest.users[name]
    values = {update.loops[-1]: _newest_term(update, start.region)}
    outside = regions.without(start.region, [iname])
    ahead = assignment(start.id, start.target, start.value, start.loops[:-1], outside)
    step = substitute(update.value, values)
    region = regions.substitute(update.region, values)
    draft.surround(sequential_loop(nest, iname), [ahead])
    draft.items = [item for item in draft.items if item is ahead or item.id != start.id]
    draft.items[draft.position(update.id)] = assignment(
        update.id, update.target, step, start.loops, region
    )
    return draft.build()


def recurrences(nest: Nest, loop: Loop) -> list[Statement]:
    """The statements that combine a term with the element that they wrote one iteration ago."""
    return [
        statement
        for statement in loop.body
        if isinstance(statement, Statement) and statement.id == statement.instruction
        if not statement.guards and not statement.atomic and not nest.bound_variables(statement)
        if (previous := _previous(statement)) is not None
        if find_accumulation(previous, statement.value)
    ]


def _previous(statement: Statement) -> Expr:
    iname, index = statement.loops[-1], indices(statement.target)
    wanted = substitute(index, {iname: subtract(p.Variable(iname), 1)})
    reads = [x for x in walk(statement.value) if isinstance(x, p.Subscript)]
    own = [x for x in reads if name_of(x) == statement.writes]
    found = (x for x in own if all(subtract(a, b) == 0 for a, b in zip(indices(x), wanted)))
    return next(found, None) if iname in free_names(index) else None


def _with_carried_element(kernel: Kernel, iname: str, update: Statement) -> Kernel:
    """The checker proves a form that copies the element to the total after each store."""
    nest, draft, previous = kernel.nest, Draft(kernel), _previous(update)
    total = p.Variable(draft.fresh_name(f"{update.writes}_last"))
    draft.temporaries[total.name] = temporary_like(nest.arrays[name_of(previous)], total.name)
    first = {iname: regions.outer_bound(update.region, iname, upper=False)}
    before = element(name_of(previous), [add(substitute(x, first)) for x in indices(previous)])
    outside = regions.without(update.region, [iname])
    start = assignment(draft.fresh_id("start"), total, before, update.loops[:-1], outside)
    value = rewrite(update.value, lambda node: total if identical(node, previous) else None)
    draft.surround(sequential_loop(nest, iname), [start])
    place, keep = draft.position(update.id), draft.fresh_id("keep")

    def with_steps(*steps: tuple[str, Expr, Expr]) -> Kernel:
        items = (draft.items[place].copy(id=n, assignee=a, expression=b) for n, a, b in steps)
        return draft.build([*draft.items[:place], *items, *draft.items[place + 1 :]])

    proved(kernel, with_steps((update.id, update.target, value), (keep, total, update.target)))
    return with_steps((keep, total, value), (update.id, update.target, total))


@transform
def privatize_scan(kernel: Kernel, iname: str) -> Kernel:
    """Give each iteration of a loop over blocks a running total of its own.

    A first pass adds up the terms of each block, and a short loop turns those sums into the totals
    at which the blocks start. After `split_iname`, both passes can then run in parallel.

    >>> from polyfuse import make_kernel
    >>> text = "<> t = 0 \\n for b,i \\n t += x[b,i] \\n y[b,i] = t \\n end"
    >>> knl = make_kernel("{[b,i]: 0<=b<4 and 0<=i<9}", text)
    >>> print(privatize_scan(knl, "b"))
    t = 0
    for b_sums in range(3):
        t_part = 0
        for i_sums in range(9):
            t_part = t_part + x[b_sums, i_sums]
        t_starts[b_sums + 1] = t_part
    t_starts[0] = t
    for b_starts in range(3):
        t_starts[b_starts + 1] = t_starts[b_starts] + t_starts[b_starts + 1]
    for b in range(4):
        t_own = t_starts[b]
        for i in range(9):
            t_own = t_own + x[b, i]
            y[b, i] = t_own
        if b == 3: t = t_own
    """
    iname = one_iname(kernel, iname)
    loop = sequential_loop(kernel.nest, iname)
    if not (names := running_totals(kernel.nest, loop)):
        raise TransformError(
            f"Loop {iname} has no scalar temporary that it reads, and only accumulates terms into "
            "that don't depend on it. `realize_scan` makes one."
        )
    kernel = realized(kernel, loop.instructions)
    for name in names:
        kernel = _Passes(kernel, sequential_loop(kernel.nest, iname), name).result()
    return kernel


def running_totals(nest: Nest, loop: Loop) -> list[str]:
    """The scalars that the loop reads, and updates by one operation with terms known beforehand."""
    model, found = Model.of(nest), []
    for name in dict.fromkeys(s.writes for s in loop.statements if s.writes in nest.temporaries):
        assert name is not None
        updates = [statement for statement in loop.statements if statement.writes == name]
        operations = {model.accesses(update)[-1].accumulates for update in updates}
        is_read = any(name in s.reads and s not in updates for s in loop.statements)
        is_total = len(operations) == 1 and None not in operations and is_read
        if is_total and not nest.temporaries[name].shape and _term_slice(nest, loop, name):
            found.append(name)
    return found


def _term_slice(nest: Nest, loop: Loop, name: str) -> list[Statement] | None:
    """A total's updates with what computes their terms, if a copy of those can run beforehand."""
    model, inside = Model.of(nest), set(loop.statements)
    pending = [statement for statement in loop.statements if statement.writes == name]
    chosen = set(pending)
    for statement in pending:
        if nest.bound_variables(statement) or statement.atomic:
            return None
        for read in (x for x in model.accesses(statement) if not x.is_write):
            writers = [each for each in loop.statements if each.writes == read.array]
            if read.array == name:
                if statement.writes != name or not read.accumulates:
                    return None
            elif read.array in nest.temporaries and inside.issuperset(nest.users[read.array]):
                pending += (each for each in writers if each not in chosen)
                chosen.update(writers)
            elif any(_is_written_first(model, writer, read) for writer in writers):
                return None
    return [statement for statement in loop.statements if statement in chosen]


def _is_written_first(model: Model, writer: Statement, read: Access) -> bool:
    pairs = model.conflict(model.accesses(writer)[-1], read)
    return not pairs.intersect(model.before(writer, read.statement)).is_empty()


class _Passes:
    """They only regroup the total's terms, which `_term_slice` has shown to be the same."""

    def __init__(self, kernel: Kernel, loop: Loop, name: str) -> None:
        nest, iname = kernel.nest, loop.iname
        self._nest, self._draft, self._loop, self._name = nest, Draft(kernel), loop, name
        self._slice = _term_slice(nest, loop, name) or []
        self._outer, self._runs = loop.outer, reach(loop.statements, nest.sizes.union(loop.outer))
        self._first, self._last = (nest.bound(iname, upper=upper) for upper in (False, True))
        self._operation = next(
            s.accumulation.operation for s in self._slice if s.writes == name and s.accumulation
        )
        self._starts = self._temporary("starts", (nest.extent(iname),))

    def _temporary(self, role: str, shape: tuple[Expr, ...] = ()) -> str:
        name = self._draft.fresh_name(f"{self._name}_{role}")
        self._draft.temporaries[name] = temporary_like(self._nest.arrays[self._name], name, shape)
        return name

    def _start_of(self, block: Expr) -> Expr:
        return element(self._starts, [subtract(block, self._first)])

    def _blocks(self, block: Expr, last: Expr) -> Region:
        return self._runs.intersect(regions.between(self._first, block, add(last, 1)))

    def _item(self, target: Expr, value: Expr, loops: Sequence[str], region: Region) -> Item:
        name = self._draft.fresh_id(f"set_{name_of(target)}")
        return assignment(name, target, value, [*self._outer, *loops], region)

    def result(self) -> Kernel:
        assume_any_order(self._nest, self._name)
        draft, ids = self._draft, [statement.id for statement in self._loop.statements]
        own, block = p.Variable(self._temporary("own")), p.Variable(self._loop.iname)
        runs = self._blocks(block, self._last)
        first, stop = draft.position(ids[0]), draft.position(ids[-1]) + 1
        inside = (draft.without_rules_over(x, [self._name]) for x in draft.items[first:stop])
        scan = [item.renamed({self._name: own.name}) for item in inside]
        is_last = runs.intersect(regions.compare(block, "==", self._last))
        draft.items[first:stop] = [
            *self._sums(),
            *self._offsets(),
            self._item(own, self._start_of(block), [block.name], runs),
            *scan,
            self._item(p.Variable(self._name), own, [block.name], is_last),
        ]
        return draft.build()

    def _new_loops(self, inames: Sequence[str], role: str) -> dict[str, str]:
        names = {iname: self._draft.fresh_name(f"{iname}_{role}") for iname in inames}
        place = self._draft.loop_order.index(self._loop.iname)
        self._draft.loop_order[place:place] = names.values()
        return names

    def _sums(self) -> list[Item]:
        draft, operation = self._draft, self._operation
        used = {iname for statement in self._slice for iname in statement.loops} - set(self._outer)
        loops = self._new_loops([iname for iname in draft.loop_order if iname in used], "sums")
        names = {self._name: self._temporary("part")}
        for name in dict.fromkeys(s.writes or "" for s in self._slice if s.writes != self._name):
            names[name] = draft.fresh_name(name)
            draft.temporaries[names[name]] = draft.temporaries[name].copy(name=names[name])
        part, block = p.Variable(names[self._name]), p.Variable(loops[self._loop.iname])
        runs = self._blocks(block, add(self._last, -1))
        start = exact_start(self._nest, self._name, operation)
        items = [self._item(part, start, [block.name], runs)]
        for each in self._slice:
            region = regions.rename(each.region, loops).intersect(runs)
            own = [loops[iname] for iname in each.loops if iname in loops]
            item = self._item(each.target, each.value, own, region)
            items.append(item.copy(predicates=as_predicates(each.guards)).renamed(names | loops))
        return [*items, self._item(self._start_of(add(block, 1)), part, [block.name], runs)]

    def _offsets(self) -> list[Item]:
        (name,) = self._new_loops([self._loop.iname], "starts").values()
        block = p.Variable(name)
        own, following = self._start_of(block), self._start_of(add(block, 1))
        runs = self._blocks(block, add(self._last, -1))
        return [
            self._item(self._start_of(self._first), p.Variable(self._name), [], self._runs),
            self._item(following, self._operation.combine(own, following), [name], runs),
        ]
