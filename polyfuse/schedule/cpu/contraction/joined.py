"""The rule for a contraction with several short loops of a kind, such as a convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from polyfuse.analysis.contractions import Contraction, is_rectangular
from polyfuse.ir.dtypes import widened
from polyfuse.ir.expressions import Expr, free_names
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule.cpu.contraction import operands
from polyfuse.schedule.cpu.contraction.decoding import packed_element, with_groups_as_loops
from polyfuse.schedule.cpu.contraction.joined_blocks import Blocking, JoinedOperand, best_blocking
from polyfuse.schedule.cpu.contraction.tiled import stays_put
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.products import deepest_product
from polyfuse.schedule.rule import CPUScheduleRule, NestRule
from polyfuse.target import Target
from polyfuse.transform import tile_contraction
from polyfuse.transform.reductions.register_tiles import ACROSS_DEPTH, ALONG_DEPTH, IN_PLACE

_READ, _COPY, _GATHER, _SCATTER = 0.1, 0.3, 1.2, 3
"""Cycles for an element that is read in place, moved in a vector, or loaded or stored alone."""
_START_OF_A_LINE = 3
_LEAST_LINE = 4
_UNKNOWN_LENGTH = 96


class _Choice(NamedTuple):
    cycles: float
    blocking: Blocking
    left: str
    right: str


class JoinedContraction(NestRule, CPUScheduleRule):
    """A tiled product whose rows, columns or depth are several loops of constant lengths.

    The pixels of an image are then one side of a matrix product, and a window is never copied out
    beyond a block. The rule estimates the time of either side as the columns, and of each block.
    """

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        kernel = with_groups_as_loops(kernel, nest, deepest_product(kernel, nest))
        nest = nest.found_in(kernel)
        found = deepest_product(kernel, nest)
        kinds = (found.rows, found.columns, found.depth)
        packs = [packed_element(kernel, side) is not None for side in (found.left, found.right)]
        is_decoded = any(packs) and not all(packs) and nest.trips(found.depth[0])
        if (all(len(kind) == 1 for kind in kinds) and not is_decoded) or nest.enclosing:
            return "it has one loop of each kind, or lies in another loop"
        if not all(nest.trips(i) for kind in kinds if len(kind) > 1 for i in kind):
            return "it has several loops of a kind, but their lengths are not constant"
        if not is_rectangular(found):
            return "its loops bound each other"
        dtype = widened(operands.total_dtype(kernel, found))
        choices = (_choice(kernel, target, nest, x, dtype) for x in (found, found.transposed()))
        _, (_, tile, *cuts, edge), left, right = min(choices)
        return tile_contraction(
            kernel,
            ",".join("*".join(cut.inames) for cut in cuts),
            tile,
            tuple(cut.block for cut in cuts),
            left=left,
            right=right,
            edge=edge,
        )


def _choice(
    kernel: Kernel, target: Target, nest: LoopNest, found: Contraction, dtype: np.dtype[Any]
) -> _Choice:
    def lengths(inames: Sequence[str], exprs: Sequence[Expr]) -> dict[str, int]:
        order = operands.in_memory_order(kernel, nest, exprs, inames)
        return {iname: nest.trips(iname) or _UNKNOWN_LENGTH for iname in order}

    def moving(exprs: Sequence[Expr], loops: dict[str, int], alone: float = _GATHER) -> float:
        """The cycles for an element, with vectors along the last of the loops."""
        iname, length = list(loops.items())[-1]
        if length < _LEAST_LINE or not operands.makes_vectors(kernel, nest, exprs, iname):
            return alone * len(operands.elements_in(exprs))
        is_shuffled = not operands.share_along(nest, exprs, iname)
        return _COPY * (1 + is_shuffled) + _START_OF_A_LINE / length

    results = [] if found.result is None else [found.result]
    rows, columns = lengths(found.rows, found.left), lengths(found.columns, found.right)
    depth = lengths(found.depth, found.left)
    along, across = moving(found.left, depth), moving(found.left, rows)
    left, cycles = (ALONG_DEPTH, along) if along <= across else (ACROSS_DEPTH, across)
    if all(_is_readable(kernel, nest, x, list(depth), dtype) for x in found.left):
        left, cycles = IN_PLACE, _READ
    packing = moving(found.right, columns)
    blocking = best_blocking(
        target,
        max(dtype.itemsize, 4),
        JoinedOperand(rows, cycles, left != IN_PLACE),
        JoinedOperand(columns, packing, True),
        depth,
        math.prod(nest.trips(iname) or _UNKNOWN_LENGTH for iname in found.batch),
    )
    outputs = math.prod([*rows.values(), *columns.values()]) / target.cores
    storing = outputs * moving(results, columns, _SCATTER)
    is_across = operands.makes_vectors(kernel, nest, found.right, list(columns)[-1])
    right = ACROSS_DEPTH if is_across else ALONG_DEPTH
    return _Choice(blocking.cycles + storing, blocking, left, right)


def _is_readable(
    kernel: Kernel, nest: LoopNest, operand: Expr, depth: Sequence[str], dtype: np.dtype[Any]
) -> bool:
    """Whether a tile may take its elements where they lie, and finds them close together."""
    if not stays_put(kernel, nest, operand) or operands.stored_dtype(kernel, operand) != dtype:
        return False
    return free_names(operand).isdisjoint(depth) or nest.runs_along(operand, depth[-1])
