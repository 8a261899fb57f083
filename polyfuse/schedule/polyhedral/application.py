"""From a nest to its dependences, and from a finished schedule back to checked steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

import islpy as isl
import pymbolic.primitives as p
from pytools import UniqueNameGenerator

from polyfuse.ir import regions
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import loops_in
from polyfuse.ir.regions import IN, OUT, Region
from polyfuse.ir.statements import Statement
from polyfuse.schedule import directives
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.polyhedral.dependences import Dependences
from polyfuse.schedule.polyhedral.partial_schedule import (
    LOOP_NUMBER,
    DependenceGraph,
    InstanceSet,
    entered,
)
from polyfuse.schedule.rule import Declined
from polyfuse.transform import privatize_temporaries_with_inames
from polyfuse.transform.loops.rescheduling import reschedule, separate_temporaries
from polyfuse.transform.memory.live_ranges import with_separate_live_ranges

_MOST_STATEMENTS = 64


def prepared(kernel: Kernel, nest: LoopNest) -> tuple[Kernel, DependenceGraph]:
    """The kernel with an instruction for each statement of the nest, and the nest's graph."""
    loops = [loop.iname for loop in loops_in(kernel.nest.body) if loop.iname in nest.inames]
    if nest.has_data_dependent_bounds:
        raise Declined("its loop bounds depend on data")
    if any(statement.barrier or statement.atomic for statement in nest.statements):
        raise Declined("it has barriers or atomic updates")
    if len(loops) > len(nest.inames):
        raise Declined("one of its loops is distributed already")
    if len(nest.statements) > _MOST_STATEMENTS:
        raise Declined(f"it has more than {_MOST_STATEMENTS} statements")
    kernel = directives.realized(kernel, nest)
    if with_separate_live_ranges(kernel, nest.inames) is not kernel:
        kernel = separate_temporaries(kernel, list(nest.inames))
    return kernel, DependenceGraph(Dependences(kernel.nest, nest.found_in(kernel)))


def applied(kernel: Kernel, graph: DependenceGraph, subsets: Sequence[InstanceSet]) -> Kernel:
    """The kernel under the schedule, with the temporaries expanded that it needs in many copies."""
    expansions: dict[tuple[str, ...], list[str]] = {}
    for name, private in graph.dependences.private.items():
        users = [u for u in subsets if u.block.touches(name)]
        if inames := _interleaved(users, private, kernel.nest.sizes):
            expansions.setdefault(inames, []).append(name)
    for inames, temporaries in expansions.items():
        kernel = privatize_temporaries_with_inames(kernel, list(inames), temporaries)
    placed = [
        (s, _with_short_loops(graph, subset, s))
        for subset in subsets
        for s in subset.block.statements
    ]
    old = {iname for statement, _ in placed for iname in statement.loops}
    fresh_name = UniqueNameGenerator(kernel.entry.all_variable_names() - old)
    loops = dict(loop for _, subset in placed for loop in subset.loops)
    names = {loop: fresh_name(loop.partition(LOOP_NUMBER)[0]) for loop in loops}
    schedule = [(statement.id, _as_text(subset, names)) for statement, subset in placed]
    tags = {names[loop]: tag for loop, tag in loops.items() if tag}
    before = [(s.id, s.loops) for block in graph.dependences.blocks for s in block.statements]
    after = [(s.id, tuple(names[loop] for loop, _ in subset.loops)) for s, subset in placed]
    return kernel if before == after and not tags else reschedule(kernel, schedule, tags)


def _with_short_loops(
    graph: DependenceGraph, subset: InstanceSet, statement: Statement
) -> InstanceSet:
    """A statement of the subset alone, inside the short loops that it has of its own."""
    short = statement.loops[len(subset.block.loops) :]
    if not short:
        return subset
    instances = graph.dependences.model.instances(statement)
    block = replace(subset.block, loops=statement.loops, instances=instances)
    own = regions.over(regions.from_domain(subset.instances), statement.loops)
    group = [replace(subset, block=block, instances=own.intersect(instances), bases={})]
    for iname in short:
        # The statements of one subset share these loops, and no other subset does.
        group = entered(group, [p.Variable(iname)], f"{iname}{LOOP_NUMBER}{id(subset)}", "unr")
    return group[0]


def _interleaved(
    users: Sequence[InstanceSet], private: tuple[str, ...], sizes: frozenset[str]
) -> tuple[str, ...]:
    """The private loops of a temporary whose iterations now overlap in their use of it."""
    if len({user.block for user in users}) == 1 and len(private) >= len(users[0].block.loops):
        return ()
    needed = {
        i for part in _sharing_values(users, sizes) for i in _overlapping(part, private, sizes)
    }
    return tuple(iname for iname in private if iname in needed)


def _sharing_values(users: Sequence[InstanceSet], sizes: frozenset[str]) -> list[list[InstanceSet]]:
    """The users in each of the versions that a schedule has for different sizes."""
    versions: list[tuple[Region, list[InstanceSet]]] = []
    for user in users:
        where = regions.only(regions.from_domain(user.instances), sizes)
        met = [version for version in versions if not version[0].is_disjoint(where)]
        versions = [version for version in versions if not any(version is m for m in met)]
        members = [*(member for _, others in met for member in others), user]
        versions.append((regions.unite([where, *(region for region, _ in met)]), members))
    return [members for _, members in versions]


def _overlapping(
    users: Sequence[InstanceSet], private: tuple[str, ...], sizes: frozenset[str]
) -> list[str]:
    levels = takewhile(lambda level: len(set(level)) == 1, zip(*(user.loops for user in users)))
    shared = [level[0][0] for level in levels]
    wanted = sizes.union(shared, private)
    reach = regions.unite(regions.only(regions.from_domain(u.instances), wanted) for u in users)

    def determines(known: Sequence[str], name: str) -> bool:
        return regions.over(regions.only(reach, sizes.union(known, [name])), [name]).is_singleton()

    # A value stays within one iteration of these loops.
    around = list(takewhile(lambda name: determines(private, name), shared))
    return [iname for iname in private if not determines(around, iname)]


def _as_text(subset: InstanceSet, final_names: Mapping[str, str]) -> str:
    names, old = [name for name, _ in subset.loops], subset.block.loops
    graph: Region = regions.from_domain(subset.instances)
    relation = isl.Map.from_range(regions.over(graph, [*old, *names]))
    relation = relation.move_dims(IN, 0, OUT, 0, len(old)).detect_equalities()
    relation = relation.gist_domain(subset.block.instances).drop_unused_params()
    for position, name in enumerate(names):
        relation = relation.set_dim_name(OUT, position, final_names[name])
    return "{" + str(relation).partition("{")[2]
