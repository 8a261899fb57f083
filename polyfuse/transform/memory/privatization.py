"""Giving each iteration of a loop its own copy of a temporary."""

from __future__ import annotations

from collections.abc import Sequence

from polyfuse.adapter import LinearSubscript
from polyfuse.errors import TransformError
from polyfuse.frontend.shapes import with_shape
from polyfuse.ir.draft import Draft
from polyfuse.ir.expressions import (
    Expr,
    add,
    element,
    free_names,
    indices,
    is_reference,
    name_of,
    rewrite,
    subtract,
)
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.rules import expand_rules
from polyfuse.transform.core import proved, transform
from polyfuse.transform.selection import Names, inames_of, known


def with_leading_indices(draft: Draft, name: str, leading: Sequence[Expr]) -> None:
    """Put more indices in front of every access to a variable."""

    def rule(node: Expr) -> Expr | None:
        if isinstance(node, LinearSubscript) and name_of(node) == name:
            raise TransformError(f"`{node}` depends on the shape of {name!r}. Index each axis.")
        if is_reference(node) and name_of(node) == name:
            return element(name, [*leading, *(rewrite(index, rule) for index in indices(node))])
        return None

    users = {
        r
        for r, body in draft.rules.items()
        if name in free_names(expand_rules(body.expression, draft.rules))
    }
    draft.items = [
        item.mapped(lambda expr: rewrite(expand_rules(expr, draft.rules, users.__contains__), rule))
        for item in draft.items
    ]
    draft.rules = {r: body for r, body in draft.rules.items() if r not in users}


def expand_temporary(
    draft: Draft, name: str, inames: Sequence[str], *, only_if_unindexed: bool = False
) -> None:
    nest = draft.base.nest
    if only_if_unindexed:
        writers = [user for user in nest.users[name] if user.writes == name]
        indexed = free_names(tuple(indices(writer.target) for writer in writers))
        inames = [iname for iname in inames if iname not in indexed]
    if not inames:
        return
    if any(name in nest.bound_variables(user) for user in nest.users[name]):
        raise TransformError(f"{name!r} is a loop bound, so it must stay a scalar.")
    lengths = [
        subtract(add(nest.bound(i, upper=True), 1), nest.bound(i, upper=False)) for i in inames
    ]
    temporary = draft.temporaries[name]
    draft.temporaries[name] = with_shape(temporary, (*lengths, *temporary.shape), "C")
    with_leading_indices(draft, name, [nest.offset(iname) for iname in inames])


@transform
def privatize_temporaries_with_inames(
    kernel: Kernel, privatizing_inames: Names, only_var_names: Names | None = None
) -> Kernel:
    """Add an axis for each loop to the temporaries that are used only inside it.

    Before: `for i: t = x[i]; y[i] = t`. After: `for i: t[i] = x[i]; y[i] = t[i]`.
    """
    nest, draft = kernel.nest, Draft(kernel)
    inames = sorted(inames_of(kernel, privatizing_inames), key=kernel.loop_order.index)
    named = known("temporary", only_var_names, draft.temporaries)
    for name in named or sorted(draft.temporaries.keys() & nest.written):
        inside = [i for i in inames if all(i in user.loops for user in nest.users[name])]
        if named and inside != inames:
            outside = min(set(inames) - set(inside))
            raise TransformError(f"{name!r} is also used outside the loop {outside}.")
        expand_temporary(draft, name, inside, only_if_unindexed=True)
    if draft.temporaries == kernel.entry.temporary_variables:
        return kernel
    return proved(kernel, draft.build())
