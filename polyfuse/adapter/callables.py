"""Loopy's protocol for the functions that a kernel calls."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from constantdict import constantdict
from loopy import NumpyType, PreambleInfo, PyOpenCLTarget
from loopy.codegen import SeenFunction
from loopy.symbolic import ResolvedFunction, SubArrayRef
from loopy.translation_unit import make_clbl_inf_ctx


def is_built_in(function: Any) -> bool:
    return type(function).__module__.startswith(("loopy.library.", "loopy.target."))


@cache
def random123_function(name: str) -> Any:
    """Loopy's callable for a name such as "philox4x32_f32", or None."""
    if not name.startswith(("philox", "threefry")):
        return None
    # It loads Mako and Pygments, which take a twentieth of the time to import polyfuse.
    from loopy.library.random123 import get_random123_callables

    return get_random123_callables(PyOpenCLTarget()).get(name)


def with_types(function: Any, dtypes: Iterable[Any], table: Mapping[str, Any]) -> Any:
    """A `ScalarCallable` for arguments of these NumPy types. `table` has what it may call."""
    context = make_clbl_inf_ctx(constantdict(table), frozenset())
    return function.with_types(dict(enumerate(map(NumpyType, dtypes))), context)[0]


def preambles_of(
    kernel: Any, dtypes: Iterable[Any], calls: Iterable[tuple[str, Sequence[Any], Any]]
) -> list[tuple[Any, str]]:
    """Tags and texts, for code with these types and calls: names, argument types, result types."""
    seen = {
        SeenFunction(name, name, tuple(map(NumpyType, arguments)), (NumpyType(result),))
        for name, arguments, result in calls
    }
    info = PreambleInfo(kernel, set(map(NumpyType, dtypes)), seen, set(), None)
    generated = (pair for generator in kernel.preamble_generators for pair in generator(info))
    return [*kernel.preambles, *generated]
