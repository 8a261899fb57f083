"""The rule for a matrix product whose result is too small to share among the cores."""

from __future__ import annotations

from typing import ClassVar

from polyfuse.analysis.contractions import find_contractions, is_rectangular
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule import moves
from polyfuse.schedule.cpu.contraction import partial_results
from polyfuse.schedule.cpu.contraction.tiled import TiledContraction
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import CPUScheduleRule, NestRule
from polyfuse.target import Target


class DeepContraction(NestRule, CPUScheduleRule):
    """Split-K: a tiled product for each block of the depth, and a second launch to add them."""

    parameters: ClassVar = {"block": (768, 3072)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        found = find_contractions(kernel.nest, nest.statements, nest.enclosing)
        if len(found) != 1 or not found[0].columns or len(found[0].depth) != 1:
            return "it is not one matrix product with one depth loop"
        if nest.enclosing or found[0].batch or not is_rectangular(found[0]):
            return "it has batch loops, or its loops bound each other"
        others = partial_results.instructions_outside(kernel, nest)
        kernel = partial_results.realized(kernel, nest)
        kernel, blocks, steps = moves.split(kernel, found[0].depth[0], self.values["block"])
        kernel = partial_results.with_partial_results(kernel, others, blocks, steps)
        products = next(part for part in nest.found_in(kernel).parts() if steps in part.inames)
        tiled = TiledContraction().apply(kernel, target, products)
        return tiled if isinstance(tiled, str) else partial_results.added_up(tiled, target, others)
