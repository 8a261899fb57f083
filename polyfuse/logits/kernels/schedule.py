"""Schedules for kernels that make several passes over each row, some of them repeatedly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import pymbolic.primitives as p

from polyfuse.codegen.interface import Signature
from polyfuse.ir import regions
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.statements import Statement
from polyfuse.program.variants import schedule_call
from polyfuse.schedule import autoschedule, directives
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import NestRule
from polyfuse.schedule.splitting import Part, Splitter
from polyfuse.target import Target
from polyfuse.transform import add_inames_for_unused_hw_axes

_BLOCK_ITEMS = 16
"""The neighbours that read one block together. Fewer would fetch parts of cache lines."""
_MOST_UNROLLED = 8


class RowPerGroup(NestRule):
    """A group for each row, with vector loops inside. A GPU's work-items share each pass."""

    parameters: ClassVar = {"group_size": (512,)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        rows, *inner = nest.inames
        if nest.common == nest.inames or rows not in nest.independent:
            return "it is not a series of passes over independent rows"
        passes = [i for i in inner if nest.trips(i) != 1 and nest.carries(i) != "dependence"]
        if target.kind == "cpu":
            lanes = [i for i in passes if i in nest.innermost and nest.can_vectorize]
            return directives.tagged(kernel, {rows: "g.0", **dict.fromkeys(lanes, "vec")})
        size = min(self.values["group_size"], target.max_group_size)
        passes = [iname for iname in passes if _repeats(nest, iname)]
        return _shared_out(directives.tagged(kernel, {rows: "g.0"}), nest, passes, size)


def _repeats(nest: LoopNest, iname: str) -> bool:
    """False for a loop that only names an index which comes from data."""
    later = regions.compare(p.Variable(iname), "<", p.Variable("'"))
    return any(
        not regions.intersect([s.region, regions.rename(s.region, {iname: "'"}), later]).is_empty()
        for s in nest.statements
        if iname in s.loops
    )


def _shared_out(kernel: Kernel, nest: LoopNest, passes: Sequence[str], size: int) -> Kernel:
    """In a pass over blocks, a few neighbours take each block, and can skip it together."""
    splitter, width = Splitter(kernel), min(_BLOCK_ITEMS, size)
    down, across = Part("y", size // width, "l.1"), Part("x", width, "l.0")
    orders, conditions = [], set[str]()
    for iname in passes:
        outer = [other for other in passes if iname in nest.inside(other)]
        if not outer:
            holds_a_pass = not set(nest.inside(iname)).isdisjoint(passes)
            splitter.split(iname, Part("turn"), down, *[across] * (not holds_a_pass))
        elif len(outer) == 1:
            is_short = not nest.is_long(iname, _MOST_UNROLLED * width)
            parts = splitter.split(iname, Part("turn", 0, "unr" if is_short else None), across)
            between = [i for i in nest.inside(outer[0]) if iname in nest.inside(i)]
            orders.append([*parts["x"], *between, *parts["turn"]])
            inside = (s for s in nest.statements if outer[0] in s.loops)
            conditions |= _bounds_set_among(kernel, list(inside))
    for order in orders:
        splitter.kernel = directives.nested(splitter.kernel, order)
    kernel, within = splitter.applied(), directives.with_ids(sorted(conditions))
    return add_inames_for_unused_hw_axes(kernel, within, work_items=True) if conditions else kernel


def _bounds_set_among(kernel: Kernel, statements: Sequence[Statement]) -> set[str]:
    bounds = {name for each in statements for name in kernel.nest.bound_variables(each)}
    return {statement.instruction for statement in statements if statement.writes in bounds}


def schedule_rows(kernel: Kernel, signature: Signature, target: Target) -> Kernel:
    """Any other nest, such as that of an operator which was fused in, goes to the usual rules."""
    return schedule_call(autoschedule(kernel, target, [RowPerGroup()]), signature, target)
