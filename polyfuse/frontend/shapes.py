"""The shapes of arrays that were not declared with one, from the elements that are accessed."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import islpy as isl
import pymbolic.primitives as p

from polyfuse.adapter import LinearSubscript
from polyfuse.adapter.domains import domains_of
from polyfuse.errors import KernelError
from polyfuse.frontend.records import FieldOf
from polyfuse.ir import regions
from polyfuse.ir.domains import DomainReader
from polyfuse.ir.expressions import Expr, add, from_linear_form, is_integer, linear_form, subtract
from polyfuse.ir.nest import Nest
from polyfuse.ir.references import Reference, references
from polyfuse.ir.regions import Affine, Region
from polyfuse.ir.variables import has_shape

_LARGE = 1 << 20


def infer_shapes(nest: Nest, new_size: Callable[[str], str]) -> dict[str, tuple[Expr, ...]]:
    """A shape for each array that lacks one. It also checks the rank of every access.

    An axis that is indexed by data has no extent to infer, so it gets a size of its own.
    """
    uses: dict[str, dict[object, Reference]] = {name: {} for name in nest.arrays}
    for statement in nest.statements:
        for use in references(nest, statement):
            array = nest.arrays[use.array]
            if isinstance(use.node, LinearSubscript) and has_shape(array):
                continue
            first = next(iter(uses[use.array].values()), use)
            rank = len(array.shape if isinstance(array.shape, tuple) else first.index)
            if len(use.index) != rank:
                raise KernelError(
                    f"`{use.node}` has {len(use.index)} indices, but {use.array!r} has {rank} "
                    f"{'axis' if rank == 1 else 'axes'}."
                )
            uses[use.array][use.index, id(use.region)] = use

    shapes, domains = {}, DomainReader(domains_of(nest.kernel))
    for name, array in nest.arrays.items():
        if has_shape(array):
            continue
        found = [use for part in _same_record(nest, name) for use in uses[part].values()]
        declared = array.shape if isinstance(array.shape, tuple) else None
        shape = list(declared or [None] * (len(found[0].index) if found else 0))
        for axis in (axis for axis, extent in enumerate(shape) if extent is None):
            if name in nest.temporaries:
                shape[axis] = _temporary_extent(nest, found, axis)
                continue
            extent = _argument_extent(nest, found, axis, domains)
            shape[axis] = p.Variable(new_size(f"{name}_shape{axis}")) if extent is None else extent
        shapes[name] = tuple(shape)
    return shapes


def _same_record(nest: Nest, name: str) -> list[str]:
    """The fields of a vector or a struct have one shape."""
    whole = {
        n: tag.whole for n, array in nest.arrays.items() for tag in array.tags_of_type(FieldOf)
    }
    return [other for other in whole if whole[other] == whole[name]] if name in whole else [name]


def _temporary_extent(nest: Nest, uses: list[Reference], axis: int) -> Expr:
    largest = [_largest(nest, use.index[axis], use.region) for use in uses]
    known = [value for value in largest if value is not None]
    if not known:
        raise KernelError(
            f"Can't infer the shape of the temporary {uses[0].array!r}. Declare it with "
            f'lp.TemporaryVariable("{uses[0].array}", shape=...).'
        )
    return _covering(known, nest)


def _argument_extent(nest: Nest, uses: list[Reference], axis: int, domains: DomainReader) -> Expr:
    """An array that is masked, as in `x[i] if i < k else 0`, is still as long as its loop."""
    periodic = [use for use in uses if _period(use.index[axis]) is not None]
    uses = [use for use in uses if use not in periodic]
    largest = [_largest(nest, use.index[axis], use.region) for use in uses]
    if not uses or any(value is None for value in largest):
        return None
    needed, unmasked = _covering(largest, nest), []
    if periodic:
        return needed if all(_period(use.index[axis]) == needed for use in periodic) else None
    for use in uses:
        whole, form = domains.region(use.statement.loops), linear_form(use.index[axis])
        # The condition on a window, as in `x[i+r-1] if i+r-1 < n else 0`, names the array's length.
        slides = len(set(use.statement.loops).intersection(form or ())) > 1
        is_named = slides and isinstance(needed, p.Variable)
        if use.region is not whole and form is not None and not is_named:
            # The condition in `x[i+1] if i < n-1 else 0` is there to stay inside the array.
            index = from_linear_form(form | {"": min(form.get("", 0), 0)})
            unmasked.append(_largest(nest, index, whole))
    if not unmasked or any(value is None for value in unmasked):
        return needed
    full = _covering(largest + unmasked, nest)
    # In `a[i] if i < n else b[i-n]`, the condition chooses between arrays with sizes of their own.
    has_own_size = linear_form(needed) is not None and not is_integer(needed)
    return needed if has_own_size and not is_integer(subtract(full, needed)) else full


def _period(index: Expr) -> Expr:
    """The `n` of `(i + 1) % n`."""
    is_periodic = isinstance(index, p.Remainder) and not is_integer(index.denominator)
    return index.denominator if is_periodic else None


def _covering(largest: list[Affine], nest: Nest) -> Expr:
    return add(usual_value(reduce(isl.PwAff.union_max, largest), nest), 1)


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
