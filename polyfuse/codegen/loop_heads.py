"""A range as a C `for` loop."""

from __future__ import annotations

from collections.abc import Callable

import cgen

from polyfuse.codegen.assignments import Code
from polyfuse.codegen.expressions import Lowering
from polyfuse.codegen.printer import infix, text
from polyfuse.codegen.ranges import Range
from polyfuse.codegen.scope import Scope
from polyfuse.codegen.unit import Program
from polyfuse.codegen.values import INT, LONG, Value, count, fits

_OVERSHOOT = 1 << 10
"""How far past its stop a vector loop may look."""


def loop_values(program: Program, span: Range, scope: Scope) -> tuple[Value, Value, Value]:
    """The iname, its first value and its stop."""
    lower = Lowering(program, scope)
    first, stop = lower.index(span.first), lower.index(span.stop)
    reach = (first.span[0], max(first.span[1], stop.span[1]) + _OVERSHOOT)
    dtype = program.index_dtype if fits(reach, INT) else LONG
    values = (first.span[0], max(first.span[0], stop.span[1] - 1))
    return count(program.names[span.iname], dtype, values), first, stop


def counted_loop(
    program: Program,
    span: Range,
    scope: Scope,
    body: Callable[[Scope], Code],
    resume_at: str | None = None,
) -> cgen.Generable:
    iname, first, stop = loop_values(program, span, scope)
    inner = scope.with_value(span.iname, iname).given(span.region)
    declared = f"{program.renderer.type_name(iname.dtype)} {text(iname.code)}"
    return cgen.For(
        f"{declared} = {resume_at or text(first.code)}",
        text(infix(iname.code, "<", stop.code)),
        f"++{text(iname.code)}",
        cgen.Block(body(inner)),
    )
