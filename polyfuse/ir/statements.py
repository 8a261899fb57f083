"""The statement: one assignment or barrier, with the loops and conditions under which it runs."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

import pymbolic.primitives as p

from polyfuse.ir import regions
from polyfuse.ir.expressions import Expr, free_names, indices, name_of
from polyfuse.ir.reductions import Accumulation, Operation, find_accumulation
from polyfuse.ir.regions import Region


@dataclass(frozen=True, eq=False)
class Statement:
    """`target = value`, at each point of `region` where all `guards` hold."""

    id: str
    instruction: str
    """The id of the loopy instruction that this statement is, or is a part of."""
    loops: tuple[str, ...]
    region: Region
    target: Expr = None
    """None for a barrier."""
    value: Expr = 0
    guards: tuple[Expr, ...] = ()
    """The conditions that depend on data, in the order in which they are tested."""
    atomic: bool = False
    barrier: str | None = None
    """"local" or "global", for a barrier. Lowering adds "warp": a place that whole warps reach."""
    part: str | None = None
    """"start" or "update", for a part of a reduction."""
    selects: str | None = None
    """The operation, for the two updates of an `argmax` or an `argmin`."""
    shuffle: tuple[Operation, int] | None = None
    """From lowering: each run of so many work-items along l.0 combines its values by shuffles."""

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.target, self.value, *self.guards

    @cached_property
    def writes(self) -> str | None:
        return None if self.target is None else name_of(self.target)

    @cached_property
    def reads(self) -> frozenset[str]:
        """Every name that is read, inames and sizes included."""
        names = free_names((self.value, *self.guards, *indices(self.target)))
        return frozenset(names.union(regions.names_in(self.region)))

    @cached_property
    def accumulation(self) -> Accumulation | None:
        return None if self.target is None else find_accumulation(self.target, self.value)

    def touches(self, name: str | None) -> bool:
        return name == self.writes or name in self.reads


def split_conditions(
    conditions: Iterable[Expr], region: Region, integers: Collection[str]
) -> tuple[Region, tuple[Expr, ...]]:
    """Narrow `region` by the affine conditions, and return the others."""
    rest: tuple[Expr, ...] = ()
    for condition in conditions:
        if isinstance(condition, p.LogicalAnd):
            region, more = split_conditions(condition.children, region, integers)
            rest += more
        elif (holds := regions.to_region(condition, integers)) is not None:
            region = region.intersect(holds).coalesce()
        else:
            rest += (condition,)
    return region, rest
