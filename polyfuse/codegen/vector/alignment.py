"""Which vector accesses may be single wide ones in CUDA, where those must be aligned.

A test at each access would keep the compiler from combining and batching loads. So the conditions
are collected, and a kernel tests them once, to choose between two instances of its body.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import pymbolic.primitives as p

from polyfuse.codegen.memory import DeclaredArray
from polyfuse.codegen.scope import Lanes
from polyfuse.codegen.targets.cuda import ALL_ALIGNED
from polyfuse.ir.expressions import (
    Expr,
    add,
    free_names,
    is_integer,
    multiply,
    simplify_index,
    substitute,
)

_WIDEST_BYTES = 16

Multiples = list[tuple[Expr, int]]
"""Expressions, each with a number that must divide it."""


class Alignment:
    """The conditions of one device function. `uniform` names the values that the host passes."""

    def __init__(self, uniform: Collection[str] = ()) -> None:
        self._uniform = set(uniform)
        self.pointers: dict[str, int] = {}
        """How many bytes each pointer must be aligned to."""
        self.multiples: dict[tuple[Expr, int], None] = {}

    def of(self, array: DeclaredArray, index: Expr, lanes: Lanes) -> str | None:
        """A C++ constant that tells if the vectors from `index` on are aligned. None for never."""
        # A private array stays in registers only if it is used by elements.
        if array.space == "private" or lanes.first is None:
            return None
        size = min(array.stored.itemsize * lanes.width, _WIDEST_BYTES)
        start = add(lanes.first, multiply(lanes.width, p.Variable(lanes.iname)))
        return self.of_run(array, simplify_index(substitute(index, {lanes.iname: start})), size)

    def of_run(self, array: DeclaredArray, index: Expr, size: int) -> str | None:
        """The same for one access of `size` bytes."""
        needed = self._divides(size // array.stored.itemsize, index)
        if needed is None or array.space != "global":
            return "true" if needed == [] else None
        self.pointers[array.c_name] = max(size, self.pointers.get(array.c_name, 0))
        self.multiples.update(dict.fromkeys(needed))
        return ALL_ALIGNED

    def _divides(self, divisor: int, expr: Expr) -> Multiples | None:
        """Conditions under which `expr` is always a multiple, or None if none were found."""
        if divisor == 1 or is_integer(expr):
            return [] if divisor == 1 or expr % divisor == 0 else None
        if isinstance(expr, p.Product):
            divisor //= math.gcd(divisor, math.prod(filter(is_integer, expr.children)))
            ways = (self._divides(divisor, f) for f in expr.children if not is_integer(f))
            return min((way for way in ways if way is not None), key=len, default=None)
        if not isinstance(expr, p.Sum):
            return [(expr, divisor)] if self._is_uniform(expr) else None
        terms = [term for term in expr.children if self._divides(divisor, term) != []]
        fixed = add(*filter(self._is_uniform, terms))
        ways = (self._divides(divisor, term) for term in terms if not self._is_uniform(term))
        found = [self._divides(divisor, fixed) if is_integer(fixed) else [(fixed, divisor)], *ways]
        return None if None in found else [each for way in found for each in way or ()]

    def _is_uniform(self, expr: Expr) -> bool:
        return free_names(expr) <= self._uniform
