"""What is known at one place in a device function."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import pymbolic.primitives as p

from polyfuse.codegen.values import Value
from polyfuse.ir.expressions import Expr, add, free_names, multiply
from polyfuse.ir.regions import Region
from polyfuse.ir.statements import Statement


@dataclass
class Lanes:
    """The `vec` loop whose iterations run together. In C, its iname is that of the first lane."""

    iname: str
    width: int
    private: frozenset[str]
    """The temporaries of which each iteration has its own."""
    varying: set[str]
    """The iname, and those of the private temporaries that differ between lanes."""
    taken_as_uniform: set[str] = field(default_factory=set)
    accumulators: dict[Statement, Value] = field(default_factory=dict)
    """The vector in which each accumulation collects its terms until the loop ends."""
    wanted: Value | None = None
    """The mask of a vector that has lanes to spare. Their private temporaries don't matter."""
    first: Expr | None = None
    """Where the loop starts, if every vector starts a whole number of vectors after that."""
    streamed: Mapping[Expr, str] = field(default_factory=dict)
    """The targets that fill a cache line, each with the flag that sends it past the caches."""
    loaded: Mapping[Expr, Value] = field(default_factory=dict)
    """The reads whose values are in registers already."""

    def varies(self, expr: Expr) -> bool:
        return not self.varying.isdisjoint(free_names(expr))

    def step(self, index: Expr) -> Expr | None:
        """How much an integer grows from each lane to the next, if that is the same for all."""
        if not self.varies(index):
            return 0
        if isinstance(index, p.Variable):
            return 1 if index.name == self.iname else None
        if isinstance(index, p.Sum):
            steps = [self.step(term) for term in index.children]
            return None if any(step is None for step in steps) else add(*steps)
        if isinstance(index, p.Product):
            varying = [factor for factor in index.children if self.varies(factor)]
            step = self.step(varying[0]) if len(varying) == 1 else None
            others = (factor for factor in index.children if factor is not varying[0])
            return None if step is None else multiply(step, *others)
        return None

    def as_rows(self, index: Expr) -> tuple[Expr, Expr, Expr] | None:
        """`row`, `first` and `step` in `first + row*step`, where only `row` varies."""
        terms = index.children if isinstance(index, p.Sum) else (index,)
        term, *others = filter(self.varies, terms)
        factors = term.children if isinstance(term, p.Product) else (term,)
        row, *more = filter(self.varies, factors)
        if others or more or row is index:
            return None
        first = add(0, *(each for each in terms if each is not term))
        return row, first, multiply(1, *(each for each in factors if each is not row))


@dataclass(frozen=True)
class Scope:
    values: Mapping[str, Value]
    """The inames and the scalar parameters."""
    context: Region
    """What holds in the iterations that run this code."""
    everywhere: Region
    """What holds in the lanes that are masked off too."""
    lanes: Lanes | None = None
    mask: Value | None = None
    copies: int = 1
    """How many times unrolling repeats this code."""
    is_edge: bool = False
    """Inside the version of a tile that is known not to be full."""

    def given(self, facts: Region) -> Scope:
        """Under a condition that is the same in all lanes."""
        context = self.context.intersect(facts)
        if self.everywhere is self.context:
            return replace(self, context=context, everywhere=context)
        return replace(self, context=context, everywhere=self.everywhere.intersect(facts))

    def with_value(self, name: str, value: Value) -> Scope:
        return replace(self, values={**self.values, name: value})

    def varies(self, expr: Expr) -> bool:
        return self.lanes is not None and self.lanes.varies(expr)
