"""The rule for a softmax between two matrix products, as in attention."""

from __future__ import annotations

from typing import Any, ClassVar

import pymbolic.primitives as p

from polyfuse.analysis.accesses import Model
from polyfuse.analysis.contractions import inlined, split_operands
from polyfuse.ir.expressions import name_of
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule import directives
from polyfuse.schedule.chains import find_product_chain
from polyfuse.schedule.cpu.contraction import operands, register_tile
from polyfuse.schedule.nests import LoopNest, loops_inside
from polyfuse.schedule.rule import CPUScheduleRule, NestRule
from polyfuse.target import Target
from polyfuse.transform import fuse_reductions, tile_contraction
from polyfuse.transform.reductions.register_tiles import IN_PLACE


class ChainedProducts(NestRule, CPUScheduleRule):
    """Each group takes `rows` rows through an online softmax, with a tiled product on either side.

    A step covers `block` columns of the first product. Its depth, and the columns of the second,
    go `width` at a time.
    """

    parameters: ClassVar = {"rows": (192, 96, 48), "block": (256, 128, 512), "width": (128, 64)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        chain = find_product_chain(kernel, nest)
        rows, block, width = (self.values[name] for name in ("rows", "block", "width"))
        first, last = (chain.passes[0], chain.depth), (chain.column, chain.passes[-1])
        others = set(kernel.inames).difference(nest.inames)

        kernel = fuse_reductions(kernel, ",".join(chain.passes), block)
        blocks = kernel.inames[kernel.inames.index(chain.row) + 1]
        kernel, groups, row = directives.split(kernel, chain.row, rows)
        outer = [*chain.batch, groups, blocks]
        kernel = directives.nested(kernel, [*outer, row])
        others |= {chain.depth, chain.passes[-1]}
        lanes = (i for i in kernel.inames if i not in others and not loops_inside(kernel, i))
        tags = directives.group_tags(outer[-4:-1]) | dict.fromkeys(lanes, "vec")
        kernel = directives.tagged(kernel, tags)
        nest = nest.found_in(kernel)
        options = [_options(kernel, target, nest, row, *loops) for loops in (first, last)]
        for loops, sizes, own in zip((first, last), ((block, width), (width, block)), options):
            inames = ",".join((row, *loops))
            kernel = tile_contraction(
                kernel, inames, block=(rows, *sizes), outer=",".join(outer), **own
            )
        return kernel


def _options(
    kernel: Kernel, target: Target, nest: LoopNest, row: str, column: str, depth: str
) -> dict[str, Any]:
    """The tile of one of the products, and where it finds its operands."""
    update = next(s for s in nest.statements if s.accumulation and s.loops[-2:] == (column, depth))
    assert update.accumulation is not None
    types = Model.of(kernel.nest).types
    dtype = "float64" if types is None else types.storage(name_of(update.target))
    term = inlined(kernel.nest, update, update.accumulation.contribution)
    left, right = split_operands(kernel.nest, term, [row], [column])
    stays = all(isinstance(x, p.Subscript) and nest.runs_along(x, depth) for x in left)
    return {
        "tile": register_tile(target, dtype),
        "left": IN_PLACE if stays else operands.direction(nest, left, row, depth),
        "right": operands.direction(nest, right, column, depth),
    }
