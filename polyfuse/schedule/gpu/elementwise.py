"""Independent iterations, a few for each work-item."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import ClassVar, NamedTuple

from polyfuse.errors import TransformError
from polyfuse.ir.expressions import is_integer
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule import directives
from polyfuse.schedule.gpu.base import GPURule, at_most, vector_lanes
from polyfuse.schedule.gpu.inlining import inlined
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.splitting import Part, Splitter
from polyfuse.schedule.structure import require_elementwise
from polyfuse.target import WARP, Target

_ROW_ITEMS = 2 * WARP
_MOST_GROUPS = 1 << 16
"""Enough for a device's cores to end together. Beyond that, each work-item strides on."""


class Tiles(NamedTuple):
    """A nest's loops once a group has a tile of it."""

    kernel: Kernel
    outer: list[str]
    inside: list[str]
    height: int
    width: int


def tiled(
    kernel: Kernel,
    nest: LoopNest,
    order: Sequence[str],
    group_size: int,
    per_item: int,
    *,
    width: int = _ROW_ITEMS,
    lanes: int = 1,
    halos: Mapping[str, int] | None = None,
) -> Tiles:
    """A tile of the last two loops in `order` for each group. Any other loops go inside.

    A tile is shorter by its halo, so that both together take whole turns of the group to copy.
    Those loads need no guards, and so are all under way at once.
    """
    splitter, (*outer, column) = Splitter(kernel), order

    def split(iname: str, *parts: Part) -> dict[str, list[str]]:
        full, halo = math.prod(part.length for part in parts), (halos or {}).get(iname, 0)
        if not 0 < halo <= full // 2 or not nest.is_long(iname, full):
            return splitter.split(iname, Part("tile"), *parts)
        halves = splitter.split(iname, Part("tile"), Part("in", full - halo))
        return halves | splitter.split(halves["in"][0], *parts)

    if outer:
        row = outer.pop()
        length = -(-(nest.trips(column) or 0) // lanes)
        # Work-items are numbered row by row, so a group of whole rows is as good as a flat one.
        width = length if 0 < length <= group_size else min(width, group_size)
        height = at_most(group_size // width, nest, row)
        width = width if width == length else group_size // height
        down = split(row, Part("step", per_item, "unr"), Part("item", height, "l.1"))
        per_item = 1
    else:
        height, width, down = 1, group_size, {"tile": [], "step": [], "item": []}
    steps, items = Part("step", per_item, "unr"), Part("item", width, "l.0")
    across = split(column, steps, items, Part("lane", lanes, "vec"))
    outer = splitter.on_groups(nest, [*outer, *down["tile"], *across["tile"]])
    inside = [*down["item"], *across["item"], *down["step"], *across["step"], *across["lane"]]
    inside += [iname for iname in nest.inames if iname not in order]
    return Tiles(splitter.applied([*outer, *inside]), outer, inside, height, width)


def flattened(
    kernel: Kernel, nest: LoopNest, order: Sequence[str], most: int
) -> tuple[Kernel, list[str]]:
    """Join the last loops as far as they are short enough to go into one group together."""
    first = next((n for n in range(len(order)) if nest.total_trips(order[n:]) <= most), len(order))
    if len(order) - first > 1:
        with suppress(TransformError):
            splitter = Splitter(directives.nested(kernel, order))
            joined = splitter.join(order[first:])
            return splitter.kernel, [*order[:first], joined]
    return kernel, list(order)


def item_per_output(
    kernel: Kernel,
    target: Target,
    nest: LoopNest,
    outputs: Sequence[str],
    group_size: int,
    per_item: int = 1,
) -> Kernel:
    """Spread independent loops over work-items, with neighbours on neighbouring elements."""
    kernel, order = flattened(kernel, nest, nest.by_stride(outputs), group_size)
    nest = nest.found_in(kernel)
    lanes = vector_lanes(kernel, target, nest, order[-1:]) if per_item > 1 else 1
    if len(order) > 1:
        return tiled(kernel, nest, order, group_size, per_item, lanes=lanes).kernel
    splitter, steps = Splitter(kernel), max(per_item // lanes, 1)
    inner = [iname for iname in nest.inames if iname not in order]
    # Inner loops' scratch arrays, or a start that varies, would always take the whole grid.
    first = None if inner or nest.enclosing else kernel.nest.bound(order[0], upper=False)
    strided = [Part("sweep"), Part("group", _MOST_GROUPS, "g.0")]
    parts = splitter.split(
        order[0],
        *(strided if is_integer(first) and first >= 0 else [Part("group", 0, "g.0")]),
        Part("step", steps, "unr"),
        Part("item", group_size, "l.0"),
        Part("lane", lanes, "vec"),
    )
    roles = ("group", "item", "sweep", "step", "lane")
    return splitter.applied([*(iname for role in roles for iname in parts.get(role, ())), *inner])


class GPUElementwise(GPURule):
    """A perfect nest of independent iterations: inlined, flattened, and spread over the grid."""

    parameters: ClassVar = {"group_size": (256, 128, 512), "per_item": (4, 8, 2, 1)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        require_elementwise(nest)
        kernel = inlined(kernel, nest)
        nest = nest.found_in(kernel)
        if not nest.statements:
            return kernel
        size, per_item = self.group_size(target), self.values["per_item"]
        return item_per_output(kernel, target, nest, nest.inames, size, per_item)
