"""Slices of one array that lie a step apart, as in a stencil: one window, with shifted indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from polyfuse.tracing.fusion.nests import FusedLoop, LoadOp, Op, StoreOp, StridedAccess

_FEWEST_SLICES = 3
"""Two gain nothing, and their distance may be a lag that changes from call to call."""


class WindowSlice(NamedTuple):
    """Where a slice lies in its window. Each tuple has an entry for each of `loops_by_stride`."""

    offset: int
    """That of the window."""
    shift: tuple[int, ...]
    margin: tuple[int, ...]
    """How much longer than the loops the window is."""


def loops_by_stride(access: StridedAccess) -> list[FusedLoop]:
    return sorted(access.strides, key=lambda loop: -abs(access.strides[loop]))


def find_window_slices(ops: Sequence[Op]) -> dict[StridedAccess, WindowSlice]:
    """The loads that share a window. Only then can the rules see that they read the same rows."""
    written = {op.access.buffer for op in ops if isinstance(op, StoreOp)}
    groups: dict[Any, dict[StridedAccess, tuple[int, ...]]] = {}
    for access in (op.access for op in ops if isinstance(op, LoadOp)):
        if access.buffer in written or min(access.strides.values(), default=0) <= 0:
            continue
        corner, rest = [], access.offset
        for loop in loops_by_stride(access):
            start, rest = divmod(rest, access.strides[loop])
            corner.append(start)
        key = (access.buffer, rest, *((at, access.strides[at]) for at in loops_by_stride(access)))
        groups.setdefault(key, {})[access] = tuple(corner)
    return {access: each for group in groups.values() for access, each in _in_window(group).items()}


def _in_window(corners: dict[StridedAccess, tuple[int, ...]]) -> dict[StridedAccess, WindowSlice]:
    """Slices with a gap between them stay apart: a gap may follow from the sizes, as in a split."""
    starts = [set(along) for along in zip(*corners.values())]
    lowest, margin = tuple(map(min, starts)), tuple(max(each) - min(each) for each in starts)
    has_gaps = any(len(each) <= more for each, more in zip(starts, margin))
    if has_gaps or len(set(corners.values())) < _FEWEST_SLICES:
        return {}
    shifts = {x: tuple(at - low for at, low in zip(own, lowest)) for x, own in corners.items()}
    one = next(iter(corners))
    loops = loops_by_stride(one)
    offset = one.offset - sum(by * one.strides[at] for at, by in zip(loops, shifts[one]))
    reach = sum((at.extent + more - 1) * one.strides[at] for at, more in zip(loops, margin))
    if offset < 0 or offset + reach >= one.buffer.layout.size:
        return {}
    return {access: WindowSlice(offset, shift, margin) for access, shift in shifts.items()}
