"""A call's arguments, sorted into arrays, scalars and the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from polyfuse.errors import ArgumentError
from polyfuse.program.constants import Constant, snapshot_of
from polyfuse.runtime.arguments import from_dlpack
from polyfuse.runtime.device_arrays import DeviceArray
from polyfuse.tracing.arrays import Tracer
from polyfuse.tracing.scalars import Scalar
from polyfuse.tracing.surroundings import is_plain_value

_NUMBERS = frozenset([int, float, complex])


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """The same nest of tuples, lists and dicts, with `function` applied to all else."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_leaves(function, item) for item in value])
    if kind is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return kind._make([map_leaves(function, item) for item in value])
    return function(value)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | DeviceArray) or hasattr(type(value), "__dlpack__")


def is_scalar(value: Any) -> bool:
    return type(value) in _NUMBERS or isinstance(value, np.number)


class Call:
    __slots__ = ("arrays", "copied", "given", "is_nested", "is_opaque", "key", "scalars")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.arrays: list[Any] = []
        self.given: dict[int, Any] = {}
        """The caller's own object, where `arrays` has something else in its place."""
        self.copied: dict[int, Any] = {}
        """The originals of those `arrays` that are copies."""
        self.scalars: list[Any] = []
        self.key: list[Any] = []
        """All that the function can see of the arguments, but for the values of the scalars."""
        self.is_opaque = False
        """An argument is an object that the key can't describe."""
        self.is_nested = False
        """The caller is being traced."""
        self._add(args)
        if kwargs:
            self._add([kwargs])

    def _add(self, values: Any) -> None:
        key = self.key
        for value in values:
            kind = type(value)
            if kind is Constant:
                self.given[len(self.arrays)] = value
                value, kind = np.asarray(value), np.ndarray
            if kind is np.ndarray:
                dtype = value.dtype
                key += (dtype, value.shape, value.strides, value.flags.num)
                if dtype.kind == "c":
                    key.append(value.ctypes.data % dtype.itemsize)
                if value.base is not None and snapshot_of(value):
                    key.append("constant")
                self.arrays.append(value)
            elif kind in _NUMBERS:
                # A tuple, because Python's `float` equals the dtype float64.
                key.append((kind,))
                self.scalars.append(value)
            else:
                self._add_other(value, kind)

    def _add_other(self, value: Any, kind: type) -> None:
        key = self.key
        if kind is Tracer or kind is Scalar:
            self.is_nested = True
        elif kind is dict:
            key.append((kind, *value))
            self._add(value.values())
        elif kind in (tuple, list) or (isinstance(value, tuple) and hasattr(kind, "_make")):
            key.append((kind, len(value)))
            self._add(value)
        elif is_scalar(value):
            key.append((kind,))
            self.scalars.append(value)
        elif isinstance(value, DeviceArray):
            key.append((kind, value.dtype, value.shape, value.strides, value.offset))
            key.append((value.context, value.queue))
            self.arrays.append(value)
        elif is_array(value):
            self.given[len(self.arrays)] = value
            self._add([_as_plain_array(value)])
        elif is_plain_value(value):
            key.append((kind, value, repr(value)))
        else:
            self.is_opaque = True

    def stand_ins(self, arrays: Iterator[Any], scalars: Iterator[Any]) -> Callable[[Any], Any]:
        """For `map_leaves`: it replaces the arguments in the order in which they were found."""
        return lambda x: next(arrays) if is_array(x) else next(scalars) if is_scalar(x) else x


def _as_plain_array(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return from_dlpack("a tensor", value)
    if not isinstance(value, np.memmap | Constant):
        raise ArgumentError(
            f"An argument is a {type(value).__name__}, whose operators may differ from an "
            "ndarray's. Pass np.asarray(...) of it."
        )
    return np.asarray(value)
