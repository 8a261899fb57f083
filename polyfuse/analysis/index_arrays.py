"""Index arrays whose every element is used, so that one pass over them settles all checks."""

from __future__ import annotations

from typing import NamedTuple

import pymbolic.primitives as p

from polyfuse.analysis import bounds
from polyfuse.analysis.accesses import Model
from polyfuse.ir import regions
from polyfuse.ir.expressions import Expr, free_names, name_of, subtract
from polyfuse.ir.nest import Nest
from polyfuse.ir.references import Reference, references
from polyfuse.ir.regions import Region


class IndexArray(NamedTuple):
    """At positive sizes, a call fails with the message unless all elements are below the extent."""

    name: str
    extent: Expr
    message: str


def index_arrays(nest: Nest) -> list[IndexArray] | None:
    """Those that account for all run-time checks, as a mesh's connectivity does. Else None."""
    checks = bounds.Bounds(nest)
    used: dict[tuple[str, Expr], Region] = {}
    messages: dict[tuple[str, Expr], str] = {}
    for statement in nest.statements:
        for use in references(nest, statement):
            shape = bounds.extents(use.node, nest.arrays[use.array].shape)
            for axis in checks.checked(statement).get(use.node, ()):
                source = _source(nest, use, use.index[axis])
                if source is None or not free_names(shape[axis]) <= nest.sizes:
                    return None
                key = (name_of(source), shape[axis])
                elements = _elements(use, source) if use.certain else regions.NOWHERE
                used[key] = elements.union(used.get(key, regions.NOWHERE))
                if use.certain:
                    messages.setdefault(key, bounds.describe(use.node, use.array, axis, shape))
    if not all(key in messages and _is_whole(nest, key[0], used[key]) for key in used):
        return None
    return [IndexArray(*key, message) for key, message in messages.items()]


def _source(nest: Nest, use: Reference, index: Expr) -> Expr:
    """The element of an input that an index is, itself or through a temporary. Else None."""
    if isinstance(index, p.Variable) and index.name in nest.temporaries:
        first, *others = nest.users[index.name]
        depth = len(first.loops)
        is_alias = (
            first.writes == index.name
            and nest.temporaries[index.name].dtype is None
            and not first.guards
            and all(other.writes != index.name for other in others)
            and nest.paths[use.statement][:depth] == nest.paths[first]
            and use.region.is_subset(first.region)
        )
        index = first.value if is_alias else None
    if type(index) is not p.Subscript or name_of(index) in {*nest.written, *nest.temporaries}:
        return None
    is_plain = Model.of(nest).is_affine(use.statement, index.index_tuple)
    return index if is_plain else None


def _elements(use: Reference, source: Expr) -> Region:
    gaps = (subtract(index, _place(axis)) for axis, index in enumerate(source.index_tuple))
    values = (regions.to_affine(gap, None, use.region) for gap in gaps)
    places = (regions.NOWHERE if value is None else value.zero_set() for value in values)
    return regions.without(regions.intersect([use.region, *places]), use.statement.loops)


def _is_whole(nest: Nest, name: str, elements: Region) -> bool:
    shape = nest.arrays[name].shape
    if any(extent is None or regions.to_affine(extent) is None for extent in shape):
        return False
    box = regions.box(map(_place, range(len(shape))), shape)
    positive = [regions.compare(0, "<", p.Variable(size)) for size in sorted(nest.sizes)]
    return regions.intersect([box, *positive, nest.assumptions]).is_subset(elements)


def _place(axis: int) -> Expr:
    return p.Variable(f"'{axis}")
