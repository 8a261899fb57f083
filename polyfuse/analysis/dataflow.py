"""Which write each read gets its value from."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from typing import Any

import islpy as isl
import pymbolic.primitives as p

from polyfuse.analysis.accesses import Access, Model, Relation
from polyfuse.ir import limits, regions
from polyfuse.ir.expressions import Expr, free_names, identical, indices
from polyfuse.ir.nest import Nest
from polyfuse.ir.regions import IN, OUT
from polyfuse.ir.statements import Statement
from polyfuse.ir.type_tags import OpenShape


@dataclass(frozen=True)
class Sources:
    """Where a read's value comes from. Each relation goes from the read's instances."""

    last: list[tuple[Access | None, Relation]]
    """The last write that is sure to have replaced the element. Under None, the instances that
    no such write precedes, related to the element."""
    since: list[tuple[Access, Relation]]
    """The writes after that one which may have changed the element, or added to it."""

    @property
    def initial(self) -> list[Relation]:
        """The part of `last` that has no write, if there is one."""
        return [relation for write, relation in self.last if write is None]

    @property
    def writes(self) -> list[tuple[Access, Relation]]:
        """All that may have a part in the value."""
        return [(write, part) for write, part in (*self.last, *self.since) if write is not None]


def final_read(model: Model, name: str) -> Access:
    """A read of every element of an argument, after the last statement."""
    if name not in model.flows:
        shape = model.nest.arrays[name].shape
        loops = tuple(f"'{axis}" for axis in range(len(shape)))
        region = regions.intersect(regions.compare(0, "<=", p.Variable(n)) for n in loops)
        statement = Statement(f"{name}.final", "", loops, region)
        elements = regions.over(region.intersect(model.nest.assumptions), loops)
        relation = elements.identity()
        model.flows[name] = Access(
            statement, p.Variable(name), name, False, relation, True, True, None
        )
    return model.flows[name]


def precedes(model: Model, write: Statement, read: Statement) -> Relation:
    if read in model.nest.positions:
        return model.before(write, read)
    return isl.Map.universe(
        isl.Space.alloc(isl.DEFAULT_CONTEXT, 0, len(write.loops), len(read.loops))
    )


def sources(model: Model, read: Access, *, reassociate: bool = False) -> Sources:
    """With `reassociate`, an accumulation adds to a value rather than replacing it."""
    key = (read, reassociate)
    if key not in model.flows:
        writes = model.writes(read.array)
        replacing = [w for w in writes if read.affine and not (reassociate and w.accumulates)]
        sure = _sure(model, writes).intersection(replacing)
        alongside = {w for w in replacing if w not in sure and _runs_whenever(model, w, read)}
        last = _last_writes(model, read, [w for w in writes if w in sure | alongside], alongside)
        since = [(w, _visible(model, read, w, last)) for w in writes if w not in sure]
        model.flows[key] = Sources(last, [pair for pair in since if not pair[1].is_empty()])
    return model.flows[key]


def last_if_it_runs(model: Model, read: Access, write: Access) -> Relation:
    """From the read's instances to their last instance of the write, were its guards to hold."""
    parts = (part for source, part in _last_writes(model, read, [write], ()) if source is write)
    return reduce(isl.Map.union, parts, isl.Map.empty(model.conflict(read, write).get_space()))


def _runs_whenever(model: Model, write: Access, read: Access) -> bool:
    """Whether the read's own conditions imply that the write ran, earlier in the same iteration."""
    nest, writer, reader = model.nest, write.statement, read.statement
    if not write.affine or nest.positions[writer] >= nest.positions.get(reader, -1):
        return False
    if not identical(reader.guards[: len(writer.guards)], writer.guards):
        return False
    depth, bounds = model.shared_depth(writer, reader), nest.bound_variables(writer)
    start, stop = nest.positions[writer], nest.positions[reader]
    if len(writer.loops) > depth:
        start = nest.positions[nest.paths[writer][depth].statements[0]]
    if len(reader.loops) > depth:
        stop = nest.positions[nest.paths[reader][depth].statements[-1]] + 1
    changed = {statement.writes for statement in nest.statements[start:stop]}
    if not changed.union(writer.loops[depth:]).isdisjoint(free_names(writer.guards).union(bounds)):
        return False
    reading = regions.without(reader.region, reader.loops[depth:])
    return not bounds or reading.intersect(model.region(writer)).is_subset(writer.region)


def _earlier(model: Model, read: Access, write: Access) -> Relation:
    """From the read's instances to the earlier instances of the write on the same element."""
    order = precedes(model, write.statement, read.statement).reverse()
    return model.conflict(read, write).intersect(order)


