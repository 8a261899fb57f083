"""C identifiers for a kernel's names, which may be anything, and for the generator's own."""

from __future__ import annotations

import re
from collections.abc import Iterable

from polyfuse.ir import functions

_MAX_FUNCTION_NAME = 64
# What may be a keyword, a type or a macro of some compiler, in any of the languages.
_RESERVED = re.compile(
    r"""
    auto|break|case|const|continue|default|do|else|enum|extern|for|goto|if|inline|register|restrict
    |return|signed|sizeof|static|struct|switch|typedef|typeof|union|unsigned|void|volatile|while|asm
    |global|local|constant|private|generic|kernel|read_only|write_only|read_write|uniform|pipe
    |true|false|complex|imaginary|vec_step|kernel_exec|defined|barrier|linux|unix|i386
    |alignas|alignof|and|and_eq|bitand|bitor|catch|class|co_(await|return|yield)|compl|concept
    |const(eval|expr|init)|(const|dynamic|reinterpret|static)_cast|decltype|delete|explicit|export
    |friend|mutable|namespace|new|noexcept|not|not_eq|nullptr|operator|or|or_eq|protected|public
    |requires|static_assert|template|this|thread_local|throw|try|typeid|typename|using|virtual
    |xor|xor_eq|(block|thread)Idx|(block|grid)Dim|cuda[A-Z]\w*|std(in|out|err)|errno|math_errhandling
    |(bool|u?char|u?short|u?int|u?long|half|float|double|quad)(\d+(x\d+)?)?
    |\w+_t|(as|convert|get|atom|atomic|memory|vload|vstore|cfloat|cdouble|cl|cles|pocl|pf)_\w*
    |[A-Z][A-Z0-9]*_\w*|[A-Z]{3,}\w*
    """,
    re.VERBOSE,
)


class Identifiers:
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
        return is_plain and name not in self._functions and not _RESERVED.fullmatch(name)

    def _unused(self, stem: str) -> str:
        name = re.sub(r"\W", lambda match: f"u{ord(match[0]):x}", stem, flags=re.ASCII)
        if not self._is_safe(name):
            name = f"{name}_" if self._is_safe(f"{name}_") else f"v_{name}_"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name
