"""What the rules need to know of a contraction's operands: their types and their layouts."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import ValueArg
from polyfuse.analysis.contractions import Contraction
from polyfuse.analysis.types.inference import declared_dtype, infer_types
from polyfuse.errors import PolyfuseError
from polyfuse.ir.expressions import Expr, free_names, indices, name_of, walk
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import index_names
from polyfuse.schedule.nests import LoopNest


def total_dtype(kernel: Kernel, found: Contraction) -> np.dtype[Any]:
    """The type in which the terms are added up. Without types, the widest."""
    sizes = index_names(kernel.nest)
    scalars = {
        arg.name: float
        for arg in kernel.entry.args
        if isinstance(arg, ValueArg) and declared_dtype(arg) is None and arg.name not in sizes
    }
    try:
        type_ = infer_types(kernel.nest, scalars, kernel.unit.callables_table).of(
            found.update.value
        )
    except PolyfuseError:
        type_ = None
    return np.dtype(np.float64) if type_ is None else type_.dtype


def elements_in(exprs: Iterable[Expr]) -> list[Expr]:
    return [node for expr in exprs for node in walk(expr) if isinstance(node, p.Subscript)]


def share_along(nest: LoopNest, exprs: Iterable[Expr], iname: str) -> float:
    """The share of the elements that use a loop which also run along it."""
    users = [element for element in elements_in(exprs) if iname in free_names(element)]
    return sum(nest.runs_along(element, iname) for element in users) / max(len(users), 1)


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
