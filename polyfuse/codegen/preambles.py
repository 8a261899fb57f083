"""The text that a kernel's author put before its code."""

from __future__ import annotations

from textwrap import dedent

from polyfuse.adapter.callables import preambles_of
from polyfuse.codegen.module import Module


def user_preambles(module: Module) -> list[str]:
    """As in loopy, preambles are sorted by their tags, and each tag counts once."""
    kernel = module.nest.kernel
    calls = [
        (name, [type_.dtype for type_ in types], result.dtype)
        for (name, types), result in module.calls.opaque.items()
    ]
    found = preambles_of(kernel, (type_.dtype for type_ in module.types.variables.values()), calls)
    for function in module.calls.specialized:
        found += function.generate_preambles(kernel.target)
    by_tag = dict(reversed(found))
    return [dedent(by_tag[tag]).strip() for tag in sorted(by_tag, key=str)]
