"""Transposes and stencils: each group first copies what its tile reads to local memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import ClassVar

import pymbolic.primitives as p

from polyfuse.errors import TransformError
from polyfuse.ir import regions
from polyfuse.ir.expressions import free_names, subtract
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.references import Reference
from polyfuse.schedule.gpu.base import UNKNOWN_ITEM_BYTES, GPURule, item_bytes
from polyfuse.schedule.gpu.copies import distinct_footprints, prefetched, share_out
from polyfuse.schedule.gpu.elementwise import Tiles, tiled
from polyfuse.schedule.nests import LoopNest, axes_along, sole_axis
from polyfuse.schedule.splitting import Splitter
from polyfuse.schedule.structure import require_elementwise
from polyfuse.target import Target

_THIN = 4
"""A loop this short leaves most of a tile empty."""
_FEWEST_NEIGHBOURS = 3
_LARGEST_WINDOW = 15 * 15


class GPUTranspose(GPURule):
    """An elementwise nest that reads across the rows that it writes: through a local tile."""

    parameters: ClassVar = {"group_size": (256, 128, 512), "tile": (32, 64, 16)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        require_elementwise(nest)
        uses = nest.elements
        long = [i for i in nest.by_stride(nest.inames) if nest.is_long(i, _THIN)]
        written = [i for i in long if any(u.is_write and nest.runs_along(u.node, i) for u in uses)]
        crossing = [
            (row, use)
            for row in long
            for use in _inputs(nest, uses)
            if written and row != written[-1]
            if nest.runs_along(use.node, row) and sole_axis(use.index, written[-1]) is not None
            if axes_along(use.index, row) != axes_along(use.index, written[-1])
        ]
        if not crossing:
            return "it reads along the loop that it writes along"
        row, column = crossing[-1][0], written[-1]
        order = [i for i in nest.by_stride(nest.inames) if i not in (row, column)]
        size = self.group_size(target)
        side = min(self.values["tile"], size)
        steps = max(side * side // size, 1)
        tiles = tiled(kernel, nest, [*order, row, column], size, steps, width=side)
        reads = [use for iname, use in crossing if iname == row]
        # With an odd row length, the elements of a column lie in different banks.
        return _with_copies(tiles, target, nest, reads, padding=[1])


class GPUStencil(GPURule):
    """A nest that reads a window around each element: a local copy of a tile and its halo."""

    parameters: ClassVar = {"group_size": (256, 128, 512), "per_item": (8, 4, 16, 2)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        window = nest.inner
        if not nest.independent or nest.total_trips(window) > _LARGEST_WINDOW:
            return "it is not a nest of independent iterations around a small window"
        order = nest.by_stride(nest.independent)
        if not all(nest.is_long(iname, _THIN) for iname in order[-2:]):
            return "it is too thin for tiles"
        uses = _inputs(nest, nest.elements)
        uses = [use for use in uses if all(sole_axis(use.index, i) is not None for i in order[-2:])]
        reads = [use for use in uses if _neighbours(nest, use, uses, order) >= _FEWEST_NEIGHBOURS]
        if not reads:
            return "no element is read by several neighbouring iterations"
        size, per_item = self.group_size(target), self.values["per_item"]
        halos = {iname: _halo(reads, iname) for iname in order[-2:]}
        tiles = tiled(kernel, nest, order, size, per_item, halos=halos)
        return _with_copies(tiles, target, nest, reads)


def _inputs(nest: LoopNest, uses: Sequence[Reference]) -> list[Reference]:
    """The reads of arrays that the nest doesn't write, or writes only for a later time step."""
    written = {use.array for use in uses if use.is_write and not nest.enclosing}
    return [use for use in uses if not use.is_write and use.array not in written]


def _neighbours(
    nest: LoopNest, use: Reference, uses: Sequence[Reference], order: Sequence[str]
) -> float:
    """How many iterations of a tile read one element of the array."""
    axes = [axis for iname in order[-2:] for axis in axes_along(use.index, iname)]
    own = tuple(use.index[axis] for axis in axes)
    alike = [other for other in uses if len(distinct_footprints([use, other])) == 1]
    offsets = {tuple(other.index[axis] for axis in axes) for other in alike}
    sliding = free_names(own).intersection(nest.inames).difference(order)
    return len(offsets) * nest.total_trips(sliding)


def _halo(reads: Sequence[Reference], iname: str) -> int:
    """How many more elements than iterations a tile reads along a loop."""
    offsets: dict[str, list[int]] = {}
    for use in reads:
        (axis,) = axes_along(use.index, iname)
        span = regions.range_of(use.region, subtract(use.index[axis], p.Variable(iname)))
        offsets.setdefault(use.array, []).extend(span or ())
    return max((max(each) - min(each) for each in offsets.values() if each), default=0)


def _with_copies(
    tiles: Tiles,
    target: Target,
    nest: LoopNest,
    reads: Sequence[Reference],
    padding: Sequence[int] = (),
) -> Kernel | str:
    """The tiles with a local copy for as many of the reads as there is room for."""
    if not tiles.outer:
        return "all of it is a single tile"
    splitter, room = Splitter(tiles.kernel), target.local_memory_bytes
    for use in distinct_footprints(reads):
        with suppress(TransformError):
            result, copy = prefetched(
                splitter.kernel, nest, use, tiles.inside, tiles.outer, padding
            )
            size = math.prod(result.nest.temporaries[copy.name].shape)
            size *= item_bytes(splitter.kernel, use.array) or UNKNOWN_ITEM_BYTES
            if size <= room:
                splitter.kernel, room = result, room - size
                share_out(splitter, copy.loops, tiles.height, tiles.width)
    if splitter.kernel is tiles.kernel:
        return "no tile of what it reads fits in local memory"
    return splitter.applied()
