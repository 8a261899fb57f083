"""The sizes of a call that don't suit the schedule for all sizes, which takes them to be long."""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np

from polyfuse.analysis.sizes import evaluate, evaluate_shape
from polyfuse.codegen.interface import Launch
from polyfuse.ir.expressions import free_names
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.steps import Step
from polyfuse.runtime.layouts import Placement
from polyfuse.schedule.cpu.contraction.tile_shapes import SMALL_BLOCK, few_rows_block
from polyfuse.target import Target
from polyfuse.transform.reductions.register_tiles.blocks import ACROSS_DEPTH

_MOST_UNROLLED = 16
_LEAST_ELEMENTS = 1 << 17
"""A pass over them takes some tens of microseconds, as a build must be repaid."""
_LEAST_IDLE_WORK = 1 << 19
_COLUMNS_PER_CORE = 256
_LONG_WORK = 1 << 27
"""Statement instances that take a core about a millisecond in a register tile."""
LEAST_STREAMED = 1 << 22
_CLEAR_GAIN = 1.25
"""Smaller blocks pack their operands more often, and take a build."""
_SIZE_CLASSES = (16, 64, 128, 256, 1024, 4096, 16384)
_LEAST_CLASSED_WORK = 1 << 17
"""With less, any schedule takes a GPU about as long as a launch does."""


def short_axes(kernel: Kernel, sizes: Mapping[str, int]) -> set[str]:
    """The lengths of arrays' inner axes that make no whole vectors, as an element's order."""
    shapes = (getattr(argument, "shape", None) for argument in kernel.entry.args)
    inner = free_names(tuple(shape[1:] for shape in shapes if isinstance(shape, tuple)))
    return {name for name in inner & sizes.keys() if 0 < sizes[name] <= _MOST_UNROLLED}


def _groups_if_too_few(launch: Launch, sizes: Mapping[str, int], target: Target) -> int:
    """0 unless the launch leaves some cores idle."""
    groups = math.prod(evaluate_shape(launch.groups, sizes))
    return groups if 0 < groups < target.cores else 0


def too_few_groups(launch: Launch, sizes: Mapping[str, int], target: Target) -> set[str]:
    """The few rows or columns that a launch shares out, though each has much work."""
    names = free_names(launch.groups)
    is_few = all(sizes.get(name, math.inf) <= _COLUMNS_PER_CORE * target.cores for name in names)
    is_idle = is_few and _groups_if_too_few(launch, sizes, target)
    return set(names) if is_idle and evaluate(launch.work, sizes) >= _LEAST_IDLE_WORK else set()


def needs_split_k(launch: Launch, sizes: Mapping[str, int], target: Target) -> bool:
    """Splitting the depth costs a pass over partial results, so each group must have long work."""
    groups = _groups_if_too_few(launch, sizes, target)
    return groups > 0 and evaluate(launch.work, sizes) >= groups * _LONG_WORK


def has_few_rows(kernel: Kernel, tiling: Step, sizes: Mapping[str, int], target: Target) -> bool:
    """Whether a tiling makes little use of a right operand that is too large for the cache."""
    nest, loops = kernel.nest, tiling.args[0].split(",")
    if tiling.kwargs["right"] != ACROSS_DEPTH or not set(loops) <= set(kernel.inames):
        return False
    rows, columns, depth = (evaluate(nest.bound(x, upper=True), sizes) + 1 for x in loops)
    block = few_rows_block(np.float32)
    is_wide = columns > (target.cores - 0.5) * block["block_columns"]
    return rows <= block["block_rows"] and is_wide and columns * depth >= LEAST_STREAMED


def has_uneven_blocks(
    kernel: Kernel, tiling: Step, launch: Launch, sizes: Mapping[str, int], target: Target
) -> bool:
    """Whether the cores would finish clearly sooner with small blocks."""
    loops, groups = tiling.args[0].split(",")[:2], math.prod(evaluate_shape(launch.groups, sizes))
    if not set(loops) <= set(kernel.inames) or not 0 < groups <= 4 * target.cores:
        return False
    lengths = [max(evaluate(kernel.nest.extent(iname), sizes), 1) for iname in loops]

    def areas(block: Sequence[int]) -> list[int]:
        parts = ([min(n - at, b) for at in range(0, n, b)] for n, b in zip(lengths, block))
        return list(map(math.prod, product(*parts)))

    def makespan(block: Sequence[int]) -> int:
        loads = [0] * target.cores
        for area in areas(block) * max(groups // len(areas(tiling.args[2])), 1):
            heapq.heapreplace(loads, loads[0] + area)
        return max(loads)

    return _CLEAR_GAIN * makespan(list(SMALL_BLOCK.values())) < makespan(tiling.args[2])


def size_class(sizes: Mapping[str, int]) -> str:
    """Bounds tell the rules whether a row fits in registers, and whether to split a sum."""
    if math.prod(sizes.values()) < _LEAST_CLASSED_WORK:
        return ""
    limits = {x: next((c for c in _SIZE_CLASSES if c >= n), 0) for x, n in sizes.items()}
    return " and ".join(f"{name} <= {limit}" for name, limit in limits.items() if limit)


def is_large(placements: Mapping[str, Placement]) -> bool:
    return sum(math.prod(each.shape) for each in placements.values()) >= _LEAST_ELEMENTS
