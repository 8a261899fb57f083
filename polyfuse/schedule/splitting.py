"""Splitting loops into parts for groups, work-items, unrolled steps and vector lanes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from polyfuse.ir.kernel import Kernel
from polyfuse.ir.parallel.hardware import GROUP_AXES
from polyfuse.schedule import directives
from polyfuse.schedule.nests import LoopNest
from polyfuse.transform import join_inames, map_domain


class Part(NamedTuple):
    """One digit of a loop's counter."""

    role: str
    length: int = 0
    """0 for the leading digit, which takes whatever the others leave."""
    tag: str | None = None


class Splitter:
    """A kernel whose loops are being split, and the tags that the parts are to get."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.tags: dict[str, str] = {}

    def join(self, inames: Sequence[str]) -> str:
        """Replace loops by one that counts through them all, and return its name."""
        if len(inames) == 1:
            return inames[0]
        name = self.kernel.entry.get_var_name_generator()(f"{inames[0]}_flat")
        self.kernel = join_inames(self.kernel, ",".join(inames), name)
        return name

    def split(self, iname: str, *parts: Part) -> dict[str, list[str]]:
        """Replace a loop by its parts, slowest first. Each role maps to no loop or to one."""
        span = self.kernel.nest.span(iname)
        kept, names = _needed(parts, span.stop if span and span.start >= 0 else None), [iname]
        if len(kept) > 1:
            fresh = self.kernel.entry.get_var_name_generator()
            names = [fresh(f"{iname}_{part.role}") for part in kept]
            self.kernel = map_domain(self.kernel, _digits(iname, names, kept))
        self.tags |= {name: part.tag for name, part in zip(names, kept) if part.tag}
        made = {part.role: [name] for name, part in zip(names, kept)}
        return {part.role: made.get(part.role, []) for part in parts}

    def on_groups(
        self, nest: LoopNest, inames: Sequence[str], axes: Sequence[str] = GROUP_AXES
    ) -> list[str]:
        """Give these loops the group axes, last loop first, and return them in their new order.

        If there are too many, the short ones and then the last ones stay sequential.
        """
        ranked = sorted(inames, key=lambda i: i in nest.inames and not nest.is_long(i, 8))
        chosen = [iname for iname in inames if iname in ranked[: len(axes)]]
        self.tags |= dict(zip(reversed(chosen), axes))
        return [*chosen, *(iname for iname in inames if iname not in chosen)]

    def applied(self, order: Sequence[str] = ()) -> Kernel:
        """The kernel with the loops in this order, and the tags so far."""
        self.kernel = directives.tagged(directives.nested(self.kernel, order), self.tags)
        self.tags = {}
        return self.kernel


def _needed(parts: Sequence[Part], stop: int | None) -> list[Part]:
    """The parts that take more than one value, in a loop that ends before `stop`."""
    kept = [part for part in parts if part.length != 1] or [parts[-1]]
    while stop is not None and len(kept) > 1 and stop <= math.prod(p.length for p in kept[1:]):
        del kept[0]
    return kept


def _digits(iname: str, names: Sequence[str], parts: Sequence[Part]) -> str:
    """The isl map from a loop's counter to its digits."""
    lengths = [part.length for part in parts]
    terms = (f"{math.prod(lengths[place + 1 :])}*{name}" for place, name in enumerate(names[:-1]))
    limits = "".join(f" and 0 <= {name} < {n}" for name, n in zip(names[1:], lengths[1:]))
    value = " + ".join([*terms, names[-1]])
    return f"{{[{iname}] -> [{', '.join(names)}]: {iname} = {value}{limits}}}"
