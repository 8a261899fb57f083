"""A name and a region for every loop of a kernel's text."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import Reduction
from polyfuse.errors import KernelError, unknown_name
from polyfuse.frontend.declarations import Declarations
from polyfuse.frontend.text import ForBlock, InstructionLine
from polyfuse.frontend.written_domains import WrittenDomains
from polyfuse.ir import regions
from polyfuse.ir.draft import Item
from polyfuse.ir.expressions import (
    Expr,
    free_names,
    rewrite,
)
from polyfuse.ir.instructions import expressions_of, map_expressions
from polyfuse.ir.rules import expand_rules, reduction_inames, rules_that_mention

Renaming = Mapping[str, str]
"""For each iname of the text, its loop."""


class LoopNamer:
    """Gives each loop a name of its own: `j`, then `j_1`, `j_2`, in text order."""

    def __init__(
        self,
        written: WrittenDomains,
        rules: Mapping[str, Any],
        lines: Sequence[InstructionLine],
        declarations: Declarations,
    ) -> None:
        self.order: list[str] = []
        self._written, self._rules = written, rules
        self._temporaries = list(declarations.temporaries)
        used = free_names(tuple(expressions_of(line.insn, rules) for line in lines))
        self._taken = used.union(declarations.names, written.inames, written.parameters, rules)
        self._rules_with_inames = rules_that_mention(rules, written.inames)
        # A loop that belongs to one rule alone keeps its name, so that the rule stays whole.
        in_rules = [iname for rule in rules.values() for iname in reduction_inames(rule.expression)]
        self._rule_loops = {iname for iname in in_rules if in_rules.count(iname) == 1}
        for line in lines:
            self._rule_loops -= line.insn.within_inames
            self._rule_loops -= reduction_inames(expressions_of(line.insn, {}))
        self._block_names: dict[ForBlock, str] = {}
        self._regions: dict[frozenset[str], Any] = {}

    def _name(self, iname: str, wanted: str | None = None) -> str:
        name = iname
        if iname in self._rule_loops and iname in self.order:
            self.order.remove(iname)
        elif iname in self.order or wanted:
            name = wanted or iname
            copies = (f"{wanted or iname}_{number}" for number in count(0 if wanted else 1))
            while name in self._taken or name in self.order:
                name = next(copies)
        self.order.append(name)
        return name

    def _region(self, names: Mapping[str, str]) -> tuple[frozenset[str], Any]:
        loops = frozenset(names.values())
        if loops not in self._regions:
            region = self._written.region(frozenset(names), self._temporaries)
            self._regions[loops] = regions.rename(region, names)
        return loops, self._regions[loops]

    def name_loops(self, line: InstructionLine) -> Item:
        names = {}
        for block in line.blocks:
            if block.iname in line.duplicates:
                wanted = line.duplicates[block.iname] or block.iname
                names[block.iname] = self._name(block.iname, wanted)
                continue
            if block not in self._block_names:
                self._block_names[block] = self._name(block.iname)
            names[block.iname] = self._block_names[block]
        scopes = dict([self._region(names)])
        given: dict[str, list[str]] = {}

        def new_names(inames: Sequence[str], names: Renaming, outer: frozenset[str]) -> Renaming:
            for iname in set(inames).difference(self._written.inames):
                known = unknown_name("iname", iname, self._written.inames)
                raise KernelError(f"In `{line.text}`: {known}")
            own = {iname: self._name(iname) for iname in inames}
            for iname, name in own.items():
                given.setdefault(iname, []).append(name)
            region = self._region({**names, **own})[1]
            scopes[outer.union(own.values())] = region.intersect(scopes[outer])
            return own

        def same_names(inames: Sequence[str], *_: Any) -> Renaming:
            return {iname: given[iname].pop(0) for iname in inames}

        def expand(expr: Expr) -> Expr:
            return expand_rules(expr, self._rules, self._rules_with_inames.__contains__)

        own_loops = frozenset(names.values())
        rename = partial(_renamed, names=names, outer=own_loops)
        plain = map_expressions(line.insn, expand)
        insn = map_expressions(plain, partial(rename, choose=new_names))
        if plain != line.insn:
            # A rule that names a loop can stay a rule only where that loop keeps its name.
            with suppress(KernelError, LookupError):
                folded = map_expressions(line.insn, partial(rename, choose=same_names))
                insn = folded if map_expressions(folded, expand) == insn else insn
        return Item(insn.copy(within_inames=own_loops, within_inames_is_final=True), scopes)


def _renamed(
    expr: Expr, names: Renaming, outer: frozenset[str], choose: Callable[..., Renaming]
) -> Expr:
    """With `names` for the loops around it, and what `choose` gives for those of its reductions."""

    def rule(node: Expr) -> Expr | None:
        if isinstance(node, p.Variable):
            is_renamed = names.get(node.name, node.name) != node.name
            return p.Variable(names[node.name]) if is_renamed else node
        if not isinstance(node, Reduction):
            return None
        own = choose(node.inames, names, outer)
        body = _renamed(node.expr, {**names, **own}, outer.union(own.values()), choose)
        return replace(node, inames=tuple(own.values()), expr=body)

    return rewrite(expr, rule)
