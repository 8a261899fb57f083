"""Which instance of the old kernel each instance of the new one stands for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter.domains import with_sets
from polyfuse.analysis.accesses import Model, Relation
from polyfuse.analysis.violations import Instance, Violation, Witness, abbreviated
from polyfuse.errors import Counterexample
from polyfuse.ir import regions
from polyfuse.ir.expressions import Expr, free_names
from polyfuse.ir.nest import Nest
from polyfuse.ir.statements import Statement


@dataclass(frozen=True)
class Origin:
    """A claim about where a new instruction comes from. The checker trusts none of it."""

    instruction: str
    inames: Mapping[str, Expr] = field(default_factory=dict)
    """The old inames in terms of the new. One that is left out has kept its name."""


@dataclass(frozen=True, eq=False)
class Anchor:
    """A new statement's counterpart."""

    old: Statement
    values: tuple[Expr, ...]
    """The old statement's loops, in terms of the new statement's."""
    relation: Relation


class Correspondence:
    """Pairs new statements with old ones. Copies and other additions stay unpaired."""

    def __init__(self, before: Nest, after: Nest, origins: Mapping[str, Origin]) -> None:
        self.old, self.new = Model.of(before), Model.of(after)
        self._origins = origins
        self.anchors: dict[Statement, Anchor] = {}
        self.copies: dict[Statement, list[Statement]] = {s: [] for s in before.statements}
        self.untraced: list[Statement] = []
        """The new statements whose claimed origin is not an affine function of their loops."""
        self._one_to_one: dict[object, bool] = {}
        self._agreements: dict[object, bool] = {}
        old_by_id = {statement.id: statement for statement in before.statements}
        old_parts, new_parts = (
            Counter(s.instruction for s in nest.statements if s.part) for nest in (before, after)
        )
        for statement in after.statements:
            origin = origins.get(statement.instruction, Origin(statement.instruction))
            if statement.target is None:
                continue
            if statement.part and old_parts[origin.instruction] != new_parts[statement.instruction]:
                continue
            old = old_by_id.get(
                origin.instruction + statement.id.removeprefix(statement.instruction)
            )
            if old is None or old.target is None:
                continue
            values = tuple(origin.inames.get(iname, p.Variable(iname)) for iname in old.loops)
            in_scope = free_names(values) <= after.sizes.union(statement.loops)
            if in_scope and self.new.is_affine(statement, values):
                self.anchors[statement] = Anchor(old, values, self.new.function(statement, values))
                self.copies[old].append(statement)
            elif in_scope:
                self.untraced.append(statement)

    def at(self, sizes: Mapping[str, int]) -> Correspondence:
        """The same pairs, with some sizes fixed."""
        fixed = regions.point(sizes)

        def narrowed(nest: Nest) -> Nest:
            (assumptions,) = nest.assumptions.intersect(fixed).get_basic_sets()
            return replace(nest, kernel=with_sets(nest.kernel, assumptions=assumptions))

        return Correspondence(narrowed(self.old.nest), narrowed(self.new.nest), self._origins)

    def old_instances(self, statement: Statement) -> Any:
        """The instances of an old statement, at the sizes that the new kernel admits."""
        return self.old.instances(statement).intersect_params(self.new.nest.assumptions)

    def require_no_extra_instances(self) -> None:
        checked = set()
        for statement, anchor in self.anchors.items():
            key = (id(anchor.relation), id(anchor.old.region), id(statement.region))
            if key in checked:
                continue
            checked.add(key)
            extra = anchor.relation.subtract_range(self.old.instances(anchor.old))
            if not extra.is_empty():
                sample = Witness.of(extra)
                instance = Instance(anchor.old, sample.right)
                raise Violation(
                    f"{sample.opening}`{abbreviated(anchor.old)}` would run at {instance}, where "
                    "it did not before.",
                    Counterexample(sample.sizes, (instance.iteration,)),
                )
            old, new = self.old.nest, self.new.nest
            if old.bound_variables(anchor.old) or new.bound_variables(statement):
                values = dict(zip(anchor.old.loops, anchor.values))
                runs = self.new.region(statement)
                expected = regions.substitute(anchor.old.region, values, runs)
                if not expected.intersect(runs).is_equal(statement.region):
                    raise Violation(
                        f"The loop bounds of `{abbreviated(anchor.old)}` depend on data, and have "
                        "changed.",
                        proven=False,
                    )

    def is_one_to_one(self, old: Statement) -> bool:
        """Whether each instance of the old statement runs exactly once."""
        relations = [self.anchors[copy].relation for copy in self.copies[old]]
        key = (id(old.region), old.loops, *map(id, relations))
        if key not in self._one_to_one:
            left, once = self.old_instances(old), True
            for relation in relations:
                once = once and relation.is_injective() and relation.range().is_subset(left)
                left = left.subtract(relation.range())
            self._one_to_one[key] = once and left.is_empty()
        return self._one_to_one[key]

    def has_the_old_target(self, statement: Statement) -> bool:
        """Whether each instance writes where its counterpart did, as far as indices are affine."""
        anchor = self.anchors[statement]
        new, old = self.new.accesses(statement)[-1], self.old.accesses(anchor.old)[-1]
        return new.array == old.array and self._agree(new.relation, anchor, old.relation)

    def uses_the_old_copy(self, statement: Statement, name: str) -> bool:
        """Whether each instance uses the private copy of a temporary that its counterpart did."""
        anchor = self.anchors[statement]
        new = self.new.function(statement, self.new.nest.private_index(name, statement))
        old = self.old.function(anchor.old, self.old.nest.private_index(name, anchor.old))
        return self._agree(new, anchor, old)

    def _agree(self, new: Relation, anchor: Anchor, old: Relation) -> bool:
        key = (id(new), id(anchor.relation), id(old))
        if key not in self._agreements:
            alike = new.dim(regions.OUT) == old.dim(regions.OUT)
            self._agreements[key] = alike and new.is_equal(anchor.relation.apply_range(old))
        return self._agreements[key]

    def old_instance(
        self, statement: Statement, point: tuple[int, ...], sample: Witness
    ) -> Instance:
        """A new instance under the names that it had before, if it had any."""
        anchor = self.anchors.get(statement)
        if anchor is None:
            return Instance(statement, point)
        return Instance(anchor.old, sample.image(anchor.relation, point) or ())
