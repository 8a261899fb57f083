"""A range as a C `for` loop."""

from __future__ import annotations

from collections.abc import Callable

import cgen

from polyfuse.codegen.assignments import Code
from polyfuse.codegen.expressions import ExpressionWriter
from polyfuse.codegen.module import Module
from polyfuse.codegen.printer import infix, text
from polyfuse.codegen.ranges import Range
from polyfuse.codegen.scope import Scope
from polyfuse.codegen.values import INT, LONG, Value, count, fits

_OVERSHOOT = 1 << 10
"""How far past its stop a vector loop may look."""


def loop_values(module: Module, span: Range, scope: Scope) -> tuple[Value, Value, Value]:
    """The iname, its first value and its stop."""
    writer = ExpressionWriter(module, scope)
    first, stop = writer.index(span.first), writer.index(span.stop)
    reach = (first.span[0], max(first.span[1], stop.span[1]) + _OVERSHOOT)
    dtype = module.index_dtype if fits(reach, INT) else LONG
    values = (first.span[0], max(first.span[0], stop.span[1] - 1))
    return count(module.names[span.iname], dtype, values), first, stop


def counted_loop(
    module: Module,
    span: Range,
    scope: Scope,
    body: Callable[[Scope], Code],
    resume_at: str | None = None,
) -> cgen.Generable:
    iname, first, stop = loop_values(module, span, scope)
    inner = scope.with_value(span.iname, iname).given(span.region)
    declared = f"{module.renderer.type_name(iname.dtype)} {text(iname.code)}"
    return cgen.For(
        f"{declared} = {resume_at or text(first.code)}",
        text(infix(iname.code, "<", stop.code)),
        f"++{text(iname.code)}",
        cgen.Block(body(inner)),
    )
