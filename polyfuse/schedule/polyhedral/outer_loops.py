"""The outer loops: what goes to the cores, in tiles and wavefronts, and what the host runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import pymbolic.primitives as p

from polyfuse.errors import LimitError
from polyfuse.ir import regions
from polyfuse.ir.expressions import add, free_names, indices, multiply, name_of, subtract, walk
from polyfuse.ir.regions import Region
from polyfuse.schedule.polyhedral.bands import outermost_band
from polyfuse.schedule.polyhedral.diamonds import Cone, cone_of
from polyfuse.schedule.polyhedral.inner_loops import STRIP, InnerLoops, is_costly, is_slow
from polyfuse.schedule.polyhedral.partial_schedule import (
    DependenceGraph,
    Group,
    InstanceSet,
    Row,
    entered,
    fused,
    in_tile,
    lead,
    tiled,
    with_loops,
)
from polyfuse.schedule.polyhedral.register_tiles import tile_loops, with_products_apart

_COLUMN_BLOCK = 512
_STREAMED_BLOCK = 2048
"""Memory delivers short parts of rows at half its speed."""
_VECTOR_BLOCK = 16384
_FEWEST_DIAMONDS, _FEWEST_WAVE_TILES = 3, 2
_LAUNCH_WORK = 1 << 18
"""With fewer iterations than this, a launch costs more than a second core saves."""
_CACHED_LAUNCH_BYTES, _CACHED_BLOCK = 1 << 18, 128
"""A cheap launch pays sooner, if each core keeps its part of a matrix from one to the next."""


class OuterLoops:
    """`sizes` has the rule's parameters. `notes` collects what was decided."""

    def __init__(
        self,
        graph: DependenceGraph,
        lanes: int,
        item_bytes: int,
        sizes: Mapping[str, int],
        has_cheap_launches: bool,
    ) -> None:
        self._graph, self._sizes = graph, sizes
        self._item_bytes, self._has_cheap_launches = item_bytes, has_cheap_launches
        self._inner = InnerLoops(graph, lanes, item_bytes)
        self._small_inner = InnerLoops(graph, lanes, item_bytes, has_long_rows=False)
        self._scheduler_gave_up = False
        self.notes: list[str] = []

    def schedule(self, group: Group) -> list[InstanceSet]:
        """The subsets in the order in which they run, with all their loops."""
        # Beside deeper nests, a single loop doesn't repay a launch.
        fewest = 2 if len(lead(group).long) > 1 else 1
        result: list[InstanceSet] = []
        serial: list[InstanceSet] = []
        for cluster in fused(self._graph.components(group, tied=True), self._may_share_groups):
            spread = self._spread(cluster) if len(lead(cluster).long) >= fewest else None
            if spread is None:
                serial += cluster
            else:
                result += [*self._inner.schedule(serial), *spread]
                serial = []
        return [*result, *self._inner.schedule(serial)]

    def _spread(self, group: Group) -> list[InstanceSet] | None:
        return (
            self._product_tiles(group)
            or self._parallel_loops(group)
            or self._skewed_tiles(group)
            or self._around_pivot(group)
            or self._host_loop(group)
        )

    def _may_share_groups(self, group: Group) -> bool:
        return not any(map(tile_loops, group)) and bool(self._graph.parallel_rows(group))

    def _parallel_loops(self, group: Group) -> list[InstanceSet] | None:
        """Groups for the outer parallel loops, or else for blocks of the vector loop."""
        rows = self._graph.parallel_rows(group)
        if not rows:
            return None
        deep = [subset for subset in group if len(subset.long) == len(lead(group).long)]
        wanted = {self._inner.vector_loop(subset): subset for subset in deep}
        outer = [iname for iname in rows if iname not in wanted][:2]
        if len(lead(group).long) > len(outer) > 0:
            for iname, axis in zip(outer, range(len(outer))[::-1]):
                group = entered(group, rows[iname], self._graph.new_loop(iname), f"g.{axis}")
            return self._inner.schedule(group)
        iname = next(iter(rows))
        # With no lanes to feed and every loop parallel, a row is enough for a group.
        size = 1 if len(outer) > 1 else self._block_size(wanted.get(iname, lead(group)))
        blocks = tiled(group, rows[iname], size, self._graph.new_loop(f"{iname}_block"), "g.0")
        return self._inner.schedule(blocks)

    def _block_size(self, subset: InstanceSet) -> int:
        if self._inner.is_strided(subset):
            return STRIP
        if len(subset.long) == 1:
            return _VECTOR_BLOCK
        # So few columns of narrower elements come too slowly from memory, if the matrix is large.
        if self._item_bytes >= 8 and self._keeps_a_matrix(subset):
            return _CACHED_BLOCK
        return _STREAMED_BLOCK if len(subset.long) == 2 and _only_streams(subset) else _COLUMN_BLOCK

    def _keeps_a_matrix(self, subset: InstanceSet) -> bool:
        """Whether cheap launches multiply the same matrix by one vector after another."""
        if not (self._has_cheap_launches and subset.loops and len(subset.long) == 2):
            return False
        loops, block = set(subset.long), subset.block
        if any(loops <= free_names(statement.target) for statement in block.statements):
            return False
        written = {s.writes for each in self._graph.dependences.blocks for s in each.statements}
        return any(
            free_names(indices(node)) & set(block.loops) == loops and name_of(node) not in written
            for node in walk([statement.value for statement in block.statements])
        )

    def _product_tiles(self, group: Group) -> list[InstanceSet] | None:
        """Tiles of a contraction's result, each of which collects all its terms."""
        first, graph = lead(group), self._graph
        loops = tile_loops(first) or ()
        rows = {i: row for i in loops if (row := graph.aligned(group, first, i))}
        batches = [(i, row) for i, row in graph.parallel_rows(group).items() if i not in loops]
        parallel = [iname for iname, row in rows.items() if graph.is_parallel(group, row)]
        size = self._sizes["product_tile"]
        if parallel or (batches and rows):
            count = len(parallel) + len(batches[:1])
            axes = iter(f"g.{axis}" for axis in range(count)[::-1])
            for iname, row in batches[:1]:
                group = entered(group, row, self._graph.new_loop(iname), next(axes))
            for iname in sorted(rows, key=lambda iname: iname not in parallel):
                name = self._graph.new_loop(f"{iname}_tile")
                group = tiled(group, rows[iname], size, name, next(axes, None))
        elif len(rows) == 2:
            group = self._wavefront(group, list(rows.values()), [size, size], list(rows))
        else:
            return None
        return self._inner.schedule(with_products_apart(graph, group))

    def _skewed_tiles(self, group: Group) -> list[InstanceSet] | None:
        """Tiles of the band that isl finds: in time for a stencil, diagonal for a recurrence."""
        first = lead(group)
        depth, has_lanes = len(first.long), self._inner.vector_loop(first) is not None
        if depth < (3 if first.loops else 2):
            return None
        is_streaming = any(names.issuperset(first.long) for names in first.block.subscripts)
        if depth == 2 and has_lanes and is_streaming:
            return None
        # isl can take minutes over the dataflow of skewed tiles that have gaps.
        if any(subset.counter(iname) for subset in group for iname in subset.open):
            return None
        if self._scheduler_gave_up:
            return None
        try:
            band = outermost_band(self._graph, group)
        except LimitError as error:
            self._scheduler_gave_up = True
            self.notes.append(f"{error} The loops are not skewed or tiled.")
            return None
        # Each row stands for the innermost old loop that the rows before it have not taken.
        position, rows = group.index(first), dict[str, Row]()
        for row in band:
            own = [i for i in first.long if i in free_names(row[position]) and i not in rows]
            rows.update(dict.fromkeys(own[-1:], row))
        if len(rows) < 2:
            return None
        closest = min(reversed(first.long), key=first.block.stride_costs.__getitem__)
        names = sorted(rows, key=lambda iname: iname == closest)[:3]
        cone = cone_of(self._graph, group, rows[names[0]], rows[names[1]]) if has_lanes else None
        if cone is not None:
            return self._diamonds(group, cone, {iname: rows[iname] for iname in names})
        sizes = self._tile_sizes(first, len(names), has_lanes)
        names = names[: len(sizes)]
        # A diagonal must have room for two tiles, or its launch buys nothing.
        space = first.long if depth == 2 else [i for i in first.long if i != names[0]]
        side = self._sizes["width"] if depth == 2 else 2 * sizes[1]
        large = _sizes_with_extent(first, space, _FEWEST_WAVE_TILES * side)
        return self._in_versions(
            group, large, lambda part: self._wavefront(part, [rows[i] for i in names], sizes, names)
        )

    def _diamonds(self, group: Group, cone: Cone, rows: Mapping[str, Row]) -> list[InstanceSet]:
        """Two launches for each band of time steps. One core sweeps a grid of only a few tiles."""
        time, across, *along = rows
        space = [iname for iname in lead(group).long if iname != time]
        steps, height, width = (self._sizes[name] for name in ("steps", "height", "width"))
        steps, side, length = {
            1: (16 * steps, 4 * width, 0),
            2: (steps, 4 * height, width),
        }.get(len(space), (steps, height, height))
        steps = max(min(steps, side // (2 * cone.slope)), 1)
        large = _sizes_with_extent(lead(group), space, _FEWEST_DIAMONDS * side * len(space))
        band = self._graph.new_loop(f"{time}_tile")
        start = multiply(cone.slope * steps, p.Variable(band))
        sides = [[subtract(value, start) for value in row] for row in (cone.rising, cone.falling)]

        def in_tiles(part: Group) -> list[InstanceSet]:
            return self._wavefront(
                tiled(part, rows[time], steps, band),
                [*sides, *(rows[iname] for iname in along)],
                [side, side, length],
                [across, across, *along],
            )

        return self._in_versions(group, large, in_tiles)

    def _in_versions(
        self, group: Group, large: Region, in_tiles: Callable[[Group], Group]
    ) -> list[InstanceSet]:
        """Tiles at the `large` sizes, and the plain loops at the others."""
        tiles = [] if large.is_empty() else in_tiles([subset.where(large) for subset in group])
        return [*self._inner.schedule(tiles), *self._small_inner.schedule(_outside(group, large))]

    def _tile_sizes(self, subset: InstanceSet, rows: int, has_lanes: bool) -> list[int]:
        """A step of a tile should fit the second cache, and its vector loop should be long."""
        steps, height, width = (self._sizes[name] for name in ("steps", "height", "width"))
        depth, is_light = len(subset.long), has_lanes and not is_costly(subset.block)
        if depth == 2:
            return [16 * steps, 8 * width] if is_light else [4 * height, width]
        if rows == 2:
            return [steps, 4 * height]
        if not has_lanes:
            # A recurrence hardly waits for memory, and whole rows have simpler bounds.
            return [max(steps // 4, 1), 4 * height]
        if depth == 3:
            return [steps, height, width]
        return [max(steps // 4, 1), max(height // 2, 1), height]

    def _wavefront(
        self, group: Group, rows: Sequence[Row], sizes: Sequence[int], inames: Sequence[str]
    ) -> list[InstanceSet]:
        """The host steps through the diagonals of tiles, and a diagonal goes over the cores."""
        wave, across = self._graph.new_loop("wave"), self._graph.new_loop(f"{inames[0]}_tile")
        group = in_tile(group, rows[0], sizes[0], p.Variable(across))
        group = in_tile(group, rows[1], sizes[1], subtract(p.Variable(wave), p.Variable(across)))
        group = with_loops(group, [(wave, None), (across, "g.0")])
        for row, size, iname in zip(rows[2:], sizes[2:], inames[2:]):
            group = tiled(group, row, size, self._graph.new_loop(f"{iname}_tile"))
        return group

    def _around_pivot(self, group: Group) -> list[InstanceSet] | None:
        parts = self._graph.around_pivot(group[0], group[0].open[0]) if len(group) == 1 else None
        return parts and self.schedule(parts)

    def _host_loop(self, group: Group) -> list[InstanceSet] | None:
        """Launches for each iteration of the outermost loop, at sizes where they have enough work.

        At smaller sizes one core runs the whole loop, in a version of its own.
        """
        row = self._graph.as_written(group)
        if row is None:
            # Only a temporary holds these together.
            parts = self._graph.components(group)
            spread = [subset for part in parts for subset in self.schedule(part)]
            return spread if _has_groups(spread) else None
        inside = entered(group, row, self._graph.new_loop(str(row[0])))
        is_cached = self._keeps_a_matrix(lead(inside))
        work = _CACHED_LAUNCH_BYTES // self._item_bytes if is_cached else _LAUNCH_WORK
        large = _sizes_worth_a_launch(lead(inside), work)
        if large.is_empty():
            return None
        spread = self.schedule([subset.where(large) for subset in inside])
        if not _has_groups(spread):
            return None
        return [*spread, *self._inner.schedule(_outside(group, large))]


def _outside(group: Group, sizes: Region) -> list[InstanceSet]:
    parts = (subset.where(sizes.complement()) for subset in group)
    return [part for part in parts if not part.instances.is_empty()]


def _only_streams(subset: InstanceSet) -> bool:
    """Whether it writes a new element in each iteration, and has little to compute."""
    targets = (free_names(statement.target) for statement in subset.block.statements)
    return not is_slow(subset.block) and any(names.issuperset(subset.long) for names in targets)


def _has_groups(subsets: Sequence[InstanceSet]) -> bool:
    return any(tag == "g.0" for subset in subsets for _, tag in subset.loops)


def _sizes_worth_a_launch(subset: InstanceSet, work: int) -> Region:
    """The sizes at which the subset's loops can all be long, in some iteration of those outside."""
    unknown = [iname for iname, trips in subset.trips.items() if trips is None]
    wanted = work / math.prod(trips or 1 for trips in subset.trips.values())
    if not unknown:
        return regions.EVERYWHERE if wanted <= 1 else regions.NOWHERE
    length = round(wanted ** (1 / len(unknown)))
    far_apart = regions.intersect(regions.compare(length, "<=", p.Variable(i)) for i in unknown)
    return _sizes_with_distances(subset, far_apart)


def _sizes_with_extent(subset: InstanceSet, inames: Sequence[str], least: int) -> Region:
    """The sizes at which the lengths of these loops can add up to `least`."""
    return _sizes_with_distances(
        subset, regions.compare(least, "<=", add(*map(p.Variable, inames)))
    )


def _sizes_with_distances(subset: InstanceSet, far_apart: Region) -> Region:
    distances = subset.distances.intersect(regions.over(far_apart, subset.block.loops)).params()
    sizes = regions.without(distances, [name for name, _ in subset.loops])
    return regions.hull(sizes.remove_divs())
