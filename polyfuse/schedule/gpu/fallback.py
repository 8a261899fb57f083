"""Nests that no other rule takes."""

from __future__ import annotations

from contextlib import suppress
from typing import ClassVar

from polyfuse.analysis.contractions import find_contractions
from polyfuse.codegen.interface import Target
from polyfuse.errors import LimitError, TransformError
from polyfuse.kernel.kernel import Kernel
from polyfuse.schedule import moves
from polyfuse.schedule.gpu.base import GPURule
from polyfuse.schedule.gpu.elementwise import (
    GPUElementwise,
    item_per_output,
)
from polyfuse.schedule.gpu.local_tiles import GPUStencil, GPUTranspose
from polyfuse.schedule.gpu.matmul import GPUMatmul
from polyfuse.schedule.gpu.reductions import (
    GPUColumnReduction,
    GPUFullReduction,
    GPUGemv,
    GPURowReduction,
)
from polyfuse.schedule.nests import LoopNest
from polyfuse.transform import distribute


class GPUParts(GPURule):
    """A loop around several inner nests that each want a grid of their own: it is distributed."""

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        if nest.common == nest.inames:
            return "all its statements have the same loops"
        found = find_contractions(kernel.nest, nest.statements, nest.enclosing)
        sides = {iname for each in found if each.columns for iname in (*each.rows, *each.columns)}
        if nest.independent and sides <= set(nest.independent):
            return "its statements can share one grid"
        result = distribute(kernel, nest.inames[0])
        is_split = len(nest.found_in(result).parts()) > 1
        return result if is_split else "its outermost loop can't be distributed"


class GPUFallback(GPURule):
    """Any nest: its parallel loops go to the grid, and sequential ones around them to the host."""

    parameters: ClassVar = {"group_size": (128, 64, 256)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        if nest.independent:
            with suppress(TransformError, LimitError):
                size = self.group_size(target)
                result = item_per_output(kernel, target, nest, nest.independent, size)
                return moves.runnable(result, target)
        result = _each_scheduled(kernel, target, nest.inner_nests())
        return "no loop can run in parallel" if result is kernel else result


RULES = (
    GPUMatmul(),
    GPUFullReduction(),
    GPUParts(),
    GPUStencil(),
    GPUTranspose(),
    GPUElementwise(),
    GPUGemv(),
    GPURowReduction(),
    GPUColumnReduction(),
    GPUFallback(),
)


def _each_scheduled(kernel: Kernel, target: Target, nests: list[LoopNest]) -> Kernel:
    """Schedule each of the nests by the first rule that applies."""
    for nest in nests:
        nest = nest.found_in(kernel)
        for rule in RULES if nest.statements and not nest.is_tagged else ():
            with suppress(TransformError, LimitError):
                result = rule.schedule(kernel, target, nest)
                if isinstance(result, Kernel):
                    kernel = moves.runnable(result, target)
                    if isinstance(rule, GPUParts):
                        kernel = _each_scheduled(kernel, target, nest.found_in(kernel).parts())
                    break
    return kernel
