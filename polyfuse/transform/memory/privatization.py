"""Giving each iteration of a loop its own copy of a temporary."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polyfuse.adapter import LinearSubscript
from polyfuse.errors import TransformError
from polyfuse.ir.draft import Draft
from polyfuse.ir.expressions import Expr, element, free_names, indices, map_references
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.rules import rules_that_mention
from polyfuse.ir.variables import with_shape
from polyfuse.transform.core import proved, transform
from polyfuse.transform.selection import Names, inames_of, known


def with_leading_axes(
    draft: Draft, array: Any, extents: Sequence[Expr], index: Sequence[Expr]
) -> None:
    """Put more axes in front of a variable's, and their indices in front in every access."""

    def expanded(node: Expr) -> Expr:
        if isinstance(node, LinearSubscript):
            raise TransformError(
                f"`{node}` depends on the shape of {array.name!r}. Index each axis."
            )
        return element(array.name, [*index, *indices(node)])

    users = rules_that_mention(draft.rules, [array.name])
    draft.update(lambda item: draft.without_rules_over(item, [array.name]))
    draft.update(lambda item: item.mapped(lambda e: map_references(e, [array.name], expanded)))
    draft.rules = {name: rule for name, rule in draft.rules.items() if name not in users}
    draft.redeclare(with_shape(array, (*extents, *array.shape), "C"))


def expand_temporary(
    draft: Draft, name: str, inames: Sequence[str], *, only_if_unindexed: bool = False
) -> None:
    nest = draft.base.nest
    if only_if_unindexed:
        indexed = free_names([indices(writer.target) for writer in nest.writers(name)])
        inames = [iname for iname in inames if iname not in indexed]
    if not inames:
        return
    if any(name in nest.bound_variables(user) for user in nest.users[name]):
        raise TransformError(f"{name!r} is a loop bound, so it must stay a scalar.")
    extents, offsets = list(map(nest.extent, inames)), list(map(nest.offset, inames))
    with_leading_axes(draft, draft.temporaries[name], extents, offsets)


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
