"""The rule for matrix products and their kin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import pymbolic.primitives as p

from polyfuse.analysis.contractions import Contraction, is_rectangular
from polyfuse.ir import regions
from polyfuse.ir.dtypes import is_half
from polyfuse.ir.expressions import Expr, free_names, indices, name_of
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule.cpu.contraction import operands
from polyfuse.schedule.cpu.contraction.tile_shapes import (
    cache_block,
    edge_width,
    register_tile,
    rows_that_fit,
)
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.products import deepest_product
from polyfuse.schedule.rule import CPUScheduleRule, NestRule
from polyfuse.target import Target
from polyfuse.transform import tile_contraction
from polyfuse.transform.reductions.register_tiles import IN_PLACE

_FEW_TRIPS = 3
"""A loop this short can't fill a vector, and gives a packed value too few uses."""
_LONG = 32
"""Among loops this long, the layout decides which one is tiled."""


class TiledContraction(NestRule, CPUScheduleRule):
    """A contraction with rows and columns: blocks over the cores, panels, and a register tile.

    A parameter that is None follows from the target, the type and the operands' layouts.
    """

    parameters: ClassVar = {
        "tile_rows": (None, 4, 8, 12),
        "tile_columns": (None, 8, 16, 32, 64),
        "block_rows": (None, 96, 258, 516),
        "block_columns": (None, 64, 128, 256),
        "block_depth": (None, 128, 256, 512),
    }

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        found = _oriented(nest, deepest_product(kernel, nest))
        row, column, depth = loops = _tiled_loops(nest, found)
        least = {row: 1, column: _FEW_TRIPS, depth: 1}
        if not all(nest.is_long(iname, trips) for iname, trips in least.items()):
            return "its loops are too short for a tile"

        dtype, values = operands.total_dtype(kernel, found), self.values
        columns = values["tile_columns"] or register_tile(target, dtype)[1]
        rows = values["tile_rows"] or _even_share(rows_that_fit(target, found), nest.trips(row))
        left = _left_source(kernel, nest, found, dtype, row, depth)
        right = _right_source(kernel, nest, found, columns, column, depth)
        chosen = (values["block_rows"], values["block_columns"], values["block_depth"])
        usual = cache_block(target, dtype, left != IN_PLACE, right != IN_PLACE)
        options: dict[str, Any] = {"outer": ",".join(nest.enclosing)} if nest.enclosing else {}
        if (edge := edge_width(dtype, columns)) and is_rectangular(found):
            options["edge"] = edge
        return tile_contraction(
            kernel,
            ",".join(loops),
            (rows, columns),
            tuple(size or default for size, default in zip(chosen, usual)),
            left=left,
            right=right,
            **options,
        )


def _oriented(nest: LoopNest, found: Contraction) -> Contraction:
    """The contraction with its columns on the side that makes the better vectors."""

    def merit(each: Contraction) -> tuple[bool, ...]:
        result = [] if each.result is None else [each.result]
        is_packed = any(operands.panel_width(x, i) for x in result for i in each.rows)
        long = any(nest.is_long(iname, _FEW_TRIPS) for iname in each.columns)
        return long, is_packed or any(operands.share_along(nest, result, i) for i in each.columns)

    flipped = found.transposed()
    is_worthwhile = all(nest.is_long(iname, _FEW_TRIPS) for iname in found.depth[-1:])
    return flipped if merit(flipped) > merit(found) and is_worthwhile else found


def _tiled_loops(nest: LoopNest, found: Contraction) -> tuple[str, str, str]:
    """Of each kind of loop a long one, if possible one that runs along memory."""

    def best(inames: Sequence[str], exprs: Sequence[Expr]) -> str:
        def merit(iname: str) -> tuple[float, ...]:
            trips = nest.trips(iname)
            length = _LONG if trips is None else min(trips, _LONG)
            return length, operands.share_along(nest, exprs, iname), inames.index(iname)

        return max(inames, key=merit)

    result = [] if found.result is None else [found.result]
    return (
        best(found.rows, found.left),
        best(found.columns, [*result, *found.right]),
        best(found.depth, found.left),
    )


def _even_share(most: int, trips: int | None) -> int:
    """The fewest rows per tile that need no more tiles."""
    return most if not trips else -(-trips // -(-trips // most))


def stays_put(kernel: Kernel, nest: LoopNest, operand: Expr) -> bool:
    """Whether an operand is a plain element that a tile's surplus iterations may read."""
    return (
        isinstance(operand, p.Subscript)
        and all(statement.writes != name_of(operand) for statement in nest.statements)
        and all(regions.to_affine(i, kernel.nest.integers) is not None for i in indices(operand))
    )


def _left_source(
    kernel: Kernel, nest: LoopNest, found: Contraction, dtype: np.dtype[Any], row: str, depth: str
) -> str:
    """The tile takes single elements of the left operand, so its rows need no packing."""

    def suits(operand: Expr) -> bool:
        declared = kernel.nest.arrays[name_of(operand)].dtype
        is_converted = getattr(declared, "numpy_dtype", dtype) != dtype or is_half(np.dtype(dtype))
        is_local = nest.runs_along(operand, depth) or operands.panel_width(operand, row)
        return bool(is_local or depth not in free_names(operand)) and not is_converted

    # A surplus row reads the last one, which must have the same range of the depth.
    is_boxed = is_rectangular(found, (row, depth))
    if is_boxed and all(stays_put(kernel, nest, x) and suits(x) for x in found.left):
        return IN_PLACE
    return operands.direction(nest, found.left, row, depth)


def _right_source(
    kernel: Kernel, nest: LoopNest, found: Contraction, columns: int, column: str, depth: str
) -> str:
    def is_panel(operand: Expr) -> bool:
        return operands.panel_lanes(nest, operand, column) == columns

    starts_a_panel = kernel.nest.bound(column, upper=False) == 0
    if starts_a_panel and all(stays_put(kernel, nest, x) and is_panel(x) for x in found.right):
        return IN_PLACE
    return operands.direction(nest, found.right, column, depth)
