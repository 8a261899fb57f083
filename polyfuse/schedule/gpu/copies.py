"""Copies to local memory that all the work-items of a group make together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from polyfuse.errors import TransformError
from polyfuse.ir.expressions import free_names, is_integer
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.listing import show
from polyfuse.ir.references import Reference
from polyfuse.schedule.gpu.base import UNKNOWN_ITEM_BYTES, elements, item_bytes
from polyfuse.schedule.gpu.splitting import Part, Splitter
from polyfuse.schedule.nests import LoopNest
from polyfuse.transform import add_prefetch


class Copy(NamedTuple):
    name: str
    """The temporary."""
    id: str
    """The instruction that fills it."""
    loops: dict[str, int]
    """That instruction's own loops and their lengths, with the closest in memory last."""
    bytes: int


def distinct_footprints(uses: Sequence[Reference]) -> list[Reference]:
    """One of each set of reads that move with the same loops, since those share a copy."""
    patterns = {(use.array, *(frozenset(free_names(i)) for i in use.index)): use for use in uses}
    return list(patterns.values())


def prefetched(
    kernel: Kernel,
    nest: LoopNest,
    use: Reference,
    sweep: Sequence[str],
    outer: Sequence[str],
    padding: Sequence[int] = (),
) -> tuple[Kernel, Copy]:
    """A copy of what `use`, a read of the nest as it was written, touches in the `sweep` loops."""
    options: dict[str, Any] = {"fetch_outer_inames": ",".join([*nest.enclosing, *outer])}
    options |= {"padding": list(padding)} if padding else {}
    options |= {"fetch_bounding_box": True} if use.array in kernel.nest.written else {}
    result = add_prefetch(kernel, show(use.node), ",".join(sweep), **options)
    (name,) = result.nest.temporaries.keys() - kernel.nest.temporaries.keys()
    fill, size = result.nest.users[name][0], item_bytes(kernel, use.array) or UNKNOWN_ITEM_BYTES
    shape = result.nest.temporaries[name].shape
    if not shape or not all(map(is_integer, shape)):
        raise TransformError(f"A tile's part of {use.array!r} has no constant size.")
    for extent in shape:
        size *= extent
    inames = [index.name for index in fill.target.index_tuple]
    extras = [0] * (len(shape) - len(padding)) + list(padding)[-len(shape) :]
    lengths = {iname: n - extra for iname, n, extra in zip(inames, shape, extras)}
    source, unit = elements(result, [fill])[0], nest.unit_axis(use.array)
    closest = set() if unit is None else free_names(source.index[unit])
    loops = {iname: lengths[iname] for iname in sorted(inames, key=closest.__contains__)}
    return result, Copy(name, fill.id, loops, size)


def share_out(splitter: Splitter, loops: dict[str, int], height: int, width: int) -> None:
    """Deal the iterations to a group's work-items in turn, so that neighbours copy neighbours."""
    turns, rows, columns = Part("turn", 0, "unr"), Part("y", height, "l.1"), Part("x", width, "l.0")
    *outer, last = loops
    if outer and (loops[last] < width or loops[outer[-1]] < height):
        splitter.split(splitter.join(list(loops)), turns, rows, columns)
        return
    splitter.split(last, turns, *([] if outer else [rows]), columns)
    if outer:
        splitter.split(outer.pop(), turns, rows)
    splitter.tags |= dict.fromkeys(outer, "unr")
