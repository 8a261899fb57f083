"""Nests that no other rule takes."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import ClassVar

from polyfuse.errors import LimitError, TransformError
from polyfuse.ir import tags
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule import directives
from polyfuse.schedule.gpu.base import GPURule
from polyfuse.schedule.gpu.chained_products import GPUChainedProducts
from polyfuse.schedule.gpu.elementwise import GPUElementwise, item_per_output
from polyfuse.schedule.gpu.local_tiles import GPUStencil, GPUTranspose
from polyfuse.schedule.gpu.matmul import GPUMatmul
from polyfuse.schedule.gpu.reductions import (
    GPUColumnReduction,
    GPUFullReduction,
    GPUGemv,
    GPURowReduction,
)
from polyfuse.schedule.gpu.scatter import GPUScatter
from polyfuse.schedule.gpu.split_sums import GPUSplitSum
from polyfuse.schedule.gpu.tensor_cores import GPUTensorCores
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.polyhedral import with_parallel_loops
from polyfuse.target import WARP, Target
from polyfuse.transform import distribute
from polyfuse.transform.core import speculatively


class GPUParts(GPURule):
    """A loop around several inner nests that each want a grid of their own: it is distributed."""

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        # Sums along different loops of one nest, as in BiCG, are the exception.
        if nest.common == nest.inames and not nest.only_reduces:
            return "all its statements have the same loops"
        found = nest.contractions
        sides = {iname for each in found if each.columns for iname in (*each.rows, *each.columns)}
        if nest.independent and sides <= set(nest.independent):
            return "its statements can share one grid"
        result = distribute(kernel, nest.inames[0])
        is_split = len(nest.found_in(result).parts()) > 1
        return result if is_split else "its outermost loop can't be distributed"


class GPUFallback(GPURule):
    """Any nest: its parallel loops go to the grid, and sequential ones around them to the host.

    If the loops as written leave heavy work to one work-item, the polyhedral scheduler looks for
    parallel ones, such as the cells of a wavefront.
    """

    parameters: ClassVar = {"group_size": (128, 64, 256)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        result = self._as_written(kernel, target, nest)
        if serial := _serial_work(result, nest):
            with suppress(TransformError, LimitError), speculatively():
                other = with_parallel_loops(kernel, nest)
                other = self._each(other, target, nest.found_in(other).parts())
                result = other if _serial_work(other, nest) < serial else result
        return "no loop can run in parallel" if result is kernel else result

    def _as_written(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel:
        # Atomic updates share elements, yet carry nothing.
        loops = nest.independent or [i for i in nest.common[:1] if nest.carries(i) is None]
        if nest.total_trips(loops) < WARP:
            result = self._each(kernel, target, nest.inner_nests())
            if result is not kernel or not loops:
                return result
        with suppress(TransformError, LimitError):
            result = item_per_output(kernel, target, nest, loops, self.group_size(target))
            return directives.runnable(result, target)
        return self._each(kernel, target, nest.inner_nests())

    def _each(self, kernel: Kernel, target: Target, nests: Iterable[LoopNest]) -> Kernel:
        for nest in nests:
            nest = nest.found_in(kernel)
            if nest.statements and not nest.is_tagged:
                kernel = self._by_first_rule(kernel, target, nest)
        return kernel

    def _by_first_rule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel:
        for rule in _SPECIAL_RULES:
            with suppress(TransformError, LimitError):
                result = rule.schedule(kernel, target, nest)
                if isinstance(result, Kernel) and isinstance(rule, GPUParts):
                    return self._each(result, target, nest.found_in(result).parts())
                if isinstance(result, Kernel):
                    return directives.runnable(result, target)
        return self._as_written(kernel, target, nest)


def _serial_work(kernel: Kernel, nest: LoopNest) -> list[int]:
    """For the nest's statements that `kernel` leaves to one group, how many long loops stay serial.

    The most come first. A single loop is not worth the launches of a wavefront.
    """
    counts = []
    for statement in nest.statements:
        parts = (s for s in kernel.nest.statements if s.instruction == statement.instruction)
        used = [kernel.nest.tags[iname] for part in parts for iname in part.loops]
        if not any(map(tags.is_group, used)):
            depth = sum(nest.is_long(iname, WARP) for iname in statement.loops)
            counts.append(depth - any(map(tags.is_local, used)))
    return sorted((count for count in counts if count > 1), reverse=True)


_SPECIAL_RULES = (
    GPUChainedProducts(),
    GPUSplitSum(),
    GPUTensorCores(),
    GPUMatmul(),
    GPUFullReduction(),
    GPUParts(),
    GPUStencil(),
    GPUTranspose(),
    GPUElementwise(),
    GPUGemv(),
    GPURowReduction(),
    GPUColumnReduction(),
    GPUScatter(),
)
RULES = (*_SPECIAL_RULES, GPUFallback())
