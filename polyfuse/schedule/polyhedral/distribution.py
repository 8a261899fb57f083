"""The rule that takes several contractions out of one nest, for the contraction rule to tile."""

from __future__ import annotations

import pymbolic.primitives as p

from polyfuse.ir.kernel import Kernel
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.polyhedral.application import applied, prepared
from polyfuse.schedule.polyhedral.dependences import products
from polyfuse.schedule.polyhedral.partial_schedule import Group, InstanceSet, entered, fused
from polyfuse.schedule.rule import CPUScheduleRule, NestRule
from polyfuse.target import Target


class Distribution(NestRule, CPUScheduleRule):
    """A nest with several matrix products: a nest for each, which the other rules then take."""

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        if len({found.depth for found in products(kernel.nest, nest.statements)}) < 2:
            return "it has no two matrix products over different loops"
        kernel, graph = prepared(kernel, nest)
        whole = graph.whole()
        clusters = fused(graph.components(whole, tied=True), lambda group: _products(group) < 2)
        if len(clusters) == 1:
            return "its products depend on each other in a cycle"
        subsets: list[InstanceSet] = []
        for cluster in clusters:
            names = {iname: graph.new_loop(iname) for iname in nest.inames}
            for subset in sorted(cluster, key=whole.index):
                for iname in subset.block.loops:
                    (subset,) = entered([subset], [p.Variable(iname)], names[iname])
                subsets.append(subset)
        return applied(kernel, graph, subsets)


def _products(group: Group) -> int:
    return sum(subset.block.contraction is not None for subset in group)
