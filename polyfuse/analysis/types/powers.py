"""Powers of Python integers, which are fractions where the exponent is negative."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pymbolic.primitives as p

from polyfuse.analysis.sizes import evaluate
from polyfuse.analysis.types.inference import Types
from polyfuse.analysis.types.promotion import Type
from polyfuse.ir.expressions import (
    Expr,
    free_names,
    is_constant,
    is_integer,
    linear_form,
    map_operands,
    name_of,
    operands,
    rewrite,
    walk,
)
from polyfuse.ir.nest import Nest


def is_signed_power(expr: Expr) -> bool:
    """Whether it is a power that may be a fraction, though its operands be integers."""
    is_call = isinstance(expr, p.Call) and name_of(expr) == "pow" and len(expr.parameters) == 2
    if not (is_call or isinstance(expr, p.Power)):
        return False
    exponent = operands(expr)[1]
    if is_constant(exponent):
        return is_call and is_integer(exponent) and exponent < 0
    leaves = (node for node in walk(exponent) if not isinstance(node, p.Sum | p.Product | p.Power))
    return not all(is_integer(leaf) and leaf >= 0 for leaf in leaves)


def alternates(power: Expr) -> bool:
    """`(-1)**k` is whole for every `k`."""
    base = operands(power)[0]
    return is_integer(base) and base == -1


def with_float_operands(expr: Expr, types: Types) -> Expr:
    """If this operation is on floats, its operands compute their weak powers as floats."""
    own = [types.of(operand) for operand in operands(expr)]
    if isinstance(expr, p.Comparison):
        is_float = any(map(_is_float, own))
    else:
        is_float = _is_float(types.of(expr))
    # In `a*2**k*0.5`, an integer array's product comes first, and may wrap around.
    may_wrap = isinstance(expr, p.Sum | p.Product) and any(
        each and each.is_integer and not each.weak for each in own
    )
    if not is_float or may_wrap:
        return expr
    return map_operands(expr, lambda operand: as_float(operand, types))


def as_float(expr: Expr, types: Types) -> Expr:
    """`expr`, for a use that converts it to a float: `3*10**e` becomes `3*(1.0*10)**e`."""
    type_ = types.of(expr) if any(map(is_signed_power, walk(expr))) else None
    if type_ is None or not (type_.weak and type_.is_integer):
        return expr
    if is_signed_power(expr) and not alternates(expr):
        base, exponent = operands(expr)
        return p.Power(p.Product((1.0, as_float(base, types))), exponent)
    if isinstance(expr, p.Sum | p.Product | p.If):
        return map_operands(expr, lambda operand: as_float(operand, types))
    return expr


def _is_float(type_: Type | None) -> bool:
    return type_ is not None and type_.kind in "fc"


class ExponentArguments:
    """The scalar arguments that serve only as exponents of weak values, as `e` in `10**e`."""

    def __init__(self, nest: Nest) -> None:
        self._scalars = {arg.name for arg in nest.kernel.args} - nest.arrays.keys() - nest.integers
        self._integers = nest.integers
        self._powers: list[tuple[Expr, Expr]] = []
        self._used_otherwise = free_names(rewrite(nest.expressions, self._take))

    def _take(self, node: Expr) -> Expr | None:
        if not is_signed_power(node):
            return None
        base, exponent = operands(node)
        is_plain = linear_form(base) is not None and linear_form(exponent) is not None
        is_weak = free_names(base) <= self._scalars.union(self._integers)
        if not (is_plain and is_weak and free_names(exponent) <= self._scalars):
            return None
        self._powers.append((base, exponent))
        return base

    @property
    def names(self) -> frozenset[str]:
        return frozenset(free_names(tuple(exponent for _, exponent in self._powers)))

    def as_floats(self, values: Mapping[str, Any]) -> dict[str, float]:
        """Those of a call that make an exponent negative. As in Python, the power is a float."""
        found: dict[str, float] = {}
        for base, exponent in self._powers:
            names = free_names(exponent)
            scalars = self._scalars & (names | free_names(base))
            are_python = all(type(values.get(name)) is int for name in scalars)
            if are_python and not names & self._used_otherwise and evaluate(exponent, values) < 0:
                found |= {name: float(values[name]) for name in names}
        return found
