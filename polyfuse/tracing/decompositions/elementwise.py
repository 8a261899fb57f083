"""Functions that work element by element."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from polyfuse.ir.dtypes import is_bfloat16, widened
from polyfuse.tracing.decompositions.primitives import (
    Primitives,
    decomposes,
    deliver,
    refuse_options,
)

decomposes(np.iscomplexobj)(lambda ops, x: ops.array(x).dtype.kind == "c")


@decomposes((np.ufunc, "outer"))
def _outer(ops: Primitives, ufunc: Any, a: Any, b: Any, **options: Any) -> Any:
    a, b = ops.array(a), ops.array(b)
    return ufunc(a[(..., *[None] * b.ndim)], b, **options)


@decomposes(np.clip)
def _clip(
    ops: Primitives, a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **options: Any
) -> Any:
    result, low, high = ops.array(a), options.pop("min", a_min), options.pop("max", a_max)
    refuse_options(ops, "numpy.clip", options)
    dtype = ops.result_type(result, *(bound for bound in (low, high) if bound is not None))
    if result.dtype.kind in "iu":
        low, high = ops.clip_bounds(low, high, result.dtype, dtype)
    bounds = {name: x for name, x in (("maximum", low), ("minimum", high)) if x is not None}
    if is_bfloat16(dtype) and len(bounds) == 2:
        # ml_dtypes has no loop for it.
        dtype = widened(dtype)
    for name, bound in bounds.items():
        result = ops.apply(name, [result, bound], [dtype] * 3)
    return deliver(result if bounds else +result, out)


@decomposes(np.round, np.around)
def _round(ops: Primitives, a: Any, decimals: Any = 0, out: Any = None) -> Any:
    a, decimals = ops.array(a), operator.index(decimals)
    if a.dtype.kind in "iu" and decimals >= 0:
        return deliver(+a, out)
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return deliver((np.rint(a / scale) * scale).astype(a.dtype, copy=False), out)
    return deliver(np.rint(a * scale) / scale if decimals else np.rint(a), out)


@decomposes(np.nan_to_num)
def _nan_to_num(
    ops: Primitives,
    x: Any,
    copy: bool = True,
    nan: Any = 0.0,
    posinf: Any = None,
    neginf: Any = None,
) -> Any:
    x = ops.array(x)
    if x.dtype.kind == "c":
        raise ops.refusal("numpy.nan_to_num of complex numbers", "Work on .real and .imag.")
    if x.dtype.kind != "f":
        result = np.copy(x) if copy else x
        return result if x.ndim else result[()]
    result, largest, types = x, np.finfo(x.dtype).max, [np.dtype(bool), *[x.dtype] * 3]
    tests = [np.isnan(x), x == np.inf, x == -np.inf]
    for test, value, default in zip(tests, (nan, posinf, neginf), (0, largest, -largest)):
        result = ops.apply("where", [test, default if value is None else value, result], types)
    if not copy:
        x[...] = result
    return result if copy or not x.ndim else x
