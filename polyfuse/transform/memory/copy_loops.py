"""Naming and tagging the loops that fill or store a copy."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from polyfuse.errors import TransformError, unknown_name
from polyfuse.ir import tags
from polyfuse.ir.draft import Draft
from polyfuse.ir.kernel import Kernel
from polyfuse.transform.loops.inames import split_iname
from polyfuse.transform.loops.tags import tag_inames
from polyfuse.transform.selection import known, name_list, new_name

_DEFAULT_GROUP_SIZE = 64


@dataclass(frozen=True)
class AxisOptions:
    """What the caller said of a copy's axes. Labels are swept loops and a rule's arguments."""

    parameter: str
    """The transform's own name for `names`."""
    names: Any
    default_name: Callable[[int, str], str]
    default_tag: Any
    tag_of: Mapping[Any, Any] = field(default_factory=dict)
    order: Any = None
    arguments: Sequence[str] = ()

    def _ordered_labels(self) -> list[str]:
        # Loopy also takes the position of a rule's argument.
        listed = self.order if isinstance(self.order, list | tuple) else name_list(self.order)
        by_position: dict[Any, str] = dict(enumerate(self.arguments))
        return name_list([by_position.get(axis, str(axis)) for axis in listed])

    def are_only(self, inames: Collection[str]) -> bool:
        labels = set(self._ordered_labels())
        return bool(labels) and labels <= set(inames).difference(self.arguments)

    def ordered(self, swept: Sequence[str], rank: int) -> tuple[list[int], list[str]]:
        """The axes in the order of storage, by their number and their label."""
        labels = [*swept, *(self.arguments or map(str, range(rank)))][: len(swept) + rank]
        first = list(map(labels.index, known("storage axis", self._ordered_labels(), labels)))
        order = first + [axis for axis in range(len(labels)) if axis not in first]
        return order, [labels[axis] for axis in order]

    def loops(
        self,
        draft: Draft,
        order: Sequence[int],
        labels: Sequence[str],
        kept: Sequence[int],
        reusable: Collection[str],
    ) -> dict[int, str]:
        """The loop of each axis that is longer than 1, or that the caller has named."""
        for axis in kept if self.order else ():
            if labels[axis] not in self._ordered_labels():
                raise TransformError(f"storage_axes lacks {labels[axis]!r}, which varies too.")
        chosen = self._chosen(len(labels), kept)
        return {
            axis: chosen[axis]
            if chosen.get(axis) in reusable
            else new_name(draft, chosen.get(axis), self.default_name(order[axis], labels[axis]))
            for axis in sorted({*kept, *chosen})
        }

    def _chosen(self, rank: int, kept: Sequence[int]) -> dict[int, str]:
        """There is a name for each axis, or else for each of those longer than 1."""
        names = self.names.split(",") if isinstance(self.names, str) else self.names
        names = names if isinstance(names, list | tuple) else name_list(names)
        given = name_list([name for name in names if name is not None])
        known("name", given, given)
        chosen = {axis: name.strip() for axis, name in enumerate(names) if name and name.strip()}
        if len(names) < rank and len(names) <= len(kept) and not chosen.keys() <= set(kept):
            return {kept[position]: name for position, name in chosen.items()}
        for name in (name for axis, name in chosen.items() if axis >= rank):
            raise TransformError(
                f"{self.parameter} has no axis left for {name!r}: the copy has {rank}."
            )
        return chosen

    def tags(
        self, loops: Mapping[int, str], labels: Sequence[str], kept: Sequence[int]
    ) -> dict[str, Any]:
        wanted = {loops[axis]: self.default_tag for axis in kept}
        for key, tag in self.tag_of.items():
            axes = [n for n, label in enumerate(labels) if key in (n, label, loops.get(n, n))]
            if not axes:
                raise TransformError(unknown_name("storage axis", key, [*labels, *loops.values()]))
            wanted |= {loops[axis]: tag for axis in axes if axis in loops}
        return wanted


def tag_copy_loops(kernel: Kernel, wanted: Mapping[str, Any]) -> Kernel:
    """Apply the tags. "l.auto" puts the last loop on the first free local axis, and so on."""
    nest = kernel.nest
    group_size: dict[str, int] = {}
    for iname, tag in nest.tags.items():
        span = nest.span(iname) if tags.is_local(tag) else None
        if tag and span:
            group_size[tag] = max(group_size.get(tag, 0), len(span))
    axes = sorted(group_size) or ["l.0"]
    chosen = {i: tag for i, tag in wanted.items() if tag not in (None, "l.auto") and i in nest.tags}
    automatic = [i for i, tag in wanted.items() if tag == "l.auto" and not nest.tags.get(i, "gone")]
    around = (i for s in nest.statements if not wanted.keys().isdisjoint(s.loops) for i in s.loops)
    taken = {chosen.get(iname, nest.tags[iname]) for iname in around}
    marks = {}
    for iname, axis in zip(reversed(automatic), (axis for axis in axes if axis not in taken)):
        span, size = nest.span(iname), group_size.get(axis, _DEFAULT_GROUP_SIZE)
        if span is not None and len(span) <= size:
            chosen[iname], marks[iname] = axis, tags.FromAuto(iname)
        else:
            before, kernel = kernel, split_iname(kernel, iname, size, inner_tag=axis)
            halves = set(kernel.loop_order).difference(before.loop_order)
            marks |= dict.fromkeys(halves, tags.FromAuto(iname))
    kernel = tag_inames(kernel, chosen) if chosen else kernel
    inames = {n: i.tagged(marks[n]) if n in marks else i for n, i in kernel.entry.inames.items()}
    return kernel.with_entry(kernel.entry.copy(inames=inames)) if marks else kernel
