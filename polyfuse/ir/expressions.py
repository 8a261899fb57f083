"""Walking, rewriting and reading pymbolic expressions.

Loopy's mappers cache by equality, under which `i*2` and `i*2.0` are one expression. Types matter
here, so these helpers never cache.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, TypeAlias, TypeGuard, TypeVar

import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import LinearSubscript, Reduction, TypeCast, type_cast
from polyfuse.adapter.callables import ResolvedFunction
from polyfuse.ir.dtypes import Bfloat16

T = TypeVar("T")
Expr: TypeAlias = Any
LinearForm: TypeAlias = dict[str, int]
"""Coefficients by name. The constant term is under the empty name."""

_OPERAND_FIELDS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((p.Quotient, p.FloorDiv, p.Remainder), ("numerator", "denominator")),
    **dict.fromkeys((p.LeftShift, p.RightShift), ("shiftee", "shift")),
    **dict.fromkeys((p.LogicalNot, p.BitwiseNot, p.CommonSubexpression, TypeCast), ("child",)),
    p.Power: ("base", "exponent"),
    p.Comparison: ("left", "right"),
    p.If: ("condition", "then", "else_"),
    p.Lookup: ("aggregate",),
    Reduction: ("expr",),
}


BITWISE = (p.BitwiseAnd, p.BitwiseOr, p.BitwiseXor)
ON_BITS = (*BITWISE, p.BitwiseNot, p.LeftShift, p.RightShift)
LOGICAL = (p.LogicalAnd, p.LogicalOr, p.LogicalNot)


class Index(int):
    """The kind of inames and sizes: weak, except that it widens small integers to int32.

    A size that was fixed stays one, as a literal of this class.
    """

    def __neg__(self) -> Index:
        return Index(-int(self))

    def update_persistent_hash(self, key_hash: Any, key_builder: Any) -> None:
        key_builder.rec(key_hash, ("index", int(self)))


def operands(expr: Expr) -> tuple[Expr, ...]:
    """The direct subexpressions. An array's or a function's name is not one."""
    fields = _OPERAND_FIELDS.get(type(expr))
    if fields:
        return tuple(getattr(expr, name) for name in fields)
    if isinstance(expr, p.Subscript | LinearSubscript):
        return indices(expr)
    if isinstance(expr, p.Call):
        return tuple(expr.parameters)
    if isinstance(expr, tuple | list):
        return tuple(expr)
    return tuple(getattr(expr, "children", ()))


def eager_operands(expr: Expr) -> tuple[Expr, ...]:
    """The operands that are evaluated whatever the values of the others."""
    is_lazy = isinstance(expr, p.If | p.LogicalAnd | p.LogicalOr)
    return operands(expr)[: 1 if is_lazy else None]


def guarded_operands(
    expr: Expr, context: T, given: Callable[[T, Expr], T]
) -> Iterator[tuple[Expr, T]]:
    """Each operand with its context: `given` adds each condition under which it is evaluated."""
    if isinstance(expr, p.If):
        yield expr.condition, context
        yield expr.then, given(context, expr.condition)
        yield expr.else_, given(context, p.LogicalNot(expr.condition))
        return
    for operand in operands(expr):
        yield operand, context
        if isinstance(expr, p.LogicalAnd):
            context = given(context, operand)
        elif isinstance(expr, p.LogicalOr):
            context = given(context, p.LogicalNot(operand))


def with_operands(expr: Expr, new: Sequence[Expr]) -> Expr:
    if isinstance(expr, p.Subscript):
        return p.Subscript(expr.aggregate, tuple(new))
    if isinstance(expr, LinearSubscript):
        return LinearSubscript(expr.aggregate, new[0])
    if isinstance(expr, p.Call):
        return p.Call(expr.function, tuple(new))
    if isinstance(expr, TypeCast):
        return type_cast(expr.type, new[0])
    if isinstance(expr, tuple | list):
        return tuple(new)
    fields = _OPERAND_FIELDS.get(type(expr))
    return replace(expr, **dict(zip(fields, new))) if fields else type(expr)(tuple(new))


def map_operands(expr: Expr, function: Callable[[Expr], Expr]) -> Expr:
    old = operands(expr)
    new = [function(operand) for operand in old]
    return expr if all(a is b for a, b in zip(old, new)) else with_operands(expr, new)


def walk(expr: Expr) -> Iterator[Expr]:
    """Every node, parents first, left to right."""
    pending = [expr]
    while pending:
        node = pending.pop()
        yield node
        pending.extend(reversed(operands(node)))


def contains(expr: Expr, kind: Any) -> bool:
    """Whether some node is an instance of `kind`."""
    return any(isinstance(node, kind) for node in walk(expr))


def rewrite(expr: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """Replace each outermost node for which `rule` returns something."""
    replacement = rule(expr)
    if replacement is not None:
        return replacement
    return map_operands(expr, lambda operand: rewrite(operand, rule))


def substitute(expr: Expr, values: Mapping[str, Expr]) -> Expr:
    """Replace free scalar names. A reduction's own inames are not free."""

    def rule(node: Expr) -> Expr | None:
        if isinstance(node, p.Variable):
            return values.get(node.name)
        if isinstance(node, Reduction) and not values.keys().isdisjoint(node.inames):
            free = {name: value for name, value in values.items() if name not in node.inames}
            return replace(node, expr=substitute(node.expr, free))
        return None

    return rewrite(expr, rule) if values else expr


