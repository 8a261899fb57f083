"""The addresses that a loop steps through, for code that handles them beside its statements."""

from __future__ import annotations

from collections.abc import Iterator

import pymbolic.primitives as p

from polyfuse.codegen.expressions import ExpressionWriter
from polyfuse.codegen.memory import DeclaredArray
from polyfuse.codegen.module import Module
from polyfuse.codegen.printer import text
from polyfuse.codegen.scope import Lanes, Scope
from polyfuse.ir.dtypes import kind_of
from polyfuse.ir.expressions import Expr, add, free_names, indices, multiply, name_of, walk
from polyfuse.ir.nest import Loop
from polyfuse.ir.statements import Statement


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


def movable_reads(
    module: Module, statement: Statement, loop: Loop, scope: Scope
) -> Iterator[tuple[Expr, DeclaredArray]]:
    """The statement's reads of plain numbers that may be made anywhere in the loop."""
    writer = ExpressionWriter(module, scope, statement)
    for read in (node for node in walk(statement.value) if isinstance(node, p.Subscript)):
        array = module.array(name_of(read))
        is_plain = kind_of(array.dtype) in "iuf" and array.dtype == array.stored
        is_kept = name_of(read) not in loop.written
        if is_plain and is_kept and writer.is_always_inside(read, array.shape):
            yield read, array


def integer_address(module: Module, reference: Expr, scope: Scope, ahead: Expr = 0) -> str:
    """The address `ahead` elements past the first lane's."""
    offset = ExpressionWriter(module, scope).index(add(flat_index(module, reference), ahead))
    return f"(ulong)({module.array(name_of(reference)).c_name} + ({text(offset.code)}))"
