"""Means, spreads, norms and other functions that are made of sums."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from polyfuse.ir.dtypes import DType, widened
from polyfuse.tracing.decompositions.primitives import (
    Primitives,
    decomposes,
    deliver_unbroadcast,
    refuse_options,
)


def axes_of(a: Any, axis: Any) -> tuple[int, ...]:
    if axis is None or (not a.ndim and axis in (0, -1)):
        return tuple(range(a.ndim))
    return normalize_axis_tuple(axis, a.ndim)


def mean_type(a: Any) -> DType:
    return np.dtype(np.float64) if a.dtype.kind in "biu" else a.dtype


def squared(x: Any) -> Any:
    return np.square(np.real(x)) + np.square(np.imag(x)) if x.dtype.kind == "c" else np.square(x)


@decomposes(np.mean)
def _mean(
    ops: Primitives,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    **options: Any,
) -> Any:
    refuse_options(ops, "numpy.mean", options)
    a = ops.array(a)
    dtype = ops.supported(dtype or mean_type(a))
    mean = ops.average(a, axes_of(a, axis), widened(dtype), dtype, keepdims)
    return deliver_unbroadcast(ops, mean, out)


def _spread(
    is_root: bool,
    ops: Primitives,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    **options: Any,
) -> Any:
    a, ddof = ops.array(a), options.pop("correction", ddof)
    refuse_options(ops, "numpy.std" if is_root else "numpy.var", options)
    axes, inner = axes_of(a, axis), ops.supported(dtype or mean_type(a))
    squares = squared(a - ops.average(a, axes, inner, inner, True))
    outer = ops.supported(dtype or mean_type(squares))
    variance = ops.average(squares, axes, outer, outer, keepdims, ddof)
    return deliver_unbroadcast(ops, np.sqrt(variance) if is_root else variance, out)


decomposes(np.var)(partial(_spread, False))
decomposes(np.std)(partial(_spread, True))


@decomposes(np.linalg.norm)
def _norm(ops: Primitives, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    x = ops.array(x)
    rank = len(axes_of(x, axis))
    if rank not in (1, 2) and (axis is not None or ord is not None):
        raise ValueError("Improper number of dimensions to norm.")
    x = x if x.dtype.kind in "fc" else x.astype(np.float64)
    if rank == 1 and ord in (1, np.inf):
        total = np.sum if ord == 1 else partial(np.max, initial=0)
        return total(abs(x), axis, keepdims=keepdims)
    if ord not in (None, 2 if rank == 1 else "fro"):
        raise ops.refusal(f"numpy.linalg.norm with ord={ord!r}", "Write it with sum or max.")
    squares = ops.squared_magnitude(x) if x.dtype.kind == "c" else np.square(x)
    return np.sqrt(np.sum(squares, axis, keepdims=keepdims))


@decomposes(np.count_nonzero)
def _count_nonzero(ops: Primitives, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.sum(ops.array(a).astype(bool, copy=False), axis, keepdims=keepdims)


@decomposes(np.trace)
def _diagonal_sum(
    ops: Primitives,
    a: Any,
    offset: Any = 0,
    axis1: Any = 0,
    axis2: Any = 1,
    *args: Any,
    **kwargs: Any,
) -> Any:
    return np.sum(np.diagonal(ops.array(a), offset, axis1, axis2), -1, *args, **kwargs)
