"""C identifiers for a kernel's names, which may be anything, and for the generator's own."""

from __future__ import annotations

import re
from collections.abc import Iterable

from polyfuse.codegen.targets import opencl
from polyfuse.ir import functions

_MAX_FUNCTION_NAME = 64


class Names:
    """A name stays as it is wherever C allows that."""

    def __init__(
        self,
        variables: Iterable[str],
        called: Iterable[str],
        tables: Iterable[str] = (),
        suffix: str = "",
    ) -> None:
        """`tables` are declared outside the functions, beside every built-in one, with `suffix`."""
        variables = sorted(variables)
        self._functions = {*functions.ARITIES, *called}
        self._taken = set(variables)
        self._given = {
            name: name if self._is_safe(name) else self._unused(name) for name in variables
        }
        self._given |= {name: self._unused(name + suffix) for name in sorted(tables)}
        self._own: dict[str, str] = {}

    def __getitem__(self, name: str) -> str:
        return self._given[name]

    def own(self, stem: str) -> str:
        """A name that hides no variable of the kernel. The same stem gives the same name."""
        if stem not in self._own:
            self._own[stem] = self._unused(stem)
        return self._own[stem]

    def function(self, kernel_name: str, number: int) -> str:
        # No built-in function ends in a number, and PoCL makes a file name of this one.
        return self._unused(f"{kernel_name[:_MAX_FUNCTION_NAME]}_{number}")

    def _is_safe(self, name: str) -> bool:
        is_plain = re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) is not None
        return is_plain and name not in self._functions and not opencl.is_reserved(name)

    def _unused(self, stem: str) -> str:
        name = re.sub(r"\W", lambda match: f"u{ord(match[0]):x}", stem, flags=re.ASCII)
        if not self._is_safe(name):
            name = f"{name}_" if self._is_safe(f"{name}_") else f"v_{name}_"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name
