"""The values that a loop body computes at several neighbouring points, as chained stencils do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pymbolic.primitives as p

from polyfuse.adapter import LinearSubscript, type_cast
from polyfuse.analysis.accesses import Model
from polyfuse.analysis.checker.rounding import holds_exactly
from polyfuse.analysis.types.places import can_stand
from polyfuse.ir.expressions import (
    LOGICAL,
    Expr,
    add,
    eager_operands,
    element,
    indices,
    is_constant,
    is_reference,
    linear_form,
    name_of,
    operands,
    with_operands,
)
from polyfuse.ir.functions import COSTLY
from polyfuse.ir.listing import signed_term
from polyfuse.ir.nest import Nest
from polyfuse.ir.places import Place
from polyfuse.ir.variables import declared_dtype

Shift = tuple[int, int]
"""Rows and columns."""

# In about the time of an addition of two vectors.
_LOAD, _DIVISION, _FUNCTION, _ROW_LOOP = 2, 4, 24, 5
_LARGEST_STAGE = 400
"""Nodes. A stage is written out as a tree, which can be far larger than the statements were."""


@dataclass(frozen=True, eq=False)
class Pattern:
    """An expression, wherever in the plane it is evaluated."""

    node: Expr
    """Its operation. For a read, that of the element at no shift."""
    parts: tuple[ShiftedPattern, ...]
    moves: tuple[bool, bool]
    """Whether it changes from row to row, and from column to column."""
    size: int
    cost: int

    def parts_at(self, shift: Shift) -> Iterator[ShiftedPattern]:
        for part, (rows, columns) in self.parts:
            yield part.at((shift[0] + rows, shift[1] + columns))

    def at(self, shift: Shift) -> ShiftedPattern:
        return ShiftedPattern(self, (shift[0] * self.moves[0], shift[1] * self.moves[1]))


class ShiftedPattern(NamedTuple):
    pattern: Pattern
    shift: Shift


class ShiftedValues:
    """The assignments of one loop body as patterns. They see through its scalar temporaries."""

    def __init__(
        self, nest: Nest, loops: tuple[str, str], body: Sequence[tuple[Expr, Expr]]
    ) -> None:
        """`body` has the targets and values of all the statements inside the two loops."""
        self._nest, self._loops = nest, loops
        self._writes = Counter(name_of(target) for target, _ in body)
        self._sure_reads = {read for _, value in body for read in _unconditional_reads(value)}
        self._patterns: dict[object, Pattern] = {}
        self._held: dict[str, ShiftedPattern] = {}
        self._found: dict[int, ShiftedPattern] = {}
        self._results: list[ShiftedPattern] = []
        self.scalars = {name_of(target) for target, _ in body if self._is_local(name_of(target))}
        """The temporaries that only name a value for later statements of the body."""
        for target, value in body:
            name, placed = name_of(target), self._add(value)
            if name in self.scalars and self._holds_as_it_is(name, value):
                self._held[name] = placed
            elif name in self.scalars and (dtype := declared_dtype(nest.arrays[name])) is not None:
                self._held[name] = self._operation(type_cast(dtype, value), [placed])
            else:
                self._results.append(placed)

    def of(self, node: Expr) -> ShiftedPattern | None:
        """For that very node of a value, and not for an equal one."""
        return self._found.get(id(node))

    def stages(self) -> list[Pattern]:
        """The patterns that are worth a buffer, each after those that it holds."""
        uses = Counter(placed.pattern for placed in _reached(self._results, ()))
        candidates = [each for each in self._patterns.values() if uses[each] > 1 and _fits(each)]
        chosen: list[Pattern] = []
        while candidates:
            best = min(candidates, key=lambda each: self.cost([*chosen, each]))
            if self.cost([*chosen, best]) >= self.cost(chosen):
                break
            chosen.append(best)
            candidates.remove(best)
        return sorted(chosen, key=lambda each: each.size)

    def cost(self, stages: Collection[Pattern]) -> int:
        """An estimate of the time for one point, with a buffer for each of these."""
        return sum(
            _LOAD if placed.pattern in stages else placed.pattern.cost
            for stage in (None, *stages)
            for placed in self.used_by(stage, stages)
        ) + sum(stage.cost + _ROW_LOOP for stage in stages)

    def used_by(self, stage: Pattern | None, stages: Collection[Pattern]) -> set[ShiftedPattern]:
        """What a stage at no shift, or with None the body, evaluates or takes from a buffer."""
        return _reached(self._results if stage is None else stage.parts, stages)

    def _is_local(self, name: str) -> bool:
        nest = self._nest
        return (
            name in nest.temporaries
            and not nest.arrays[name].shape
            and self._writes[name] == 1
            and name not in nest.users[name][0].reads
            and self._loops[1] in nest.loops_around(name)
        )

    def _holds_as_it_is(self, name: str, value: Expr) -> bool:
        # Under a `+`, a negative product would become a subtraction.
        types, added = Model.of(self._nest).known_types, Place(is_added=True)
        return holds_exactly(self._nest, name, value) and can_stand(value, types, added)

    def _add(self, node: Expr) -> ShiftedPattern:
        if isinstance(node, p.Variable) and node.name in self._held:
            placed = self._held[node.name]
        elif is_constant(node):
            placed = self._leaf(node, (False, False)).at((0, 0))
        elif is_reference(node):
            # What can't be had at another point lies at no shift, so nothing around it repeats.
            placed = self._movable_read(node) or self._leaf(node, None).at((0, 0))
        else:
            placed = self._operation(node, [self._add(operand) for operand in operands(node)])
        self._found[id(node)] = placed
        return placed

    def _movable_read(self, read: Expr) -> ShiftedPattern | None:
        name, index = name_of(read), list(indices(read))
        forms = [form for each in index if (form := linear_form(each)) is not None]
        is_affine = len(forms) == len(index) and not isinstance(read, LinearSubscript)
        if not is_affine or name in self._writes or name in self._loops:
            return None
        if index and read not in self._sure_reads:
            return None
        shift, moving = [0, 0], [False, False]
        for axis, form in enumerate(forms):
            along = [n for n, iname in enumerate(self._loops) if iname in form]
            if not form.keys() <= {"", *self._nest.integers} or len(along) > 1:
                return None
            for n in along:
                if moving[n] or form[self._loops[n]] != 1:
                    return None
                moving[n], shift[n] = True, form.get("", 0)
                index[axis] = add(index[axis], -shift[n])
        return self._leaf(element(name, index), (moving[0], moving[1])).at((shift[0], shift[1]))

    def _leaf(self, node: Expr, moves: tuple[bool, bool] | None) -> Pattern:
        cost = _LOAD if indices(node) and moves != (False, False) else 0
        pattern = Pattern(node, (), moves or (True, True), 1, cost)
        return self._patterns.setdefault((repr(node), moves), pattern)

    def _operation(self, node: Expr, parts: Sequence[ShiftedPattern]) -> ShiftedPattern:
        rows, columns = ([x.shift[n] for x in parts if x.pattern.moves[n]] for n in (0, 1))
        shift = (min(rows, default=0), min(columns, default=0))
        own = tuple(x.pattern.at((x.shift[0] - shift[0], x.shift[1] - shift[1])) for x in parts)
        key = (with_operands(node, [0] * len(parts)), own)
        if key not in self._patterns:
            size = 1 + sum(part.pattern.size for part in parts)
            cost = _cost_of(node) if columns else 0
            self._patterns[key] = Pattern(node, own, (bool(rows), bool(columns)), size, cost)
        return self._patterns[key].at(shift)


def _reached(roots: Iterable[ShiftedPattern], stages: Collection[Pattern]) -> set[ShiftedPattern]:
    """The roots and all their parts, but for those of a stage."""
    found, pending = set(), list(roots)
    while pending:
        if (placed := pending.pop()) not in found:
            found.add(placed)
            if placed.pattern not in stages:
                pending += placed.pattern.parts_at(placed.shift)
    return found


def _fits(pattern: Pattern) -> bool:
    """The -1 of a subtraction is no factor: on its own it would change an unsigned term's type."""
    node = pattern.node
    is_number = not isinstance(node, (p.Comparison, *LOGICAL)) and not signed_term(node)[0]
    return all(pattern.moves) and is_number and 1 < pattern.size <= _LARGEST_STAGE


def _cost_of(node: Expr) -> int:
    if isinstance(node, p.Call):
        return _FUNCTION if name_of(node) in COSTLY else _DIVISION if name_of(node) == "sqrt" else 1
    if isinstance(node, p.Quotient | p.FloorDiv | p.Remainder):
        return _DIVISION
    # A factor joins the addition that follows it.
    return max(len(operands(node)) - 1, 1) - isinstance(node, p.Product)


def _unconditional_reads(node: Expr) -> Iterator[Expr]:
    """Any other read may be outside its array where its condition fails."""
    if is_reference(node):
        yield node
        return
    for operand in eager_operands(node):
        yield from _unconditional_reads(operand)
