"""Schedules for kernels that make several passes over each row, some of them repeatedly."""

from __future__ import annotations

from typing import ClassVar

from polyfuse.codegen.interface import Signature
from polyfuse.ir.kernel import Kernel
from polyfuse.program.variants import schedule_call
from polyfuse.schedule import autoschedule, moves
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import NestRule
from polyfuse.target import Target


class RowPerGroup(NestRule):
    """A group for each row, with vector loops inside. A GPU's work-items share each pass."""

    parameters: ClassVar = {"group_size": (256,)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        rows, *inner = nest.inames
        if nest.common == nest.inames or rows not in nest.independent:
            return "it is not a series of passes over independent rows"
        passes = [i for i in inner if nest.trips(i) != 1 and nest.carries(i) != "dependence"]
        shared: list[str] = []
        if target.kind != "cpu":
            # A work-item takes whole blocks, so that it can skip them, and they need no barriers.
            inside = {other for iname in passes for other in nest.inside(iname)}
            shared = [iname for iname in passes if iname not in inside]
        lanes = [
            i for i in passes if i in nest.innermost and i not in shared and nest.can_vectorize
        ]
        kernel = moves.tagged(kernel, {rows: "g.0", **dict.fromkeys(lanes, "vec")})
        size = min(self.values["group_size"], target.max_group_size)
        for iname in shared:
            kernel = moves.split(kernel, iname, size, inner_tag="l.0")[0]
        return kernel


def schedule_rows(kernel: Kernel, signature: Signature, target: Target) -> Kernel:
    """Any other nest, such as that of an operator which was fused in, goes to the usual rules."""
    return schedule_call(autoschedule(kernel, target, [RowPerGroup()]), signature, target)
