"""A nest's statement instances, one after the other, at concrete sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import pymbolic.primitives as p

from polyfuse.errors import KernelError
from polyfuse.ir import regions
from polyfuse.ir.expressions import Expr, free_names, name_of, operands
from polyfuse.ir.nest import Loop, Nest, Node, reach
from polyfuse.ir.statements import Statement

Point: TypeAlias = dict[str, Any]
"""The values of the sizes and of the open loops' inames."""

_INFIX = {
    p.Sum: "+",
    p.Product: "*",
    p.FloorDiv: "//",
    p.Remainder: "%",
    p.LogicalAnd: "and",
    p.LogicalOr: "or",
}


def integer_function(expr: Expr) -> Callable[[Mapping[str, Any]], Any]:
    """A quasi-affine expression, condition or tuple of them, as a Python function of a point."""
    return _compiled(_source(expr))


@lru_cache(maxsize=4096)
def _compiled(source: str) -> Callable[[Mapping[str, Any]], Any]:
    return eval(f"lambda point: {source}", {})


def _source(expr: Expr) -> str:
    parts = [_source(operand) for operand in operands(expr)]
    if isinstance(expr, p.Variable):
        return f"point[{expr.name!r}]"
    if isinstance(expr, tuple):
        return f"({''.join(f'{part},' for part in parts)})"
    if isinstance(expr, p.Comparison):
        return f"({parts[0]} {expr.operator} {parts[1]})"
    if isinstance(expr, p.If):
        return f"({parts[1]} if {parts[0]} else {parts[2]})"
    if isinstance(expr, p.LogicalNot):
        return f"(not {parts[0]})"
    if isinstance(expr, p.Min | p.Max):
        return f"{'min' if isinstance(expr, p.Min) else 'max'}(({', '.join(parts)},))"
    if isinstance(expr, p.Call) and name_of(expr) == "abs":
        return f"abs({parts[0]})"
    if type(expr) in _INFIX:
        return f"({f' {_INFIX[type(expr)]} '.join(parts)})"
    return f"({operator.index(expr)})"


@dataclass(frozen=True)
class _Visit:
    """A loop with its first and last values, or a statement with the test of its region."""

    node: Node
    function: Callable[[Point], Any]
    temporaries: tuple[tuple[str, Statement], ...]
    """The loop bounds that `function` needs, each with a statement that sees the right copy."""
    body: tuple[_Visit, ...] = ()


_VISITS: WeakKeyDictionary[Nest, tuple[_Visit, ...]] = WeakKeyDictionary()


def run_order(
    nest: Nest, point: Point, read_bound: Callable[[str, Statement], int] | None = None
) -> Iterator[Statement]:
    """Each statement, once for each point of its region, with `point` set to that point.

    `point` starts with the sizes. `read_bound` gives the value of a temporary that bounds a loop.
    """
    if nest not in _VISITS:
        _VISITS[nest] = _prepare(nest, nest.body, ())

    def run(visits: Sequence[_Visit]) -> Iterator[Statement]:
        for visit in visits:
            for name, statement in visit.temporaries:
                assert read_bound is not None, name
                point[name] = read_bound(name, statement)
            if isinstance(visit.node, Loop):
                first, last = visit.function(point)
                for point[visit.node.iname] in range(first, last + 1):
                    yield from run(visit.body)
            elif visit.function(point):
                yield visit.node

    return run(_VISITS[nest])


def _prepare(nest: Nest, nodes: Sequence[Node], outer: tuple[str, ...]) -> tuple[_Visit, ...]:
    visits = []
    for node in nodes:
        if isinstance(node, Loop):
            visits.append(_prepare_loop(nest, node, outer))
        elif node.target is not None:
            bounds = nest.bound_variables(node)
            test = integer_function(regions.to_condition(node.region))
            if bounds:
                # Where the statement can't run whatever the data, its bounds may be unset.
                reachable = integer_function(regions.to_condition(nest.static_region(node)))
                once = _only_if(reachable)
                inner = _Visit(node, test, tuple((name, node) for name in bounds))
                visits.append(_Visit(Loop("", ()), once, (), (inner,)))
            else:
                visits.append(_Visit(node, test, ()))
    return tuple(visits)


def _only_if(condition: Callable[[Point], Any]) -> Callable[[Point], tuple[int, int]]:
    return lambda point: (1, int(condition(point)))


def _prepare_loop(nest: Nest, loop: Loop, outer: tuple[str, ...]) -> _Visit:
    known = {
        name: statement
        for statement in loop.statements
        for name in nest.bound_variables(statement)
        if name not in loop.written
        and free_names(nest.private_index(name, statement)) <= nest.sizes.union(outer)
    }
    values = reach(loop.statements, nest.sizes.union(outer, known, [loop.iname]))
    ends = tuple(regions.outer_bound(values, loop.iname, upper=upper) for upper in (False, True))
    if any(end is None for end in ends):
        raise KernelError(f"Loop {loop.iname!r} has no lower or no upper bound.")
    needed = tuple(item for item in known.items() if item[0] in free_names(ends))
    body = _prepare(nest, loop.body, (*outer, loop.iname))
    return _Visit(loop, integer_function(ends), needed, body)
