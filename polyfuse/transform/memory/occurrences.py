"""Finding the uses of an array or a rule that a copy will serve."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pymbolic.primitives as p

from polyfuse.errors import TransformError, unknown_name
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft, Item
from polyfuse.ir.expressions import (
    Expr,
    call,
    free_names,
    is_reference,
    map_operands,
    name_of,
    operands,
    rewrite,
    walk,
)
from polyfuse.ir.instructions import expressions_of
from polyfuse.ir.rules import expand_rules, reduction_inames
from polyfuse.transform.memory.extract_subst import with_rule_folded
from polyfuse.transform.memory.staging import StagingBuffer
from polyfuse.transform.memory.uses import Use, visit_uses
from polyfuse.transform.selection import matching


class Occurrences:
    """The occurrences of an array or a rule inside the swept loops."""

    def __init__(
        self,
        draft: Draft,
        heads: Sequence[Expr],
        sweep: Collection[str],
        within: Any,
        writes: bool = False,
    ) -> None:
        """`heads` are the variable's name, each with the tags that a use must have."""
        self._footprints: Sequence[Sequence[Expr]] = [()]
        wanted = heads[0]
        self._tags: list[Any] = [getattr(head, "tags", frozenset()) for head in heads]
        self._draft, self._wanted, self._sweep, self._writes = draft, wanted, sweep, writes
        self._ids, name = matching(draft.base, within), name_of(wanted)
        plain = {n: r for n, r in draft.rules.items() if n != name}
        bodies = {rule: expand_rules(each.expression, plain) for rule, each in plain.items()}
        hiding = {rule for rule in plain if name in map(name_of, _named_nodes(bodies[rule]))}
        if name in draft.rules and not all(self._tags):
            # An invocation whose reduction needed a loop of its own was inlined.
            sizes = {
                r: len(list(walk(expand_rules(plain[r].expression, draft.rules)))) for r in hiding
            }
            for rule in (*sorted(hiding, key=lambda rule: (-sizes[rule], rule)), name):
                if rule == name or not reduction_inames(bodies[rule]):
                    fold = partial(with_rule_folded, draft, name=rule, sweep=sweep)
                    draft.update(fold, self._ids)
        self._hiding, self._folded = hiding, draft.items
        expand = partial(expand_rules, rules=plain, wanted=hiding.__contains__)
        draft.update(lambda item: item.mapped(expand), self._ids if hiding else ())
        self.found: list[Use] = []
        for item in draft.items:
            visit_uses(
                draft.base, item, lambda use: self.found.append(use) if self._is_one(use) else None
            )
        if not self.found:
            where = f" inside {', '.join(sweep)}" if sweep else ""
            hint = " An earlier step may have inlined it." if name in draft.rules else ""
            raise TransformError(f"Nothing {'uses' if writes else 'reads'} {wanted}{where}.{hint}")

    def _is_occurrence(self, node: Expr) -> bool:
        return _is_named(node) and name_of(node) == name_of(self._wanted)

    def _is_one(self, use: Use) -> bool:
        if not self._is_occurrence(node := use.node):
            return False
        head = getattr(node, "aggregate", getattr(node, "function", node))
        return (
            use.item.id in self._ids
            and (self._writes or not use.is_write)
            and (not self._sweep or not use.loops.isdisjoint(self._sweep))
            and any(tags <= getattr(head, "tags", frozenset()) for tags in self._tags)
            and any(self._follows(use, footprint) for footprint in self._footprints)
        )

    def narrow(self, footprints: Sequence[Sequence[Expr]]) -> None:
        """Keep the uses that move like a footprint, if any do: x[j,k] leaves out x[i,k]."""
        names, rank = self._draft.base.entry.all_variable_names(), len(operands(self.found[0].node))
        for footprint in filter(None, footprints):
            if len(footprint) != rank:
                text = ", ".join(map(str, footprint))
                raise TransformError(f"{self._wanted} takes {rank} indices, unlike ({text}).")
            for name in sorted(free_names([i for i in footprint if not isinstance(i, p.Slice)])):
                if not any(_stands_for(name, other) for other in names):
                    raise TransformError(unknown_name("loop or variable", name, names))
        if alike := [u for u in self.found if any(self._follows(u, f) for f in footprints)]:
            self.found, self._footprints = alike, footprints

    @staticmethod
    def _follows(use: Use, footprint: Sequence[Expr]) -> bool:
        return all(
            any(_stands_for(name, iname) for name in free_names(pattern))
            for index, pattern in zip(operands(use.node), footprint)
            if not isinstance(pattern, p.Slice)
            for iname in free_names(index) & use.loops
        )

    def rewritten(self, items: Sequence[Item], rule: Callable[[Use], Expr]) -> list[Item]:
        def visit(use: Use) -> Expr | None:
            return rule(use) if self._is_one(use) else None

        return [visit_uses(self._draft.base, item, visit) for item in items]

    def replace(self, stage: StagingBuffer, name: str) -> None:
        """Use the temporary `name`. Rules around the uses stay rules if they can, so that they can
        be precomputed later."""
        draft = self._draft

        def replaced(items: Sequence[Item]) -> list[Item]:
            return self.rewritten(items, lambda use: stage.slot(name, use))

        def counts(items: Sequence[Item], rules: Mapping[str, Any]) -> list[int]:
            nodes = (_named_nodes(expressions_of(item.insn, rules)) for item in items)
            return [sum(name_of(node) == name for node in each) for each in nodes]

        draft.items = replaced(draft.items)
        rules = self._rules_with_slots(stage, name)
        if rules is not None:
            folded = replaced(self._folded)
            if counts(folded, rules) == counts(draft.items, draft.rules):
                draft.items, draft.rules = folded, rules

    def _rules_with_slots(self, stage: StagingBuffer, name: str) -> dict[str, Any] | None:
        """The rules, with every occurrence in them replaced. None if an argument hides a loop."""
        sample, rules = self.found[0], dict(self._draft.rules)

        def slot(node: Expr) -> Expr | None:
            if not self._is_occurrence(node):
                return None
            inner = map_operands(node, lambda operand: rewrite(operand, slot))
            return stage.slot(name, replace(sample, node=inner))

        offsets = free_names(slot(map_operands(sample.node, lambda _: 0)))
        if not self._hiding or any(offsets.intersection(rules[r].arguments) for r in self._hiding):
            return None
        for rule in filter(self._has_only_uses, self._hiding):
            rules[rule] = replace(rules[rule], expression=rewrite(rules[rule].expression, slot))
        return rules

    def _has_only_uses(self, rule: str) -> bool:
        """Whether no invocation of the rule leads to an occurrence that was left out."""
        rules = dict(self._draft.rules)

        def marked(node: Expr) -> Expr | None:
            return call("'", *operands(node)) if self._is_occurrence(node) else None

        rules[rule] = replace(rules[rule], expression=rewrite(rules[rule].expression, marked))
        found = {(use.item.id, operands(use.node)) for use in self.found}
        hiding = {name: rules[name] for name in self._hiding}
        return all(
            (item.id, operands(node)) in found
            for item in self._folded
            for node in _named_nodes(expressions_of(item.insn, hiding))
            if name_of(node) == "'"
        )

    def are_affine(self) -> bool:
        integers = self._draft.base.nest.integers
        arguments = (index for use in self.found for index in operands(use.node))
        return all(regions.to_affine(index, integers) is not None for index in arguments)


def _stands_for(name: str, iname: str) -> bool:
    """As in loopy, a footprint may name a loop that has since been split into `name_...`."""
    return iname == name or iname.startswith(f"{name}_")


def _named_nodes(expr: Expr) -> list[Expr]:
    return list(filter(_is_named, walk(expr)))


def _is_named(node: Expr) -> bool:
    return is_reference(node) or isinstance(node, p.Call)
