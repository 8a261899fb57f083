"""The rule for histograms and for assembly: each core adds into a copy of its own."""

from __future__ import annotations

import math

import islpy as isl
import pymbolic.primitives as p
from pytools import UniqueNameGenerator

from polyfuse.ir import regions
from polyfuse.ir.expressions import add, multiply
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import loops_in
from polyfuse.ir.regions import Region
from polyfuse.schedule import moves
from polyfuse.schedule.cpu.rules import ColumnReduction
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import CPUScheduleRule, NestRule
from polyfuse.target import Target
from polyfuse.transform import chunk_iname, privatize_scatter, reschedule
from polyfuse.transform.reductions.scatter import scattered_arrays

_MOST_COPIES = 16
_LEAST_WORK = 1 << 15
_WORK_PER_COPIED_ELEMENT = 3
_TRIPS_ASSUMED = 8


class Scatter(NestRule, CPUScheduleRule):
    """Sums into elements that data picks: in parallel at the sizes that repay the copies."""

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        outer = nest.inames[0]
        loop = next(each for each in loops_in(kernel.nest.body) if each.iname == outer)
        if not (names := scattered_arrays(kernel.nest, loop)):
            return f"loop {outer} adds to no array at indices from data"
        if nest.carries(outer) != "dependence" or not nest.has_own_range(outer):
            return f"loop {outer} needs no copies, or its range varies"
        work = max(
            math.prod(nest.trips(iname) or _TRIPS_ASSUMED for iname in statement.loops[1:])
            for statement in nest.statements
        )
        # A mesh has about a node for each element, so the work on an element pays for the copies.
        copies = min(target.cores, _MOST_COPIES if work == 1 else max(work // 4, 2), _MOST_COPIES)
        if copies < 2 or (pays := _where_it_pays(kernel, outer, names, work, copies)) is None:
            return "copies of its arrays would not pay"
        kernel = moves.with_reductions_realized(kernel, nest)
        kernel = _in_two_versions(kernel, nest.found_in(kernel), pays)
        chunked = chunk_iname(kernel, outer, copies)
        chunk = next(iname for iname in chunked.inames if iname not in kernel.inames)
        result = moves.tagged(privatize_scatter(chunked, chunk), {chunk: "g.0"})
        for fold in (x for x in LoopNest.all(result) if x.inames[0] not in chunked.inames):
            rules = [ColumnReduction(block=4096)]
            result = moves.by_first_rule(rules, result, target, fold.found_in(result)) or result
        return result


def _where_it_pays(
    kernel: Kernel, outer: str, names: list[str], work: int, copies: int
) -> Region | None:
    nest = kernel.nest
    trips = add(nest.bound(outer, upper=True), 1, multiply(-1, nest.bound(outer, upper=False)))
    elements = add(*(multiply(*nest.arrays[name].shape) for name in names))
    cost = add(multiply(copies * _WORK_PER_COPIED_ELEMENT, elements), _LEAST_WORK)
    pays = regions.to_region(p.Comparison(multiply(work, trips), ">=", cost), nest.sizes)
    return None if pays is None or pays.is_empty() else pays


def _in_two_versions(kernel: Kernel, nest: LoopNest, region: Region) -> Kernel:
    """The nest runs only in the region, and a copy of it elsewhere."""
    if region.complement().is_empty():
        return kernel
    fresh = UniqueNameGenerator(set(kernel.entry.all_variable_names()))
    versions = [({i: i for i in nest.inames}, region)]
    versions.append(({i: fresh(f"{i}_serial") for i in nest.inames}, region.complement()))
    schedule = []
    for names, where in versions:
        for statement in nest.statements:
            new = ", ".join(f"{names[iname]} = x{n}" for n, iname in enumerate(statement.loops))
            old = ", ".join(f"x{n}" for n in range(len(statement.loops)))
            schedule.append(
                (statement.id, str(isl.Map(f"{{[{old}] -> [{new}]}}").intersect_params(where)))
            )
    return reschedule(kernel, schedule)
