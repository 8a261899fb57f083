"""The sizes that are worth a build of their own: those of a convolution, and of packed weights.

Their loops are too short to be tiled one by one, and only constant lengths can be joined.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pymbolic.primitives as p

from polyfuse.analysis.contractions import Contraction, find_contractions, is_rectangular
from polyfuse.analysis.sizes import evaluate
from polyfuse.errors import TransformError
from polyfuse.ir import regions
from polyfuse.ir.expressions import Expr, contains, free_names, indices, name_of
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule.cpu.contraction import operands
from polyfuse.schedule.cpu.contraction.decoding import MOST_VECTORS, divisors

_LEAST_WORK, _LEAST_POINTWISE_WORK = 1 << 17, 1 << 22
_IMAGE_SIDES = range(4, 129)


class SideShape(NamedTuple):
    """The rows or the columns of a contraction."""

    lengths: tuple[Expr, ...]
    array: str | None
    """The largest one of its operands."""
    slides: bool
    """One of its loops and one of the depth move along the same axis of that array."""
    has_groups: bool
    """It has more loops than a matrix, divides one, or takes bits."""


class ContractionShape(NamedTuple):
    """What `sizes_to_fix` needs to know of a contraction. It is the same for all calls."""

    sides: tuple[SideShape, ...]
    depth: tuple[Expr, ...]
    batch: tuple[Expr, ...]
    bounds: frozenset[str]
    """The sizes in the bounds of its loops, such as the width of a border that it skips."""


def contraction_shapes(kernel: Kernel) -> list[ContractionShape]:
    found = []
    for each in find_contractions(kernel.nest):
        if not any(map(kernel.nest.tags.get, each.update.loops)):
            with suppress(TransformError):
                shape = _shape(kernel, each)
                found += (
                    [shape] if is_rectangular(each) or any(x.slides for x in shape.sides) else []
                )
    return found


def _shape(kernel: Kernel, found: Contraction) -> ContractionShape:
    def lengths(inames: Collection[str]) -> tuple[Expr, ...]:
        return tuple(map(kernel.nest.extent, inames))

    def side(each: Contraction) -> SideShape:
        element, loops = operands.largest_element(kernel, each.left), (*each.rows, *each.depth)
        axes = [free_names(index) for index in indices(element)]
        return SideShape(
            lengths(each.rows),
            None if element is None else name_of(element),
            any(axis & {*each.rows} and axis & {*each.depth} for axis in axes),
            len(loops) + len(each.batch) > 2
            or any(divisors(each.term, iname) for iname in loops)
            or contains(each.term, p.BitwiseAnd | p.RightShift),
        )

    sides = (found, found.transposed()) if found.columns else (found,)
    bounds = kernel.nest.sizes.intersection(regions.names_in(found.update.region))
    return ContractionShape(
        tuple(map(side, sides)), lengths(found.depth), lengths(found.batch), bounds
    )


def sizes_to_fix(
    shape: ContractionShape,
    sizes: Mapping[str, int],
    dtypes: Mapping[str, Any],
    windows: Collection[str],
) -> set[str]:
    """`windows` are the arrays whose elements overlap, as in a `sliding_window_view`."""

    def values(lengths: Collection[Expr]) -> list[int]:
        return [evaluate(length, sizes) for length in lengths]

    def is_image(side: SideShape) -> bool:
        return len(side.lengths) > 1 and all(n in _IMAGE_SIDES for n in values(side.lengths[-2:]))

    sides, depth = shape.sides, shape.depth
    every = (*depth, *shape.batch, *(length for side in sides for length in side.lengths))
    if min(values(every)) < 1 or (work := math.prod(values(every))) < _LEAST_WORK:
        return set()
    for side, other in zip(sides, sides[::-1]):
        if side.slides or side.array in windows:
            # The rule for a filter along one long axis has no need of its lengths.
            is_layer = len(depth) > 1 and (other is not side or len(every) > 4)
            return {*free_names(every), *shape.bounds} if is_layer else set()
        if _is_quantised(side, other, dtypes):
            few = other.lengths if math.prod(values(other.lengths)) <= MOST_VECTORS else ()
            return free_names((*depth, *side.lengths, *few, *shape.batch[-1:]))
        has_channels = len(other.lengths) == 1 and values(other.lengths)[0] % 8 == 0
        if is_image(side) and has_channels and not shape.batch and work >= _LEAST_POINTWISE_WORK:
            return free_names(every)
    return set()


def has_packed_weights(shape: ContractionShape, dtypes: Mapping[str, Any]) -> bool:
    pairs = zip(shape.sides, shape.sides[::-1])
    return any(side.has_groups and _is_quantised(side, other, dtypes) for side, other in pairs)


def _is_quantised(side: SideShape, other: SideShape, dtypes: Mapping[str, Any]) -> bool:
    own, others = (np.dtype(dtypes.get(each.array or "")) for each in (side, other))
    if side.has_groups:
        return own.kind in "iu"
    return own == np.int8 and others.kind not in "biu"
