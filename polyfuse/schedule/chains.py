"""Recognising a softmax between two matrix products, for the rules of CPUs and GPUs."""

from __future__ import annotations

from typing import NamedTuple

import pymbolic.primitives as p

from polyfuse.analysis.contractions import depth_loops
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import Declined


class ProductChain(NamedTuple):
    """Loops, by their roles. In attention the rows are queries, and the passes are over keys."""

    batch: tuple[str, ...]
    row: str
    passes: tuple[str, ...]
    """For `fuse_reductions`: those of the maximum, of any sums, and of the second product."""
    depth: str
    """Of the first product, whose columns are the first pass."""
    column: str
    """Of the second product, whose depth is the last pass."""


def find_product_chain(kernel: Kernel, nest: LoopNest) -> ProductChain:
    """`fuse_reductions` has the last word on its terms."""
    outer, whole = nest.independent, kernel.nest
    if not outer or outer != nest.common or nest.enclosing or not nest.can_vectorize:
        raise Declined("it has no independent loops around all of its statements")
    updates = [s for s in nest.statements if s.accumulation and depth_loops(whole, s)]
    inner = list(dict.fromkeys(s.loops[len(outer) :] for s in updates))
    if len(inner) < 3 or [len(loops) for loops in inner] != [2, *[1] * (len(inner) - 2), 2]:
        raise Declined("it is not a product, reductions along its rows, and another product")
    (first, depth), maximum, *sums, (column, last) = inner
    kinds = [s.accumulation.operation.node for s in updates if s.accumulation]
    if maximum != (first,) or kinds[:2] != [p.Sum, p.Max]:
        raise Declined("no maximum is taken along the rows of its first product")
    passes = (first, *(iname for (iname,) in sums), last)
    return ProductChain(outer[:-1], outer[-1], passes, depth, column)