def _last_writes(
    model: Model, read: Access, writes: Sequence[Access], alongside: Collection[Access]
) -> list[tuple[Access | None, Relation]]:
    """The writes in `alongside` are sure to have run only in the read's own iteration."""
    nest, reader = model.nest, read.statement
    inside = reader in nest.positions

    # Writes in the same iteration of all shared loops are later than any in an earlier one, so
    # the search goes outwards, and ends as soon as every instance has its write.
    found: list[tuple[Access | None, Relation]] = []
    waiting = read.relation.domain()
    depths = {w: model.shared_depth(w.statement, reader) if inside else 0 for w in writes}
    for depth in range(max(depths.values(), default=0), -1, -1):
        place = nest.positions.get(reader, len(nest.statements))
        same = [w for w in writes if depths[w] == depth and nest.positions[w.statement] < place]
        carried = [w for w in writes if depths[w] >= depth and w not in alongside] if depth else []
        for candidates, is_carried in ((same, False), (carried, True)):
            best: list[tuple[Access, Relation]] = []
            for write in reversed(candidates):
                if waiting.is_empty():
                    break
                relation = model.conflict(read, write).intersect_domain(waiting)
                relation = regions.in_one_iteration(relation, depth - is_carried)
                if is_carried:
                    relation = relation.order_gt(IN, depth - 1, OUT, depth - 1)
                if relation.is_empty():
                    continue
                best = _later_of(model, best, write, _latest(relation))
                if not is_carried and not _shares_inner_loop(model, write, candidates, depth):
                    waiting = _less(waiting, best)
            found += best
            waiting = _less(waiting, best)
    if not waiting.is_empty():
        found.append((None, read.relation.intersect_domain(waiting)))
    return found


def _latest(relation: Relation) -> Relation:
    """The lexicographic maximum. isl's own can fail, or lose points, where there are strides."""
    with suppress(isl.Error):
        latest = relation.detect_equalities().lexmax()
        if relation.domain().is_subset(latest.domain()):
            return latest
    return relation.subtract(relation.apply_range(isl.Map.lex_gt(relation.get_space().range())))


def _shares_inner_loop(model: Model, write: Access, others: Sequence[Access], depth: int) -> bool:
    """Whether a write that is earlier in the text may still run later than this one."""
    position = others.index(write)
    return (
        position > 0 and model.shared_depth(others[position - 1].statement, write.statement) > depth
    )


def _less(instances: Any, relations: Sequence[tuple[Any, Relation]]) -> Any:
    for _, relation in relations:
        instances = instances.subtract(relation.domain())
    return regions.coalesced(instances)


def _later_of(
    model: Model, best: list[tuple[Access, Relation]], write: Access, relation: Relation
) -> list[tuple[Access, Relation]]:
    """Merge a candidate into the latest writes so far."""
    result = []
    for other, known in best:
        overtaken = known.apply_range(model.before(other.statement, write.statement))
        known = known.subtract_domain(overtaken.intersect(relation).domain())
        relation = relation.subtract_domain(known.domain())
        result.append((other, known))
    result.append((write, relation))
    return [(access, regions.coalesced(part)) for access, part in result if not part.is_empty()]


def _visible(
    model: Model, read: Access, write: Access, last: list[tuple[Access | None, Relation]]
) -> Relation:
    earlier = _earlier(model, read, write)
    result = isl.Map.empty(earlier.get_space())
    for source, relation in last:
        if source is None:
            result = result.union(earlier.intersect_domain(relation.domain()))
        else:
            later = relation.apply_range(model.before(source.statement, write.statement))
            result = result.union(earlier.intersect(later))
    return regions.coalesced(result)


def _sure(model: Model, writes: Sequence[Access]) -> set[Access]:
    """The writes that happen whatever the data."""
    return {write for write in writes if write.exact}.union(_first_branches(model, writes))


def _first_branches(model: Model, writes: Sequence[Access]) -> Iterator[Access]:
    """The first write of each if/else chain in which every branch writes the same element.

    One of the chain's writes is sure to happen, so the first can stand for the replacement.
    """
    nest = model.nest
    for _, run in groupby(writes, key=lambda w: (nest.paths[w.statement], id(w.relation))):
        chain = list(run)
        for start, first in enumerate(chain):
            stop = _chain_end([write.statement.guards for write in chain], start, ())
            if not first.affine or stop is None or nest.bound_variables(first.statement):
                continue
            span = slice(nest.positions[first.statement], nest.positions[chain[stop - 1].statement])
            between = nest.statements[span.start : span.stop + 1]
            tested = [write.statement.guards for write in chain[start:stop]]
            changed = {statement.writes for statement in between}
            reads_itself = any(first.array in statement.reads for statement in between)
            if not reads_itself and changed.isdisjoint(free_names(tested)):
                yield first


