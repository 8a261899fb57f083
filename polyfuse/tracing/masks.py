"""Banded masks and short progressions, in terms of positions, which take no memory."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from polyfuse.tracing.graph import Graph, Node
from polyfuse.tracing.views import View

_MOST_STEPS = 16


def up_to_diagonal(graph: Graph, rows: int, columns: int, last: int) -> Node:
    """Whether each element lies on or below a diagonal, as in `np.tri`."""
    distance = graph.positions(np.int32, View.of((rows, columns), (-1, 1), -last))
    return graph.apply("less_equal", bool, distance.layout, distance, graph.constant(np.int32(0)))


class Bands(NamedTuple):
    """A matrix whose values change only at some diagonals."""

    ends: Sequence[Any]
    """The last diagonal that has each value but the last."""
    values: Sequence[Any]

    @staticmethod
    def of(matrix: Any) -> Bands | None:
        """Those of a matrix that has two or three. Only its first row and column are read."""
        diagonals = np.concatenate([matrix[:0:-1, 0], matrix[0]])
        bits = diagonals.view(f"u{matrix.itemsize}")
        (ends,) = np.nonzero(bits[1:] != bits[:-1])
        if not 0 < len(ends) <= 2:
            return None
        return Bands([int(end) + 1 - len(matrix) for end in ends], list(diagonals[[*ends, -1]]))

    def node(self, graph: Graph, rows: int, columns: int) -> Node:
        if self.values[0].dtype == bool and list(self.values) == [True, False]:
            return up_to_diagonal(graph, rows, columns, self.ends[0])
        result: Node = graph.constant(self.values[-1])
        for end, value in reversed(list(zip(self.ends, self.values))):
            inside = up_to_diagonal(graph, rows, columns, end)
            operands = (inside, graph.constant(value), result)
            result = graph.apply("where", result.dtype, inside.layout, *operands)
        return result


def has_constant_diagonals(matrix: Any) -> bool:
    bits = matrix.view(f"u{matrix.itemsize}")
    return all(np.array_equal(above[:-1], row[1:]) for above, row in pairwise(bits))


def as_progression(graph: Graph, array: Any) -> Node | None:
    """A few integers in equal steps, such as the shifts that unpack a word, as constants."""
    if array.dtype.kind not in "iu" or not 2 < array.size == max(array.shape) <= _MOST_STEPS:
        return None
    values, layout = array.ravel(), View.dense((array.size,))
    # A plain count would grow from call to call, and then need other kernels.
    if len({*(steps := np.diff(values))}) > 1 or steps[0] == 1:
        return None
    positions, step = graph.positions(array.dtype, layout), graph.constant(steps[0])
    offsets = graph.apply("multiply", array.dtype, layout, positions, step)
    return graph.apply("add", array.dtype, layout, offsets, graph.constant(values[0]))


def as_band(graph: Graph, array: Any) -> Node | None:
    """The values of a matrix of truths or floats, if they change at only one or two diagonals."""
    shape = array.shape[-2:]
    if array.dtype.kind not in "bf" or len(shape) < 2 or min(shape) < 2:
        return None
    if array.size != shape[0] * shape[1]:
        return None
    bands = Bands.of(matrix := np.asarray(array).reshape(shape))
    return bands.node(graph, *shape) if bands and has_constant_diagonals(matrix) else None
