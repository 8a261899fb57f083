"""A problem's loops, exactly as written, for Numba and for the C compilers.

A printed kernel is Python, so Numba takes it as it is, and the C is translated from its tree.
"""

from __future__ import annotations

import ast
import ctypes
import math
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from textwrap import indent
from typing import Any

import numpy as np

from benchmarks.loops.problem import Problem
from polyfuse.kernel.listing import show

COMPILERS = {
    "gcc": "gcc -O3 -march=native",
    "Polly": "clang-16 -O3 -march=native -mllvm -polly -mllvm -polly-parallel",
}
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


def _listing(problem: Problem) -> tuple[str, dict[str, list[str]]]:
    """The loops, and the shape of each temporary."""
    kernel = problem.kernel()
    text = str(kernel).replace("_lowest()", "-INFINITY").replace("_highest()", "INFINITY")
    return text, {name: list(map(show, t.shape)) for name, t in kernel.nest.temporaries.items()}


def with_numba(problem: Problem, arguments: Mapping[str, Any]) -> Callable[[], None]:
    import numba

    loops, temporaries = _listing(problem)
    arrays = [f"{name} = empty(({', '.join(s)},))\n" for name, s in temporaries.items() if s]
    names = {"empty": np.empty, "sqrt": math.sqrt, "float64": float, "INFINITY": math.inf}
    exec(f"def loops({', '.join(arguments)}):\n" + indent("".join(arrays) + loops, " "), names)
    # Python's error model would test each divisor, which stops vectorisation.
    compiled = numba.njit(tuple(map(numba.typeof, arguments.values())), error_model="numpy")
    return partial(compiled(names["loops"]), *arguments.values())


def c_source(problem: Problem, sizes: Mapping[str, int]) -> str:
    """Constant sizes and arrays with several dimensions, as PolyBench has them."""
    loops, temporaries = _listing(problem)
    parameters = [
        f"double {name}[restrict {shape.replace(',', '][')}]"
        for name, shape in problem.shapes.items()
    ]
    parameters += [f"double {name}" for name in problem.scalars]
    lines = [
        _C_HEADER,
        *(f"#define {name} {size}" for name, size in sizes.items()),
        f"void loops({', '.join(parameters)}) {{",
        *(f"double {name}{''.join(f'[{n}]' for n in s)};" for name, s in temporaries.items()),
        *_c_statements(ast.parse(loops).body),
        "}",
    ]
    return "\n".join(lines)


def with_c(compiler: str, problem: Problem, arguments: Mapping[str, Any]) -> Callable[[], None]:
    source = c_source(problem, {name: arguments[name] for name in problem.sizes})
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "loops.so"))
        command = [*COMPILERS[compiler].split(), "-shared", "-fPIC", "-xc", "-", "-o", library]
        subprocess.run([*command, "-lm", "-lgomp"], input=source, text=True, check=True)
        function = ctypes.CDLL(library).loops
    arrays = [arguments[name].ctypes.data_as(ctypes.c_void_p) for name in problem.shapes]
    return partial(function, *arrays, *(ctypes.c_double(arguments[n]) for n in problem.scalars))


def _c_statements(nodes: Sequence[ast.stmt]) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.For(ast.Name(i), ast.Call(args=bounds), body):
                first, stop = ["0", *map(_c, bounds)][-2:]
                yield f"for (int {i} = {first}; {i} < {stop}; {i}++) {{"
                yield from (*_c_statements(body), "}")
            case ast.If(test, body):
                yield from (f"if ({_c(test)}) {{", *_c_statements(body), "}")
            case ast.Assign([target], value):
                yield f"{_c(target)} = {_c(value)};"
            case _:
                raise NotImplementedError(ast.unparse(node))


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
