"""A kernel's loop nest as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pymbolic.primitives as p
from pymbolic.mapper.stringifier import PREC_NONE, PREC_PRODUCT, PREC_SUM

from polyfuse.adapter.syntax import StringifyMapper
from polyfuse.ir import limits, regions, tags
from polyfuse.ir.conversions import is_index_mark, is_negative_product, label_of, unmarked
from polyfuse.ir.expressions import (
    Expr,
    add,
    conjunction,
    element,
    indices,
    is_constant,
    is_reference,
    joined,
    name_of,
    rewrite,
)
from polyfuse.ir.nest import Loop, Nest, Node, reach
from polyfuse.ir.regions import Region
from polyfuse.ir.statements import Statement


def signed_term(term: Expr) -> tuple[bool, Expr]:
    """Whether a term of a sum is better subtracted, and what to add or subtract."""
    if is_constant(term) and isinstance(term, int | float) and term < 0:
        return True, -term
    if is_negative_product(term):
        weight, *rest = term.children
        factors = rest if weight == -1 else [-weight, *rest]
        return True, joined(p.Product, factors)
    return False, term


class _Printer(StringifyMapper):
    def map_sum(self, expr: Expr, enclosing: int) -> str:
        text = self.rec(expr.children[0], PREC_SUM)
        for subtracted, term in map(signed_term, expr.children[1:]):
            text += f" {'-' if subtracted else '+'} {self.rec(term, PREC_PRODUCT)}"
        return self.parenthesize_if_needed(text, enclosing, PREC_SUM)

    def map_product(self, expr: Expr, enclosing: int) -> str:
        subtracted, rest = signed_term(expr)
        if not subtracted:
            return super().map_product(expr, enclosing)
        return self.parenthesize_if_needed(f"-{self.rec(rest, PREC_PRODUCT)}", enclosing, PREC_SUM)

    def map_common_subexpression(self, expr: Any, enclosing: int) -> str:
        if (label := label_of(expr)) == "":
            return self.rec(expr.child, enclosing)
        text = self.rec(expr.child, PREC_NONE)
        if label is not None:
            return f"like({label}, {text})"
        return f"{'index' if is_index_mark(expr) else 'value'}({text})"

    def map_type_cast(self, expr: Any, enclosing: int) -> str:
        return f"{expr.type.numpy_dtype.name}({self.rec(expr.child, PREC_NONE)})"


def show(expr: Expr) -> str:
    return _Printer()(expr, PREC_NONE)


def loop_reach(nest: Nest, loop: Loop, known: Sequence[str]) -> Region:
    """Where some statement of the loop runs, in terms of its iname and the `known` names."""
    return reach(loop.statements, nest.sizes.union(known, [loop.iname]))


def format_nest(nest: Nest) -> str:
    return format_nodes(nest, nest.body)


def format_nodes(nest: Nest, nodes: Sequence[Node], known: Sequence[str] = ()) -> str:
    """`known` are the loops around them."""
    return "\n".join(_lines(nest, nodes, list(known), nest.assumptions))


def format_unmarked(nest: Nest) -> str:
    """Without the marks that keep moved values' types, on which no schedule depends."""
    statements = (
        replace(s, target=unmarked(s.target), value=unmarked(s.value), guards=unmarked(s.guards))
        for s in nest.statements
    )
    with limits.analysis_budget("Printing the kernel"):
        return format_nest(replace(nest, statements=tuple(statements)))


def _lines(nest: Nest, nodes: Sequence[Node], known: list[str], context: Region) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, Statement):
            yield _statement(nest, node, context)
            known = [*known, node.writes] if node.writes else known
            continue
        values = loop_reach(nest, node, known).remove_unknown_divs().gist(context)
        low, high = (regions.outer_bound(values, node.iname, upper=up) for up in (False, True))
        inside = context
        if low is None or high is None:
            span = "..."
        else:
            stops = [add(part, 1) for part in (high.children if type(high) is p.Min else [high])]
            stop = joined(p.Min, stops)
            span = show(stop) if low == 0 else f"{show(low)}, {show(stop)}"
            inside = context.intersect(regions.in_range(low, node.iname, stop))
        tag = nest.tags[node.iname]
        yield f"for {node.iname} in range({span}):" + (f"  # {tag}" if tag else "")
        for line in _lines(nest, node.body, [*known, node.iname], inside.coalesce()):
            yield f"    {line}"


def _statement(nest: Nest, statement: Statement, context: Region) -> str:
    def with_copies(node: Expr) -> Expr | None:
        """A distributed sequential loop has a copy of a temporary per iteration. Show that."""
        if not is_reference(node):
            return None
        axes = nest.private_axes.get(name_of(node), ())
        copies = [
            p.Variable(a) for a in axes if a in nest.tags and not tags.is_parallel(nest.tags[a])
        ]
        return element(name_of(node), [*copies, *indices(node)]) if copies else None

    if statement.barrier:
        return f"... {statement.barrier[0]}barrier"
    target, value, *conditions = rewrite(statement.expressions, with_copies)
    text = f"{show(target)} = {show(value)}"
    if not context.is_subset(statement.region):
        conditions.insert(0, regions.to_condition(statement.region.gist(context)))
    return f"if {show(conjunction(conditions))}: {text}" if conditions else text
