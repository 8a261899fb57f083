"""A name and a region for every loop of a kernel's text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import Reduction
from polyfuse.errors import KernelError, unknown_name
from polyfuse.frontend.declarations import Declarations
from polyfuse.frontend.text import Block, Line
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


class LoopNamer:
    """Gives each loop a name of its own: `j`, then `j_1`, `j_2`, in text order."""

    def __init__(
        self,
        written: WrittenDomains,
        rules: Mapping[str, Any],
        lines: Sequence[Line],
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
        self._block_names: dict[Block, str] = {}
        self._regions: dict[frozenset[str], Any] = {}

    def _name(self, iname: str, wanted: str | None = None) -> str:
        name = iname
        if iname in self._rule_loops and iname in self.order:
            self.order.remove(iname)
        elif iname in self.order or wanted:
            name = wanted or iname
            copies = (f"{wanted or iname}_{number}" for number in count(1))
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

    def name_loops(self, line: Line) -> Item:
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

        def rename(expr: Expr, names: Mapping[str, str], outer: frozenset[str]) -> Expr:
            def rule(node: Expr) -> Expr | None:
                if isinstance(node, p.Variable):
                    is_renamed = names.get(node.name, node.name) != node.name
                    return p.Variable(names[node.name]) if is_renamed else node
                if not isinstance(node, Reduction):
                    return None
                for iname in set(node.inames).difference(self._written.inames):
                    known = unknown_name("iname", iname, self._written.inames)
                    raise KernelError(f"In `{line.text}`: {known}")
                own = {iname: self._name(iname) for iname in node.inames}
                loops = outer.union(own.values())
                scopes[loops] = self._region({**names, **own})[1].intersect(scopes[outer])
                body = rename(node.expr, {**names, **own}, loops)
                return replace(node, inames=tuple(own.values()), expr=body)

            return rewrite(expr, rule)

        def expand(expr: Expr) -> Expr:
            return expand_rules(expr, self._rules, self._rules_with_inames.__contains__)

        own_loops = frozenset(names.values())
        plain = map_expressions(line.insn, expand)
        renamed = map_expressions(plain, lambda expr: rename(expr, names, own_loops))
        # A rule that names a loop can stay a rule only where that loop keeps its name.
        insn = line.insn if renamed == plain else renamed
        return Item(insn.copy(within_inames=own_loops, within_inames_is_final=True), scopes)
