"""A result for each block of a product's depth, so that the blocks can run in parallel."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from polyfuse.ir.kernel import Kernel
from polyfuse.ir.statements import Statement
from polyfuse.schedule.cpu import rules as cpu
from polyfuse.schedule.nests import LoopNest
from polyfuse.target import Target
from polyfuse.transform import (
    duplicate_inames,
    partial_totals,
    privatize_temporaries_with_inames,
    realize_reduction,
)


def instructions_outside(kernel: Kernel, nest: LoopNest) -> set[str]:
    return _ids(kernel.nest.statements) - _ids(nest.statements)


def realized(kernel: Kernel, nest: LoopNest) -> Kernel:
    has_reductions = any(statement.part for statement in nest.statements)
    return realize_reduction(kernel, within=_match(nest.statements)) if has_reductions else kernel


def with_partial_results(
    kernel: Kernel, others: set[str], blocks: str, lines: str, along: Collection[str] = ()
) -> Kernel:
    """The kernel with a result for each block of lines, which a nest of its own adds up.

    `others` are the instructions outside the product's nest, and `along` its loops along a line.
    """
    before = kernel
    kernel = partial_totals(kernel, lines)
    parts = sorted(kernel.nest.temporaries.keys() - before.nest.temporaries.keys())
    for name in parts:
        start = kernel.nest.users[name][0]
        # Each call puts its axes in front, and the last axis should run along the lines.
        inner = sorted((i for i in start.loops if i != blocks), key=along.__contains__)
        for inames in (inner[-1:], [blocks], inner[:-1]):
            if inames:
                kernel = privatize_temporaries_with_inames(kernel, ",".join(inames), name)
    own = [s for s in kernel.nest.statements if s.instruction not in others]
    later = [s for s in own if lines not in s.loops and s.writes not in parts]
    around_later = {iname for s in later for iname in s.loops}
    around_rest = {iname for s in own if s not in later for iname in s.loops}
    shared = [iname for iname in kernel.inames if iname in around_later & around_rest]
    return duplicate_inames(kernel, ",".join(shared), _match(later))


def added_up(kernel: Kernel, target: Target, others: set[str]) -> Kernel:
    """The kernel with a schedule for the nest that adds the results up."""
    for part in LoopNest.all(kernel):
        if not part.is_tagged and others.isdisjoint(_ids(part.statements)):
            folded = cpu.ColumnReduction().apply(kernel, target, part)
            kernel = kernel if isinstance(folded, str) else folded
    return kernel


def _ids(statements: Iterable[Statement]) -> set[str]:
    return {statement.instruction for statement in statements}


def _match(statements: Iterable[Statement]) -> str:
    return " or ".join(f"id:{name}" for name in sorted(_ids(statements)))
