"""How a matrix lies in memory: an injective isl map, checked and turned into expressions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import islpy as isl
import pymbolic.primitives as p

from polyfuse.errors import ProgramError
from polyfuse.ir import limits, regions
from polyfuse.ir.expressions import Expr, add, simplify_index, substitute
from polyfuse.ir.regions import IN, OUT, PARAM, SET, Affine, Region

_INDICES, _LENGTHS = ("i", "j"), ("m", "n")
_EXAMPLE = '"{[i,j] -> [floor(j/8), i, j mod 8]}"'


@dataclass(frozen=True)
class Layout:
    """Two axes of an array form the matrix. The others come first in memory, in their order."""

    places: tuple[Expr, ...]
    """Where the matrix's element (i, j) goes."""
    extents: tuple[Expr, ...] = field(compare=False)
    """The shape that holds a matrix of m by n."""
    origin: tuple[Expr, ...] = field(compare=False)
    """The element that lies at (p0, p1, ...), wherever `is_taken` holds."""
    is_taken: Expr = field(compare=False)
    axes: tuple[int, int] = (0, 1)

    def on(self, axes: tuple[int, int]) -> Layout:
        return replace(self, axes=axes)

    def index(self, logical: Sequence[Expr]) -> tuple[Expr, ...]:
        return self._applied(self.places, _INDICES, logical)

    def shape(self, logical: Sequence[Expr]) -> tuple[Expr, ...]:
        return self._applied(self.extents, _LENGTHS, logical)

    def _applied(
        self, exprs: Sequence[Expr], names: Sequence[str], logical: Sequence[Expr]
    ) -> tuple[Expr, ...]:
        matrix = {name: logical[axis] for name, axis in zip(names, self.axes)}
        others = [value for axis, value in enumerate(logical) if axis not in self.axes]
        return (*others, *(simplify_index(substitute(expr, matrix)) for expr in exprs))

    def element_at(self, place: Sequence[Expr]) -> tuple[tuple[Expr, ...], Expr]:
        """The inverse of `index`, and the condition that a large enough array has an element."""
        logical = list(place[: -len(self.places)])
        own = dict(zip(_place_names(len(self.places)), place[len(logical) :]))
        for axis, expr in sorted(zip(self.axes, self.origin), key=lambda pair: pair[0]):
            logical.insert(axis, substitute(expr, own))
        return tuple(logical), substitute(self.is_taken, own)

    def __str__(self) -> str:
        return _spell(self)


@lru_cache(maxsize=256)
def _spell(layout: Layout) -> str:
    rank = max(layout.axes) + 1
    others = iter(f"b{axis}" for axis in range(rank))
    matrix = dict(zip(layout.axes, _INDICES))
    logical = [p.Variable(matrix.get(axis) or next(others)) for axis in range(rank)]
    before, after = (", ".join(map(str, each)) for each in (logical, layout.index(logical)))
    return f"{{[{before}] -> [{after}]}}"


def _place_names(count: int) -> list[str]:
    return [f"p{axis}" for axis in range(count)]


def read_layout(description: Any) -> Layout | None:
    """The layout that an isl map or its text describes, or None for the identity."""
    if description is None:
        return None
    if not isinstance(description, str | isl.Map | isl.BasicMap):
        raise ProgramError(f"{description!r} is no isl map. Return None, or one like {_EXAMPLE}.")
    return _read(str(description))


@lru_cache(maxsize=256)
def _read(text: str) -> Layout | None:
    try:
        relation = isl.Map(text)
    except isl.Error:
        raise ProgramError(f"isl can't read {text!r}. Write a map like {_EXAMPLE}.") from None
    if relation.dim(IN) != 2 or relation.dim(PARAM) or not relation.dim(OUT):
        raise ProgramError(f"{text} must take two indices and no sizes, as {_EXAMPLE} does.")
    relation = relation.flatten().reset_tuple_id(IN).reset_tuple_id(OUT)
    with limits.analysis_budget("Checking the layout"):
        relation = _checked(relation, text)
        layout = _spelled_out(relation)
    return None if layout.places == tuple(map(p.Variable, _INDICES)) else layout


def _checked(relation: Any, text: str) -> Any:
    """The map over all elements, if it gives each a place of its own."""
    elements = isl.Set.nat_universe(relation.get_space().domain())
    relation = relation.intersect_domain(elements)
    places = isl.Set.nat_universe(relation.get_space().range())
    shared = relation.apply_range(relation.reverse()).subtract(elements.identity())
    several = relation.reverse().apply_range(relation).subtract(places.identity())
    faults = {
        "gives the element {} no place": elements.subtract(relation.domain()),
        "gives the element {} a negative index": relation.subtract_range(places).domain(),
        "gives the element {} several places": relation.intersect_range(several.domain()).domain(),
        "is not injective: the elements {} and {} get the same place": shared.wrap().flatten(),
    }
    for fault, points in faults.items():
        if not points.is_empty():
            point = points.lexmin().sample_point()
            values = [point.get_coordinate_val(SET, n).to_python() for n in range(points.dim(SET))]
            raise ProgramError(f"{text} {fault.format(values[:2], values[2:])}.")
    return relation


def _spelled_out(relation: Any) -> Layout:
    names = _place_names(relation.dim(OUT))
    pairs = relation.wrap().flatten()
    for position, name in enumerate([*_INDICES, *names]):
        pairs = pairs.set_dim_name(SET, position, name)
    graph = regions.from_domain(pairs).compute_divs()
    matrix = regions.intersect(
        regions.between(0, p.Variable(index), p.Variable(length))
        for index, length in zip(_INDICES, _LENGTHS)
    )
    extents = [_extent(graph, matrix, name) for name in names]
    box = regions.intersect(
        regions.between(0, p.Variable(name), extent)
        if isinstance(extent, int)
        else regions.compare(0, "<=", p.Variable(name))
        for name, extent in zip(names, extents)
    )
    return Layout(
        tuple(_simplest(_largest(graph, name, _INDICES)) for name in names),
        tuple(extents),
        tuple(regions.to_expression(_largest(graph, index, names)) for index in _INDICES),
        regions.to_condition(regions.only(graph, names).compute_divs().gist(box)),
    )


def _largest(region: Region, name: str, given: Sequence[str]) -> Affine:
    largest = regions.over(regions.only(region, {name, *given}), [name]).dim_max(0)
    return largest.coalesce()


def _extent(graph: Region, matrix: Region, name: str) -> Expr:
    """A tile is whole even if the matrix is smaller: that is the padding."""
    span = regions.constant_range(graph, name)
    if span is not None:
        return span.stop
    return add(regions.to_expression(_largest(graph.intersect(matrix), name, _LENGTHS)), 1)


def _simplest(function: Affine) -> Expr:
    """isl writes `j % 8` as `j - 8*(j // 8)`, in which a rule would not see a tile."""
    domain = function.domain()
    largest = function.max_val()
    for index in map(p.Variable, _INDICES):
        tile = [p.Remainder(index, largest.to_python() + 1)] if largest.is_int() else []
        for candidate in (index, *tile):
            if domain.is_subset(function.eq_set(regions.to_affine(candidate))):
                return candidate
    return regions.to_expression(function)
