"""The arguments whose values end up in subscripts or loop bounds, and the values that are valid."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import LinearSubscript, TypeCast
from polyfuse.analysis.enumeration import integer_function
from polyfuse.ir import regions
from polyfuse.ir.expressions import (
    ON_BITS,
    Expr,
    free_names,
    indices,
    is_reference,
    name_of,
    operands,
    rewrite,
    substitute,
    walk,
)
from polyfuse.ir.functions import CONSTANTS
from polyfuse.ir.nest import Nest
from polyfuse.ir.references import Reference, references


def _sources(nest: Nest, expr: Expr, *, stop_at: tuple[type, ...] = ()) -> set[str]:
    """The variables whose values flow into `expr`, other than by a test or a subscript."""
    found: set[str] = set()
    pending = [expr]
    while pending:
        node = pending.pop()
        if is_reference(node):
            name = name_of(node)
            if name not in found and name not in nest.integers and name not in CONSTANTS:
                found.add(name)
                pending += [s.value for s in nest.writers(name)]
        elif isinstance(node, p.If):
            pending += [node.then, node.else_]
        elif not isinstance(node, (p.Comparison, *stop_at)):
            pending += operands(node)
    return found


def _bounds(nest: Nest) -> list[Expr]:
    return [p.Variable(name) for s in nest.statements for name in nest.bound_variables(s)]


def bound_inputs(nest: Nest) -> set[str]:
    """The variables that loop bounds are computed from, such as a sparse matrix's row starts."""
    return _sources(nest, _bounds(nest))


def integer_inputs(nest: Nest) -> set[str]:
    """The variables that have to be integers."""
    uses = _bounds(nest)
    for node in walk(nest.expressions):
        uses += operands(node) if isinstance(node, ON_BITS) else indices(node)
    return _sources(nest, uses, stop_at=(TypeCast,)) | nest.sizes


def unreduced_indices(nest: Nest) -> set[str]:
    """The variables that reach subscripts or bounds other than through a remainder or a mask."""
    uses = [index for s in nest.statements for use in references(nest, s) for index in use.index]
    return _sources(nest, uses + _bounds(nest), stop_at=(p.Remainder, p.BitwiseAnd, p.Min))


def index_ranges(nest: Nest, sizes: Mapping[str, Any]) -> dict[str, range]:
    """For each variable that steers accesses, values with which they all stay in bounds."""
    numbers = {name: int(sizes[name]) for name in nest.sizes if name in sizes}
    ranges: dict[str, range] = {}
    for statement in nest.statements:
        bounds = [p.Variable(name) for name in nest.bound_variables(statement)]
        for use in references(nest, statement):
            for index, extent in _axes(nest, use, numbers):
                names = _sources(nest, (index, *bounds) if _uses_an_iname(nest, index) else index)
                valid = _valid_values(nest, use, index, extent, numbers) if names else range(0)
                for name in names:
                    old = ranges.get(name, valid)
                    start = max(old.start, valid.start)
                    ranges[name] = range(start, max(min(old.stop, valid.stop), start + 1))
    for name in bound_inputs(nest):
        ranges.setdefault(name, range(max([8, *numbers.values()])))
    return ranges


def _uses_an_iname(nest: Nest, index: Expr) -> bool:
    """Whether a loop's bounds limit the index. They don't limit `columns[j]`."""
    if is_reference(index):
        return name_of(index) in nest.tags
    return any(_uses_an_iname(nest, operand) for operand in operands(index))


def _axes(nest: Nest, use: Reference, sizes: Mapping[str, int]) -> Iterator[tuple[Expr, int]]:
    shape = nest.arrays[use.array].shape
    if isinstance(shape, tuple) and None not in shape and free_names(shape) <= sizes.keys():
        if isinstance(use.node, LinearSubscript):
            shape = (p.Product((1, *shape)),)
        yield from zip(use.index, integer_function(shape)(sizes))


def _valid_values(
    nest: Nest, use: Reference, index: Expr, extent: int, sizes: Mapping[str, int]
) -> range:
    """The longest range, from 0 or 1, within which any data keeps this index in bounds."""
    unknowns: dict[Expr, Expr] = {}
    aliases: dict[Expr, Expr] = {}

    def as_unknown(node: Expr) -> Expr | None:
        if not is_reference(node) or name_of(node) in nest.integers:
            return None
        writers = nest.writers(name_of(node))
        is_alias = isinstance(node, p.Variable) and len(writers) == 1
        if is_alias and node not in unknowns:
            unknowns[node] = p.Variable(f"data'{len(unknowns)}")
            value = substitute(rewrite(writers[0].value, as_unknown), sizes)
            if regions.to_affine(value) is not None:
                aliases[node] = value
        return aliases.get(node, unknowns.setdefault(node, p.Variable(f"data'{len(unknowns)}")))

    bounds = {name: as_unknown(p.Variable(name)) for name in nest.bound_variables(use.statement)}
    index = substitute(rewrite(index, as_unknown), sizes)
    if regions.to_affine(index) is None:
        return range(max(extent, 1))
    region = regions.substitute(use.region.intersect(use.statement.region), {**sizes, **bounds})
    faults = region.subtract(regions.between(0, index, extent))

    def can_fault(start: int, stop: int) -> bool:
        within = (regions.between(start, unknown, stop) for unknown in unknowns.values())
        return not faults.intersect(regions.intersect(within)).is_empty()

    start = int(can_fault(0, 1) and not can_fault(1, 2))
    # An index that can never fault, like `ix[i] % n`, gets values well past the extent.
    stops = range(start + 1, 4 * extent + 8)
    count = bisect_left(stops, True, key=lambda stop: can_fault(start, stop))
    return range(start, stops[max(count - 1, 0)])
