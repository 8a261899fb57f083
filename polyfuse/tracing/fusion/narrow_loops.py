"""The loops whose lengths are worth compiling in: too short for vectors, in large arrays.

Told that a row has 3 elements, the rules put the lanes across the rows. That is several times as
fast. Small arrays gain little, and their shapes tend to change from call to call.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from polyfuse.runtime.symbols import has_symbols, traced_value
from polyfuse.tracing.fusion.nests import FusedLoop, StridedAccess

_FEWEST_ROWS = 1 << 15
_LARGE_PRODUCT = 1 << 25
_LONGEST_ROW = 15
_MOST_COLUMNS = 63
"""Where rows are added together, this many totals can stay in registers."""


def narrow_loops(
    paths: Iterable[Sequence[FusedLoop]], accesses: Iterable[StridedAccess]
) -> Iterator[FusedLoop]:
    """Each path has the loops around some operations, outermost first."""
    for path in paths:
        if _are_many_rows(path):
            yield from takewhile(_is_short, reversed(path))
    for access in accesses:
        for loop in (loop for loop, stride in access.strides.items() if abs(stride) == 1):
            rows = [other for other in access.strides if other is not loop]
            adds_rows = not loop.around and any(other.around for other in rows)
            most = _MOST_COLUMNS if adds_rows else _LONGEST_ROW
            if _is_short(loop, most) and _are_many_rows(rows):
                yield loop


def small_matrices(paths: Iterable[Sequence[FusedLoop]]) -> Iterator[FusedLoop]:
    """Of a matrix product: the depth and the columns if both are short, and short rows too."""
    for path in paths:
        short = list(takewhile(_is_short, reversed(path)))
        if len(short) > 1 and _trips(path[:-2]) >= _FEWEST_ROWS:
            yield from short
        elif len(path) > 3 and _trips(path) >= _LARGE_PRODUCT:
            # Such as a batch inside a sequence. Unless it is known to be short, it gets the tiles.
            is_short = [True, *map(_is_short, path), False]
            yield from (
                x for n, x in enumerate(path) if is_short[n : n + 3] == [False, True, False]
            )


def _are_many_rows(loops: Iterable[FusedLoop]) -> bool:
    return _trips(loop for loop in loops if not _is_short(loop)) >= _FEWEST_ROWS


def _is_short(loop: FusedLoop, most: int = _LONGEST_ROW) -> bool:
    return not has_symbols(loop.extent) and loop.extent <= most


def _trips(loops: Iterable[FusedLoop]) -> int:
    return math.prod(traced_value(loop.extent) for loop in loops)
