"""The rules for scans."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from polyfuse.analysis.accesses import Model
from polyfuse.ir.dtypes import is_inexact
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import loops_in
from polyfuse.schedule import directives
from polyfuse.schedule.cpu.vector_loops import vector_tags
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import CPUScheduleRule, NestRule
from polyfuse.target import Target
from polyfuse.transform.reductions.scans import (
    prefix_sums,
    privatize_scan,
    realize_scan,
    recurrences,
    running_totals,
)
from polyfuse.transform.selection import sequential_loop


def bears_regrouping(operation: str, dtype: np.dtype[Any]) -> bool:
    """A block's product may overflow where the running one doesn't. A long sum of narrow floats
    drifts so far within a block that it would step back at the next one's start.
    """
    if not is_inexact(dtype) or operation not in ("sum", "product"):
        return True
    return operation == "sum" and dtype in (np.float64, np.complex128)


class PrefixSums(NestRule):
    """A reduction over `j <= i` takes quadratic time as written, and linear time as a scan."""

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        for loop in loops_in(kernel.nest.body):
            if loop.iname in nest.inames and prefix_sums(kernel.nest, loop):
                return realize_scan(kernel, loop.iname)
        return "no reduction is over a prefix of terms that stay the same"


class Scan(NestRule, CPUScheduleRule):
    """A long loop that carries only running totals: two parallel passes over its blocks."""

    parameters: ClassVar = {"block": (32768, 8192, 131072)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        outer, block = nest.inames[0], self.values["block"]
        if target.cores < 2 or not nest.is_long(outer, 2 * block):
            return f"loop {outer} is short, or the target has one core"
        if recurrences(kernel.nest, sequential_loop(kernel.nest, outer)):
            kernel = realize_scan(kernel, outer)
        loop = sequential_loop(kernel.nest, outer)
        names = running_totals(kernel.nest, loop)
        types = Model.of(kernel.nest).likely_types
        for update in (s for s in loop.statements if s.writes in names and s.accumulation):
            assert update.accumulation is not None
            known = types.variables.get(update.writes or "")
            dtype = np.dtype(float) if known is None else known.dtype
            if not bears_regrouping(update.accumulation.operation.name, dtype):
                return (
                    f"blocks would change the running {dtype} {update.accumulation.operation.name}"
                )
        if not names:
            return f"loop {outer} has no running total"
        split, blocks, _ = directives.split(kernel, outer, block)
        result = privatize_scan(split, blocks)
        tags = {blocks: "g.0"}
        for part in LoopNest.all(result):
            if (first := part.inames[0]) in split.inames:
                continue
            # The loop over the blocks' starts is a scan too, which its tag keeps from this rule.
            is_pass = len(part.inames) > 1
            tags |= {first: "g.0", **vector_tags(part)} if is_pass else {first: "unr_hint"}
        return directives.tagged(result, tags)
