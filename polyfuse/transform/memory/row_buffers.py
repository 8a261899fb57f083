"""Computing each stage of a chain of stencils once, into a ring of its last few rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pymbolic.primitives as p

from polyfuse.adapter import Assignment, TemporaryVariable
from polyfuse.errors import TransformError
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft, Item, assignment
from polyfuse.ir.expressions import (
    Expr,
    add,
    element,
    indices,
    name_of,
    rewrite,
    simplify_index,
    substitute,
    with_operands,
)
from polyfuse.ir.instructions import read_names
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.regions import Region
from polyfuse.transform.core import proved, transform
from polyfuse.transform.memory.stencil_cse import Pattern, Shift, ShiftedPattern, ShiftedValues
from polyfuse.transform.selection import one_iname

_LINE = 16
"""Elements. A row takes an odd number of such lines, to spread rows over the cache sets."""


@dataclass(frozen=True)
class _Reach:
    """The shifts, from a point of the body, at which a stage is needed."""

    top: int
    bottom: int
    left: int
    right: int
    kept: int
    """How many rows, up to the bottom one, are still read."""


_BODY = _Reach(0, 0, 0, 0, 1)


@transform
def buffer_rows(kernel: Kernel, row: str, column: str) -> Kernel:
    """Compute once each value that neighbouring iterations of two innermost loops all compute.

    Such a stage gets a loop of its own over the columns, with their tag, and a ring of its last
    rows. The loop over the rows starts early, to fill the rings. `column` needs a constant bound.

    >>> from polyfuse import make_kernel
    >>> knl = make_kernel("{[i,j]: 0<=i<n and 0<=j<8}", "y[i,j] = exp(x[i+1,j]) - exp(x[i,j])")
    >>> print(buffer_rows(knl, "i", "j"))
    for i in range(-1, n):
        for stage_j in range(8):
            if 1 <= n: stage[(i + 1) % 2, stage_j] = exp(x[i + 1, stage_j])
        for j in range(8):
            if 0 <= i: y[i, j] = stage[(i + 1) % 2, j] - stage[i % 2, j]
    """
    draft, body, values = _find(kernel, row, column)
    stages = values.stages()
    if not stages:
        raise TransformError("Neighbouring iterations share no value that is worth keeping.")
    rings = _Rings(draft, body[0], (row, column), _reaches(values, stages))

    def from_ring(node: Expr) -> Expr | None:
        placed = values.of(node)
        return rings.slot(placed, column) if placed and placed.pattern in stages else None

    kept: list[Item] = []
    needed: set[str] = set()
    for item in reversed(body):
        name = name_of(item.insn.assignee)
        if name in values.scalars and name not in needed:
            del draft.temporaries[name]
            continue
        kept.insert(0, item.copy(expression=rewrite(item.insn.expression, from_ring)))
        needed |= read_names(kept[0].insn, {})
    first = draft.position(body[0].id)
    draft.items[first : first + len(body)] = [*map(rings.filling, stages), *kept]
    return proved(kernel, draft.build())


def share_saved(kernel: Kernel, row: str, column: str) -> float:
    """An estimate of how much of the loops' work `buffer_rows` would save."""
    _, _, values = _find(kernel, row, column)
    return 1 - values.cost(values.stages()) / max(values.cost(()), 1)


def _find(kernel: Kernel, row: str, column: str) -> tuple[Draft, list[Item], ShiftedValues]:
    loops, draft = (one_iname(kernel, row), one_iname(kernel, column)), Draft(kernel)
    inside = [s for s in kernel.nest.statements if row in s.loops or column in s.loops]
    if any(s.loops != inside[0].loops or s.loops[-2:] != loops or s.part for s in inside):
        raise TransformError(f"The loop {row} must hold only {column}, and that no further loop.")
    places = [n for n, item in enumerate(draft.items) if row in item.all_loops]
    body = list(map(draft.without_rules, draft.items[places[0] : places[-1] + 1]))
    region = body[0].region
    is_uniform = len(body) == len(places) and all(
        isinstance(item.insn, Assignment)
        and not item.insn.predicates
        and item.region.is_equal(region)
        for item in body
    )
    if not is_uniform or not regions.is_box(region, loops):
        raise TransformError("Each statement must assign at all the points of one rectangle.")
    pairs = [(item.insn.assignee, item.insn.expression) for item in body]
    return draft, body, ShiftedValues(kernel.nest, loops, pairs)


