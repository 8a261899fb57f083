"""Diamond tiling: tiles in time that all start at once, where points wait only for earlier sweeps.

A band of time steps is cut along a skewed row and along its mirror image. The tiles that narrow
need nothing from each other, and then those that widen fill the gaps.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

import pymbolic.primitives as p

from polyfuse.ir.expressions import Expr, add, linear_form, multiply
from polyfuse.schedule.polyhedral.partial_schedule import DependenceGraph, Group, InstanceSet, Row


@dataclass(frozen=True)
class Cone:
    """Two rows along which no dependence falls. They lean in opposite directions."""

    rising: Row
    falling: Row
    slope: int
    """How far each moves in a time step."""


def cone_of(graph: DependenceGraph, group: Group, time: Row, skewed: Row) -> Cone | None:
    """`skewed` with its mirror image, if some shift of each subset makes that legal."""
    forms = [form for form in map(linear_form, skewed) if form is not None]
    step = time[0]
    if len(forms) < len(group) or not isinstance(step, p.Variable) or set(time) != {step}:
        return None
    slope, *others = {form.get(step.name, 0) for form in forms}
    if others or slope < 1:
        return None
    mirrored = [
        add(
            multiply(slope, step),
            *(multiply(-n, p.Variable(i)) for i, n in form.items() if i not in ("", step.name)),
        )
        for form in forms
    ]
    shifts = _shifts(graph, dict(zip(group, mirrored)))
    return None if shifts is None else Cone(skewed, list(map(add, mirrored, shifts)), slope)


def _shifts(graph: DependenceGraph, row: dict[InstanceSet, Expr]) -> list[int] | None:
    """The least constants with which no dependence falls along the row: the longest paths."""
    falls: list[tuple[InstanceSet, InstanceSet, int]] = []
    for a, b in product(row, row):
        for found in graph.between(a, b):
            values = found.relation.apply_domain(a.values(row[a])).apply_range(b.values(row[b]))
            least = values.deltas().dim_min_val(0)
            if not least.is_int():
                return None
            falls.append((a, b, -least.to_python()))
    shifts = dict.fromkeys(row, 0)
    for _ in range(len(row) + 1):
        if all(shifts[b] >= shifts[a] + fall for a, b, fall in falls):
            return list(shifts.values())
        for a, b, fall in falls:
            shifts[b] = max(shifts[b], shifts[a] + fall)
    return None