def _chain_end(
    guards: Sequence[tuple[Expr, ...]], start: int, path: tuple[Expr, ...]
) -> int | None:
    """Where the guards from `start` have covered every case of `path`, if they ever do."""
    if start == len(guards) or not identical(guards[start][: len(path)], path):
        return None
    if len(guards[start]) == len(path):
        return start + 1
    test = guards[start][len(path)]
    middle = _chain_end(guards, start, (*path, test))
    return None if middle is None else _chain_end(guards, middle, (*path, p.LogicalNot(test)))


def reads_initial_value(nest: Nest, name: str) -> bool:
    """Whether the kernel may read an element of the array that it has not written."""
    model = Model.of(nest)
    with limits.analysis_budget(f"Finding out whether {name!r} is an input"):
        reads = model.reads(name)
        reads = [read for read in reads if read.affine or not read.relation.is_empty()]
        reads = [read for read in reads if read.affine or not _just_written(model, read)]
        if any(not read.affine for read in reads):
            return not _filled_before(model, name, reads)
        return any(sources(model, read).initial for read in reads)


def unwritten(model: Model, read: Access) -> Relation:
    """From the read's instances to the elements that it may find without a write before it."""
    nest, reader = model.nest, read.statement
    writes = [model.accesses(writer)[-1] for writer in nest.writers(read.array)]
    sure = _sure(model, writes)
    missing = read.relation
    if not read.affine:
        if _just_written(model, read):
            return isl.Map.empty(missing.get_space())
        box = _box(nest, read.array)
        if box is not None:
            missing = missing.intersect_range(
                box.insert_dims(OUT, 0, len(nest.private_axes.get(read.array, ())))
            )
    # Mostly the same iteration has written it, which is far cheaper to show than the dataflow.
    for write in reversed(writes):
        writer = write.statement
        if nest.positions[writer] >= nest.positions[reader]:
            continue
        if write in sure or _runs_whenever(model, write, read):
            same = isl.Map.from_domain_and_range(missing.domain(), write.relation.domain())
            same = regions.in_one_iteration(same, model.shared_depth(writer, reader))
            missing = missing.subtract(same.apply_range(write.relation))
            if missing.is_empty():
                return missing
    if read.affine:
        unset = sources(model, read).initial
        return unset[0] if unset else isl.Map.empty(missing.get_space())
    for write in (write for write in writes if write in sure):
        earlier = model.before(write.statement, reader).reverse()
        missing = missing.subtract(earlier.apply_range(write.relation))
    return missing


def _just_written(model: Model, read: Access) -> bool:
    """Whether the same iteration has always written to the very same index before."""
    nest, reader = model.nest, read.statement
    return free_names(indices(read.node)).isdisjoint(nest.written) and any(
        identical(write.node, read.node)
        and not write.statement.guards
        and not nest.bound_variables(write.statement)
        and nest.positions[write.statement] < nest.positions[reader]
        and model.shared_depth(write.statement, reader) == len(write.statement.loops)
        and reader.region.is_subset(write.statement.region)
        for write in model.writes(read.array)
    )


def _filled_before(model: Model, name: str, reads: Sequence[Access]) -> bool:
    """Whether loops that end before the first read write the whole array."""
    first = min((read.statement for read in reads), key=model.nest.positions.__getitem__)
    writes = [
        write
        for write in model.writes(name)
        if model.before(first, write.statement).is_empty() and write.statement is not first
    ]
    return _cover(model, name, writes)


def writes_every_element(nest: Nest, name: str) -> bool:
    if OpenShape() in nest.arrays[name].tags:
        return False
    model = Model.of(nest)
    with limits.analysis_budget(f"Finding out which elements of {name!r} are written"):
        return _cover(model, name, model.writes(name))


def _box(nest: Nest, name: str) -> Any:
    """The set of an array's elements, or None if its shape is not affine."""
    shape = nest.arrays[name].shape
    axes = [f"'{axis}" for axis in range(len(shape))]
    sides = [regions.inside(p.Variable(axis), extent) for axis, extent in zip(axes, shape)]
    if any(side is None for side in sides):
        return None
    return regions.over(regions.intersect([nest.assumptions, *sides]), axes)


def _cover(model: Model, name: str, writes: Sequence[Access]) -> bool:
    if (left := _box(model.nest, name)) is None:
        return False
    for write in _sure(model, writes):
        left = left.subtract(write.relation.range())
    return left.is_empty()
