"""Reductions and products."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from itertools import chain
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from polyfuse.imperative.ir.expressions import (
    BOOL,
    Expr,
    Reduce,
    all_of,
    apply,
    cast,
    compare,
    product,
)
from polyfuse.imperative.ops.elementwise import deliver, result_type
from polyfuse.imperative.values.arrays import (
    as_array,
    broadcast,
    common_shape,
    order_of,
    require_shapes,
    result_of,
)
from polyfuse.imperative.values.builder import Unsupported, builder, raises
from polyfuse.imperative.values.symbolic import Array, handles, number, supported
from polyfuse.ir.dtypes import DType
from polyfuse.tracing.ops.products import einsum_labels

_ON_BOOLS = {"add": "bitwise_or", "maximum": "bitwise_or"}
_ON_BOOLS |= {"multiply": "bitwise_and", "minimum": "bitwise_and"}
_NAMES = (*_ON_BOOLS, "bitwise_or", "bitwise_and", "bitwise_xor", "fmax", "fmin")


def axes_of(a: Array, axis: Any) -> tuple[int, ...]:
    return tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)


def count_of(a: Array, axis: Any) -> Any:
    return number(product([a.extents[n] for n in axes_of(a, axis)]), int)


def _reduced(name: str, a: Array, axes: Sequence[int], dtype: DType, keepdims: Any) -> Any:
    kept = [n for n in range(a.ndim) if keepdims or n not in axes]
    name = _ON_BOOLS.get(name, name) if dtype == BOOL else name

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
    axes = axes_of(a, axis if a.ndim else None)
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
    return _reduce(
        ufunc,
        a,
        axis,
        *[None] * (ufunc not in (np.add, np.multiply) and bool(args)),
        *args,
        **options,
    )


handles(np.sum)(partial(_by_ufunc, np.add))
handles(np.prod)(partial(_by_ufunc, np.multiply))
handles(np.max, np.amax)(partial(_by_ufunc, np.maximum))
handles(np.min, np.amin)(partial(_by_ufunc, np.minimum))
handles(np.any)(partial(_by_ufunc, np.logical_or))
handles(np.all)(partial(_by_ufunc, np.logical_and))


def contract(
    arrays: Sequence[Array], labels: Sequence[Sequence[Any]], output: Sequence[Any]
) -> Any:
    """The sum of products over the labels that `output` lacks. Axes of length 1 broadcast."""
    dtype, every = result_type(*arrays), list(dict.fromkeys([*output, *chain(*labels)]))
    factors = [_with_axes(array, own, every) for array, own in zip(arrays, labels)]
    shape = common_shape([factor.extents for factor in factors])
    factors = [broadcast(factor, shape) for factor in factors]
    add, multiply = (_ON_BOOLS[x] if dtype == BOOL else x for x in ("add", "multiply"))

    def element(at: Sequence[Expr]) -> Expr:
        axes = builder().axes(shape[len(output) :])
        indices = [*at, *(axis.counter for axis in axes)]
        term = reduce(
            partial(apply, multiply, dtype), (cast(x.at(indices), dtype) for x in factors)
        )
        return Reduce(add, axes, term) if axes else term

    return result_of(shape[: len(output)], dtype, element)


def _with_axes(array: Array, own: Sequence[Any], labels: list[Any]) -> Array:
    """A view with an axis for each of `labels`. One that `own` has twice is a diagonal."""
    extents = dict(zip(own, array.extents))
    agree = (compare("equal", extents[label], n) for label, n in zip(own, array.extents))
    require_shapes(all_of(*agree), "the axes of a diagonal differ in {}", array.extents)
    shape = [extents.get(label, 1) for label in labels]
    return array.viewed(shape, lambda at: [at[labels.index(label)] for label in own])


def _aligned(a: Array, b: Array, of_a: Sequence[int], of_b: Sequence[int]) -> Array:
    """`b`, with the very extents of `a` along the axes that are summed."""
    shape = list(b.extents)
    for axis_a, axis_b in zip(of_a, of_b, strict=True):
        is_equal = compare("equal", a.extents[axis_a], shape[axis_b])
        require_shapes(is_equal, "shapes {} and {} not aligned", a.extents, b.extents)
        shape[axis_b] = a.extents[axis_a]
    return b.viewed(shape, tuple)


@handles(np.matmul)
def _matmul(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    b = _aligned(a, b, [-1], [-min(b.ndim, 2)])
    rows, columns = ["i"] * (a.ndim > 1), ["j"] * (b.ndim > 1)
    labels = [[*range(2 - a.ndim, 0), *rows, "k"], [*range(2 - b.ndim, 0), "k", *columns]]
    return contract([a, b], labels, [*range(2 - max(a.ndim, b.ndim), 0), *rows, *columns])


@handles(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_array(a), as_array(b)
    of_a, of_b = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    of_a, of_b = normalize_axis_tuple(of_a, a.ndim), normalize_axis_tuple(of_b, b.ndim)
    left, right = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for axis_a, axis_b in zip(of_a, of_b):
        right[axis_b] = axis_a
    output = [label for label in (*left, *right) if label not in of_a]
    return as_array(contract([a, _aligned(a, b, of_a, of_b)], [left, right], output))


@handles(np.dot)
def _dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = as_array(a), as_array(b)
    if not a.ndim or not b.ndim:
        return deliver(a * b, out, "no")
    result = _matmul(a, b) if b.ndim < 3 else _tensordot(a, b, (-1, -2))
    return deliver(result, out, "no")


@handles(np.einsum)
def _einsum(subscripts: str, *operands: Any, out: Any = None, optimize: Any = False) -> Any:
    arrays = list(map(as_array, operands))
    labels, output = einsum_labels(subscripts, [array.ndim for array in arrays])
    if len(arrays) == 1 and out is None and output and set(output) == set(labels[0]):
        return _with_axes(arrays[0], labels[0], output)
    while optimize is not False and len(arrays) > 2:
        needed = {*output, *(label for own in labels[2:] for label in own)}
        kept = [label for label in dict.fromkeys(labels[0] + labels[1]) if label in needed]
        arrays[:2], labels[:2] = [as_array(contract(arrays[:2], labels[:2], kept))], [kept]
    return deliver(contract(arrays, labels, output), out, "safe")
