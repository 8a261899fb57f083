"""What the checker found, as a small concrete example."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import islpy as isl

from polyfuse.analysis.accesses import Access, Model, Relation
from polyfuse.errors import Counterexample
from polyfuse.ir import regions
from polyfuse.ir.listing import show
from polyfuse.ir.regions import IN, OUT, PARAM, SET
from polyfuse.ir.statements import Statement


class Violation(Exception):
    """A new order is wrong, or can't be proved right. The transform's name is added later."""

    def __init__(
        self,
        detail: str,
        example: Counterexample | None = None,
        *,
        proven: bool = True,
        kind: str = "order",
    ) -> None:
        super().__init__(detail)
        self.detail, self.example, self.proven = detail, example, proven
        self.kind = kind
        """"order", "updates", "race", or "expression" if more than the order has changed."""
        self.statements: Sequence[Statement] = ()
        """Those that race, in their order."""


@dataclass(frozen=True)
class Witness:
    """One pair of a relation, at the smallest sizes that have one."""

    sizes: Mapping[str, int]
    left: tuple[int, ...]
    right: tuple[int, ...]

    @staticmethod
    def of(relation: Relation) -> Witness:
        relation = relation.drop_unused_params()
        names = relation.get_var_names(PARAM)
        count, left = len(names), relation.dim(IN)
        points = relation.move_dims(OUT, 0, IN, 0, left).move_dims(OUT, 0, PARAM, 0, count).range()
        for reach in (1, 2, 3, 4, 6, 8, 16, 32, 64, 256, 4096, 1 << 20):
            near = points
            for axis in range(points.dim(SET)):
                lowest = 0 if axis < count else -4 * reach
                highest = reach if axis < count else 64 * reach
                near = near.lower_bound_val(SET, axis, isl.Val(str(lowest)))
                near = near.upper_bound_val(SET, axis, isl.Val(str(highest)))
            if not near.is_empty():
                points = _least(near, range(-4 * reach, 64 * reach + 1))
                break
        values = coordinates(points)
        sizes = dict(sorted(zip(names, values)))
        return Witness(sizes, values[count : count + left], values[count + left :])

    def image(self, relation: Relation, point: Sequence[int]) -> tuple[int, ...] | None:
        """Where `relation` takes `point` at these sizes, if anywhere."""
        relation = regions.at_sizes(relation, self.sizes)
        for axis, value in enumerate(point):
            relation = relation.fix_val(IN, axis, isl.Val(str(value)))
        return None if relation.is_empty() else coordinates(relation.range())

    @property
    def opening(self) -> str:
        return opening(self.sizes)


def opening(sizes: Mapping[str, int]) -> str:
    """The start of a sentence that names the sizes."""
    listed = ", ".join(f"{name}={value}" for name, value in sizes.items())
    return f"With {listed}, " if sizes else "Here "


def _least(points: Any, values: range) -> Any:
    """The first point of a set whose coordinates are among `values`.

    It bisects, since isl's own minima fail on some sets with strides.
    """

    for axis in range(points.dim(SET)):
        up_to = partial(points.upper_bound_val, SET, axis)
        first = bisect_left(values, True, key=partial(_has_points, up_to))
        points = up_to(values[first])
    return points


def _has_points(up_to: Callable[[int], Any], value: int) -> bool:
    return not up_to(value).is_empty()


def coordinates(points: Any) -> tuple[int, ...]:
    point = points.sample_point()
    return tuple(point.get_coordinate_val(SET, i).to_python() for i in range(points.dim(SET)))


@dataclass(frozen=True)
class Instance:
    statement: Statement
    point: tuple[int, ...]

    @property
    def iteration(self) -> dict[str, int]:
        return dict(zip(self.statement.loops, self.point))

    def __str__(self) -> str:
        if not self.point:
            return f"`{abbreviated(self.statement)}`"
        return f"({', '.join(f'{name}={value}' for name, value in self.iteration.items())})"

    @property
    def subject(self) -> str:
        return f"iteration {self}" if self.point else str(self)


def abbreviated(statement: Statement) -> str:
    text = f"{show(statement.target)} = {show(statement.value)}"
    return text if len(text) <= 60 else f"{text[:57]}..."


def element_of(
    model: Model, access: Access, sample: Witness, point: Sequence[int]
) -> tuple[int, ...]:
    """The element that the access touches at an instance, without its private index."""
    index = sample.image(access.relation, point) or ()
    return index[len(model.nest.private_axes.get(access.array, ())) :]


def element_text(access: Access, index: Sequence[int]) -> str:
    return subscripted(access.array, index) if access.affine else show(access.node)


def subscripted(name: str, index: Sequence[int]) -> str:
    return f"{name}[{','.join(map(str, index))}]" if index else name


def doubt(*accesses: Access) -> str | None:
    """Why a conflict between the accesses may not be real, if it may not."""
    for access in accesses:
        if not access.affine:
            return f"The index of `{show(access.node)}` is not affine, so it may be any element."
    for access in accesses:
        if not access.certain:
            return f"Whether `{show(access.node)}` is accessed depends on data."
    return None


def conflict_violation(
    sentence: str,
    sample: Witness,
    instances: Sequence[Instance],
    accesses: Sequence[Access],
    index: tuple[int, ...],
    kind: str = "order",
) -> Violation:
    iterations = tuple(instance.iteration for instance in instances)
    example = Counterexample(sample.sizes, iterations, accesses[0].array, index)
    reason = doubt(*accesses)
    detail = sample.opening + sentence
    if reason is not None:
        detail = f"{reason}\n{detail.replace(' would ', ' may ', 1)}"
    return Violation(detail, example, proven=reason is None, kind=kind)
