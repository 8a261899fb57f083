"""A kernel under revision, in which every instruction carries the regions that it runs over."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pymbolic.primitives as p
from constantdict import constantdict

from polyfuse.adapter import Assignment, LinearSubscript, Reduction
from polyfuse.adapter.domains import domains_of, with_sets
from polyfuse.adapter.tags import Iname
from polyfuse.errors import KernelError
from polyfuse.ir import regions
from polyfuse.ir.domains import DomainReader, build_domains
from polyfuse.ir.expressions import Expr, indices, map_references, rename_variables, rewrite
from polyfuse.ir.instructions import (
    Instruction,
    as_predicates,
    map_expressions,
    scopes_of,
    sorted_predicates,
)
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Loop, integer_arguments
from polyfuse.ir.reductions import OPERATIONS
from polyfuse.ir.regions import Region
from polyfuse.ir.rules import expand_rules, rules_that_mention
from polyfuse.ir.statements import Statement, split_conditions


@dataclass(frozen=True, eq=False)
class Item:
    """An instruction, with the region of its own loops and of each reduction's."""

    insn: Instruction
    regions: Mapping[frozenset[str], Region]

    @property
    def id(self) -> str:
        return self.insn.id

    @property
    def own_loops(self) -> frozenset[str]:
        return frozenset(self.insn.within_inames)

    @property
    def all_loops(self) -> frozenset[str]:
        return frozenset().union(*self.regions)

    @property
    def region(self) -> Region:
        return self.regions[self.own_loops]

    def copy(self, **fields: Any) -> Item:
        """With other fields of the instruction, in the same loops."""
        return Item(self.insn.copy(**fields), self.regions)

    def mapped(self, function: Callable[[Expr], Expr]) -> Item:
        return Item(map_expressions(self.insn, function), self.regions)

    def with_regions(self, function: Callable[[Region], Region]) -> Item:
        return Item(self.insn, {loops: function(each) for loops, each in self.regions.items()})

    def restricted(self, region: Region) -> Item:
        return self.with_regions(lambda own: own.intersect(region))

    def renamed(self, names: Mapping[str, str]) -> Item:
        """With other names for variables, in its expressions and in the bounds of its loops."""
        item = self.mapped(lambda expr: rename_variables(expr, names))
        return item.with_regions(lambda region: regions.rename(region, names))

    def inside(self, loops: Collection[str], region: Region) -> Item:
        """Repeated in more loops, which run over `region`."""
        scopes = {own.union(loops): each.intersect(region) for own, each in self.regions.items()}
        return Item(self.insn.copy(within_inames=self.own_loops.union(loops)), scopes)


def assignment(name: str, target: Expr, value: Expr, loops: Iterable[str], region: Region) -> Item:
    """An item for an assignment without reductions."""
    loops = frozenset(loops)
    insn = Assignment(target, value, id=name, within_inames=loops, within_inames_is_final=True)
    return Item(insn, {loops: region})


def as_item(statement: Statement) -> Item:
    item = assignment(
        statement.id, statement.target, statement.value, statement.loops, statement.region
    )
    return item.copy(predicates=as_predicates(statement.guards)) if statement.guards else item


