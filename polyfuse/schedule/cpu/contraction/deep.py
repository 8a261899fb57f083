"""The rule for a matrix product whose result is too small to share among the cores."""

from __future__ import annotations

from typing import ClassVar

from polyfuse.analysis.contractions import is_rectangular
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule.cpu.contraction.matrix_vector import added_up
from polyfuse.schedule.cpu.contraction.tiled import TiledContraction
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import CPUScheduleRule, NestRule
from polyfuse.schedule.split_k import split_sum
from polyfuse.target import Target


class DeepContraction(NestRule, CPUScheduleRule):
    """Split-K: a tiled product for each block of the depth, and a second launch to add them."""

    parameters: ClassVar = {"block": (768, 3072)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        found = nest.contractions
        if len(found) != 1 or not found[0].columns or len(found[0].depth) != 1:
            return "it is not one matrix product with one depth loop"
        if nest.enclosing or found[0].batch or not is_rectangular(found[0]):
            return "it has batch loops, or its loops bound each other"
        split = split_sum(kernel, nest, found[0].depth[0], self.values["block"])
        tiled = TiledContraction().schedule(split.kernel, target, split.products)
        return tiled if isinstance(tiled, str) else added_up(tiled, target, split)
