"""The rule that puts indices such as `left = (j-1) % n` back into their subscripts."""

from __future__ import annotations

from contextlib import suppress

import pymbolic.primitives as p

from polyfuse.errors import TransformError
from polyfuse.ir.expressions import free_names, indices, is_constant, is_integer, walk
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.statements import Statement
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import NestRule
from polyfuse.target import Target
from polyfuse.transform import assignment_to_subst


class NamedIndices(NestRule):
    """Behind a temporary, an index could be anything: no vector load or dependence test sees it."""

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        counted: dict[str, Statement] = {}
        for statement in nest.statements:
            known = kernel.nest.sizes.union(statement.loops, counted)
            if statement.writes and _is_counted(kernel, statement, known):
                counted[statement.writes] = statement
        nodes = walk([s.expressions for s in nest.statements]) if counted else ()
        used, result = free_names(tuple(map(indices, nodes))), kernel
        for name in reversed(counted):
            if name in used:
                used |= free_names(counted[name].value)
                with suppress(TransformError):
                    inlined = assignment_to_subst(result, name)
                    result = inlined if inlined.steps[-1].evidence == "proved" else result
        return "no temporary in an index follows from the loops" if result is kernel else result


def _is_counted(kernel: Kernel, statement: Statement, known: frozenset[str]) -> bool:
    """Whether it alone sets a scalar temporary, by integer arithmetic on the `known` names."""
    name = statement.writes or ""
    return (
        name in kernel.entry.temporary_variables
        and kernel.nest.sole_definition(name) is statement
        and free_names(statement.value) <= known
        and not any(
            isinstance(node, p.Quotient | p.Call) or (is_constant(node) and not is_integer(node))
            for node in walk(statement.value)
        )
    )
