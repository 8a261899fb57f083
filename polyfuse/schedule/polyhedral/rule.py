"""The CPU rule for nests with dependences or with contractions in them."""

from __future__ import annotations

from typing import ClassVar

from polyfuse.ir.kernel import Kernel
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.polyhedral.application import applied, prepared
from polyfuse.schedule.polyhedral.dependences import products
from polyfuse.schedule.polyhedral.outer_loops import OuterLoops
from polyfuse.schedule.rule import CPUScheduleRule, NestRule
from polyfuse.target import Target
from polyfuse.transform.selection import positive


class Polyhedral(NestRule, CPUScheduleRule):
    """Any affine nest: tiles or wavefronts over the cores, vectors or register tiles inside."""

    parameters: ClassVar = {
        "product_tile": (64, 32, 96, 128),
        "steps": (32, 8, 16, 64),
        "height": (16, 8, 32, 64),
        "width": (512, 128, 256, 2048),
    }

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        sizes = {name: positive(name, value) for name, value in self.values.items()}
        has_product = any(products(kernel.nest, nest.statements))
        if not has_product and all(nest.carries(iname) != "dependence" for iname in nest.inames):
            return "it has no contraction, and its loops carry only reductions"
        lanes = target.vector_bytes // nest.item_bytes if nest.can_vectorize else 1
        kernel, graph = prepared(kernel, nest)
        outer = OuterLoops(graph, max(lanes, 1), nest.item_bytes, sizes, target.has_cheap_launches)
        subsets = outer.schedule(graph.whole())
        if not any(tag for subset in subsets for _, tag in subset.loops):
            return " ".join([*outer.notes, "no loop can run in parallel or in vectors"])
        result = applied(kernel, graph, subsets)
        return result.with_history(result.steps, (*result.notes, *outer.notes))
