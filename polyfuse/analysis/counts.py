"""How much a kernel computes, and how much data it must move, at given sizes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import islpy as isl
import numpy as np
import pymbolic.primitives as p

from polyfuse.analysis.accesses import Access, Model
from polyfuse.analysis.cardinality import cardinality
from polyfuse.analysis.dataflow import reads_initial_value, sources
from polyfuse.analysis.inputs import shape_of
from polyfuse.analysis.types.inference import Types
from polyfuse.errors import LimitError
from polyfuse.ir import limits, regions
from polyfuse.ir.dtypes import widened
from polyfuse.ir.expressions import Expr, free_names, is_reference, name_of, operands
from polyfuse.ir.listing import signed_term
from polyfuse.ir.nest import Nest
from polyfuse.ir.regions import PARAM, SET
from polyfuse.ir.statements import Statement


@dataclass(frozen=True)
class Counts:
    flops: int | None
    """Floating-point operations. None if the number of iterations is not known."""
    bytes: int
    """Each element of an argument counts once if its old value is read, and once if written."""
    dtype: np.dtype[Any] | None
    """The real type in which most of the operations are made."""
    exact: bool
    """False if data decide what runs or is touched. The counts are then upper bounds."""


def count(nest: Nest, sizes: Mapping[str, int], types: Types) -> Counts:
    model = Model.of(nest)
    with limits.analysis_budget("Counting operations"):
        runs = {s: count_instances(nest, s, sizes) for s in nest.statements if s.target is not None}
        arguments = [name for name in nest.arrays if name not in nest.temporaries]
        moved = sum(
            _elements_moved(model, name, sizes, runs) * types.storage(name).itemsize
            for name in arguments
            if model.by_array[name]
        )
        exact = all(access.exact for name in arguments for access in model.by_array[name])
    operations: Counter[Any] = Counter()
    for statement, times in runs.items():
        if times is None:
            return Counts(None, moved, None, False)
        counter = _Operations(types)
        for dtype, number in counter.of((statement.value, *statement.guards)).items():
            operations[dtype] += times * number
        exact = exact and counter.exact and not statement.guards
    commonest = (+operations).most_common(1)
    return Counts(operations.total(), moved, commonest[0][0] if commonest else None, exact)


def total(parts: Sequence[Counts]) -> Counts:
    """The counts of kernels that run one after the other."""
    flops = [part.flops for part in parts if part.flops is not None]
    busiest = max(parts, key=lambda part: part.flops or 0, default=None)
    return Counts(
        sum(flops) if len(flops) == len(parts) else None,
        sum(part.bytes for part in parts),
        busiest.dtype if busiest else None,
        all(part.exact for part in parts),
    )


def count_instances(nest: Nest, statement: Statement, sizes: Mapping[str, int]) -> int | None:
    """How often a statement runs, conditions on data aside. None if that is not known."""
    if nest.bound_variables(statement):
        return None
    try:
        return cardinality(_at(Model.of(nest).instances(statement), sizes))
    except LimitError:
        return None


def _at(points: Any, sizes: Mapping[str, int]) -> Any:
    return regions.at_sizes(points, sizes).project_out(PARAM, 0, points.dim(PARAM))


def _elements_moved(
    model: Model, name: str, sizes: Mapping[str, int], runs: Mapping[Statement, int | None]
) -> int:
    shape = shape_of(model.nest.arrays[name], sizes)
    reads, writes = model.reads(name), model.writes(name)

    def distinct(accesses: Sequence[Access], relations: Sequence[Any]) -> int:
        if not all(access.affine for access in accesses):
            times = (runs[access.statement] for access in accesses)
            return int(min(math.prod(shape), sum(math.inf if n is None else n for n in times)))
        if not relations:
            return 0
        elements = reduce(isl.Set.union, (_at(each.range(), sizes) for each in relations))
        for axis, extent in enumerate(shape):
            elements = elements.lower_bound_val(SET, axis, isl.Val("0"))
            elements = elements.upper_bound_val(SET, axis, isl.Val(str(extent - 1)))
        return cardinality(elements)

    if writes and not reads_initial_value(model.nest, name):
        reads = []
    old_values = [relation for read in reads for relation in sources(model, read).initial]
    return distinct(reads, old_values) + distinct(writes, [write.relation for write in writes])


class _Operations:
    """Counts an expression's operations by type. A call such as `exp` is one."""

    def __init__(self, types: Types) -> None:
        self._types, self.exact = types, True

    def of(self, expr: Expr) -> Counter[Any]:
        if is_reference(expr) or not free_names(expr):
            return Counter()
        if isinstance(expr, p.If):
            then, else_ = self.of(expr.then), self.of(expr.else_)
            self.exact = self.exact and then == else_
            return self.of(expr.condition) + max(then, else_, key=Counter.total)
        parts = operands(expr)
        if isinstance(expr, p.Sum):
            parts = tuple(signed_term(term)[1] for term in parts)
        found = sum(map(self.of, parts), Counter[Any]())
        own = _own_operations(expr)
        result = self._types.of(expr) if own else None
        if result is not None and result.kind in "fc":
            if result.kind == "c":
                own *= 6 if isinstance(expr, p.Product) else 2
            # 16-bit floats are computed in float32.
            found[np.finfo(widened(result.dtype)).dtype] += own
        return found


def _own_operations(expr: Expr) -> int:
    if isinstance(expr, p.Product):
        # A change of sign is free.
        return sum(not (type(factor) is int and factor == -1) for factor in expr.children) - 1
    if isinstance(expr, p.Sum | p.Min | p.Max):
        return len(expr.children) - 1
    if isinstance(expr, p.Call):
        return 2 if name_of(expr) == "fma" else 1
    return int(isinstance(expr, p.Quotient | p.FloorDiv | p.Remainder | p.Power))
