"""Finding a rule again where it was inlined.

Each reduction is a loop of its own, so a rule that reduces is spelled out wherever it is invoked
more than once, with `k`, `k_1`, ... for its iname.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import Reduction
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft, Item
from polyfuse.ir.expressions import Expr, call, identical, name_of, operands, same_operator
from polyfuse.ir.rules import expand_rules, reduction_inames
from polyfuse.transform.memory.uses import Use, visit_uses


def with_rule_folded(draft: Draft, item: Item, name: str, sweep: Collection[str]) -> Item:
    """`item` with the rule's body, inside the `sweep` loops, as an invocation.

    The invocations share their reductions' inames, so they must all be replaced before a build.
    """
    rule = draft.rules[name]
    body = expand_rules(rule.expression, draft.rules)
    own = reduction_inames(body)
    if not own:
        return item
    scopes = dict(item.regions)

    def invocation(use: Use) -> Expr | None:
        found: dict[str, Any] = dict.fromkeys([*rule.arguments, *own])
        if not _matches(body, use.node, found) or any(v is None for v in found.values()):
            return None
        names = {name_of(found[iname]): iname for iname in own}
        around = use.loops.difference(names)
        if sweep and around.isdisjoint(sweep):
            return None
        for loops, region in item.regions.items():
            if around < loops <= around.union(names):
                renamed = frozenset(names.get(iname, iname) for iname in loops)
                scopes.setdefault(renamed, regions.rename(region, names))
        values = [found[argument] for argument in rule.arguments]
        return call(name, *values) if values else p.Variable(name)

    return Item(visit_uses(draft.base, item, invocation).insn, scopes)


def _matches(pattern: Expr, node: Expr, found: dict[str, Any]) -> bool:
    """Whether `node` is `pattern` with some values for the names in `found`, which it fills in."""
    if isinstance(pattern, p.Variable) and pattern.name in found:
        if found[pattern.name] is None:
            found[pattern.name] = node
        return identical(found[pattern.name], node)
    if isinstance(pattern, Reduction) and isinstance(node, Reduction):
        counters = [tuple(map(p.Variable, each.inames)) for each in (pattern, node)]
        return pattern.operation == node.operation and _matches(
            (counters[0], pattern.expr), (counters[1], node.expr), found
        )
    pairs = zip(operands(pattern), operands(node))
    return same_operator(pattern, node) and all(_matches(*pair, found) for pair in pairs)
