"""How long the other arrays must be for the indices that a caller gives."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from polyfuse.analysis.index_inputs import index_ranges, unreduced_indices
from polyfuse.ir.dtypes import kind_of
from polyfuse.ir.nest import Nest

_AMPLE = 1 << 31


def least_sizes(
    nest: Nest, given: Mapping[str, Any], fixed: Mapping[str, int], free: Sequence[str]
) -> Iterator[tuple[str, int]]:
    """Lower bounds on the `free` sizes, above which the given indices are valid."""
    for name in sorted(unreduced_indices(nest) & given.keys()):
        values = np.asarray(given[name])
        if kind_of(values.dtype) in "biuf" and (finite := values[np.isfinite(values)]).size:
            yield from _admitting(nest, name, int(finite.max()), fixed, free).items()


def _admitting(
    nest: Nest, name: str, largest: int, fixed: Mapping[str, int], free: Sequence[str]
) -> dict[str, int]:
    """Start from ample sizes, and lower each in turn. If none will do, a run will say why."""
    sizes = dict.fromkeys(free, min(64 * (abs(largest) + 1), _AMPLE))

    def admits(changed: Mapping[str, int]) -> bool:
        valid = index_ranges(nest, {**fixed, **sizes, **changed}).get(name)
        # Where no value is valid, the range still has one.
        return valid is None or max(largest, valid.start + 1) < valid.stop

    if not free or not admits({}):
        return {}
    for size in free:
        if admits({size: 1}):
            sizes[size] = 1
        else:
            sizes[size] = bisect_left(range(sizes[size]), True, key=lambda n: admits({size: n}))
    return sizes
