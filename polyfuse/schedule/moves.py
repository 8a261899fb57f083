"""The sequences of transforms that several rules share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

import pymbolic.primitives as p

from polyfuse.analysis.accesses import Model
from polyfuse.errors import LimitError, TransformError
from polyfuse.ir.expressions import Expr, free_names, indices, is_reference, name_of, walk
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.parallel.hardware import GROUP_AXES
from polyfuse.lowering.passes import lower
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import NestRule
from polyfuse.target import Target
from polyfuse.transform import (
    prioritize_loops,
    realize_reduction,
    reuse_values,
    split_iname,
    tag_inames,
)
from polyfuse.transform.memory.cse import shares_a_value

_FEWEST_LANES = 4
_WORK_PER_GATHER = 4
_MOST_LOOPS_COMPARED = 8


def split(kernel: Kernel, iname: str, size: int, **tags: str | None) -> tuple[Kernel, str, str]:
    """`split_iname`, with the names of the outer and the inner loop."""
    given: dict[str, Any] = {name: tag for name, tag in tags.items() if tag}
    result = split_iname(kernel, iname, size, **given)
    outer, inner = (name for name in result.inames if name not in kernel.inames)
    return result, outer, inner


def tagged(kernel: Kernel, tags: Mapping[str, str]) -> Kernel:
    return tag_inames(kernel, dict(tags)) if tags else kernel


def nested(kernel: Kernel, order: Sequence[str]) -> Kernel:
    """The kernel with these loops nested in this order."""
    is_met = all(
        [iname for iname in statement.loops if iname in order]
        == [iname for iname in order if iname in statement.loops]
        for statement in kernel.nest.statements
    )
    return kernel if is_met else prioritize_loops(kernel, ",".join(order))


def tagged_where_legal(kernel: Kernel, tags: Mapping[str, str], target: Target) -> Kernel:
    """The kernel with all the tags, or else with those that can be added one after another."""
    with suppress(TransformError, LimitError):
        return runnable(tagged(kernel, tags), target)
    for iname, tag in tags.items() if len(tags) > 1 else ():
        with suppress(TransformError, LimitError):
            kernel = runnable(tagged(kernel, {iname: tag}), target)
    return kernel


def by_first_rule(
    rules: Iterable[NestRule], kernel: Kernel, target: Target, nest: LoopNest
) -> Kernel | None:
    """For a rule that hands a part of its nest on to others."""
    for rule in rules:
        with suppress(TransformError, LimitError):
            if isinstance(result := rule.schedule(kernel, target, nest), Kernel):
                return runnable(result, target)
    return None


def with_reductions_realized(kernel: Kernel, nest: LoopNest) -> Kernel:
    """The kernel with an instruction for each statement of the nest, as `reschedule` needs."""
    reducing = list(dict.fromkeys(s.instruction for s in nest.statements if s.part))
    return realize_reduction(kernel, reducing) if reducing else kernel


def with_values_reused(kernel: Kernel, inames: Sequence[str]) -> Kernel:
    """The kernel with costly values kept from one of these loops to a later one, where legal."""
    for first, second in combinations(inames, 2) if len(inames) <= _MOST_LOOPS_COMPARED else ():
        for in_output in (True, False) if shares_a_value(kernel, first, second) else ():
            with suppress(TransformError):
                kernel = reuse_values(kernel, first, second, in_output=in_output)
                break
    return kernel


def runnable(kernel: Kernel, target: Target) -> Kernel:
    """The kernel, or a `TransformError` if its schedule is legal but can't be launched."""
    lower(kernel.nest, target)
    return kernel


def not_elementwise(nest: LoopNest) -> str | None:
    for iname in nest.inames:
        if iname not in nest.common:
            return f"loop {iname} encloses only some of the statements"
        if iname not in nest.independent:
            return f"the iterations of {iname} depend on each other"
    return None


def not_a_reduction_nest(nest: LoopNest) -> str | None:
    if not nest.independent:
        return "no loop around all the statements has independent iterations"
    if not any(nest.carries(i) == "reduction" for i in nest.inames if i not in nest.independent):
        return "it has no reduction"
    return None


def by_stride(nest: LoopNest, inames: Sequence[str]) -> list[str]:
    """The loops from the longest stride to the shortest. Equal ones stay in order."""
    return sorted(inames, key=lambda iname: -nest.stride_cost(iname))


def is_long(nest: LoopNest, iname: str, than: int) -> bool:
    trips = nest.trips(iname)
    return trips is None or trips > than


def item_bytes(kernel: Kernel, nest: LoopNest) -> int:
    """The size of the widest element that the nest writes: that of a float64 if it is untyped."""
    types = Model.of(kernel.nest).types
    written = (statement.writes or "" for statement in nest.statements)
    return 8 if types is None else max(4, *(types.storage(name).itemsize for name in written))


def fills_vectors(nest: LoopNest, iname: str) -> bool:
    return nest.can_vectorize and is_long(nest, iname, _FEWEST_LANES - 1)


def vector_tags(nest: LoopNest) -> dict[str, str]:
    """`vec` for each innermost loop that is worth it and carries at most a reduction."""
    return {
        iname: "vec"
        for iname in nest.innermost
        if fills_vectors(nest, iname) and nest.carries(iname) != "dependence"
        if not _only_gathers(nest, iname)
    }


def _only_gathers(nest: LoopNest, iname: str) -> bool:
    """Lanes that are loaded one by one, as in a sparse row, gain only from work on them."""
    statements = [statement for statement in nest.statements if iname in statement.loops]
    varying = {statement.writes for statement in statements} | {iname}
    nodes = list(walk([(s.target, s.value, s.guards) for s in statements]))

    def is_gather(node: Expr) -> bool:
        parts = walk(indices(node))
        read = (x for x in parts if is_reference(x) and name_of(x) != iname)
        return any(not varying.isdisjoint(free_names(x)) for x in read)

    gathers = {node for node in nodes if is_gather(node)}
    work = sum(len(x.children) - 1 for x in nodes if isinstance(x, p.Sum | p.Product))
    has_math = any(isinstance(x, p.Call | p.Quotient | p.Power | p.Comparison) for x in nodes)
    return not has_math and work < _WORK_PER_GATHER * len(gathers)


def group_tags(inames: Sequence[str]) -> dict[str, str]:
    """Group axes for the outermost loops, so that neighbouring groups are close in memory."""
    chosen = inames[: len(GROUP_AXES)]
    return dict(zip(chosen, GROUP_AXES[len(chosen) - 1 :: -1]))


def outermost_parallel(nest: LoopNest) -> list[str]:
    """The loops that carry nothing, and lie inside no other such loop."""
    found: list[str] = []
    covered: set[str] = set()
    for iname in nest.inames:
        inside = nest.inside(iname)
        is_apart = iname not in covered and covered.isdisjoint(inside)
        if is_apart and is_long(nest, iname, 1) and nest.carries(iname) is None:
            found.append(iname)
            covered.update(inside)
    return found
