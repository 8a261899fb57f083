"""The addresses that a loop steps through, for code that handles them beside its statements."""

from __future__ import annotations

import pymbolic.primitives as p

from polyfuse.codegen.expressions import ExpressionWriter
from polyfuse.codegen.module import Module
from polyfuse.codegen.printer import text
from polyfuse.codegen.scope import Lanes, Scope
from polyfuse.ir.expressions import Expr, add, free_names, indices, multiply, name_of


def flat_index(module: Module, reference: Expr) -> Expr:
    return add(*map(multiply, indices(reference), module.array(name_of(reference)).strides))


def step_along(iname: str, index: Expr) -> Expr | None:
    """How much an index grows in each iteration, if that is always the same."""
    return Lanes(iname, 2, frozenset(), {iname}).step(index)


def memory_step(module: Module, reference: Expr, iname: str, scope: Scope) -> Expr | None:
    """The same for an element's address, if that needs only the counters and the sizes."""
    shape, index = module.array(name_of(reference)).shape, indices(reference)
    if not isinstance(reference, p.Subscript) or len(index) != len(shape) or None in shape:
        return None
    is_known = free_names(index) <= scope.values.keys()
    return step_along(iname, flat_index(module, reference)) if is_known else None


def integer_address(module: Module, reference: Expr, scope: Scope, ahead: Expr = 0) -> str:
    """The address `ahead` elements past the first lane's."""
    offset = ExpressionWriter(module, scope).index(add(flat_index(module, reference), ahead))
    return f"(ulong)({module.array(name_of(reference)).c_name} + ({text(offset.code)}))"
