"""A quick check that a call reaches the like of what an earlier one did.

Each value that the call can reach has a *register*, and a line of Python that fetches and checks
it. Arrays, and numbers that vary, are the *leaves*: the inputs of the trace.
"""

from __future__ import annotations

import random
import re
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from polyfuse.tracing.calls import is_usable
from polyfuse.tracing.state import bytecode, purity, pytrees
from polyfuse.tracing.state.purity import Purity
from polyfuse.tracing.state.pytrees import MISSING, Accessors

_HELPERS = {
    "MISSING": MISSING,
    "attributes_of": pytrees.attributes_of,
    "read_slot": pytrees.read_slot,
    "is_same": purity.is_same,
    "is_usable": is_usable,
    "modules": sys.modules,
}


@dataclass
class History:
    """What earlier traces of a function have taught. Places go by their labels."""

    numbers: dict[str, Any] = field(default_factory=dict)
    """The first value of each, or `MISSING` once it has had another."""
    read_lists: set[str] = field(default_factory=set)
    """Those that the function does more with than append to."""

    def varies(self, label: str, number: Any) -> bool:
        if not purity.is_same(self.numbers.setdefault(label, number), number):
            self.numbers[label] = MISSING
        return self.numbers[label] is MISSING


@dataclass(eq=False)
class Register:
    number: int
    label: str
    """Its place, as the user would write it."""
    is_passed: bool = False
    """It is an argument, or lies in tuples, lists and dicts that are."""
    is_global: bool = False
    """It is reached from the function, and not from an argument."""
    access: Accessors | None = None
    rebuild: Callable[[list[Any]], Any] | None = None
    """For an immutable container: what makes one of other `items`."""
    items: dict[Any, Register] = field(default_factory=dict)
    users: list[tuple[Register, str | None]] = field(default_factory=list)
    """What it is reached from, each with the name that code must use to get it, if any."""

    def __str__(self) -> str:
        return f"r{self.number}"

    @property
    def stem(self) -> str:
        """`self.u` is u, and `parts[0]` is parts."""
        return self.label.partition("[")[0].rpartition(".")[2]

    @property
    def pattern(self) -> str:
        return re.sub(r"\[\d+\]", "[]", self.label)


@dataclass
class Guards:
    check: Callable[..., tuple[list[Any], list[Any]] | None]
    """From the function, `args` and `kwargs` to the values of the leaves and of all registers."""
    registers: list[Register]
    """The first three are the function, `args` and `kwargs`."""
    leaves: list[Register]
    logs: list[Register]
    """Lists whose items are not guarded, so the function may only append to them."""
    generators: list[Register]
    unguarded: dict[str | None, tuple[Purity, str]]
    """The names through which code reaches what can't be guarded, and what that is."""
    places: bytecode.Places
    """Where it uses those names."""
    compares_identity: bool
    codes: list[types.CodeType]
    """Those of the user's functions that it can reach."""

    def checkpoint(self, values: list[Any]) -> list[Callable[[], None]]:
        """What puts back each random generator that the function may draw from."""
        generators = [values[each.number] for each in self.generators]
        if any(found is Purity.VOLATILE for found, _ in self.unguarded.values()):
            generators += [random, np.random]
        return list(map(purity.rewinder, generators))


def names_leading_to(
    register: Register, is_reflective: bool, seen: set[Register]
) -> Iterable[str | None]:
    pending = [register]
    while pending:
        register = pending.pop()
        if register.number < 3:
            yield None
        for user, name in register.users:
            if name is not None:
                yield name
            is_attribute = register.label.endswith(f".{name}") and user.access is not None
            if (name is None or (is_reflective and is_attribute)) and user not in seen:
                seen.add(user)
                pending.append(user)


class GuardWriter:
    """The source of a check. It has none of the user's text, only registers and constants."""

    def __init__(self) -> None:
        self.registers: list[Register] = []
        self._lines: dict[str, None] = {}
        self._constants: dict[int, tuple[str, Any]] = {}

    def new_register(self, source: str, label: str, is_passed: bool) -> Register:
        self.registers.append(register := Register(len(self.registers), label, is_passed))
        self._lines[f"{register} = {source}"] = None
        return register

    def constant(self, value: Any) -> str:
        return self._constants.setdefault(id(value), (f"c{len(self._constants)}", value))[0]

    def require(self, condition: str) -> None:
        self._lines[f"if not ({condition}): return None"] = None

    def require_identity(self, register: Register, value: Any) -> None:
        self.require(f"{register} is {self.constant(value)}")

    def require_type(self, register: Register, kind: type) -> None:
        self.require(f"type({register}) is {self.constant(kind)}")

    def require_value(self, register: Register, immutable: Any) -> None:
        same = self.constant(immutable)
        self.require(f"{register} is {same} or is_same({register}, {same})")

    def require_distinct(self, registers: Sequence[Register]) -> None:
        if len(registers) > 1:
            identities = ", ".join(f"id({each})" for each in registers)
            self.require(f"len({{{identities}}}) == {len(registers)}")

    @property
    def signature(self) -> Any:
        """It is the same for checks that pass the same calls."""
        return tuple(self._lines), tuple(self._constants)

    def compile(self, leaves: Sequence[Register]) -> Any:
        """`Guards.check`."""
        results = (", ".join(map(str, each)) for each in (leaves, self.registers))
        body = "\n    ".join([*self._lines, "return [{}], [{}]".format(*results)])
        scope: dict[str, Any] = _HELPERS | dict(self._constants.values())
        exec(_compiled(body), scope)
        return scope["check"]


@lru_cache(maxsize=256)
def _compiled(body: str) -> types.CodeType:
    # An empty cell raises ValueError.
    tail = "except (KeyError, ValueError): pass"
    source = f"def check(function, args, kwargs):\n  try:\n    {body}\n  {tail}"
    return compile(source, "<guards>", "exec")
