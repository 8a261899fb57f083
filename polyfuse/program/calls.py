"""One call of a kernel in a program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from constantdict import constantdict

from polyfuse.errors import ProgramError, unknown_name
from polyfuse.ir.dtypes import NUMPY_NUMBERS
from polyfuse.loopy_io.from_loopy import as_kernel
from polyfuse.runtime.arguments import PYTHON_SCALARS
from polyfuse.runtime.layouts import Placement
from polyfuse.runtime.symbols import Size


@dataclass(frozen=True)
class Window:
    """Some of an array's memory, in a shape of its own. Traced functions see arrays this way."""

    array: str
    placement: Placement

    def __str__(self) -> str:
        place = self.placement
        offset = f", offset={place.offset}" * bool(place.offset)
        return f"{self.array}[shape={place.shape}, strides={place.strides}{offset}]"


class Call:
    """A kernel, the device that runs it, and what its arguments are in a `Program`.

    An argument is given the name that it has in the program, or a number, by keyword or in a dict.
    Those that are left out keep their own names.

    >>> import polyfuse as pf
    >>> Call(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = s*x[i]", name="scale"), x="h", s=2.0)
    scale(x=h, s=2.0)
    """

    def __init__(
        self,
        kernel: Any,
        arguments: Mapping[str, Any] | None = None,
        /,
        *,
        device: Any = None,
        **more: Any,
    ) -> None:
        if not isinstance(arguments, Mapping | None):
            raise ProgramError(f"Bind a call's arguments by name, not as {arguments!r}.")
        self.kernel, self.device = as_kernel(kernel), device
        self.arguments = constantdict({**(arguments or {}), **more})
        declared = self.kernel.entry.arg_dict
        for name, value in self.arguments.items():
            if name not in declared:
                raise ProgramError(unknown_name("argument", name, declared))
            is_array = hasattr(declared[name], "shape")
            is_number = type(value) in PYTHON_SCALARS or isinstance(value, (Size, *NUMPY_NUMBERS))
            if not (isinstance(value, str | Window) or (is_number and not is_array)):
                raise ProgramError(
                    f"Give {name!r} its name in the program{' or a number' * (not is_array)}, not "
                    f"a {type(value).__name__}. Arrays are passed when the program is called."
                )

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value}" for name, value in self.arguments.items())
        affinity = "" if self.device is None else f" on {self.device!r}"
        return f"{self.kernel.name}({arguments}){affinity}"
