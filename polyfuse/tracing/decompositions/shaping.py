"""Functions that add axes, join arrays, cut triangles, or take differences along an axis."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from polyfuse.tracing.decompositions.primitives import Primitives, decomposes

_ADDED_AXES: dict[Any, Sequence[Any]] = {
    np.atleast_1d: [(None,)],
    np.atleast_2d: [(None, None), (None, ...)],
    np.atleast_3d: [(None, None, None), (None, ..., None), (..., None)],
}
"""The index that adds them, for each rank that is too low."""

decomposes(np.shape)(lambda ops, a: ops.array(a).shape)
decomposes(np.ndim)(lambda ops, a: ops.array(a).ndim)
decomposes(np.fliplr)(lambda ops, m: np.flip(ops.array(m), 1))
decomposes(np.flipud)(lambda ops, m: np.flip(ops.array(m), 0))


def _at_least(keys: Sequence[Any], ops: Primitives, *values: Any) -> Any:
    results = tuple(x[keys[x.ndim]] if x.ndim < len(keys) else x for x in map(ops.array, values))
    return results[0] if len(results) == 1 else results


for _function, _keys in _ADDED_AXES.items():
    decomposes(_function)(partial(_at_least, _keys))


@decomposes(np.expand_dims)
def _expand_dims(ops: Primitives, a: Any, axis: Any) -> Any:
    a = ops.array(a)
    is_new = np.expand_dims(np.empty((0,) * a.ndim), axis).shape
    return a[(*(None if each else slice(None) for each in is_new), ...)]


@decomposes(np.stack)
def _stack(ops: Primitives, arrays: Any, axis: Any = 0, *args: Any, **options: Any) -> Any:
    parts = [_expand_dims(ops, each, axis) for each in arrays]
    return np.concatenate(parts, axis, *args, **options)


@decomposes(np.hstack)
def _hstack(ops: Primitives, tup: Any, **options: Any) -> Any:
    parts = [np.atleast_1d(ops.array(each)) for each in tup]
    return np.concatenate(parts, int(parts[0].ndim > 1), **options)


@decomposes(np.vstack)
def _vstack(ops: Primitives, tup: Any, **options: Any) -> Any:
    return np.concatenate([np.atleast_2d(ops.array(each)) for each in tup], **options)


@decomposes(np.tril)
def _tril(ops: Primitives, m: Any, k: Any = 0) -> Any:
    m = ops.array(m)
    return np.where(ops.lower_triangle(m, k, strictly=False), m, m.dtype.type(0))


@decomposes(np.triu)
def _triu(ops: Primitives, m: Any, k: Any = 0) -> Any:
    m = ops.array(m)
    return np.where(ops.lower_triangle(m, k, strictly=True), m.dtype.type(0), m)


@decomposes(np.diff)
def _diff(
    ops: Primitives, a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None
) -> Any:
    a, n = ops.array(a), operator.index(n)
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    before = [slice(None)] * normalize_axis_index(axis, a.ndim)
    parts = [ops.array(each) for each in (prepend, a, append) if each is not None]
    if len(parts) > 1 and n:
        edge = [1 if m == len(before) else length for m, length in enumerate(a.shape)]
        a = np.concatenate([x if x.ndim else np.broadcast_to(x, edge) for x in parts], axis)
    for _ in range(n):
        later, earlier = a[(*before, slice(1, None))], a[(*before, slice(-1))]
        a = later != earlier if a.dtype == bool else later - earlier
    return a
