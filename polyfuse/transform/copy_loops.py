"""Tagging the loops that fill or store a copy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from polyfuse.kernel import regions, tags
from polyfuse.kernel.kernel import Kernel
from polyfuse.transform.loops import split_iname
from polyfuse.transform.tags import tag_inames

_DEFAULT_GROUP_SIZE = 64


def tag_copy_loops(kernel: Kernel, wanted: Mapping[str, Any]) -> Kernel:
    """Apply the tags. "l.auto" puts the last loop on the first free local axis, and so on."""
    nest = kernel.nest
    group_size: dict[str, int] = {}
    for iname, tag in nest.tags.items():
        span = regions.constant_range(nest.values_of(iname), iname) if tags.is_local(tag) else None
        if tag and span:
            group_size[tag] = max(group_size.get(tag, 0), len(span))
    axes = sorted(group_size) or ["l.0"]
    chosen = {i: tag for i, tag in wanted.items() if tag not in (None, "l.auto") and i in nest.tags}
    automatic = [i for i, tag in wanted.items() if tag == "l.auto" and not nest.tags.get(i, "gone")]
    around = (i for s in nest.statements if not wanted.keys().isdisjoint(s.loops) for i in s.loops)
    taken = {chosen.get(iname, nest.tags[iname]) for iname in around}
    for iname, axis in zip(reversed(automatic), (axis for axis in axes if axis not in taken)):
        span, size = (
            regions.constant_range(nest.values_of(iname), iname),
            group_size.get(axis, _DEFAULT_GROUP_SIZE),
        )
        if span is not None and len(span) <= size:
            chosen[iname] = axis
        else:
            kernel = split_iname(kernel, iname, size, inner_tag=axis)
    return tag_inames(kernel, chosen) if chosen else kernel
