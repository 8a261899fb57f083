"""The one checker: does a transformed loop nest compute what the original does?

It compares the two nests as sequential programs, and then looks for races in the new one's
parallel loops. It is exact for affine nests at all sizes, and cautious about the rest.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial

from polyfuse.adapter import ValueArg
from polyfuse.analysis.bounds import out_of_bounds, unguarded_reads
from polyfuse.analysis.checker.liveness import live_instances
from polyfuse.analysis.checker.order import OrderCheck, Swap
from polyfuse.analysis.checker.origins import Correspondence, Origin
from polyfuse.analysis.checker.races import find_races, race_violation
from polyfuse.analysis.checker.values import ValueCheck
from polyfuse.analysis.dataflow import reads_initial_value
from polyfuse.analysis.types.assumptions import assume_any_order
from polyfuse.analysis.violations import Violation, Witness, abbreviated
from polyfuse.errors import Counterexample
from polyfuse.ir import limits, regions, tags
from polyfuse.ir.expressions import name_of
from polyfuse.ir.nest import Nest
from polyfuse.ir.statements import Statement

_MANY_CASES = 4


def check(before: Nest, after: Nest, origins: Mapping[str, Origin]) -> None:
    """Raise a `Violation` unless `after` is proved to give the results of `before`.

    `origins` says where the instructions of `after` come from. One that is not listed comes from
    the instruction with its id, if there is one, and has the same inames.
    """
    with limits.analysis_budget("Checking this step"):
        require_same_interface(before, after)
        require_runnable(before, after)
        pairing = Correspondence(before, after, origins)
        pairing.require_no_extra_instances()
        if pairing.untraced:
            raise Violation(
                f"The new numbering of `{abbreviated(pairing.untraced[0])}` is not affine.",
                proven=False,
                kind="expression",
            )
        _require_same_values(pairing)
        if len(pairing.anchors) < len(after.statements) or _resized(before, after):
            _require_in_bounds(before, after)


def require_same_interface(before: Nest, after: Nest) -> None:
    problem = None
    if set(before.outputs) != set(after.outputs):
        problem = (
            f"The outputs were {', '.join(before.outputs)} and are {', '.join(after.outputs)}."
        )
    for arg in after.kernel.args:
        old = before.kernel.arg_dict.get(arg.name)
        if old is None or isinstance(old, ValueArg) != isinstance(arg, ValueArg):
            problem = f"The argument {arg.name!r} is new."
        elif getattr(old, "shape", None) != getattr(arg, "shape", None):
            problem = f"The argument {arg.name!r} has another shape."
        elif old.dtype is not None and arg.dtype != old.dtype:
            problem = f"The argument {arg.name!r} has another type."
    if problem:
        raise Violation(problem, proven=False, kind="expression")


def require_runnable(before: Nest, after: Nest) -> None:
    """The conditions on the new nest alone: no new race, and bounds that are known in time."""
    _require_known_bounds(after)
    asserted = None
    for race in find_races(after):
        if asserted is None:
            # What an earlier step vouched for is not this step's doing.
            asserted = [(r.earlier.array, r.loop.iname) for r in find_races(before)]
        iname = race.loop.iname
        if not any(
            array == race.earlier.array
            and before.axis(old) == after.axis(iname)
            and (old == iname or iname not in before.tags)
            for array, old in asserted
        ):
            raise race_violation(after, race)


def _require_known_bounds(nest: Nest) -> None:
    @cache
    def is_unbounded(iname: str) -> bool:
        return regions.outer_bound(nest.values_of(iname), iname, upper=True) is None

    for statement in nest.statements:
        for name in nest.bound_variables(statement):
            writers = set(nest.writers(name))
            too_early = [
                loop.iname
                for loop in nest.paths[statement]
                if not writers.isdisjoint(loop.statements) and is_unbounded(loop.iname)
            ]
            too_early += [
                axis
                for axis in nest.private_axes[name]
                if axis in nest.tags and not tags.is_parallel(nest.tags[axis])
            ]
            if too_early:
                raise Violation(
                    f"The loop bound {name!r} of `{abbreviated(statement)}` is computed from data, "
                    f"and with {too_early[0]} in this place it is not known when it is needed.",
                    proven=False,
                )


def _require_same_values(pairing: Correspondence, *, probe: bool = True) -> None:
    before, after = pairing.old.nest, pairing.new.nest
    order = OrderCheck(pairing)
    same_writes: set[str] = set()
    reassociated: set[str] = set()
    swaps: dict[object, Swap] = {}
    for name in sorted(after.written):
        for swap in order.swaps(name):
            if swap.first.accumulates and swap.second.accumulates:
                reassociated |= {name, name_of(pairing.anchors[swap.first.statement].old.target)}
            if not swap.only_reassociates and name not in swaps:
                swaps[name] = swap
                if probe and swap.relation.n_basic_map() > _MANY_CASES:
                    _probe(pairing, swap)
        if name not in swaps and _has_the_same_writes(pairing, name):
            same_writes.add(name)
    # A split accumulation may have a total under another name, which must be read the same way.
    reassociated |= {
        name_of(new.target)
        for new, anchor in pairing.anchors.items()
        if new.accumulation and anchor.old.accumulation and anchor.old.writes in reassociated
    }
    for name in reassociated & after.arrays.keys():
        assume_any_order(after, name)

    values = ValueCheck(pairing, order, same_writes, reassociated)
    checks = [partial(_check_statement, pairing, values, s) for s in pairing.anchors]
    checks += [partial(values.check_output, n) for n in before.outputs if n not in same_writes]
    rewritten = None
    for one_check in checks:
        try:
            one_check()
        except Violation as violation:
            if violation.kind == "expression":
                # A test can settle that, but would hardly notice a wrong order elsewhere.
                rewritten = rewritten or violation
                continue
            array = violation.example and violation.example.array
            if array in swaps and (violation.kind == "updates" or not violation.proven):
                raise order.violation(swaps[array]) from None
            raise
    if rewritten:
        raise rewritten


def _probe(pairing: Correspondence, swap: Swap) -> None:
    """Look for a counterexample at the swap's smallest sizes, where the dataflow has few cases."""
    try:
        _require_same_values(pairing.at(Witness.of(swap.relation).sizes), probe=False)
    except Violation as violation:
        if violation.proven:
            raise