def _reaches(values: ShiftedValues, stages: Sequence[Pattern]) -> dict[Pattern, _Reach]:
    """From the body back to the first stage, as each is needed where its users are computed."""
    reaches: dict[Pattern, _Reach] = {}
    for stage in reversed(stages):
        uses = [
            (reach, shift)
            for user, reach in ((None, _BODY), *reaches.items())
            for pattern, shift in values.used_by(user, stages)
            if pattern is stage
        ]
        read = [reach.bottom + rows for reach, (rows, _) in uses]
        reaches[stage] = _Reach(
            top=min(reach.top + rows for reach, (rows, _) in uses),
            bottom=max(read),
            left=min(reach.left + columns for reach, (_, columns) in uses),
            right=max(reach.right + columns for reach, (_, columns) in uses),
            kept=max(read) - min(read) + 1,
        )
    return reaches


class _Rings:
    def __init__(
        self, draft: Draft, sample: Item, loops: tuple[str, str], reaches: Mapping[Pattern, _Reach]
    ) -> None:
        """`sample` is any statement of the body."""
        self._draft, self._sample, self._reaches = draft, sample, reaches
        self._row, self._column = loops
        span = regions.constant_range(sample.region, self._column)
        if span is None:
            raise TransformError(f"The loop {self._column} has no constant bound. Split it first.")
        self._span = span
        self._names = {stage: draft.fresh_name("stage") for stage in reversed(list(reaches))}
        for stage, reach in reaches.items():
            lines = -(-(len(span) + reach.right - reach.left) // _LINE) | 1
            shape = (reach.kept, lines * _LINE)[reach.kept == 1 :]
            name = self._names[stage]
            draft.temporaries[name] = TemporaryVariable(name, shape=shape)

    def slot(self, placed: ShiftedPattern, column: str) -> Expr:
        """Where a stage's value is, at a shift from the loops over the rows and these columns."""
        reach, (rows, columns) = self._reaches[placed.pattern], placed.shift
        turn = p.Remainder(add(p.Variable(self._row), rows - reach.top), reach.kept)
        along = add(p.Variable(column), columns - reach.left - self._span.start)
        return element(self._names[placed.pattern], (turn, along)[reach.kept == 1 :])

    def filling(self, stage: Pattern) -> Item:
        """The statement that computes a stage's newest row."""
        draft, reach, name = self._draft, self._reaches[stage], self._names[stage]
        column = draft.fresh_name(f"{name}_{self._column}")
        draft.loop_order.insert(draft.loop_order.index(self._column), column)
        draft.iname_tags[column] = draft.iname_tags[self._column]
        newest = stage.at((reach.bottom, reach.left))
        region = _widened(self._sample.region, self._row, reach.top - reach.bottom, 0)
        region = _widened(region, self._column, 0, reach.right - reach.left)
        return assignment(
            draft.fresh_id(name),
            self.slot(newest, column),
            self._computed(stage, newest.shift, column),
            self._sample.own_loops - {self._column} | {column},
            regions.rename(region, {self._column: column}),
        )

    def _computed(self, pattern: Pattern, shift: Shift, column: str) -> Expr:
        if not pattern.parts:
            return self._moved(pattern.node, shift, column) if any(pattern.moves) else pattern.node
        parts = [
            self.slot(part, column)
            if part.pattern in self._names
            else self._computed(*part, column)
            for part in pattern.parts_at(shift)
        ]
        return with_operands(pattern.node, parts)

    def _moved(self, read: Expr, shift: Shift, column: str) -> Expr:
        moved = {
            self._row: add(p.Variable(self._row), shift[0]),
            self._column: add(p.Variable(column), shift[1]),
        }
        return with_operands(read, [simplify_index(substitute(x, moved)) for x in indices(read)])


def _widened(region: Region, iname: str, least: int, most: int) -> Region:
    """All the points that lie `least` to `most` steps along a loop from one of the region's."""
    step = p.Variable("'step")
    moved = regions.substitute(region, {iname: add(p.Variable(iname), step)})
    near = moved.intersect(regions.between(-most, step, 1 - least))
    return regions.without(near, [step.name]).coalesce()
