"""Scheduling directives: the sequences of transforms that several rules share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

from polyfuse.errors import LimitError, TransformError
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.parallel.hardware import GROUP_AXES
from polyfuse.ir.statements import Statement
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

_MOST_LOOPS_COMPARED = 8


def split(kernel: Kernel, iname: str, size: int, **tags: str | None) -> tuple[Kernel, str, str]:
    """`split_iname`, with the names of the outer and the inner loop."""
    given: dict[str, Any] = {name: tag for name, tag in tags.items() if tag}
    result = split_iname(kernel, iname, size, **given)
    outer, inner = new_loops(kernel, result)
    return result, outer, inner


def new_loops(before: Kernel, after: Kernel) -> list[str]:
    return [iname for iname in after.inames if iname not in before.inames]


def new_fills(before: Kernel, after: Kernel) -> list[Statement]:
    """For each temporary that a step has added, the statement that first sets it."""
    added = (name for name in after.nest.temporaries if name not in before.nest.temporaries)
    return [after.nest.users[name][0] for name in added]


def with_ids(ids: Iterable[str]) -> str:
    """The `within` of a transform that picks these instructions."""
    return " or ".join(f"id:{name}" for name in ids)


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


def on_cores(
    kernel: Kernel, groups: Sequence[str], inside: Sequence[str], tags: Mapping[str, str]
) -> Kernel:
    """The kernel with the first loops on groups, the others inside in this order, and the tags."""
    return tagged(nested(kernel, [*groups, *inside]), {**group_tags(groups), **tags})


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


def realized(kernel: Kernel, nest: LoopNest) -> Kernel:
    """The kernel with an instruction for each statement of the nest, so that they can part."""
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


def group_tags(inames: Sequence[str]) -> dict[str, str]:
    """Group axes for the outermost loops, so that neighbouring groups are close in memory."""
    chosen = inames[: len(GROUP_AXES)]
    return dict(zip(chosen, GROUP_AXES[len(chosen) - 1 :: -1]))
