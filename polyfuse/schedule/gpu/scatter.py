"""Histograms and assembly, whose updates go where data says."""

from __future__ import annotations

from typing import ClassVar

from polyfuse.analysis.accesses import Model
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule.gpu.base import GPURule
from polyfuse.schedule.gpu.elementwise import item_per_output
from polyfuse.schedule.nests import LoopNest
from polyfuse.target import WARP, Target
from polyfuse.transform import atomic_scatter
from polyfuse.transform.reductions.scatter import scattered_arrays


class GPUScatter(GPURule):
    """A work-item for each iteration, with atomic updates."""

    parameters: ClassVar = {"group_size": (256, 128)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        outer = nest.inames[0]
        loop = kernel.nest.first_loop(outer)
        names = scattered_arrays(kernel.nest, loop)
        if not names or nest.independent or not nest.is_long(outer, WARP):
            return f"loop {outer} is short, or adds to no array at indices from data"
        # OpenCL has atomics of 64 bits only as an extension.
        sizes, types = (4, 8) if target.language == "cuda" else (4,), Model.of(kernel.nest).types
        dtypes = [types.storage(name) for name in names] if types else []
        if not dtypes or not all(x.kind in "iuf" and x.itemsize in sizes for x in dtypes):
            return "its totals are not known to have a type that can be updated atomically"
        kernel = atomic_scatter(kernel, outer)
        nest = nest.found_in(kernel)
        return item_per_output(kernel, target, nest, [outer], self.group_size(target))
