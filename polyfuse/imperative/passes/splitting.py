"""Index-set splitting: an innermost loop becomes an interior without guards, and its two edges.

In the interior, each comparison of the counter has its usual value, and each `%` does nothing.
"""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from functools import partial, reduce

from polyfuse.imperative.ir.blocks import contains, expressions_in, splice, walk, with_values
from polyfuse.imperative.ir.buffers import Numbering
from polyfuse.imperative.ir.expressions import (
    BOOL,
    INDEX,
    OPPOSITES,
    Apply,
    Expr,
    Var,
    all_of,
    applies,
    apply,
    compare,
    dtype_of,
    example_of,
    interval_of,
    split,
    substitute,
    variables_of,
    where,
)
from polyfuse.imperative.ir.expressions import walk as walk_expression
from polyfuse.imperative.ir.facts import facts_of
from polyfuse.imperative.ir.statements import Block, EndlessLoop, For, Label, Let
from polyfuse.imperative.passes.dependences import private_to
from polyfuse.imperative.passes.work import middle_of

_MOST_UNROLLED = 8
"""The compiler settles the conditions of so short a loop by unrolling it."""


def split_interiors(block: Block, numbers: Numbering, middles: Mapping[Var, Expr]) -> None:
    """`middles` has a typical value for the counter of each loop around the block."""
    for loop in list(block):
        inside = {**middles, **middle_of(loop, middles)}
        for inner in loop.blocks:
            split_interiors(inner, numbers, inside)
        if not isinstance(loop, For) or interval_of(loop.trips)[1] <= _MOST_UNROLLED:
            continue
        if not contains(loop.body, EndlessLoop | Label):
            before = _hoisted_divisions(loop, numbers)
            interior = _Interior(loop, inside)
            parts = interior.statements(numbers) if interior.lows or interior.highs else [loop]
            splice(block, loop, [*before, *parts])


def _hoisted_divisions(loop: For, numbers: Numbering) -> Block:
    """The compiler leaves a row's `(i + 1) % n` in the loop, whose vectors that prevents."""
    changing = private_to(loop) | {x for each in walk(loop.body) for x in each.assigned}
    values: dict[Expr, Var] = {}
    for node in walk_expression(*expressions_in(loop.body)):
        is_division = applies(node, "remainder", "floor_divide")
        is_fixed = not node.loads and changing.isdisjoint(node.variables)
        if is_division and is_fixed and node.dtype == INDEX:
            values[node] = numbers.variable("row", INDEX, node.interval)
    loop.body = with_values(loop.body, values) if values else loop.body
    return [Let(name, value, line=loop.line) for value, name in values.items()]


class _Interior:
    def __init__(self, loop: For, middles: Mapping[Var, Expr]) -> None:
        self._loop, self._middles = loop, middles
        self._data = {each for each in private_to(loop) if each is not loop.counter}
        self.lows: dict[Expr, None] = {}
        self.highs: dict[Expr, None] = {}
        self._conditions: dict[Expr, None] = {}
        self._values: dict[Expr, Expr] = {}
        for node in walk_expression(*expressions_in(loop.body)):
            is_affine = all(dtype_of(each) == INDEX for each in node.operands) and not node.loads
            if isinstance(node, Apply) and is_affine and self._data.isdisjoint(node.variables):
                self._settle(node)

    def _settle(self, node: Apply) -> None:
        a, b = node.operands[0], node.operands[-1]
        if node.name == "remainder" and self._loop.counter in variables_of(a):
            quotient = self._typical(apply("floor_divide", INDEX, a, b))
            if quotient is not None and self._require(a - quotient * b, (quotient + 1) * b - 1 - a):
                self._values[node] = a - quotient * b
        elif node.name in (*OPPOSITES, "minimum", "maximum") and (excess := self._typical(a - b)):
            side = "greater" if excess > 0 else "less"
            # `i >= 0` must not cost the interior its first point.
            is_loose = (
                node.name in (f"{side}_equal", OPPOSITES[f"{side}_equal"]) or node.dtype != BOOL
            )
            if self._require(*facts_of(compare(f"{side}{'_equal' * is_loose}", a, b))):
                value = apply(node.name, node.dtype, excess, 0)
                self._values[node] = value if node.dtype == BOOL else a if value == excess else b

    def _typical(self, expr: Expr) -> int | None:
        return example_of(substitute(expr, self._middles))

    def _require(self, *claims: Expr) -> bool:
        """Narrow the interior to where none is negative, if that is a range."""
        counter = self._loop.counter
        parts = [split(claim, counter) for claim in claims]
        if not all(x and x[0] in (-1, 0, 1) and counter not in variables_of(x[1]) for x in parts):
            return False
        for factor, rest in filter(None, parts):
            if factor == 0:
                self._conditions[compare("greater_equal", rest, 0)] = None
            elif factor == 1:
                self.lows[-rest] = None
            else:
                self.highs[rest + 1] = None
        return bool(parts)

    def statements(self, numbers: Numbering) -> Block:
        loop = self._loop
        first, last = (numbers.variable(stem) for stem in ("first", "last"))
        larger, smaller = (partial(apply, name, INDEX) for name in ("maximum", "minimum"))
        low = where(all_of(*self._conditions), reduce(larger, self.lows, loop.start), loop.stop)
        high = larger(first, reduce(smaller, self.highs, loop.stop))
        result: Block = [Let(first, larger(loop.start, smaller(low, loop.stop))), Let(last, high)]
        for start, stop in ((loop.start, first), (first, last), (last, loop.stop)):
            part = copy(loop)
            part.start, part.stop = start, stop
            part.body = with_values(loop.body, self._values if start is first else {})
            # The edges are short as a rule, so threads and vectors would only slow the build.
            part.is_independent &= start is first
            part.scattered = loop.scattered if start is first else ()
            result.append(part)
        return result
