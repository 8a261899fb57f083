"""The exact half of the proof: each statement computes what its counterpart did.

The argument is an induction over the new kernel's execution. Two expressions are compared over a
relation between new and old instances. Two reads agree if they get their value from counterparts,
or from the same element of an input. Statements without a counterpart, such as the copies of a
prefetch, are looked through.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import islpy as isl
import pymbolic.primitives as p

from polyfuse.adapter import TypeCast
from polyfuse.analysis.accesses import Access, Model, Relation
from polyfuse.analysis.checker.order import OrderCheck, Swap
from polyfuse.analysis.checker.origins import Correspondence
from polyfuse.analysis.checker.rounding import RoundingCheck, require_same_meaning
from polyfuse.analysis.checker.wrong_values import (
    Pairs,
    differs,
    maybe_unwritten,
    wrong_source,
    wrong_updates,
)
from polyfuse.analysis.dataflow import Sources, final_read, last_if_it_runs, sources
from polyfuse.analysis.violations import Violation
from polyfuse.ir.conversions import is_index_mark, is_mark
from polyfuse.ir.expressions import (
    Expr,
    free_names,
    identical,
    indices,
    is_constant,
    is_reference,
    linear_form,
    name_of,
    operands,
    simplify_index,
    substitute,
)
from polyfuse.ir.places import INDEX, WHOLE_VALUE
from polyfuse.ir.reductions import Accumulation
from polyfuse.ir.statements import Statement

_MAX_COPY_DEPTH = 64


class ValueCheck:
    def __init__(
        self,
        pairing: Correspondence,
        order: OrderCheck,
        same_writes: Collection[str],
        reassociated: Collection[str],
    ) -> None:
        """On the arrays in `same_writes`, the writes correspond and no conflict has swapped."""
        self._pairing, self._old, self._new = pairing, pairing.old, pairing.new
        self._order, self._same_writes, self._reassociated = order, same_writes, reassociated
        # On these, counterparts are known to see the same values.
        self._settled = {
            name
            for name in same_writes
            if all(user in pairing.anchors for user in self._new.nest.users[name])
        }
        self._rounding = RoundingCheck(self._old.nest, self._new.nest)
        self._constant = (
            self._old.nest.arrays.keys() - self._old.nest.written - self._new.nest.written
        )

    def check_statement(self, statement: Statement, only: Any = None) -> None:
        """With `only`, a set of the counterpart's instances, the others may change."""
        anchor = self._pairing.anchors[statement]
        relation = anchor.relation if only is None else anchor.relation.intersect_range(only)
        if only is not None and relation.is_empty():
            return
        old, everywhere = anchor.old, Pairs(statement, anchor.old, relation)
        pairs = replace(everywhere, conditions=statement.guards)
        if statement.accumulation and old.accumulation and statement.writes in self._reassociated:
            if statement.accumulation.operation is not old.accumulation.operation:
                raise differs(pairs, statement.value, old.value)
            self._same(pairs, _terms(statement.accumulation), _terms(old.accumulation))
        else:
            self._same(pairs, statement.value, old.value)
        self._same_guards(everywhere, statement.guards, old.guards)
        for name in self._old.nest.bound_variables(old):
            self._same(everywhere, p.Variable(name), p.Variable(name))
        if not (self._new.accesses(statement)[-1].affine and self._old.accesses(old)[-1].affine):
            self._same_indices(pairs, indices(statement.target), indices(old.target))
        self._rounding.require_same_storage(statement, old)

    def check_output(self, name: str) -> None:
        new, old = final_read(self._new, name), final_read(self._old, name)
        self._same_reads(Pairs(new.statement, old.statement, new.relation), new, old)

    def _same(self, pairs: Pairs, new: Expr, old: Expr) -> None:
        new_reads = self._reads(self._new, pairs.new, new)
        old_reads = self._reads(self._old, pairs.old, old)
        if new_reads and old_reads and name_of(new) == name_of(old) and type(new) is type(old):
            name = name_of(new)
            if name in self._constant or (name in self._settled and not pairs.depth):
                return self._same_indices(pairs, indices(new), indices(old))
        if new_reads or old_reads:
            for new_read, old_read in product(new_reads or [new], old_reads or [old]):
                self._same_reads(pairs, new_read, old_read)
            return None
        if self._same_integers(pairs, new.child if is_index_mark(new) else new, old):
            return None
        if not _same_node(new, old):
            raise differs(pairs, new, old)
        places, conditions = pairs.place.of_operands(new), _conditions_of_operands(new)
        for place, given, *parts in zip(places, conditions, operands(new), operands(old)):
            self._same(replace(pairs, place=place, conditions=pairs.conditions + given), *parts)
        return None

    def _same_guards(self, pairs: Pairs, new: tuple[Expr, ...], old: tuple[Expr, ...]) -> None:
        if len(new) != len(old):
            raise differs(pairs, new, old)
        for position, guards in enumerate(zip(new, old)):
            self._same(replace(pairs, conditions=new[:position]), *guards)

    def _same_indices(self, pairs: Pairs, new: Expr, old: Expr) -> None:
        self._same(replace(pairs, place=INDEX), new, old)

    @staticmethod
    def _reads(model: Model, statement: Statement, node: Expr) -> list[Access]:
        if not is_reference(node) or name_of(node) not in model.nest.arrays:
            return []
        found = [a for a in model.accesses(statement) if not a.is_write and identical(a.node, node)]
        return list({id(access.relation): access for access in found}.values())

    def _same_integers(self, pairs: Pairs, new: Expr, old: Expr) -> bool:
        """Whether both are affine and equal. It raises if they are affine and differ."""
        if isinstance(new, tuple) or (is_constant(new) and is_constant(old)):
            return False
        if not (
            free_names(old) <= self._old.nest.integers
            and free_names(new) <= self._new.nest.integers
        ):
            return False
        if not pairs.depth:
            # Mostly the text settles it. isl is slow, above all where there are divisions.
            values = self._pairing.anchors[pairs.new].values
            moved, form = substitute(old, dict(zip(pairs.old.loops, values))), linear_form(new)
            if form is not None and form == linear_form(moved):
                return True
            if identical(new, moved) or identical(new, simplify_index(moved)):
                return True
        if not (self._new.is_affine(pairs.new, [new]) and self._old.is_affine(pairs.old, [old])):
            return False
        equal = self._new.function(pairs.new, [new]).apply_range(
            self._old.function(pairs.old, [old]).reverse()
        )
        if not pairs.relation.is_subset(equal):
            raise differs(pairs, new, old)
        return True

    def _same_reads(self, pairs: Pairs, new: Access | Expr, old: Access | Expr) -> None:
        """Compare two values of which at least one is read from memory."""
        if pairs.depth > _MAX_COPY_DEPTH:
            raise Violation(
                "A value passes through too many copies.", proven=False, kind="expression"
            )
        if self._same_reductions(pairs, new, old):
            return
        if isinstance(new, Access) and isinstance(old, Access) and self._are_final(new, old):
            self._same_indices(pairs, indices(new.node), indices(old.node))
            return
        if isinstance(old, Access) and (write := self._inlined_write(pairs, new, old)):
            self._same_as_inlined(pairs, new, old, write)
            return
        for rest in self._look_through(pairs, new, old, on_new_side=True):
            for left in self._look_through(rest, old, new, on_new_side=False):
                if not (isinstance(new, Access) and isinstance(old, Access)):
                    raise differs(left, getattr(new, "node", new), getattr(old, "node", old))
                self._same_sources(left, new, old)

    def _inlined_write(self, pairs: Pairs, new: Access | Expr, old: Access) -> Access | None:
        """The only write to an array which the old statement reads, and the new one does not."""
        if isinstance(new, Access) or old.array in pairs.new.reads:
            return None
        writes = self._old.writes(old.array)
        if len(writes) != 1:
            return None
        source = writes[0].statement
        is_plain = not source.accumulation and not self._old.nest.bound_variables(source)
        return writes[0] if is_plain and writes[0].affine and old.affine else None

    def _same_as_inlined(self, pairs: Pairs, new: Expr, old: Access, write: Access) -> None:
        """The write must have run for each element that is read."""
        reading = pairs.relation.intersect_range(old.relation.domain())
        last = last_if_it_runs(self._old, old, write)
        if not reading.range().is_subset(last.domain()):
            raise maybe_unwritten(old, write)
        if reading.is_empty():
            return
        at_write = Pairs(pairs.new, write.statement, reading.apply_range(last), pairs.depth + 1)
        for guard in write.statement.guards:
            if not any(self._agree(at_write, given, guard) for given in pairs.conditions):
                raise maybe_unwritten(old, write)
        self._through(pairs, write.statement, at_write.relation.reverse(), old, new, False)

    def _agree(self, pairs: Pairs, new: Expr, old: Expr) -> bool:
        try:
            self._same(pairs, new, old)
        except Violation:
            return False
        return True

    def _are_final(self, new: Access, old: Access) -> bool:
        """Whether both read one array after its last write, when it is as good as an input."""
        name = new.array
        if (
            name != old.array
            or name not in self._same_writes
            or type(new.node) is not type(old.node)
        ):
            return False
        return not self._new.nest.private_axes.get(name) and all(
            model.nest.positions[user] < model.nest.positions.get(read.statement, -1)
            and not model.shared_depth(user, read.statement)
            for model, read in ((self._new, new), (self._old, old))
            for user in model.nest.writers(name)
        )

    def _look_through(
        self, pairs: Pairs, read: Access | Expr, other: Access | Expr, *, on_new_side: bool
    ) -> Iterator[Pairs]:
        """Compare where `read` gets its value from a statement without a counterpart, by way of
        that statement's expression. Yield the pairs that remain, if any."""
        model = self._new if on_new_side else self._old
        remaining = pairs.relation if on_new_side else pairs.relation.reverse()
        if isinstance(read, Access):
            remaining = remaining.intersect_domain(read.relation.domain())
            found = sources(model, read, reassociate=read.array in self._reassociated)
            for write, relation in found.last:
                if write is None or not self._is_transparent(write, other, on_new_side):
                    continue
                for _, changed in found.since:
                    relation = relation.subtract_domain(changed.domain())
                through = remaining.apply_domain(relation)
                if through.is_empty():
                    continue
                remaining = remaining.subtract_domain(relation.domain())
                self._through(pairs, write.statement, through, read, other, on_new_side)
        if not remaining.is_empty():
            yield replace(pairs, relation=remaining if on_new_side else remaining.reverse())

    def _through(
        self,
        pairs: Pairs,
        source: Statement,
        relation: Relation,
        read: Access,
        other: Access | Expr,
        on_new_side: bool,
    ) -> None:
        """Compare `other` with what `source` stored. `relation` goes from its instances."""
        nest, depth = (self._new if on_new_side else self._old).nest, pairs.depth + 1
        inner, place = self._rounding.unwrapped(
            nest, source, other, pairs.place, is_final=read.statement.target is None
        )
        if isinstance(inner, Access):
            place = WHOLE_VALUE
        require_same_meaning(nest, source, place)
        if on_new_side:
            self._resume(Pairs(source, pairs.old, relation, depth, place), source.value, inner)
        else:
            resumed = Pairs(pairs.new, source, relation.reverse(), depth, place, pairs.conditions)
            self._resume(resumed, inner, source.value)

    def _resume(self, pairs: Pairs, new: Access | Expr, old: Access | Expr) -> None:
        if not isinstance(new, Access) and not isinstance(old, Access):
            return self._same(pairs, new, old)
        news = [new] if isinstance(new, Access) else self._reads(self._new, pairs.new, new) or [new]
        olds = [old] if isinstance(old, Access) else self._reads(self._old, pairs.old, old) or [old]
        for new_read, old_read in product(news, olds):
            self._same_reads(pairs, new_read, old_read)
        return None

    def _is_transparent(self, write: Access, other: Access | Expr, on_new_side: bool) -> bool:
        statement = write.statement
        if not write.exact or statement.part == "update":
            return False
        if on_new_side:
            return statement not in self._pairing.anchors
        is_inlined = not isinstance(other, Access) and not statement.accumulation
        return is_inlined or not self._pairing.copies[statement]

    def _same_reductions(self, pairs: Pairs, new: Access | Expr, old: Access | Expr) -> bool:
        """Compare the results of two reductions that are not counterparts, term by term."""
        sides = []
        for model, read, reader in ((self._new, new, pairs.new), (self._old, old, pairs.old)):
            if not isinstance(read, Access) or not model.nest.accumulators.get(read.array):
                return False
            parts = [s for s in model.nest.users[read.array] if s.writes == read.array and s.part]
            if len(parts) != 2 or reader in parts:
                return False
            start, update = parts
            terms = model.function(reader, [*map(p.Variable, start.loops)]).apply_range(
                model.function(update, [*map(p.Variable, start.loops)]).reverse()
            )
            own = [p.Variable(iname) for iname in update.loops if iname not in start.loops]
            sides.append((update, terms, model.function(update, own)))
        (new_update, new_terms, new_counter), (old_update, old_terms, old_counter) = sides
        anchor = self._pairing.anchors.get(new_update)
        if anchor is not None and anchor.old is old_update:
            return False
        assert new_update.accumulation and old_update.accumulation
        alike = (
            new_update.accumulation.operation is old_update.accumulation.operation
            and new_counter.dim(isl.dim_type.out) == old_counter.dim(isl.dim_type.out)
            and pairs.relation.domain_map()
            .apply_range(new_terms)
            .apply_range(new_counter)
            .is_equal(pairs.relation.range_map().apply_range(old_terms).apply_range(old_counter))
        )
        if not alike:
            raise differs(pairs, new_update.value, old_update.value)
        relation = pairs.relation.apply_domain(new_terms).apply_range(old_terms)
        relation = relation.intersect(new_counter.apply_range(old_counter.reverse()))
        inner = Pairs(new_update, old_update, relation, pairs.depth + 1)
        self._same(inner, _terms(new_update.accumulation), _terms(old_update.accumulation))
        self._same(inner, new_update.guards, old_update.guards)
        return True

    def _same_sources(self, pairs: Pairs, new: Access, old: Access) -> None:
        if not (new.affine and old.affine):
            if new.array != old.array:
                raise differs(pairs, new.node, old.node)
            self._same_indices(pairs, indices(new.node), indices(old.node))
        found = sources(self._new, new, reassociate=new.array in self._reassociated)
        wanted = sources(self._old, old, reassociate=old.array in self._reassociated)
        starts_as_zeros = all(
            getattr(model.nest.arrays[read.array], "initializer", False) is None
            for model, read in ((self._new, new), (self._old, old))
        )
        for (write, relation), (old_write, old_relation) in product(found.last, wanted.last):
            if write is None and old_write is None and starts_as_zeros:
                continue
            both = pairs.relation.intersect_domain(relation.domain()).intersect_range(
                old_relation.domain()
            )
            if write is None and old_write is None and new.array == old.array:
                agreeing = relation.apply_range(old_relation.reverse())
            elif write and old_write and self._are_counterparts(write, old_write):
                origin = self._pairing.anchors[write.statement].relation
                agreeing = relation.apply_range(origin).apply_range(old_relation.reverse())
            else:
                agreeing = None
            wrong = both if agreeing is None else both.subtract(agreeing)
            if not wrong.is_empty():
                raise wrong_source(
                    self._pairing, wrong, new, old, (write, relation), (old_write, old_relation)
                )

        self._same_updates(pairs, new, old, found, wanted)
        self._same_order(pairs, found)

    def _same_updates(
        self, pairs: Pairs, new: Access, old: Access, found: Sources, wanted: Sources
    ) -> None:
        """The writes that may have changed the value, or added to it, must be the same ones."""
        readers, olds = pairs.relation.domain_map(), pairs.relation.range_map()
        expected = {write.statement: olds.apply_range(part) for write, part in wanted.since}
        for write, part in found.since:
            anchor = self._pairing.anchors.get(write.statement)
            seen = readers.apply_range(part)
            if seen.is_empty():
                continue
            if anchor is None or anchor.old not in expected:
                raise wrong_updates(self._pairing, pairs, new, write, seen)
            origins = seen.apply_range(anchor.relation)
            if not origins.is_subset(expected[anchor.old]) or not anchor.relation.is_injective():
                raise wrong_updates(self._pairing, pairs, new, write, seen)
            expected[anchor.old] = expected[anchor.old].subtract(origins)
        for write, _ in wanted.since:
            if not expected[write.statement].is_empty():
                raise wrong_updates(self._pairing, pairs, old, write, expected[write.statement])

    def _same_order(self, pairs: Pairs, found: Sources) -> None:
        """Unless those writes commute, they must come in the same order."""
        for (first, one), (second, other) in product(found.since, repeat=2):
            if first.accumulates and first.accumulates == second.accumulates:
                continue
            anchored = {first.statement, second.statement} <= self._pairing.anchors.keys()
            reversal = self._order.reversal(first.statement, second.statement) if anchored else None
            if reversal is not None:
                seen = one.intersect_domain(pairs.relation.domain()).reverse().apply_range(other)
                together = seen.intersect(self._new.conflict(first, second))
                if not (swapped := together.intersect(reversal)).is_empty():
                    raise self._order.violation(Swap(first, second, swapped))

    def _are_counterparts(self, new: Access, old: Access) -> bool:
        anchor = self._pairing.anchors.get(new.statement)
        return anchor is not None and anchor.old is old.statement


