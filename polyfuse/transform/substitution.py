"""Between stored values and substitution rules."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import TypeCast

from polyfuse.analysis.types import declared_dtype
from polyfuse.analysis.violations import Violation
from polyfuse.errors import TransformError
from polyfuse.kernel import regions
from polyfuse.kernel.draft import Draft, Item
from polyfuse.kernel.expressions import (
    Expr,
    call,
    free_names,
    indices,
    is_reference,
    linear_form,
    name_of,
    substitute,
    subtract,
)
from polyfuse.kernel.instructions import read_names, scopes_of, written_names
from polyfuse.kernel.kernel import Kernel
from polyfuse.kernel.rules import expand_rules
from polyfuse.transform.core import always_checked, proved, transform
from polyfuse.transform.evidence import proved_or_tested
from polyfuse.transform.selection import Names, inames_of, matching, one_array
from polyfuse.transform.staging import Use, visit_uses


@transform
def assignment_to_subst(
    kernel: Kernel,
    lhs_name: str,
    extra_arguments: Names = (),
    within: Any = None,
    force_retain_argument: bool = False,
) -> Kernel:
    """Compute a variable's value where it is read, by a rule named `<name>_subst`.

    The variable needs a single assignment. A temporary that nothing reads any more goes away; an
    argument is still written. The rule casts to a declared type that may differ from the value's.

    >>> from polyfuse import make_kernel
    >>> knl = make_kernel("{[i,j]: 0<=i<=n and 0<=j<n}", "<> t[i] = 2*x[i] \\n y[j] = t[j+1]")
    >>> print(assignment_to_subst(knl, "t"))
    for j in range(n):
        y[j] = 2*x[j + 1]
    """
    one_array(kernel, lhs_name)
    draft, ids, extra = Draft(kernel), matching(kernel, within), inames_of(kernel, extra_arguments)
    writers = [item for item in draft.items if lhs_name in written_names(item.insn)]
    if len(writers) != 1 or not isinstance(writers[0].insn, lp.Assignment):
        raise TransformError(f"{lhs_name!r} has {len(writers)} assignments, and needs exactly one.")
    (writer,) = writers
    if lhs_name in read_names(writer.insn, draft.rules):
        raise TransformError(f"The assignment to {lhs_name!r} reads {lhs_name!r} itself.")
    offsets = _index_offsets(writer, kernel)
    name = draft.fresh_name(f"{lhs_name}_subst")
    arguments = (*offsets, *extra)
    body = expand_rules(writer.insn.expression, draft.rules)
    formal = {iname: p.Variable(draft.fresh_name(f"{name}_{iname}")) for iname in arguments}
    draft.rules[name] = lp.SubstitutionRule(
        name, tuple(map(name_of, formal.values())), substitute(body, formal)
    )
    needed = free_names(body).intersection(kernel.loop_order).difference(offsets)

    def invocation(use: Use) -> Expr | None:
        if use.is_write or not is_reference(use.node) or name_of(use.node) != lhs_name:
            return None
        for iname in sorted(needed - use.loops):
            raise TransformError(
                f"The value depends on {iname}, and {use.item.id!r} is outside that loop."
            )
        pairs = zip(indices(use.node), offsets.values())
        values = [subtract(index, offset) for index, offset in pairs]
        return call(name, *values, *map(p.Variable, extra)) if arguments else p.Variable(name)

    readers = [
        position
        for position, item in enumerate(draft.items)
        if item.id in ids and lhs_name in read_names(item.insn, draft.rules)
    ]
    if not readers:
        raise TransformError(f"No matching instruction reads {lhs_name!r}.")
    for position in readers:
        item = draft.items[position].mapped(
            lambda expr: expand_rules(expr, kernel.entry.substitutions)
        )
        draft.items[position] = _with_reductions(
            visit_uses(kernel, item, invocation), writer, draft
        )
    still_read = any(lhs_name in read_names(item.insn, draft.rules) for item in draft.items)
    if lhs_name in draft.temporaries and not still_read:
        draft.items.remove(writer)
        del draft.temporaries[lhs_name]
        draft.rules = {
            n: r
            for n, r in draft.rules.items()
            if lhs_name not in free_names(expand_rules(r.expression, draft.rules))
        }
    reduced = writer.all_loops - writer.own_loops
    draft.loop_order.sort(key=reduced.__contains__)
    if (dtype := _narrowing_dtype(kernel, lhs_name, body)) is not None:
        with suppress(Violation), always_checked():
            return proved(kernel, draft.build())
        rule = draft.rules[name]
        draft.rules[name] = rule.copy(expression=TypeCast(dtype, rule.expression))
    return proved_or_tested(kernel, draft.build(), {})


def _narrowing_dtype(kernel: Kernel, name: str, value: Expr) -> np.dtype[Any] | None:
    """The declared type, if storing in it might round or wrap. An index stays affine."""
    dtype = declared_dtype(kernel.nest.arrays[name])
    is_index = dtype in (np.int32, np.int64) and free_names(value) <= kernel.nest.integers
    return None if is_index else dtype


def _index_offsets(writer: Item, kernel: Kernel) -> dict[str, Expr]:
    """For each axis of the target, its iname and what is added to it."""
    offsets: dict[str, Expr] = {}
    for index in indices(writer.insn.assignee):
        form = linear_form(index) or {}
        inames = [name for name in free_names(index) if name in kernel.loop_order]
        if len(inames) != 1 or form.get(inames[0]) != 1 or inames[0] in offsets:
            raise TransformError(
                f"Each index of `{writer.insn.assignee}` must be a different iname, plus an offset."
            )
        offsets[inames[0]] = subtract(index, p.Variable(inames[0]))
    return offsets


def _with_reductions(reader: Item, writer: Item, draft: Draft) -> Item:
    """The reader, with regions for the reductions that it has taken over."""
    scopes = dict(reader.regions)
    reduced = writer.all_loops - writer.own_loops
    for loops in scopes_of(reader.insn, draft.rules):
        if loops not in scopes:
            bounds = writer.regions[writer.own_loops | (loops & reduced)].gist(writer.region)
            for iname in sorted(writer.own_loops.intersection(regions.names_in(bounds))):
                if iname not in loops or iname in free_names(indices(writer.insn.assignee)):
                    raise TransformError(f"The bounds of its reduction depend on {iname}.")
            scopes[loops] = scopes[loops - reduced].intersect(bounds)
    return Item(reader.insn, scopes)
