"""A translation unit as a Python script that makes it again.

Loopy's own printer leaves out loop orders, assumptions, conditions and `nosync`, and then fails its
own check. This one spells every object as a call of its constructor.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from textwrap import indent
from typing import Any

import islpy as isl
import loopy
import numpy as np
from loopy.kernel.array import ArrayBase
from loopy.symbolic import parse
from pymbolic.primitives import ExpressionNode
from pytools import Record

_WIDTH = 80


def as_script(unit: Any, variable: str) -> tuple[str, str]:
    """The imports, and the assignment to `variable`. Raises ValueError if that isn't `unit`."""
    printer = _Printer()
    body = f"{variable} = {printer.source(unit)}"
    head = "\n".join(
        ["import loopy as lp", *(f"import {name}" for name in sorted(printer.modules))]
    )
    names: dict[str, Any] = {}
    exec(f"{head}\n{body}", names)
    if names[variable] != unit:
        raise ValueError("its script makes another kernel")
    return head, body


class _Printer:
    def __init__(self) -> None:
        self.modules: set[str] = set()

    def source(self, value: Any) -> str:
        if isinstance(value, Enum):
            return f"{self._name(type(value))}.{value.name}"
        if isinstance(value, np.generic | np.ndarray):
            items = self.source(value.tolist())
            return f"{self._name(np.array)}({items}, {self.source(value.dtype)})[()]"
        if isinstance(value, np.dtype):
            return f"{self._name(np.dtype)}({value.descr if value.names else value.name!r})"
        if isinstance(value, float | complex) and not np.isfinite(value):
            return f"{type(value).__name__}({str(value)!r})"
        if isinstance(value, str | int | float | complex | None):
            return repr(value)
        if isinstance(value, isl.BasicSet):
            return f"{self._name(isl.BasicSet, 'islpy')}({str(value)!r})"
        if isinstance(value, loopy.Optional):
            return f"lp.Optional({self.source(value.value) if value.has_value else ''})"
        if inspect.isclass(value) or inspect.isfunction(value):
            return self._name(value)
        if isinstance(value, ExpressionNode) and _parses_back(value):
            return f"{self._name(parse)}({str(value)!r})"
        return self._compound(value)

    def _compound(self, value: Any) -> str:
        if isinstance(value, Mapping):
            pairs = [f"{self.source(key)}: {self.source(item)}" for key, item in value.items()]
            return _joined(f"{self._name(type(value))}({{", pairs, "})")
        if isinstance(value, set | frozenset):
            return _joined(f"{type(value).__name__}([", sorted(map(self.source, value)), "])")
        if isinstance(value, list):
            return _joined("[", list(map(self.source, value)), "]")
        if isinstance(value, tuple):
            return _joined("(", list(map(self.source, value)), ")", comma=len(value) == 1)
        fields = [f"{name}={self.source(item)}" for name, item in _arguments(value).items()]
        return _joined(f"{self._name(type(value))}(", fields, ")")

    def _name(self, thing: Any, module: str | None = None) -> str:
        module, name = module or thing.__module__, thing.__name__
        if module == "builtins":
            return name
        if getattr(loopy, name, None) is thing:
            return f"lp.{name}"
        if module == "__main__" or getattr(sys.modules.get(module), name, None) is not thing:
            raise ValueError(f"a script can't import {thing.__qualname__}")
        self.modules.add(module)
        return f"{module}.{name}"


def _arguments(value: Any) -> dict[str, Any]:
    """What its constructor needs, beyond the defaults."""
    parameters = dict(inspect.signature(type(value)).parameters)
    if isinstance(value, ArrayBase):
        parameters = {**inspect.signature(ArrayBase).parameters, **parameters}
    names = value.get_copy_kwargs() if isinstance(value, Record) else parameters
    # An instruction takes its dependencies under either name, but not both.
    if "happens_after" in names:
        names = [*(name for name in names if name != "happens_after"), "depends_on"]

    def is_default(name: str) -> bool:
        given, default = getattr(value, name), getattr(parameters.get(name), "default", None)
        if isinstance(value, loopy.Options) or (default is None and isinstance(given, frozenset)):
            return not given
        return type(given) is type(default) and given == default

    given = sorted(name for name in names if hasattr(value, name) and not is_default(name))
    return {name: getattr(value, name) for name in given}


def _parses_back(expr: Any) -> bool:
    """Equal trees may still differ in the types of their numbers."""
    with suppress(Exception):
        return _tree(parse(str(expr))) == _tree(expr)
    return False


def _tree(value: Any) -> Any:
    if isinstance(value, ExpressionNode):
        return type(value), _tree(tuple(_arguments(value).values()))
    return tuple(map(_tree, value)) if isinstance(value, tuple) else (type(value), value)


def _joined(opening: str, parts: list[str], closing: str, *, comma: bool = False) -> str:
    line = ", ".join(parts) + "," * comma
    if len(line) > _WIDTH or "\n" in line:
        line = "\n" + indent("".join(f"{part},\n" for part in parts), "    ")
    return opening + line + closing
