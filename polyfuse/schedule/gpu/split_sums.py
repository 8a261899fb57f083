"""Products whose result has too few tiles for a GPU's cores."""

from __future__ import annotations

import math
from typing import ClassVar

from polyfuse.analysis.contractions import is_rectangular
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule import directives
from polyfuse.schedule.gpu.base import GPURule, power_of_two
from polyfuse.schedule.gpu.elementwise import item_per_output
from polyfuse.schedule.gpu.matmul import GPUMatmul
from polyfuse.schedule.gpu.tensor_cores import GPUTensorCores
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.products import Product, find_product
from polyfuse.schedule.split_k import split_sum
from polyfuse.target import Target

_TILE = 128
_UNKNOWN_DEPTH = 1 << 15


class GPUSplitSum(GPURule):
    """Split-K: a product for each slice of the sum, and a second launch to add them in order."""

    parameters: ClassVar = {"least_slice": (256, 128, 512, 1024), "group_size": (128, 256)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        if nest.enclosing or math.isinf(nest.total_trips(nest.independent)):
            return "its result is not known to be small"
        product = find_product(kernel, nest)
        if not product.is_single:
            return "it is not one product with one loop over its sum"
        length = self._slice_length(product, target)
        if length is None or not is_rectangular(product.found[0]):
            return "its tiles keep the cores busy, or its sum is short"
        split = split_sum(product.kernel, product.nest, product.depths[0], length, [product.column])
        rules = (GPUTensorCores(), GPUMatmul())
        tiled = directives.by_first_rule(rules, split.kernel, target, split.products)
        if tiled is None:
            return "no rule tiles the product of a slice"
        for part in split.rest(tiled):
            size = self.group_size(target)
            tiled = item_per_output(tiled, target, part.found_in(tiled), part.independent, size)
        return tiled

    def _slice_length(self, product: Product, target: Target) -> int | None:
        """About so long that each core gets a slice of a tile. None if a split gains nothing."""
        nest, sides = product.nest, (product.row, product.column)
        counts = (nest.total_trips([i]) / (_TILE if i in sides else 1) for i in nest.independent)
        tiles = math.prod(map(math.ceil, counts))
        depth = int(min(nest.total_trips(product.depths), _UNKNOWN_DEPTH))
        length = max(power_of_two(depth * tiles // target.cores) // 2, self.values["least_slice"])
        return length if 2 * tiles <= target.cores and 2 * length <= depth else None
