"""A loopy kernel made from a nest's statements, for schedules that loopy can't express itself."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pymbolic.primitives as p
from constantdict import constantdict
from pytools import UniqueNameGenerator

from polyfuse.adapter import Assignment, BarrierInstruction, LinearSubscript
from polyfuse.adapter.domains import with_sets
from polyfuse.adapter.tags import Iname, parse_tag
from polyfuse.errors import KernelError
from polyfuse.ir import regions, tags
from polyfuse.ir.domains import DomainReader, Scope, build_domains, to_domain
from polyfuse.ir.expressions import (
    Expr,
    add,
    element,
    indices,
    is_integer,
    is_reference,
    map_operands,
    name_of,
    rewrite,
    substitute,
)
from polyfuse.ir.instructions import as_predicates
from polyfuse.ir.nest import Loop, Node, reach
from polyfuse.ir.parallel.barriers import with_barriers
from polyfuse.ir.parallel.hardware import axes_up_to_last, copies_along, software_loops
from polyfuse.ir.parallel.launches import LaunchStage, Relaunch
from polyfuse.ir.parallel.reductions import name_generator
from polyfuse.ir.parallel.sync_dependences import SyncDependences
from polyfuse.ir.regions import EVERYWHERE
from polyfuse.ir.statements import Statement
from polyfuse.ir.variables import with_shape
from polyfuse.loopy_io.capabilities import Allocation, in_local_memory, plain_tags
from polyfuse.loopy_io.literals import data_type, with_typed_literals


def spell_out(
    dependences: SyncDependences,
    parts: Sequence[LaunchStage | Relaunch],
    allocations: Mapping[str, Allocation],
) -> Any:
    builder = _Builder(dependences, allocations)
    builder.add_parts(parts, {})
    return builder.kernel()


def _plain_bound(expr: Expr) -> Expr:
    """An upper bound of an affine `expr` without min and max, for sizes that are not negative."""

    def rule(node: Expr) -> Expr | None:
        if is_integer(node):
            return max(node, 0)
        if isinstance(node, p.Max):
            return add(*map(_plain_bound, node.children))
        return _plain_bound(node.children[0]) if isinstance(node, p.Min) else None

    return rewrite(expr, rule)


def _is_a_tree(kernel: Any, domains: Sequence[Any]) -> bool:
    """Whether loopy finds the domain of each iname that another domain names above that one."""
    inames = [set(domain.get_var_names(regions.SET)) for domain in domains]
    every = set().union(*inames)
    bare = with_sets(
        kernel, domains=domains, instructions=[], inames=constantdict(), temporary_variables={}
    )
    return all(
        every.intersection(domain.get_var_names(regions.PARAM))
        <= set().union(*(inames[parent] for parent in parents))
        for domain, parents in zip(domains, bare.all_parents_per_domain())
    )


def _separate_domains(scopes: Sequence[Scope], inames: Collection[str]) -> list[Any]:
    """A domain for each iname that names no other. Conditions have to make up for it."""
    domains = []
    for iname in inames:
        others = [other for other in inames if other != iname]
        parts = [regions.without(region, others) for loops, region in scopes if iname in loops]
        domains += [to_domain(regions.hull(regions.unite(parts)), [iname])] if parts else []
    return domains


class _Builder:
    """Gives every loop, and every launch's axis, an iname of its own."""

    def __init__(self, dependences: SyncDependences, allocations: Mapping[str, Allocation]) -> None:
        self._dependences, self._nest = dependences, dependences.nest
        self._allocations = allocations
        self._fresh, self._fresh_id = name_generator(self._nest), UniqueNameGenerator()
        self._inames: dict[str, frozenset[Any]] = {}
        self._statements: list[Statement] = []
        self._fences: list[str] = []
        self._grids: list[Scope] = []

    def _iname(self, wanted: str, iname_tags: frozenset[Any]) -> str:
        is_free = wanted in self._nest.tags and wanted not in self._inames
        name = wanted if is_free else self._fresh(wanted)
        self._inames[name] = iname_tags
        return name

    def add_parts(self, parts: Iterable[LaunchStage | Relaunch], host: Mapping[str, str]) -> None:
        first = len(self._statements)
        for number, part in enumerate(parts):
            if number:
                self._add_barrier("global", tuple(host.values()))
            if isinstance(part, Relaunch):
                inner = {**host, part.loop.iname: self._iname(part.loop.iname, frozenset())}
                self.add_parts(part.body, inner)
            else:
                self._add_stage(part, host)
        if host:
            self._add_barrier("global", tuple(host.values()))
        self._settle_barriers(first, tuple(host.values()))

    def _add_stage(self, stage: LaunchStage, host: Mapping[str, str]) -> None:
        nest, ids = self._nest, {}
        for tag in axes_up_to_last(stage.axes):
            own = (self._dependences.axes[statement].get(tag) for statement in stage.statements)
            from_zero = (iname for iname in own if iname and nest.bound(iname, upper=False) == 0)
            ids[tag] = self._iname(next(from_zero, "axis"), frozenset([parse_tag(tag)]))
        # In loopy a barrier orders one kind of memory only.
        dependences = SyncDependences(nest, in_local_memory(self._allocations))
        in_global = dependences.between_items(stage.statements, stage.statements, host)
        self._fences = ["local", "global"] if in_global else ["local"]
        first = len(self._statements)
        self._add_nodes(with_barriers(stage.body, self._dependences, stage.host), ids, host)
        if ids:
            self._add_grid(self._statements[first:], ids, host)

    def _add_grid(
        self, inside: Sequence[Statement], ids: Mapping[str, str], host: Mapping[str, str]
    ) -> None:
        """Loopy wants a box of ids whose extents have no cases."""
        sizes, working = self._nest.sizes, [s for s in inside if not s.barrier]
        box = regions.hull(reach(working, sizes.union(host.values()))) if host else EVERYWHERE
        for tag, name in ids.items():
            values = reach(working, sizes | {name})
            span = regions.constant_range(values, name) if tags.is_local(tag) else None
            last = span[-1] if span else regions.outer_bound(values, name, upper=True)
            last = _plain_bound(last) if isinstance(last, p.Max) else last
            box = box.intersect(regions.between(0, p.Variable(name), add(last, 1)))
        self._grids.append((frozenset([*ids.values(), *host.values()]), box))

    def _add_nodes(
        self, nodes: Iterable[Node], ids: Mapping[str, str], names: Mapping[str, str]
    ) -> None:
        first = len(self._statements)
        for node in nodes:
            if isinstance(node, Loop):
                name = self._iname(node.iname, plain_tags(self._nest, node.iname))
                self._add_nodes(node.body, ids, {**names, node.iname: name})
            elif not node.barrier:
                self._statements.append(self._renamed(node, ids, names))
            elif any(map(tags.is_local, ids)):
                for memory in self._fences:
                    self._add_barrier("local", tuple(names.values()), memory)
        self._settle_barriers(first, tuple(names.values()))

    def _add_barrier(self, kind: str, loops: tuple[str, ...], memory: str = "global") -> None:
        self._statements.append(Statement("barrier", "", loops, None, None, memory, barrier=kind))

    def _settle_barriers(self, first: int, loops: tuple[str, ...]) -> None:
        """Let the new barriers run in every iteration in which a statement beside them does."""
        added = self._statements[first:]
        if all(statement.region is not None for statement in added):
            return
        inside = [statement for statement in added if not statement.barrier]
        bounds = {name for statement in inside for name in self._nest.bound_variables(statement)}
        bounds.difference_update(statement.writes for statement in inside)
        region = reach(inside, self._nest.sizes.union(loops, bounds))
        self._statements[first:] = [
            s if s.region is not None else replace(s, region=region) for s in added
        ]

    def _renamed(
        self, statement: Statement, ids: Mapping[str, str], names: Mapping[str, str]
    ) -> Statement:
        nest, own = self._nest, self._dependences.axes[statement]
        values = {iname: p.Variable(names[iname]) for iname in software_loops(nest, statement)}
        for tag, iname in own.items():
            values[iname] = add(p.Variable(ids[tag]), nest.bound(iname, upper=False))
        values = {iname: value for iname, value in values.items() if value != p.Variable(iname)}
        at_zero = (regions.compare(p.Variable(ids[tag]), "==", 0) for tag in ids if tag not in own)
        for name in nest.bound_variables(statement):
            if self._allocations[name].axes:
                raise KernelError(
                    f"Loopy can't run this schedule: {name!r} bounds a loop, and would have to "
                    "be an array. Keep it in the same loops as the loop that it bounds."
                )

        def convert(expr: Expr) -> Expr:
            expr = map_operands(expr, convert)
            allocation = self._allocations.get(name_of(expr)) if is_reference(expr) else None
            if allocation is None or not allocation.axes:
                return expr
            if isinstance(expr, LinearSubscript):
                raise KernelError(f"Loopy can't run this schedule: give `{expr}` plain indices.")
            copy = [nest.offset(own.get(axis, axis)) for axis in allocation.axes]
            return element(name_of(expr), [*copy, *indices(expr)])

        has_data = statement.reads and statement.part != "start"
        dtype = data_type(nest, statement.reads if has_data else [statement.writes or ""])
        parts = convert(statement.expressions)
        target, value, *guards = with_typed_literals(substitute(parts, values), dtype)
        return replace(
            statement,
            loops=(*ids.values(), *names.values()),
            region=regions.intersect([regions.substitute(statement.region, values), *at_zero]),
            target=target,
            value=value,
            guards=tuple(guards),
        )

    def kernel(self) -> Any:
        nest = self._nest
        scopes: list[Scope] = []
        for statement in self._statements:
            loops = frozenset(statement.loops)
            grids = [(axes, box) for axes, box in self._grids if axes <= loops]
            region = regions.intersect([statement.region, *(box for _, box in grids)])
            scopes += [*grids, (loops, region)]
        domains = build_domains(scopes, list(self._inames))
        if not _is_a_tree(nest.kernel, domains):
            domains = _separate_domains(scopes, self._inames)
        reader = DomainReader(domains)
        used = {iname for statement in self._statements for iname in statement.loops}
        inames = {name: Iname(name, given) for name, given in self._inames.items() if name in used}
        temporaries = {}
        for name, temporary in nest.temporaries.items():
            allocation = self._allocations[name]
            if allocation.axes:
                copies = (copies_along(nest, name, axis) for axis in allocation.axes)
                temporary = with_shape(temporary, (*copies, *temporary.shape), "C")
            temporaries[name] = temporary.copy(address_space=allocation.space)
        kernel = with_sets(
            nest.kernel,
            domains=domains,
            inames=constantdict(inames),
            instructions=[self._instruction(s, reader) for s in self._statements],
            temporary_variables=temporaries,
            substitutions=constantdict(),
            iname_slab_increments=constantdict(),
            # The id 0 guards make writes look like races to loopy.
            silenced_warnings=frozenset([*nest.kernel.silenced_warnings, "write_race*"]),
        )
        nestings = (
            tuple(i for i in s.loops if not tags.is_hardware(tags.tag_name(kernel, i)))
            for s in self._statements
        )
        return kernel.copy(loop_priority=frozenset(loops for loops in nestings if len(loops) > 1))

    def _instruction(self, statement: Statement, reader: DomainReader) -> Any:
        common = {
            "id": self._fresh_id(statement.id.replace(".", "_")),
            "within_inames": frozenset(statement.loops),
            "within_inames_is_final": True,
        }
        if statement.barrier:
            return BarrierInstruction(
                synchronization_kind=statement.barrier, mem_kind=statement.value, **common
            )
        allowed, conditions = reader.region(statement.loops), list(statement.guards)
        if not allowed.is_subset(statement.region):
            conditions.insert(0, regions.to_condition(statement.region.gist(allowed)))
        predicates = set(as_predicates(conditions))
        static = self._nest.static_region(statement)
        if (statement.guards or static is not statement.region) and not allowed.is_subset(static):
            # Loopy's bounds check passes over a condition that is not affine as a whole.
            predicates.add(regions.to_condition(static.gist(allowed)))
        original = self._nest.kernel.id_to_insn[statement.instruction]
        is_whole = statement.id == original.id
        return Assignment(
            statement.target,
            statement.value,
            predicates=frozenset(predicates),
            atomicity=original.atomicity if is_whole else (),
            tags=original.tags,
            **common,
        )
