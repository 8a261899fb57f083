"""The transform itself: the passes in blocks of one loop, and the repairs of their totals."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import pymbolic.primitives as p

from polyfuse.adapter import TemporaryVariable
from polyfuse.analysis.checker.origins import Origin
from polyfuse.errors import TransformError
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft, Item, assignment
from polyfuse.ir.expressions import (
    Expr,
    add,
    element,
    indices,
    map_references,
    multiply,
    name_of,
    substitute,
)
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.statements import Statement
from polyfuse.ir.variables import with_shape
from polyfuse.transform.core import proved, transform
from polyfuse.transform.loops.remapping import Remapping
from polyfuse.transform.memory.privatization import expand_temporary
from polyfuse.transform.reductions.chains.factoring import Factoring
from polyfuse.transform.reductions.chains.headroom import scale_of
from polyfuse.transform.reductions.chains.passes import Chain, span_of
from polyfuse.transform.reductions.realization import realized
from polyfuse.transform.selection import Names, inames_of, new_name, positive


@transform
def fuse_reductions(
    kernel: Kernel, inames: Names, block: int = 256, *, outer_iname: str | None = None
) -> Kernel:
    """Make one pass of a maximum and of the sums that need it: an online softmax.

    `inames` are their loops, in order. For each `block` of iterations they run in turn, with the
    maximum so far, and the sums are rescaled when that grows. A term may have the factors
    `exp(x - top)` with `top = max(x)`, or `x/top` with `top = max(abs(x))`, and others that depend
    only on finished totals, such as `1/total`. A row that passes between the loops shrinks to a
    block. Results change by rounding, as when a sum is reassociated.

    >>> from polyfuse import make_kernel
    >>> knl = make_kernel(
    ...     "{[j,k]: 0<=j,k<8}", ["top = max(j, x[j])", "total = sum(k, exp(x[k] - top))"]
    ... )
    >>> print(fuse_reductions(knl, "j,k", 4))
    top_max = _lowest()
    total_sum = 0
    for j_block in range(2):
        old_top_max = top_max
        for j in range(4):
            top_max = max(top_max, x[4*j_block + j])
        shift = 0 if top_max <= -inf else top_max
        ratio = exp(old_top_max - shift)
        total_sum = total_sum*ratio
        for k in range(4):
            total_sum = total_sum + exp(x[4*j_block + k] - shift)
    top = top_max
    total_sum = total_sum*exp(top_max - top)
    total = total_sum
    """
    named, block = inames_of(kernel, inames), positive("The block", block)
    if len(named) < 2:
        raise TransformError('Name the loop of a maximum and those of the sums after it: "j,k".')
    kernel = realized(kernel, {s.instruction for s in span_of(kernel.nest, named)[1]})
    return _Fusion(kernel, Chain(kernel.nest, named), block, outer_iname).result()


class _Fusion:
    """The checker proves the move into blocks on a form with a constant for the shift.

    There no pass reads another's total. `Factoring` has shown that the repairs make up for that.
    """

    def __init__(self, kernel: Kernel, chain: Chain, block: int, name: str | None) -> None:
        self._chain, self._block = chain, block
        self._draft = draft = Draft(kernel)
        self._blocks = new_name(draft, name, f"{chain.inames[0]}_block")
        self._shift = p.Variable(draft.fresh_name("shift"))
        self._factoring = factoring = Factoring(chain, self._shift, draft.fresh_name)
        self._starts = {update: chain.start_of(update) for update in factoring.scaled}
        ids = {statement.id: statement for statement in chain.span}
        for position, item in enumerate(draft.items):
            if item.id in ids:
                item = draft.without_rules_over(item, item.all_loops | draft.data)
                value = factoring.values.get(ids[item.id], item.insn.expression)
                draft.items[position] = item.copy(expression=value)
        for update, scale in factoring.headroom.items():
            value = scale_of(chain.nest, update)
            draft.items.insert(0, self._scalar(scale, value, (), regions.EVERYWHERE))
        self._unfused = self._with_constant_shift(draft.items)
        self._origins: dict[str, Origin] = {}
        self._copies: dict[tuple[str, str], str] = {}

    def result(self) -> Kernel:
        chain, draft = self._chain, self._draft
        self._expand_totals()
        draft.loop_order.insert(self._after_outer_loops(), self._blocks)
        self._items = {item.id: item for item in draft.items}
        head = draft.items[: draft.position(chain.span[0].id)]
        tail = draft.items[draft.position(chain.span[-1].id) + 1 :]
        early = [s for s in chain.span if s not in chain.pass_of and s not in chain.waiting]
        head += [self._apart(statement, "start") for statement in early]
        moved = {s: self._in_block(s) for s in chain.pass_of}
        moved |= {s: self._apart(s, "end") for s in chain.waiting}
        for name, axis in chain.rows.items():
            shape = list(draft.temporaries[name].shape)
            shape[axis] = self._block
            draft.temporaries[name] = with_shape(draft.temporaries[name], tuple(shape), "C")
        proved(
            self._unfused, self._with_constant_shift([*head, *moved.values(), *tail]), self._origins
        )
        return draft.build([*head, *self._passes(moved), *self._ending(moved), *tail])

    def _with_constant_shift(self, items: Sequence[Item]) -> Kernel:
        constant = {self._shift.name: self._factoring.law.neutral}
        return self._draft.build([x.mapped(partial(substitute, values=constant)) for x in items])

    def _after_outer_loops(self) -> int:
        return max(map(self._draft.loop_order.index, self._chain.outer), default=-1) + 1

    def _expand_totals(self) -> None:
        """A loop around a pass, such as one over the columns of a result, moves into the blocks."""
        chain, nest = self._chain, self._unfused.nest
        places = {s.id: (s in chain.pass_of, s in chain.waiting) for s in chain.span}
        for name in sorted(self._draft.temporaries.keys() & nest.written):
            users = nest.users[name]
            if None not in (own := {places.get(user.id) for user in users}) and len(own) > 1:
                inner = nest.loops_around(name)[len(chain.outer) :]
                expand_temporary(self._draft, name, inner, only_if_unindexed=True)

    def _renaming(self, loops: Sequence[str], role: str) -> Remapping:
        """Loops of their own, for statements that no longer share those around a pass."""
        draft, around = self._draft, {i for s in self._chain.pass_of for i in s.loops}
        shared = [i for i in loops if i in around and i not in self._chain.outer]
        for iname in (i for i in shared if (i, role) not in self._copies):
            self._copies[iname, role] = draft.fresh_name(f"{iname}_{role}")
            draft.loop_order.insert(draft.loop_order.index(iname), self._copies[iname, role])
        return Remapping.renaming({iname: self._copies[iname, role] for iname in shared})

    def _apart(self, statement: Statement, role: str) -> Item:
        return self._moved(self._items[statement.id], self._renaming(statement.loops, role))

    def _moved(self, item: Item, remapping: Remapping) -> Item:
        self._origins[item.id] = Origin(item.id, remapping.values)
        return remapping.item(item, (), self._draft.data)

    def _in_block(self, statement: Statement) -> Item:
        chain, blocks = self._chain, p.Variable(self._blocks)
        step = p.Variable(iname := chain.pass_of[statement])
        extra = regions.between(0, step, self._block)
        if statement.region.is_subset(regions.compare(0, "<=", step)):
            extra = extra.intersect(regions.compare(0, "<=", blocks))
        value = add(multiply(self._block, blocks), step)
        remapping = Remapping({iname: value}, (blocks.name, iname), extra=extra)

        def in_row(node: Expr) -> Expr:
            index, axis = indices(node), chain.rows[name_of(node)]
            return element(name_of(node), (*index[:axis], step, *index[axis + 1 :]))

        moved = self._moved(self._items[statement.id], remapping)
        return moved.mapped(lambda expr: map_references(expr, chain.rows, in_row))

    def _passes(self, moved: Mapping[Statement, Item]) -> list[Item]:
        """One block: the maximum, the rescaling of the sums so far, and then their new terms."""
        chain, factoring = self._chain, self._factoring
        law, leader = factoring.law, moved[factoring.maximum]
        top, own = leader.insn.assignee, chain.pass_of[factoring.maximum]
        old = p.Variable(self._draft.fresh_name(f"old_{name_of(top)}"))
        ratio = p.Variable(self._draft.fresh_name("ratio"))
        region = regions.without(leader.region, [own])
        scalar = partial(self._scalar, loops=(*chain.outer, self._blocks), region=region)
        passes, cut = list(chain.pass_of), chain.statements(own)[-1]
        items = [scalar(old, top), *(moved[s] for s in passes[: passes.index(cut) + 1])]
        items += [scalar(self._shift, law.shift(top)), scalar(ratio, law.ratio(old, self._shift))]
        for update in factoring.scaled:
            total = moved[update].insn.assignee
            value = p.Product((total, *[ratio] * factoring.degree(update)))
            items.append(self._repair(update, "rescale", value, in_blocks=region))
        return items + [moved[s] for s in passes[passes.index(cut) + 1 :]]

    def _scalar(
        self, target: p.Variable, value: Expr, loops: tuple[str, ...], region: regions.Region
    ) -> Item:
        self._draft.temporaries[target.name] = TemporaryVariable(target.name, shape=())
        return assignment(self._draft.fresh_id(target.name), target, value, loops, region)

    def _ending(self, moved: Mapping[Statement, Item]) -> list[Item]:
        """Each sum gets its other factors where its pass was, when those are known."""
        items = []
        for statement in self._chain.span:
            if statement in self._starts:
                total = moved[statement].insn.assignee
                value = self._factoring.completed(statement, total)
                items.append(self._repair(statement, "end", value))
            elif statement in self._chain.waiting:
                items.append(moved[statement])
        return items

    def _repair(
        self, update: Statement, role: str, value: Expr, in_blocks: regions.Region | None = None
    ) -> Item:
        """An assignment to a total, once for each block or after the last."""
        loops = self._starts[update].loops
        region = regions.without(update.region, set(update.loops).difference(loops))
        if in_blocks is not None:
            loops, region = (*loops, self._blocks), region.intersect(in_blocks)
        total = self._items[update.id].insn.assignee
        name = self._draft.fresh_id(f"{role}_{name_of(total)}")
        item = assignment(name, total, value, loops, region.coalesce())
        return self._renaming(loops, role).item(item, (), self._draft.data)
