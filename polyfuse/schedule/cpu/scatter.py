"""The rule for histograms and for assembly, whose updates go where data says."""

from __future__ import annotations

import math
from collections.abc import Mapping

import islpy as isl
import pymbolic.primitives as p

from polyfuse.ir import regions
from polyfuse.ir.expressions import Expr, add, multiply
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.regions import NOWHERE, Region
from polyfuse.schedule import directives
from polyfuse.schedule.cpu.rules import ColumnReduction
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import CPUScheduleRule, NestRule
from polyfuse.target import Target
from polyfuse.transform import chunk_iname, privatize_scatter, reschedule, separate_temporaries
from polyfuse.transform.core import speculatively
from polyfuse.transform.reductions.ownership import partition_scatter, why_not_partitioned
from polyfuse.transform.reductions.scatter import scattered_arrays

_MOST_COPIES = 16
_LEAST_WORK = 1 << 15
_WORK_PER_COPIED_ELEMENT = 3
_TRIPS_ASSUMED = 8
_FEWEST_OWNERS = 4
"""Each owner tests every index. With fewer, that gains nothing unless the terms are costly."""


class Scatter(NestRule, CPUScheduleRule):
    """Sums into elements that data picks: copies of a small array, and owners for a large one."""

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        outer = nest.inames[0]
        if not (names := scattered_arrays(kernel.nest, kernel.nest.first_loop(outer))):
            return f"loop {outer} adds to no array at indices from data"
        if nest.carries(outer) != "dependence" or not nest.has_own_range(outer):
            return f"loop {outer} needs no copies, or its range varies"
        if target.cores < 2:
            return "the target has one core"
        trips = [
            math.prod(nest.trips(iname) or _TRIPS_ASSUMED for iname in statement.loops[1:])
            for statement in nest.statements
        ]
        # A mesh has about a node for each element, so the work on an element pays for the copies.
        work, most = sum(trips), _MOST_COPIES if max(trips) == 1 else max(sum(trips) // 4, 2)
        copies = min(target.cores, most, _MOST_COPIES)
        elements = add(*(multiply(*kernel.nest.arrays[name].shape) for name in names))
        copying = multiply(copies * _WORK_PER_COPIED_ELEMENT, elements)
        kernel = directives.realized(kernel, nest)
        copied, shared = (_where_it_pays(kernel, outer, work, cost) for cost in (copying, 0))
        owned = shared.subtract(copied) if _gains_from_owners(kernel, outer, target) else NOWHERE
        if copied.is_empty() and owned.is_empty():
            return "copies of its arrays would not pay"
        cases = {"copied": copied, "owned": owned, "serial": copied.union(owned).complement()}
        cases = {case: sizes for case, sizes in cases.items() if not sizes.is_empty()}
        kernel, loops = _in_versions(kernel, nest.found_in(kernel), cases)
        groups = [loops["serial"]] if "serial" in loops and nest.has_data_dependent_bounds else []
        if "owned" in loops:
            with speculatively():
                before = separate_temporaries(kernel, loops["owned"])
            kernel = partition_scatter(before, loops["owned"], target.cores)
            groups.append(directives.new_loops(before, kernel)[0])
        if "copied" not in loops:
            return directives.tagged(kernel, dict.fromkeys(groups, "g.0"))
        chunked = chunk_iname(kernel, loops["copied"], copies)
        chunk = directives.new_loops(kernel, chunked)[0]
        result = privatize_scatter(chunked, chunk)
        result = directives.tagged(result, dict.fromkeys([*groups, chunk], "g.0"))
        for fold in LoopNest.all(result):
            if fold.inames[0] not in chunked.inames:
                rules, fold = [ColumnReduction(block=4096)], fold.found_in(result)
                result = directives.by_first_rule(rules, result, target, fold) or result
        return result


def _gains_from_owners(kernel: Kernel, outer: str, target: Target) -> bool:
    """All that an owner can skip is the updates, and the sums that make their terms."""
    loop = kernel.nest.first_loop(outer)
    has_sums = any(statement.writes in kernel.nest.accumulators for statement in loop.statements)
    if any(map(kernel.nest.bound_variables, loop.statements)):
        return False
    is_enough = has_sums or target.cores >= _FEWEST_OWNERS
    return is_enough and why_not_partitioned(kernel.nest, loop) is None


def _where_it_pays(kernel: Kernel, outer: str, work: int, cost: Expr) -> Region:
    trips = kernel.nest.extent(outer)
    pays = p.Comparison(multiply(work, trips), ">=", add(cost, _LEAST_WORK))
    region = regions.to_region(pays, kernel.nest.sizes)
    return NOWHERE if region is None else region


def _in_versions(
    kernel: Kernel, nest: LoopNest, cases: Mapping[str, Region]
) -> tuple[Kernel, dict[str, str]]:
    """A copy of the nest for each region of the sizes, with the outermost loop of each.

    If data bounds its loops, the serial one is inside a loop of one iteration. As a group, that
    gives it bounds of its own, as the groups of the others have.
    """
    if len(cases) == 1:
        return kernel, dict.fromkeys(cases, nest.inames[0])
    fresh, loops, schedule = kernel.entry.get_var_name_generator(), {}, []
    for case, region in cases.items():
        names = {i: i if case == "copied" else fresh(f"{i}_{case}") for i in nest.inames}
        loops[case], around = names[nest.inames[0]], ""
        if case == "serial" and nest.has_data_dependent_bounds:
            loops[case] = fresh("only")
            around = f"{loops[case]} = 0, "
        for statement in nest.statements:
            new = ", ".join(f"{names[iname]} = x{n}" for n, iname in enumerate(statement.loops))
            old = ", ".join(f"x{n}" for n in range(len(statement.loops)))
            relation = isl.Map(f"{{[{old}] -> [{around}{new}]}}").intersect_params(region)
            schedule.append((statement.id, str(relation)))
    return reschedule(kernel, schedule), loops
