"""Accumulations over hardware loops, as partial results that are combined afterwards."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

import pymbolic.primitives as p
from pytools import UniqueNameGenerator

from polyfuse.ir import regions, tags
from polyfuse.ir.accumulators import PartialTotal
from polyfuse.ir.conversions import as_index
from polyfuse.ir.expressions import (
    Expr,
    add,
    element,
    free_names,
    identical,
    indices,
    is_integer,
    multiply,
    rewrite,
)
from polyfuse.ir.nest import Loop, Nest, loops_in, reach
from polyfuse.ir.parallel.hardware import axes_of
from polyfuse.ir.parallel.selections import with_plain_reductions
from polyfuse.ir.references import references
from polyfuse.ir.regions import Region
from polyfuse.ir.statements import Statement
from polyfuse.ir.variables import temporary_like

_STAGE = ".stage"
"""In the id of each statement that combines partial results."""
_TREE_WIDTH = 64
"""The widest tree over a group whose size is known only at run time."""
_MOST_WARP_RESULTS = 32
"""So many results of shuffles are combined by one work-item, which needs just one barrier."""


def name_generator(nest: Nest) -> UniqueNameGenerator:
    names = nest.kernel.all_variable_names() | nest.temporaries.keys() | nest.tags.keys()
    return UniqueNameGenerator(set(names))


def lower_parallel_reductions(nest: Nest, warp_size: int = 0) -> Nest:
    """An equivalent nest in which only atomic updates are carried by hardware loops.

    With a `warp_size`, neighbouring work-items combine their partial results by shuffles.
    """
    if any(statement.selects for statement in nest.statements):
        nest = with_plain_reductions(nest, name_generator(nest))
    position = 0
    while position < len(nest.statements):
        update = nest.statements[position]
        depth = _carrying_depth(nest, update)
        if depth is not None:
            nest = _Lowering(nest, update, depth).result(warp_size)
        position += 1
    return nest


def _picks_target(nest: Nest, update: Statement) -> set[str]:
    """The names that decide which element, of which copy, is updated."""
    private = nest.private_axes.get(update.writes or "", ())
    copies = {iname for iname in update.loops if nest.axis(iname) in private}
    return free_names(indices(update.target)) | copies


def _commutes(other: Statement, update: Statement) -> bool:
    """Whether all that `other` does with the update's array is the same kind of accumulation."""
    ours, theirs = update.accumulation, other.accumulation
    return (
        ours is not None
        and theirs is not None
        and other.writes == update.writes
        and theirs.operation is ours.operation
        and other.writes
        not in free_names((theirs.contribution, *other.guards, *indices(other.target)))
    )


def _owns(iname: str, update: Statement) -> bool:
    """Whether a condition gives each element to one iteration, as after `partition_scatter`."""
    known = dict.fromkeys(map(as_index, indices(update.target)), 0)
    return any(
        isinstance(guard, p.Comparison)
        and (guard.operator, guard.right) == ("==", p.Variable(iname))
        and not free_names(rewrite(guard.left, known.get))
        for guard in update.guards
    )


def _carrying_depth(nest: Nest, update: Statement) -> int | None:
    """The depth of the outermost hardware loop whose iterations accumulate into one element."""
    if update.atomic or update.accumulation is None:
        return None
    subscripts = free_names(indices(update.target))
    for depth, iname in enumerate(update.loops):
        if iname in subscripts or not tags.is_hardware(nest.tags[iname]) or _owns(iname, update):
            continue
        loop, picks = nest.paths[update][depth], _picks_target(nest, update)
        if iname in picks or not picks.isdisjoint(loop.written):
            continue
        # Under `if iname == 0`, say, it is an ordinary update whose result others may read.
        alike = [
            s for s in loop.statements if s.accumulation and identical(s.target, update.target)
        ]
        values = reach(alike, nest.sizes.union(update.loops[: depth + 1], picks))
        later = regions.compare(p.Variable(iname), "<", p.Variable("'"))
        if not regions.intersect([values, regions.rename(values, {iname: "'"}), later]).is_empty():
            return depth
    return None


