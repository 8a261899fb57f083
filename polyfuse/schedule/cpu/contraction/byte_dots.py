"""The rule for products of bytes, on a CPU that has dot-product instructions."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar

import pymbolic.primitives as p

from polyfuse.analysis.accesses import Model
from polyfuse.analysis.contractions import is_rectangular
from polyfuse.analysis.sizes import evaluate
from polyfuse.ir.expressions import Expr, indices, name_of
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.listing import show
from polyfuse.schedule import directives
from polyfuse.schedule.cpu.contraction.fixed_sizes import ContractionShape
from polyfuse.schedule.nests import LoopNest, sole_axis
from polyfuse.schedule.products import Product, find_product
from polyfuse.schedule.rule import CPUScheduleRule, NestRule
from polyfuse.schedule.splitting import Part, Splitter
from polyfuse.target import Target
from polyfuse.transform import add_prefetch, split_array_axis, tag_array_axes, use_instruction
from polyfuse.transform.hardware.matching import without_widening

_DOT = 4
"""The bytes that one lane multiplies and adds."""
_LEAST_DEPTH = 48
_PANELS_FOR_VECTORS, _PANELS_FOR_LANES = 16, 48
"""So many whole panels make up for a last one of fewer vectors, or that ends within a vector."""


class ByteDots(NestRule, CPUScheduleRule):
    """A matrix product of int8 or uint8: a register tile of `dot4`, and a panel packed for it."""

    parameters: ClassVar = {"block_rows": (480, 120, 1920)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        if not target.has_byte_dots or not _reads_two_byte_arrays(kernel, nest):
            return "it is not a product of bytes, or the CPU has no instruction for those"
        product = find_product(kernel, nest)
        if not product.is_single or nest.enclosing:
            return "it is not one product with one loop over its sum"
        (depth,), types = product.depths, Model.of(product.kernel.nest).known_types
        sides = (product.row, product.column)
        operands = [without_widening(x, types) for s in sides for x in product.operands(s, depth)]
        is_plain = len(operands) == 2 and all(
            isinstance(x, p.Subscript)
            and None not in (sole_axis(x.index, i) for i in (side, depth))
            for x, side in zip(operands, sides)
        )
        if not is_plain or not is_rectangular(product.found[0]):
            return "its operands are not plain matrices"
        if not product.nest.runs_along(operands[0], depth):
            return "its left operand does not lie along the sum"
        return self._tiled(product, target, operands[1])

    def _tiled(self, product: Product, target: Target, right: Expr) -> Kernel:
        nest, (depth,), splitter = product.nest, product.depths, Splitter(product.kernel)
        height, vectors, lanes = _tile(target)
        height_in_block = max(self.values["block_rows"] // height, 1)
        rows = splitter.split(
            product.row, Part("block"), Part("tile", height_in_block), Part("step", height, "unr")
        )
        columns = splitter.split(
            product.column, Part("panel"), Part("step", vectors, "unr"), Part("lane", lanes, "vec")
        )
        sums = splitter.split(depth, Part("word"), Part("byte", _DOT))
        batch = [i for i in nest.independent if i not in (product.row, product.column)]
        outer = splitter.on_groups(nest, [*batch, *rows["block"], *columns["panel"]])
        tile = [*rows["step"], *columns["step"], *sums["byte"], *columns["lane"]]
        kernel = splitter.applied([*outer, *rows["tile"], *sums["word"], *tile])
        axes = [sole_axis(indices(right), iname) or 0 for iname in (depth, product.column)]
        sweep = ",".join([*sums["word"], *columns["step"], *sums["byte"], *columns["lane"]])
        copied = add_prefetch(kernel, show(right), sweep, fetch_outer_inames=",".join(outer))
        (fill,) = directives.new_fills(kernel, copied)
        kernel = _interleaved(copied, fill.target, is_depth_first=axes[0] < axes[1])
        return use_instruction(kernel, f"dot4.x{lanes}", sums["byte"][0])


def _tile(target: Target) -> tuple[int, int, int]:
    """Its rows, the vectors of each, and their lanes."""
    # Beside the totals, bytes of one signedness take a register for each vector's correction.
    height, vectors = (5, 4) if target.vector_registers >= 32 else (4, 2)
    return height, vectors, target.vector_bytes // _DOT


def is_too_thin(shape: ContractionShape, sizes: Mapping[str, int], target: Target) -> bool:
    """Whether a tile of widened bytes is faster, which runs whole at the edges."""
    height, vectors, lanes = _tile(target)
    rows, columns, depth = (
        math.prod(evaluate(length, sizes) for length in lengths)
        for lengths in (*(side.lengths for side in shape.sides), shape.depth)
    )
    panels, rest = divmod(columns, vectors * lanes)
    needed = _PANELS_FOR_LANES if rest % lanes else _PANELS_FOR_VECTORS if rest else 0
    return rows < height or depth < _LEAST_DEPTH or panels < needed


def _reads_two_byte_arrays(kernel: Kernel, nest: LoopNest) -> bool:
    types = Model.of(kernel.nest).known_types
    names = {name for s in nest.statements if s.accumulation for name in s.reads | {s.writes or ""}}
    dtypes = [
        types.storage(name) for name in names & kernel.nest.arrays.keys() & types.variables.keys()
    ]
    return all(x.kind in "iu" for x in dtypes) and any(x.itemsize == 1 for x in dtypes)


def _interleaved(kernel: Kernel, panel: Expr, *, is_depth_first: bool) -> Kernel:
    """Each column of the panel has 4 bytes of the depth side by side, and then comes the next."""
    name, loops = name_of(panel), list(map(name_of, indices(panel)))
    depth, column = loops if is_depth_first else loops[::-1]
    kernel, words, each = directives.split(kernel, depth, _DOT, inner_tag="unr")
    kernel = split_array_axis(
        directives.nested(kernel, [words, column, each]), name, loops.index(depth), _DOT
    )
    return tag_array_axes(kernel, name, "N2,N0,N1" if is_depth_first else "N1,N2,N0")
