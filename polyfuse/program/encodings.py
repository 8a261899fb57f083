"""The roles of arrays in contractions, and the resolvers that turn roles into layouts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pymbolic.primitives as p

from polyfuse.analysis.contractions import Contraction, find_contractions
from polyfuse.errors import PolyfuseError, ProgramError, first_line
from polyfuse.ir.expressions import Expr, indices, name_of
from polyfuse.ir.nest import Nest
from polyfuse.program.layouts import Layout, read_layout
from polyfuse.runtime.backend import Device
from polyfuse.runtime.devices import get_device
from polyfuse.schedule.cpu.contraction import panel_layouts, register_tile
from polyfuse.target import Target

ROLES = ("left", "right", "result")
_MOST_PADDING = 4 << 20
"""In bytes, where it is also several times the matrix."""
Resolver: TypeAlias = Callable[[str, "np.dtype[Any]", Target], Any]


class Encoding(NamedTuple):
    """A role, with no layout yet."""

    role: str
    axes: tuple[int, int]
    """The array's axes that are the matrix's rows and columns."""


class Query(NamedTuple):
    device: Device
    role: str
    dtype: np.dtype[Any]


def find_encodings(nest: Nest) -> dict[str, Encoding]:
    """The arguments that have one role in the matrix products that are yet to be scheduled."""
    return _unambiguous(_roles_in(nest))


def find_matrices_after_vectors(nest: Nest) -> dict[str, Encoding]:
    """Each `w` of a `sum(k, x[k]*w[k,j])`, as the right operand of a product with one row.

    As it lies, its rows would be added up by blocks, and a second launch would add the blocks.
    """
    products = _unscheduled(nest)
    if any(len(each.update.loops) != 2 for each in products):
        return {}
    return _unambiguous(
        (name_of(matrix), Encoding("right", axes))
        for each in products
        for matrix in each.left
        if (axes := _axes_along(matrix, (each.depth[-1], each.rows[-1]))) and axes[0] < axes[1]
    )


def _unambiguous(uses: Iterable[tuple[str, Encoding]]) -> dict[str, Encoding]:
    found: dict[str, set[Encoding]] = {}
    for name, encoding in uses:
        found.setdefault(name, set()).add(encoding)
    return {name: own.pop() for name, own in found.items() if len(own) == 1}


def _unscheduled(nest: Nest) -> list[Contraction]:
    products = find_contractions(nest)
    return [each for each in products if not any(nest.tags[i] for i in each.update.loops)]


def _roles_in(nest: Nest) -> Iterator[tuple[str, Encoding]]:
    for product in _unscheduled(nest):
        # Panels along one of several loops of the depth would scatter the others.
        if not product.columns or len(product.depth) > 1:
            continue
        row, column, depth = product.rows[-1], product.columns[-1], product.depth[-1]
        for role, operands, loops in (
            ("left", product.left, (row, depth)),
            ("right", product.right, (depth, column)),
            ("result", (product.result,), (row, column)),
        ):
            for operand in operands:
                if (axes := _axes_along(operand, loops)) is not None:
                    yield name_of(operand), Encoding(role, axes)


def _axes_along(operand: Expr, loops: tuple[str, str]) -> tuple[int, int] | None:
    index = indices(operand) if isinstance(operand, p.Subscript) else ()
    first, second = map(p.Variable, loops)
    if index.count(first) != 1 or index.count(second) != 1:
        return None
    return index.index(first), index.index(second)


def is_slender(array: Any, target: Target) -> bool:
    """Whether panels across its short side would be large, and mostly padding."""
    if array.ndim < 2 or not array.size or target.kind != "cpu":
        return False
    growth = register_tile(target, array.dtype)[1] / min(array.shape[-2:])
    return bool(growth > 2 and (growth - 1) * array.nbytes > _MOST_PADDING)


def _panels(role: str, dtype: np.dtype[Any], target: Target) -> Any:
    # Complex numbers have no vector form, and so no register tile to suit.
    return None if dtype.kind == "c" else panel_layouts(target, dtype)[role]


_resolvers: dict[Any, Resolver | None] = {"cpu": _panels, "gpu": None}


def register_resolver(device: Any, resolver: Resolver | None) -> Resolver | None:
    """Choose the layouts on a device, or on every "cpu" or "gpu", and return the former resolver.

    `resolver(role, dtype, target)` gets "left", "right" or "result". It returns an injective isl
    map, or its text, from a matrix's two indices to a place in memory, or None for the identity.
    Registering None takes a resolver away. Programs keep the layouts that they already have.

    >>> former = register_resolver("gpu", lambda role, dtype, target: "{[i,j] -> [j,i]}")
    >>> _ = register_resolver("gpu", former)
    """
    if resolver is not None and not callable(resolver):
        raise ProgramError(f"A resolver is a function of role, dtype and target, not {resolver!r}.")
    key = device if device in ("cpu", "gpu") else get_device(device).site
    former, _resolvers[key] = _resolvers.get(key), resolver
    return former


def resolve(queries: Mapping[Query, str]) -> dict[Query, Layout | None]:
    """The answer to every query, each of which comes with an array that asks it."""
    return {query: _resolve(query, array) for query, array in queries.items()}


def _resolve(query: Query, array: str) -> Layout | None:
    device, role, dtype = query
    resolver = _resolvers.get(device.site) or _resolvers[device.target.kind]
    try:
        return read_layout(resolver(role, dtype, device.target)) if resolver else None
    except Exception as error:
        cause = first_line(error)
        if not isinstance(error, PolyfuseError):
            cause = f"its resolver raised {type(error).__name__}: {cause}"
        raise ProgramError(
            f"{array!r} ({role}, {dtype}) gets no layout on {device.name!r}: {cause}"
        ) from error