def _check_statement(pairing: Correspondence, values: ValueCheck, statement: Statement) -> None:
    """A value may change if no output depends on it."""
    try:
        values.check_statement(statement)
    except Violation as violation:
        is_exact = all(access.exact for access in pairing.new.accesses(statement))
        live = live_instances(pairing.old) if is_exact and violation.kind != "expression" else None
        old = pairing.anchors[statement].old
        if live is None or pairing.old.instances(old).is_subset(live[old]):
            raise
        values.check_statement(statement, only=live[old])
        if _reads_what_is_not_there(pairing.old.nest, pairing.new.nest):
            raise
        _require_in_bounds(pairing.old.nest, pairing.new.nest)


def _reads_what_is_not_there(before: Nest, after: Nest) -> bool:
    """Whether the new nest reads an unset temporary, or an output that calls need not supply."""
    unset = [name for name, variable in after.temporaries.items() if variable.initializer is None]
    unset += [name for name in before.outputs if not reads_initial_value(before, name)]
    return any(reads_initial_value(after, name) for name in unset)


def _has_the_same_writes(pairing: Correspondence, name: str) -> bool:
    before, after = pairing.old.nest, pairing.new.nest
    if name not in before.arrays or before.private_axes.get(name) != after.private_axes.get(name):
        return False
    for statement in after.users[name]:
        anchor = pairing.anchors.get(statement)
        if anchor is None and statement.writes != name and not after.private_axes.get(name):
            continue
        if anchor is None or (statement.writes == name) != (anchor.old.writes == name):
            return False
        if after.private_axes.get(name) and not pairing.uses_the_old_copy(statement, name):
            return False
    return all(
        pairing.is_one_to_one(old) and all(map(pairing.has_the_old_target, pairing.copies[old]))
        for old in before.writers(name)
    )


def _resized(before: Nest, after: Nest) -> bool:
    return any(
        name not in before.temporaries or before.temporaries[name].shape != temporary.shape
        for name, temporary in after.temporaries.items()
    )


def _require_in_bounds(before: Nest, after: Nest) -> None:
    already = regions.unite(sizes for _, sizes in out_of_bounds(before))
    for message, sizes in out_of_bounds(after):
        newly = sizes.intersect(after.assumptions).subtract(already)
        if not newly.is_empty():
            sample = Witness.of(regions.over(newly, []).identity())
            raise Violation(sample.opening + message, Counterexample(sample.sizes))
    for read in unguarded_reads(before, after):
        raise Violation(
            f"`{read}` was read only under a condition, and would be read without it.", proven=False
        )
