"""A nest as blocks of statements that move together, and the dependences between the blocks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations, groupby, product
from typing import Any

import islpy as isl

from polyfuse.analysis.accesses import Access, Model, Relation
from polyfuse.analysis.contractions import Contraction, find_contractions
from polyfuse.analysis.dataflow import sources
from polyfuse.kernel.expressions import free_names, indices
from polyfuse.kernel.nest import Nest
from polyfuse.kernel.regions import IN, OUT
from polyfuse.kernel.statements import Statement
from polyfuse.schedule.nests import LoopNest


@dataclass(frozen=True, eq=False)
class Block:
    """Neighbours in one loop body that share scalars or form a recurrence."""

    statements: tuple[Statement, ...]
    instances: Any
    """An isl set with a dimension for each loop."""
    stride_costs: Mapping[str, float]
    contraction: Contraction | None
    """Its matrix product, or the like, if it has one."""

    @property
    def loops(self) -> tuple[str, ...]:
        return self.statements[0].loops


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
        runs = groupby(nest.statements, key=whole.paths.__getitem__)
        self.blocks = [block for _, run in runs for block in self._blocks(list(run))]

    def _private_loops(self, name: str) -> tuple[str, ...]:
        model, users = self.model, self._whole.users[name]
        depth = model.shared_depth(users[0], users[-1])
        indexed = free_names(tuple(indices(u.target) for u in users if u.writes == name))
        while not indexed.isdisjoint(users[0].loops[:depth]):
            depth -= 1
        for read in (access for access in model.by_array[name] if not access.is_write):
            found = sources(model, read) if depth else None
            for write, relation in (*found.last, *found.since) if found else ():
                if write is None:
                    return ()
                while not relation.is_subset(_in_one_iteration(relation, depth)):
                    depth -= 1
        return users[0].loops[:depth]

    def _blocks(self, run: Sequence[Statement]) -> Iterator[Block]:
        joined = set[int]()
        for (first, a), (last, b) in combinations(enumerate(run), 2):
            if not joined.issuperset(range(first, last)) and self._belong_together(a, b):
                joined.update(range(first, last))
        stops = [position + 1 for position in range(len(run)) if position not in joined]
        for start, stop in zip([0, *stops], stops):
            statements = tuple(run[start:stop])
            instances = reduce(isl.Set.union, map(self.model.instances, statements)).coalesce()
            costs = {i: self._nest.stride_cost(i, statements) for i in statements[0].loops}
            products = [c for c in find_contractions(self._whole, statements) if c.columns]
            yield Block(statements, instances, costs, products[0] if products else None)

    def _belong_together(self, a: Statement, b: Statement) -> bool:
        for name in self._whole.temporaries.keys() & {a.writes, b.writes}:
            if not self._whole.temporaries[name].shape and a.touches(name) and b.touches(name):
                return True
        outer = len(a.loops) - 1
        return any(not _in_one_iteration(d.relation, outer).is_empty() for d in self._of(b, a))

    def between(self, first: Block, second: Block) -> list[Dependence]:
        if (first, second) not in self._found:
            merged: dict[tuple[bool, frozenset[str]], Relation] = {}
            for a, b in product(first.statements, second.statements):
                for found in self._of(a, b):
                    key = (found.is_ordered, found.picks)
                    merged[key] = found.relation.union(merged.get(key, found.relation))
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
            relation = _in_one_iteration(relation, len(self.private.get(one.array, ())))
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
        key = lambda access: (access.array, id(access.relation), access.accumulates)  # noqa: E731
        return list({key(access): access for access in (*reads, write)}.values())


def _in_one_iteration(relation: Relation, depth: int) -> Relation:
    for level in range(depth):
        relation = relation.equate(IN, level, OUT, level)
    return relation