def map_references(expr: Expr, names: Collection[str], function: Callable[[Expr], Expr]) -> Expr:
    """Replace each reference to these variables, after those in its indices."""

    def rule(node: Expr) -> Expr | None:
        if is_reference(node) and name_of(node) in names:
            return function(map_operands(node, lambda index: rewrite(index, rule)))
        return None

    return rewrite(expr, rule)


def with_name(reference: Expr, name: str) -> Expr:
    """The same element of another variable."""
    if isinstance(reference, LinearSubscript):
        return LinearSubscript(p.Variable(name), reference.index)
    return element(name, indices(reference))


def rename_variables(expr: Expr, names: Mapping[str, str]) -> Expr:
    return map_references(expr, names, lambda node: with_name(node, names[name_of(node)]))


def is_reference(expr: Expr) -> bool:
    return isinstance(expr, p.Variable | p.Subscript | LinearSubscript)


def is_named_call(expr: Expr) -> bool:
    """Loopy also calls the operations of reductions, which have no name."""
    head = expr.function if isinstance(expr, p.Call) else None
    return isinstance(head.function if isinstance(head, ResolvedFunction) else head, p.Variable)


def name_of(expr: Expr) -> str:
    """The variable that a reference names, or the function that a call does."""
    while not isinstance(expr, p.Variable):
        expr = expr.function if isinstance(expr, p.Call | ResolvedFunction) else expr.aggregate
    return expr.name


def indices(reference: Expr) -> tuple[Expr, ...]:
    index = reference.index if isinstance(reference, p.Subscript | LinearSubscript) else ()
    return tuple(index) if isinstance(index, tuple | list) else (index,)


def element(name: str, index: Sequence[Expr] = ()) -> Expr:
    return p.Subscript(p.Variable(name), tuple(index)) if index else p.Variable(name)


def call(function: str, *arguments: Expr) -> Expr:
    return p.Call(p.Variable(function), arguments)


def free_names(expr: Expr) -> set[str]:
    """The scalars, arrays and inames that `expr` reads."""
    if isinstance(expr, p.Variable):
        return {expr.name}
    names = {name_of(expr)} if is_reference(expr) else set()
    for operand in operands(expr):
        names |= free_names(operand)
    return names.difference(expr.inames) if isinstance(expr, Reduction) else names


def is_integer(expr: Expr) -> TypeGuard[int]:
    return isinstance(expr, int | np.integer) and not isinstance(expr, bool)


def is_constant(expr: Expr) -> bool:
    return isinstance(expr, int | float | complex | np.generic)


def literal(number: Any) -> Expr:
    """A number as an expression. To pymbolic and loopy, a bfloat16 is no constant."""
    return type_cast(number.dtype, float(number)) if isinstance(number, Bfloat16) else number


def nan_as_number(node: Expr) -> Expr | None:
    return (node.data_type or float)("nan") if isinstance(node, p.NaN) else None


def identical(a: Expr, b: Expr) -> bool:
    """Equality that tells 2 from 2.0, and 0.0 from -0.0."""
    return a is b or (
        a == b and all(repr(x) == repr(y) for x, y in zip(walk(a), walk(b)) if is_constant(x))
    )


