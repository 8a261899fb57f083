"""Nests with reductions: along rows, across rows, and over everything."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import ClassVar

from polyfuse.errors import LimitError, TransformError
from polyfuse.ir.expressions import free_names
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.parallel.hardware import GROUP_AXES
from polyfuse.schedule import directives
from polyfuse.schedule.gpu.base import GPURule, at_most, power_of_two, vector_lanes
from polyfuse.schedule.gpu.elementwise import flattened, item_per_output
from polyfuse.schedule.gpu.inlining import inlined
from polyfuse.schedule.gpu.packed_weights import (
    PACKED_LANES,
    has_fields,
    share_fields,
    unpack,
    values_per_word,
)
from polyfuse.schedule.gpu.rows import MOST_HELD, with_assumed_bound, with_rows_copied
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.products import with_depths_joined
from polyfuse.schedule.rule import Declined
from polyfuse.schedule.splitting import Part, Splitter
from polyfuse.schedule.structure import require_independent_loop
from polyfuse.target import WARP, Target
from polyfuse.transform.memory.tiles import keep_in_registers

_SHORT = 7
"""A loop this short is not worth sharing among work-items."""
_SWEEPS_PER_SLICE = 4
"""How often a group goes over its steps before it combines its totals."""
_ROW_ITEMS = 2 * WARP
_LONG_ROW = 1 << 16
_MOST_UNROLLED_SWEEPS = 4
_WIDEST_ROW_GROUP = 512


class GPURowReduction(GPURule):
    """Inner loops that run along memory, as in softmax and the norms: a group for each row."""

    parameters: ClassVar = {"group_size": (128, 256, 64, 512, 1024), "per_item": (8, 4, 16)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        _require_rows(nest)
        if _runs_across_rows(nest):
            return "neighbouring rows lie closer in memory than the elements of a row"
        size, per_item = self.group_size(target), self.values["per_item"]
        with suppress(TransformError, LimitError):
            if (result := _in_registers(kernel, target, nest, size, per_item)) is not None:
                return directives.runnable(result, target)
        kernel = inlined(kernel, nest)
        return _by_rows(kernel, target, nest.found_in(kernel), size, size, per_item)


class GPUColumnReduction(GPURule):
    """Reductions across rows: a work-item for each column, in each of many slices of the rows."""

    parameters: ClassVar = {"group_size": (256, 128, 512), "per_item": (8, 4, 16, 32)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        _require_rows(nest)
        if not _runs_across_rows(nest):
            return "its inner loops run along memory"
        kernel = inlined(kernel, nest)
        size, per_item = self.group_size(target), self.values["per_item"]
        return _by_columns(kernel, target, nest.found_in(kernel), size, per_item)


class GPUGemv(GPURule):
    """A matrix-vector product, in either orientation. The rows of a group share the vector."""

    parameters: ClassVar = {
        "group_size": (256, 128, 512),
        "row_items": (64, 32, 128, 256),
        "per_item": (8, 4, 16),
    }

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        if not (found := nest.contractions) or any(contraction.columns for contraction in found):
            return "it is not a matrix-vector product"
        size, per_item = self.group_size(target), self.values["per_item"]
        if len(found) == 1 and has_fields(nest, found[0].depth):
            with suppress(TransformError, LimitError):
                splitter, width = Splitter(kernel), min(self.values["row_items"], size)
                _rows_on_groups(splitter, nest, size // width, GROUP_AXES)
                share_fields(splitter, nest, found[0].depth, width)
                return directives.runnable(splitter.applied(), target)
        # The strides of a joined loop don't show in its indices.
        is_along = len(found[0].depth) > 1 and not any(
            nest.runs_along(use.node, row) and not free_names(use.index).isdisjoint(found[0].depth)
            for use in nest.elements
            for row in nest.independent
        )
        kernel = with_depths_joined(kernel, found)
        nest = nest.found_in(kernel)
        _require_rows(nest)
        if not is_along and _runs_across_rows(nest):
            return _by_columns(kernel, target, nest, size, per_item)
        return _by_rows(kernel, target, nest, size, min(self.values["row_items"], size), per_item)


class GPUFullReduction(GPURule):
    """A reduction over the outermost loop: a tree in each group, and a second launch."""

    parameters: ClassVar = {"group_size": (256, 128, 512, 1024), "per_item": (8, 4, 16)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        if nest.independent:
            return f"loop {nest.independent[0]} is not a reduction"
        if nest.carries(nest.inames[0]) != "reduction":
            return f"loop {nest.inames[0]} is not a reduction"
        size, per_item = self.group_size(target), self.values["per_item"]
        order = list(nest.inames)
        is_flat = nest.only_reduces
        if is_flat:
            kernel, order = flattened(kernel, nest, nest.by_stride(order), size)
            kernel = directives.nested(kernel, order)
            nest = nest.found_in(kernel)
        shared, outer = _shared_loops(nest), order[0]
        if not shared:
            return "it is too small to gain from a schedule"
        # Inside a sequential loop, two launches for each pass would cost more than they gain.
        axis = None if nest.enclosing else "g.0"
        splitter, width = Splitter(kernel), _items_for(nest, shared, size, per_item)
        if outer not in shared:
            width = min(width, _ROW_ITEMS) if is_flat else width
            height = size // width if is_flat else 1
            rows = _SWEEPS_PER_SLICE * width * per_item // nest.total_trips(shared[:1])
            rows = max(rows, 2 * _SWEEPS_PER_SLICE) if rows else 0
            sweeps, items = Part("sweep", max(int(rows), 1)), Part("item", height, "l.1")
            splitter.split(outer, Part("slice", 0, axis), sweeps, items)
            axis = "g.1" if axis and is_flat and not rows else None
        lanes, items = vector_lanes(kernel, target, nest, shared), Part("item", width, "l.0")
        for iname in shared:
            _share(splitter, nest, iname, items, per_item, lanes, axis)
        return splitter.applied()


def _require_rows(nest: LoopNest) -> None:
    require_independent_loop(nest)
    if not _shared_loops(nest):
        raise Declined("it has no long inner loop that work-items can share")


def _shared_loops(nest: LoopNest) -> list[str]:
    """For each inner nest, the loop that is best for work-items to share."""
    inner = [iname for iname in reversed(nest.inames) if iname not in nest.independent]
    free = [i for i in inner if nest.is_long(i, _SHORT) and nest.carries(i) != "dependence"]
    chosen: list[str] = []
    for iname in sorted(free, key=nest.stride_cost):
        if not any(iname in nest.inside(other) or other in nest.inside(iname) for other in chosen):
            chosen.append(iname)
    return chosen


def _runs_across_rows(nest: LoopNest) -> bool:
    long = [iname for iname in nest.independent if nest.is_long(iname, 1)]
    if not long or nest.has_data_dependent_bounds:
        return False
    return min(map(nest.stride_cost, long)) < max(map(nest.stride_cost, _shared_loops(nest)))


def _items_for(nest: LoopNest, shared: Sequence[str], most: int, per_item: int) -> int:
    """How many work-items the longest of the loops can keep busy."""
    longest = max(nest.total_trips([iname]) for iname in shared)
    if longest >= most * per_item:
        return most
    return min(most, max(power_of_two(-(-int(longest) // per_item)), _SHORT + 1))


def _share(
    splitter: Splitter,
    nest: LoopNest,
    iname: str,
    items: Part,
    per_item: int,
    lanes: int = 1,
    axis: str | None = None,
) -> None:
    """Let work-items take turns along a loop. With a group `axis`, each group has a slice of it."""
    holds_loops = not set(nest.inside(iname)) <= set(nest.independent)
    if holds_loops or nest.has_data_dependent_bounds:
        per_item = lanes = 1
    span = splitter.kernel.nest.span(iname)
    is_short = span is not None and len(span) <= _MOST_UNROLLED_SWEEPS * per_item * items.length
    sweeps = [Part("sweep", 0, "unr" if is_short and per_item > 1 else None)]
    is_along = per_item > 1 and items.tag == "l.0" and nest.can_vectorize
    packed = values_per_word(nest, iname) if is_along else 1
    lanes = PACKED_LANES if packed > 1 else lanes
    parts = splitter.split(
        iname,
        *([Part("slice", 0, axis), Part("sweep", _SWEEPS_PER_SLICE)] if axis else sweeps),
        Part("step", max(per_item // lanes, 1), "unr"),
        items,
        Part("lane", lanes * packed, "vec" if packed == 1 else None),
    )
    if packed > 1:
        unpack(splitter, nest, parts["lane"][0], packed)


def _in_registers(
    kernel: Kernel, target: Target, nest: LoopNest, group_size: int, per_item: int
) -> Kernel | None:
    """Several passes over a row that fits the group's registers, so that it is read only once."""
    shared = _shared_loops(nest)
    longest = max(nest.total_trips([iname]) for iname in shared)
    most = min(_WIDEST_ROW_GROUP, target.max_group_size)
    is_flat = all(_path(nest, i) == [i] and i in nest.innermost for i in shared)
    if (
        len(shared) < 2
        or not is_flat
        or longest > most * MOST_HELD
        or nest.has_data_dependent_bounds
    ):
        return None
    width = _items_for(nest, shared, group_size, per_item)
    width = min(max(width, power_of_two(int(longest) // (2 * per_item))), most)
    lanes = vector_lanes(kernel, target, nest, shared)
    kernel = reduce(with_assumed_bound, shared, kernel)
    nest = nest.found_in(kernel)
    splitter = Splitter(with_rows_copied(kernel, nest, _shared_loops(nest)))
    nest = nest.found_in(splitter.kernel)
    _rows_on_groups(splitter, nest, max(group_size // width, 1), GROUP_AXES)
    parts = Part("step", 0, "unr"), Part("item", width, "l.0"), Part("lane", lanes, "vec")
    held = nest.own_arrays
    for iname in _shared_loops(nest):
        splitter.split(iname, *parts)
    return reduce(keep_in_registers, held, splitter.applied())


def _rows_on_groups(splitter: Splitter, nest: LoopNest, height: int, axes: Sequence[str]) -> None:
    rows = nest.by_stride(nest.independent)
    last = splitter.split(
        rows[-1], Part("tile"), Part("item", at_most(height, nest, rows[-1]), "l.1")
    )
    outer = splitter.on_groups(nest, [*rows[:-1], *last["tile"]], axes)
    splitter.kernel = directives.nested(splitter.kernel, [*outer, *last["item"], *nest.inner])


def _by_rows(
    kernel: Kernel, target: Target, nest: LoopNest, group_size: int, row_items: int, per_item: int
) -> Kernel:
    """Work-items share each row. Rows that need only part of a group share a group."""
    rows, shared = nest.by_stride(nest.independent), _shared_loops(nest)
    # The rows of a sparse matrix tend to be short.
    row_items = min(row_items, WARP) if nest.has_data_dependent_bounds else row_items
    width = _items_for(nest, shared, row_items, per_item)
    lanes = vector_lanes(kernel, target, nest, shared)
    height = at_most(group_size // width, nest, rows[-1])
    splitter = Splitter(kernel)
    groups = nest.total_trips(rows) / height
    is_sliced = _wants_slices(target, nest, shared, groups)
    is_sliced &= all(nest.total_trips([iname]) >= _LONG_ROW for iname in shared)
    axis = "g.0" if is_sliced else None
    _rows_on_groups(splitter, nest, height, GROUP_AXES[is_sliced:])
    for iname in shared:
        _share(splitter, nest, iname, Part("item", width, "l.0"), per_item, lanes, axis)
    return splitter.applied()


def _by_columns(
    kernel: Kernel, target: Target, nest: LoopNest, group_size: int, per_item: int
) -> Kernel:
    """Work-items along l.0 take neighbouring columns, and those along l.1 share each column."""
    shared = _shared_loops(nest)
    names = [free_names(use.index) for use in nest.elements]
    streams = any(used >= set(nest.independent) and used.intersection(shared) for used in names)
    if not streams or all(nest.total_trips(_path(nest, iname)) <= WARP for iname in shared):
        return item_per_output(kernel, target, nest, nest.independent, group_size)
    kernel, order = flattened(kernel, nest, nest.by_stride(nest.independent), WARP)
    nest, splitter, (*others, column) = nest.found_in(kernel), Splitter(kernel), order
    inner = [iname for iname in nest.inames if iname not in order]
    width = int(min(WARP, group_size, nest.total_trips([column])))
    across = splitter.split(column, Part("tile"), Part("item", width, "l.0"))
    axes = list(GROUP_AXES)
    is_sliced = _wants_slices(target, nest, shared, nest.total_trips(others))
    axis = axes.pop(min(len(others) + len(across["tile"]), 2)) if is_sliced else None
    outer = splitter.on_groups(nest, [*others, *across["tile"]], axes)
    splitter.kernel = directives.nested(splitter.kernel, [*outer, *across["item"], *inner])
    items = Part("item", max(group_size // width, 1), "l.1")
    for iname in shared:
        first = _path(nest, iname)[0]
        _share(splitter, nest, iname, items, per_item, axis=axis if first == iname else None)
        splitter.tags |= {first: axis} if axis and first != iname else {}
    return splitter.applied()


def _path(nest: LoopNest, iname: str) -> list[str]:
    """The loop, after the inner loops that enclose it."""
    around = (i for i in nest.inames if iname in nest.inside(i) and i not in nest.independent)
    return [*around, iname]


def _wants_slices(target: Target, nest: LoopNest, shared: Sequence[str], groups: float) -> bool:
    """Whether groups should share the inner loops, as the outer ones make only a few `groups`."""
    if nest.enclosing or nest.has_data_dependent_bounds or groups >= target.cores:
        return False
    return all(nest.carries(i) != "dependence" for iname in shared for i in _path(nest, iname))
