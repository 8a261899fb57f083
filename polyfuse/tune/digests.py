"""A name for a recipe that is the same in every process, and changes with an edit."""

from __future__ import annotations

import hashlib
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from polyfuse.ir.kernel import Kernel
from polyfuse.program.winners.digests import digest
from polyfuse.tracing.state.bytecode import operands
from polyfuse.transform.recipes import Recipe


def code_digest(*values: Any) -> str:
    """Of the user's functions and the helpers and constants that they use, wherever they are."""
    return digest(_Describer().describe(values))


class _Describer:
    def __init__(self) -> None:
        self._met: dict[int, tuple[Any, str]] = {}
        installed = [*site.getsitepackages(), site.getusersitepackages()]
        own = Path(__file__).parents[1]
        self._libraries = [*map(Path, installed), Path(sysconfig.get_path("stdlib")), own]

    def describe(self, value: Any) -> str:
        if value is None or isinstance(value, int | float | complex | str | bytes | np.generic):
            return repr(value)
        if id(value) not in self._met:
            # The value is kept so that no other gets its id. The dots stand for it inside itself.
            self._met[id(value)] = value, "..."
            parts = list(map(self.describe, self._parts(value)))
            parts = sorted(parts) if isinstance(value, set | frozenset) else parts
            self._met[id(value)] = value, digest(f"{type(value).__name__}({', '.join(parts)})")
        return self._met[id(value)][1]

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, tuple | list | set | frozenset):
            yield from value
        elif isinstance(value, Mapping):
            yield from value.items()
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield from (str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest())
        elif isinstance(value, Kernel):
            yield value.fingerprint
        elif isinstance(value, Recipe):
            yield from (value.function, value.parameters, value.constraints)
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames)
        elif isinstance(value, FunctionType):
            yield from self._function_parts(value)
        elif isinstance(value, type):
            yield value.__qualname__
            if not self._is_library(sys.modules.get(value.__module__)):
                yield from (value.__bases__, _members(value))
        elif hasattr(value, "__wrapped__"):
            yield value.__wrapped__
        elif " at 0x" not in repr(value):
            yield from (type(value), repr(value))
        else:
            yield type(value)
            if not self._is_library(sys.modules.get(type(value).__module__)):
                yield getattr(value, "__dict__", None)

    def _function_parts(self, function: FunctionType) -> Iterator[Any]:
        cells = [_content(cell) for cell in function.__closure__ or ()]
        if self._is_library_file(function.__code__.co_filename):
            # A library's decorator may hold a function of the user's.
            yield from (function.__code__, [c for c in cells if isinstance(c, FunctionType)])
            return
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__, cells)
        names = operands(function.__code__, "LOAD_GLOBAL")
        attributes = operands(function.__code__, "LOAD_ATTR", "LOAD_METHOD")
        for name in sorted(names & function.__globals__.keys()):
            yield (used := function.__globals__[name])
            if isinstance(used, ModuleType) and not self._is_library(used):
                yield [vars(used)[member] for member in sorted(attributes & vars(used).keys())]

    def _is_library(self, module: ModuleType | None) -> bool:
        # Under a profiler or a debugger, `__main__` has that tool's file and the user's classes.
        if module is not None and module.__name__ in ("__main__", *sys.builtin_module_names):
            return module.__name__ != "__main__"
        return self._is_library_file(getattr(module, "__file__", None) or "")

    def _is_library_file(self, file: str) -> bool:
        return any(map(Path(file).is_relative_to, self._libraries))


_PLACES = ("__module__", "__firstlineno__")


def _members(kind: type) -> dict[str, Any]:
    return {
        name: member.fget if isinstance(member, property) else member
        for name, member in vars(kind).items()
        if name not in _PLACES and not inspect.isgetsetdescriptor(member)
    }


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
