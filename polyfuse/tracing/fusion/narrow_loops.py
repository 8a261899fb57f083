"""The loops whose lengths are worth compiling in: too short for vectors, in large arrays.

Told that a row has 3 elements, the rules put the lanes across the rows. That is several times as
fast. Small arrays gain little, and their shapes tend to change from call to call.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from polyfuse.tracing.fusion.nests import Access, Loop

_FEWEST_ROWS = 1 << 15
_LONGEST_ROW = 15
_MOST_COLUMNS = 63
"""Where rows are added together, this many totals can stay in registers."""


def narrow_loops(paths: Iterable[Sequence[Loop]], accesses: Iterable[Access]) -> Iterator[Loop]:
    """Each path has the loops around some operations, outermost first."""
    for path in paths:
        if _are_many_rows(path):
            yield from takewhile(lambda loop: loop.extent <= _LONGEST_ROW, reversed(path))
    for access in accesses:
        for loop in (loop for loop, stride in access.strides.items() if abs(stride) == 1):
            rows = [other for other in access.strides if other is not loop]
            adds_rows = not loop.around and any(other.around for other in rows)
            if loop.extent <= (_MOST_COLUMNS if adds_rows else _LONGEST_ROW) and _are_many_rows(
                rows
            ):
                yield loop


def small_matrices(paths: Iterable[Sequence[Loop]]) -> Iterator[Loop]:
    """Of a matrix product: the depth and the columns if both are short, and short rows too."""
    for path in paths:
        short = list(takewhile(lambda loop: loop.extent <= _LONGEST_ROW, reversed(path)))
        if len(short) > 1 and math.prod(loop.extent for loop in path[:-2]) >= _FEWEST_ROWS:
            yield from short


def _are_many_rows(loops: Iterable[Loop]) -> bool:
    return math.prod(loop.extent for loop in loops if loop.extent > _LONGEST_ROW) >= _FEWEST_ROWS
