"""The values of a kernel's sizes, from the shapes of the arrays in a call."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymbolic.primitives as p
from pymbolic.mapper.evaluator import EvaluationMapper

from polyfuse.errors import ArgumentError
from polyfuse.frontend.declarations import Required
from polyfuse.ir.expressions import Expr, free_names, linear_form
from polyfuse.ir.nest import Nest
from polyfuse.ir.type_tags import DefaultsTo, OpenShape

_UNBOUNDED = 1 << 64
_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "abs": abs}
_FOLDS: dict[type, Callable[..., Any]] = {p.Sum: sum, p.Product: math.prod, p.Min: min, p.Max: max}


class _Evaluator(EvaluationMapper):
    def map_constant(self, expr: Expr) -> Any:
        # NumPy's integers would wrap around.
        return expr.item() if isinstance(expr, np.generic) else expr

    def map_call(self, expr: Expr) -> Any:
        return _FUNCTIONS[expr.function.name](*map(self.rec, expr.parameters))


def evaluate(expr: Expr, sizes: Mapping[str, int]) -> int:
    """The value of an integer expression or a condition."""
    if type(expr) is int:
        return expr
    if type(expr) is p.Variable:
        return sizes[expr.name]
    # A host loop evaluates these for each launch, and the mapper takes five times as long.
    if fold := _FOLDS.get(type(expr)):
        return fold([evaluate(child, sizes) for child in expr.children])
    if type(expr) is p.FloorDiv:
        return evaluate(expr.numerator, sizes) // evaluate(expr.denominator, sizes)
    return _Evaluator({name: int(sizes[name]) for name in free_names(expr) & sizes.keys()})(expr)


def evaluate_shape(extents: Iterable[Expr], sizes: Mapping[str, int]) -> tuple[int, ...]:
    """A negative extent, such as n - 1 at n = 0, is an empty axis."""
    return tuple(max(evaluate(extent, sizes), 0) for extent in extents)


def describe(sizes: Mapping[str, int], names: Iterable[str] | None = None) -> str:
    return ", ".join(f"{name}={sizes[name]}" for name in sorted(sizes if names is None else names))


def solve_sizes(
    nest: Nest, shapes: Mapping[str, Sequence[int]], given_scalars: Mapping[str, Any]
) -> dict[str, int]:
    """The value of each of the nest's sizes. Scalars that are not sizes are ignored."""
    extents = {name: nest.arrays[name].shape for name in shapes}
    return solve(nest.sizes, extents, shapes, given_scalars, default_sizes(nest.kernel))


def default_sizes(kernel: Any) -> dict[str, Expr]:
    """What a loopy kernel's sizes are if nothing else determines them, or `Required`.

    An array that may be longer than its shape has `OpenShape`.
    """
    defaults = {a.name: tag.value for a in kernel.args for tag in a.tags_of_type(DefaultsTo)}
    return defaults | {
        a.name: tag for a in kernel.args for tag in a.tags if isinstance(tag, Required | OpenShape)
    }


@dataclass(frozen=True)
class _Axis:
    array: str
    extent: Expr
    length: int
    names: frozenset[str]


def solve(
    names: Collection[str],
    extents: Mapping[str, Any],
    shapes: Mapping[str, Sequence[int]],
    given_scalars: Mapping[str, Any],
    defaults: Mapping[str, Expr] | None = None,
) -> dict[str, int]:
    """Values of `names` at which each array's `extents` are exactly its entry in `shapes`."""
    longer = [n for n in shapes if isinstance((defaults or {}).get(n), OpenShape) and extents[n]]
    try:
        return _solve(names, extents, shapes, given_scalars, defaults)
    except ArgumentError as error:
        if not longer:
            raise
        rest = {**extents, **{name: (None, *extents[name][1:]) for name in longer}}
        sizes = _solve(names, rest, shapes, given_scalars, defaults)
        if any(shapes[name][0] < evaluate(extents[name][0], sizes) for name in longer):
            raise error from None
        return sizes


def _solve(
    names: Collection[str],
    extents: Mapping[str, Any],
    shapes: Mapping[str, Sequence[int]],
    given_scalars: Mapping[str, Any],
    defaults: Mapping[str, Expr] | None,
) -> dict[str, int]:
    sizes = {name: as_size(name, given_scalars[name]) for name in names if name in given_scalars}
    origins = dict.fromkeys(sizes, "as given")
    _require_given({name: (defaults or {}).get(name) for name in names if name not in sizes})
    axes = [axis for array, shape in shapes.items() for axis in _axes(array, extents[array], shape)]
    while True:
        while found := _next_size(axes, sizes) or _joint_size(axes, sizes):
            name, sizes[name], array = found
            origins[name] = f"from {array!r}"
        unset = (pair for pair in (defaults or {}).items() if pair[0] in set(names) - sizes.keys())
        default = next((pair for pair in unset if free_names(pair[1]) <= sizes.keys()), None)
        if default is None:
            break
        sizes[default[0]], origins[default[0]] = evaluate(default[1], sizes), "by default"

    for axis in axes:
        if axis.names <= sizes.keys() and max(evaluate(axis.extent, sizes), 0) != axis.length:
            known = ", ".join(
                f"{name}={sizes[name]} {origins[name]}" for name in sorted(axis.names)
            )
            raise ArgumentError(
                f"{axis.array!r} has shape {tuple(shapes[axis.array])}, but the kernel needs "
                f"{_spell(extents[axis.array])}{f', with {known}' if known else ''}."
            )
    if missing := sorted(set(names) - sizes.keys()):
        raise ArgumentError(
            f"The shapes of the arrays don't determine {' or '.join(map(repr, missing))}. "
            f"Pass {', '.join(f'{name}=...' for name in missing)}."
        )
    return sizes


