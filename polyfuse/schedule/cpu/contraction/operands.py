"""What the rules need to know of a contraction's operands: their types and their layouts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import ValueArg
from polyfuse.analysis.contractions import Contraction
from polyfuse.analysis.types.inference import infer_types
from polyfuse.errors import PolyfuseError
from polyfuse.ir.expressions import (
    Expr,
    free_names,
    indices,
    is_integer,
    linear_form,
    name_of,
    walk,
)
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import index_names
from polyfuse.ir.variables import declared_dtype
from polyfuse.schedule.nests import LoopNest, axes_along
from polyfuse.transform.reductions.register_tiles import ACROSS_DEPTH, ALONG_DEPTH

_SHORT_STEP = 2
"""Lanes this far apart are loaded as whole vectors, and shuffled."""


def total_dtype(kernel: Kernel, found: Contraction) -> np.dtype[Any]:
    """The type in which the terms are added up. Without types, the widest."""
    sizes = index_names(kernel.nest)
    scalars = {
        arg.name: float
        for arg in kernel.entry.args
        if isinstance(arg, ValueArg) and declared_dtype(arg) is None and arg.name not in sizes
    }
    try:
        type_ = infer_types(kernel.nest, scalars).of(found.update.value)
    except PolyfuseError:
        type_ = None
    return np.dtype(np.float64) if type_ is None else type_.dtype


def elements_in(exprs: Iterable[Expr]) -> list[Expr]:
    return [node for expr in exprs for node in walk(expr) if isinstance(node, p.Subscript)]


def share_along(nest: LoopNest, exprs: Iterable[Expr], iname: str) -> float:
    """The share of the elements that use a loop which also run along it."""
    users = [element for element in elements_in(exprs) if iname in free_names(element)]
    return sum(nest.runs_along(element, iname) for element in users) / max(len(users), 1)


def direction(nest: LoopNest, side: Sequence[Expr], across: str, depth: str) -> str:
    """Along which loop to pack an operand, so that the copy reads along memory."""
    along_depth, along_other = (share_along(nest, side, iname) for iname in (depth, across))
    return ALONG_DEPTH if along_depth > along_other else ACROSS_DEPTH


def panel_width(element: Expr, iname: str) -> int | None:
    """`n`, if the loop enters the element's index as `iname // n` and `iname % n` alone."""
    parts = [index for index in indices(element) if iname in free_names(index)]
    if [type(part) for part in parts] != [p.FloorDiv, p.Remainder]:
        return None
    width = parts[0].denominator
    is_plain = all((x.numerator, x.denominator) == (p.Variable(iname), width) for x in parts)
    return width if is_plain and isinstance(width, int) else None


def panel_lanes(nest: LoopNest, element: Expr, iname: str) -> int | None:
    """The `panel_width`, if the elements of a panel's row are neighbours in memory."""
    lane = indices(element)[nest.unit_axis(name_of(element)) or 0]
    is_last = isinstance(lane, p.Remainder) and iname in free_names(lane)
    return panel_width(element, iname) if is_last else None


def stored_dtype(kernel: Kernel, element: Expr) -> np.dtype[Any] | None:
    return declared_dtype(kernel.nest.arrays[name_of(element)])


def largest_element(kernel: Kernel, exprs: Iterable[Expr]) -> Expr | None:
    """The one that changes in the most loops, and most often: the weights, and not their scales."""

    def size(element: Expr) -> tuple[int, bool, int]:
        nodes = list(walk(indices(element)))
        steps = [x.denominator for x in nodes if isinstance(x, p.FloorDiv)]
        return (
            len(free_names(indices(element)).intersection(kernel.inames)),
            any(isinstance(node, p.Remainder) for node in nodes),
            -math.prod(filter(is_integer, steps)),
        )

    return max(elements_in(exprs), key=size, default=None)


def _distance(nest: LoopNest, element: Expr, iname: str) -> tuple[int, float]:
    """How many axes from the unit one a step of the loop moves, and how far along that axis."""
    index, unit = indices(element), nest.unit_axis(name_of(element))
    moves = (
        (
            len(index) - axis if unit is None else abs(axis - unit),
            abs((linear_form(index[axis]) or {}).get(iname, math.inf)),
        )
        for axis in axes_along(index, iname)
    )
    return max(moves, default=(0, 0))


def in_memory_order(
    kernel: Kernel, nest: LoopNest, exprs: Sequence[Expr], inames: Sequence[str]
) -> list[str]:
    """The loops from the longest step in an operand to the shortest.

    One that stays on an element, as it unpacks that, comes right before the last of the others.
    """
    element = largest_element(kernel, exprs)
    used = [iname for iname in inames if iname in free_names(element)]
    used.sort(key=lambda iname: _distance(nest, element, iname), reverse=True)
    return [*used[:-1], *(iname for iname in inames if iname not in used), *used[-1:]]


def makes_vectors(kernel: Kernel, nest: LoopNest, exprs: Sequence[Expr], iname: str) -> bool:
    """Whether lanes along the loop lie close together in the operand's largest array."""
    element = largest_element(kernel, exprs)
    if element is None:
        return True
    index, strides = indices(element), nest.known_strides(name_of(element))
    if strides is not None and len(axes := axes_along(index, iname)) == 1:
        factor = (linear_form(index[axes[0]]) or {}).get(iname, math.inf)
        return abs(factor * strides[axes[0]]) <= _SHORT_STEP
    return iname in free_names(index) and _distance(nest, element, iname) <= (0, _SHORT_STEP)