class Draft:
    """Edit `items`, `loop_order`, `temporaries` and the rest freely, and then call `build`."""

    def __init__(self, kernel: Kernel) -> None:
        self.base, entry = kernel, kernel.entry
        self.loop_order = list(kernel.loop_order)
        self.args = list(entry.args)
        self.temporaries = dict(entry.temporary_variables)
        self.rules = dict(entry.substitutions)
        self.iname_tags = {name: iname.tags for name, iname in entry.inames.items()}
        self.fresh_name = entry.get_var_name_generator()
        self.fresh_id = entry.get_instruction_id_generator()
        domains = DomainReader(domains_of(entry))
        self._sizes = integer_arguments(entry)
        integers = self._sizes.union(kernel.loop_order)
        self.items = []
        for insn in entry.instructions:
            item = Item(insn, {s: domains.region(s) for s in scopes_of(insn, self.rules)})
            if insn.predicates:
                conditions = sorted_predicates(insn)
                holds, rest = split_conditions(conditions, regions.EVERYWHERE, integers)
                item = item.copy(predicates=as_predicates(rest)).restricted(holds)
            self.items.append(item)

    @property
    def data(self) -> set[str]:
        """The variables that are not sizes."""
        return {*self.temporaries, *(arg.name for arg in self.args)} - self._sizes

    def position(self, name: str) -> int:
        """Of the item with that id."""
        return [item.id for item in self.items].index(name)

    def update(self, function: Callable[[Item], Item], ids: Collection[str] | None = None) -> None:
        """Replace the items with these ids, or all."""
        self.items = [function(x) if ids is None or x.id in ids else x for x in self.items]

    def surround(self, loop: Loop, before: Sequence[Item], after: Sequence[Item] = ()) -> None:
        """Put items just before and after those in a loop of the base kernel."""
        first, last = (self.position(loop.statements[end].instruction) for end in (0, -1))
        self.items[first : last + 1] = [*before, *self.items[first : last + 1], *after]

    def redeclare(self, variable: Any) -> None:
        """Replace the argument or the temporary of that name."""
        if variable.name in self.temporaries:
            self.temporaries[variable.name] = variable
        self.args = [variable if arg.name == variable.name else arg for arg in self.args]

    def without_rules(self, item: Item) -> Item:
        return item.mapped(lambda expr: expand_rules(expr, self.rules))

    def without_rules_over(self, item: Item, inames: Collection[str]) -> Item:
        """The item with those rules expanded that would hide `inames` from a rewrite."""
        hiding = rules_that_mention(self.rules, inames)
        if not hiding:
            return item
        return item.mapped(lambda expr: expand_rules(expr, self.rules, hiding.__contains__))

    def build(self, items: Sequence[Item] | None = None) -> Kernel:
        """Other `items` than the draft's own give a form of the kernel that a proof needs."""
        items = self.items if items is None else items
        used = frozenset().union(*(item.all_loops for item in items))
        order = [iname for iname in self.loop_order if iname in used]
        scopes = [scope for item in items for scope in item.regions.items()]
        domains = build_domains(scopes, order)
        reader = DomainReader(domains)
        gone = set(self.base.loop_order) - used
        stale = rules_that_mention(self.rules, gone)
        entry = with_sets(
            self.base.entry,
            domains=domains,
            inames={name: Iname(name, self.iname_tags.get(name, frozenset())) for name in order},
            instructions=[self._guarded(item, reader) for item in items],
            args=self.args,
            temporary_variables=self.temporaries,
            substitutions=constantdict({n: r for n, r in self.rules.items() if n not in stale}),
            iname_slab_increments=constantdict(),
        )
        return self.base.with_entry(entry, order)

    def _guarded(self, item: Item, reader: DomainReader) -> Instruction:
        """The instruction, with conditions for what the domains can't say of its regions."""

        def excess(loops: frozenset[str], context: Region) -> list[Expr]:
            allowed = reader.region(loops).intersect(context)
            if allowed.is_subset(item.regions[loops]):
                return []
            return [regions.to_condition(item.regions[loops].gist(allowed))]

        def guard_reductions(expr: Expr, outer: frozenset[str]) -> Expr:
            def rule(node: Expr) -> Expr | None:
                if not isinstance(node, Reduction):
                    return None
                loops = outer.union(node.inames)
                body = guard_reductions(node.expr, loops)
                for condition in excess(loops, item.regions[outer]):
                    if str(node.operation) not in OPERATIONS:
                        raise KernelError(f"The domain of `{node}` must be convex.")
                    body = p.If(condition, body, OPERATIONS[str(node.operation)].neutral)
                return replace(node, expr=body)

            return rewrite(expr, rule)

        insn, own = item.insn, item.own_loops
        if any(excess(loops, item.region) for loops in item.regions if loops != own):
            insn = map_expressions(
                insn, lambda expr: guard_reductions(expand_rules(expr, self.rules), own)
            )
        predicates = as_predicates([*excess(own, regions.EVERYWHERE), *sorted_predicates(insn)])
        return insn.copy(predicates=predicates, depends_on=frozenset(), no_sync_with=frozenset())


def redirect(draft: Draft, name: str, access: Callable[[Sequence[Expr]], Expr]) -> None:
    """Replace each access to an array, in items and in rules, by a function of its index."""

    def redirected(node: Expr) -> Expr:
        if isinstance(node, LinearSubscript):
            raise KernelError(f"`{node}` needs an array without an offset or a special layout.")
        return access(indices(node))

    convert = partial(map_references, names=[name], function=redirected)
    draft.update(lambda item: item.mapped(convert))
    for key, each in draft.rules.items():
        if name not in each.arguments:
            draft.rules[key] = replace(each, expression=convert(each.expression))
