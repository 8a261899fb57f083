"""Loads with a short constant stride, as whole vectors and a shuffle."""

from __future__ import annotations

from collections.abc import Sequence

from polyfuse.codegen.targets import opencl

_MOST_VECTORS = 4
_IS_NATIVE = "defined(__x86_64__) || defined(__aarch64__)"
"""A simulator would take the elements between the lanes for reads that race."""


def is_short(step: int | None, width: int) -> bool:
    """Whether shuffling beats loading each lane."""
    return step is not None and step not in (0, 1) and abs(step) <= min(_MOST_VECTORS, width // 3)


def load_body(own: str, width: int, step: int, plain_load: str, by_lanes: str) -> str:
    """It reads nothing before the lowest lane's element, or after the highest one's."""
    offsets = [lane * step for lane in range(width)]
    last = max(offsets) - width + 1
    starts = [*range(min(offsets), last, width), last]
    loads = [f"const {own} v{n} = {plain_load}(p, at + {at});" for n, at in enumerate(starts)]
    picks = ", ".join(_pick(offset, starts, width) for offset in offsets)
    return "\n".join(
        [f"#if {_IS_NATIVE}", *loads, f"return ({own})({picks});", "#else", by_lanes, "#endif"]
    )


def _pick(offset: int, starts: Sequence[int], width: int) -> str:
    number = next(n for n, start in enumerate(starts) if offset < start + width)
    return opencl.lane(f"v{number}", offset - starts[number])
