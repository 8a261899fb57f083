"""Loopy's ways to lay an array out in memory, as plain arrays and subscripts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from operator import getitem
from typing import Any

import numpy as np
import pymbolic.primitives as p
from pytools.tag import UniqueTag, tag_dataclass

from polyfuse.adapter import ArrayArg, Assignment, auto
from polyfuse.adapter.layouts import SeparateArrayArrayDimTag, VectorArrayDimTag
from polyfuse.errors import ArgumentError, KernelError
from polyfuse.frontend.foreign_code import with_flat_indices
from polyfuse.frontend.records import FieldOf, field_of
from polyfuse.frontend.shared_storage import with_shared_storage
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft, Item, assignment, redirect
from polyfuse.ir.expressions import (
    Expr,
    add,
    conjunction,
    element,
    free_names,
    indices,
    is_integer,
    name_of,
)
from polyfuse.ir.instructions import as_predicates, expressions_of, map_kernel
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Nest
from polyfuse.ir.references import references
from polyfuse.ir.variables import flat_index, has_shape, with_shape


def with_declared_layouts(kernel: Kernel, temporaries: Mapping[str, Any]) -> Kernel:
    """`kernel` has plain arrays. Give them what else their declarations ask for."""
    for array in temporaries.values():
        kernel = _from_base_indices(kernel, array)
    return _with_unwritten_outputs(with_shared_storage(kernel))


def with_indices_of(kernel: Kernel, declared: Mapping[str, Any]) -> Kernel:
    """With arithmetic for each `indexof`, once all arrays have shapes."""
    entry = kernel.entry
    arrays = {**entry.arg_dict, **entry.temporary_variables}
    for name, array in declared.items():
        tags = getattr(array, "dim_tags", None) or ()
        if any(isinstance(tag, VectorArrayDimTag) for tag in tags) and has_shape(array):
            arrays[name] = array
    parts = tuple(expressions_of(insn, entry.substitutions) for insn in entry.instructions)
    if with_flat_indices(parts, arrays) is parts:
        return kernel
    return kernel.with_entry(map_kernel(entry, partial(with_flat_indices, arrays=arrays)))


def is_dense(array: Any) -> bool:
    layouts = (with_shape(array, array.shape, order).dim_tags for order in "CF")
    strides = [tag.stride for tag in array.dim_tags or ()]
    return bool(strides) and any([tag.stride for tag in tags] == strides for tags in layouts)


def with_shifted_arrays(kernel: Kernel, shifts: Mapping[str, Expr]) -> Kernel:
    """Each access to these arguments goes that many elements further on in memory."""
    if not shifts:
        return kernel
    draft = Draft(kernel)
    for name, shift in shifts.items():
        array = kernel.nest.arrays[name]
        if not is_dense(array):
            raise ArgumentError(
                f"{name!r} is declared at the offset {array.offset}, with strides of its own. Pass "
                "a device array that has this offset, or declare offset=lp.auto."
            )

        def shifted(index: Sequence[Expr], array: Any = array, shift: Expr = shift) -> Expr:
            return element(array.name, _unflattened(array, add(flat_index(array, index), shift)))

        redirect(draft, name, shifted)
    return draft.build()


def _unflattened(array: Any, flat: Expr) -> list[Expr]:
    """The slowest axis doesn't wrap around, so that an access past the end is caught."""
    strides = [tag.stride for tag in array.dim_tags]
    is_c = [tag.stride for tag in with_shape(array, array.shape, "C").dim_tags] == strides
    index = [flat if stride == 1 else p.FloorDiv(flat, stride) for stride in strides]
    return [
        at if axis == (0 if is_c else len(index) - 1) else p.Remainder(at, extent)
        for axis, (at, extent) in enumerate(zip(index, array.shape))
    ]


def _from_base_indices(kernel: Kernel, array: Any) -> Kernel:
    """Loopy's code ignores `base_indices`, so a temporary covers its indices from 0 as well."""
    bases = getattr(array, "base_indices", None)
    if not isinstance(bases, tuple) or all(base == 0 for base in bases):
        return kernel
    if array.initializer is not None or array.base_storage:
        raise KernelError(f"{array.name!r} can't have base_indices, as its storage is given.")
    draft, plain = Draft(kernel), kernel.nest.arrays[array.name]
    shifts = [-base if is_integer(base) and base < 0 else 0 for base in bases]
    if not free_names(bases) <= kernel.nest.sizes:
        raise KernelError(f"The base_indices of {array.name!r} may depend only on sizes.")
    shape = [add(n, shift or base) for n, shift, base in zip(plain.shape, shifts, bases)]
    draft.temporaries[array.name] = with_shape(plain, tuple(shape))
    redirect(draft, array.name, lambda index: element(array.name, [*map(add, index, shifts)]))
    return draft.build()


@tag_dataclass
class PartOf(UniqueTag):
    """The argument is `whole[index]`, for an array with `sep` axes."""

    whole: str
    index: tuple[int, ...]


@tag_dataclass
class SeparateAxes(UniqueTag):
    """These axes are tagged `sep`, but are ordinary ones until their lengths are fixed."""

    axes: tuple[int, ...]


def separate_parts(entry: Any) -> dict[str, Any]:
    kinds = PartOf | FieldOf
    return {arg.name: tag for arg in entry.args for tag in arg.tags if isinstance(tag, kinds)}


