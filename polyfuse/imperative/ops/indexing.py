"""Subscripts: slices as views, gathers and scatters, and masks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from polyfuse.imperative.ir.expressions import (
    BOOL,
    INDEX,
    Expr,
    Reduce,
    all_of,
    apply,
    cast,
    compare,
    interval_of,
    is_an_index,
    is_inside,
    limits,
    where,
    wrapped,
)
from polyfuse.imperative.ir.facts import Guarding
from polyfuse.imperative.ir.statements import ArrayStore
from polyfuse.imperative.ops import loops
from polyfuse.imperative.values.arrays import (
    as_array,
    assign,
    begin_writing,
    broadcast,
    common_shape,
    copied,
    fill,
    source_for,
    tabulated,
)
from polyfuse.imperative.values.builder import Unsupported, builder, raises
from polyfuse.imperative.values.kinds import settled
from polyfuse.imperative.values.symbolic import (
    Array,
    Number,
    Shape,
    as_index,
    as_number,
    handles,
    is_number,
    number,
)


class Selection(NamedTuple):
    """The note on an array that holds `source[mask]`."""

    source: Array
    mask: Array


class _Subscript(NamedTuple):
    shape: Shape
    locate: Callable[[Sequence[Expr]], Sequence[Expr]]
    is_view: bool
    is_element: bool


def _out_of_bounds(axis: int) -> Any:
    return raises(IndexError, f"index {{}} is out of bounds for axis {axis} with size {{}}")


def position(index: Expr, extent: Expr, axis: int) -> Expr:
    """An index, counted from the start and known to be in range."""
    build = builder()
    if build.is_trusted and not isinstance(index, int):
        return index
    if (is_negative := build.decide(compare("less", index, 0), Guarding.ANY)) is None:
        at: Expr = build.shared(wrapped(index, extent), "at", limits(INDEX))
    else:
        at = index + extent if is_negative else index
    build.require(is_inside(at, extent), _out_of_bounds(axis), index, extent)
    return at


def trip_count(start: Expr, stop: Expr, step: Expr) -> Expr:
    """The length of a range. The step is positive."""
    span = builder().larger(stop - start, 0)
    return span if step == 1 else apply("floor_divide", INDEX, span + step - 1, step)


def sign_of(step: Expr, message: str) -> Expr:
    build, test = builder(), compare("less", step, 0)
    is_negative = build.decide(test, Guarding.ANY)
    build.require(compare("not_equal", step, 0), raises(ValueError, message))
    if is_negative is None:
        return build.shared(where(test, -1, 1), "sign", (-1, 1))
    return -1 if is_negative else 1


def _sliced(part: slice, extent: Expr) -> tuple[Expr, Expr, Expr]:
    """The first index, the step and the length."""
    build, step = builder(), 1 if part.step is None else as_index(part.step)
    if isinstance(sign := sign_of(step, "slice step cannot be zero"), int):
        start, stop = _ends(part, extent, sign)
    else:
        both = zip(_ends(part, extent, 1), _ends(part, extent, -1))
        ends = (where(compare("greater", sign, 0), *pair) for pair in both)
        start, stop = (build.shared(x, "bound", (-1, interval_of(extent)[1])) for x in ends)
    return start, step, trip_count(sign * start, sign * stop, sign * step)


def _ends(part: slice, extent: Expr, sign: int) -> tuple[Expr, Expr]:
    build, (low, high) = builder(), (0, extent) if sign > 0 else (-1, extent - 1)

    def clamped(bound: Any, default: Expr) -> Expr:
        if bound is None:
            return default
        index = as_index(bound)
        is_negative = build.decide(compare("less", index, 0), Guarding.ANY)
        if is_negative is not None:
            return build.larger(index + extent, low) if is_negative else build.smaller(index, high)
        # Equal bounds from data must give equal lengths, as in `a[i:j] @ b[i:j]`.
        own = build.canonical(extent)
        behind, ahead = build.larger(index + own, low), build.smaller(index, own + low)
        value = where(compare("less", index, 0), behind, ahead)
        return build.shared(value, "bound", (low, interval_of(high)[1]))

    first, last = (low, high)[::sign]
    return clamped(part.start, first), clamped(part.stop, last)


def _is_mask(part: Any) -> bool:
    return isinstance(part, Array) and part.dtype == BOOL


def _parts(array: Array, key: Any) -> list[Any]:
    """One for each axis and each new axis, and perhaps the dots. Masks become index arrays."""
    given: list[Any] = [
        as_array(part) if isinstance(part, list | tuple | range) else part
        for part in (key if isinstance(key, tuple) else (key,))
    ]
    for part in given:
        if (is_number(part) and {bool, np.bool_} & {*as_number(part).kinds}) or (
            _is_mask(part) and not part.ndim
        ):
            raise Unsupported("it indexes with a bool")
    used = sum(x.ndim if _is_mask(x) else 1 for x in given if x is not None and x is not ...)
    if used > array.ndim or sum(part is ... for part in given) > 1:
        raise Unsupported("it has too many indices")
    parts: list[Any] = []
    given += [...] * (not any(part is ... for part in given))
    for part in given:
        if _is_mask(part):
            axis = sum(x is not None and x is not ... for x in parts)
            _require_mask(array.extents[axis : axis + part.ndim], part)
            parts += np.nonzero(part)
        else:
            parts += [..., *[slice(None)] * (array.ndim - used)] if part is ... else [part]
    return parts


def _require_mask(shape: Shape, mask: Array) -> None:
    failure = raises(IndexError, "boolean index did not match indexed array")
    agree = (compare("equal", a, b) for a, b in zip(shape, mask.extents))
    builder().require(all_of(*agree), failure)


def _checked(indices: Array, shape: Shape, extent: Expr, axis: int) -> Callable[[Any], Expr]:
    """All of them are checked before any is used."""
    if indices.dtype.kind not in "iu":
        raise Unsupported("it indexes with an array that doesn't hold integers")
    build = builder()
    # The copy can't be changed by the assignment that it indexes.
    own = broadcast(copied(indices), shape)
    if not build.is_trusted:
        axes = build.axes(shape)
        index = cast(own.at([axis.counter for axis in axes]), INDEX)
        is_wrong = apply("invert", BOOL, is_an_index(index, extent))
        wrong = build.let(Reduce("bitwise_or", axes, is_wrong))
        message = f"an index is out of bounds for axis {axis} with size {{}}"
        build.require(apply("invert", BOOL, wrong), raises(IndexError, message), extent)
    return lambda at: wrapped(cast(own.at(at), INDEX), extent)


def _subscript(array: Array, key: Any) -> _Subscript:
    parts = _parts(array, key)
    arrays = [part for part in parts if isinstance(part, Array) and part.ndim]
    gathered = common_shape([part.extents for part in arrays] or [()])
    is_index = [not (x is None or x is ... or isinstance(x, slice)) for x in parts]
    places = [n for n, found in enumerate(is_index) if found and arrays]
    # The axes of the index arrays come first, unless those stand side by side.
    first = places[0] if places and places[-1] - places[0] < len(places) else 0
    shape: list[Expr] = []
    start = 0
    indices: list[Callable[[Sequence[Expr]], Expr]] = []

    def from_array(element: Callable[[Any], Expr], at: Sequence[Expr]) -> Expr:
        return element(at[start : start + len(gathered)])

    for n, part in enumerate(parts):
        if n == first:
            start = len(shape)
            shape += gathered
        if part is None or part is ...:
            shape += [1] * (part is None)
            continue
        axis = len(indices)
        extent = array.extents[axis]
        if isinstance(part, slice):
            begin, step, length = _sliced(part, extent)
            indices.append(_along(len(shape), begin, step))
            shape.append(length)
        elif isinstance(part, Array) and part.ndim:
            element = _checked(part, gathered, extent, axis)
            indices.append(partial(from_array, element))
        else:
            indices.append(_along(None, position(as_index(part), extent, axis), 0))
    has_dots = any(x is ... for x in (key if isinstance(key, tuple) else (key,)))
    is_view = not any(isinstance(part, Array) for part in parts)
    return _Subscript(
        tuple(shape), lambda at: [f(at) for f in indices], is_view, not shape and not has_dots
    )


def _along(axis: int | None, start: Expr, step: Expr) -> Callable[[Sequence[Expr]], Expr]:
    return lambda at: start if axis is None else start + step * at[axis]


def _is_whole_mask(array: Array, key: Any) -> bool:
    return _is_mask(key) and key.ndim == array.ndim > 0


def _select(array: Array, mask: Array) -> Array:
    _require_mask(array.extents, mask)
    build, source = builder(), copied(array)
    # Selections by one mask have the same length, and the proofs must see that.
    key = ("count", mask.identity, build.epoch)
    if key not in build.memo:
        axes = build.axes(mask.extents)
        count = Reduce("add", axes, cast(mask.at([axis.counter for axis in axes]), INDEX))
        build.memo[key] = build.let(count, "count", (0, interval_of(as_index(mask.size))[1]))
    epoch, count = build.epoch, number(build.memo[key], int)
    result = loops.run(loops.packed, np.ravel(source), np.ravel(copied(mask, order="C")), count)
    # It wrote only to new arrays.
    result.epoch = build.epoch = epoch
    result.notes["selection"] = Selection(source, mask)
    return result


@handles(np.ndarray.__getitem__)
def _get(array: Any, key: Any) -> Any:
    array = as_array(array)
    if _is_whole_mask(array, key):
        return _select(array, key)
    subscript = _subscript(array, key)
    view = array.viewed(subscript.shape, subscript.locate)
    if subscript.is_element:
        return settled(Number(view.at(()), array.dtype.type))
    return view if subscript.is_view else tabulated(view.extents, view.dtype, view.at)


@handles(np.ndarray.__setitem__)
def _set(array: Array, key: Any, value: Any) -> None:
    if _is_whole_mask(array, key) and _assign_masked(array, key, value):
        return
    subscript = _subscript(array, key)
    if subscript.is_element and not is_number(value) and np.ndim(value):
        raise Unsupported("it assigns a sequence to an element")
    if subscript.is_view:
        return assign(array.viewed(subscript.shape, subscript.locate), value)
    element = source_for(value, subscript.shape, array.dtype)
    _scatter(array, subscript, lambda old, at: element(at))


def _assign_masked(array: Array, mask: Array, value: Any) -> bool:
    """Without packing, if the value is a number or was selected by the same mask."""
    selection = value.noted("selection") if isinstance(value, Array) else None
    if not is_number(value) and not (selection and selection.mask.identity == mask.identity):
        return False
    _require_mask(array.extents, mask)
    element = source_for(selection.source if selection else value, array.extents, array.dtype)
    new = tabulated(
        array.extents, array.dtype, lambda i: where(mask.at(i), element(i), array.at(i))
    )
    begin_writing(array)
    fill(array, new.at)
    return True


def _scatter(array: Array, subscript: _Subscript, value: Callable[..., Expr]) -> None:
    """In order, since an index may come twice. `value` gets the old element and the position."""
    build = builder()
    begin_writing(array)
    with ExitStack() as stack:
        at = [stack.enter_context(build.loop(extent)) for extent in subscript.shape]
        element = array.at(subscript.locate(at))
        build.emit(ArrayStore(element, cast(value(element, at), array.dtype)))


@handles((np.ufunc, "at"))
def _at(ufunc: Any, array: Array, key: Any, values: Any) -> None:
    name, values = ufunc.__name__, as_array(values)
    if name not in ("add", "subtract", "multiply", "maximum", "minimum") or array.dtype == BOOL:
        raise Unsupported(f"it calls numpy.{name}.at")
    dtype, subscript = np.result_type(array.dtype, values.dtype), _subscript(array, key)
    term = source_for(values, subscript.shape, dtype)
    _scatter(array, subscript, lambda old, at: apply(name, dtype, cast(old, dtype), term(at)))
