"""Tracing one plan for many calls, whose integers and lengths differ: a growing cache, say."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from polyfuse.program.constants import Constant, is_constant
from polyfuse.runtime.symbols import Size, Symbols
from polyfuse.tracing.calls import CallArguments, is_scalar
from polyfuse.tracing.scalars import INDEX_TYPES
from polyfuse.tracing.state.guards import Guards
from polyfuse.tracing.views import View

_FEWEST_LAUNCHES = 3
_MOST_COMPARED = 4
_MOST_ATTEMPTS = 32


class SizeHistory:
    """Decides which calls of a function are traced with symbols."""

    def __init__(self) -> None:
        self._earlier: deque[dict[str, Any]] = deque(maxlen=_MOST_COMPARED)
        self._attempts = 0

    def note(self, guards: Guards, call: CallArguments, launches: int) -> None:
        """A trace has been made. One of a few launches is too quick to be worth avoiding."""
        if launches >= _FEWEST_LAUNCHES:
            pairs = zip(guards.leaves, call.leaves)
            self._earlier.append({x.label: y if is_scalar(y) else y.shape for x, y in pairs})

    def varying(self, guards: Guards, call: CallArguments) -> DynamicSizes | None:
        is_plain = all(type(array) in (np.ndarray, Constant) for array in call.given)
        if not self._earlier or not is_plain or self._attempts >= _MOST_ATTEMPTS:
            return None
        dynamic = DynamicSizes(guards, call, self._earlier)
        self._attempts += bool(dynamic.sizes)
        return dynamic if dynamic.sizes else None

    def discourage(self) -> None:
        """A trace with symbols failed, or needed their values after all."""
        self._attempts += _MOST_ATTEMPTS // 3


class DynamicSizes:
    """A symbol for each integer and length of a call that differs from an earlier call's.

    A 0, and a length of 1, stay as they are: they often have kernels of their own. The tape's
    arguments are the call's scalars, and then one length for each symbol of those.
    """

    def __init__(
        self, guards: Guards, call: CallArguments, earlier: Sequence[Mapping[str, Any]]
    ) -> None:
        self.symbols = Symbols()
        self.arguments = list(call.scalars)
        self.sizes: dict[int, Size] = {}
        """By their slots on the tape."""
        self.views: dict[int, View] = {}
        """Of the arrays whose shapes vary, by their positions."""
        self._axes: list[tuple[int, int]] = []
        self._lengths: dict[int, Size] = {}
        leaves = [(leaf.label, is_scalar(x)) for leaf, x in zip(guards.leaves, call.leaves)]
        scalars, arrays = ([name for name, x in leaves if x == kind] for kind in (True, False))
        for slot, (name, value) in enumerate(zip(scalars, call.scalars)):
            is_index = type(value) in INDEX_TYPES and value != 0
            if is_index and not all(np.array_equal(x.get(name, ()), value) for x in earlier):
                self.sizes[slot] = self.symbols.new(slot, int(value))
        for position, (name, array) in enumerate(zip(arrays, call.arrays)):
            shapes = [x[name] for x in earlier if np.shape(x.get(name, 0)) == (array.ndim,)]
            axes = [n for n, now in enumerate(array.shape) if any(x[n] != now > 1 for x in shapes)]
            if axes and array.size and min(array.strides) >= 0 and not is_constant(array):
                self.views[position] = self._view(array, axes)

    def _view(self, array: Any, axes: Sequence[int]) -> View:
        shape = list(array.shape)
        for axis in axes:
            if shape[axis] not in self._lengths:
                slot = len(self.arguments)
                self._lengths[shape[axis]] = self.sizes[slot] = self.symbols.new(slot, shape[axis])
                self.arguments.append(shape[axis])
                self._axes.append((len(self.views), axis))
            shape[axis] = self._lengths[shape[axis]]
        now = View.of(array.shape, [stride // array.itemsize for stride in array.strides])
        # An array that is not dense is most likely a slice of one that keeps its size.
        is_dense = now == View.dense(now.shape, now.order)
        return View.dense(shape, now.order) if is_dense else View.of(shape, now.strides)

    def reader(
        self, replay: Callable[[list[Any]], list[Any] | None], examples: Sequence[Any]
    ) -> Callable[..., list[Any] | None]:
        """From a call's scalars and varying arrays to the tape's values, and then its sizes.

        It gives None for a call that the plan doesn't hold for.
        """
        symbols, axes, count = self.symbols, self._axes, len(self.views)
        kinds = [_kind(examples[position]) for position in self.views]
        layouts = symbols.reader(
            tuple(
                (view.shape, tuple(stride * examples[n].itemsize for stride in view.strides))
                for n, view in self.views.items()
            )
        )

        def read(*leaves: Any) -> list[Any] | None:
            given, arrays = list(leaves[: len(leaves) - count]), leaves[len(leaves) - count :]
            if list(map(_kind, arrays)) != kinds:
                return None
            given += [arrays[number].shape[axis] for number, axis in axes]
            sizes = symbols.evaluate(given)
            if sizes is None or not all(map(_has_layout, arrays, layouts(sizes))):
                return None
            values = replay(given)
            return None if values is None else [*values, sizes]

        return read


def _kind(array: Any) -> tuple[Any, ...]:
    """NumPy calls a complex number aligned at half of what a device needs."""
    flags, is_complex = array.flags, array.dtype.kind == "c"
    misalignment = array.ctypes.data % array.itemsize if is_complex else not flags.aligned
    return type(array), array.dtype, array.ndim, flags.writeable, misalignment


def _has_layout(array: Any, layout: tuple[tuple[int, ...], tuple[int, ...]]) -> bool:
    shape, strides = layout
    if array.shape != shape:
        return False
    axes = zip(shape, strides, array.strides)
    return array.strides == strides or all(n == 1 or a == b for n, a, b in axes)
