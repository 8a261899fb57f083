"""A problem's loops, exactly as written, in C and in Python. The sizes are constants.

A printed kernel is Python, so Numba takes it as it is, and the C is translated from its tree.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Collection, Iterator, Mapping
from textwrap import indent

from benchmarks.loops.problem import Problem
from polyfuse.ir.listing import show

_C_HEADER = """
#include <math.h>
#define max(a, b) ((a) > (b) ? (a) : (b))
#define min(a, b) ((a) < (b) ? (a) : (b))
#define abs fabs
#define float64 (double)
"""
_OPERATORS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Eq: "==",
}
_Shapes = dict[ast.Module | ast.For | ast.If, dict[str, list[str]]]
"""The temporaries of the function and of each parallel loop, with their shapes."""


def python_source(
    problem: Problem, sizes: Mapping[str, int], parallel: Collection[str] = ()
) -> str:
    """A function `loops` of the arrays and scalars. The `parallel` loops run over a `prange`."""
    tree, shapes = _listing(problem, parallel)
    for loop in _loops(tree):
        if _iname(loop) in parallel:
            loop.iter = ast.parse("p" + ast.unparse(loop.iter), mode="eval").body
    for scope, temporaries in shapes.items():
        arrays = (f"{name} = empty(({', '.join(s)},))" for name, s in temporaries.items() if s)
        scope.body[:0] = ast.parse("\n".join(arrays)).body
    lines = [
        "from math import sqrt",
        "from numpy import empty, float64",
        *(f"{name} = {size}" for name, size in sizes.items()),
        f"def loops({', '.join([*problem.shapes, *problem.scalars])}):",
        indent(ast.unparse(tree), "    "),
    ]
    return "\n".join(lines) + "\n"


def c_source(problem: Problem, sizes: Mapping[str, int], parallel: Collection[str] = ()) -> str:
    """Arrays have several dimensions, as in PolyBench. The `parallel` loops are for OpenMP."""
    tree, shapes = _listing(problem, parallel)
    parameters = [
        f"double {name}[restrict {shape.replace(',', '][')}]"
        for name, shape in problem.shapes.items()
    ]
    parameters += [f"double {name}" for name in problem.scalars]
    lines = [
        _C_HEADER,
        *(f"#define {name} {size}" for name, size in sizes.items()),
        f"void loops({', '.join(parameters)})",
        *_c_block(tree, shapes),
    ]
    return "\n".join(lines)


def _listing(problem: Problem, parallel: Collection[str]) -> tuple[ast.Module, _Shapes]:
    """Each parallel loop gets temporaries of its own."""
    kernel = problem.kernel()
    # The peers may assume that there are no infinities.
    largest = repr(sys.float_info.max)
    tree = ast.parse(str(kernel).replace("_lowest()", f"-{largest}").replace("_highest()", largest))
    temporaries = {name: list(map(show, t.shape)) for name, t in kernel.nest.temporaries.items()}
    shapes: _Shapes = {tree: temporaries}
    loops = {_iname(loop): loop for loop in _loops(tree)}
    for iname in parallel:
        private = shapes[loops[iname]] = {}
        for node in ast.walk(loops[iname]):
            if isinstance(node, ast.Name) and node.id in temporaries:
                shape, node.id = temporaries[node.id], f"{node.id}_in_{iname}"
                private[node.id] = shape
    return tree, shapes


def _loops(tree: ast.AST) -> list[ast.For]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.For)]


def _iname(loop: ast.For) -> str:
    return ast.unparse(loop.target)


def _c_block(scope: ast.Module | ast.For | ast.If, shapes: _Shapes) -> Iterator[str]:
    yield "{"
    for name, shape in shapes.get(scope, {}).items():
        yield f"double {name}{''.join(f'[{n}]' for n in shape)};"
    for node in scope.body:
        match node:
            case ast.For(ast.Name(i), ast.Call(args=bounds)):
                if node in shapes:
                    yield f"#pragma omp parallel for schedule({_omp_schedule(node)})"
                first, stop = ["0", *map(_c, bounds)][-2:]
                yield f"for (int {i} = {first}; {i} < {stop}; {i}++)"
                yield from _c_block(node, shapes)
            case ast.If(test, orelse=[]):
                yield from (f"if ({_c(test)})", *_c_block(node, shapes))
            case ast.Assign([target], value):
                yield f"{_c(target)} = {_c(value)};"
            case _:
                raise NotImplementedError(ast.unparse(node))
    yield "}"


def _omp_schedule(loop: ast.For) -> str:
    """The rows of a triangle are dealt out in turn, so that the threads get equal work."""
    bounds = (node for inner in _loops(loop) for node in ast.walk(inner.iter))
    is_triangular = any(isinstance(node, ast.Name) and node.id == _iname(loop) for node in bounds)
    return "static, 8" if is_triangular else "static"


def _c(node: ast.expr) -> str:
    match node:
        case ast.Name() | ast.Constant():
            return ast.unparse(node)
        case ast.Subscript(ast.Name(name), index):
            return name + "".join(f"[{_c(each)}]" for each in getattr(index, "elts", [index]))
        case ast.BinOp(left, ast.Pow(), ast.Constant(2)):
            return f"({_c(left)} * {_c(left)})"
        case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
            return f"({_c(left)} {_OPERATORS[type(operator)]} {_c(right)})"
        case ast.UnaryOp(ast.USub(), operand):
            return f"(-{_c(operand)})"
        case ast.IfExp(test, then, otherwise):
            return f"({_c(test)} ? {_c(then)} : {_c(otherwise)})"
        case ast.Call(ast.Name(name), operands):
            return f"{name}({', '.join(map(_c, operands))})"
    raise NotImplementedError(ast.unparse(node))
