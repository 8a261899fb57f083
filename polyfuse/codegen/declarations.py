"""The declarations of temporaries that live inside a device function or in its program."""

from __future__ import annotations

import math
import textwrap

import cgen
import numpy as np

from polyfuse.codegen.module import Module
from polyfuse.codegen.printer import text
from polyfuse.codegen.targets.renderer import Renderer
from polyfuse.codegen.values import NotVectorizable, Value
from polyfuse.ir.dtypes import is_half
from polyfuse.ir.expressions import Expr


def constant_declaration(renderer: Renderer, name: Value, code: str) -> cgen.Generable:
    return cgen.Assign(f"const {renderer.type_name(name.dtype)} {text(name.code)}", code)


def temporary_declaration(module: Module, name: str, width: int = 1) -> cgen.Generable:
    """`width` is that of a temporary which has a value for each lane."""
    array, ops, renderer = module.array(name), module.ops, module.renderer
    length = f"[{max(math.prod(array.shape), 1)}]"
    if array.is_register:
        dtype = ops.computed_in(array.type)
        if width > 1 and dtype.kind == "c":
            raise NotVectorizable("OpenCL has no vectors of complex numbers")
        declared = f"{ops.type_name(dtype, width)} {array.c_name}{length * bool(array.shape)}"
    else:
        declared = renderer.array(array.space, array.stored, array.c_name + length)
        declared = renderer.aligned(declared, module.target.array_alignment)
    initial = module.nest.temporaries[name].initializer
    if initial is None:
        return cgen.Statement(declared)
    items = np.asarray(initial).astype(array.dtype).ravel()
    items = items.view(array.stored) if is_half(array.dtype) else items
    values = (_initial_value(item, renderer) for item in items)
    lines = textwrap.wrap(", ".join(values) or "0", 96)
    return cgen.Assign(declared, "{" + "".join(f"\n  {line}" for line in lines) + "}")


def _initial_value(item: Expr, renderer: Renderer) -> str:
    if item.dtype.kind == "c":
        parts = (_initial_value(part, renderer) for part in (item.real, item.imag))
        return renderer.complex_initializer(*parts)
    return text(renderer.literal(item.item(), item.dtype))