def _require_given(defaults: Mapping[str, Any]) -> None:
    for name in sorted(name for name in defaults if isinstance(defaults[name], Required)):
        hint = "".join(f" Did the kernel mean {near!r}?" for near in defaults[name].near_names)
        raise ArgumentError(
            f"The argument {name!r} is missing. It is neither an iname nor a size in the domain, "
            f"so no shape determines it. Pass it by name.{hint}"
        )


def as_size(name: str, value: Any) -> int:
    number = value[()] if isinstance(value, np.ndarray) else value
    if not isinstance(number, int | np.integer | np.bool_):
        raise ArgumentError(f"{name!r} must be an integer, not {value!r}.")
    return int(number)


def _spell(extents: Sequence[Expr]) -> str:
    return f"({', '.join(map(str, extents))}{',' * (len(extents) == 1)})"


def _axes(array: str, extents: Any, shape: Sequence[int]) -> list[_Axis]:
    if not isinstance(extents, tuple):
        return []
    if len(extents) != len(shape):
        raise ArgumentError(
            f"{array!r} has shape {tuple(shape)}, but the kernel needs {len(extents)} "
            f"{'axis' if len(extents) == 1 else 'axes'}: {_spell(extents)}."
        )
    return [
        _Axis(array, extent, int(length), frozenset(free_names(extent)))
        for extent, length in zip(extents, shape)
        if extent is not None
    ]


def _next_size(axes: Sequence[_Axis], sizes: Mapping[str, int]) -> tuple[str, int, str] | None:
    """A size that the known ones determine, its value, and the array that shows it."""
    fitting: dict[str, tuple[int, int]] = {}
    at_empty_axes, at_floors = [], []
    # Linear extents are the quickest to solve, and give the plainest errors.
    for axis in sorted(axes, key=lambda axis: linear_form(axis.extent) is None):
        unknown = axis.names - sizes.keys()
        if len(unknown) != 1:
            continue
        (name,) = unknown
        first, last = _solutions(axis, name, sizes)
        low, high = fitting.get(name, (first, last))
        low, high = fitting[name] = max(low, first), min(high, last)
        if low >= high:
            # If nothing fits, any value will do: the caller finds the axis that differs.
            return name, low, axis.array
        if axis.length == 0 and (last <= 0 or linear_form(axis.extent) is not None):
            at_empty_axes.append((name, axis.array))
        elif _is_at_floor(axis, name, last):
            at_floors.append((name, axis.array))
    # An empty axis only bounds its size. Take the value at which the axis just becomes empty.
    # Likewise, `max(n, 1)` at length 1 means the `n` that covers the whole axis.
    for name, array in at_empty_axes + at_floors:
        low, high = fitting[name]
        return name, high if high < _UNBOUNDED else low, array
    return None


def _joint_size(axes: Sequence[_Axis], sizes: Mapping[str, int]) -> tuple[str, int, str] | None:
    """A size that several linear extents determine together, by Gauss-Jordan elimination."""
    rows: list[tuple[dict[str, int], str]] = []
    for axis in axes:
        unknown, form = axis.names - sizes.keys(), linear_form(axis.extent)
        if unknown and form is not None and axis.length:
            rest = evaluate(axis.extent, {**sizes, **dict.fromkeys(unknown, 0)}) - axis.length
            rows.append(({name: form.get(name, 0) for name in unknown} | {"": rest}, axis.array))
    for pivot, _ in rows:
        name = min((name for name in pivot if name and pivot[name]), default=None)
        for row, _ in rows:
            if name and row is not pivot and (factor := row.get(name)):
                for key in row.keys() | pivot.keys():
                    row[key] = row.get(key, 0) * pivot[name] - pivot.get(key, 0) * factor
    for row, array in rows:
        if len(left := [name for name in row if name and row[name]]) == 1:
            return left[0], -row[""] // row[left[0]], array
    return None


def _is_at_floor(axis: _Axis, name: str, last: int) -> bool:
    """Whether the extent is flat up to `last` and then grows at each step, as `max(n, 1)` does."""
    if last >= _UNBOUNDED or axis.names != {name}:
        return False
    at_zero, *lengths = (evaluate(axis.extent, {name: n}) for n in (0, last, last + 1, last + 2))
    return at_zero == lengths[0] < lengths[1] < lengths[2]


def _solutions(axis: _Axis, name: str, sizes: Mapping[str, int]) -> tuple[int, int]:
    """The first and last value of `name` that give the axis its length."""
    form = linear_form(axis.extent)
    if form is not None and name in form:
        weight = form[name]
        rest = axis.length - evaluate(axis.extent, {**sizes, name: 0})
        if axis.length:
            return rest // weight, rest // weight
        return (-_UNBOUNDED, rest // weight) if weight > 0 else (-(-rest // weight), _UNBOUNDED)

    def length_at(value: int) -> int:
        return max(evaluate(axis.extent, {**sizes, name: value}), 0)

    # Extents are monotone in each size. One that isn't fails the caller's check, or is not solved.
    sign = 1 if length_at(_UNBOUNDED) >= length_at(0) else -1
    first = _first(lambda value: sign * length_at(value) >= sign * axis.length)
    return first, _first(lambda value: sign * length_at(value) > sign * axis.length) - 1


def _first(holds: Callable[[int], bool]) -> int:
    """The least natural number at which a monotone condition holds."""
    low, high = 0, 1
    while high <= _UNBOUNDED and not holds(high):
        low, high = high, 4 * high
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle + 1, high)
    return low
