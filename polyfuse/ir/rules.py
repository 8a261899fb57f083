"""Expansion of loopy's substitution rules (`f(x) := ...`)."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import Reduction
from polyfuse.errors import KernelError
from polyfuse.ir import limits
from polyfuse.ir.expressions import (
    Expr,
    free_names,
    is_reference,
    name_of,
    rewrite,
    substitute,
    walk,
)


def invoked_rule(expr: Expr, rules: Collection[str]) -> str | None:
    """The rule that `expr` invokes at its top, if any."""
    name = name_of(expr) if isinstance(expr, p.Call | p.Variable) else None
    return name if name in rules else None


def expand_rules(
    expr: Expr, rules: Mapping[str, Any], wanted: Callable[[str], bool] = lambda name: True
) -> Expr:
    """Replace each invocation of a wanted rule by the rule's body."""
    if not rules:
        return expr
    counts: dict[str, int | None] = {}

    def invocations(body: Expr) -> int:
        names = [n for node in walk(body) if (n := invoked_rule(node, rules)) and wanted(n)]
        for name in names:
            if name not in counts:
                counts[name] = None
                counts[name] = 1 + invocations(rules[name].expression)
            if counts[name] is None:
                raise KernelError(f"The substitution rule {name!r} invokes itself.")
        return sum(counts[name] or 0 for name in names)

    limits.require_within(
        invocations(expr),
        limits.MAX_RULE_INVOCATIONS,
        "The number of rule invocations in one statement",
        "Store some rules' values in temporaries.",
    )

    def expand(node: Expr) -> Expr | None:
        name = invoked_rule(node, rules)
        if name is None or not wanted(name):
            return None
        rule, arguments = rules[name], getattr(node, "parameters", ())
        if len(arguments) != len(rule.arguments):
            raise KernelError(
                f"The rule {name!r} takes {len(rule.arguments)} arguments, "
                f"but `{node}` gives {len(arguments)}."
            )
        body = rewrite(rule.expression, expand)
        values = [rewrite(value, expand) for value in arguments]
        _require_values(node, rule, values)
        captured = free_names(tuple(values)) & reduction_inames(body)
        if captured:
            raise KernelError(
                f"`{node}` passes {min(captured)!r} to a rule that reduces over a loop of that "
                "name. Give the rule's reduction an iname of its own."
            )
        return substitute(body, dict(zip(rule.arguments, values)))

    return rewrite(expr, expand)


def _require_values(invocation: Expr, rule: Any, values: Sequence[Expr]) -> None:
    """A parameter that is only ever indexed would silently stand for the array of its name."""
    nodes = [node for node in walk(rule.expression) if is_reference(node)]
    scalars = {node.name for node in nodes if isinstance(node, p.Variable)}
    arrays = set(map(name_of, nodes)) - scalars
    for parameter, value in zip(rule.arguments, values):
        if parameter in arrays and value != p.Variable(parameter):
            raise KernelError(
                f"`{invocation}` passes an array as {parameter!r}, and a rule takes only values. "
                "Pass an element, or name the array in the rule."
            )


def reduction_inames(expr: Expr) -> set[str]:
    return {iname for node in walk(expr) if isinstance(node, Reduction) for iname in node.inames}


def rules_that_mention(rules: Mapping[str, Any], names: Collection[str]) -> set[str]:
    """The rules that depend on these loops or variables other than through their arguments."""
    found = set()
    for name, rule in rules.items():
        body = expand_rules(rule.expression, rules)
        closed = substitute(body, dict.fromkeys(rule.arguments, 0))
        mentioned = free_names(closed) | reduction_inames(body)
        if not mentioned.isdisjoint(names):
            found.add(name)
    return found
