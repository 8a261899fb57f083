"""Which local names a piece of a syntax tree binds, and which it needs from before."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from functools import lru_cache

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
SCOPES = (*_DEFINITIONS, ast.Lambda)


def own_nodes(*nodes: ast.AST) -> Iterator[ast.AST]:
    """Those of one scope. A nested definition is there, but not what is in it."""
    for node in nodes:
        yield node
        if not isinstance(node, SCOPES):
            yield from own_nodes(*ast.iter_child_nodes(node))


@lru_cache(maxsize=4096)
def bound_in(*nodes: ast.AST) -> frozenset[str]:
    found: set[str] = set()
    inner = [x.target for x in own_nodes(*nodes) if isinstance(x, ast.comprehension)]
    skipped = set(own_nodes(*inner))
    for node in own_nodes(*nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.update([node.id] * (node not in skipped))
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif name := getattr(node, "name", None) or getattr(node, "rest", None):
            found.add(name)
    return frozenset(found)


def declared_in(kind: type[ast.Global | ast.Nonlocal], *nodes: ast.AST) -> set[str]:
    return {name for node in own_nodes(*nodes) if isinstance(node, kind) for name in node.names}


def parameters_of(arguments: ast.arguments) -> list[str]:
    return [node.arg for node in ast.iter_child_nodes(arguments) if isinstance(node, ast.arg)]


def _read_in(*nodes: ast.AST | None) -> set[str]:
    every = [each for node in nodes if node for each in ast.walk(node)]
    updated = [x.target for x in every if isinstance(x, ast.AugAssign)]
    names = (x for x in every if isinstance(x, ast.Name))
    return {x.id for x in names if not isinstance(x.ctx, ast.Store) or x in updated}


def captured_in(*nodes: ast.AST) -> set[str]:
    """A closure may read them at any time."""
    return _read_in(*(x for x in own_nodes(*nodes) if isinstance(x, (*SCOPES, ast.GeneratorExp))))


def live_before(block: Sequence[ast.stmt], after: set[str], leaving: set[str]) -> set[str]:
    """The names that may be read before they are bound. `leaving` is `after` of a break."""
    live = after
    for node in reversed(block):
        if isinstance(node, ast.Assign):
            definite = {x.id for t in node.targets for x in ast.walk(t) if _is_stored(x)}  # type: ignore[attr-defined]
            live = live - definite | _read_in(node)
        elif isinstance(node, ast.If):
            branches = (live_before(each, live, leaving) for each in (node.body, node.orelse))
            live = _read_in(node.test).union(*branches)
        elif isinstance(node, ast.For | ast.While):
            live = live_at_head(node, live, leaving) | _read_in(getattr(node, "iter", None))
        else:
            jumps = any(isinstance(x, ast.Break | ast.Continue) for x in own_nodes(node))
            live = live | _read_in(node) | (leaving if jumps else set())
    return live


def live_at_head(loop: ast.For | ast.While, after: set[str], leaving: set[str]) -> set[str]:
    body = live_before(loop.body, set(), set())
    if isinstance(loop, ast.For):
        body = body - bound_in(loop.target) | _read_in(loop.target)
    test = _read_in(getattr(loop, "test", None))
    return body | test | after | live_before(loop.orelse, after, leaving)


def _is_stored(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
