"""Triangular and banded masks as comparisons of positions, which take no memory."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np

from polyfuse.tracing.graph import DType, Graph, Node
from polyfuse.tracing.views import View

_POSITION = np.dtype(np.int32)


def positions(graph: Graph, dtype: DType, view: View) -> Node:
    """The place of each element of a view."""
    return graph.load(graph.node("positions", dtype, View.dense((1,)), (), None), view)


def up_to_diagonal(graph: Graph, rows: int, columns: int, last: int) -> Node:
    """Whether each element lies on or below a diagonal, as in `np.tri`."""
    distance = positions(graph, _POSITION, View.of((rows, columns), (-1, 1), -last))
    operands = (distance, graph.constant(_POSITION.type(0)))
    return graph.node("apply", np.dtype(bool), distance.layout, operands, "less_equal")


def as_band(graph: Graph, array: Any) -> Node | None:
    """The values of a matrix of truths or floats, if they change at only one or two diagonals."""
    shape = array.shape[-2:]
    if array.dtype.kind not in "bf" or len(shape) < 2 or min(shape) < 2:
        return None
    if array.size != shape[0] * shape[1]:
        return None
    matrix = np.asarray(array).reshape(shape)
    bits = matrix.view(f"u{matrix.itemsize}")
    diagonals = np.concatenate([bits[:0:-1, 0], bits[0]])
    (ends,) = np.nonzero(diagonals[1:] != diagonals[:-1])
    if not 0 < len(ends) <= 2:
        return None
    if not all(np.array_equal(above[:-1], row[1:]) for above, row in pairwise(bits)):
        return None
    values = diagonals.view(matrix.dtype)
    if values.dtype == bool and len(ends) == 1 and values[0]:
        return up_to_diagonal(graph, shape[0], shape[1], int(ends[0]) + 1 - shape[0])
    result = graph.constant(values[-1])
    for end in ends[::-1]:
        inside = up_to_diagonal(graph, shape[0], shape[1], int(end) + 1 - shape[0])
        operands = (inside, graph.constant(values[end]), result)
        result = graph.node("apply", result.dtype, inside.layout, operands, "where")
    return result
