"""The sizes of a large call that are too short for a schedule which takes them to be long."""

from __future__ import annotations

import math
from collections.abc import Mapping

from polyfuse.analysis.sizes import evaluate, evaluate_shape
from polyfuse.codegen.interface import Launch
from polyfuse.ir.expressions import free_names
from polyfuse.ir.kernel import Kernel
from polyfuse.runtime.layouts import Placement
from polyfuse.target import Target

_MOST_UNROLLED = 16
_LEAST_ELEMENTS = 1 << 17
"""A pass over them takes some tens of microseconds, as a build must be repaid."""
_LEAST_IDLE_WORK = 1 << 19
_COLUMNS_PER_CORE = 256


def short_axes(kernel: Kernel, sizes: Mapping[str, int]) -> set[str]:
    """The lengths of arrays' inner axes that make no whole vectors, as an element's order."""
    shapes = (getattr(argument, "shape", None) for argument in kernel.entry.args)
    inner = free_names(tuple(shape[1:] for shape in shapes if isinstance(shape, tuple)))
    return {name for name in inner & sizes.keys() if 0 < sizes[name] <= _MOST_UNROLLED}


def too_few_groups(launch: Launch, sizes: Mapping[str, int], target: Target) -> set[str]:
    """The few rows or columns that a launch shares out, though each has much work."""
    groups, names = math.prod(evaluate_shape(launch.groups, sizes)), free_names(launch.groups)
    is_few = all(sizes.get(name, math.inf) <= _COLUMNS_PER_CORE * target.cores for name in names)
    is_idle = 0 < groups < target.cores and evaluate(launch.work, sizes) >= _LEAST_IDLE_WORK
    return set(names) if is_few and is_idle else set()


def is_large(placements: Mapping[str, Placement]) -> bool:
    return sum(math.prod(each.shape) for each in placements.values()) >= _LEAST_ELEMENTS
