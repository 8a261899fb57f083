"""A loop nest in isl's terms: which instances there are, what they touch, and in what order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import islpy as isl
import pymbolic.primitives as p

from polyfuse.adapter import LinearSubscript
from polyfuse.analysis.types.inference import Types, infer_types, known_types, models_of
from polyfuse.errors import PolyfuseError
from polyfuse.ir import regions
from polyfuse.ir.conversions import as_index
from polyfuse.ir.dtypes import is_inexact
from polyfuse.ir.expressions import LOGICAL, Expr, identical, is_integer, name_of, rewrite
from polyfuse.ir.nest import Nest
from polyfuse.ir.references import Reference, references
from polyfuse.ir.regions import IN, OUT, Region
from polyfuse.ir.statements import Statement, split_conditions
from polyfuse.ir.type_tags import CallTypes
from polyfuse.ir.variables import declared_dtype

Relation: TypeAlias = Any
"""An `isl.Map`. A statement's instances have one dimension per loop, outermost first."""


@dataclass(frozen=True, eq=False)
class Access:
    statement: Statement
    node: Expr
    array: str
    is_write: bool
    relation: Relation
    """From instances to elements, with the private index first. It covers all that may be."""
    affine: bool
    """Whether the element is known for each instance."""
    certain: bool
    """Whether the access happens at each instance in the relation, whatever the data."""
    accumulates: str | None
    """The operation, for the write of an accumulation and for its read of the old value."""

    @property
    def exact(self) -> bool:
        return self.affine and self.certain


