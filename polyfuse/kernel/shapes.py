"""The shapes of arrays that were not declared with one, from the elements that are accessed."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import islpy as isl
import loopy as lp
import pymbolic.primitives as p
from loopy.symbolic import LinearSubscript

from polyfuse.errors import KernelError
from polyfuse.kernel import regions
from polyfuse.kernel.expressions import (
    Expr,
    add,
)
from polyfuse.kernel.nest import Nest
from polyfuse.kernel.references import references
from polyfuse.kernel.regions import Affine, Region

_LARGE = 1 << 20


def with_shape(array: Any, shape: tuple[Expr, ...], order: str | None = None) -> Any:
    """A copy of a loopy array with another shape, and the strides that go with it."""
    order = order or array.order or "C"
    changes: dict[str, Any] = {"shape": shape, "dim_tags": None, "order": order}
    if array.dim_names is not None and len(array.dim_names) != len(shape):
        changes["dim_names"] = None
    if isinstance(array, lp.TemporaryVariable):
        changes.update(base_indices=(0,) * len(shape), storage_shape=None)
    return array.copy(**changes)


def has_shape(array: Any) -> bool:
    return isinstance(array.shape, tuple) and not any(extent is None for extent in array.shape)


def infer_shapes(nest: Nest, new_size: Callable[[str], str]) -> dict[str, tuple[Expr, ...]]:
    """A shape for each array that lacks one. It also checks the rank of every access.

    An axis that is indexed by data has no extent to infer, so it gets a size of its own.
    """
    uses: dict[str, dict[object, tuple[tuple[Expr, ...], Region]]] = {n: {} for n in nest.arrays}
    for statement in nest.statements:
        for use in references(nest, statement):
            array, index = nest.arrays[use.array], use.index
            if isinstance(use.node, LinearSubscript) and has_shape(array):
                continue
            known = next(iter(uses[use.array].values()), (index,))[0]
            rank = len(array.shape) if isinstance(array.shape, tuple) else len(known)
            if len(index) != rank:
                raise KernelError(
                    f"`{use.node}` has {len(index)} indices, but {use.array!r} has {rank} "
                    f"{'axis' if rank == 1 else 'axes'}."
                )
            uses[use.array][index, id(use.region)] = (index, use.region)

    shapes = {}
    for name, array in nest.arrays.items():
        if has_shape(array):
            continue
        found = list(uses[name].values())
        declared = array.shape if isinstance(array.shape, tuple) else None
        shape = list(declared or [None] * (len(found[0][0]) if found else 0))
        for axis, extent in enumerate(shape):
            if extent is None:
                is_argument = name not in nest.temporaries
                extent = _extent(nest, [(i[axis], r) for i, r in found], need_all=is_argument)
                if extent is None and not is_argument:
                    raise KernelError(
                        f"Can't infer the shape of the temporary {name!r}. Declare it with "
                        f'lp.TemporaryVariable("{name}", shape=...).'
                    )
                shape[axis] = (
                    p.Variable(new_size(f"{name}_shape{axis}")) if extent is None else extent
                )
        shapes[name] = tuple(shape)
    return shapes


def _extent(nest: Nest, uses: list[tuple[Expr, Region]], *, need_all: bool) -> Expr | None:
    largest = [_largest(nest, index, region) for index, region in uses]
    known = [value for value in largest if value is not None]
    if not known or (need_all and len(known) < len(largest)):
        return None
    return add(usual_value(reduce(isl.PwAff.union_max, known), nest), 1)


def _largest(nest: Nest, index: Expr, region: Region) -> Affine | None:
    value = regions.to_affine(index, nest.integers)
    if value is None:
        return None
    # A stride in the domain, like `c mod 2 = 0`, doesn't make the array any shorter.
    reached = region.remove_divs().intersect(value.eq_set(regions.to_affine(p.Variable("'"))))
    reached = regions.only(reached.intersect(nest.assumptions.remove_divs()), nest.sizes | {"'"})
    return regions.extreme(reached, "'", upper=True)


def usual_value(function: Affine, nest: Nest) -> Expr:
    """A function of the sizes as one expression, leaving out its cases for degenerate sizes."""
    large = regions.intersect(
        regions.compare(p.Variable(size), ">=", _LARGE) for size in sorted(nest.sizes)
    )
    for context in (large, regions.EVERYWHERE):
        usual = function.intersect_params(context).coalesce()
        for _, aff in usual.get_pieces():
            # It must cover the small sizes too.
            if isl.PwAff.from_aff(aff).lt_set(function).is_empty():
                return regions.aff_expression(aff)
        if context is large and usual.n_piece() > 1:
            break
    return regions.to_expression(function)
