"""Split-K: a result for each block of a sum, so that the blocks can run in parallel."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from polyfuse.ir.kernel import Kernel
from polyfuse.schedule import directives
from polyfuse.schedule.nests import LoopNest
from polyfuse.transform import duplicate_inames, partial_totals, privatize_temporaries_with_inames


class SplitSum(NamedTuple):
    kernel: Kernel
    blocks: str
    steps: str
    """The loop inside a block."""
    products: LoopNest
    """The nest that makes the partial results."""
    others: Collection[str]
    """The instructions that were outside the nest."""

    def rest(self, kernel: Kernel) -> list[LoopNest]:
        """The nests that add them up, once `kernel` has a schedule for the products."""
        untagged = (part for part in LoopNest.all(kernel) if not part.is_tagged)
        return [x for x in untagged if all(s.instruction not in self.others for s in x.statements)]


def split_sum(
    kernel: Kernel, nest: LoopNest, depth: str, length: int, along: Collection[str] = ()
) -> SplitSum:
    """A result for each block of the depth, which a nest of its own adds up.

    Neighbouring iterations of the loops in `along` get neighbouring results.
    """
    others = {s.instruction for s in kernel.nest.statements}
    others -= {s.instruction for s in nest.statements}
    before, blocks, steps = directives.split(directives.realized(kernel, nest), depth, length)
    kernel = partial_totals(before, steps)
    parts = sorted(kernel.nest.temporaries.keys() - before.nest.temporaries.keys())
    for name in parts:
        start = kernel.nest.users[name][0]
        # Each call puts its axes in front.
        inner = sorted((i for i in start.loops if i != blocks), key=along.__contains__)
        for inames in (inner[-1:], [blocks], inner[:-1]):
            if inames:
                kernel = privatize_temporaries_with_inames(kernel, ",".join(inames), name)
    own = [s for s in kernel.nest.statements if s.instruction not in others]
    later = [s for s in own if steps not in s.loops and s.writes not in parts]
    around_later = {iname for s in later for iname in s.loops}
    around_rest = {iname for s in own if s not in later for iname in s.loops}
    shared = [iname for iname in kernel.inames if iname in around_later & around_rest]
    within = directives.with_ids(sorted({statement.instruction for statement in later}))
    kernel = duplicate_inames(kernel, ",".join(shared), within)
    products = next(part for part in LoopNest.all(kernel, nest.layouts) if steps in part.inames)
    return SplitSum(kernel, blocks, steps, products, others)
