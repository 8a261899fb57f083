"""The number of points in an integer set, without visiting each.

isl's own count scans every row of a set, which takes minutes for a large matrix product. Here
dimensions that don't constrain each other are counted apart, and the rest with NumPy.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyfuse.errors import LimitError
from polyfuse.ir import regions
from polyfuse.ir.regions import SET

_CHUNK = 1 << 20
_MAX_SCANNED = 1 << 28


class _Inequality(NamedTuple):
    """`constant + sum(weight * dimension) >= 0`."""

    weights: Mapping[int, int]
    constant: Any
    """An array, with an entry for each choice of the dimensions that are being scanned."""


def cardinality(points: Any) -> int:
    """For a bounded `isl.Set` that has no parameters."""
    parts = regions.coalesced(points).compute_divs().make_disjoint().get_basic_sets()
    # Lifting makes a dimension of each floor. It has one value per point, so the count stays.
    return sum(_count_convex(part.lift().flatten()) for part in parts if not part.is_empty())


def _count_convex(convex: Any) -> int:
    axes, whole = range(convex.dim(SET)), convex.to_set()
    spans = [
        range(whole.dim_min_val(axis).to_python(), whole.dim_max_val(axis).to_python() + 1)
        for axis in axes
    ]
    inequalities = []
    for constraint in convex.remove_redundancies().get_constraints():
        weights = [constraint.get_coefficient_val(SET, axis).to_python() for axis in axes]
        constant = np.array([constraint.get_constant_val().to_python()])
        for sign in (1, -1) if constraint.is_equality() else (1,):
            signed = {axis: sign * weight for axis, weight in enumerate(weights) if weight}
            inequalities.append(_Inequality(signed, sign * constant))
    total = 1
    for group in _independent_groups(inequalities):
        total *= int(_count_group(group, spans, 1)[0])
    return total


def _independent_groups(inequalities: Sequence[_Inequality]) -> list[list[_Inequality]]:
    groups: list[list[_Inequality]] = []
    for each in inequalities:
        merged, apart = [each], []
        for group in groups:
            if any(each.weights.keys() & other.weights.keys() for other in group):
                merged += group
            else:
                apart.append(group)
        groups = [*apart, merged]
    return groups


def _count_group(group: Sequence[_Inequality], spans: Sequence[range], scanned: int) -> Any:
    """The number of solutions, for each entry of the constants."""
    axes = sorted({axis for each in group for axis in each.weights})
    if not axes:
        return group[0].constant >= 0
    if len(axes) == 1:
        first, last = spans[axes[0]][0], spans[axes[0]][-1]
        for weights, constant in group:
            if (weight := weights[axes[0]]) > 0:
                first = np.maximum(first, -(constant // weight))
            else:
                last = np.minimum(last, constant // -weight)
        return np.maximum(last - first + 1, 0)

    # Scanning the dimension with the most ties is the likeliest to part the others.
    ties = Counter(axis for each in group if len(each.weights) > 1 for axis in each.weights)
    axis = max(axes, key=lambda axis: (ties[axis], -len(spans[axis])))
    span, entries = spans[axis], len(group[0].constant)
    scanned *= len(span)
    if scanned > _MAX_SCANNED:
        raise LimitError("The loops' bounds are too entangled to count their iterations.")
    total, step = np.zeros(entries, np.int64), max(_CHUNK // entries, 1)
    for start in range(span.start, span.stop, step):
        values = np.arange(start, min(start + step, span.stop))
        fixed = [
            _Inequality(
                {other: weight for other, weight in weights.items() if other != axis},
                (constant[:, None] + weights.get(axis, 0) * values).ravel(),
            )
            for weights, constant in group
        ]
        counts = np.ones(entries * len(values), np.int64)
        for part in _independent_groups(fixed):
            counts *= _count_group(part, spans, scanned)
        total += counts.reshape(entries, -1).sum(axis=1)
    return total
