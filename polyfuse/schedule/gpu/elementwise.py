"""Nests of independent iterations: plain ones, transposes and stencils."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import ClassVar, NamedTuple

from polyfuse.codegen.interface import Target
from polyfuse.errors import TransformError
from polyfuse.kernel.expressions import free_names
from polyfuse.kernel.kernel import Kernel
from polyfuse.kernel.references import Reference
from polyfuse.schedule import moves
from polyfuse.schedule.gpu.base import (
    WARP,
    GPURule,
    at_most,
    axes_along,
    elements,
    runs_along,
    sole_axis,
    total_trips,
    vector_lanes,
)
from polyfuse.schedule.gpu.copies import distinct_footprints, prefetched, share_out
from polyfuse.schedule.gpu.grids import Cuts, Part
from polyfuse.schedule.gpu.inlining import inlined
from polyfuse.schedule.nests import LoopNest

_ROW_ITEMS = 2 * WARP
_MOST_GROUPS = 1 << 16
"""Enough for a device's cores to end together. Beyond that, each work-item strides on."""
_THIN = 4
"""A loop this short leaves most of a tile empty."""
_FEWEST_NEIGHBOURS = 3
_LARGEST_WINDOW = 15 * 15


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
) -> Tiles:
    """A tile of the last two loops in `order` for each group. Any other loops go inside."""
    cuts, (*outer, column) = Cuts(kernel), order
    if outer:
        row = outer.pop()
        length = -(-(nest.trips(column) or 0) // lanes)
        # Work-items are numbered row by row, so a group of whole rows is as good as a flat one.
        width = length if 0 < length <= group_size else min(width, group_size)
        height = at_most(group_size // width, nest, row)
        width = width if width == length else group_size // height
        down = cuts.cut(
            row, Part("tile"), Part("step", per_item, "unr"), Part("item", height, "l.1")
        )
        per_item = 1
    else:
        height, width, down = 1, group_size, {"tile": [], "step": [], "item": []}
    steps, items = Part("step", per_item, "unr"), Part("item", width, "l.0")
    across = cuts.cut(column, Part("tile"), steps, items, Part("lane", lanes, "vec"))
    outer = cuts.on_groups(nest, [*outer, *down["tile"], *across["tile"]])
    inside = [*down["item"], *across["item"], *down["step"], *across["step"], *across["lane"]]
    inside += [iname for iname in nest.inames if iname not in order]
    return Tiles(cuts.applied([*outer, *inside]), outer, inside, height, width)


def flattened(
    kernel: Kernel, nest: LoopNest, order: Sequence[str], most: int
) -> tuple[Kernel, list[str]]:
    """Join the last loops as far as they are short enough to go into one group together."""
    first = next((n for n in range(len(order)) if total_trips(nest, order[n:]) <= most), len(order))
    if len(order) - first > 1:
        with suppress(TransformError):
            cuts = Cuts(moves.nested(kernel, order))
            joined = cuts.join(order[first:])
            return cuts.kernel, [*order[:first], joined]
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
    kernel, order = flattened(kernel, nest, moves.by_stride(nest, outputs), group_size)
    nest = nest.found_in(kernel)
    lanes = vector_lanes(kernel, target, nest, order[-1:]) if per_item > 1 else 1
    if len(order) > 1:
        return tiled(kernel, nest, order, group_size, per_item, lanes=lanes).kernel
    cuts, steps = Cuts(kernel), max(per_item // lanes, 1)
    inner = [iname for iname in nest.inames if iname not in order]
    # Inner loops may need scratch arrays, which a fixed grid would get for all its groups.
    strided = [Part("sweep"), Part("group", _MOST_GROUPS, "g.0")]
    parts = cuts.cut(
        order[0],
        *([Part("group", 0, "g.0")] if inner else strided),
        Part("step", steps, "unr"),
        Part("item", group_size, "l.0"),
        Part("lane", lanes, "vec"),
    )
    roles = ("group", "item", "sweep", "step", "lane")
    return cuts.applied([*(iname for role in roles for iname in parts.get(role, ())), *inner])


class GPUElementwise(GPURule):
    """A perfect nest of independent iterations: inlined, flattened, and spread over the grid."""

    parameters: ClassVar = {"group_size": (256, 128, 512), "per_item": (4, 8, 2, 1)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        if reason := moves.not_elementwise(nest):
            return reason
        kernel = inlined(kernel, nest)
        nest = nest.found_in(kernel)
        if not nest.statements:
            return kernel
        size, per_item = self.group_size(target), self.values["per_item"]
        return item_per_output(kernel, target, nest, nest.inames, size, per_item)


class GPUTranspose(GPURule):
    """An elementwise nest that reads across the rows that it writes: through a local tile."""

    parameters: ClassVar = {"group_size": (256, 128, 512), "tile": (32, 64, 16)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        if reason := moves.not_elementwise(nest):
            return reason
        uses = elements(kernel, nest.statements)
        long = [i for i in moves.by_stride(nest, nest.inames) if moves.is_long(nest, i, _THIN)]
        written = [i for i in long if any(u.is_write and runs_along(nest, u, i) for u in uses)]
        crossing = [
            (row, use)
            for row in long
            for use in _inputs(nest, uses)
            if written and row != written[-1]
            if runs_along(nest, use, row) and sole_axis(use, written[-1]) is not None
            if axes_along(use, row) != axes_along(use, written[-1])
        ]
        if not crossing:
            return "it reads along the loop that it writes along"
        row, column = crossing[-1][0], written[-1]
        order = [i for i in moves.by_stride(nest, nest.inames) if i not in (row, column)]
        size = self.group_size(target)
        side = min(self.values["tile"], size)
        steps = max(side * side // size, 1)
        tiles = tiled(kernel, nest, [*order, row, column], size, steps, width=side)
        reads = [use for iname, use in crossing if iname == row]
        # With an odd row length, the elements of a column lie in different banks.
        return _with_copies(tiles, target, nest, reads, padding=[1])


class GPUStencil(GPURule):
    """A nest that reads a window around each element: a local copy of a tile and its halo."""

    parameters: ClassVar = {"group_size": (256, 128, 512), "per_item": (4, 8, 2, 1)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        window = [iname for iname in nest.inames if iname not in nest.independent]
        if not nest.independent or total_trips(nest, window) > _LARGEST_WINDOW:
            return "it is not a nest of independent iterations around a small window"
        order = moves.by_stride(nest, nest.independent)
        if not all(moves.is_long(nest, iname, _THIN) for iname in order[-2:]):
            return "it is too thin for tiles"
        uses = _inputs(nest, elements(kernel, nest.statements))
        uses = [use for use in uses if all(sole_axis(use, i) is not None for i in order[-2:])]
        reads = [use for use in uses if _neighbours(nest, use, uses, order) >= _FEWEST_NEIGHBOURS]
        if not reads:
            return "no element is read by several neighbouring iterations"
        size, per_item = self.group_size(target), self.values["per_item"]
        return _with_copies(tiled(kernel, nest, order, size, per_item), target, nest, reads)


def _inputs(nest: LoopNest, uses: Sequence[Reference]) -> list[Reference]:
    """The reads of arrays that the nest doesn't write, or writes only for a later time step."""
    written = {use.array for use in uses if use.is_write and not nest.enclosing}
    return [use for use in uses if not use.is_write and use.array not in written]


def _neighbours(
    nest: LoopNest, use: Reference, uses: Sequence[Reference], order: Sequence[str]
) -> float:
    """How many iterations of a tile read one element of the array."""
    axes = [axis for iname in order[-2:] for axis in axes_along(use, iname)]
    own = tuple(use.index[axis] for axis in axes)
    alike = [other for other in uses if len(distinct_footprints([use, other])) == 1]
    offsets = {tuple(other.index[axis] for axis in axes) for other in alike}
    sliding = free_names(own).intersection(nest.inames).difference(order)
    return len(offsets) * total_trips(nest, sliding)


def _with_copies(
    tiles: Tiles,
    target: Target,
    nest: LoopNest,
    reads: Sequence[Reference],
    padding: Sequence[int] = (),
) -> Kernel | str:
    """The tiles with a local copy for as many of the reads as there is room for."""
    cuts, room = Cuts(tiles.kernel), target.local_memory_bytes
    for use in distinct_footprints(reads):
        with suppress(TransformError):
            result, copy = prefetched(cuts.kernel, nest, use, tiles.inside, tiles.outer, padding)
            if copy.bytes <= room:
                cuts.kernel, room = result, room - copy.bytes
                share_out(cuts, copy.loops, tiles.height, tiles.width)
    if cuts.kernel is tiles.kernel:
        return "no tile of what it reads fits in local memory"
    return cuts.applied()
