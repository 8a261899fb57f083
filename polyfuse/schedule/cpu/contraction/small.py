"""The rule for many products with a small matrix, such as a rotation of each of many points."""

from __future__ import annotations

import math
from typing import ClassVar

from polyfuse.ir.kernel import Kernel
from polyfuse.schedule import directives
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import CPUScheduleRule, NestRule
from polyfuse.target import Target

_LONGEST = 15


class SmallContraction(NestRule, CPUScheduleRule):
    """Blocks of the long loops go to groups. The columns are lanes, and the depth is unrolled."""

    parameters: ClassVar = {"block": (1024, 256, 4096)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        found = nest.contractions
        if len(found) != 1 or len(found[0].columns) != 1 or len(found[0].depth) != 1:
            return "it is not one matrix product with one loop of columns and one of depth"
        (column,), (depth,) = found[0].columns, found[0].depth
        if not all(nest.is_fixed(i) and not nest.is_long(i, _LONGEST) for i in (column, depth)):
            return "its right operand is not small"
        if set(nest.inames) != {*nest.independent, depth} or column not in nest.independent:
            return "it has loops that are not the product's"
        outer = [iname for iname in nest.by_stride(nest.independent) if iname != column]
        long = [iname for iname in outer if nest.is_long(iname, _LONGEST)]
        if not long:
            return "all its loops are short"
        rows = [iname for iname in outer if iname not in long]
        block = max(self.values["block"] // math.prod(nest.trips(i) or 1 for i in rows), 1)
        kernel, blocks, inner = directives.split(kernel, long.pop(), block)
        tags = {column: "vec" if nest.fills_vectors(column) else "unr", depth: "unr"}
        return directives.on_cores(kernel, [*long, blocks], [inner, *rows, column, depth], tags)
