"""What tags need of their loops, whichever transform made those."""

from __future__ import annotations

import math

from polyfuse.errors import TransformError
from polyfuse.ir import limits
from polyfuse.ir.nest import Nest


def require_unrollable(nest: Nest) -> None:
    lengths = {}
    for iname, tag in nest.tags.items():
        if tag in ("unr", "ilp"):
            span = nest.span(iname)
            if span is None:
                raise TransformError(
                    f"The length of {iname} is not constant, so it can't be tagged {tag}. Split "
                    "it, and tag the inner part."
                )
            lengths[iname] = len(span)
    unrolled = sum(math.prod(lengths.get(i, 1) for i in s.loops) for s in nest.statements)
    limits.require_within(
        unrolled,
        limits.MAX_UNROLLED_STATEMENTS,
        "The number of unrolled statements",
        "Unroll less.",
    )


def require_distinct_axes(nest: Nest) -> None:
    for statement in nest.statements:
        axes = [nest.axis(iname) for iname in statement.loops]
        for axis in {axis for axis in axes if axes.count(axis) > 1}:
            both = " and ".join(i for i in statement.loops if nest.axis(i) == axis)
            raise TransformError(
                f"{both} enclose the same statement, so they can't both be {axis}."
            )
