"""Tracing `matmul`, `einsum` and the other sums of products."""

from __future__ import annotations

import string
from collections.abc import Sequence
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from polyfuse.ir.dtypes import is_bfloat16, widened
from polyfuse.runtime.symbols import are_equal
from polyfuse.tracing.arrays import (
    Tracer,
    as_array,
    handles,
    result_type,
    seen,
)
from polyfuse.tracing.graph import DType
from polyfuse.tracing.ops.elementwise import deliver, refuse_options
from polyfuse.tracing.ops.reductions import finished, has_rows_and_columns, reduced
from polyfuse.tracing.scalars import concrete
from polyfuse.tracing.trace import Trace, supported, untraceable
from polyfuse.tracing.views import View


def _with_axes(array: Tracer, own: Sequence[Any], labels: list[Any]) -> Tracer:
    """A view with an axis for each of `labels`. One that `own` has twice is a diagonal."""
    shape, strides, view = [1] * len(labels), [0] * len(labels), array._view
    for label, length, stride in zip(own, view.shape, view.strides):
        shape[labels.index(label)] = length
        strides[labels.index(label)] += stride
    return seen(array, View.of(shape, strides, view.offset))


def _product_type(arrays: Sequence[Tracer], dtype: Any, casting: Any) -> DType:
    if dtype is None:
        return result_type(arrays)
    for array in arrays:
        np.empty(0, array.dtype).astype(dtype, casting=casting)
    return supported(dtype)


def _contract(
    arrays: Sequence[Tracer], labels: Sequence[Sequence[Any]], output: Sequence[Any], dtype: DType
) -> Any:
    """The sum of products over the labels that `output` lacks. Axes of length 1 broadcast."""
    every = list(dict.fromkeys([*output, *(label for own in labels for label in own)]))
    factors: list[Any] = []
    for array, own in zip(arrays, labels):
        array = array[...].astype(dtype, copy=False).astype(widened(dtype), copy=False)
        factors.append(_with_axes(array, own, every))
    product, axes = reduce(np.multiply, factors), range(len(output), len(every))
    is_product = has_rows_and_columns([f._view.shape for f in factors], range(len(output)))
    # A lone row has no other loop to run in parallel or to keep its error small.
    total = reduced(
        product.copy(), "sum", axes, product.dtype, in_blocks=not output, is_product=is_product
    )
    return finished(total.astype(dtype), axes, False, None)


def _require_aligned(name: str, a: Tracer, b: Tracer, axis_a: int, axis_b: int) -> None:
    if not are_equal(a._view.shape[axis_a], b._view.shape[axis_b]):
        raise ValueError(f"{name}: shapes {a.shape} and {b.shape} not aligned")


@handles(np.matmul)
def _matmul(
    trace: Trace, a: Any, b: Any, out: Any = None, dtype: Any = None, **options: Any
) -> Any:
    refuse_options("numpy.matmul", options)
    a, b = as_array(trace, a), as_array(trace, b)
    if not a.ndim or not b.ndim:
        raise ValueError("matmul: Input operand does not have enough dimensions")
    _require_aligned("matmul", a, b, -1, -min(b.ndim, 2))
    rows, columns = ["i"] * (a.ndim > 1), ["j"] * (b.ndim > 1)
    labels = [[*range(2 - a.ndim, 0), *rows, "k"], [*range(2 - b.ndim, 0), "k", *columns]]
    output = [*range(2 - max(a.ndim, b.ndim), 0), *rows, *columns]
    dtype = _product_type([a, b], dtype, "same_kind")
    # ml_dtypes has no loop for it.
    dtype = widened(dtype) if is_bfloat16(dtype) else dtype
    return deliver(_contract([a, b], labels, output, dtype), out)


