"""`pad_window`: a sum that skips the border of an image, as a whole one over a padded copy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import TemporaryVariable, TypeCast
from polyfuse.errors import TransformError
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft, Item, as_item, assignment
from polyfuse.ir.dtypes import is_inexact
from polyfuse.ir.expressions import (
    Expr,
    add,
    call,
    element,
    free_names,
    identical,
    indices,
    is_reference,
    linear_form,
    name_of,
    operands,
    rewrite,
    substitute,
)
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.statements import Statement
from polyfuse.ir.variables import temporary_like, with_shape
from polyfuse.transform.core import transform
from polyfuse.transform.loops.remapping import Remapping
from polyfuse.transform.reductions.partial_accumulators import partial_totals
from polyfuse.transform.selection import Names, inames_of


@transform
def pad_window(kernel: Kernel, inames: Names) -> Kernel:
    """Give a sum over `inames` all the terms that it skips at the border of an array.

    They come from a copy with a border of zeros, so the loops become rectangular. A zero times an
    infinite weight is NaN, so a total that is NaN is added up again as it was written. The loops
    need constant bounds, and `inames` are the innermost ones.

    >>> from polyfuse import make_kernel
    >>> knl = make_kernel("{[i,r]: 0<=i<8 and 0<=r<3 and r<=i}", "y[i] = y[i] + x[i-r]*w[r]")
    >>> print(pad_window(knl, "r"))
    for x_axis in range(-2, 8):
        x_padded[x_axis + 2] = x[x_axis] if 0 <= x_axis else 0
    for i_whole in range(8):
        totals[i_whole] = 0
        for r_whole in range(3):
            totals[i_whole] = totals[i_whole] + x_padded[i_whole - r_whole + 2]*w[r_whole]
    for i in range(8):
        again = 1 if isnan(totals[i]) else 0
        y_part = 0 if isnan(totals[i]) else totals[i]
        for r in range(min(i + 1, 3)):
            if 1 <= again: y_part = y_part + x[i - r]*w[r]
        y[i] = y[i] + y_part
    """
    summed = inames_of(kernel, inames)
    kernel = partial_totals(kernel, summed)
    inside = [s for s in kernel.nest.statements if not set(summed).isdisjoint(s.loops)]
    update, *others = inside
    if others or update.guards or set(update.loops[-len(summed) :]) != set(summed):
        raise TransformError("The loops must be the innermost, and hold one sum with no condition.")
    return _Padding(kernel, update).result()


def skipped_image(update: Statement) -> Expr | None:
    """The factor of a sum's term whose indices alone tell which iterations of a box are skipped."""
    found, spans = update.accumulation, _spans(update)
    if found is None or found.operation.node is not p.Sum or spans is None:
        return None
    whole, factors = _box(spans), _factors(found.contribution)

    def is_known(factor: Expr) -> bool:
        """Whether the added terms have only values of it that others have too."""
        own = free_names(factor)
        return regions.only(whole, own).is_subset(regions.only(update.region, own))

    new = [factor for factor in factors if not is_known(factor)]
    if len(new) != 1 or not isinstance(image := new[0], p.Subscript):
        return None
    if not all(linear_form(x) is not None and free_names(x) <= {*spans} for x in indices(image)):
        return None
    inside = _within(indices(image), _reach(image, update.region))
    return image if (whole & inside).is_subset(update.region) else None


def _factors(term: Expr) -> list[Expr]:
    # An integer could not tell that a product was NaN.
    keeps_nan = isinstance(term, TypeCast) and (
        is_inexact(term.type.numpy_dtype) or is_reference(term.child)
    )
    if keeps_nan or isinstance(term, p.Product):
        return [factor for operand in operands(term) for factor in _factors(operand)]
    return [term]


def _spans(update: Statement) -> dict[str, range] | None:
    spans = {iname: regions.constant_range(update.region, iname) for iname in update.loops}
    known = {iname: span for iname, span in spans.items() if span}
    return known if known.keys() >= {*spans, *regions.names_in(update.region)} else None


def _within(values: Sequence[Expr], spans: Sequence[range]) -> regions.Region:
    return regions.intersect(regions.between(s.start, x, s.stop) for x, s in zip(values, spans))


def _box(spans: Mapping[str, range]) -> regions.Region:
    return _within(list(map(p.Variable, spans)), list(spans.values()))


