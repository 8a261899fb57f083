"""Reads that run along an `unr` loop inside a `vec` loop, as one block transposed in registers.

Otherwise every lane of every copy would be a load of its own.
"""

from __future__ import annotations

from collections.abc import Iterator

import cgen
import pymbolic.primitives as p

from polyfuse.codegen.assignments import Code
from polyfuse.codegen.expressions import ExpressionWriter
from polyfuse.codegen.memory import DeclaredArray
from polyfuse.codegen.module import Module
from polyfuse.codegen.printer import text, word
from polyfuse.codegen.scope import Scope
from polyfuse.codegen.values import Value
from polyfuse.codegen.vector.addresses import flat_index, movable_reads, step_along
from polyfuse.ir import regions
from polyfuse.ir.expressions import (
    Expr,
    free_names,
    indices,
    name_of,
    substitute,
)
from polyfuse.ir.nest import Loop
from polyfuse.ir.statements import Statement

_COPIES = (4, 8, 16)
_MOST_BLOCKS = 2


def transposed_loads(
    module: Module, loop: Loop, scope: Scope, width: int
) -> tuple[Code, dict[Expr, Value]]:
    """What starts a vector's body, and the reads that it has loaded. `scope` is inside the loop."""
    inner = loop.body[0]
    if module.target.kind != "cpu" or scope.mask is not None or len(loop.body) > 1:
        return [], {}
    if not isinstance(inner, Loop) or module.nest.tags[inner.iname] != "unr":
        return [], {}
    copies = module.nest.span(inner.iname)
    if copies is None or copies != range(len(copies)) or len(copies) not in _COPIES:
        return [], {}
    code: Code = []
    loaded: dict[Expr, Value] = {}
    writer = ExpressionWriter(module, scope)
    reads = list(dict.fromkeys(_whole_blocks(module, inner, scope, len(copies))))
    for read in reads[:_MOST_BLOCKS]:
        array = module.array(name_of(read))
        flat = flat_index(module, read)
        across, along = (step_along(i, flat) for i in (loop.iname, inner.iname))
        if along != 1 or across in (None, 0, 1) or inner.iname in free_names(across):
            continue
        block = module.names.own(f"transposed{len(loaded)}")
        first, step = (
            text(writer.index(x).code) for x in (substitute(flat, {inner.iname: 0}), across)
        )
        function = _load_function(module, array, width, len(copies))
        code += [
            cgen.Statement(
                f"{module.renderer.type_name(array.dtype, width)} {block}[{len(copies)}]"
            ),
            cgen.Statement(f"{function}({block}, {array.c_name} + ({first}), {step})"),
        ]
        copy = p.Subscript(word(block), word(module.names[inner.iname]))
        loaded[read] = Value(copy, array.type, array.dtype, width)
    return code, loaded


def _whole_blocks(module: Module, inner: Loop, scope: Scope, copies: int) -> Iterator[Expr]:
    """The reads that may be made at once for all iterations of the inner loop."""
    scope = scope.given(regions.between(0, p.Variable(inner.iname), copies))
    known = {*scope.values, inner.iname}
    for statement in inner.body:
        if isinstance(statement, Statement) and scope.context.is_subset(statement.region):
            for read, array in movable_reads(module, statement, inner, scope):
                if array.is_argument and free_names(indices(read)) <= known:
                    yield read


def _load_function(module: Module, array: DeclaredArray, width: int, copies: int) -> str:
    """Each lane's run goes into one long row, and each round sorts that into evens and odds."""
    run = min(copies, width)
    own, piece, element = (module.renderer.type_name(array.dtype, n) for n in (width, run, 1))
    places = [(lane, start) for lane in range(width) for start in range(0, copies, run)]
    runs = [f"*(__global const Run *)(p + {lane} * step + {start})" for lane, start in places]
    lines = [f"typedef {piece} __attribute__((aligned(sizeof({element})), may_alias)) Run;"]
    each = width // run
    values = [f"({own})({', '.join(runs[n : n + each])})" for n in range(0, len(runs), each)]
    for level in range(copies.bit_length() - 1):
        names = [f"v{level}_{n}" for n in range(copies)]
        lines += [f"const {own} {name} = {value};" for name, value in zip(names, values)]
        pairs = list(zip(names[::2], names[1::2]))
        values = [f"({own})({a}.{half}, {b}.{half})" for half in ("even", "odd") for a, b in pairs]
    lines += [f"block[{n}] = {value};" for n, value in enumerate(values)]
    parameters = [
        f"{own} *block",
        f"{module.renderer.pointer('global', array.dtype, const=True)}p",
        "long step",
    ]
    name = f"pf_load_{copies}_transposed_{own}"
    return module.helpers.define(name, "void", parameters, "\n".join(lines))
