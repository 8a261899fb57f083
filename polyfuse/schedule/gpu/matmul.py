"""Matrix products: tiles in local memory, and a tile of totals in each work-item's registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from polyfuse.analysis.accesses import Model
from polyfuse.ir.dtypes import widened
from polyfuse.ir.expressions import Expr
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule import directives
from polyfuse.schedule.gpu.base import UNKNOWN_ITEM_BYTES, GPURule, at_most, item_bytes
from polyfuse.schedule.gpu.copies import Tile, share_out, through_registers
from polyfuse.schedule.gpu.tiling import Tiling
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.products import THIN, Product, find_product
from polyfuse.schedule.splitting import Part
from polyfuse.target import Target
from polyfuse.transform import shift
from polyfuse.transform.loops.tags import set_occupancy

_LANES = 4
_SIDE_ITEMS = 16
_GROUPS_PER_CORE = 2
"""One computes while the other waits at a barrier. That leaves a work-item 128 registers."""
_TOTAL_BYTES = 256
"""The totals get half of those."""


@dataclass(frozen=True)
class _Side:
    """How a tile's rows, or its columns, are dealt out."""

    items: int
    per_item: int

    @property
    def length(self) -> int:
        return self.items * self.per_item

    @property
    def lanes(self) -> int:
        return _LANES if self.per_item % _LANES == 0 else 1

    def parts(self, axis: str, lane_tag: str) -> list[Part]:
        # Neighbouring work-items read neighbouring vectors of local memory, which has no conflicts.
        steps, items = self.per_item // self.lanes, Part("item", self.items, axis)
        return [Part("step", steps, "unr"), items, Part("lane", self.lanes, lane_tag)]


class GPUMatmul(GPURule):
    """A contraction with rows and columns, and whatever is done with each total afterwards."""

    parameters: ClassVar = {"rows": (8, 4, 2), "columns": (8, 4, 2), "depth": (8, 16, 32)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        product = find_product(kernel, nest)
        sides, depth = self._shape(product, target)
        if not depth:
            return "no tiles of its operands fit in local memory"
        lengths = {iname: side.length for iname, side in sides.items()}
        if not any(nest.is_long(i, lengths.get(i, 1)) for i in nest.independent):
            return "all of it is a single tile"
        return _Schedule(product, sides, depth).result()

    def _shape(self, product: Product, target: Target) -> tuple[dict[str, _Side], int]:
        """The largest tile within the parameters that the registers and local memory hold."""
        kernel, nest, row, column = product.kernel, product.nest, product.row, product.column
        width = min(_SIDE_ITEMS, target.max_group_size)
        height = min(_SIDE_ITEMS, target.max_group_size // width)
        sides = {
            iname: _Side(items, max(at_most(items * self.values[name], nest, iname) // items, 1))
            for iname, items, name in ((row, height, "rows"), (column, width, "columns"))
        }
        sizes = {
            side: sum(_bytes(kernel, x) for k in product.depths for x in product.operands(side, k))
            for side in sides
        }
        names = {statement.writes or "" for statement in nest.statements if statement.accumulation}
        total_bytes = sum(max(item_bytes(kernel, name) or 0, 4) for name in names)
        depth = self.values["depth"]
        while True:
            totals = sides[row].per_item * sides[column].per_item
            needed = depth * sum((sides[side].length + _LANES) * n for side, n in sizes.items())
            fits = needed <= target.local_memory_bytes
            if fits and (totals * total_bytes <= _TOTAL_BYTES or totals == 1):
                return sides, depth
            if totals == 1 or (not fits and depth > THIN + 1):
                depth //= 2
            else:
                larger = max(sides, key=lambda iname: sides[iname].per_item)
                sides[larger] = replace(sides[larger], per_item=sides[larger].per_item // 2)


def _bytes(kernel: Kernel, operand: Expr) -> int:
    type_ = Model.of(kernel.nest).known_types.if_known(operand)
    return UNKNOWN_ITEM_BYTES if type_ is None else widened(type_.dtype).itemsize


class _Schedule:
    def __init__(self, product: Product, sides: dict[str, _Side], depth: int) -> None:
        self._product, self._sides = product, sides
        lengths = {iname: side.length for iname, side in sides.items()}
        self._tiling = Tiling(product, lengths | dict.fromkeys(product.depths, depth))
        self._splitter = self._tiling.splitter
        self._lane_tag = "vec" if product.nest.can_vectorize else "unr"

    def result(self) -> Kernel:
        tiling, splitter, (row, column) = self._tiling, self._splitter, self._sides
        # A vector of padding keeps vectors aligned, and spreads a turning copy over the banks.
        tiles = {
            depth: [
                x
                for s in self._sides
                for x in tiling.stage(s, depth, side_last=True, padding=_LANES)
            ]
            for depth in self._product.depths
        }
        down = splitter.split(tiling.inside[row], *self._sides[row].parts("l.1", "unr"))
        across = splitter.split(
            tiling.inside[column], *self._sides[column].parts("l.0", self._lane_tag)
        )
        steps = [tiling.inside[depth] for depth in tiles]
        splitter.tags |= dict.fromkeys(steps, "unr")
        registers = [*down["step"], *down["lane"], *across["step"], *across["lane"]]
        splitter.applied([*tiling.outer, *down["item"], *across["item"], *steps, *registers])
        for depth, own in tiles.items():
            self._fill(own, depth)
        items = [*across["item"], *down["item"]]
        kernel = splitter.applied()
        return set_occupancy(kernel, items[0], _GROUPS_PER_CORE) if items else kernel

    def _fill(self, tiles: Sequence[Tile], depth: str) -> None:
        """Share the copies out. Each is loaded a tile ahead, while the last tile is multiplied."""
        splitter, (height, width) = self._splitter, (side.items for side in self._sides.values())
        loads, sweeps = [], self._tiling.sweeps[depth]
        for tile in tiles:
            loops = tile.loops
            if sweeps and (share := _even_share(tile, height * width)):
                own, loops = self._through_registers(tile, depth, *share)
                loads += own
            share_out(splitter, loops, height, width)
        splitter.applied()
        if loads:
            early, stores = (
                directives.with_ids(loads),
                directives.with_ids(tile.fill for tile in tiles),
            )
            splitter.kernel = shift(splitter.kernel, sweeps[0], -1, early, after=stores)

    def _through_registers(
        self, tile: Tile, depth: str, turns: int, lanes: int
    ) -> tuple[list[str], dict[str, int]]:
        """Load each work-item's share first. Returns the loads' ids, and the loops over shares."""
        splitter, ((far, rows), (near, length)) = self._splitter, tile.loops.items()
        slow = splitter.split(far, Part("item"), Part("turn", turns, "unr"))
        fast = splitter.split(near, Part("item"), Part("lane", lanes, self._lane_tag))
        shares = dict.fromkeys(slow["item"], rows // turns)
        shares |= dict.fromkeys(fast["item"], length // lanes)
        own, outer = [*slow["turn"], *fast["lane"]], [*self._tiling.around(depth), *shares]
        return through_registers(splitter, tile, outer, own), shares


def _even_share(tile: Tile, items: int) -> tuple[int, int] | None:
    """The rows and the neighbouring elements that each work-item copies, if all can copy alike."""
    rows, length = tile.loops.values()
    per_item, rest = divmod(rows * length, items)
    lanes = min(per_item, _LANES)
    if rest or length % lanes or per_item % lanes or rows % (per_item // lanes):
        return None
    return per_item // lanes, lanes