def _reach(image: Expr, region: regions.Region) -> list[range]:
    """The values of each index."""
    return [regions.range_of(region, index) or range(0) for index in indices(image)]


def _offsets(name: str, values: Sequence[Expr], spans: Sequence[range]) -> Expr:
    return element(name, [add(value, -span.start) for value, span in zip(values, spans)])


class _Padding:
    """Two nests go ahead of the update's: the copy, and the whole sums."""

    def __init__(self, kernel: Kernel, update: Statement) -> None:
        image, spans = skipped_image(update), _spans(update)
        if image is None or spans is None:
            raise TransformError(
                "The term must be a product, in loops of constant bounds that skip only where the "
                "indices of one factor leave a box."
            )
        self._update, self._image, self._spans, self._draft = update, image, spans, Draft(kernel)
        self._outermost = kernel.nest.paths[update][0]
        self._start = kernel.nest.users[name_of(update.target)][0]
        for statement in self._outermost.statements:
            if statement.writes in update.reads - {update.writes}:
                raise TransformError(f"The loops write {statement.writes!r}, which the term reads.")

    def result(self) -> Kernel:
        draft, start, update = self._draft, self._start, self._update
        copy, padded = self._copy()
        sums, total = self._whole_sums(padded)
        # A sum over all of the loops starts ahead of them.
        ahead = draft.position(
            self._outermost.statements[0].instruction if start.loops else start.id
        )
        draft.items[ahead:ahead] = copy, *sums
        # As a bound it skips the loops whole, where a guard would be tested for each term.
        flag, is_nan = p.Variable(self._temporary("again", (), np.int32)), call("isnan", total)
        test = replace(start, id=draft.fresh_id(flag.name), target=flag, value=p.If(is_nan, 1, 0))
        first = replace(start, value=p.If(is_nan, start.value, total))
        draft.update(lambda item: item.restricted(regions.compare(flag, ">", 0)), [update.id])
        position = draft.position(start.id)
        draft.items[position : position + 1] = as_item(test), as_item(first)
        return draft.build()

    def _temporary(self, stem: str, shape: tuple[int, ...], dtype: Any = None) -> str:
        name = self._draft.fresh_name(stem)
        self._draft.temporaries[name] = TemporaryVariable(name, dtype, shape=shape)
        return name

    def _copy(self) -> tuple[Item, Expr]:
        """What fills it, and the element that stands for the image's."""
        draft, image, name = self._draft, self._image, name_of(self._image)
        inside, whole = (_reach(image, x) for x in (self._update.region, _box(self._spans)))
        copy = self._temporary(f"{name}_padded", tuple(map(len, whole)))
        loops = [draft.fresh_name(f"{name}_axis") for _ in whole]
        draft.loop_order += loops
        at, region = list(map(p.Variable, loops)), _box(dict(zip(loops, whole)))
        value = p.If(regions.to_condition(_within(at, inside).gist(region)), element(name, at), 0)
        item = assignment(draft.fresh_id(copy), _offsets(copy, at, whole), value, loops, region)
        return item, _offsets(copy, indices(image), whole)

    def _whole_sums(self, padded: Expr) -> tuple[list[Item], Expr]:
        """What computes them, in loops of their own, and the one for the update's iteration."""
        draft, start, update = self._draft, self._start, self._update
        name, kept = draft.fresh_name("totals"), [self._spans[iname] for iname in start.loops]
        like = temporary_like(draft.temporaries[name_of(start.target)], name)
        draft.temporaries[name] = with_shape(like, tuple(map(len, kept)), "C")
        total = _offsets(name, list(map(p.Variable, start.loops)), kept)
        term = rewrite(update.value, lambda node: padded if identical(node, self._image) else None)
        names = {iname: draft.fresh_name(f"{iname}_whole") for iname in update.loops}
        draft.loop_order += names.values()

        def whole(loops: Sequence[str], value: Expr) -> Item:
            value = substitute(value, {name_of(start.target): total})
            region = regions.only(_box(self._spans), loops)
            item = assignment(draft.fresh_id(name), total, value, loops, region)
            return Remapping.renaming({i: names[i] for i in loops}).item(item, (), draft.data)

        return [whole(start.loops, start.value), whole(update.loops, term)], total
