"""`autoschedule` and `explain`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from textwrap import indent
from typing import Any

import islpy as isl

from polyfuse.analysis.types.loopy_arithmetic import with_loopy_arithmetic
from polyfuse.errors import LimitError, TransformError, first_line
from polyfuse.ir import limits
from polyfuse.ir.kernel import Kernel
from polyfuse.loopy_io.from_loopy import as_kernel
from polyfuse.schedule import cost, directives, gpu, polyhedral
from polyfuse.schedule.cpu import contraction, outer_loops, scans, stencils
from polyfuse.schedule.cpu import rules as cpu
from polyfuse.schedule.cpu.chained_products import ChainedProducts
from polyfuse.schedule.cpu.scatter import Scatter
from polyfuse.schedule.named_indices import NamedIndices
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import NestRule, ScheduleRule, takes_nest
from polyfuse.target import NAMED_TARGETS, Strided, Target
from polyfuse.transform.core import always_checked

DEFAULT_RULES: tuple[ScheduleRule, ...] = (
    NamedIndices(),
    scans.PrefixSums(),
    outer_loops.Elements(),
    Scatter(),
    ChainedProducts(),
    contraction.DecodedMatrixVector(),
    contraction.PaddedWindow(),
    contraction.JoinedContraction(),
    contraction.DepthwiseWindow(),
    stencils.Convolution(),
    polyhedral.Distribution(),
    contraction.SmallContraction(),
    contraction.ByteDots(),
    contraction.TiledContraction(),
    contraction.MatrixVector(),
    cpu.Transpose(),
    stencils.StencilChain(),
    stencils.Stencil(),
    cpu.Elementwise(),
    polyhedral.Polyhedral(),
    contraction.ColumnTotals(),
    cpu.ColumnPasses(),
    cpu.RowReduction(),
    cpu.LongRows(),
    cpu.ColumnReduction(),
    cpu.FullReduction(),
    outer_loops.AcrossElements(),
    scans.Scan(),
    outer_loops.Iteration(),
    cpu.CPUFallback(),
    *gpu.RULES,
)
_ESTIMATED = (
    outer_loops.Elements,
    outer_loops.AcrossElements,
    cpu.Elementwise,
    cpu.RowReduction,
    cpu.LongRows,
    cpu.ColumnReduction,
    cpu.FullReduction,
    scans.Scan,
    outer_loops.Iteration,
    cpu.CPUFallback,
)
"""The rules that the cost model can judge. The others gain from the caches, which it ignores."""
_CLEAR_GAIN = 1.7
_AS_WRITTEN = "the written loops"


def autoschedule(
    kernel: Any,
    target: Target | str,
    rules: Iterable[Any] | None = None,
    *,
    layouts: Mapping[str, Strided] | None = None,
) -> Kernel:
    """`pf.autoschedule`, for a `Target` or the name of a typical one. It opens no device."""
    kernel = with_loopy_arithmetic(as_kernel(kernel))
    target = NAMED_TARGETS[target] if isinstance(target, str) else target
    compares = rules is None and target.kind == "cpu"
    rules = DEFAULT_RULES if rules is None else rules
    is_list = isinstance(rules, Iterable) and not isinstance(rules, str)
    candidates = [_as_rule(rule) for rule in (rules if is_list else [rules])]
    for name, layout in (layouts or {}).items():
        if not isinstance(layout, Strided):
            raise TransformError(
                f"The layout of {name!r} must be a polyfuse.target.Strided, not {layout!r}."
            )
    available = [rule for rule in candidates if rule.is_target_available(target)]
    notes = list(kernel.notes)
    waiting = {statement.id for statement in kernel.nest.statements}
    whole_kernel_results: dict[int, str] = {}
    while nest := next((n for n in LoopNest.all(kernel, layouts) if n.ids <= waiting), None):
        waiting -= nest.ids
        heading = f"Loops {', '.join(nest.inames)}:"
        if nest.is_tagged:
            notes.append(f"{heading} left alone, as they have tags")
            continue
        others = {statement.id for statement in kernel.nest.statements} - nest.ids
        before = kernel
        kernel, rule, lines = _schedule_nest(kernel, target, nest, available, whole_kernel_results)
        if compares and isinstance(rule, _ESTIMATED):
            kernel, lines = _cheapest(before, target, nest, others, rule, kernel, lines)
        notes.append("\n  ".join([heading, *lines]))
        waiting |= _split_off(kernel, nest, others)
    if skipped := [rule.name for rule in candidates if rule not in available]:
        notes.append(f"Not for this {target.kind}: {', '.join(skipped)}")
    return kernel.with_history(kernel.steps, tuple(notes))


def _schedule_nest(
    kernel: Kernel,
    target: Target,
    nest: LoopNest,
    rules: Sequence[ScheduleRule],
    whole_kernel_results: dict[int, str],
) -> tuple[Kernel, ScheduleRule | None, list[str]]:
    """The result of the first rule that applies, that rule, and a line on each one tried."""
    lines = []
    for rule in rules:
        result = whole_kernel_results.get(id(rule)) or _attempt(rule, kernel, target, nest)
        if not takes_nest(rule.apply):
            # A rule that sees the whole kernel has its say once.
            whole_kernel_results[id(rule)] = result if isinstance(result, str) else "it already ran"
        if isinstance(result, str):
            lines.append(f"{rule.name} declined: {result}")
        elif takes_nest(rule.apply) or _changes(nest, kernel, result):
            remarks = [f"  {note}" for note in result.notes[len(kernel.notes) :]]
            result = result.with_history(result.steps, kernel.notes)
            return result, rule, [f"{rule!r} applied", *remarks, *lines]
        else:
            lines.append(f"{rule!r} applied, to other loops")
            kernel, nest = result, nest.found_in(result)
    return kernel, None, ["left as written", *lines]


def _cheapest(
    kernel: Kernel,
    target: Target,
    nest: LoopNest,
    others: set[str],
    first: ScheduleRule,
    scheduled: Kernel,
    lines: list[str],
) -> tuple[Kernel, list[str]]:
    """The first rule's result, unless a later one's or the written loops are clearly cheaper."""
    candidates = {repr(first): scheduled}
    for rule in DEFAULT_RULES[DEFAULT_RULES.index(first) + 1 :]:
        is_rival = isinstance(rule, _ESTIMATED) and not isinstance(rule, cpu.CPUFallback)
        if is_rival and isinstance(result := _attempt(rule, kernel, target, nest), Kernel):
            candidates[repr(rule)] = result
    candidates[_AS_WRITTEN] = kernel
    sizes, costs = cost.typical_sizes(kernel, nest), {}
    for name, result in candidates.items():
        costs[name] = cost.cycles(result, target, _parts(result, others, nest), sizes)
    best = min(costs, key=costs.__getitem__)
    if _CLEAR_GAIN * costs[best] < costs[repr(first)]:
        lines = ["left as written" if best == _AS_WRITTEN else f"{best} applied", *lines[1:]]
    else:
        best = repr(first)
    return candidates[best], [lines[0], f"  {cost.comparison(costs, sizes)}", *lines[1:]]


def _attempt(rule: ScheduleRule, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
    is_built_in = isinstance(rule, NestRule)
    checking = always_checked() if is_built_in else nullcontext()
    try:
        with checking, limits.analysis_budget(f"The rule {rule.name}"):
            extra = {"nest": nest} if takes_nest(rule.apply) else {}
            result: Any = rule.apply(kernel, target, **extra)
            if isinstance(result, Kernel):
                return directives.runnable(result, target)
    except (TransformError, LimitError) as error:
        return " ".join(str(error).split())
    except isl.Error as error:
        if not is_built_in:
            raise
        # The rules further down ask less of isl.
        return f"isl failed: {first_line(error)}"
    if result is None or isinstance(result, str):
        return result or "it gave no reason"
    raise TransformError(
        f"The rule {rule.name} returned a {type(result).__name__}. A rule returns a pf.Kernel, or "
        "a string that says why it declines. Wrap loopy's transforms in pf.checked."
    )


def _split_off(kernel: Kernel, nest: LoopNest, others: set[str]) -> set[str]:
    """The statements of a nest that a rule has left in smaller nests without tags."""
    smaller = (
        part
        for part in _parts(kernel, others, nest)
        if len(part.statements) < len(nest.statements) or len(part.inames) < len(nest.inames)
    )
    return {name for part in smaller if not part.is_tagged for name in part.ids}


def _parts(kernel: Kernel, others: set[str], nest: LoopNest) -> list[LoopNest]:
    """What a rule has made of a nest. `others` are the statements that were outside it."""
    return [part for part in LoopNest.all(kernel, nest.layouts) if others.isdisjoint(part.ids)]


def _changes(nest: LoopNest, before: Kernel, after: Kernel) -> bool:
    def loops(kernel: Kernel) -> list[object]:
        tags, ids = kernel.nest.tags, nest.ids
        own = (statement for statement in kernel.nest.statements if statement.id in ids)
        return [[(iname, tags[iname]) for iname in statement.loops] for statement in own]

    return loops(before) != loops(after)


def _as_rule(rule: Any) -> ScheduleRule:
    rule = rule() if isinstance(rule, type) and issubclass(rule, ScheduleRule) else rule
    if not isinstance(rule, ScheduleRule):
        raise TransformError(
            f"{rule!r} is not a rule. Subclass pf.ScheduleRule, or put @pf.schedule_rule on it."
        )
    return rule


def explain(kernel: Any) -> str:
    """Which rule scheduled each nest and why the others did not, the steps, and the loop nest."""
    kernel = as_kernel(kernel)
    sections = {
        "Rules": "\n".join(kernel.notes) or "none were tried",
        "Steps": str(kernel.steps) or "none",
        "Loop nest": str(kernel),
    }
    parts = (f"{title}:\n{indent(text, '  ')}" for title, text in sections.items())
    return "\n\n".join(parts)
