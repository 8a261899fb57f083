"""A row that several passes read: one copy of it, which can then stay in registers."""

from __future__ import annotations

from collections.abc import Sequence

from polyfuse.ir import regions
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule.nests import LoopNest, sole_axis
from polyfuse.transform import add_prefetch, map_domain

MOST_HELD = 32
"""The elements of a row that one work-item keeps."""


def with_rows_copied(kernel: Kernel, nest: LoopNest, passes: Sequence[str]) -> Kernel:
    """The kernel with a copy of each row of an input that more than one of the passes reads."""
    readers: dict[str, set[str]] = {}
    for use in nest.elements:
        along = [
            i for i in passes if i in use.statement.loops and sole_axis(use.index, i) is not None
        ]
        if use.array not in kernel.nest.written:
            readers.setdefault(use.array, set()).update(along)
    outer = ",".join([*nest.enclosing, *nest.independent])
    for name, loops in readers.items():
        if len(loops) > 1:
            sweep = ",".join(iname for iname in passes if iname in loops)
            kernel = add_prefetch(kernel, name, sweep, fetch_outer_inames=outer)
    return kernel


def with_assumed_bound(kernel: Kernel, iname: str) -> Kernel:
    """Transforms know a loop's length only from its own bounds."""
    whole = kernel.nest
    span = regions.constant_range(whole.values_of(iname).intersect(whole.assumptions), iname)
    if span is None or span == whole.span(iname):
        return kernel
    new = kernel.entry.get_var_name_generator()(iname)
    bounds = f"{span.start} <= {iname} < {span.stop}"
    return map_domain(kernel, f"{{[{iname}] -> [{new}]: {new} = {iname} and {bounds}}}")