def same_operator(a: Expr, b: Expr) -> bool:
    """Whether two nodes are identical but for their operands."""
    return identical(map_operands(a, lambda _: 0), map_operands(b, lambda _: 0))


def negated(expr: Expr) -> Expr | None:
    """`x`, if `expr` is how the parser spells `-x`."""
    if isinstance(expr, p.Product) and len(expr.children) == 2:
        sign, operand = expr.children
        if type(sign) is int and sign == -1:
            return operand
    return None


def joined(node: type, parts: Sequence[Expr]) -> Expr:
    """A sum, a maximum or the like of the parts, or the only part itself."""
    return parts[0] if len(parts) == 1 else node(tuple(parts))


def conjunction(conditions: Sequence[Expr]) -> Expr:
    return joined(p.LogicalAnd, conditions) if conditions else True


def linear_form(expr: Expr) -> LinearForm | None:
    """`expr` as integer multiples of names, or None if it is anything else."""
    if is_integer(expr):
        return {"": int(expr)} if expr else {}
    if isinstance(expr, p.Variable):
        return {expr.name: 1}
    if not isinstance(expr, p.Sum | p.Product):
        return None
    is_sum = isinstance(expr, p.Sum)
    result: LinearForm = {} if is_sum else {"": 1}
    for child in expr.children:
        form = linear_form(child)
        if form is None:
            return None
        if is_sum:
            for name, coefficient in form.items():
                result[name] = result.get(name, 0) + coefficient
            continue
        if any(form) and any(result):
            return None
        factor, form = (result, form) if any(form) else (form, result)
        result = {name: coefficient * factor.get("", 0) for name, coefficient in form.items()}
    return {name: coefficient for name, coefficient in result.items() if coefficient}


def weighted_sum(terms: Sequence[tuple[int, Expr]], constant: int) -> Expr:
    """The sum of integer multiples, with the positive ones first so that it prints well."""
    ordered = sorted((term for term in terms if term[0]), key=lambda term: term[0] < 0)
    parts = [expr if weight == 1 else p.Product((weight, expr)) for weight, expr in ordered]
    if constant or not parts:
        parts.insert(0 if constant > 0 and ordered and ordered[0][0] < 0 else len(parts), constant)
    return joined(p.Sum, parts)


def from_linear_form(form: LinearForm) -> Expr:
    terms = [(weight, p.Variable(name)) for name, weight in form.items() if name]
    return weighted_sum(terms, form.get("", 0))


def simplify_index(expr: Expr) -> Expr:
    """Collect the terms of an expression that is known to be an integer."""
    form = linear_form(expr)
    if form is not None:
        return from_linear_form(form)
    if isinstance(expr, p.Sum):
        terms = [simplify_index(child) for child in expr.children]
        terms = [t for term in terms for t in (term.children if type(term) is p.Sum else [term])]
        others = [term for term in terms if linear_form(term) is None]
        rest = linear_form(p.Sum(tuple(term for term in terms if linear_form(term) is not None)))
        parts = [*others, from_linear_form(rest or {})] if rest or not others else others
        return joined(p.Sum, parts)
    if type(expr) in _FOLDS:
        expr = map_operands(expr, simplify_index)
        values = operands(expr)
        divides_by_zero = isinstance(expr, p.FloorDiv | p.Remainder) and values[1] == 0
        if all(map(is_integer, values)) and not divides_by_zero:
            return reduce(_FOLDS[type(expr)], map(int, values))
    return expr


_FOLDS: dict[type, Callable[[int, int], int]] = {
    p.Product: operator.mul,
    p.FloorDiv: operator.floordiv,
    p.Remainder: operator.mod,
    p.Min: min,
    p.Max: max,
}


def add(*terms: Expr) -> Expr:
    """The simplified sum of integer expressions."""
    kept = [term for term in terms if not (is_integer(term) and term == 0)]
    return simplify_index(joined(p.Sum, kept))


def multiply(*factors: Expr) -> Expr:
    """The simplified product of integer expressions."""
    kept = [factor for factor in factors if not (is_integer(factor) and factor == 1)]
    return simplify_index(joined(p.Product, kept))


def subtract(a: Expr, b: Expr) -> Expr:
    return add(a, multiply(-1, b))
