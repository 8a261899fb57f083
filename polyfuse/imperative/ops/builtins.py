"""Python's built-in functions, and the attributes of arrays and numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, ItemsView, Iterator, KeysView, Sequence, ValuesView
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from polyfuse.imperative.ir.expressions import INDEX, Expr, apply, compare, fits, interval_of
from polyfuse.imperative.ops import loops
from polyfuse.imperative.ops.indexing import sign_of, trip_count
from polyfuse.imperative.ops.shaping import reshape
from polyfuse.imperative.values.arrays import assign, copied
from polyfuse.imperative.values.builder import NeedsUnrolling, Unsupported, builder, raises
from polyfuse.imperative.values.kinds import beyond_native, chosen, for_each_kind, is_within, truth
from polyfuse.imperative.values.symbolic import (
    HANDLERS,
    PYTHON_KINDS,
    Array,
    Number,
    Symbolic,
    as_index,
    as_number,
    handles,
    is_number,
    number,
)
from polyfuse.tracing.operations import ARRAY_METHODS

MOST_UNROLLED = 64
_DICT_VIEWS: Any = KeysView | ValuesView | ItemsView


@dataclass(frozen=True)
class StaticIterator:
    """An iterator of known length, which may be used only on the spot."""

    length: int
    item: Callable[[int], Any]
    is_lazy: bool = True
    """Whether `item` gives an item as it is when asked for, which a loop that writes needs."""

    @staticmethod
    def of(value: Any) -> StaticIterator:
        if isinstance(value, StaticIterator):
            return value
        if items := as_items(value):
            return StaticIterator(items.static_length(), lambda n: items.item(items.start + n))
        length = len(listed(value))

        def item(n: int) -> Any:
            if len(value) != length:
                raise Unsupported("it changes the length of a list that it goes through")
            return value[n] if isinstance(value, tuple | list) else list(value)[n]

        return StaticIterator(length, item)

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, range(self.length))


@dataclass(frozen=True)
class Method:
    """A function of polyfuse's own, which takes symbolic values."""

    function: Callable[..., Any]


@dataclass(frozen=True)
class CountedItems:
    """A sequence that a loop can count through. `item` takes a counter from `start` to `stop`."""

    start: Expr
    stop: Expr
    item: Callable[[Expr], Any]
    is_iterator: bool = False

    @property
    def length(self) -> Expr:
        return builder().larger(self.stop - self.start, 0)

    def unrolled(self) -> list[Any]:
        return [self.item(self.start + n) for n in range(self.static_length())]

    def static_length(self) -> int:
        length = builder().static(self.length, "the number of items")
        if length > MOST_UNROLLED:
            raise NeedsUnrolling(f"it needs each of more than {MOST_UNROLLED} items by itself")
        return int(length)


def as_items(value: Any) -> CountedItems | None:
    """None for a container whose items are known one by one."""
    if isinstance(value, range):
        return _range(value.start, value.stop, value.step)
    if isinstance(value, Array):
        return CountedItems(0, value.extents[0], lambda n: value[number(n, int)])
    return value if isinstance(value, CountedItems) else None


def listed(value: Any) -> list[Any]:
    if items := as_items(value):
        return items.unrolled()
    if not isinstance(
        value, tuple | list | dict | str | set | frozenset | StaticIterator | _DICT_VIEWS
    ):
        raise Unsupported(f"it iterates over a {type(value).__name__}")
    return list(value)


@handles(range)
def _range(*args: Any) -> CountedItems:
    start, stop, step = map(as_index, (0, *args, 1) if len(args) == 1 else (*args, 1)[:3])
    if step == 1:
        return CountedItems(start, stop, lambda n: number(n, int))
    build, sign = builder(), sign_of(step, "range() arg 3 must not be zero")
    span = sign * (stop - start + step)
    if not fits(interval_of(span), INDEX):
        for each in (start, stop, step):
            half = apply("right_shift", INDEX, each, 30)
            build.require(is_within(half, np.dtype(np.int32)), beyond_native("a range is huge"))
    count = start - stop if step == -1 else trip_count(sign * start, sign * stop, sign * step)
    ends = [*interval_of(start), *interval_of(stop)]

    def item(n: Expr) -> Any:
        value = start + step * n
        is_narrow = fits(interval_of(value), INDEX)
        return number(value if is_narrow else build.let(value, "i", (min(ends), max(ends))), int)

    return CountedItems(0, count, item)


@handles(enumerate)
def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if (items := as_items(iterable)) is None:
        once, count = StaticIterator.of(iterable), HANDLERS[operator.index](start)
        return replace(once, item=lambda n: (count + n, once.item(n)))
    first = as_index(start) - items.start
    return replace(items, item=lambda n: (number(n + first, int), items.item(n)), is_iterator=True)


@handles(zip)
def _zip(*iterables: Any) -> Any:
    parts = [items for each in iterables if (items := as_items(each))]
    if len(parts) < len(iterables):
        return _zip_of_known_length(iterables)
    length = reduce(builder().smaller, (part.length for part in parts))
    return CountedItems(
        0, length, lambda n: tuple(part.item(part.start + n) for part in parts), True
    )


def _zip_of_known_length(iterables: Sequence[Any]) -> StaticIterator:
    parts = list(map(StaticIterator.of, iterables))
    length, is_lazy = min(map(len, parts)), all(part.is_lazy for part in parts)
    return StaticIterator(length, lambda n: tuple(part.item(n) for part in parts), is_lazy)


