"""Looking rows up in a table, as an embedding does. It is a launch that checks its indices."""

from __future__ import annotations

from functools import cache

import numpy as np

from polyfuse.adapter import GlobalArg
from polyfuse.frontend.creation import make_kernel
from polyfuse.ir.kernel import Kernel
from polyfuse.program.variants import schedule_call
from polyfuse.tracing.graph import NO_AXES, CallNode, Graph, Node
from polyfuse.tracing.views import View

SHORTEST_ROW = 16
"""Shorter rows are better read where they are used, as code compiled from its source does."""


@cache
def _kernel() -> Kernel:
    return make_kernel(
        "{[i,j]: 0<=i<n and 0<=j<width}",
        """
        <int64> row = index[i]
        rows[i,j] = table[row + length if row < 0 else row, j]
        """,
        [GlobalArg("table", shape=("length", "width")), ...],
        name="gather",
    )


def is_gather(kernel: Kernel) -> bool:
    return kernel.name == "gather" and kernel is _kernel()


def gather(graph: Graph, table: Node, index: Node) -> tuple[CallNode, Node]:
    """The call for loads of a matrix and of a vector of integers, and the buffer that it fills."""
    (length, width), (count,) = table.shape, index.shape
    buffer = graph.assembled(table.dtype, count * width, [])
    rows = graph.load(buffer, View.dense((count, width)))
    arguments = {"table": table, "index": index, "rows": rows}
    sizes = {"length": length, "width": width, "n": count}
    return graph.call(_kernel(), schedule_call, arguments, sizes), buffer


def check(graph: Graph, condition: Node) -> CallNode:
    """A call that stops the program with an `IndexCheckError`, unless the condition holds."""
    zero, one = (graph.constant(np.int32(n)) for n in (0, 1))
    row = graph.apply("where", np.int32, NO_AXES, condition, zero, one)
    memory = graph.assembled(row.dtype, 1, [(NO_AXES, row)])
    table, index = (graph.load(memory, View.dense(shape)) for shape in ((1, 1), (1,)))
    return gather(graph, table, index)[0]
