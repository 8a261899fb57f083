"""Arrays that can't change, so that what is derived from them may be kept."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from polyfuse.errors import ArgumentError
from polyfuse.ir.dtypes import kind_of
from polyfuse.runtime.arguments import Argument, as_array
from polyfuse.runtime.layouts import is_addressable
from polyfuse.runtime.memory import Array

# Ever new views of one constant, such as w[:n] for a growing n, must not fill the memory.
_MOST_COPIES = 8
_LEAST_ROOM = 1 << 20
_KEY_BYTES = 512


class Snapshot:
    """The owner of a constant's memory, and of its packed copies, which die with it.

    NumPy gets the memory through a read-only array interface, and so refuses to make any view of
    it writable.
    """

    def __init__(self, memory: Array) -> None:
        self._memory = memory
        interface = memory.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], True)}
        self._derived: dict[Any, tuple[Any, int]] = {}
        self._room = max(_MOST_COPIES * memory.nbytes, _LEAST_ROOM)
        self._lock = threading.Lock()

    def derived(self, key: Any, size: int, make: Callable[[], Any]) -> Any:
        """The result of `make`, which takes `size` bytes. It is kept while there is room."""
        if found := self._derived.get(key):
            return found[0]
        with self._lock:
            if key not in self._derived:
                self._derived[key] = make(), size
                self._room -= size
            while self._room < 0 and (oldest := next(iter(self._derived))) != key:
                self._room += self._derived.pop(oldest)[1]
            return self._derived[key][0]


class Constant(np.ndarray):
    """It differs from a plain array only where being read-only would be ignored."""

    def __dlpack__(self, **options: Any) -> Any:
        # PyTorch has no read-only tensors, so it gets a copy.
        shares = snapshot_of(self) is None or options.get("copy") is False
        return (np.asarray(self) if shares else np.array(self)).__dlpack__(**options)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "at" and snapshot_of(inputs[0]):
            raise ValueError("assignment destination is read-only")
        plain = {name: _plain(value) for name, value in options.items()}
        return getattr(ufunc, method)(*_plain(inputs), **plain)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array, (np.asarray(self),)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _plain(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_plain, value))
    return np.asarray(value) if type(value) is Constant else value


def snapshot_of(value: Any) -> Snapshot | None:
    """The owner of a constant, or of the constant that an array is a view of."""
    while isinstance(value, np.ndarray):
        value = value.base
    return value if type(value) is Snapshot else None


def is_constant(value: Any) -> bool:
    return snapshot_of(value) is not None


def extremes_of(indices: Array) -> tuple[int, int]:
    """The least and the greatest element, with 0. Those of a constant are found once."""

    def find() -> tuple[int, int]:
        return int(indices.min(initial=0)), int(indices.max(initial=0))

    key = ("extremes", indices.ctypes.data, indices.dtype, indices.shape, indices.strides)
    return snapshot.derived(key, _KEY_BYTES, find) if (snapshot := snapshot_of(indices)) else find()


def constant(array: Any) -> Array:
    """A read-only copy of an array, which programs and jitted functions pack only once.

    The result is a NumPy array, and its views are constant too. Later writes to the
    original don't reach it: to change a weight, make a new constant.

    >>> w = constant([1.0, 2.0])
    >>> w[0] = 5
    Traceback (most recent call last):
    ValueError: assignment destination is read-only
    """
    if type(array) in (Constant, np.ndarray) and snapshot_of(array) and is_addressable(array):
        return array
    array = as_array(Argument("the constant", None), array)
    if not isinstance(array, np.ndarray):
        raise ArgumentError("A constant is made from an array in host memory. Copy it there first.")
    if kind_of(array.dtype) not in "biufc":
        raise ArgumentError(f"A constant holds numbers, but this has dtype {array.dtype}.")
    memory = np.array(array, array.dtype.newbyteorder("="), order="K")
    # The array interface has no name for bfloat16.
    return np.asarray(Snapshot(memory)).view(memory.dtype, Constant)
