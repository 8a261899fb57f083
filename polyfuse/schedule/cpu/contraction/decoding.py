"""Operands that are decoded from integers as they are read: quantised weights."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import pymbolic.primitives as p

from polyfuse.analysis.contractions import Contraction
from polyfuse.ir.expressions import Expr, free_names, is_integer, walk
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule import directives
from polyfuse.schedule.cpu.contraction import operands
from polyfuse.schedule.nests import LoopNest
from polyfuse.transform import simplify_divisions

MOST_VECTORS = 8
"""A product with this few rows decodes its matrix in registers, and packs no panels of it."""


def packed_element(kernel: Kernel, side: Sequence[Expr]) -> Expr | None:
    """The element of integers that is an operand's largest array."""
    element = operands.largest_element(kernel, side)
    dtype = None if element is None else operands.stored_dtype(kernel, element)
    return element if dtype is not None and dtype.kind in "iu" else None


def divisors(term: Expr, iname: str) -> list[int]:
    """The lengths of the groups in which a loop is read, largest first: the 32 of `s[k//32]`."""

    def unit(node: Expr) -> int:
        is_quotient = isinstance(node, p.FloorDiv) and is_integer(node.denominator)
        return unit(node.numerator) * node.denominator if is_quotient else 1

    found = {
        unit(node.numerator) * node.denominator
        for node in walk(term)
        if isinstance(node, p.FloorDiv | p.Remainder) and is_integer(node.denominator)
        if free_names(node) == {iname} and node.denominator > 1
    }
    return sorted(found, reverse=True)


def with_groups_as_loops(kernel: Kernel, nest: LoopNest, found: Contraction) -> Kernel:
    """The kernel with `k` as three loops, if integers are read as in `s[k//32]*q[k//2]`."""
    if all(packed_element(kernel, side) is None for side in (found.left, found.right)):
        return kernel
    before = kernel
    for iname in (*found.rows, *found.columns, *found.depth):
        lengths, trips = divisors(found.term, iname), nest.trips(iname)
        if trips and not any(outer % inner for outer, inner in pairwise([trips, *lengths])):
            for length in (length for length in lengths if length < trips):
                kernel, _, iname = directives.split(kernel, iname, length)
    return kernel if kernel is before else simplify_divisions(kernel)
