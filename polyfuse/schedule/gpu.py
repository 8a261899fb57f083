"""The rules for GPUs."""

from __future__ import annotations

from contextlib import suppress
from typing import ClassVar

from polyfuse.codegen.interface import Target
from polyfuse.errors import LimitError, TransformError
from polyfuse.kernel.kernel import Kernel
from polyfuse.schedule import moves
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import GPUScheduleRule, NestRule


class GPUFallback(NestRule, GPUScheduleRule):
    """Any nest: a work-item for each iteration of a parallel loop, or else of a reduction."""

    parameters: ClassVar = {"group_size": (128, 64, 256)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        size = min(self.values["group_size"], target.max_group_size)
        *rows, closest = moves.by_stride(nest, nest.independent) or [""]
        if closest:
            # Only g.0 has room for any number of groups, and the rows make the most.
            axis = "g.1" if rows else "g.0"
            with suppress(TransformError, LimitError):
                result = moves.split(kernel, closest, size, outer_tag=axis, inner_tag="l.0")[0]
                return moves.runnable(moves.tagged(result, dict.fromkeys(rows[-1:], "g.0")), target)
        outer, result = nest.inames[0], kernel
        is_reduction = nest.carries(outer) == "reduction"
        for iname in [outer] if is_reduction else moves.outermost_parallel(nest):
            with suppress(TransformError, LimitError):
                spread = moves.split(result, iname, size, outer_tag="g.0", inner_tag="l.0")[0]
                result = moves.runnable(spread, target)
        return "no loop can run in parallel" if result is kernel else result
