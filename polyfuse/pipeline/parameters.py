"""An operator's parameters, and the checks on their values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from polyfuse.errors import ArgumentError, CompileError
from polyfuse.ir.dtypes import NUMPY_NUMBERS, kind_of
from polyfuse.runtime.arguments import Argument, as_array
from polyfuse.runtime.cuda.arrays import CudaArray
from polyfuse.runtime.device_arrays import on_host

_NUMBERS = (int, float, complex, *NUMPY_NUMBERS)


@dataclass(frozen=True, eq=False)
class Parameter:
    """A value that an operator gets at its construction or at a call.

    `valid` takes a number or a NumPy array, and says elementwise what is in range. `expected` says
    the same in words. With a `dtype`, values of the same or a narrower kind are converted to it.
    """

    name: str
    _: KW_ONLY
    default: Any = None
    optional: bool = False
    dtype: Any = None
    valid: Callable[[Any], Any] | None = None
    expected: str = "in its range"

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise CompileError(f"A parameter is a name or a Parameter, not {self.name!r}.")
        if not (self.valid is None or callable(self.valid)):
            raise CompileError(f"{self.name}: valid= takes a function, not {self.valid!r}.")
        try:
            np.dtype(self.dtype)
        except TypeError:
            raise CompileError(f"{self.name}: {self.dtype!r} is not a dtype.") from None

    def check(self, value: Any) -> Any:
        """The value as a number or an array, if it is of the right kind and in range."""
        if not isinstance(value, _NUMBERS):
            value = self._as_array(value)
        if self.dtype is not None:
            self._require_kind(value)
        if self.valid is not None:
            is_valid = self.valid(value)
            if is_valid is not True and not np.all(is_valid):
                place = np.argwhere(~np.asarray(is_valid))[0] if np.ndim(value) else ()
                name = f"{self.name}[{', '.join(map(str, place))}]" if len(place) else self.name
                found = np.asarray(value)[tuple(place)]
                raise ArgumentError(f"{name} must be {self.expected}, but it is {found}.")
        return self._canonical(value)

    def _canonical(self, value: Any) -> Any:
        """A subclass may map values of one meaning to one. The value may be a traced array."""
        return value

    def _is_repeatable(self, value: Any) -> bool:
        """Whether a jitted function may ask for its argument at each call, and even twice."""
        return isinstance(value, _NUMBERS)

    def argument(self, value: Any) -> Any:
        """What the kernel gets for a value."""
        value = self.check(value)
        if self.dtype is None:
            return value if isinstance(value, _NUMBERS) else accept_array(self.name, value)
        if np.dtype(self.dtype).kind in "iu":
            self._require_fit(value)
        if isinstance(value, np.ndarray):
            return np.ascontiguousarray(value, self.dtype)
        return np.dtype(self.dtype).type(value)

    def _require_fit(self, value: Any) -> None:
        """A conversion would wrap around."""
        limits = np.iinfo(self.dtype)
        is_array = isinstance(value, np.ndarray)
        for end in (value.min(initial=0), value.max(initial=0)) if is_array else (value,):
            if not limits.min <= int(end) <= limits.max:
                raise ArgumentError(f"{self.name} must fit in {limits.dtype}, but it has {end}.")

    def _as_array(self, value: Any) -> Any:
        array = accept_array(self.name, value)
        if self.dtype is not None or self.valid is not None:
            array = on_host(array)
        if kind_of(array.dtype) not in "biufc":
            raise ArgumentError(
                f"{self.name} must be a number or an array of numbers, not {repr(value)[:60]}."
            )
        if array.ndim == 0:
            return on_host(array)[()]
        # Which stream a CUDA array must wait for is known only at a call.
        return value if isinstance(array, CudaArray) else array

    def _require_kind(self, value: Any) -> None:
        wanted = np.dtype(self.dtype).kind
        if type(value) is int or (type(value) is float and wanted == "f") or not np.size(value):
            return
        found = np.asarray(value).dtype
        if found.kind not in {"b": "b", "f": "iuf", "c": "iufc"}.get(wanted, "iu"):
            kind = {"b": "a bool", "f": "a real number", "c": "a number"}.get(wanted, "an integer")
            raise ArgumentError(f"{self.name} must be {kind}, but its type is {found}.")


def accept_array(name: str, value: Any) -> Any:
    """A NumPy array for whatever is in host memory, or else a device array."""
    if type(value) is np.ndarray:
        return value
    return as_array(Argument(name, None, True), value)
