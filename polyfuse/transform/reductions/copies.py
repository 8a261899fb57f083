"""What the transforms that give a total copies of its own have in common."""

from __future__ import annotations

from polyfuse.analysis.accesses import Model
from polyfuse.errors import TransformError
from polyfuse.ir import tags
from polyfuse.ir.expressions import Expr
from polyfuse.ir.nest import Loop, Nest, loops_in
from polyfuse.ir.reductions import Operation


def exact_start(nest: Nest, name: str, operation: Operation) -> Expr:
    """What a copy starts from. Adding 0.0 would change the sign of a negative zero."""
    known = Model.of(nest).likely_types.variables.get(name)
    # A float would widen a temporary whose type is inferred.
    may_be_float = name not in nest.temporaries or (known is not None and known.kind in "fc")
    return -0.0 if operation.name == "sum" and may_be_float else operation.start


def sequential_loop(nest: Nest, iname: str) -> Loop:
    loop, *others = (each for each in loops_in(nest.body) if each.iname == iname)
    if others or any(tags.is_parallel(nest.tags[i]) for i in (*loop.outer, iname)):
        raise TransformError(f"Loop {iname} must be in one piece, and not yet in a parallel loop.")
    return loop