@handles(reversed)
def _reversed(sequence: Any) -> Any:
    if (items := as_items(sequence)) is None:
        once = StaticIterator.of(sequence)
        return replace(once, item=lambda n: once.item(once.length - 1 - n))
    return CountedItems(0, items.stop - items.start, lambda n: items.item(items.stop - 1 - n), True)


@handles(len)
def _len(value: Any) -> Any:
    items = as_items(value)
    return len(value) if items is None else number(items.length, int)


def _extreme(is_better: Callable[[Any, Any], Any], name: str, *args: Any) -> Any:
    def pick(best: Number, other: Number) -> Number:
        if best.kind is other.kind and best.dtype.kind in "iu":
            both = [each.expr for each in (best, other)]
            if all(getattr(each, "dtype", INDEX) == best.dtype for each in both):
                return Number(apply(name, best.dtype, *both), best.kind)
        return chosen(truth(is_better(other, best)), other, best)

    choose = partial(for_each_kind, pick)
    if len(args) == 1 and (items := as_items(args[0])):
        is_filled = compare("greater", items.stop, items.start)
        builder().require(is_filled, raises(ValueError, "the sequence is empty"))
        rest = replace(items, start=items.start + 1, is_iterator=False)
        return builder().call(_folded, Method(choose), items.item(items.start), rest)
    return reduce(choose, listed(args[0]) if len(args) == 1 else args)


def _folded(function: Any, result: Any, items: Any) -> Any:
    for item in items:
        result = function(result, item)
    return result


handles(max)(partial(_extreme, lambda a, b: a > b, "maximum"))
handles(min)(partial(_extreme, lambda a, b: a < b, "minimum"))
handles(tuple)(lambda iterable=(): tuple(listed(iterable)))
handles(list)(lambda iterable=(): listed(iterable))
handles(slice)(slice)
handles(math.prod)(lambda iterable: math.prod(listed(iterable)))


def _summed(items: Any, total: Any) -> Any:
    for item in items:
        total = total + item
    return total


@handles(sum)
def _sum(iterable: Any, start: Any = 0) -> Any:
    if (items := as_items(iterable)) is None:
        return sum(listed(iterable), start)
    return builder().call(_summed, replace(items, is_iterator=False), start)


def _of_truths(name: str, neutral: bool, iterable: Any) -> Any:
    if isinstance(iterable, Array) and iterable.ndim == 1:
        return HANDLERS[bool](getattr(np, name)(iterable))
    join = (lambda a, b: a & b) if neutral else (lambda a, b: a | b)
    return reduce(join, map(HANDLERS[bool], listed(iterable)), neutral)


handles(any)(partial(_of_truths, "any", False))
handles(all)(partial(_of_truths, "all", True))


def class_of(value: Any) -> type:
    if isinstance(value, Number):
        return value.kind
    if isinstance(value, CountedItems):
        raise Unsupported("it asks for the type of a range")
    return np.ndarray if isinstance(value, Array) else type(value)


def _sequence(args: Sequence[Any]) -> Any:
    return args[0] if len(args) == 1 else args or None


def _item(value: Any, *at: Any) -> Any:
    def unwrapped(each: Number) -> Number:
        return as_number(HANDLERS[type(each.dtype.type(0).item())](each))

    whole = reshape(value, ()) if not at else np.ravel(value) if len(at) == 1 else value
    return for_each_kind(unwrapped, whole[at])


def attribute(value: Symbolic, name: str) -> Any:
    found = _attribute(value, name)
    return Method(found) if callable(found) else found


def _attribute(value: Symbolic, name: str) -> Any:
    if name in ("real", "imag"):
        return HANDLERS[getattr(np, name)](value)
    is_pythons = isinstance(value, Number) and not set(value.kinds).isdisjoint(PYTHON_KINDS)
    if name == "conjugate" or (name == "conj" and not is_pythons):
        if is_pythons:
            return lambda: _conjugate(value)
        return lambda: value if value.dtype.kind != "c" else np.conj(value)  # type: ignore[attr-defined]
    if name == "bit_length" and getattr(value, "kinds", ()) == (int,):
        return lambda: loops.run(loops.bit_length, abs(value))
    if not is_pythons:
        if name in ARRAY_METHODS:
            return partial(HANDLERS[getattr(np, name)], value)
        if name in ("shape", "size", "ndim"):
            return HANDLERS[getattr(np, name)](value)
        if (found := _own_attributes(value).get(name)) is not None:
            return found()
    raise Unsupported(f"it uses the attribute {name!r} of an array or a number")


def _conjugate(value: Any) -> Any:
    def conjugate(each: Number) -> Number:
        is_complex = each.dtype.kind == "c"
        return Number(apply("conjugate", each.dtype, each.expr), each.kind) if is_complex else each

    return for_each_kind(conjugate, value)


def _own_attributes(value: Any) -> dict[str, Callable[[], Any]]:
    """What gives each."""
    shared = {
        "dtype": lambda: value.dtype,
        "itemsize": lambda: value.dtype.itemsize,
        "astype": lambda: partial(HANDLERS[np.ndarray.astype], value),
        "item": lambda: partial(_item, value),
    }
    if is_number(value):
        return shared | {"copy": lambda: lambda: value}
    return shared | {
        "T": lambda: value.T,
        "mT": lambda: np.matrix_transpose(value),
        "copy": lambda: lambda order="C": copied(value, order=order),
        "flatten": lambda: lambda order="C": copied(np.ravel(value, order)),
        "fill": lambda: lambda scalar: assign(value, as_number(scalar)),
        "reshape": lambda: lambda *shape, **options: reshape(value, _sequence(shape), **options),
        "transpose": lambda: lambda *axes: np.transpose(value, _sequence(axes)),
    }
