"""Which stores of a CPU's vector loop bypass the caches.

An ordinary store would first fetch each line, only to overwrite it.
"""

from __future__ import annotations

import pymbolic.primitives as p

from polyfuse.codegen.expressions import ExpressionWriter
from polyfuse.codegen.module import Module
from polyfuse.codegen.printer import term
from polyfuse.codegen.scope import Scope
from polyfuse.codegen.vector.addresses import memory_step
from polyfuse.ir.expressions import indices, multiply, name_of, walk
from polyfuse.ir.nest import Loop
from polyfuse.ir.statements import Statement

_MOST_READS = 10
"""With more, and a square root, a loop is bound by its arithmetic. Streaming only slows it."""


def streamable(module: Module, loop: Loop, scope: Scope, element_bytes: int) -> list[Statement]:
    """The stores that fill whole lines of an output that nothing reads. `scope` is the loop's."""
    nest = module.nest
    if module.target.kind != "cpu" or scope.mask is not None:
        return []
    if module.signature.dry_run or element_bytes < 4:
        return []
    stores = [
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
    nodes = list(walk([statement.value for statement in loop.statements]))
    has_root = any(isinstance(node, p.Call) and name_of(node) == "sqrt" for node in nodes)
    reads = sum(bool(indices(node)) for node in nodes)
    return [] if has_root and reads > _MOST_READS * len(stores) else stores


def exceeds_cache(module: Module, statement: Statement, scope: Scope) -> str:
    """The run-time test whether the output, beside its inputs, is too large to stay cached."""
    array = module.array(name_of(statement.target))
    arguments = map(module.array, module.nest.arrays.keys() - module.nest.temporaries.keys())
    alike = sum(len(each.shape) >= len(array.shape) for each in arguments)
    share = 2 if alike <= 2 else 3
    least = module.target.shared_cache_bytes // share // array.stored.itemsize
    elements = ExpressionWriter(module, scope).index(multiply(*array.shape))
    return f"{term(elements.code)} >= {least}"
