"""A reduction among neighbouring work-items, in registers."""

from __future__ import annotations

from dataclasses import replace

import cgen
import numpy as np

from polyfuse.codegen.assignments import SYMBOLS, Code, only_if, store
from polyfuse.codegen.expressions import ExpressionWriter
from polyfuse.codegen.printer import text, word
from polyfuse.codegen.targets.renderer import DType, Renderer
from polyfuse.codegen.values import INT, Value
from polyfuse.ir.expressions import Expr, name_of
from polyfuse.ir.statements import Statement


def shuffled(writer: ExpressionWriter, statement: Statement) -> Code:
    """A butterfly. Every work-item takes part, and one without a value adds the neutral element."""
    assert statement.shuffle is not None
    (operation, width), module = statement.shuffle, writer.module
    ops, type_ = module.ops, module.array(name_of(statement.target)).type
    dtype, names = ops.computed_in(type_), map(module.names.own, ("own", "other"))
    own, other = (Value(word(name), type_, dtype) for name in names)
    has_value = replace(writer, in_index=True).condition(statement.guards[0])
    neutral = ops.to(writer(operation.start), type_)
    first = ops.select(has_value, writer(statement.value), neutral, type_)
    both = ops.binary(SYMBOLS[operation.name], own, other, type_)
    declared = f"{ops.type_name(dtype)} {text(other.code)}, {text(own.code)}"
    code: Code = [cgen.Assign(declared, text(ops.code_in(first, dtype)))]
    for level in reversed(range(width.bit_length() - 1)):
        moved = _from_partner(module.renderer, own.code, dtype, 1 << level)
        code.append(cgen.Assign(text(other.code), text(moved)))
        code.append(cgen.Assign(text(own.code), text(ops.code_in(both, dtype))))
    return [cgen.Block([*code, *only_if(has_value, store(writer, statement.target, own))])]


def _from_partner(renderer: Renderer, code: Expr, dtype: DType, distance: int) -> Expr:
    """The instruction moves real numbers of 32 or 64 bits."""
    if dtype.kind == "c":
        parts = (renderer.complex_function(part, dtype, code) for part in ("real", "imag"))
        moved = (_from_partner(renderer, part, np.finfo(dtype).dtype, distance) for part in parts)
        return renderer.complex_function("new", dtype, *moved)
    wide = renderer.cast(code, INT) if dtype.itemsize < INT.itemsize else code
    return word(renderer.shuffle.format(value=text(wide), distance=distance))
