"""Transforms for a GPU's tiles: computing operands into them, alternating them, and registers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import Reduction, TemporaryVariable, TypeCast, type_cast
from polyfuse.analysis.accesses import Model
from polyfuse.analysis.types.inference import Types
from polyfuse.errors import TransformError
from polyfuse.ir import regions, tags
from polyfuse.ir.conversions import is_mark, is_negative_product
from polyfuse.ir.draft import Draft, assignment
from polyfuse.ir.dtypes import DType, as_dtype, is_half, kind_of
from polyfuse.ir.expressions import (
    Expr,
    contains,
    element,
    free_names,
    from_linear_form,
    identical,
    is_integer,
    is_reference,
    linear_form,
    name_of,
    operands,
    substitute,
    walk,
    with_operands,
)
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.regions import Region
from polyfuse.ir.rules import expand_rules
from polyfuse.ir.variables import with_shape
from polyfuse.transform.core import proved, transform
from polyfuse.transform.hardware.matching import exact_dtype, holds_all, without_widening
from polyfuse.transform.memory.layout import reindex
from polyfuse.transform.memory.staging import StagingBuffer
from polyfuse.transform.memory.uses import Use, visit_uses
from polyfuse.transform.selection import Names, inames_of, known, matching, one_iname, positive


@transform
def stage_operands(
    kernel: Kernel,
    inames: Names,
    outer_inames: Names,
    *,
    within: Any = None,
    shape: Sequence[int] | None = None,
    dtype: Any = None,
    elements: bool = False,
    suffix: str = "tile",
) -> Kernel:
    """Compute ahead the largest expressions that vary along all `inames`, and no other inner loop.

    Each gets a tile with an axis for each of `inames`, which is filled once in each iteration of
    the `outer_inames`. So a quantised weight is decoded once for all its uses. A larger `shape`
    pads the tiles. With a `dtype`, they have that type, and casts that widen it stay behind. With
    `elements`, only array elements are staged, each in its own type.

    >>> from polyfuse import make_kernel
    >>> knl = make_kernel("{[i,k]: 0<=i<n and 0<=k<8}", "y[i,k] = x[i,k]*(w[k//2] % 16)")
    >>> print(stage_operands(knl, "k", ""))
    for w_tile_0 in range(8):
        if 1 <= n: w_tile[w_tile_0] = w[w_tile_0 // 2] % 16
    for i in range(n):
        for k in range(8):
            y[i, k] = x[i, k]*w_tile[k]
    """
    sweep, outer = inames_of(kernel, inames), inames_of(kernel, outer_inames)
    lengths = _tile_shape(kernel, sweep, shape)
    dtype = None if dtype is None else as_dtype(dtype)
    draft, ids, types = Draft(kernel), matching(kernel, within), Model.of(kernel.nest).known_types
    ids &= {item.id for item in draft.items if item.all_loops.issuperset(sweep)}
    is_operand, parts = _operand_test(kernel, sweep, outer, ids, elements), list[Expr]()
    for position, item in enumerate(draft.items):
        if item.id in ids and hasattr(item.insn, "expression"):
            value = expand_rules(item.insn.expression, draft.rules)
            if dtype is not None:
                value = _with_bytes_cast(value, is_operand, dtype, types)
            draft.items[position] = item.copy(expression=value)
            for part in _largest(value, is_operand):
                part = part if dtype is None else _in_type(part, dtype, types)
                parts += [] if any(identical(part, other) for other in parts) else [part]
    if not parts:
        raise TransformError(f"No expression that reads an array varies along just {inames}.")
    # Casts of bytes change no value, so the proof starts after them.
    before = draft.build()
    for part in sorted(parts, key=lambda part: -len(list(walk(part)))):
        like = TemporaryVariable("_", exact_dtype(part, types) if elements else dtype, lengths)
        _stage(draft, part, sweep, outer, ids, like, suffix)
    return proved(before, draft.build())


def _tile_shape(kernel: Kernel, sweep: Sequence[str], given: Any) -> tuple[int, ...]:
    spans = [kernel.nest.span(iname) for iname in sweep]
    least = tuple(max(span.stop, 1) for span in spans if span is not None and span.start >= 0)
    if len(least) < len(sweep):
        raise TransformError("The loops must have constant bounds, from 0 on. Split them first.")
    shape = least if given is None else tuple(given) if isinstance(given, list | tuple) else None
    if (
        shape is None
        or len(shape) != len(least)
        or any(positive("A length", n) < m for n, m in zip(shape, least))
    ):
        raise TransformError(f"The shape must be {least} at least, not {given!r}.")
    return shape


def _operand_test(
    kernel: Kernel,
    sweep: Sequence[str],
    outer: Collection[str],
    ids: Collection[str],
    elements: bool,
) -> Callable[[Expr], bool]:
    nest, own = kernel.nest, [s for s in kernel.nest.statements if s.instruction in ids]
    inner = {iname for statement in own for iname in statement.loops}.difference(outer)
    changing = {s.writes for s in nest.statements if not inner.isdisjoint(s.loops)}

    def is_operand(expr: Expr) -> bool:
        names = free_names(expr)
        return (
            (is_reference(expr) if elements else names.issuperset(sweep))
            and names & inner <= set(sweep)
            and names.isdisjoint(changing)
            and not names.isdisjoint(nest.arrays)
            and not contains(expr, Reduction)
            # The sign may belong to a subtraction, so it stays behind.
            and not is_negative_product(expr)
        )

    return is_operand


def _largest(expr: Expr, is_operand: Callable[[Expr], bool]) -> Iterator[Expr]:
    if is_operand(expr):
        yield expr
    elif not is_reference(expr):
        for operand in operands(expr):
            yield from _largest(operand, is_operand)


def _with_bytes_cast(
    expr: Expr, is_operand: Callable[[Expr], bool], dtype: DType, types: Types
) -> Expr:
    """A byte that becomes a float can pass through any type of float."""
    if is_reference(expr) or not is_half(dtype):
        return expr
    type_, parts = types.if_known(expr), []
    is_converting = isinstance(expr, TypeCast | p.Product) and type_ and kind_of(type_.dtype) == "f"
    for part in operands(expr):
        own = exact_dtype(part, types) if is_converting and is_operand(part) else None
        is_byte = own is not None and own.kind in "iu" and holds_all(dtype, own)
        parts.append(
            type_cast(dtype, part) if is_byte else _with_bytes_cast(part, is_operand, dtype, types)
        )
    result = with_operands(expr, parts) if parts else expr
    return result if types.if_known(result) == type_ else expr


def _in_type(part: Expr, dtype: DType, types: Types) -> Expr:
    while exact_dtype(part, types) != dtype:
        if without_widening(part, types) is part:
            raise TransformError(f"{dtype} does not hold every value of `{part}`.")
        part = part.child
    return part


def _stage(
    draft: Draft,
    part: Expr,
    sweep: Sequence[str],
    outer: Sequence[str],
    ids: Collection[str],
    like: Any,
    suffix: str,
) -> None:
    kernel, uses = draft.base, list[Use]()
    arrays = (
        name_of(x) for x in walk(part) if is_reference(x) and name_of(x) in kernel.nest.arrays
    )
    name, counters = draft.fresh_name(f"{next(arrays)}_{suffix}"), list(map(p.Variable, sweep))

    def from_tile(use: Use) -> Expr | None:
        if use.is_write or not identical(use.node, part):
            return None
        uses.append(use)
        return element(name, counters)

    draft.update(lambda item: visit_uses(kernel, item, from_tile), ids)
    if not uses:
        return
    loops = {iname: draft.fresh_name(f"{name}_{axis}") for axis, iname in enumerate(sweep)}
    wanted = kernel.nest.sizes.union(outer, sweep)
    region = regions.rename(regions.unite(regions.only(use.region, wanted) for use in uses), loops)
    # The store converts as the cast did.
    value = part.child if isinstance(part, TypeCast) and part.type == like.dtype else part
    value = value.child if is_mark(value) and not value.prefix else value
    value = substitute(value, {old: p.Variable(new) for old, new in loops.items()})
    target = element(name, [p.Variable(iname) for iname in loops.values()])
    draft.temporaries[name] = like.copy(name=name)
    draft.loop_order += loops.values()
    fill = assignment(
        draft.fresh_id(f"fill_{name}"), target, value, [*outer, *loops.values()], region
    )
    StagingBuffer(kernel, uses, lambda use: counters, sweep, outer, ()).insert(draft, fill)


@transform
def multi_buffer(kernel: Kernel, temporaries: Names, iname: str, count: int = 2) -> Kernel:
    """Give temporaries `count` copies, which the iterations of a loop use in turn.

    Before: `t[j]`. After: `t[iname % count, j]`. Then `shift` can fill one while another is read.
    """
    draft, turn = Draft(kernel), p.Variable(one_iname(kernel, iname))
    turn = p.Remainder(turn, positive("The count", count))
    for name in known("temporary", temporaries, draft.temporaries):
        array = draft.temporaries[name]
        if not array.shape or any(iname not in user.loops for user in kernel.nest.users[name]):
            raise TransformError(f"{name!r} must be an array that is used only inside {iname}.")
        reindex(draft, name, lambda index, _: [turn, *index])
        draft.temporaries[name] = with_shape(array, (count, *array.shape), "C")
    return proved(kernel, draft.build())


@transform
def keep_in_registers(kernel: Kernel, temporary: str) -> Kernel:
    """Give each work-item its own elements of a temporary that it shares with no other.

    Before: `t[32*step + item]`, where `item` is an l.N loop of 32 iterations. After: `t[step]`.
    """
    nest, draft = kernel.nest, Draft(kernel)
    (name,) = known("temporary", [temporary], draft.temporaries)
    extents = [1] * len(draft.temporaries[name].shape)

    def own_index(index: Sequence[Expr], region: Region) -> list[Expr]:
        result = [_without_items(kernel, value) for value in index]
        for axis, value in enumerate(result):
            span = regions.range_of(region, value)
            if span is None:
                raise TransformError(f"A work-item's share of {name!r} has no constant size.")
            extents[axis] = max(extents[axis], span.stop)
        return result

    reindex(draft, name, own_index)
    draft.temporaries[name] = with_shape(nest.temporaries[name], tuple(extents), "C")
    return proved(kernel, draft.build())


def _without_items(kernel: Kernel, index: Expr) -> Expr:
    """The index as a number in mixed radix, less the digits of the work-items."""
    nest, form = kernel.nest, linear_form(index)
    if form is None:
        raise TransformError(f"The index `{index}` is not a sum of multiples of loops.")
    for iname in [name for name in form if tags.is_local(nest.tags.get(name))]:
        weight, last = form.pop(iname), nest.bound(iname, upper=True)
        count = last + 1 if is_integer(last) else 1
        form = {n: w if w % (weight * count) else w // count for n, w in form.items()}
    return from_linear_form(form)
