"""What an expression means depends on where it stands.

In a subscript its integers are widened, and after a `+` its sign makes a subtraction, which widens
before it negates. A store converts it. A value in a variable is subject to the last alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import TypeCast
from polyfuse.ir.conversions import is_index_mark, is_mark, is_negative_product
from polyfuse.ir.expressions import (
    BITWISE,
    LOGICAL,
    Expr,
    is_reference,
    name_of,
    operands,
    with_operands,
)
from polyfuse.ir.type_tags import SIGNED, WIDE

MODULAR = (p.Sum, p.Product)
_NEVER_WRAPPING = (
    *(p.FloorDiv, p.Remainder, p.RightShift, p.Min, p.Max, p.If, TypeCast),
    *(p.Comparison, *BITWISE, *LOGICAL),
)


@dataclass(frozen=True)
class Place:
    bits: int = 0
    """In a subscript, how many bits of an integer matter. It is 32 if only sums and products lead
    to the index: one that wraps around at that width, or fails to, leaves the array."""
    is_added: bool = False
    """Whether it comes after the first term of a sum."""
    is_exponent: bool = False
    is_cast: bool = False

    def of_operands(self, node: Expr) -> list[Place]:
        count = len(operands(node))
        if isinstance(node, tuple):
            return [self] * count
        if is_reference(node):
            return [INDEX] * count
        if is_mark(node):
            return [Place(64 if is_index_mark(node) else 0)]
        # Under a cast, a sum may have terms that are not integers.
        is_modular = isinstance(node, MODULAR) and not self.is_cast
        bits = self.bits if is_modular or not self.bits else 64
        later = Place(bits, isinstance(node, p.Sum), isinstance(node, p.Power))
        return [Place(bits, is_cast=isinstance(node, TypeCast)), *[later] * (count - 1)][:count]

    def inside_cast(self, dtype: np.dtype[Any]) -> Place:
        bits = 8 * dtype.itemsize if dtype.kind in "iu" else 64
        return Place(self.bits and bits, is_cast=True)


WHOLE_VALUE, INDEX = Place(), Place(32)


def rewrite_in_place(
    expr: Expr, rule: Callable[[Expr, Place], Expr | None], place: Place = WHOLE_VALUE
) -> Expr:
    """Offer each node to `rule`, operands first, and put what it returns in the node's place."""
    old = operands(expr)
    new = [rewrite_in_place(x, rule, own) for x, own in zip(old, place.of_operands(expr))]
    if any(a is not b for a, b in zip(old, new)):
        expr = with_operands(expr, new)
    replacement = rule(expr, place)
    return expr if replacement is None else replacement


def bits_needed(value: Expr, place: Place) -> int:
    """The width at which `value` may wrap around unnoticed. Outside of subscripts it is 0."""
    is_modular = place.bits in (0, 64) or all(isinstance(x, MODULAR) for x in operations(value))
    return place.bits if is_modular else 64


def operations(expr: Expr) -> Iterator[Expr]:
    """The operators and calls, but for those in subscripts and marks, whose place is their own."""
    if operands(expr) and not is_reference(expr) and not is_mark(expr):
        yield expr
        for operand in operands(expr):
            yield from operations(operand)


def may_wrap(node: Expr) -> bool:
    return not isinstance(node, _NEVER_WRAPPING)


def conditions_to_stand(value: Expr, place: Place) -> Iterator[tuple[str, str]]:
    """Variables, and what their types must meet for `value` to keep its meaning at `place`."""

    def operand_names(nodes: Iterable[Expr]) -> set[str]:
        parts = (part for node in nodes for inner in operations(node) for part in operands(inner))
        return {name_of(part) for part in parts if is_reference(part)}

    if bits := bits_needed(value, place):
        wrapping = filter(may_wrap, operations(value))
        yield from ((name, WIDE[max(bits, 32)]) for name in operand_names(wrapping))
    if place.is_added and is_negative_product(value):
        yield from ((name, SIGNED) for name in operand_names([value]))
