"""Replacing loops by others: the operation behind splitting, joining, skewing and renaming."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import pymbolic.primitives as p

from polyfuse.adapter import Reduction
from polyfuse.analysis.checker.origins import Origin
from polyfuse.errors import TransformError
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft, Item
from polyfuse.ir.expressions import (
    Expr,
    contains,
    free_names,
    map_operands,
    rewrite,
    simplify_index,
    substitute,
)
from polyfuse.ir.instructions import with_dependencies
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.ordering import forced_nesting, nested, order_instructions
from polyfuse.ir.regions import Region
from polyfuse.ir.rules import rules_that_mention


class Remapping:
    """The old inames, as expressions in the `new` ones and in enclosing loops."""

    def __init__(
        self,
        values: Mapping[str, Expr],
        new: Sequence[str],
        convert: Callable[[Region], Region] | None = None,
        extra: Region = regions.EVERYWHERE,
    ) -> None:
        self.values, self.new = values, tuple(new)
        self._convert = convert or (lambda r: regions.substitute(r, values).intersect(extra))
        self._regions: dict[int, tuple[Region, Region]] = {}

    @staticmethod
    def renaming(names: Mapping[str, str]) -> Remapping:
        return Remapping({old: p.Variable(new) for old, new in names.items()}, list(names.values()))

    def _loops(self, loops: frozenset[str]) -> frozenset[str]:
        is_outside = loops.isdisjoint(self.values)
        return loops if is_outside else loops.difference(self.values).union(self.new)

    def expression(self, expr: Expr, data: Collection[str] = ()) -> Expr:
        """An index is simplified unless it reads an array or one of `data`.

        Those may have a type that wraps, so the checker compares such an index term by term.
        """

        def index(old: Expr) -> Expr:
            new = self.expression(old, data)
            reads = contains(old, p.Subscript)
            return new if reads or not free_names(old).isdisjoint(data) else simplify_index(new)

        def rule(node: Expr) -> Expr | None:
            if isinstance(node, Reduction):
                kept = [iname for iname in node.inames if iname not in self.values]
                inames = (*kept, *self.new) if len(kept) < len(node.inames) else node.inames
                return replace(node, inames=inames, expr=self.expression(node.expr, data))
            if isinstance(node, p.Subscript) and not free_names(node.index).isdisjoint(self.values):
                return map_operands(node, index)
            return substitute(node, self.values) if isinstance(node, p.Variable) else None

        return rewrite(expr, rule)

    def item(self, item: Item, loop_names: Collection[str], data: Collection[str]) -> Item:
        needed = free_names(tuple(self.values.values())).intersection(loop_names) - set(self.new)
        scopes = {}
        for loops, region in item.regions.items():
            if not loops.isdisjoint(self.values):
                for missing in sorted(needed.union(self.values) - loops):
                    inside = min(loops.intersection(self.values))
                    raise TransformError(
                        f"Part of instruction {item.id!r} is in the loop {inside} but not in "
                        f"{missing}. Distribute the loop or realize the reduction first."
                    )
                for twice in sorted(loops.difference(self.values).intersection(self.new)):
                    raise TransformError(f"Instruction {item.id!r} is in the loop {twice} already.")
                if id(region) not in self._regions:
                    self._regions[id(region)] = (region, self._convert(region))
                region = self._regions[id(region)][1]
            scopes[self._loops(loops)] = region
        insn = item.mapped(lambda expr: self.expression(expr, data)).insn
        return Item(insn.copy(within_inames=self._loops(item.own_loops)), scopes)

    def apply(self, draft: Draft, ids: Collection[str] | None = None) -> dict[str, Origin]:
        """Rewrite the draft's instructions, or those with the given ids, and its loop order."""
        users = [item for item in draft.items if not item.all_loops.isdisjoint(self.values)]
        chosen = {item.id for item in users if ids is None or item.id in ids}
        if not chosen:
            raise TransformError(
                f"No matching instruction is in the loop {', '.join(self.values)}."
            )
        is_total, data = len(chosen) == len(users), draft.data
        for name in rules_that_mention(draft.rules, self.values) if is_total else ():
            rule = draft.rules[name]
            if self.values.keys().isdisjoint(rule.arguments):
                draft.rules[name] = replace(rule, expression=self.expression(rule.expression, data))
        for position, item in enumerate(draft.items):
            if item.id in chosen:
                item = item if is_total else draft.without_rules_over(item, self.values)
                draft.items[position] = self.item(item, draft.loop_order, data)

        slots = [n for n, iname in enumerate(draft.loop_order) if iname in self.values]
        arriving = [i for i in self.new if i in self.values or i not in draft.loop_order]
        groups = [[i] for i in arriving] if len(arriving) == len(slots) else [arriving]
        placed = dict(zip(slots, groups))
        order = []
        for position, iname in enumerate(draft.loop_order):
            order += [] if iname in arriving else [iname]
            order += placed.get(position, [])
        draft.loop_order = order
        return {name: Origin(name, self.values) for name in chosen}


def solved_for(graph: Region, name: str, unknowns: Collection[str]) -> Expr | None:
    """One of a map's inputs in terms of its outputs, or None if those don't determine it.

    `graph` relates the two, and `unknowns` are all the inputs.
    """
    alone = regions.without(graph, [other for other in unknowns if other != name]).compute_divs()
    if not regions.over(alone, [name]).is_singleton():
        return None
    function = regions.extreme(alone, name, upper=True)
    return None if function is None else regions.to_expression(function)


def rename_loops(
    draft: Draft, names: Mapping[str, str], ids: Collection[str] | None = None
) -> dict[str, Origin]:
    """Rename loops one at a time, since an instruction may be in only some of them."""
    origins: dict[str, Origin] = {}
    for old, new in names.items():
        for name, origin in Remapping.renaming({old: new}).apply(draft, ids).items():
            origins[name] = Origin(name, {**origins.get(name, origin).inames, **origin.inames})
    return origins


def enclosing_their_statements(kernel: Kernel, inames: Collection[str]) -> Kernel:
    """A loop that has gained statements may have to move out, to enclose them all."""
    pairs = {pair for pair in forced_nesting(kernel.entry) if pair[0] in inames}
    return kernel.with_entry(kernel.entry, nested(kernel.loop_order, pairs))


def with_loops_gathered(kernel: Kernel) -> Kernel:
    """The kernel with each loop's statements brought together, as far as their variables allow."""
    entry = with_dependencies(kernel.entry)
    positions = {insn.id: position for position, insn in enumerate(entry.instructions)}
    ordered = order_instructions(entry, kernel.loop_order, positions)
    by_id = kernel.entry.id_to_insn
    return kernel.with_entry(kernel.entry.copy(instructions=[by_id[insn.id] for insn in ordered]))
