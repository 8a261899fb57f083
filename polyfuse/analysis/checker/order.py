"""The quick half of the proof: conflicting accesses still happen in their old order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from polyfuse.analysis.accesses import Access, Relation
from polyfuse.analysis.checker.origins import Correspondence
from polyfuse.analysis.violations import (
    Violation,
    Witness,
    conflict_violation,
    element_of,
    element_text,
)
from polyfuse.ir.expressions import name_of
from polyfuse.ir.statements import Statement


@dataclass(frozen=True)
class Swap:
    """Instances of `first` that now run before instances of `second`, and used to run after."""

    first: Access
    second: Access
    relation: Relation

    @property
    def only_reassociates(self) -> bool:
        return (
            self.first.accumulates is not None and self.first.accumulates == self.second.accumulates
        )


class OrderCheck:
    def __init__(self, pairing: Correspondence) -> None:
        self._pairing = pairing
        self._reversals: dict[object, Relation | None] = {}
        old, new = pairing.old.nest, pairing.new.nest
        shapes: dict[object, int] = {}
        self._shape = {
            statement: shapes.setdefault(
                (new.paths[statement], old.paths[anchor.old], id(anchor.relation)), len(shapes)
            )
            for statement, anchor in pairing.anchors.items()
        }
        places = [old.positions[anchor.old] for anchor in pairing.anchors.values()]
        self._same_text_order = all(a < b for a, b in pairwise(places))

    def swaps(self, array: str) -> Iterator[Swap]:
        """The conflicts on an array whose order has changed, among statements with counterparts."""
        accesses = self._distinct(self._pairing.new.by_array[array])
        for first in accesses:
            for second in accesses:
                if first.is_write or second.is_write:
                    reversal = self.reversal(first.statement, second.statement)
                    if reversal is not None:
                        swapped = self._pairing.new.conflict(first, second).intersect(reversal)
                        if not swapped.is_empty():
                            yield Swap(first, second, swapped)

    def _distinct(self, accesses: list[Access]) -> list[Access]:
        """Of accesses that differ only in their place in one loop body, the first and the last."""
        accesses = [access for access in accesses if access.statement in self._shape]
        if not self._same_text_order:
            return accesses
        alike: dict[object, list[Access]] = {}
        for access in accesses:
            key = (self._shape[access.statement], id(access.relation), access.is_write)
            alike.setdefault((key, access.accumulates), []).append(access)
        return [access for run in alike.values() for access in dict.fromkeys((run[0], run[-1]))]

    def reversal(self, a: Statement, b: Statement) -> Relation | None:
        """The instances of `a` that run before instances of `b` now, and ran after them before."""
        old, new = self._pairing.old, self._pairing.new
        from_a, from_b = self._pairing.anchors[a], self._pairing.anchors[b]
        is_ahead = new.nest.positions[a] < new.nest.positions[b]
        was_behind = old.nest.positions[from_b.old] < old.nest.positions[from_a.old]
        key = (self._shape[a], self._shape[b], is_ahead, was_behind)
        if key not in self._reversals:
            depth, old_depth = new.shared_depth(a, b), old.shared_depth(from_a.old, from_b.old)
            self._reversals[key] = None
            unchanged = (
                depth == old_depth
                and not (is_ahead and was_behind)
                and all(
                    getattr(anchor.values[level], "name", None) == a.loops[level]
                    for anchor in (from_a, from_b)
                    for level in range(depth)
                )
            )
            if not unchanged and (depth or is_ahead) and (old_depth or was_behind):
                was_after = old.before(from_b.old, from_a.old).reverse()
                pulled = from_a.relation.apply_range(was_after).apply_range(
                    from_b.relation.reverse()
                )
                reversal = pulled.intersect(new.before(a, b))
                self._reversals[key] = None if reversal.is_empty() else reversal
        return self._reversals[key]

    def violation(self, swap: Swap) -> Violation:
        pairing, first, second = self._pairing, swap.first, swap.second
        sample = Witness.of(swap.relation)
        early = pairing.old_instance(first.statement, sample.left, sample)
        late = pairing.old_instance(second.statement, sample.right, sample)
        index = element_of(pairing.new, first, sample, sample.left)
        verb = "write" if first.is_write else "read"
        other = "writes" if second.is_write else "reads"
        where = (
            f" in `{name_of(second.statement.target)} = ...`" if early.point == late.point else ""
        )
        sentence = (
            f"{early.subject} would {verb} {element_text(first, index)} before {late}{where} "
            f"{other} it."
        )
        return conflict_violation(sentence, sample, (early, late), (first, second), index)
