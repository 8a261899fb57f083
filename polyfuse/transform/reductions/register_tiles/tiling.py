"""The transform itself: the frame of blocks, the tiled totals in it, and then the epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polyfuse.analysis.checker.origins import Origin
from polyfuse.errors import TransformError, unknown_name
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft, Item
from polyfuse.ir.expressions import Expr, element, name_of, substitute
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import reach
from polyfuse.ir.parallel.hardware import GROUP_AXES
from polyfuse.ir.regions import Region
from polyfuse.ir.statements import Statement
from polyfuse.transform.core import proved, transform
from polyfuse.transform.loops.remapping import Remapping
from polyfuse.transform.reductions.partial_accumulators import with_partial_totals
from polyfuse.transform.reductions.register_tiles.accumulators import TiledAccumulator
from polyfuse.transform.reductions.register_tiles.blocks import (
    ACROSS_DEPTH,
    ALONG_DEPTH,
    SOURCES,
    LoopBuilder,
    SharedLoops,
    Side,
)
from polyfuse.transform.reductions.register_tiles.members import (
    independent_loops,
    members_of,
    prepared,
    tiled_updates,
)
from polyfuse.transform.selection import Names, inames_of, positive


@transform
def tile_contraction(
    kernel: Kernel,
    inames: Names,
    tile: Sequence[int] = (6, 16),
    block: Sequence[int] = (258, 256, 256),
    *,
    left: str = ALONG_DEPTH,
    right: str = ACROSS_DEPTH,
    outer: Names = (),
    within: Any = None,
    edge: int | None = None,
) -> Kernel:
    """Schedule a contraction for a CPU. `inames` are a row, a column and a depth loop: "i,j,k".

    Each group takes `block[0]` rows and `block[1]` columns. For `block[2]` steps of the depth at a
    time it packs the operands into panels, and adds up `tile[0]` by `tile[1]` totals in registers.
    Then it runs the other statements of the row and column loops.

    `left` and `right` say which way an operand's elements are neighbours, "along depth" or "across
    depth", or that it is read "in place". The loops in `outer` stay as they are. The other loops
    around the contraction are distributed, and run in parallel where they can. With `edge`, last
    columns that fill no more than half a tile get tiles of that width.

    Several loops count as one if they are joined by `*`, as in a convolution's "o,h*w,c*r*s". All
    but the first need constant bounds, and a block holds those whole.
    """
    parts = inames.split(",") if isinstance(inames, str) else inames
    named = [inames_of(kernel, str(part).replace("*", ",")) for part in parts]
    every, fixed = [iname for own in named for iname in own], inames_of(kernel, outer)
    if len(named) != 3 or not all(named) or len({*every}.difference(fixed)) < len(every):
        raise TransformError('Name a row, a column and a depth loop, as in "i,j,k".')
    tile, block = _sizes("tile", tile, 2), _sizes("block", block, 3)
    if edge is not None and positive("The edge", edge) > tile[1] // 2:
        raise TransformError(f"The edge can be at most half of the tile's {tile[1]} columns.")
    for source in (left, right):
        if source not in SOURCES:
            raise TransformError(unknown_name("source of an operand", source, SOURCES))
    rows, columns, depth = named
    kernel, others = prepared(kernel, [*rows, *columns], fixed, within)
    summed = tiled_updates(kernel.nest, members_of(kernel, others), named, fixed)
    # With a total of its own, an update no longer ties its loops to the statements around it.
    kernel = with_partial_totals(kernel, summed)
    tiling = _Tiling(kernel, members_of(kernel, others), fixed)
    frame = tiling.frame((rows, columns), tile, block, (left, right), edge)
    for update, loops in summed.items():
        tiling.add_total(frame, update, depth if {*depth} <= {*loops} else loops[-1:], block[2])
    return tiling.result(frame)


def _sizes(what: str, sizes: Any, count: int) -> list[int]:
    if not isinstance(sizes, Sequence) or len(sizes) != count:
        raise TransformError(f"The {what} needs {count} sizes, not {sizes!r}.")
    return [positive(f"A size of the {what}", size) for size in sizes]


class _Tiling:
    """Moves the members into blocks: first the tiled totals, and then all the rest."""

    def __init__(self, kernel: Kernel, members: Sequence[Statement], outer: Sequence[str]) -> None:
        self._kernel, self._draft, self._members = kernel, Draft(kernel), members
        self._rest, self._outer = {member.id: member for member in members}, tuple(outer)
        loops = [i for i in kernel.loop_order if any(i in member.loops for member in members)]
        if set(loops[: len(outer)]) != set(outer):
            raise TransformError(f"The loops {', '.join(outer)} must be the outermost ones.")
        self._loops = loops[len(outer) :]
        self._common = [i for i in self._loops if all(i in member.loops for member in members)]
        self._independent = independent_loops(kernel.nest, members, self._common)
        self._builder = LoopBuilder(self._draft, self._loops[0])
        self._totals: list[TiledAccumulator] = []

    def frame(
        self,
        inames: Sequence[Sequence[str]],
        tile: list[int],
        block: list[int],
        sources: Sequence[str],
        edge: int | None,
    ) -> SharedLoops:
        builder, is_free = self._builder, self._independent.get
        tiled = {iname for own in inames for iname in own}
        batch = {i: builder.loop(f"{i}_batch") for i in self._common if i not in tiled}
        sides, known = [], self._kernel.nest.sizes.union(self._outer, batch)
        for own, step, length, source in zip(inames, tile, block, sources):
            values = regions.substitute(regions.hull(reach(self._members, known | {*own})), batch)
            sides.append(Side(builder.cut(own, values, length, step), step, source))
        blocks = {name: side.cut.iname for side in sides for name in side.cut.blocks}
        parallel = [name for name, iname in blocks.items() if is_free(iname)]
        batches = [new.name for iname, new in batch.items() if is_free(iname)]
        parallel[:0] = batches[: len(GROUP_AXES) - len(parallel)]
        is_in_a_group = any(self._kernel.nest.tags[iname] in GROUP_AXES for iname in self._outer)
        for iname, axis in zip(reversed(parallel), () if is_in_a_group else GROUP_AXES):
            builder.tag(iname, axis)
        rows, columns = sides
        return SharedLoops(
            (*self._outer, *map(str, batch.values()), *blocks), batch, rows, columns, edge
        )

    def add_total(
        self, frame: SharedLoops, update_id: str, depth: Sequence[str], depth_block: int
    ) -> None:
        update = self._rest.pop(update_id)
        start = self._rest.pop(self._kernel.nest.users[name_of(update.target)][0].id)
        self._totals.append(
            TiledAccumulator(self._builder, frame, (start, update), depth, depth_block)
        )

    def result(self, frame: SharedLoops) -> Kernel:
        draft, totals = self._draft, self._totals
        origins = {name: origin for total in totals for name, origin in total.origins.items()}
        items = [*self._builder.items, *self._epilogue(frame, origins)]
        ids = {member.id for member in self._members}
        last = max(number for number, item in enumerate(draft.items) if item.id in ids)
        before = [item for item in draft.items[:last] if item.id not in ids]
        after = draft.items[last + 1 :]

        # The checker sees surplus iterations as statements of their own, which nothing may read.
        exact = {name: region for total in totals for name, region in total.exact.items()}
        apart = [part for item in items for part in self._apart(item, exact.get(item.id))]
        proved(self._kernel, draft.build([*before, *apart, *after]), origins)
        return draft.build([*before, *items, *after])

    def _apart(self, item: Item, exact: Region | None) -> list[Item]:
        if exact is None or (surplus := item.region.subtract(exact)).is_empty():
            return [item]
        twin = item.insn.copy(id=self._draft.fresh_id(f"surplus_{item.id}"))
        return [item.restricted(exact), Item(twin, {item.own_loops: surplus.coalesce()})]

    def _epilogue(self, frame: SharedLoops, origins: dict[str, Origin]) -> list[Item]:
        """The other members, over a block, with its totals in place of the scalar ones."""
        builder, draft = self._builder, self._draft
        rows, columns = frame.rows.cut, frame.columns.cut
        has_lanes = columns.inames[-1] in self._independent
        down = builder.loops_over(rows, "{}_inner", is_vector=False)
        across = builder.loops_over(columns, "{}_inner", is_vector=has_lanes)
        shared, items = {**frame.renamed, **rows.values(down), **columns.values(across)}, []
        inner = {
            iname: builder.loop(f"{iname}_rest")
            for iname in self._loops
            if iname not in shared and any(iname in s.loops for s in self._rest.values())
        }
        offsets, place = (*down, *across), (rows.position(down), columns.position(across))
        blocks = {total.name: element(total.name, place) for total in self._totals}
        for item in (item for item in draft.items if item.id in self._rest):
            own: dict[str, Expr] = {i: new for i, new in inner.items() if i in item.own_loops}
            loops = [*frame.loops[len(self._outer) :], *map(str, (*offsets, *own.values()))]
            remapping = Remapping(shared | own, loops, extra=builder.box(loops))
            moved = remapping.item(draft.without_rules_over(item, remapping.values), (), draft.data)
            items.append(moved.mapped(lambda expr: substitute(expr, blocks)))
            origins[item.id] = Origin(item.id, remapping.values)
        return items