def _terms(accumulation: Accumulation) -> Expr:
    """The value with a constant for the total. It keeps the grouping, which decides the types."""
    term = accumulation.contribution
    if len(operands(accumulation.value)) == 2 and accumulation.path == (1,):
        return accumulation.operation.update(0.0, term)
    return accumulation.onto(0.0)


def _conditions_of_operands(node: Expr) -> list[tuple[Expr, ...]]:
    """For each operand, what holds wherever its value counts."""
    if isinstance(node, p.If):
        return [(), _conjuncts(node.condition), (p.LogicalNot(node.condition),)]
    if isinstance(node, p.LogicalAnd):
        return [node.children[:position] for position in range(len(node.children))]
    return [()] * len(operands(node))


def _conjuncts(condition: Expr) -> tuple[Expr, ...]:
    return (condition, *condition.children) if isinstance(condition, p.LogicalAnd) else (condition,)


def _same_node(new: Expr, old: Expr) -> bool:
    """Whether two nodes do the same with their operands."""
    if is_constant(new) or is_constant(old):
        return identical(new, old)
    if isinstance(new, p.Variable) and isinstance(old, p.Variable):
        return new.name == old.name
    if type(new) is not type(old) or len(operands(new)) != len(operands(old)):
        return False
    if isinstance(new, p.Call):
        return name_of(new) == name_of(old)
    if isinstance(new, TypeCast):
        return new.type == old.type
    if is_mark(new):
        return new.prefix == old.prefix
    if isinstance(new, p.Comparison):
        return new.operator == old.operator
    return not isinstance(new, p.Lookup) or new.name == old.name