@handles(np.tensordot)
def _tensordot(trace: Trace, a: Any, b: Any, axes: Any = 2) -> Any:
    a, b, axes = as_array(trace, a), as_array(trace, b), concrete(axes)
    of_a, of_b = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    of_a, of_b = normalize_axis_tuple(of_a, a.ndim), normalize_axis_tuple(of_b, b.ndim)
    left, right = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for axis_a, axis_b in zip(of_a, of_b, strict=True):
        _require_aligned("dot", a, b, axis_a, axis_b)
        right[axis_b] = axis_a
    output = [label for label in (*left, *right) if label not in of_a]
    return _contract([a, b], [left, right], output, result_type([a, b]))[...]


@handles(np.dot)
def _dot(trace: Trace, a: Any, b: Any, out: Any = None) -> Any:
    a, b = as_array(trace, a), as_array(trace, b)
    result = _tensordot(trace, a, b, (-1, -min(b.ndim, 2)) if a.ndim and b.ndim else 0)
    return finished(result, (), True, out)


@handles(np.outer)
def _outer(trace: Trace, a: Any, b: Any, out: Any = None) -> Any:
    return deliver(as_array(trace, a).reshape(-1, 1) * as_array(trace, b).reshape(1, -1), out)


def einsum_labels(subscripts: str, ranks: Sequence[int]) -> tuple[list[list[Any]], list[Any]]:
    """Those of each operand's axes, and of the result's. The dots become negative numbers."""
    # NumPy checks the subscripts against the ranks.
    np.einsum(subscripts, *(np.zeros((1,) * rank) for rank in ranks))
    inputs, arrow, result = subscripts.replace(" ", "").partition("->")

    def spelled_out(term: str, rank: int) -> list[Any]:
        before, dots, after = term.partition("...")
        return [*before, *(range(len(before + after) - rank, 0) if dots else ()), *after]

    labels = list(map(spelled_out, inputs.split(","), ranks))
    if not arrow:
        result = "..." + "".join(x for x in sorted(string.ascii_letters) if inputs.count(x) == 1)
    unnamed = len({label for own in labels for label in own if isinstance(label, int)})
    return labels, spelled_out(result, len(result.replace("...", "")) + unnamed)


@handles(np.einsum)
def _einsum(
    trace: Trace,
    subscripts: Any,
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    **options: Any,
) -> Any:
    optimize = options.pop("optimize", False)
    refuse_options("numpy.einsum", options)
    if not isinstance(subscripts, str):
        raise untraceable("numpy.einsum with lists of axes", "Give the subscripts as a string.")
    arrays = [as_array(trace, operand) for operand in operands]
    labels, output = einsum_labels(subscripts, [array.ndim for array in arrays])
    for own, array in zip(labels, arrays):
        if len(set(zip(own, array._view.shape))) > len(set(own)):
            raise ValueError(f"einsum: the axes of a diagonal differ in length in {array.shape}")
    if len(arrays) == 1 and out is None and output and set(output) == set(labels[0]):
        # NumPy returns a view, whatever the dtype, and so sees later writes.
        return _with_axes(arrays[0], labels[0], output)
    dtype = _product_type(arrays, dtype, "safe")
    if optimize is not False and len(arrays) > 2:
        stand_ins = (np.broadcast_to(False, array._view.shape) for array in arrays)
        _, *path = np.einsum_path(subscripts, *stand_ins, optimize=optimize)[0]
        for step in path[:-1]:
            _contract_some(arrays, labels, step, output, dtype)
    return deliver(_contract(arrays, labels, output, dtype), out, "safe")


def _contract_some(
    arrays: list[Tracer], labels: list[list[Any]], chosen: Any, output: Sequence[Any], dtype: DType
) -> None:
    """One step of an einsum's path: its product takes the place of the chosen operands."""
    factors, own = zip(*((arrays.pop(n), labels.pop(n)) for n in sorted(chosen, reverse=True)))
    needed = {*output, *chain(*labels)}
    labels.append([label for label in dict.fromkeys(chain(*own[::-1])) if label in needed])
    arrays.append(_contract(factors[::-1], own[::-1], labels[-1], dtype)[...])
