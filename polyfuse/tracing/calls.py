"""The leaves of a call, sorted into arrays and scalars."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from polyfuse.errors import ArgumentError
from polyfuse.ir.dtypes import Bfloat16, is_supported
from polyfuse.program.calling import array_key
from polyfuse.program.constants import Constant
from polyfuse.runtime.arguments import from_dlpack, offers_memory
from polyfuse.runtime.device_arrays import DeviceArray
from polyfuse.runtime.tensors import is_tensor, tracks_gradient
from polyfuse.tracing.scalars import is_traced
from polyfuse.tracing.state.sharing import original_of
from polyfuse.tracing.tensors import default_float

_NUMBERS = frozenset([int, float, complex])


def is_array(value: Any) -> bool:
    kind = type(value)
    is_foreign = hasattr(kind, "__dlpack__") or hasattr(kind, "__cuda_array_interface__")
    return is_foreign or issubclass(kind, DeviceArray) or is_traced(kind)


def is_scalar(value: Any) -> bool:
    kind = type(value)
    return kind in _NUMBERS or (
        issubclass(kind, np.number | Bfloat16) and kind is not np.timedelta64
    )


def is_usable(array: Any) -> bool:
    """Whether a tracer can stand for an array that the function merely has within reach."""
    if type(array) not in (np.ndarray, Constant, np.memmap) and not isinstance(array, DeviceArray):
        # For a tensor that is not an argument, Python runs the call, and gives it its gradient.
        if not offers_memory(array) or tracks_gradient(array):
            return False
        try:
            array = from_dlpack("a tensor", array)
        except ArgumentError:
            return False
    return is_supported(array.dtype)


class CallArguments:
    def __init__(
        self, leaves: Sequence[Any], registers: list[Any], compares_identity: bool
    ) -> None:
        self.leaves, self.registers = leaves, registers
        """All the values that the call reaches, as its guards number them."""
        self.is_miss = False
        self.arrays: list[Any] = []
        self.given: list[Any] = []
        """The caller's own object for each of `arrays`."""
        self.copied: dict[int, Any] = {}
        """The originals of those `arrays` that are copies."""
        self.scalars: list[Any] = []
        self.key: list[Any] = []
        """All that the function can see of the arrays. Guards have checked the leaves' types."""
        for value in leaves:
            kind = type(value)
            if kind is np.ndarray or not (kind in _NUMBERS or is_scalar(value)):
                self.given.append(value)
                self._add(value)
            else:
                self.scalars.append(value)
        self.twins: tuple[int, ...] = ()
        """For each array, the first that is the same object, if the function can tell."""
        if compares_identity:
            first: dict[int, int] = {}
            self.twins = tuple(first.setdefault(id(x), n) for n, x in enumerate(self.given))

    def _add(self, value: Any) -> None:
        if type(value) is np.ndarray or isinstance(value, DeviceArray):
            self.key += array_key(value)
            self.arrays.append(value)
        else:
            self.key += [_tensor_key(value)] if is_tensor(value) else []
            self._add(_as_plain_array(value))

    def use_copies(self, copies: dict[int, Any]) -> None:
        """Put copies in the place of the arrays with these ids."""
        self.copied = {n: x for n, x in enumerate(self.arrays) if id(x) in copies} | self.copied
        arrays, self.arrays, self.key = self.arrays, [], []
        self.key += map(_tensor_key, filter(is_tensor, self.given))
        for array in arrays:
            self._add(copies.get(id(array), array))


def _tensor_key(tensor: Any) -> tuple[Any, ...]:
    return default_float(), tracks_gradient(tensor)


def _as_plain_array(value: Any) -> Any:
    if is_traced(type(value)):
        return original_of(value)
    if not isinstance(value, np.ndarray):
        return from_dlpack("argument", value)
    if not isinstance(value, np.memmap | Constant):
        raise ArgumentError(
            f"An argument is a {type(value).__name__}, whose operators may differ from an "
            "ndarray's. Pass np.asarray(...) of it."
        )
    return np.asarray(value)
