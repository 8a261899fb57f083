"""The axes of a picture of iterations. The parts of a split loop are one axis again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations, takewhile

from polyfuse.ir import regions
from polyfuse.ir.expressions import LinearForm, from_linear_form, linear_form, walk
from polyfuse.ir.listing import show
from polyfuse.ir.nest import Nest
from polyfuse.ir.statements import Statement


@dataclass(frozen=True)
class PlotAxis:
    parts: tuple[tuple[str, int], ...]
    """Each loop and its step along the axis, finest first."""

    @property
    def name(self) -> str:
        """`i`, for `i_inner` and `i_outer`."""
        if len(self.parts) == 1:
            return self.parts[0][0]
        words = zip(*(iname.split("_") for iname, _ in self.parts))
        stem = "_".join(alike[0] for alike in takewhile(lambda each: len(set(each)) == 1, words))
        return stem or show(from_linear_form(dict(self.parts)))

    def value(self, iteration: Mapping[str, int]) -> int:
        return sum(step * iteration[iname] for iname, step in self.parts)

    def tile(self, iteration: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(iteration[iname] for iname, _ in self.parts[1:])


def axes_of(nest: Nest, statement: Statement) -> list[PlotAxis]:
    """In the order of their outermost loops.

    A split shows in the indices and bounds: `inner + 4*outer`, where `inner` stays below 4.
    """
    spans = {iname: regions.constant_range(statement.region, iname) for iname in statement.loops}
    splits = Counter(
        (inner, outer, form[outer] // form[inner])
        for form in _forms(statement)
        for inner, outer in permutations([name for name in form if name in spans], 2)
        if (span := spans[inner])
        and form[outer] % form[inner] == 0
        and 0 <= span.start < span.stop <= form[outer] // form[inner] > 1
    )
    above: dict[str, tuple[str, int]] = {}
    # In `a + 4*b + 16*c`, the least ratio ties each loop to the next.
    for inner, outer, ratio in sorted(splits, key=lambda split: (split[2], -splits[split])):
        if inner not in above and _is_free(outer, inner, above):
            above[inner] = (outer, ratio)
    axes = []
    for iname in statement.loops:
        if all(iname != outer for outer, _ in above.values()):
            parts = [(iname, 1)]
            while parts[-1][0] in above:
                outer, ratio = above[parts[-1][0]]
                parts.append((outer, ratio * parts[-1][1]))
            axes.append(PlotAxis(tuple(parts)))
    return sorted(axes, key=lambda axis: min(statement.loops.index(n) for n, _ in axis.parts))


def _is_free(outer: str, inner: str, above: Mapping[str, tuple[str, int]]) -> bool:
    """Whether tying the two loops leaves each axis a chain."""
    if any(outer == taken for taken, _ in above.values()):
        return False
    while outer in above:
        outer = above[outer][0]
    return outer != inner


def _forms(statement: Statement) -> Iterator[LinearForm]:
    condition = regions.to_condition(statement.region)
    for node in walk((statement.target, statement.value, condition)):
        if form := linear_form(node):
            yield form
