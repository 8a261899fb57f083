"""Typing mistakes that leave a kernel's text well formed.

Any unknown name is a legal argument, so a name is refused only if it is a slip of the keyboard
away from another, and the rest of the kernel shows that the other one was meant.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import pymbolic.primitives as p

from polyfuse.errors import KernelError
from polyfuse.frontend.text import InstructionLine
from polyfuse.ir.expressions import Expr, free_names, indices, name_of, walk
from polyfuse.ir.functions import ARITIES, CONSTANTS
from polyfuse.ir.instructions import expressions_of, read_names, written_names

_REDUCTIONS = ("sum", "product", "max", "min", "any", "all", "argmax", "argmin")
_CASTS = ("int32", "int64", "uint32", "uint64", "float32", "float64")
# Functions of OpenCL, C and SciPy whose names are near those that polyfuse knows.
_OTHER_FUNCTIONS = re.compile(
    r"logb|logi|pow[rni]|sinc|cosc|erfi|erfcx|expi|expn|gamma|[il]+abs|l+rint|l+round|modf|isneg"
    rf"|(?:{'|'.join(ARITIES)})[fl]|[a-ko-z](?:max|min)"
)


def is_slip(name: str, meant: str) -> bool:
    """Whether one keystroke turns one into the other. Short names differ that little by design."""
    short, long = sorted((name, meant), key=len)
    if name == meant or len(long) - len(short) > 1:
        return False
    if len(short) < len(long):
        extra = [k for k in range(len(long)) if long[:k] + long[k + 1 :] == short]
        return bool(extra) and long[extra[0]].isalpha() and (len(extra) > 1 or len(short) > 2)
    differ = [k for k in range(len(name)) if name[k] != meant[k]]
    if name.lower() == meant.lower() or len(name) < 3:
        return name.lower() == meant.lower()
    if len(differ) == 1:
        return len(name) > 3 and (name[differ[0]] + meant[differ[0]]).isalpha()
    return len(differ) == 2 and differ[1] == differ[0] + 1 and sorted(name) == sorted(meant)


def slip_of(name: str, candidates: Iterable[str]) -> str | None:
    return next((meant for meant in sorted(candidates) if is_slip(name, meant)), None)


class Spelling:
    """The names in a kernel's lines. `implied` are those that nothing declares."""

    def __init__(
        self,
        lines: Sequence[InstructionLine],
        rules: Mapping[str, Any],
        inames: Collection[str],
        declared: Collection[str],
    ) -> None:
        self._lines, self._rules, self._inames = lines, rules, set(inames)
        self._read = set().union(*(read_names(line.insn, rules) for line in lines))
        self._written = set().union(*(written_names(line.insn) for line in lines))
        self.used = self._read | self._written
        self.implied = self.used.difference(inames, declared, CONSTANTS)

    def check_inames(self) -> None:
        """`a[i,jj]` would make `jj` an argument, and leave the loop `j` out of the access."""
        for line in self._lines:
            for node in walk(expressions_of(line.insn, self._rules)):
                if self._is_implied_scalar(node):
                    for iname in (iname for iname in self._inames if node.name == 2 * iname):
                        raise _mistake(line, "iname", node.name, iname)
                for index in filter(self._is_implied_scalar, indices(node)):
                    if meant := slip_of(index.name, self._inames - free_names(node)):
                        raise _mistake(line, "iname", index.name, meant)

    def _is_implied_scalar(self, node: Expr) -> bool:
        return isinstance(node, p.Variable) and node.name in self.implied - self._written

    def check_calls(self, variables: Collection[str], has_preambles: bool) -> None:
        known = {*ARITIES, *_REDUCTIONS, *_CASTS, *self._rules}
        for line in self._lines:
            nodes = list(walk(expressions_of(line.insn, self._rules)))
            for name in (name_of(node) for node in nodes if isinstance(node, p.Call)):
                if name in known or has_preambles:
                    continue
                if name in self.used or name in variables:
                    raise KernelError(
                        f"In `{line.text}`: {name!r} is a variable, not a function. Index an array "
                        "with square brackets, and write a product with `*`."
                    )
                if not _OTHER_FUNCTIONS.fullmatch(name) and (meant := slip_of(name, known)):
                    raise KernelError(
                        f"In `{line.text}`: there is no function {name!r}. Did you mean {meant!r}? "
                        "A function of your own needs `preambles=`."
                    )

    def check_declarations(self, unused: Collection[str], temporaries: Collection[str]) -> None:
        """A declaration, or a temporary's value, that goes unused beside a like-named argument."""
        unread = {name for name in temporaries if name in self._written - self._read}
        for line in self._lines:
            for name in sorted(self.implied & written_names(line.insn)):
                if meant := slip_of(name, unused):
                    raise _mistake(line, "argument or temporary", name, meant)
            for name in sorted(self.implied & read_names(line.insn, self._rules) - self._written):
                if meant := slip_of(name, [*unused, *unread]):
                    raise _mistake(line, "argument or temporary", name, meant)

    def check_targets(self, temporaries: Collection[str]) -> None:
        """`totl = total + x[j]` would make an output that each iteration overwrites."""
        for line in self._lines:
            for target in getattr(line.insn, "assignees", ()):
                name, loops = name_of(target), line.insn.within_inames
                if name not in self.implied - self._read or loops <= free_names(target):
                    continue
                if meant := slip_of(name, temporaries):
                    raise _mistake(line, "temporary", name, meant)


def _mistake(line: InstructionLine, kind: str, name: str, meant: str) -> KernelError:
    return KernelError(
        f"In `{line.text}`: there is no {kind} {name!r}. Did you mean {meant!r}? If {name!r} is an "
        "argument, declare it."
    )