class _Lowering:
    """Rewrites one accumulation: partial results, a tree in each group, and a second stage."""

    def __init__(self, nest: Nest, update: Statement, depth: int) -> None:
        assert update.accumulation is not None and update.writes is not None
        self._nest, self._update, self._name = nest, update, update.writes
        self._operation = update.accumulation.operation
        self._fresh = name_generator(nest)
        self._tags, self._temporaries = dict(nest.tags), dict(nest.temporaries)
        self._count = 0

        picks, path = _picks_target(nest, update), nest.paths[update]
        while depth and self._can_span(path[depth - 1], picks):
            depth -= 1
        self._scope, self._outer = path[depth], update.loops[:depth]
        self._kept = tuple(iname for iname in update.loops[depth:] if iname in picks)
        summed = set(update.loops[depth:]).difference(self._kept)
        self._varying = summed | self._scope.written
        self._region = regions.without(update.region, self._varying)
        axes = sorted(axes_of(nest, update).items())
        self._extents = {tag: nest.extent(iname) for tag, iname in axes if iname in summed}

    def _can_span(self, loop: Loop, picks: set[str]) -> bool:
        """Whether the partial results may stay apart for the whole of an enclosing loop."""
        users = [statement for statement in loop.statements if statement.touches(self._name)]
        return (
            loop.iname not in picks
            and picks.isdisjoint(loop.written)
            and all(_commutes(user, self._update) or self._misses(user, loop) for user in users)
        )

    def _misses(self, user: Statement, loop: Loop) -> bool:
        """Whether a statement uses only other elements than the one that the loop updates."""
        target = self._update.target
        if not free_names(indices(target)).isdisjoint(inner.iname for inner in loops_in([loop])):
            return False
        for use in references(self._nest, user):
            if use.array == self._name and not (user is self._update and use.node == target):
                pairs = zip(use.index, indices(target))
                is_same = p.LogicalAnd(tuple(p.Comparison(a, "==", b) for a, b in pairs))
                same = regions.to_region(is_same, self._nest.integers)
                if same is None or type(use.node) is not type(target):
                    return False
                if not use.region.is_disjoint(same):
                    return False
        return True

    def result(self, warp_size: int) -> Nest:
        nest, partial = self._nest, p.Variable(self._temporary("partial", ()))
        groups = {tag: self._loop(tag) for tag in self._extents if tags.is_group(tag)}
        items = {tag: self._loop(tag) for tag in self._extents if tags.is_local(tag)}
        start = self._over({**groups, **items}, partial, self._operation.start)
        after: list[Statement] = []
        if width := self._shuffled_items(warp_size):
            total = self._combine_warps(partial, groups, items, width, after)
        else:
            total = self._combine_items(partial, groups, items, after) if items else partial
        if groups:
            last = self._combine_groups(total, groups, after)
            # Reductions that share a loop also share their second launch.
            stop = nest.positions[self._scope.statements[-1]] + 1
            later = nest.statements[stop:]
            count = len(list(takewhile(lambda s: _STAGE in s.id and s.barrier != "global", later)))
            if later[count:] and _STAGE in later[count].id and later[count].loops == self._outer:
                after += later[: count + 1]
                kept = (*nest.statements[:stop], *later[count + 1 :])
                nest = replace(nest, statements=kept)
            else:
                after.append(self._barrier("global"))
        else:
            last = self._finish((), total, regions.EVERYWHERE)
        after.append(last)
        if self._kept:
            # Or the last statement would share its loops with whatever follows.
            after.append(self._barrier("local"))

        nest = replace(nest, temporaries=self._temporaries, tags=self._tags)
        before = [replace(start, part="start")]
        return PartialTotal(self._update, partial).in_nest(nest, self._scope, before, after)

    def _shuffled_items(self, warp_size: int) -> int:
        """How many neighbours along l.0 combine by shuffles, or 0 for a tree in local memory."""
        extents = [extent for tag, extent in self._extents.items() if tags.is_local(tag)]
        if not warp_size or not extents or not all(map(is_integer, extents)):
            return 0
        width = math.gcd(warp_size, self._extents.get("l.0", 1))
        return width if 0 < math.prod(extents) <= width * _MOST_WARP_RESULTS else 0

    def _combine_warps(
        self,
        partial: Expr,
        groups: Mapping[str, str],
        items: Mapping[str, str],
        width: int,
        out: list[Statement],
    ) -> Expr:
        """Add the shuffles, and the statements in which one work-item combines their results."""
        everyone, operation = {**groups, **items}, self._operation
        ids: dict[str, Expr] = {tag: p.Variable(iname) for tag, iname in items.items()}
        is_first = regions.EVERYWHERE
        if width > 1:
            out.append(replace(self._over(everyone, partial, partial), shuffle=(operation, width)))
            is_first = regions.compare(p.Remainder(ids["l.0"], width), "==", 0)
            ids["l.0"] = p.FloorDiv(ids["l.0"], width)
        counts = {tag: self._extents[tag] // (width if tag == "l.0" else 1) for tag in items}
        order = [tag for tag in sorted(items, reverse=True) if counts[tag] > 1]
        results = self._temporary("warps", [counts[tag] for tag in order])
        store = self._over(everyone, element(results, [ids[tag] for tag in order]), partial)
        out.append(replace(store, region=store.region.intersect(is_first)))
        if not order:
            return p.Variable(results)
        whole = p.Variable(self._temporary("whole", ()))
        loops = tuple(self._loop("unr") for _ in order)
        index = [p.Variable(iname) for iname in loops]
        step = self._over(groups, whole, operation.combine(whole, element(results, index)), loops)
        box = regions.box(index, (counts[tag] for tag in order))
        out.append(self._over(groups, whole, operation.start))
        out.append(replace(step, region=step.region.intersect(box)))
        return whole

    def _combine_items(
        self,
        partial: Expr,
        groups: Mapping[str, str],
        items: Mapping[str, str],
        out: list[Statement],
    ) -> Expr:
        """Add the statements that combine a group's partial results, one axis after another."""
        order = sorted(items, reverse=True)
        tree = self._temporary("tree", [self._extents[tag] for tag in order])

        def cell(index: Mapping[str, Expr]) -> Expr:
            return element(tree, [index.get(tag, 0) for tag in order])

        def fold(axis: str, distance: Expr, width: int, extra: tuple[str, ...] = ()) -> None:
            live = {tag: self._loop(tag) for tag in order[order.index(axis) :]}
            own = {tag: p.Variable(iname) for tag, iname in live.items()}
            partner = add(own[axis], distance)
            value = self._operation.combine(cell(own), cell({**own, axis: partner}))
            step = self._over({**groups, **live}, cell(own), value, extra)
            active = regions.compare(own[axis], "<", width)
            exists = regions.between(width, partner, self._extents[axis])
            out.append(replace(step, region=regions.intersect([step.region, active, exists])))

        ids = {tag: p.Variable(iname) for tag, iname in items.items()}
        out.append(self._over({**groups, **items}, cell(ids), partial))
        for axis in order:
            width = self._extents[axis]
            if not is_integer(width):
                width, block = _TREE_WIDTH, self._loop(None)
                fold(axis, multiply(width, p.Variable(block)), width, (block,))
            for level in reversed(range(max(int(width) - 1, 0).bit_length())):
                fold(axis, 1 << level, 1 << level)
        return cell({})

    def _combine_groups(
        self, total: Expr, groups: Mapping[str, str], out: list[Statement]
    ) -> Statement:
        """Add the statement that stores each group's result, and return one that combines those."""
        order = sorted(groups, reverse=True)
        extents = [self._extents[tag] for tag in order]
        results = self._temporary("groups", extents)
        own = element(results, [p.Variable(groups[tag]) for tag in order])
        out.append(self._over(groups, own, total))

        loops = [self._loop(None) for _ in order]
        index = [p.Variable(iname) for iname in loops]
        limits = []
        if widths := self._free_item_axes():
            axis, width = max(sorted(widths.items()), key=lambda item: item[1])
            # The second stage is a reduction over one group, which is lowered in its turn.
            loops.append(self._loop(axis))
            index[-1] = add(multiply(width, index[-1]), p.Variable(loops[-1]))
            limits.append(regions.between(0, p.Variable(loops[-1]), width))
        limits.append(regions.box(index, extents))
        return self._finish(tuple(loops), element(results, index), regions.intersect(limits))

    def _free_item_axes(self) -> dict[str, int]:
        """The local axes of constant length that don't pick the element, for the second stage."""
        nest, widths = self._nest, dict[str, int]()
        taken = axes_of(nest, self._update).keys() - self._extents.keys()
        for statement in self._scope.statements:
            for tag, iname in axes_of(nest, statement).items():
                is_free = tags.is_local(tag) and tag not in taken
                if is_free and is_integer(extent := nest.extent(iname)):
                    widths[tag] = max(widths.get(tag, 1), extent)
        return widths

    def _finish(self, loops: tuple[str, ...], total: Expr, limits: Region) -> Statement:
        update = self._update
        guards = takewhile(lambda guard: self._varying.isdisjoint(free_names(guard)), update.guards)
        return replace(
            update,
            id=self._id(),
            loops=(*self._outer, *self._kept, *loops),
            region=self._region.intersect(limits),
            value=self._operation.combine(update.target, total),
            guards=tuple(guards),
        )

    def _over(
        self, axes: Mapping[str, str], target: Expr, value: Expr, extra: tuple[str, ...] = ()
    ) -> Statement:
        """A statement that every id along `axes` runs, whether or not it has a contribution."""
        box = [regions.between(0, p.Variable(i), self._extents[tag]) for tag, i in axes.items()]
        loops = (*self._outer, *axes.values(), *self._kept, *extra)
        region = regions.intersect([self._region, *box])
        return Statement(self._id(), self._update.instruction, loops, region, target, value)

    def _barrier(self, kind: str) -> Statement:
        region = regions.without(self._region, self._kept)
        return Statement(self._id(), self._update.instruction, self._outer, region, barrier=kind)

    def _id(self) -> str:
        self._count += 1
        return f"{self._update.id}{_STAGE}{self._count}"

    def _loop(self, tag: str | None) -> str:
        stem = "group" if tags.is_group(tag) else "item" if tags.is_local(tag) else "block"
        iname = self._fresh(stem)
        self._tags[iname] = tag
        return iname

    def _temporary(self, role: str, shape: Sequence[Expr]) -> str:
        name = self._fresh(f"{self._name}_{role}")
        total = self._nest.arrays[self._name]
        self._temporaries[name] = temporary_like(total, name, shape, is_wide=True)
        return name
