"""Shrinking temporaries to the elements that are alive at one time."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any

import islpy as isl
import pymbolic.primitives as p

from polyfuse.analysis.accesses import Model
from polyfuse.analysis.dataflow import sources
from polyfuse.ir.draft import Draft
from polyfuse.ir.expressions import Expr, element, indices, is_integer, map_references, name_of
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.listing import show
from polyfuse.ir.regions import SET
from polyfuse.ir.variables import with_shape
from polyfuse.transform.core import proved


def contracted(kernel: Kernel, names: Collection[str]) -> tuple[Kernel, list[str]]:
    """The kernel with these temporaries as small as its order allows, and a note on each."""
    draft, notes = Draft(kernel), []
    windows = {name: _windows(Model.of(kernel.nest), name) for name in names}
    for name, window in windows.items():
        old = draft.temporaries[name]
        shape = tuple(size or extent for size, extent in zip(window, old.shape) if size != 1)
        draft.temporaries[name] = with_shape(old, shape)
        size = f"has the shape ({', '.join(map(show, shape))})" if shape else "is a scalar"
        notes.append(
            f"{name} {size}{'' if any(window) or not shape else ': all of it is alive at once'}."
        )
    shrunk = {name: window for name, window in windows.items() if any(window)}
    if not shrunk:
        return kernel, notes

    def wrapped(node: Expr) -> Expr:
        pairs = zip(indices(node), shrunk[name_of(node)])
        index = [p.Remainder(i, size) if size else i for i, size in pairs if size != 1]
        return element(name_of(node), index)

    users = {user.instruction for name in shrunk for user in kernel.nest.users[name]}
    draft.update(draft.without_rules, users)
    draft.update(lambda item: item.mapped(lambda e: map_references(e, shrunk, wrapped)), users)
    return proved(kernel, draft.build()), notes


def _windows(model: Model, name: str) -> Sequence[int | None]:
    """For each axis, the modulus that keeps live elements apart. None keeps the whole axis.

    This is Lefebvre and Feautrier's successive modulo technique.
    """
    accesses, shape = model.by_array[name], model.nest.arrays[name].shape
    if not all(access.affine for access in accesses):
        return [None] * len(shape)
    gaps = []
    for read in model.reads(name):
        for source, relation in sources(model, read).last:
            for write in model.writes(name):
                # The writes between a value's own write and this read must go elsewhere.
                between = model.before(write.statement, read.statement).reverse()
                if source is None:
                    between = between.intersect_domain(relation.domain())
                else:
                    later = model.before(source.statement, write.statement)
                    between = between.intersect(relation.apply_range(later))
                gaps.append(
                    between.apply_domain(read.relation).apply_range(write.relation).deltas()
                )
    if not gaps:
        return [1] * len(shape)
    distances, private = reduce(isl.Set.union, gaps), len(model.nest.private_axes[name])
    windows = []
    for axis in range(private + len(shape)):
        if axis >= private:
            windows.append(_modulus(distances, axis, shape[axis - private]))
        distances = distances.fix_val(SET, axis, isl.Val("0"))
    return windows


def _modulus(distances: Any, axis: int, extent: Expr) -> int | None:
    if distances.is_empty():
        return 1
    ends = distances.dim_min_val(axis), distances.dim_max_val(axis)
    if not all(end.is_int() for end in ends):
        return None
    size = 1 + max(abs(end.to_python()) for end in ends)
    return None if is_integer(extent) and size >= max(extent, 2) else size
