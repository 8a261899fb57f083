"""Copies to local memory that all the work-items of a group make together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from polyfuse.errors import TransformError
from polyfuse.ir.dtypes import DType
from polyfuse.ir.expressions import free_names, indices, is_integer, name_of
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.listing import show
from polyfuse.ir.references import Reference, references
from polyfuse.schedule import directives
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.splitting import Part, Splitter
from polyfuse.transform import add_prefetch, stage_operands


class Tile(NamedTuple):
    """A copy in local memory."""

    name: str
    fill: str
    """The id of the instruction that fills it."""
    loops: dict[str, int]
    """That instruction's own loops and their lengths, with the closest in the source last."""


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
) -> tuple[Kernel, Tile]:
    """A copy of what `use`, a read of the nest as it was written, touches in the `sweep` loops."""
    options: dict[str, Any] = {"fetch_outer_inames": ",".join([*nest.enclosing, *outer])}
    options |= {"padding": list(padding)} if padding else {}
    options |= {"fetch_bounding_box": True} if use.array in kernel.nest.written else {}
    result = add_prefetch(kernel, show(use.node), ",".join(sweep), **options)
    (fill,) = directives.new_fills(kernel, result)
    name = name_of(fill.target)
    shape = result.nest.temporaries[name].shape
    if not shape or not all(map(is_integer, shape)):
        raise TransformError(f"A tile's part of {use.array!r} has no constant size.")
    inames = [name_of(index) for index in indices(fill.target)]
    extras = [0] * (len(shape) - len(padding)) + list(padding)[-len(shape) :]
    lengths = {iname: n - extra for iname, n, extra in zip(inames, shape, extras)}
    source = next(read for read in references(result.nest, fill) if read.index)
    unit = nest.unit_axis(use.array)
    closest = set() if unit is None else free_names(source.index[unit])
    loops = {iname: lengths[iname] for iname in sorted(inames, key=closest.__contains__)}
    return result, Tile(name, fill.id, loops)


def staged(
    splitter: Splitter,
    lengths: Mapping[str, int],
    outer: Sequence[str],
    padding: int,
    *,
    transposes: bool = False,
    dtype: DType | None = None,
) -> list[Tile]:
    """Put the operands that move along these loops into tiles, with `padding` after each row."""
    before, (*rows, length) = splitter.kernel, lengths.values()
    splitter.kernel = stage_operands(
        before, ",".join(lengths), ",".join(outer), shape=[*rows, length + padding], dtype=dtype
    )
    tiles = []
    for fill in directives.new_fills(before, splitter.kernel):
        loops = list(zip(map(name_of, indices(fill.target)), lengths.values()))
        tiles.append(Tile(name_of(fill.target), fill.id, dict(loops[:: -1 if transposes else 1])))
    return tiles


def through_registers(
    splitter: Splitter, tile: Tile, outer: Sequence[str], own: Sequence[str], **options: Any
) -> list[str]:
    """Load a work-item's share of a tile, over its `own` loops, first. Returns the loads' ids."""
    before, loops = splitter.kernel, (",".join(own), ",".join(outer))
    within = directives.with_ids([tile.fill])
    splitter.kernel = stage_operands(before, *loops, within=within, suffix="next", **options)
    loads = directives.new_fills(before, splitter.kernel)
    for index, iname in (pair for load in loads for pair in zip(indices(load.target), own)):
        splitter.tags[name_of(index)] = before.nest.tags[iname] or splitter.tags[iname]
    return [load.id for load in loads]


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
