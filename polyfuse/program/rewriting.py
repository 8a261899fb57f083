"""Kernels for arrays in other layouts: those of calls, and those that pack and unpack."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import GlobalArg, LinearSubscript, ValueArg
from polyfuse.frontend.builder import KernelBuilder
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft, assignment
from polyfuse.ir.expressions import Expr, conjunction, element, free_names, literal
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Nest
from polyfuse.ir.references import references
from polyfuse.ir.variables import with_shape
from polyfuse.program.layouts import Layout
from polyfuse.transform.memory.layout import reindex


def relocatable(nest: Nest) -> set[str]:
    """The arguments that may be given another layout.

    An index that comes from data is checked against the array's shape, which padding would enlarge.
    A flat index, or a stride that the caller chooses, presumes the declared layout.
    """
    names = set()
    for name in nest.arrays.keys() - nest.temporaries.keys():
        array = nest.arrays[name]
        strides = tuple(getattr(tag, "stride", 1) for tag in array.dim_tags or ())
        if array.offset == 0 and free_names(strides) <= free_names(array.shape):
            names.add(name)
    for statement in nest.statements:
        for use in references(nest, statement):
            is_affine = all(regions.to_affine(i, nest.integers) is not None for i in use.index)
            is_flat = isinstance(use.node, LinearSubscript)
            if is_flat or not is_affine or nest.bound_variables(statement):
                names.discard(use.array)
    return names


def with_layouts(kernel: Kernel, layouts: Mapping[str, Layout]) -> Kernel:
    """The kernel for arguments in these layouts. Its loops and sizes stay the logical ones.

    A layout renames an array's elements one to one, so the dependences are as they were.
    """
    draft = Draft(kernel)
    for name, layout in layouts.items():
        reindex(draft, name, lambda index, _: layout.index(index))  # noqa: B023
    draft.args = [
        with_shape(arg, layouts[arg.name].shape(arg.shape), "C") if arg.name in layouts else arg
        for arg in draft.args
    ]
    return draft.build()


def with_scalars_in_memory(kernel: Kernel, names: Collection[str]) -> Kernel:
    """The kernel that takes these scalars as arrays without axes."""
    args = [
        GlobalArg(arg.name, arg.dtype, shape=(), is_input=True, is_output=False)
        if arg.name in names
        else arg
        for arg in kernel.entry.args
    ]
    return kernel.with_entry(kernel.entry.copy(args=args))


def conversion_name(source: Layout | None, target: Layout | None) -> str:
    if source is None:
        return "copy" if target is None else "pack"
    return "unpack" if target is None else "repack"


def size_names(rank: int) -> list[str]:
    return [f"n{axis}" for axis in range(rank)]


def conversion(
    rank: int, dtype: np.dtype[Any], source: Layout | None, target: Layout | None
) -> Kernel:
    """The kernel that copies `source` to `target`, and fills the latter's padding with zeros.

    Its loops run over the packed side, from where the other's index needs no division.
    """
    sizes = tuple(map(p.Variable, size_names(rank)))
    shapes = {
        name: sizes if layout is None else layout.shape(sizes)
        for name, layout in (("source", source), ("target", target))
    }
    walked, extents = target or source, shapes["target" if target else "source"]
    place = tuple(p.Variable(f"i{axis}") for axis in range(len(extents)))
    region = regions.box(place, extents)
    logical: tuple[Expr, ...] = place
    exists: Expr = True
    if walked is not None:
        logical, is_taken = walked.element_at(place)
        inside = [p.Comparison(logical[axis], "<", sizes[axis]) for axis in walked.axes]
        holding = regions.to_region(conjunction([is_taken, *inside]))
        assert holding is not None
        exists = regions.to_condition(holding.gist(region))
        region = region if target else region.intersect(holding)
    if target is None:
        written, value = element("target", logical), element("source", place)
    else:
        written = element("target", place)
        value = element("source", logical if source is None else source.index(logical))
        value = value if exists is True else p.If(exists, value, literal(dtype.type(0)))

    draft = KernelBuilder(conversion_name(source, target))
    draft.loop_order = [iname.name for iname in place]
    draft.items.append(assignment("copy", written, value, draft.loop_order, region))
    for name, shape in shapes.items():
        draft.add_array(name, dtype, shape, is_input=name == "source", is_output=name == "target")
    draft.args += [ValueArg(size.name) for size in sizes]
    return draft.build()
