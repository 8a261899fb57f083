"""Bit fields that become floats, taken from lanes as wide as those floats.

In its own type, each field of a byte is masked, and then widened by itself. Here the byte is
widened once, by the load. x86 also has no shifts of bytes, and AVX2 none of signed 64-bit lanes.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import TypeCast, type_cast
from polyfuse.analysis.types.inference import Types
from polyfuse.analysis.types.promotion import Type
from polyfuse.ir.conversions import as_opaque
from polyfuse.ir.expressions import (
    Expr,
    contains,
    is_constant,
    is_integer,
    is_reference,
    map_operands,
    operands,
    with_operands,
)
from polyfuse.ir.listing import signed_term
from polyfuse.ir.nest import Nest

_INT = np.dtype(np.int32)
_EXACT = 1 << 23
"""A float32 holds the sum of two integers below this."""


class _Wide(NamedTuple):
    """An integer as an int32, with its least and greatest value."""

    expr: Expr
    low: int
    high: int


def with_wide_fields(nest: Nest, types: Types) -> Nest:
    """An equivalent nest. Before: `float32(q[i] >> 4)`. After: `float32(int32(q[i]) >> 4)`."""
    return nest.with_statements(
        replace(statement, value=_rewritten(statement.value, types))
        if _takes_bits(statement.value) and "vec" in map(nest.tags.get, statement.loops)
        else statement
        for statement in nest.statements
    )


def _takes_bits(expr: Expr) -> bool:
    return contains(expr, p.BitwiseAnd | p.RightShift)


def _rewritten(expr: Expr, types: Types) -> Expr:
    if is_reference(expr) or not _takes_bits(expr):
        return expr
    own, parts = types.of(expr), list(operands(expr))
    if own is not None and (offset := _with_zero_point(expr, own, types)) is not None:
        return offset
    if isinstance(expr, TypeCast | p.Sum | p.Product) and own is not None and own.kind == "f":
        # With floats of one type all around it, that is the type which the integer gets.
        others = [n for n, part in enumerate(parts) if types.of(part) != own]
        if len(others) == 1 and own.dtype.itemsize >= 4 and not own.weak:
            (position,) = others
            if _takes_bits(parts[position]) and (wide := _widened(parts[position], types)):
                if isinstance(expr, TypeCast):
                    return type_cast(own.dtype, wide.expr)
                parts = [_rewritten(part, types) for part in parts]
                parts[position] = type_cast(own.dtype, wide.expr)
                return with_operands(expr, parts)
    return map_operands(expr, lambda part: _rewritten(part, types))


def _with_zero_point(expr: Expr, own: Type, types: Types) -> Expr | None:
    """`float32(n) - 8.0` as `float32(n - 8)`. The units that add floats are busy converting."""
    if not isinstance(expr, p.Sum) or len(expr.children) != 2 or own != Type(np.dtype(np.float32)):
        return None
    cast, (is_subtracted, zero) = expr.children[0], signed_term(expr.children[1])
    if not isinstance(cast, TypeCast) or types.of(cast) != own or not is_constant(zero):
        return None
    wide = _widened(cast.child, types)
    if wide is None or not max(-wide.low, wide.high, abs(zero)) < _EXACT or zero % 1:
        return None
    return type_cast(own.dtype, p.Sum((wide.expr, -int(zero) if is_subtracted else int(zero))))


def _widened(expr: Expr, types: Types) -> _Wide | None:
    """None unless no step of it wraps around, in its own type or in int32."""
    own = types.of(expr)
    if own is None or not own.is_integer:
        return None
    found = _operation(expr, own, types)
    ends = (np.iinfo(own.dtype), np.iinfo(_INT))
    fits = found is not None and all(x.min <= found.low and found.high <= x.max for x in ends)
    return found if fits else None


def _operation(expr: Expr, own: Type, types: Types) -> _Wide | None:
    if is_integer(expr):
        return _Wide(int(expr), int(expr), int(expr))
    if is_reference(expr):
        ends, wide = np.iinfo(own.dtype), type_cast(_INT, expr)
        # Clang would take the fields from the narrow type again.
        return _Wide(as_opaque(wide) if ends.bits < 32 else wide, ends.min, ends.max)
    if isinstance(expr, p.RightShift):
        value = _widened(expr.shiftee, types)
        return value and _shifted(value, expr.shift)
    if isinstance(expr, p.Sum):
        return _sum(expr, types)
    branches = (expr.then, expr.else_) if isinstance(expr, p.If) else operands(expr)
    parts = [part for branch in branches if (part := _widened(branch, types))]
    if not parts or len(parts) < len(branches):
        return None
    exprs, lows, highs = zip(*parts)
    if isinstance(expr, p.If):
        return _Wide(p.If(expr.condition, *exprs), min(lows), max(highs))
    if isinstance(expr, p.BitwiseAnd) and max(lows) >= 0:
        return _Wide(p.BitwiseAnd(exprs), 0, min(x.high for x in parts if x.low >= 0))
    return parts[0] if isinstance(expr, TypeCast) else None


def _shifted(value: _Wide, count: Expr) -> _Wide:
    if is_integer(count) and count >= 0:
        by = min(int(count), 31)
        return _Wide(p.RightShift(value.expr, by), value.low >> by, value.high >> by)
    # A negative count is as good as a large one. The compiler can move this test out of loops.
    clamped = type_cast(_INT, p.Min((type_cast(np.uint64, count), 31)))
    return _Wide(p.RightShift(value.expr, clamped), min(value.low, 0), max(value.high, 0))


def _sum(expr: Expr, types: Types) -> _Wide | None:
    if len(expr.children) != 2:
        return None
    is_subtracted, term = signed_term(expr.children[1])
    a, b = (_widened(part, types) for part in (expr.children[0], term))
    if a is None or b is None:
        return None
    if is_subtracted:
        return _Wide(p.Sum((a.expr, p.Product((-1, b.expr)))), a.low - b.high, a.high - b.low)
    return _Wide(p.Sum((a.expr, b.expr)), a.low + b.low, a.high + b.high)
