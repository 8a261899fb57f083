"""What isl can tell about two kernels whose expressions differ too much for a proof.

A test at small sizes sees neither `i % 64` wrap nor `i < 1000` fail. These are the sizes at which
one of the kernels does something that the other may not.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

import islpy as isl
import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import TypeCast
from polyfuse.analysis.accesses import Model
from polyfuse.analysis.checker.order import OrderCheck
from polyfuse.analysis.checker.origins import Correspondence, Origin
from polyfuse.analysis.dataflow import sources
from polyfuse.analysis.violations import Violation, Witness, subscripted
from polyfuse.errors import Counterexample
from polyfuse.ir import regions
from polyfuse.ir.expressions import Expr, is_integer, walk
from polyfuse.ir.listing import show
from polyfuse.ir.nest import Nest
from polyfuse.ir.regions import Region


@dataclass(frozen=True)
class CriticalCase:
    sizes: Region
    description: str
    is_shared: bool = False
    """Whether both kernels have such a case, so that it is not the change's doing."""


def critical_cases(
    before: Nest, after: Nest, origins: Mapping[str, Origin]
) -> Iterator[CriticalCase]:
    order = OrderCheck(Correspondence(before, after, origins))
    for name in sorted(after.written):
        for swap in order.swaps(name):
            if not swap.only_reassociates:
                yield CriticalCase(
                    swap.relation.params(), f"the accesses to {name!r} change their order"
                )
    old, new = ([*_branches(nest), *_dependences(nest)] for nest in (before, after))
    for own, others in ((new, old), (old, new)):
        for sizes, text in own:
            yield CriticalCase(sizes, text, any(sizes.is_equal(other) for other, _ in others))
    for name in _common_arguments(before, after):
        if name in before.written:
            continue
        old_part, new_part = (_footprint(nest, name) for nest in (before, after))
        for part in (old_part.subtract(new_part), new_part.subtract(old_part)):
            for piece in regions.coalesced(part).get_basic_sets():
                yield CriticalCase(piece.to_set().params(), f"other elements of {name!r} are read")


def require_same_footprints(before: Nest, after: Nest) -> None:
    """A rewrite may drop an access, as in `0*x[i]`, but not only at some sizes."""
    for name in _common_arguments(before, after):
        for access in Model.of(before).by_array[name]:
            if not access.affine or (name in before.written and not access.is_write):
                continue
            touched = access.relation.range().intersect_params(after.assumptions)
            lost = touched.subtract(_footprint(after, name))
            if lost.is_empty() or (not access.is_write and touched.params() <= lost.params()):
                continue
            sample = Witness.of(lost.identity())
            place = subscripted(name, sample.left)
            raise Violation(
                f"{sample.opening}{place} would no longer be "
                f"{'written' if access.is_write else 'read'}.",
                Counterexample(sample.sizes, (), name, sample.left),
                proven=False,
            )


def _common_arguments(before: Nest, after: Nest) -> list[str]:
    return [
        arg.name
        for arg in before.kernel.args
        if arg.name in before.arrays
        and arg.name in after.arrays
        and arg.shape == after.arrays[arg.name].shape
        and before.users[arg.name]
        and after.users[arg.name]
    ]


def _footprint(nest: Nest, name: str) -> Region:
    """The elements of an output that may be written, or of an input that may be read."""
    model = Model.of(nest)
    accesses = model.writes(name) or model.reads(name)
    return reduce(isl.Set.union, (access.relation.range() for access in accesses))


def _dependences(nest: Nest) -> Iterator[tuple[Region, str]]:
    model = Model.of(nest)
    for name in sorted(nest.written):
        for read in model.reads(name):
            for _, relation in sources(model, read).last:
                yield relation.params(), f"`{show(read.node)}` gets its value otherwise"


def _branches(nest: Nest) -> Iterator[tuple[Region, str]]:
    """The sizes at which each piece of each piecewise expression is used."""
    for statement in nest.statements:
        region = nest.static_region(statement).intersect(nest.assumptions)
        for node in walk(statement.expressions):
            for condition in _pieces(node):
                holds = regions.to_region(condition, nest.integers)
                for side in () if holds is None else (holds, holds.complement()):
                    sizes = regions.only(region.intersect(side), nest.sizes)
                    if not sizes.is_empty():
                        yield sizes, f"`{show(node)}` behaves otherwise"


def _pieces(node: Expr) -> list[Expr]:
    """The conditions at which the node's value jumps or bends."""
    if isinstance(node, p.Comparison):
        return [node]
    if isinstance(node, p.Min | p.Max):
        return [p.Comparison(a, "<", b) for a in node.children for b in node.children if a is not b]
    if isinstance(node, p.Remainder | p.FloorDiv):
        return [p.Comparison(node.numerator, "<", node.denominator)]
    if isinstance(node, p.BitwiseAnd):
        masks = [child for child in node.children if is_integer(child)]
        return [p.Comparison(child, "<=", mask) for child in node.children for mask in masks]
    if isinstance(node, p.RightShift) and is_integer(node.shift) and 0 <= node.shift < 63:
        return [p.Comparison(node.shiftee, "<", 1 << int(node.shift))]
    if isinstance(node, TypeCast) and node.type.is_integral() and node.type.itemsize < 4:
        return [p.Comparison(node.child, "<=", int(np.iinfo(node.type.numpy_dtype).max))]
    return []
