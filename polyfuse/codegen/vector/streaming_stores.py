"""Which stores of a CPU's vector loop bypass the caches.

An ordinary store would first fetch each line, only to overwrite it.
"""

from __future__ import annotations

from polyfuse.codegen.expressions import ExpressionWriter
from polyfuse.codegen.module import Module
from polyfuse.codegen.printer import term
from polyfuse.codegen.scope import Scope
from polyfuse.codegen.vector.addresses import memory_step
from polyfuse.ir.expressions import multiply, name_of
from polyfuse.ir.nest import Loop
from polyfuse.ir.statements import Statement

_SHARE_OF_CACHE = 3
"""An output that needs a third of the shared cache, beside its inputs, would not stay in it."""


def streamable(module: Module, loop: Loop, scope: Scope, element_bytes: int) -> list[Statement]:
    """The stores that fill whole lines of an output that nothing reads. `scope` is the loop's."""
    nest = module.nest
    if module.target.kind != "cpu" or scope.mask is not None:
        return []
    if module.signature.dry_run or element_bytes < 4:
        return []
    return [
        statement
        for statement in loop.body
        if isinstance(statement, Statement)
        and statement.writes in nest.outputs
        and not any(statement.writes in user.reads for user in nest.users[statement.writes])
        and module.array(statement.writes).stored.itemsize == element_bytes
        and memory_step(module, statement.target, loop.iname, scope) == 1
        and not statement.guards
        and scope.context.is_subset(statement.region)
        and not ExpressionWriter(module, scope, statement).checked_axes(statement.target)
    ]


def exceeds_cache(module: Module, statement: Statement, scope: Scope) -> str:
    """The run-time test on the size of the statement's output."""
    array = module.array(name_of(statement.target))
    least = module.target.shared_cache_bytes // _SHARE_OF_CACHE // array.stored.itemsize
    elements = ExpressionWriter(module, scope).index(multiply(*array.shape))
    return f"{term(elements.code)} >= {least}"
