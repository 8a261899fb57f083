"""Reductions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from polyfuse.imperative.ir.expressions import BOOL, Expr, Reduce, all_of, cast, compare
from polyfuse.imperative.values.arrays import as_array, order_of, result_of
from polyfuse.imperative.values.builder import Unsupported, builder, raises
from polyfuse.imperative.values.symbolic import Array, handles, supported
from polyfuse.ir.dtypes import DType
from polyfuse.tracing.decompositions.primitives import deliver
from polyfuse.tracing.decompositions.reductions import axes_of

ON_BOOLS = {"add": "bitwise_or", "maximum": "bitwise_or"}
ON_BOOLS |= {"multiply": "bitwise_and", "minimum": "bitwise_and"}
_NAMES = (*ON_BOOLS, "bitwise_or", "bitwise_and", "bitwise_xor", "fmax", "fmin")


def _reduced(name: str, a: Array, axes: Sequence[int], dtype: DType, keepdims: Any) -> Any:
    kept = [n for n in range(a.ndim) if keepdims or n not in axes]
    name = ON_BOOLS.get(name, name) if dtype == BOOL else name

    def element(at: Sequence[Expr]) -> Expr:
        own = builder().axes([a.extents[n] for n in axes])
        indices = dict(zip(kept, at)) | {n: 0 if e == 1 else i for n, (i, e) in zip(axes, own)}
        term = cast(a.at([indices[n] for n in range(a.ndim)]), dtype)
        own = [axis for axis in own if axis.extent != 1]
        return Reduce(name, own, term) if own else term

    order = [kept.index(n) for n in order_of(a.ndim, a) if n in kept]
    return result_of([1 if n in axes else a.extents[n] for n in kept], dtype, element, order)


@handles((np.ufunc, "reduce"))
def _reduce(
    ufunc: Any,
    a: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    a = as_array(a)
    example = ufunc.reduce(np.ones(1, a.dtype), dtype=dtype)
    name, dtype = ufunc.__name__.replace("logical", "bitwise"), supported(example.dtype)
    if name not in _NAMES or (dtype.kind == "c" and ufunc.identity is None):
        raise Unsupported(f"it reduces {a.dtype} by numpy.{ufunc.__name__}")
    if out is not None and out.dtype != dtype:
        raise Unsupported("it reduces into an array of another dtype")
    axes = axes_of(a, axis)
    neutral = initial if ufunc.identity is None else np.array(ufunc.identity).astype(dtype)[()]
    if neutral is None:
        message = f"zero-size array to reduction operation {name} which has no identity"
        is_filled = all_of(*(compare("greater", a.extents[n], 0) for n in axes))
        builder().require(is_filled, raises(ValueError, message))
    elif (selection := a.noted("selection")) and where is True and axes and not keepdims:
        a, where, axes = selection.source, selection.mask, range(selection.mask.ndim)  # type: ignore[assignment]
    if where is not True:
        a = np.where(np.broadcast_to(as_array(where), a.shape), a.astype(dtype), neutral)
    result = _reduced(name, a, axes, dtype, keepdims)
    if initial is not None:
        result = ufunc(result, as_array(initial).astype(dtype))
    return deliver(result, out)


def _by_ufunc(ufunc: Any, a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
    """Only sums and products take a dtype before `out`."""
    args = args if ufunc in (np.add, np.multiply) or not args else (None, *args)
    return _reduce(ufunc, a, axis, *args, **options)


handles(np.sum)(partial(_by_ufunc, np.add))
handles(np.prod)(partial(_by_ufunc, np.multiply))
handles(np.max, np.amax)(partial(_by_ufunc, np.maximum))
handles(np.min, np.amin)(partial(_by_ufunc, np.minimum))
handles(np.any)(partial(_by_ufunc, np.logical_or))
handles(np.all)(partial(_by_ufunc, np.logical_and))
