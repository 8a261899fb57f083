"""Leaving the ends of a `vec` loop to scalar code, so that the rest needs no masks or gathers."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import permutations

import pymbolic.primitives as p

from polyfuse.codegen import ranges
from polyfuse.codegen.ranges import Range
from polyfuse.ir import regions
from polyfuse.ir.expressions import (
    Expr,
    add,
    free_names,
    indices,
    is_integer,
    joined,
    multiply,
    rewrite,
    subtract,
    walk,
)
from polyfuse.ir.nest import Loop, Nest
from polyfuse.ir.regions import Region

_LONGEST_PATTERN = 32
"""A remainder by no more than this repeats a pattern, rather than wrapping around an edge."""


def interior(nest: Nest, loop: Loop, span: Range, context: Region, most: int) -> Range:
    """The range, less up to `most` iterations at each end where a condition goes the other way."""
    iname, context = p.Variable(span.iname), context.intersect(span.region)
    firsts, stops = [span.first], [span.stop]
    for holds in _conditions(nest, loop):
        fails = context.subtract(holds)
        if fails.is_empty():
            continue
        first, last = (regions.outer_bound(holds, span.iname, upper=up) for up in (False, True))
        if (first is None) == (last is None):
            continue
        distance = subtract(iname, span.first) if last is None else subtract(span.stop, iname)
        farthest = ranges.greatest(fails, distance)
        if farthest is not None and farthest <= most:
            firsts += [] if first is None else [first]
            stops += [] if last is None else [add(last, 1)]
    return Range(span.iname, _extreme(p.Max, firsts), _extreme(p.Min, stops))


def _conditions(nest: Nest, loop: Loop) -> Iterator[Region]:
    """Each side of the affine comparisons in which only the iname changes during the loop."""
    found = [regions.to_condition(region) for region in ranges.distinct_regions(loop.statements)]
    values = walk([statement.value for statement in loop.statements])
    found += [node.condition for node in values if isinstance(node, p.If)]
    subscripts = [indices(node) for s in loop.statements for node in walk((s.target, s.value))]
    found += [condition for node in walk(subscripts) for condition, _ in _cases(node)]
    unsettled = ranges.set_inside(loop)
    for node in dict.fromkeys(node for node in walk(found) if isinstance(node, p.Comparison)):
        if free_names(node) & unsettled != {loop.iname}:
            continue
        for operator in ("<", ">") if node.operator in ("==", "!=") else (node.operator,):
            holds = regions.to_region(replace(node, operator=operator), nest.integers)
            if holds is not None:
                yield from (holds, holds.complement())


def settled(index: Expr, context: Region, integers: Collection[str]) -> Expr:
    """An index without the wrapping and the clamping whose outcome `context` decides."""

    def rule(node: Expr) -> Expr | None:
        for condition, value in _cases(node):
            holds = regions.to_region(condition, integers)
            if holds is not None and context.is_subset(holds):
                return rewrite(value, rule)
        return None

    return rewrite(index, rule)


def _cases(node: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Conditions under which a part of an index has a simpler form, each with that form."""
    if isinstance(node, p.Remainder):
        is_short = is_integer(node.denominator) and node.denominator <= _LONGEST_PATTERN
        for turns in () if is_short else (0, 1):
            rest = subtract(node.numerator, multiply(turns, node.denominator))
            inside = (p.Comparison(rest, ">=", 0), p.Comparison(rest, "<", node.denominator))
            yield p.LogicalAnd(inside), rest
    elif isinstance(node, p.If):
        yield from ((node.condition, node.then), (p.LogicalNot(node.condition), node.else_))
    elif isinstance(node, p.Min | p.Max) and len(node.children) == 2:
        for ours, theirs in permutations(node.children):
            yield p.Comparison(ours, "<=" if isinstance(node, p.Min) else ">=", theirs), ours


def _extreme(node: type, values: list[Expr]) -> Expr:
    if all(map(is_integer, values)):
        return (max if node is p.Max else min)(values)
    return joined(node, list(dict.fromkeys(values)))
