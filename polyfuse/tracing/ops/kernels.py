"""Tracing a call of a kernel that was written elsewhere, such as a pipeline's or a gather."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from polyfuse.ir.kernel import Kernel
from polyfuse.runtime.variants import Scheduler
from polyfuse.tracing.arrays import (
    GATHER,
    Tracer,
    as_array,
    computed,
    handles,
    layout_like,
    node_of,
)
from polyfuse.tracing.gathers import SHORTEST_ROW, gather
from polyfuse.tracing.graph import UNTYPED, DType, LoadNode, Node
from polyfuse.tracing.scalars import Scalar, concrete
from polyfuse.tracing.trace import Trace, untraceable
from polyfuse.tracing.views import Shape, View

_MOST_NUMBERS = 16


def in_memory(array: Tracer) -> Tracer:
    """The array, or a copy of it, that a kernel can read."""
    value = array._storage.read(array._view)
    if not isinstance(value, LoadNode) or value.shape != array._view.shape:
        array = array[...].copy()
        array._storage.in_memory()
    return array


def call_kernel(
    trace: Trace,
    kernel: Kernel,
    scheduler: Scheduler,
    inputs: Mapping[str, Tracer | Scalar],
    outputs: Mapping[str, tuple[Shape, DType]],
    sizes: Mapping[str, int],
) -> dict[str, Tracer]:
    """The outputs, which are new arrays. The kernel is a launch of its own."""
    graph, results = trace.graph, {}
    for name, (shape, dtype) in outputs.items():
        layout = View.dense(shape)
        results[name] = computed(trace, graph.assembled(dtype, layout.size, []), layout)
    arguments = {name: _operand(trace, value) for name, value in {**inputs, **results}.items()}
    graph.calls.append(graph.call(kernel, scheduler, arguments, sizes))
    return results


def _operand(trace: Trace, value: Any) -> Node:
    if type(value) is Scalar:
        return trace.graph.tape(UNTYPED, value._slot)
    return node_of(trace, in_memory(value), value.dtype)


@handles(np.take)
def _take(trace: Trace, a: Any, indices: Any, axis: Any = None, **options: Any) -> Tracer:
    table = as_array(trace, a)
    count, width = table._view.shape[:1], math.prod(table._view.shape[1:])
    if options or concrete(axis) != 0 or width < SHORTEST_ROW or count == (0,):
        raise untraceable(*GATHER)
    if type(indices) is list and 0 < len(indices) <= _MOST_NUMBERS:
        # Numbers stay run-time arguments.
        index = Tracer.handlers[np.stack](trace, indices)
    else:
        index = as_array(trace, indices)
    if index.dtype.kind not in "iu" or index.dtype == np.uint64 or not index._view.size:
        raise untraceable(*GATHER)
    loads = (_operand(trace, x) for x in (table.reshape(*count, width), index.reshape(-1)))
    call, rows = gather(trace.graph, *loads)
    trace.graph.calls.append(call)
    return computed(trace, rows, View.dense((*index._view.shape, *table._view.shape[1:])))


def check_later(trace: Trace, check: Callable[..., Any], *arrays: Tracer) -> None:
    """Once its kernels have run, each call passes `check` what the arrays hold now."""
    held = [node_of(trace, array, array.dtype) for array in arrays]

    def as_it_was(array: Tracer, value: Node) -> Tracer:
        is_unchanged = node_of(trace, array, array.dtype) is value
        return array if is_unchanged else computed(trace, value, layout_like(array._view, "K"))

    trace.checks.append((check, lambda: tuple(map(as_it_was, arrays, held))))
