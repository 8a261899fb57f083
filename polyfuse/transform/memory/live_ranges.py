"""One temporary that serves unrelated loops, split into one for each."""

from __future__ import annotations

from collections.abc import Collection

from polyfuse.analysis.accesses import Model
from polyfuse.analysis.dataflow import sources
from polyfuse.ir import tags
from polyfuse.ir.draft import Draft, Item
from polyfuse.ir.expressions import Expr, map_operands, name_of, rename_variables, with_name
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Nest
from polyfuse.ir.rules import expand_rules

_Use = tuple[str, bool]
"""An instruction's id, and whether its write is meant or its reads."""


def with_separate_live_ranges(
    kernel: Kernel, inames: Collection[str], names: Collection[str] | None = None
) -> Kernel:
    """Rename temporaries so that the uses in these loops can be private. Nothing is checked."""
    nest = kernel.nest
    shared = [
        name
        for name in (kernel.entry.temporary_variables if names is None else names)
        if len({user.instruction for user in nest.writers(name)}) > 1
        and any(
            0 < sum(iname in user.loops for user in nest.users[name]) < len(nest.users[name])
            for iname in inames
            if not (
                tags.is_hardware(nest.tags[iname]) and nest.axis(iname) in nest.private_axes[name]
            )
        )
        and not any(name in nest.bound_variables(user) for user in nest.users[name])
    ]
    ranges = {name: _live_ranges(nest, name) for name in shared}
    if all(len(groups) == 1 for groups in ranges.values()):
        return kernel
    draft = Draft(kernel)
    for name, groups in ranges.items():
        for group in groups[1:]:
            fresh = draft.fresh_name(name)
            draft.temporaries[fresh] = draft.temporaries[name].copy(name=fresh)
            draft.items = [_renamed(draft, item, name, fresh, group) for item in draft.items]
    return draft.build()


def _live_ranges(nest: Nest, name: str) -> list[set[_Use]]:
    model = Model.of(nest)
    groups: list[set[_Use]] = []
    for access in model.by_array[name]:
        linked = {(access.statement.instruction, access.is_write)}
        if not access.is_write:
            writes = sources(model, access).writes
            linked.update((write.statement.instruction, True) for write, _ in writes)
        joined = [group for group in groups if group & linked]
        place = groups.index(joined[0]) if joined else len(groups)
        groups = [group for group in groups if group not in joined]
        groups.insert(place, linked.union(*joined))
    return groups


def _renamed(draft: Draft, item: Item, old: str, new: str, group: set[_Use]) -> Item:
    if (item.id, False) not in group and (item.id, True) not in group:
        return item

    def in_reads(expr: Expr) -> Expr:
        if (item.id, False) not in group:
            return expr
        return rename_variables(expand_rules(expr, draft.rules), {old: new})

    targets = [map_operands(target, in_reads) for target in item.insn.assignees]
    if (item.id, True) in group:
        targets = [with_name(t, new) if name_of(t) == old else t for t in targets]
    fields = {"assignee": targets[0]} if len(targets) == 1 else {"assignees": tuple(targets)}
    return item.mapped(in_reads).copy(**fields)
