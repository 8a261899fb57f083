"""Computing values where they are read: on a GPU that costs less than storing them."""

from __future__ import annotations

from contextlib import suppress

from polyfuse.errors import TransformError
from polyfuse.ir.expressions import free_names, is_integer
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.references import references
from polyfuse.ir.variables import declared_dtype
from polyfuse.schedule.nests import LoopNest
from polyfuse.transform import assignment_to_subst

_MOST_READS = 3


def inlined(kernel: Kernel, nest: LoopNest) -> Kernel:
    """The kernel without those of the nest's large temporary arrays that it can do without."""
    for name in dict.fromkeys(statement.writes or "" for statement in nest.statements):
        if _is_worth_inlining(kernel, name):
            with suppress(TransformError):
                kernel = assignment_to_subst(kernel, name)
    return kernel


def _is_worth_inlining(kernel: Kernel, name: str) -> bool:
    whole = kernel.nest
    temporary = whole.temporaries.get(name)
    # A declared type may round the value.
    if temporary is None or declared_dtype(temporary) or all(map(is_integer, temporary.shape)):
        return False
    users = whole.users[name]
    if any(whole.tags[iname] for user in users for iname in user.loops):
        return False
    uses = [use for user in users for use in references(whole, user) if use.array == name]
    writes = [use for use in uses if use.is_write]
    reads = {(use.statement, use.node) for use in uses if not use.is_write}
    if len(writes) != 1 or len(reads) > _MOST_READS:
        return False
    writer = writes[0].statement
    if any(s.part for s in whole.statements if s.instruction == writer.instruction):
        return False
    # A loop that the index doesn't use would compute the value over and over.
    return all(set(reader.loops) <= free_names(node).union(writer.loops) for reader, node in reads)