def unpack(parts: Mapping[str, Any], arguments: dict[str, Any]) -> None:
    """As in loopy, a call may pass the parts together, under the name of the whole."""
    for name, part in parts.items():
        if (whole := arguments.get(part.whole)) is None:
            continue
        if isinstance(part, FieldOf):
            arguments[name] = field_of(name, part, whole)
            continue
        count = 1 + max(other.index[0] for other in parts.values() if other.whole == part.whole)
        if name in arguments or not hasattr(whole, "__len__") or len(whole) != count:
            raise ArgumentError(
                f"Pass either {part.whole!r}, with the {count} arrays of its `sep` axis, or those "
                f"arrays as {name!r} and so on."
            )
        arguments[name] = reduce(getitem, part.index, whole)
    for part in parts.values():
        arguments.pop(part.whole, None)


def with_separate_arrays(kernel: Kernel, declared: Mapping[str, Any]) -> Kernel:
    """An argument `x` with an axis tagged `sep` is the arguments `x_s0`, `x_s1`, and so on."""
    for array in declared.values():
        tags = enumerate(array.dim_tags or ()) if isinstance(array, ArrayArg) else ()
        if axes := [axis for axis, tag in tags if isinstance(tag, SeparateArrayArrayDimTag)]:
            kernel = _separated(kernel, array, axes)
    return kernel


def with_fixed_axes_separated(kernel: Kernel) -> Kernel:
    for array in kernel.entry.args:
        for tag in array.tags_of_type(SeparateAxes):
            kernel = _separated(kernel, array, tag.axes)
    return kernel


def _separated(kernel: Kernel, declared: Any, axes: Sequence[int]) -> Kernel:
    draft, array = Draft(kernel), kernel.nest.arrays[declared.name]
    position, was_waiting = draft.args.index(array), array.tags_of_type(SeparateAxes)
    array = array.copy(tags=array.tags - was_waiting)
    if not all(is_integer(array.shape[axis]) for axis in axes):
        draft.args[position] = array.tagged(SeparateAxes(tuple(axes)))
        return draft.build()
    _check_separable(kernel.nest, array, axes)
    made = declared._separation_info
    names = {
        at: made.subarray_names[at]
        if made
        else draft.fresh_name(f"{array.name}_s{'_'.join(map(str, at))}")
        for at in np.ndindex(*(array.shape[axis] for axis in axes))
    }

    def rest(values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(value for axis, value in enumerate(values) if axis not in axes)

    def cases(index: Sequence[Expr]) -> list[tuple[list[Expr], Expr]]:
        """Each part that `index` may lie in: the conditions for that, and the element there."""
        return [
            (
                [p.Comparison(i, "==", k) for i, k in pairs if not is_integer(i)],
                element(name, rest(index)),
            )
            for at, name in names.items()
            for pairs in [list(zip((index[axis] for axis in axes), at))]
            if all(i == k for i, k in pairs if is_integer(i))
        ]

    def read(index: Sequence[Expr]) -> Expr:
        *others, (_, value) = cases(index)
        for tests, then in reversed(others):
            value = p.If(conjunction(tests), then, value)
        return value

    draft.items = [each for item in draft.items for each in _stores(draft, item, array.name, cases)]
    redirect(draft, array.name, read)
    part = with_shape(array.copy(_separation_info=None), rest(array.shape))
    strides = rest(declared.dim_tags)
    if not was_waiting and all(getattr(tag, "stride", auto) is not auto for tag in strides):
        part = part.copy(dim_tags=strides)
    parts = [
        part.copy(name=name, tags=part.tags | {PartOf(array.name, at)})
        for at, name in names.items()
    ]
    draft.args[position : position + 1] = [] if made else parts
    return draft.build()


def _stores(
    draft: Draft, item: Item, name: str, cases: Callable[[Sequence[Expr]], Any]
) -> list[Item]:
    """The item, once for each part of the array that it may write."""
    insn = item.insn
    if name not in map(name_of, getattr(insn, "assignees", ())):
        return [item]
    if not isinstance(insn, Assignment) or insn.atomicity:
        raise KernelError(f"{name!r} has a `sep` axis, so only plain assignments can write it.")
    copies: list[Item] = []
    for tests, target in cases(indices(insn.assignee)):
        predicates = as_predicates([*tests, *insn.predicates])
        new_id = draft.fresh_id(insn.id) if copies else insn.id
        copies.append(item.copy(id=new_id, assignee=target, predicates=predicates))
    return copies


def _check_separable(nest: Nest, array: Any, axes: Sequence[int]) -> None:
    uses = (use for s in nest.users[array.name] for use in references(nest, s))
    for use in (use for use in uses if use.array == array.name):
        for at, length in ((use.index[axis], array.shape[axis]) for axis in axes):
            inside = regions.inside(at, length, nest.integers)
            if inside is None or not use.region.intersect(nest.assumptions).is_subset(inside):
                raise KernelError(
                    f"In `{use.node}`, the index of the `sep` axis must be an affine expression "
                    f"that stays in range({length})."
                )


def _with_unwritten_outputs(kernel: Kernel) -> Kernel:
    """The outputs are what statements write, so each needs one, if only one that never runs."""
    nest = kernel.nest
    unused = (arg for arg in kernel.entry.args if nest.users.get(arg.name) == [])
    outputs = [arg for arg in unused if arg.is_output and not arg.is_input]
    # A record is returned whole.
    fields = (arg for arg in kernel.entry.args if arg.tags_of_type(FieldOf) and arg not in outputs)
    outputs += [arg for arg in fields if arg.is_output and arg.name not in nest.written]
    if not outputs:
        return kernel
    draft, never = Draft(kernel), regions.NOWHERE
    for arg in outputs:
        target = element(arg.name, [0] * len(arg.shape))
        draft.items.append(assignment(draft.fresh_id(arg.name), target, 0.0, (), never))
    return draft.build()
