"""A vector times a matrix that is stored in panels of columns, as a program stores a constant."""

from __future__ import annotations

from typing import NamedTuple

from polyfuse.ir.kernel import Kernel
from polyfuse.schedule import directives
from polyfuse.schedule.cpu.contraction import operands
from polyfuse.schedule.nests import LoopNest
from polyfuse.target import Target

_TOTALS = 8
"""This many vectors of totals hide the time that each addition takes."""


class PanelLayout(NamedTuple):
    column: str
    depth: tuple[str, ...]
    width: int
    row_bytes: int
    """Of the totals of one panel."""


def find_panels(kernel: Kernel, nest: LoopNest) -> PanelLayout | None:
    for found in nest.contractions:
        if found.columns or found.batch or len(found.rows) != 1 or not nest.can_vectorize:
            continue
        (column,) = found.rows
        for matrix in operands.elements_in(found.left):
            if width := operands.panel_lanes(nest, matrix, column):
                row_bytes = width * operands.total_dtype(kernel, found).itemsize
                depth = nest.inside(column)
                return PanelLayout(column, depth, width, row_bytes)
    return None


def by_panels(kernel: Kernel, target: Target, panels: PanelLayout) -> Kernel:
    """A few panels for each group, which goes down them side by side."""
    count = max(_TOTALS * target.vector_bytes // panels.row_bytes, 2)
    kernel, outer, lane = directives.split(kernel, panels.column, panels.width)
    kernel, group, panel = directives.split(kernel, outer, count)
    tags = {panel: "unr", lane: "vec"}
    return directives.on_cores(kernel, [group], [*panels.depth, panel, lane], tags)
