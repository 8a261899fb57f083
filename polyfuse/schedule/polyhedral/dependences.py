"""A nest as blocks of statements that move together, and the dependences between the blocks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import combinations, groupby, product
from types import UnionType
from typing import Any

import islpy as isl

from polyfuse.analysis.accesses import Access, Model, Relation
from polyfuse.analysis.contractions import Contraction, find_contractions
from polyfuse.analysis.dataflow import sources
from polyfuse.ir.expressions import contains, free_names, indices, walk
from polyfuse.ir.nest import Loop, Nest, loops_in
from polyfuse.ir.regions import IN, OUT, SET, in_one_iteration
from polyfuse.ir.statements import Statement
from polyfuse.schedule.nests import LoopNest

SHORT = 7
"""A loop of at most this many iterations is not worth vectors, tiles or cores."""
_MOST_UNROLLED = 64


@dataclass(frozen=True, eq=False)
class Block:
    """Neighbours in one loop body that share scalars or form a recurrence."""

    statements: tuple[Statement, ...]
    loops: tuple[str, ...]
    """The loops that get a schedule. A statement may have short ones of its own inside them."""
    instances: Any
    """An isl set with a dimension for each loop."""
    stride_costs: Mapping[str, float]
    contraction: Contraction | None
    """Its matrix product, or the like, if it has one."""

    def touches(self, name: str) -> bool:
        return any(statement.touches(name) for statement in self.statements)

    @cached_property
    def subscripts(self) -> list[set[str]]:
        """The names in the indices of each access."""
        nodes = walk([s.expressions for s in self.statements])
        return [free_names(indices(node)) for node in nodes if indices(node)]

    def has(self, kinds: type | UnionType) -> bool:
        return contains([statement.value for statement in self.statements], kinds)


@dataclass(frozen=True)
class Dependence:
    """From instances of one block to later instances of another that touch the same element."""

    relation: Relation
    is_ordered: bool
    """False if both only add to a total, so that they may swap, though not run at once."""
    picks: frozenset[str] = frozenset()
    """The loops that pick such a total."""


class Dependences:
    """Temporaries count as if every iteration that starts them afresh had its own copy."""

    def __init__(self, whole: Nest, nest: LoopNest) -> None:
        self.model, self._whole, self._nest = Model.of(whole), whole, nest
        written = dict.fromkeys(statement.writes or "" for statement in nest.statements)
        self.private = {
            name: loops
            for name in written
            if name in whole.temporaries and (loops := self._private_loops(name))
        }
        """For each temporary, the loops across which it carries nothing."""
        self._found: dict[tuple[Block, Block], list[Dependence]] = {}
        self._short: dict[Loop, bool] = {}
        runs = groupby(nest.statements, key=self._outer_path)
        self.blocks = [block for path, run in runs for block in self._blocks(list(run), len(path))]

    def _private_loops(self, name: str) -> tuple[str, ...]:
        model, users = self.model, self._whole.users[name]
        depth = model.shared_depth(users[0], users[-1])
        indexed = free_names(tuple(indices(each.target) for each in self._whole.writers(name)))
        while not indexed.isdisjoint(users[0].loops[:depth]):
            depth -= 1
        for read in model.reads(name):
            found = sources(model, read) if depth else None
            for write, relation in (*found.last, *found.since) if found else ():
                if write is None:
                    return ()
                while not relation.is_subset(in_one_iteration(relation, depth)):
                    depth -= 1
        return users[0].loops[:depth]

    def _outer_path(self, statement: Statement) -> tuple[Loop, ...]:
        """The loops around a statement, less the short innermost ones, which stay as they are."""
        path = self._whole.paths[statement]
        while len(path) > 1 and self._is_short(path[-1]):
            path = path[:-1]
        return path

    def _is_short(self, loop: Loop) -> bool:
        if loop not in self._short:
            inames = [inner.iname for inner in loops_in([loop])]
            self._short[loop] = (
                self._are_short(inames)
                and math.prod(self._nest.trips(iname) or 1 for iname in inames) <= _MOST_UNROLLED
                and self._product(loop.statements) is None
            )
        return self._short[loop]

    def _are_short(self, inames: Sequence[str]) -> bool:
        return not any(self._nest.is_long(iname, SHORT) for iname in inames)

    def _product(self, statements: Sequence[Statement]) -> Contraction | None:
        found = products(self._whole, statements)
        return next((c for c in found if not self._are_short(c.depth)), None)

    def _blocks(self, run: Sequence[Statement], depth: int) -> Iterator[Block]:
        joined = set[int]()
        for (first, a), (last, b) in combinations(enumerate(run), 2):
            if not joined.issuperset(range(first, last)) and self._belong_together(a, b, depth):
                joined.update(range(first, last))
        stops = [position + 1 for position in range(len(run)) if position not in joined]
        loops = run[0].loops[:depth]
        for start, stop in zip([0, *stops], stops):
            statements = tuple(run[start:stop])
            parts = (_outer(self.model.instances(s), SET, depth) for s in statements)
            instances = reduce(isl.Set.union, parts).coalesce()
            costs = {iname: self._nest.stride_cost(iname, statements) for iname in loops}
            yield Block(statements, loops, instances, costs, self._product(statements))

    def _belong_together(self, a: Statement, b: Statement, depth: int) -> bool:
        are_branches = a.writes == b.writes and bool(a.guards and b.guards)
        if are_branches or self.model.shared_depth(a, b) > depth:
            return True
        for name in self._whole.temporaries.keys() & {a.writes, b.writes}:
            is_local = len(self.private.get(name, ())) >= depth
            is_scalar = not self._whole.temporaries[name].shape
            if (is_local or is_scalar) and a.touches(name) and b.touches(name):
                return True
        return any(not in_one_iteration(d.relation, depth - 1).is_empty() for d in self._of(b, a))

    def between(self, first: Block, second: Block) -> list[Dependence]:
        if (first, second) not in self._found:
            merged: dict[tuple[bool, frozenset[str]], Relation] = {}
            for a, b in product(first.statements, second.statements):
                for found in self._of(a, b):
                    key = (found.is_ordered, found.picks)
                    relation = _outer(found.relation, IN, len(first.loops))
                    relation = _outer(relation, OUT, len(second.loops))
                    merged[key] = relation.union(merged.get(key, relation))
            if first is second:
                same = first.instances.identity()
                merged = {key: relation.subtract(same) for key, relation in merged.items()}
            self._found[first, second] = [
                Dependence(relation.coalesce(), *key)
                for key, relation in merged.items()
                if not relation.is_empty()
            ]
        return self._found[first, second]

    def _of(self, a: Statement, b: Statement) -> Iterator[Dependence]:
        model = self.model
        for one, other in product(self._distinct(a), self._distinct(b)):
            if one.array != other.array or not (one.is_write or other.is_write):
                continue
            relation = model.conflict(one, other).intersect(model.before(a, b))
            relation = in_one_iteration(relation, len(self.private.get(one.array, ())))
            if relation.is_empty():
                continue
            if one.accumulates is None or one.accumulates != other.accumulates:
                yield Dependence(relation, True)
                continue
            picks = free_names((indices(one.node), indices(other.node)))
            if not (one.affine and other.affine):
                picks = {*a.loops, *b.loops}
            yield Dependence(relation, False, frozenset(picks))

    def _distinct(self, statement: Statement) -> list[Access]:
        """The accesses, less the reads that the write makes redundant."""
        *reads, write = self.model.accesses(statement)
        distinct = {(a.array, id(a.relation), a.accumulates): a for a in (*reads, write)}
        return list(distinct.values())


def products(whole: Nest, statements: Sequence[Statement]) -> Iterator[Contraction]:
    """The contractions that have rows and columns, also those that work in place."""
    for statement in statements:
        found = find_contractions(whole, [statement])
        if not found and statement.accumulation and statement.writes not in whole.temporaries:
            # The loop that it sums over may hold other users of the array.
            found = find_contractions(replace(whole, statements=(statement,)))
        yield from (contraction for contraction in found if contraction.columns)


def _outer(points: Any, kind: Any, depth: int) -> Any:
    """A set or a map without the dimensions of the loops below some depth."""
    return points.project_out(kind, depth, points.dim(kind) - depth)
