"""Where an array's elements lie in a flat space, counted in elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from polyfuse.runtime.layouts import overlap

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
            "data": (_ORIGIN + self.offset, False),
            "shape": self.shape,
            "strides": self.strides,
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
        return overlap(self._at_made_up_address("|u1"), other._at_made_up_address("|u1"))

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements in C order under another shape, if strides can express that."""
        runs: list[list[int]] = []
        for length, stride in zip(self.shape, self.strides):
            if runs and runs[-1][1] == length * stride:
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
            if runs[0][0] == 1:
                del runs[0]
        return View.of(shape, strides, self.offset)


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
