"""`sum`, `any` and `all` of a generator expression, as the loops that they stand for."""

from __future__ import annotations

import ast
from functools import lru_cache
from typing import Any

from polyfuse.imperative.python.names import own_nodes

_ITEMS, _TOTAL = "_polyfuse_items", "_polyfuse_total"


def is_a_fold(function: Any, call: ast.Call) -> bool:
    takes = {sum: (1, 2), any: (1,), all: (1,)}
    counts = next((n for known, n in takes.items() if function is known), ())
    return (
        len(call.args) in counts
        and isinstance(call.args[0], ast.GeneratorExp)
        and not call.keywords
        and not any(isinstance(x, ast.NamedExpr | ast.Starred) for x in own_nodes(*call.args))
    )


@lru_cache(maxsize=1024)
def fold_definition(function: Any, node: ast.GeneratorExp) -> ast.FunctionDef:
    """It takes the first clause's iterable, and the result for no items."""
    total = ast.Name(_TOTAL, ast.Load())
    body: ast.stmt
    if function is sum:
        body = ast.Assign([ast.Name(_TOTAL, ast.Store())], ast.BinOp(total, ast.Add(), node.elt))
    else:
        test = node.elt if function is any else ast.UnaryOp(ast.Not(), node.elt)
        body = ast.If(test, [ast.Return(ast.Constant(function is any))], [])
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            body = ast.If(test, [body], [])
        items = ast.Name(_ITEMS, ast.Load()) if clause is node.generators[0] else clause.iter
        body = ast.For(clause.target, items, [body], [])
    parameters = ast.arguments([], [ast.arg(_ITEMS), ast.arg(_TOTAL)], None, [], [], None, [])
    definition = ast.FunctionDef(function.__name__, parameters, [body, ast.Return(total)], [])
    return ast.fix_missing_locations(ast.copy_location(definition, node))
