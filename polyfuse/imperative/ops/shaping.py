"""The functions that make views, or that move elements about."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from polyfuse.imperative.ir.buffers import Reshaped, dense_strides
from polyfuse.imperative.ir.expressions import (
    INDEX,
    Expr,
    all_of,
    apply,
    compare,
    polynomial,
    product,
    terms,
)
from polyfuse.imperative.ir.facts import Guarding
from polyfuse.imperative.ops import loops
from polyfuse.imperative.ops.elementwise import result_type
from polyfuse.imperative.values.arrays import (
    as_array,
    broadcast_to,
    copied,
    empty,
    fill,
    order_of,
    require_shapes,
    tabulated,
)
from polyfuse.imperative.values.builder import Unsupported, builder, raises
from polyfuse.imperative.values.kinds import beyond_native
from polyfuse.imperative.values.symbolic import (
    Array,
    Shape,
    as_index,
    as_shape,
    handles,
    is_number,
    number,
)

handles(np.size)(lambda a, axis=None: as_array(a).size if axis is None else a.shape[axis])
handles(np.broadcast_to)(lambda array, shape: broadcast_to(as_array(array), as_shape(shape)))


@handles(np.transpose)
def _transpose(a: Any, axes: Any = None) -> Array:
    a = as_array(a)
    order = range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(order) != a.ndim:
        raise ValueError("axes don't match array")
    shape = [a.extents[axis] for axis in order]
    return a.viewed(shape, lambda at: [at[order.index(axis)] for axis in range(a.ndim)])


def _permuted(function: Any, a: Any, *args: Any, **kwargs: Any) -> Array:
    """NumPy works out the order, on an array whose lengths number its axes."""
    a = as_array(a)
    return _transpose(a, function(np.empty(range(a.ndim)), *args, **kwargs).shape)


for _function in (np.swapaxes, np.moveaxis, np.rollaxis, np.matrix_transpose):
    handles(_function)(partial(_permuted, _function))


def _resolved(a: Array, shape: Any) -> Shape:
    """With the -1 worked out."""
    build, extents, size = builder(), list(as_shape(shape)), product(a.extents)
    if -1 in extents:
        rest = product([n for n in extents if n != -1])
        build.require(compare("greater", rest, 0), raises(ValueError, "cannot reshape array"))
        extents[extents.index(-1)] = _quotient(size, rest)
    is_right = all_of(*(compare("greater_equal", n, 0) for n in extents))
    message = "cannot reshape array of shape {} into shape {}"
    if not build.assumes(*extents):
        build.require(is_right, beyond_native("a length of a new shape is negative"))
    require_shapes(compare("equal", product(extents), size), message, a.extents, tuple(extents))
    return tuple(extents)


def _quotient(size: Expr, divisor: Expr) -> Expr:
    (factors, scale), *others = terms(divisor).items()
    parts = {}
    for monomial, n in terms(size).items():
        left = list(monomial)
        for factor in factors:
            if factor in left:
                left.remove(factor)
        if others or not scale or n % scale or len(left) + len(factors) != len(monomial):
            return apply("floor_divide", INDEX, size, divisor)
        parts[tuple(left)] = n // scale
    return polynomial(parts)


@handles(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C") -> Array:
    a = as_array(a)
    extents, build = _resolved(a, shape), builder()
    if order == "F":
        return reshape(a.T, _numbers(extents[::-1])).T
    if order != "C":
        raise Unsupported(f"it reshapes in the order {order!r}")
    old, new = ([n for n, x in enumerate(each) if x != 1] for each in (a.extents, extents))
    if len(old) == len(new) and all(
        build.equal(a.extents[m], extents[n]) for m, n in zip(old, new)
    ):
        source = dict(zip(old, new))
        return a.viewed(
            extents, lambda at: [at[source[n]] if n in old else 0 for n in range(a.ndim)]
        )
    if len(old) == 1:
        strides = dense_strides(extents)
        return a.viewed(extents, lambda at: [_dot(at, strides) * (n in old) for n in range(a.ndim)])
    if not _is_one_run(a):
        source_buffer, is_certain = a.buffer, len(new) == 1 and _has_a_gap(a)
        a = copied(a, order="C")
        build.maybe_views += [(a.buffer, source_buffer, build.line)] * (not is_certain)
    (first, _, strides), own = a.window, a.buffer
    step = strides[old[-1]] if old else 1
    layout = a.dtype, extents, tuple(step * stride for stride in dense_strides(extents))
    buffer = Reshaped(own.stem, next(build.numbers), *layout, own.root, own.address(first.operands))
    return Array(buffer, extents, is_writable=a.is_writable)


def _seams(a: Array) -> list[tuple[Expr, Expr]]:
    """For each two neighbouring axes, the strides that are equal if they can be one axis."""
    axes = [pair for pair in zip(a.extents, a.window.strides) if pair[0] != 1]
    return [(outer, length * inner) for (_, outer), (length, inner) in pairwise(axes)]


def _is_one_run(a: Array) -> bool:
    return all(builder().equal(*seam) for seam in _seams(a))


def _has_a_gap(a: Array) -> bool:
    build, tests = builder(), (compare("not_equal", *seam) for seam in _seams(a))
    is_long = build.assumes(*(extent - 2 for extent in a.extents if extent != 1))
    return is_long and any(build.decide(test, Guarding.ANY) for test in tests)


def _dot(indices: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    return sum(index * stride for index, stride in zip(indices, strides))


def _is_contiguous(a: Array) -> bool:
    pairs = zip(a.extents, a.window.strides, dense_strides(a.extents))
    return all(n == 1 or builder().equal(stride, dense) for n, stride, dense in pairs)


def _numbers(shape: Sequence[Expr]) -> tuple[Any, ...]:
    return tuple(number(n, int) for n in shape)


@handles(np.ravel)
def _ravel(a: Any, order: str = "C") -> Array:
    a = as_array(a)
    if order not in ("C", "F"):
        raise Unsupported(f"it flattens in the order {order!r}")
    a = a.T if order == "F" else a
    return reshape(a if _is_contiguous(a) else copied(a, order="C"), a.size)


@handles(np.squeeze)
def _squeeze(a: Any, axis: Any = None) -> Array:
    a, build = as_array(a), builder()
    chosen = range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)
    ones = [n for n in chosen if build.equal(a.extents[n], 1)]
    if not all(n in ones or (axis is None and build.assumes(a.extents[n] - 2)) for n in chosen):
        raise Unsupported("it squeezes an axis whose length may or may not be 1")
    return a[(*(0 if n in ones else slice(None) for n in range(a.ndim)), ...)]


@handles(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    m = as_array(m)
    chosen = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if n in chosen else 1) for n in range(m.ndim))]


@handles(np.diagonal)
def _diagonal(a: Any, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Array:
    a = np.moveaxis(as_array(a), (axis1, axis2), (-2, -1))
    build, shift = builder(), as_index(offset)
    row, column = build.larger(-shift, 0), build.larger(shift, 0)
    length = build.larger(build.smaller(a.extents[-2] - row, a.extents[-1] - column), 0)
    return a.viewed(
        (*a.extents[:-2], length),
        lambda at: [*at[:-1], at[-1] + row, at[-1] + column],
        is_writable=False,
    )


@handles(np.lib.stride_tricks.sliding_window_view)
def _windows(x: Any, window_shape: Any, axis: Any = None) -> Array:
    x, widths = as_array(x), as_shape(window_shape)
    along = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    shape = list(x.extents)
    for n, width in zip(along, widths, strict=True):
        fits = all_of(compare("less_equal", width, shape[n]), compare("greater_equal", width, 0))
        require_shapes(fits, "a window of shape {} doesn't fit in {}", widths, x.extents)
        shape[n] = shape[n] - width + 1

    def locate(at: Sequence[Expr]) -> list[Expr]:
        shifts = dict(zip(along, at[x.ndim :]))
        return [at[n] + shifts.get(n, 0) for n in range(x.ndim)]

    return x.viewed((*shape, *widths), locate, is_writable=False)


@handles(np.concatenate)
def _concatenate(arrays: Any, axis: Any = 0) -> Array:
    parts = [as_array(each) if axis is not None else _ravel(each) for each in arrays]
    rank = parts[0].ndim
    axis, shape = normalize_axis_index(axis or 0, rank), list(parts[0].extents)
    for part in parts:
        pairs = (pair for n, pair in enumerate(zip(shape, part.extents, strict=True)) if n != axis)
        message = "the shapes {} and {} can't be concatenated"
        agree = all_of(*(compare("equal", *pair) for pair in pairs))
        require_shapes(agree, message, parts[0].extents, part.extents)
    shape[axis] = sum(part.extents[axis] for part in parts)
    result, start = empty(shape, result_type(*parts), order_of(rank, *parts)), [0] * rank
    for part in parts:
        fill(_shifted(result, part.extents, tuple(start)), part.at)
        start[axis] += part.extents[axis]
    return result


def _shifted(array: Array, shape: Sequence[Expr], start: Sequence[Expr]) -> Array:
    return array.viewed(shape, lambda at: [index + by for index, by in zip(at, start)])


@handles(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Array:
    a = _ravel(a) if axis is None else as_array(a)
    axis = normalize_axis_index(axis or 0, a.ndim)
    if not is_number(repeats):
        counts = as_array(repeats)
        if counts.ndim != 1 or counts.dtype.kind != "i":
            raise Unsupported("it repeats elements by what is not a list of integers")
        counts = np.broadcast_to(counts, (a.shape[axis],))
        rows = loops.run(loops.repeated, np.moveaxis(a, axis, 0), counts)
        return copied(np.moveaxis(rows, 0, axis), order="C")
    count = _count(repeats)
    shape = [*a.extents[: axis + 1], count, *a.extents[axis + 1 :]]
    copies = tabulated(shape, a.dtype, lambda at: a.at([*at[: axis + 1], *at[axis + 2 :]]))
    shape[axis : axis + 2] = [shape[axis] * count]
    return reshape(copies, _numbers(shape))


def _count(value: Any) -> Expr:
    count = as_index(value)
    negative = raises(ValueError, "negative dimensions are not allowed")
    builder().require(compare("greater_equal", count, 0), negative)
    return count


@handles(np.tile)
def _tile(A: Any, reps: Any) -> Array:
    a = as_array(A)
    counts = [_count(n) for n in (reps if isinstance(reps, tuple | list) else [reps])]
    a = a[(*[None] * (len(counts) - a.ndim), ...)]
    pairs = list(zip([*[1] * (a.ndim - len(counts)), *counts], a.extents))
    copies = tabulated([n for pair in pairs for n in pair], a.dtype, lambda at: a.at(at[1::2]))
    return reshape(copies, _numbers([count * n for count, n in pairs]))


def _rotated(a: Array, axis: int, step: int, indices: Sequence[Expr]) -> Expr:
    place = apply("remainder", INDEX, indices[axis] - step, a.extents[axis])
    return a.at([*indices[:axis], place, *indices[axis + 1 :]])


@handles(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Array:
    a, build = as_array(a), builder()
    if axis is None:
        return reshape(_roll(_ravel(a), shift, 0), a.shape)
    shifts, axes = as_shape(shift), normalize_axis_tuple(axis, a.ndim, allow_duplicate=True)
    if len(shifts) != len(axes):
        if 1 not in (len(shifts), len(axes)):
            raise ValueError("shape mismatch")
        shifts, axes = shifts * len(axes), axes * len(shifts)
    for step, along in zip(shifts, axes):
        length = a.extents[along]
        if isinstance(step, int) and abs(step) < 1 << 62:
            # As an index, it fuses with its readers. A shift from data is two plain copies.
            element = partial(_rotated, a, along, step)
            a = tabulated(a.extents, a.dtype, element, order_of(a.ndim, a))
            continue
        if build.assumes(step, length - step) or build.assumes(-step, length + step):
            cut = length - step if build.assumes(step) else -step
        else:
            cut = apply("remainder", INDEX, -step, length)
        before, (cut,) = [slice(None)] * along, _numbers([cut])
        a = _concatenate([a[(*before, slice(cut, None))], a[(*before, slice(cut))]], along)
    return a
