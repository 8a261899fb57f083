"""Tracing a call of a kernel that was written elsewhere, such as a pipeline's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from polyfuse.ir.kernel import Kernel
from polyfuse.runtime.variants import Scheduler
from polyfuse.tracing.arrays import Tracer, computed, layout_like, node_of
from polyfuse.tracing.graph import NO_AXES, DType, KernelCall, Node
from polyfuse.tracing.scalars import Scalar
from polyfuse.tracing.trace import Trace
from polyfuse.tracing.views import Shape, View

_UNTYPED = np.dtype(np.void)


def in_memory(array: Tracer) -> Tracer:
    """The array, or a copy of it, that a kernel can read."""
    value = array._storage.read(array._view)
    if value.kind != "load" or value.shape != array._view.shape:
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
    call = KernelCall(kernel, scheduler, tuple(arguments), tuple(sizes.items()))
    graph.calls.append(graph.node("call", _UNTYPED, NO_AXES, list(arguments.values()), call))
    return results


def _operand(trace: Trace, value: Any) -> Node:
    if type(value) is Scalar:
        return trace.graph.node("scalar", _UNTYPED, NO_AXES, (), value._slot)
    return node_of(trace, in_memory(value), value.dtype)


def check_later(trace: Trace, check: Callable[..., Any], *arrays: Tracer) -> None:
    """Once its kernels have run, each call passes `check` what the arrays hold now."""
    held = [node_of(trace, array, array.dtype) for array in arrays]

    def as_it_was(array: Tracer, value: Node) -> Tracer:
        is_unchanged = node_of(trace, array, array.dtype) is value
        return array if is_unchanged else computed(trace, value, layout_like(array._view, "K"))

    trace.checks.append((check, lambda: tuple(map(as_it_was, arrays, held))))
