"""A function's own statements as Python code that runs one by one, on variables in cells."""

from __future__ import annotations

import ast
import builtins
import copy
import math
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from polyfuse.imperative.python.names import SCOPES, declared_in, own_nodes, parameters_of
from polyfuse.imperative.python.source import FUTURES, Definition

_NEED_THEIR_FRAME = ("super", "locals", "vars", "dir", "eval", "exec")
_LIBRARY_NAMES = {
    x for each in (builtins, math, np, np.ndarray, list, dict, set, str) for x in dir(each)
}
"""A call by such a name is hardly ever that of a helper, and asking would slow it."""
CALLEE, _ARGUMENT = "_polyfuse_callee", "_polyfuse_argument"


def body_of(definition: Definition) -> list[ast.stmt]:
    if isinstance(definition, ast.Lambda):
        return [ast.copy_location(ast.Return(definition.body), definition.body)]
    return definition.body


def why_inseparable(definition: Definition) -> str | None:
    for node in own_nodes(*body_of(definition)):
        if isinstance(node, ast.Yield | ast.YieldFrom):
            return "it is a generator"
        if isinstance(node, ast.Name) and node.id in _NEED_THEIR_FRAME:
            return f"it uses {node.id}()"
    return None


class _Exits(ast.NodeTransformer):
    """A statement that leaves its block returns how, and with what."""

    _loops = 0

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, SCOPES) else super().visit(node)

    def _leave(self, node: ast.stmt, how: str, value: ast.expr | None = None) -> ast.stmt:
        pair = ast.Tuple([ast.Constant(how), value or ast.Constant(None)], ast.Load())
        return ast.copy_location(ast.Return(pair), node)

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return self._leave(node, "return", node.value and self.visit(node.value))

    def visit_Break(self, node: ast.Break | ast.Continue) -> ast.stmt:
        return node if self._loops else self._leave(node, type(node).__name__.lower())

    def visit_For(self, node: ast.For | ast.While) -> ast.stmt:
        otherwise, node.orelse = list(map(self.visit, node.orelse)), []
        self._loops += 1
        self.generic_visit(node)
        self._loops -= 1
        node.orelse = otherwise
        return node

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        """A nonlocal name can't be annotated."""
        plain = ast.Assign([node.target], self.visit(node.value)) if node.value else ast.Pass()
        return ast.copy_location(plain, node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if getattr(node.func, "id", getattr(node.func, "attr", None)) not in _LIBRARY_NAMES:
            node.func = ast.Call(ast.Name(CALLEE, ast.Load()), [node.func], [])
        return node

    visit_Continue, visit_While, visit_Nonlocal = visit_Break, visit_For, visit_Global


class StatementCode:
    """Each code object is a closure over all of `names`, which are sorted."""

    def __init__(self, code: types.CodeType, definition: Definition, callee: Any) -> None:
        """`callee` takes each function that is about to be called, and gives the one to call."""
        self._code, self._callee = code, types.CellType(callee)
        self.names = sorted({*code.co_varnames, *code.co_cellvars, *code.co_freevars, CALLEE})
        self._globals = sorted(declared_in(ast.Global, *body_of(definition)))
        self._cells_code = self._of_parameters(definition.args)
        self._binder: tuple[Any, Any] = None, None

    def cells(self, function: Any, args: Any, kwargs: Any) -> tuple[types.CellType, ...]:
        """Those of a new call. Python itself binds the arguments."""
        latest, binder = self._binder
        if latest is not function:
            cells = dict(zip(self._code.co_freevars, function.__closure__ or ()))
            closure = tuple(cells.get(name, self._callee) for name in self._cells_code.co_freevars)
            binder = types.FunctionType(self._cells_code, {}, None, None, closure)
            self._binder = function, binder
        binder.__defaults__, binder.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        return binder(*args, **kwargs)

    def _of_parameters(self, given: ast.arguments) -> types.CodeType:
        arguments, free = copy.deepcopy(given), [*self._code.co_freevars, CALLEE]
        arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
        for parameter in (x for x in ast.walk(arguments) if isinstance(x, ast.arg)):
            parameter.annotation = None
        bound = {*parameters_of(arguments), *free}
        unbound = "".join(f"if False: {name} = None\n" for name in self.names if name not in bound)
        body = ast.parse(f"{unbound}return (lambda: ({', '.join(self.names)},)).__closure__").body
        return self._compiled(free, arguments, body)

    def of_statements(self, block: Sequence[ast.stmt]) -> types.CodeType:
        """It returns None, or how it left the block and with what."""
        return self._closure([_Exits().visit(copy.deepcopy(node)) for node in block])

    def of_expression(self, node: ast.expr) -> types.CodeType:
        return self._closure([ast.copy_location(ast.Return(node), node)])

    def of_target(self, target: ast.expr) -> types.CodeType:
        """It assigns its argument."""
        assignment = ast.Assign([target], ast.Name(_ARGUMENT, ast.Load()))
        return self._closure([ast.copy_location(assignment, target)], _ARGUMENT)

    def of_loop_over_argument(self, loop: ast.For) -> types.CodeType:
        own = _Exits().visit(copy.deepcopy(loop))
        own.iter = ast.Name(_ARGUMENT, ast.Load())
        return self._closure([own], _ARGUMENT)

    def _closure(self, body: list[ast.stmt], *parameters: str) -> types.CodeType:
        declarations: list[ast.stmt] = [ast.Nonlocal(self.names)]
        declarations += [ast.Global(self._globals)] if self._globals else []
        arguments = ast.arguments([], list(map(ast.arg, parameters)), None, [], [], None, [])
        return self._compiled(self.names, arguments, declarations + body)

    def _compiled(self, free: Sequence[str], arguments: ast.arguments, body: Any) -> types.CodeType:
        own = self._code
        module: Any = ast.parse(f"def outer({', '.join(free)}):\n def {CALLEE}_part(): pass")
        inner = module.body[0].body[0]
        inner.args, inner.body = arguments, body
        inner.lineno = inner.end_lineno = own.co_firstlineno
        ast.fix_missing_locations(module)
        code = compile(module, own.co_filename, "exec", own.co_flags & FUTURES, dont_inherit=True)
        for _ in range(2):
            code = next(each for each in code.co_consts if isinstance(each, types.CodeType))
        return code.replace(co_name=own.co_name, co_qualname=own.co_qualname)
