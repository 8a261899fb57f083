"""Transforms of how arrays lie in memory.

Calls accept any strides, so an argument's declared layout only sets how outputs are allocated, and
for which inputs the code is most specialised.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import LinearSubscript, LoopyError
from polyfuse.adapter.layouts import (
    FixedStrideArrayDimTag,
    SeparateArrayArrayDimTag,
    VectorArrayDimTag,
    convert_computed_to_fixed_dim_tags,
    parse_array_dim_tags,
)
from polyfuse.errors import TransformError, first_line, unknown_name
from polyfuse.frontend.array_layouts import with_separate_arrays
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft
from polyfuse.ir.expressions import Expr, add, element, indices, is_integer, multiply, name_of
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.regions import Region
from polyfuse.ir.variables import with_shape
from polyfuse.transform.core import proved, transform
from polyfuse.transform.memory.uses import Use, visit_uses
from polyfuse.transform.selection import (
    Names,
    known,
    name_list,
    one_array,
    positive,
    read_address_space,
)


def reindex(
    draft: Draft, name: str, new_index: Callable[[Sequence[Expr], Region], Sequence[Expr]]
) -> None:
    if getattr(draft.temporaries.get(name), "initializer", None) is not None:
        raise TransformError(f"{name!r} is a constant table. Rearrange its initializer instead.")

    def visit(use: Use) -> Expr | None:
        if isinstance(use.node, LinearSubscript) and name_of(use.node) == name:
            raise TransformError(f"`{use.node}` depends on the layout of {name!r}.")
        if isinstance(use.node, p.Subscript) and name_of(use.node) == name:
            return element(name, new_index(indices(use.node), use.region))
        return None

    users = {statement.instruction for statement in draft.base.nest.users[name]}
    draft.update(lambda item: visit_uses(draft.base, draft.without_rules(item), visit), users)


def _axis(array: Any, axis: Any) -> int:
    if not is_integer(axis) or not 0 <= axis < len(array.shape):
        raise TransformError(
            f"{array.name!r} has {len(array.shape)} axes, so there is no axis {axis}."
        )
    return int(axis)


@transform
def tag_array_axes(kernel: Kernel, ary_names: Names, dim_tags: Any) -> Kernel:
    """Order an array's axes in memory: "c,c" (last axis fastest), "f,f", or "N0,N2,N1".

    An axis tagged "vec" is the fastest. Its array keeps an ordinary element type. With "sep", an
    argument `x` becomes the arrays `x_s0`, `x_s1`, and so on.
    """
    draft, separated = Draft(kernel), {}
    for name in name_list(ary_names):
        array = one_array(kernel, name)
        words = name_list(dim_tags) if isinstance(dim_tags, str) else dim_tags
        if not isinstance(words, list | tuple | dict):
            raise TransformError(f'Write the axis tags like "c,c" or "N0,N1", not {dim_tags!r}.')
        if "stride:auto" in map(str, words) and name not in draft.temporaries:
            continue
        if any(str(word).startswith("stride") for word in words):
            raise TransformError("Only the order of axes can be set. add_padding changes strides.")
        try:
            rank = len(array.shape)
            parsed = parse_array_dim_tags(
                dim_tags, n_axes=rank, use_increasing_target_axes=False, dim_names=array.dim_names
            )
            fixed = convert_computed_to_fixed_dim_tags(name, rank, 1, array.shape, _nested(parsed))
        except (LoopyError, ValueError, TypeError, IndexError) as error:
            raise TransformError(f"Can't read the axis tags: {first_line(error)}") from error
        if len(fixed) != rank:
            raise TransformError(f"{name!r} has {rank} axes, but there are {len(fixed)} tags.")
        if name not in draft.temporaries:
            draft.redeclare(array.copy(dim_tags=tuple(fixed), order=None))
            own = (
                t if isinstance(t, SeparateArrayArrayDimTag) else f for t, f in zip(parsed, fixed)
            )
            separated[name] = array.copy(dim_tags=tuple(own), order=None)
            continue
        slowest_first = sorted(range(rank), key=lambda axis: -fixed[axis].layout_nesting_level)
        reindex(draft, name, lambda index, _: [index[axis] for axis in slowest_first])  # noqa: B023
        draft.redeclare(with_shape(array, tuple(array.shape[axis] for axis in slowest_first), "C"))
    return with_separate_arrays(proved(kernel, draft.build()), separated)


def _nested(tags: Sequence[Any]) -> Sequence[Any]:
    """Tags that only order the axes: "vec" is the fastest, and "sep" the slowest."""
    if not any(isinstance(t, VectorArrayDimTag | SeparateArrayArrayDimTag) for t in tags):
        return tags
    slowest = {n: len(tags) for n, t in enumerate(tags) if isinstance(t, SeparateArrayArrayDimTag)}
    levels = [slowest.get(n, getattr(t, "layout_nesting_level", -1)) for n, t in enumerate(tags)]
    order = sorted(range(len(tags)), key=levels.__getitem__)
    return parse_array_dim_tags(",".join(f"N{order.index(axis)}" for axis in range(len(tags))))


@transform
def split_array_axis(
    kernel: Kernel, array_names: Names, axis_nr: int, count: int, order: str = "C"
) -> Kernel:
    """Make two axes of one. Before: `a[i]`. After: `a[i // count, i % count]`, or, with order
    "F", the reverse. Callers pass an argument in its new shape."""
    if order not in ("C", "F"):
        raise TransformError(unknown_name("order", order, "CF"))
    draft, length = Draft(kernel), positive("The count", count)
    arrays = [one_array(kernel, name) for name in name_list(array_names)]

    def in_place(values: Sequence[Expr], outer: Expr, inner: Expr) -> tuple[Expr, ...]:
        halves = (outer, inner) if order == "C" else (inner, outer)
        return (*values[:axis_nr], *halves, *values[axis_nr + 1 :])

    def new_index(index: Sequence[Expr], region: Region) -> Sequence[Expr]:
        halves = (node(index[axis_nr], length) for node in (p.FloorDiv, p.Remainder))
        return in_place(index, *(_simplest(half, region, kernel) for half in halves))

    for array in arrays:
        blocks = add(p.FloorDiv(add(array.shape[_axis(array, axis_nr)], length - 1), length))
        reindex(draft, array.name, new_index)
        draft.redeclare(with_shape(array, in_place(array.shape, blocks, length), order))
    # An argument's elements are renamed one to one, and so there is nothing else to compare.
    is_internal = all(array.name in draft.temporaries for array in arrays)
    return proved(kernel, draft.build()) if is_internal else draft.build()


def _simplest(index: Expr, region: Region, kernel: Kernel) -> Expr:
    simpler = regions.simplest_in(region, index, kernel.nest.integers)
    return min(index, simpler, key=lambda each: len(str(each)))


@transform
def add_padding(kernel: Kernel, variable: str, axis: int, align_bytes: int) -> Kernel:
    """Round the stride of an axis up to a multiple of `align_bytes`."""
    array, draft = one_array(kernel, variable), Draft(kernel)
    if array.dtype is None:
        raise TransformError(f"The type of {variable!r} is needed for this. Use add_dtypes first.")
    if positive("The alignment", align_bytes) % array.dtype.itemsize:
        raise TransformError(f"The alignment must be a multiple of {array.dtype.itemsize} bytes.")
    multiple, strides = align_bytes // array.dtype.itemsize, list(array.dim_tags)
    slower = sorted(range(len(strides)), key=lambda n: strides[n].layout_nesting_level or 0)
    stride = multiply(
        multiple, add(p.FloorDiv(add(strides[_axis(array, axis)].stride, multiple - 1), multiple))
    )
    if multiple == 1 or stride == strides[axis].stride:
        return kernel
    # Every slower axis grows with it, or the rows would overlap.
    for number in slower[slower.index(axis) :]:
        level = strides[number].layout_nesting_level
        strides[number] = FixedStrideArrayDimTag(stride, layout_nesting_level=level)
        stride = multiply(stride, array.shape[number])
    draft.redeclare(array.copy(dim_tags=tuple(strides), order=None))
    return proved(kernel, draft.build())


@transform
def set_temporary_address_space(
    kernel: Kernel, temp_var_names: Names, address_space: Any
) -> Kernel:
    """Ask for "private", "local" or "global" memory for temporaries."""
    draft = Draft(kernel)
    for name in known("temporary", temp_var_names, draft.temporaries):
        draft.temporaries[name] = draft.temporaries[name].copy(
            address_space=read_address_space(address_space)
        )
    return proved(kernel, draft.build())
