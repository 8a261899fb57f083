"""`matmul`, `einsum` and the other sums of products, as contractions."""

from __future__ import annotations

import string
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from polyfuse.ir.dtypes import DType, is_bfloat16, widened
from polyfuse.tracing.decompositions.primitives import (
    Primitives,
    decomposes,
    deliver,
    deliver_unbroadcast,
    refuse_options,
)


def _product_type(ops: Primitives, arrays: Sequence[Any], dtype: Any, casting: Any) -> DType:
    if dtype is None:
        return ops.result_type(*arrays)
    for array in arrays:
        np.empty(0, array.dtype).astype(dtype, casting=casting)
    return ops.supported(dtype)


@decomposes(np.matmul)
def _matmul(
    ops: Primitives, a: Any, b: Any, out: Any = None, dtype: Any = None, **options: Any
) -> Any:
    refuse_options(ops, "numpy.matmul", options)
    a, b = ops.array(a), ops.array(b)
    if not a.ndim or not b.ndim:
        raise ValueError("matmul: Input operand does not have enough dimensions")
    b = ops.aligned(a, b, [(-1, -min(b.ndim, 2))], "matmul: shapes {} and {} not aligned")
    rows, columns = ["i"] * (a.ndim > 1), ["j"] * (b.ndim > 1)
    labels = [[*range(2 - a.ndim, 0), *rows, "k"], [*range(2 - b.ndim, 0), "k", *columns]]
    output = [*range(2 - max(a.ndim, b.ndim), 0), *rows, *columns]
    dtype = _product_type(ops, [a, b], dtype, "same_kind")
    # ml_dtypes has no loop for it.
    dtype = widened(dtype) if is_bfloat16(dtype) else dtype
    return deliver(ops.contract([a, b], labels, output, dtype), out)


def _summed_over(ops: Primitives, a: Any, b: Any, of_a: Any, of_b: Any) -> Any:
    of_a, of_b = normalize_axis_tuple(of_a, a.ndim), normalize_axis_tuple(of_b, b.ndim)
    pairs = list(zip(of_a, of_b, strict=True))
    left, right = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for axis_a, axis_b in pairs:
        right[axis_b] = axis_a
    output = [label for label in (*left, *right) if label not in of_a]
    b = ops.aligned(a, b, pairs, "shapes {} and {} not aligned")
    return ops.contract([a, b], [left, right], output, ops.result_type(a, b))


@decomposes(np.tensordot)
def _tensordot(ops: Primitives, a: Any, b: Any, axes: Any = 2) -> Any:
    if isinstance(axes, int | np.integer):
        axes = range(-axes, 0), range(axes)
    return ops.array(_summed_over(ops, ops.array(a), ops.array(b), *axes))[...]


@decomposes(np.dot)
def _dot(ops: Primitives, a: Any, b: Any, out: Any = None) -> Any:
    a, b = ops.array(a), ops.array(b)
    axes = (-1, -min(b.ndim, 2)) if a.ndim and b.ndim else ((), ())
    return deliver_unbroadcast(ops, _summed_over(ops, a, b, *axes), out, "no")


@decomposes(np.outer)
def _outer(ops: Primitives, a: Any, b: Any, out: Any = None) -> Any:
    a, b = (x if x.ndim == 1 else np.ravel(x) for x in map(ops.array, (a, b)))
    return deliver(a[:, None] * b[None], out)


def _einsum_labels(subscripts: str, ranks: Sequence[int]) -> tuple[list[list[Any]], list[Any]]:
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


@decomposes(np.einsum)
def _einsum(
    ops: Primitives,
    subscripts: Any,
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    optimize: Any = False,
    **options: Any,
) -> Any:
    refuse_options(ops, "numpy.einsum", options)
    if not isinstance(subscripts, str):
        raise ops.refusal("numpy.einsum with lists of axes", "Give the subscripts as a string.")
    arrays = list(map(ops.array, operands))
    labels, output = _einsum_labels(subscripts, [array.ndim for array in arrays])
    if len(arrays) == 1 and out is None and output and set(output) == set(labels[0]):
        # NumPy returns a view, whatever the dtype, and so sees later writes.
        return ops.with_axes(arrays[0], labels[0], output)
    dtype = _product_type(ops, arrays, dtype, "safe")
    is_stepwise = optimize is not False and len(arrays) > 2
    for step in ops.einsum_path(subscripts, arrays, optimize)[:-1] if is_stepwise else ():
        factors, own = [arrays[n] for n in step], [labels[n] for n in step]
        for n in sorted(step, reverse=True):
            del arrays[n], labels[n]
        needed = {*output, *chain(*labels)}
        labels.append([label for label in dict.fromkeys(chain(*own)) if label in needed])
        arrays.append(ops.array(ops.contract(factors, own, labels[-1], dtype)))
    return deliver(ops.contract(arrays, labels, output, dtype), out, "safe")
