"""Replacing the marks of `ir/conversions.py` by what they mean at known types."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from constantdict import constantdict

from polyfuse.analysis.accesses import Model
from polyfuse.analysis.types.assumptions import require_assumptions
from polyfuse.analysis.types.inference import Types
from polyfuse.analysis.types.places import keeping_meaning
from polyfuse.analysis.types.promotion import COUNT
from polyfuse.ir.conversions import has_marks, is_index_mark, is_mark, label_of
from polyfuse.ir.expressions import Expr
from polyfuse.ir.instructions import map_expressions
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Nest
from polyfuse.ir.places import INDEX, Place, rewrite_in_place
from polyfuse.ir.rules import expand_rules


def at_types(nest: Nest, types: Types) -> Nest:
    """The nest as it runs with a call's types, which must meet what its steps have assumed."""
    require_assumptions(nest, types)
    if not has_marks(nest.expressions):
        return nest
    statements = []
    for statement in nest.statements:
        parts = (statement.target, statement.value, statement.guards)
        target, value, guards = _resolved(parts, types, {})
        statements.append(replace(statement, target=target, value=value, guards=guards))
    return replace(nest, statements=tuple(statements))


def with_marks_resolved(kernel: Kernel) -> Kernel:
    """The kernel with a cast, or nothing, for each mark that its declarations settle."""
    if not has_marks(kernel.nest.expressions):
        return kernel
    entry, types = kernel.entry, Model.of(kernel.nest).known_types
    rules = dict(entry.substitutions)
    instructions = [
        map_expressions(insn, lambda expr: _resolved(expr, types, rules))
        for insn in entry.instructions
    ]
    for name, rule in entry.substitutions.items():
        # Only inlining puts marks in a rule, whose arguments then stand for inames.
        own = replace(types, variables=types.variables | dict.fromkeys(rule.arguments, COUNT))
        rules[name] = replace(rule, expression=_resolved(rule.expression, own, rules))
    return kernel.with_entry(
        entry.copy(instructions=instructions, substitutions=constantdict(rules))
    )


def _resolved(expr: Expr, types: Types, rules: Mapping[str, Any]) -> Expr:
    def rule(node: Expr, place: Place) -> Expr | None:
        if not is_mark(node):
            return None
        value = expand_rules(node.child, rules)
        if is_index_mark(node):
            return node.child if place == INDEX else None
        dtype = None
        if label_of(node) is not None:
            type_ = types.if_known(replace(node, child=value))
            if type_ is None:
                return None
            dtype = None if type_.weak else type_.dtype
        return keeping_meaning(node.child, value, dtype, types, place)

    return rewrite_in_place(expr, rule)
