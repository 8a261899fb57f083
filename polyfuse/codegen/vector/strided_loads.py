"""Loads with a short constant stride, as whole vectors and a shuffle."""

from __future__ import annotations

from collections.abc import Sequence

from polyfuse.codegen.targets.renderer import DType, Renderer

_MOST_VECTORS = 4
_IS_NATIVE = "defined(__x86_64__) || defined(__aarch64__)"
"""A simulator would take the elements between the lanes for reads that race."""


def is_short(step: int | None, width: int) -> bool:
    """Whether shuffling beats loading each lane."""
    return step is not None and step not in (0, 1) and abs(step) <= min(_MOST_VECTORS, width // 3)


def load_body(
    renderer: Renderer, dtype: DType, width: int, step: int, plain_load: str, by_lanes: str
) -> str:
    """It reads nothing before the lowest lane's element, or after the highest one's."""
    own, vector = renderer.type_name(dtype, width), renderer.constructor(dtype, width)
    offsets = [lane * step for lane in range(width)]
    last = max(offsets) - width + 1
    starts = [*range(min(offsets), last, width), last]
    loads = [f"const {own} v{n} = {plain_load}(p, at + {at});" for n, at in enumerate(starts)]
    picks = ", ".join(renderer.lane(*_pick(offset, starts, width)) for offset in offsets)
    return "\n".join(
        [f"#if {_IS_NATIVE}", *loads, f"return {vector}({picks});", "#else", by_lanes, "#endif"]
    )


def _pick(offset: int, starts: Sequence[int], width: int) -> tuple[str, int]:
    number = next(n for n, start in enumerate(starts) if offset < start + width)
    return f"v{number}", offset - starts[number]
