"""A matrix product, cut into tiles whose operands are staged in local memory."""

from __future__ import annotations

from collections.abc import Mapping

from polyfuse.ir.dtypes import DType
from polyfuse.schedule.gpu.copies import Tile, staged
from polyfuse.schedule.products import Product
from polyfuse.schedule.splitting import Part, Splitter


class Tiling:
    """A product with a group for each tile of its result.

    The loops in `inside` go over one tile. They are the rule's to deal out.
    """

    def __init__(self, product: Product, lengths: Mapping[str, int]) -> None:
        self._product, self._lengths, nest = product, lengths, product.nest
        self.splitter = splitter = Splitter(product.kernel)
        sides = (product.row, product.column)
        parts = {i: splitter.split(i, Part("tile"), Part("in", n)) for i, n in lengths.items()}
        self.inside = {iname: parts[iname]["in"][0] for iname in lengths}
        self.sweeps = {depth: parts[depth]["tile"] for depth in product.depths}
        """Each sum's loop over its tiles, if it has several."""
        batch = [i for i in nest.by_stride(nest.independent) if i not in sides]
        tiles = [*batch, *(iname for side in sides for iname in parts[side]["tile"])]
        self._groups = splitter.on_groups(nest, tiles)
        self._others = [i for i in nest.inames if i not in (*nest.independent, *lengths)]
        self.outer = [*self._groups, *self._others, *(i for x in self.sweeps.values() for i in x)]
        splitter.applied([*self.outer, *self.inside.values()])

    def around(self, depth: str) -> list[str]:
        """The loops in each iteration of which a sum's tiles are filled."""
        nest = self._product.nest
        users = [statement for statement in nest.statements if depth in statement.loops]
        others = [iname for iname in self._others if any(iname in s.loops for s in users)]
        return [*nest.enclosing, *self._groups, *others, *self.sweeps[depth]]

    def stage(
        self, side: str, depth: str, *, side_last: bool, padding: int, dtype: DType | None = None
    ) -> list[Tile]:
        """Put the operands along a side into tiles, whose last axis is longer by `padding`."""
        if not self._product.operands(side, depth):
            return []
        axes, outer = [depth, side] if side_last else [side, depth], self.around(depth)
        lengths = {self.inside[iname]: self._lengths[iname] for iname in axes}
        transposes = side_last != self._product.runs_along(side, depth)
        return staged(self.splitter, lengths, outer, padding, transposes=transposes, dtype=dtype)
