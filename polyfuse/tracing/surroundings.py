"""What a function can reach besides its arguments: globals, closure cells and defaults."""

from __future__ import annotations

import dis
import enum
import operator
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from polyfuse.program.constants import Constant, snapshot_of

_MISSING = object()
_IMMUTABLE = (
    *(bool, int, float, complex, str, bytes, range, types.NoneType, types.EllipsisType),
    *(np.number, np.bool_, np.dtype, np.ufunc, enum.Enum),
)
_PURE_PACKAGES = {"builtins", "numpy", "math", "cmath", "operator", "functools", "itertools"}
_PURE_PACKAGES |= {"_operator", "_functools", "collections", "copy"}
_IMPURE_NAMES = {
    *("open", "input", "eval", "exec", "globals", "vars", "getattr", "__import__"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "memmap"),
}
_WRITES_OR_IMPORTS = {"STORE_GLOBAL", "IMPORT_NAME"}


def is_plain_value(value: Any) -> bool:
    """Whether it can't change, and calling it depends on the arguments alone."""
    if isinstance(value, _IMMUTABLE):
        return True
    if isinstance(value, types.MethodType) or not callable(value):
        return False
    owner = getattr(value, "__self__", None)
    module = getattr(value, "__module__", None) or ""
    return (
        (owner is None or isinstance(owner, types.ModuleType))
        and module.partition(".")[0] in _PURE_PACKAGES
        and not module.startswith("numpy.random")
        and getattr(value, "__name__", "open") not in _IMPURE_NAMES
        and not hasattr(value, "cache_info")
    )


class Surroundings:
    """A snapshot. While it is current, the function does the same with the same arguments."""

    def __init__(self, function: Any) -> None:
        self._checks: list[tuple[Callable[[], Any], Any]] = []
        self._seen: set[int] = set()
        self._names: set[str] = set()
        self._modules: list[Any] = []
        self.is_complete = self._watch(function) and self._watch_modules()
        """False if it reaches something that can change unseen, such as an array or an object."""

    def is_current(self) -> bool:
        try:
            for read, value in self._checks:
                if read() is not value:
                    return False
        except ValueError:  # A closure's variable was deleted.
            return False
        return True

    def _follow(self, read: Callable[[], Any]) -> bool:
        try:
            value = read()
        except ValueError:
            return False
        self._checks.append((read, value))
        return value is _MISSING or self._watch(value)

    def _watch(self, value: Any) -> bool:
        if id(value) in self._seen or is_plain_value(value):
            return True
        self._seen.add(id(value))
        if isinstance(value, types.ModuleType):
            self._modules.append(value)
            return True
        if isinstance(value, tuple | frozenset):
            return all(map(self._watch, value))
        if type(value) in (list, dict):
            items = _items_of(value)
            self._checks.append((partial(_still_holds, value, items), True))
            return all(map(self._watch, items))
        if type(value) in (Constant, np.ndarray) and snapshot_of(value):
            # NumPy lets even a read-only array be given another shape or dtype in place.
            self._checks.append((partial(_is_seen_as, value, _how_seen(value)), True))
            return True
        if isinstance(value, types.FunctionType):
            return self._watch_function(value)
        if type(value).__module__.startswith("polyfuse.") and hasattr(value, "__wrapped__"):
            return self._watch(value.__wrapped__)
        return False

    def _watch_function(self, function: Any) -> bool:
        reads = [partial(getattr, cell, "cell_contents") for cell in function.__closure__ or ()]
        reads += [partial(getattr, function, "__defaults__")] * bool(function.__defaults__)
        reads += [partial(function.__kwdefaults__.get, k) for k in function.__kwdefaults__ or ()]
        loaded = set()
        for code in _code_in(function.__code__):
            self._names.update(code.co_names)
            for instruction in dis.get_instructions(code):
                if instruction.opname in _WRITES_OR_IMPORTS:
                    return False
                if instruction.opname == "LOAD_GLOBAL":
                    loaded.add(instruction.argval)
        reads += [partial(function.__globals__.get, name, _MISSING) for name in loaded]
        has_attributes = bool(vars(function).keys() - {"__wrapped__"})
        return not (has_attributes or loaded & _IMPURE_NAMES) and all(map(self._follow, reads))

    def _watch_modules(self) -> bool:
        """Any attribute name in the code may be looked up in any module that it reaches."""
        done: set[tuple[int, str]] = set()
        while pending := [
            (module, name)
            for module in self._modules
            for name in self._names
            if (id(module), name) not in done
        ]:
            for module, name in pending:
                done.add((id(module), name))
                members = vars(module)
                if module.__name__.partition(".")[0] in _PURE_PACKAGES:
                    # NumPy imports `random` when it is first asked for.
                    if name == "random" or not self._watch(members.get(name)):
                        return False
                elif not self._follow(partial(members.get, name, _MISSING)):
                    return False
        return not any(
            "__getattr__" in vars(module) and module.__name__.partition(".")[0] != "numpy"
            for module in self._modules
        )


def _items_of(container: Any) -> list[Any]:
    return [*container, *container.values()] if type(container) is dict else [*container]


def _still_holds(container: Any, before: list[Any]) -> bool:
    items = _items_of(container)
    return len(items) == len(before) and all(map(operator.is_, items, before))


def _how_seen(array: Any) -> tuple[Any, ...]:
    return array.dtype, array.shape, array.strides


def _is_seen_as(array: Any, before: tuple[Any, ...]) -> bool:
    return _how_seen(array) == before


def _code_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_in(constant)
