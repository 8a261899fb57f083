"""The rule for a small window that slides over each channel by itself."""

from __future__ import annotations

import math
from typing import ClassVar

from polyfuse.analysis.contractions import is_rectangular
from polyfuse.ir.expressions import free_names
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule import directives
from polyfuse.schedule.cpu.contraction import operands
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import CPUScheduleRule, NestRule
from polyfuse.target import Target

_MOST_TAPS = 49
_MOST_COPIES = 100
"""Of the term, once the window and the tile are unrolled."""


class DepthwiseWindow(NestRule, CPUScheduleRule):
    """The window is unrolled, for a few neighbouring pixels at once, which share their loads.

    The lanes are channels or the pixels of a row, whichever lie along memory.
    """

    parameters: ClassVar = {"pixels": (4, 2, 8)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        products = nest.contractions
        if len(products) != 1 or products[0].columns or not products[0].batch:
            return "it has no one product for each channel"
        (found,) = products
        if len(found.depth) < 2 or not all(map(nest.trips, nest.inames)):
            return "it has no window of several axes, or its lengths are not constant"
        taps = math.prod(nest.trips(iname) or 0 for iname in found.depth)
        if taps > _MOST_TAPS or not is_rectangular(found) or not nest.can_vectorize:
            return "its window is large or ragged, or has no vector form"
        if set(nest.inames) != {*nest.independent, *found.depth}:
            return "it has loops that are not the product's"
        *outer, lane = operands.in_memory_order(kernel, nest, found.left, nest.independent)
        image = operands.largest_element(kernel, found.left)
        pixels = [iname for iname in outer if iname in found.rows]
        if not pixels or lane not in free_names(image) or not nest.fills_vectors(lane):
            return "no long loop runs along its image"
        most = min(self.values["pixels"], max(_MOST_COPIES // taps, 1))
        kernel, tile, copy = directives.split(
            kernel, pixels[-1], _tile(nest.trips(pixels[-1]) or 1, most)
        )
        outer[outer.index(pixels[-1])] = tile
        kernel = directives.nested(kernel, [*outer, lane, *found.depth, copy])
        tags = {lane: "vec", copy: "ilp", **dict.fromkeys(found.depth, "unr")}
        return directives.tagged(kernel, {**directives.group_tags(outer[:-1] or outer), **tags})


def _tile(length: int, most: int) -> int:
    """About `most` pixels, and if possible so many that no tile is ragged."""
    if length < 2 * most:
        return length
    return next((count for count in range(most, 1, -1) if length % count == 0), most)
