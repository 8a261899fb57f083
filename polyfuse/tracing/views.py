"""Where an array's elements lie in a flat space, counted in elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from polyfuse.runtime.device_arrays import DeviceArray, view_of
from polyfuse.runtime.layouts import Placement, overlap, spanned_memory
from polyfuse.runtime.symbols import Size, are_equal, has_symbols, traced_value

Shape: TypeAlias = tuple[int, ...]

# Stand-ins need an address, and NumPy refuses 0.
_ORIGIN = 1 << 20


class View(NamedTuple):
    """The stride of an axis of length 1 is 0, so that equal views compare equal."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def of(shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> View:
        if Size in map(type, shape):
            # So a length that is symbolic is always above 1.
            shape = [length if length > 1 else int(length) for length in shape]
        if 0 in shape:
            return View(tuple(shape), (0,) * len(shape))
        return View(tuple(shape), tuple(s * (n > 1) for n, s in zip(shape, strides)), offset)

    @staticmethod
    def dense(shape: Sequence[int], order: Sequence[int] | None = None) -> View:
        """`order` lists the axes from the slowest to the fastest."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis], step = step, step * shape[axis]
        return View.of(shape, strides)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> list[int]:
        """The axes from the slowest to the fastest."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    def _at_made_up_address(self, typestr: str) -> Any:
        interface = {
            "version": 3,
            "data": (_ORIGIN + int(self.offset), False),
            "shape": tuple(map(int, self.shape)),
            "strides": tuple(map(int, self.strides)),
            "typestr": typestr,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def stand_in(self) -> Any:
        """A NumPy array with these strides, whose elements take no bytes.

        NumPy's own indexing and reshaping work on it, with their own errors, and touch no memory.
        """
        return self._at_made_up_address("|V0")

    @staticmethod
    def of_stand_in(array: Any) -> View:
        return View.of(array.shape, array.strides, array.__array_interface__["data"][0] - _ORIGIN)

    def overlaps(self, other: View) -> bool:
        """It errs towards yes."""
        if has_symbols(self, other):
            return not _are_apart(self, other)
        return overlap(self._at_made_up_address("|u1"), other._at_made_up_address("|u1"))

    def indexed(self, key: Sequence[Any]) -> View:
        """NumPy's basic indexing, with a key that has one ellipsis."""
        if not has_symbols(self, key):
            return View.of_stand_in(self.stand_in()[tuple(key)])
        missing, dots = len(self.shape) + 1 - sum(x is not None for x in key), key.index(...)
        if missing < 0:
            raise IndexError("too many indices for array")
        axes, kept, offset = zip(self.shape, self.strides), [], self.offset
        for part in (*key[:dots], *[slice(None)] * missing, *key[dots + 1 :]):
            length, stride = (1, 0) if part is None else next(axes)
            if part is None or type(part) is slice:
                start, count, step = _sliced(part or slice(None), length)
                kept.append((count, step * stride))
            elif not 0 <= (start := _from_start(part, length)) < length:
                raise IndexError(f"index {part} is out of bounds")
            offset += start * stride
        return View.of([count for count, _ in kept], [stride for _, stride in kept], offset)

    def reduced(self, axes: Collection[int]) -> View:
        """The layout of a reduction's result, in which these axes have length 1."""
        shape = [1 if axis in axes else length for axis, length in enumerate(self.shape)]
        return View.dense(shape, common_order(len(shape), [self]))

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements in C order under another shape, if strides can express that."""
        runs: list[list[int]] = []
        for length, stride in zip(self.shape, self.strides):
            if runs and are_equal(runs[-1][1], length * stride):
                runs[-1] = [runs[-1][0] * length, stride]
            elif length != 1:
                runs.append([length, stride])
        strides = []
        for length in shape:
            if length == 1 or not self.size:
                strides.append(0)
                continue
            if runs[0][0] % length:
                return None
            runs[0][0] //= length
            strides.append(runs[0][0] * runs[0][1])
            if are_equal(runs[0][0], 1):
                del runs[0]
        return View.of(shape, strides, self.offset)


def _from_start(index: Any, length: Any) -> Any:
    index = index if type(index) is Size else operator.index(index)
    return index + length if index < 0 else index


def _sliced(part: slice, length: Any) -> tuple[Any, Any, int]:
    """The first index, the count and the step."""
    step = 1 if part.step is None else operator.index(part.step)
    if step < 1:
        chosen = range(length)[part]
        return chosen.start, len(chosen), step
    ends = ((part.start, 0), (part.stop, length))
    start, stop = (x if n is None else min(max(_from_start(n, length), 0), length) for n, x in ends)
    return start, max(-((start - stop) // step), 0), step


def _are_apart(a: View, b: View) -> bool:
    """Whether one ends before the other starts: in all, or in each row of one of their strides."""
    strides = {stride for view in (a, b) for stride in view.strides if stride}
    for row in (None, *sorted(strides, key=traced_value, reverse=True)):
        first, last = sorted((_span(a, row), _span(b, row)), key=lambda x: traced_value(x[0]))
        gaps = [last[0] - first[1], *([] if row is None else [row - last[1]])]
        if all(traced_value(gap) > 0 for gap in gaps) and all(stride > 0 for stride in strides):
            return all(gap > 0 for gap in gaps)
    return False


def _span(view: View, row: Any) -> tuple[Any, Any]:
    """The first and last place in a row, or in all memory, if the view stays inside that."""
    axes = zip(view.shape, view.strides)
    reach = sum((n - 1) * stride for n, stride in axes if row is None or stride % row != 0)
    start = view.offset if row is None else view.offset % row
    return start, start + reach


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    if not has_symbols(shapes):
        return np.broadcast_shapes(*shapes)
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, length in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = length
            elif length != 1 and not are_equal(length, result[axis]):
                raise ValueError(f"the shapes {shapes} can't be broadcast together")
    return tuple(result)


def common_order(rank: int, views: Sequence[View]) -> list[int]:
    """The memory order that NumPy gives a result: its operands', or C's where they disagree."""
    rows = [(0,) * (rank - len(view.strides)) + view.strides for view in views]
    fastest_first: list[int] = []
    for axis in reversed(range(rank)):
        place = len(fastest_first)
        for position in reversed(range(place)):
            other = fastest_first[position]
            votes = [abs(row[axis]) < abs(row[other]) for row in rows if row[axis] and row[other]]
            if not all(votes):
                break
            if votes:
                place = position
        fastest_first.insert(place, axis)
    return fastest_first[::-1]


def view_into(array: Any, view: View) -> Any:
    """A view of the memory that an array lies in."""
    size, strides = array.dtype.itemsize, [stride * array.dtype.itemsize for stride in view.strides]
    if isinstance(array, DeviceArray):
        return view_of(array, view.shape, strides, view.offset * size)
    if not view.size:
        return np.empty(view.shape, array.dtype)
    memory = spanned_memory(np.atleast_1d(array), Placement.of(array).span)
    return np.ndarray(view.shape, array.dtype, memory, view.offset * size, strides)