class Model:
    """Builds a nest's relations on demand. Statements of the same shape share them."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self._accesses: dict[Statement, list[Access]] = {}
        self._functions: dict[object, tuple[Region, Relation, bool]] = {}
        self._conflicts: dict[tuple[int, int], Relation] = {}
        self._regions: dict[int, Region] = {}
        self.flows: dict[object, Any] = {}
        """For the dataflow analysis, which keeps its results here."""

    @staticmethod
    def of(nest: Nest) -> Model:
        """The nest's model, which lives as long as the nest does."""
        return vars(nest).get("_model") or vars(nest).setdefault("_model", Model(nest))

    def region(self, statement: Statement) -> Region:
        """Where the statement may run. Equal regions are often the same object."""
        key = id(statement.region)
        if key not in self._regions:
            self._regions[key] = self.nest.static_region(statement)
        return self._regions[key]

    def instances(self, statement: Statement) -> Any:
        return self.function(statement, ()).domain()

    def function(self, statement: Statement, exprs: Sequence[Expr]) -> Relation:
        """From the statement's instances to the values of `exprs`. A non-affine one is free."""
        return self._function(statement.loops, self.region(statement), tuple(exprs))[0]

    def is_affine(self, statement: Statement, exprs: Sequence[Expr]) -> bool:
        return self._function(statement.loops, self.region(statement), tuple(exprs))[1]

    def _function(
        self, loops: tuple[str, ...], region: Region, exprs: tuple[Expr, ...]
    ) -> tuple[Relation, bool]:
        key = (loops, id(region), exprs)
        if key not in self._functions:
            names = [f"'{axis}" for axis in range(len(exprs))]
            graph, affine = region.intersect(self.nest.assumptions), True
            for name, expr in zip(names, exprs):
                value = regions.to_affine(expr, self.nest.integers, region)
                if value is None:
                    affine = False
                else:
                    graph = graph.intersect(value.eq_set(regions.to_affine(p.Variable(name))))
            # The region is kept so that its id stays its own.
            self._functions[key] = (region, self._relation(graph, loops, names), affine)
        return self._functions[key][1:]

    def _relation(self, graph: Region, loops: Sequence[str], names: Sequence[str]) -> Relation:
        graph = regions.only(graph, self.nest.sizes.union(loops, names))
        relation = isl.Map.from_range(regions.over(graph, [*loops, *names]))
        return relation.move_dims(IN, 0, OUT, 0, len(loops))

    def accesses(self, statement: Statement) -> list[Access]:
        """The statement's reads, and then its write."""
        if statement not in self._accesses:
            found = references(self.nest, statement)
            # Any unconditional read of the target will do: they all see the same value.
            candidates = (
                read
                for read in reversed(found[:-1] if self._is_reassociable(statement) else [])
                if identical(read.node, statement.target) and read.region is found[-1].region
            )
            old_value = next(candidates, None)
            self._accesses[statement] = [self._access(r, r is old_value) for r in found]
        return self._accesses[statement]

    @cached_property
    def types(self) -> Types | None:
        """The types, if the kernel declares enough of them."""
        try:
            return infer_types(self.nest, {})
        except PolyfuseError:
            return None

    @cached_property
    def known_types(self) -> Types:
        """The types of those variables whose types no call can change."""
        return known_types(self.nest)

    @property
    def likely_types(self) -> Types:
        """`known_types`, and if possible those of outputs that a call does not supply."""
        is_for_a_call = self.nest.kernel.tags_of_type(CallTypes)
        return self.known_types if is_for_a_call else self.types or self.known_types

    def _is_reassociable(self, statement: Statement) -> bool:
        """Where the types are not known, whoever relies on it calls `assume_any_order`."""
        if statement.accumulation is None:
            return False
        is_logical = statement.accumulation.operation.node in LOGICAL
        if is_logical and self.likely_types.lacks_identity(statement):
            return False
        name = name_of(statement.target)
        model = models_of(self.nest, name)[-1]
        dtype = declared_dtype(self.nest.arrays[name]) or declared_dtype(self.nest.arrays[model])
        is_inferred = dtype is None and model in self.nest.temporaries
        if is_inferred or (dtype is not None and is_inexact(dtype)):
            return True
        types = self.likely_types
        return types.if_known(statement.value) is None or types.can_reassociate(statement)

    def _access(self, reference: Reference, is_old_value: bool) -> Access:
        statement, index = reference.statement, reference.index
        rank = len(self.nest.arrays[reference.array].shape)
        if isinstance(reference.node, LinearSubscript) and rank != 1:
            index = (reference.node,) * rank
        index = (*self.nest.private_index(reference.array, statement), *index)
        region = (
            self.region(statement) if self.nest.bound_variables(statement) else reference.region
        )
        if identical(reference.node, statement.target):
            index = tuple(self._unwrapped(each, region) for each in index)
        relation, affine = self._function(statement.loops, region, index)
        if not affine and (is_old_value or reference.is_write) and statement.guards:
            relation = relation.intersect(self._allowed_by_guards(statement, region, index))
        is_update = is_old_value or (reference.is_write and self._is_reassociable(statement))
        accumulation = statement.accumulation if is_update else None
        return Access(
            statement,
            reference.node,
            reference.array,
            reference.is_write,
            relation,
            affine,
            reference.certain,
            accumulation.operation.name if accumulation else None,
        )

    def _allowed_by_guards(self, statement: Statement, region: Region, index: Any) -> Relation:
        """Conditions on the very index, as computed in a subscript, narrow one from data."""
        names = [f"'{axis}" for axis in range(len(index))]
        places = {as_index(each): p.Variable(name) for each, name in zip(index, names)}
        guards = (rewrite(guard, places.get) for guard in statement.guards)
        graph, _ = split_conditions(guards, region, self.nest.integers.union(names))
        return self._relation(graph, statement.loops, names)

    def _unwrapped(self, index: Expr, region: Region) -> Expr:
        """`(i + 1) % n` by cases, if it wraps around at most once, so that stores can differ."""
        if not isinstance(index, p.Remainder) or is_integer(index.denominator):
            return index
        i, n = index.numerator, index.denominator
        is_near = p.LogicalAnd((p.Comparison(-n, "<=", i), p.Comparison(i, "<", 2 * n)))
        near = regions.to_region(is_near, self.nest.integers)
        if near is None or not region.intersect(self.nest.assumptions).is_subset(near):
            return index
        return p.If(p.Comparison(i, "<", 0), i + n, p.If(p.Comparison(i, "<", n), i, i - n))

    @cached_property
    def by_array(self) -> dict[str, list[Access]]:
        result: dict[str, list[Access]] = {name: [] for name in self.nest.arrays}
        for statement in self.nest.statements:
            for access in self.accesses(statement):
                result[access.array].append(access)
        return result

    def reads(self, name: str) -> list[Access]:
        return [access for access in self.by_array[name] if not access.is_write]

    def writes(self, name: str) -> list[Access]:
        return [access for access in self.by_array[name] if access.is_write]

    def conflict(self, a: Access, b: Access) -> Relation:
        """From `a`'s instances to those of `b` that may touch the same element."""
        key = (id(a.relation), id(b.relation))
        if key not in self._conflicts:
            self._conflicts[key] = a.relation.apply_range(b.relation.reverse())
        return self._conflicts[key]

    def shared_depth(self, a: Statement, b: Statement) -> int:
        """The number of loops that enclose both."""
        return len(self.nest.shared_loops(a, b))

    def before(self, a: Statement, b: Statement) -> Relation:
        """From each point of `a`'s loops to the points of `b`'s that run later."""
        space = isl.Space.alloc(isl.DEFAULT_CONTEXT, 0, len(a.loops), len(b.loops))
        depth = self.shared_depth(a, b)
        if self.nest.positions[a] < self.nest.positions[b]:
            return isl.Map.lex_le_first(space, depth) if depth else isl.Map.universe(space)
        return isl.Map.lex_lt_first(space, depth) if depth else isl.Map.empty(space)
