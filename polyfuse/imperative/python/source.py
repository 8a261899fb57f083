"""The syntax tree of a function, if its source is still what it was compiled from."""

from __future__ import annotations
import __future__

import ast
import linecache
import operator
import types
import warnings
from functools import lru_cache, reduce
from typing import Any, TypeAlias

from polyfuse.tracing.state.bytecode import code_in

Definition: TypeAlias = ast.FunctionDef | ast.Lambda

FUTURES = reduce(
    operator.or_, (getattr(__future__, name).compiler_flag for name in __future__.all_feature_names)
)


def definition_of(function: types.FunctionType) -> Definition | None:
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    if (found := _find(code, text)) is None:
        linecache.checkcache(code.co_filename)
        found = _find(code, "".join(linecache.getlines(code.co_filename, function.__globals__)))
    return found


@lru_cache(maxsize=1024)
def _find(code: types.CodeType, text: str) -> Definition | None:
    try:
        module = _parsed(text)
    except (SyntaxError, ValueError):
        return None
    for top in module.body:
        matches = (
            [node for node in ast.walk(top) if _is_at(node, code)] if _spans(top, code) else []
        )
        if len(matches) > 1:
            # Lambdas on one line differ in their columns.
            places = [(line, column) for line, _, column, end in code.co_positions() if end]
            matches = [node for node in matches if all(_has(node, place) for place in places)][-1:]
        # A notebook compiles each statement alone, and a module's imports change the bytecode.
        if matches and any(
            code in _codes(text, part, code.co_flags & FUTURES) for part in (top, None)
        ):
            return None if _has_private_names(matches[0], code) else matches[0]  # type: ignore[return-value]
    return None


@lru_cache(maxsize=16)
def _parsed(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text)


@lru_cache(maxsize=16)
def _codes(text: str, statement: ast.stmt | None, flags: int) -> list[types.CodeType]:
    module = ast.Module([statement], []) if statement else _parsed(text)
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings(action="ignore"):
        return list(code_in(compile(module, "", "exec", flags, dont_inherit=True)))


def _first_line(node: Any) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _spans(node: ast.stmt, code: types.CodeType) -> bool:
    return _first_line(node) <= code.co_firstlineno <= (node.end_lineno or 0)


def _is_at(node: ast.AST, code: types.CodeType) -> bool:
    is_named = isinstance(node, Definition) and getattr(node, "name", "<lambda>") == code.co_name
    return is_named and _first_line(node) == code.co_firstlineno


def _has(node: Any, place: tuple[int | None, int | None]) -> bool:
    body = node.body if isinstance(node, ast.Lambda) else node
    return (body.lineno, body.col_offset) <= place < (body.end_lineno, body.end_col_offset)


def _has_private_names(definition: ast.AST, code: types.CodeType) -> bool:
    """In a class, Python respells `__name`, and the tree doesn't show that."""
    names = (getattr(node, "attr", getattr(node, "id", "")) for node in ast.walk(definition))
    return "." in code.co_qualname and any(x[:2] == "__" != x[-2:] for x in names)
