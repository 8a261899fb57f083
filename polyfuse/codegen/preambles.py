"""The text that a kernel's author put before its code."""

from __future__ import annotations

from textwrap import dedent
from typing import Any, NamedTuple

from polyfuse.adapter import NumpyType
from polyfuse.adapter.callables import PreambleInfo
from polyfuse.codegen.module import Module


class _SeenFunction(NamedTuple):
    """What a preamble generator is told of a call, under loopy's names."""

    name: str
    c_name: str
    arg_dtypes: tuple[Any, ...]
    result_dtypes: tuple[Any, ...]


def user_preambles(module: Module) -> list[str]:
    """As in loopy, preambles are sorted by their tags, and each tag counts once."""
    kernel = module.nest.kernel
    found = list(kernel.preambles)
    called = {
        _SeenFunction(
            name, name, tuple(NumpyType(t.dtype) for t in types), (NumpyType(result.dtype),)
        )
        for (name, types), result in module.calls.opaque.items()
    }
    dtypes = {NumpyType(type_.dtype) for type_ in module.types.variables.values()}
    for generator in kernel.preamble_generators:
        found += generator(PreambleInfo(kernel, dtypes, called, set(), None))
    for function in module.calls.specialized:
        found += function.generate_preambles(kernel.target)
    by_tag = dict(reversed(found))
    return [dedent(by_tag[tag]).strip() for tag in sorted(by_tag, key=str)]
