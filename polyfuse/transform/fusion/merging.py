"""Which loops of kernels that run in sequence can become one, and with what shift."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import pymbolic.primitives as p

from polyfuse.analysis.accesses import Access, Model, Relation
from polyfuse.analysis.checker.origins import Origin
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft
from polyfuse.ir.expressions import Expr, add, free_names, indices
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.listing import show
from polyfuse.ir.nest import Loop, Node, loops_in, statements_in
from polyfuse.ir.regions import IN, OUT
from polyfuse.ir.statements import Statement
from polyfuse.transform.core import proved
from polyfuse.transform.loops.remapping import Remapping, with_loops_gathered

_MAX_SHIFT = 64


@dataclass
class _Group:
    """Nodes that will be one loop, or a single statement."""

    nodes: list[Node] = field(default_factory=list)
    accesses: dict[str, list[Access]] = field(default_factory=dict)
    kernels: set[int] = field(default_factory=set)


class LoopMerger:
    """Plans from the outermost loops inwards. `notes` says why loops stayed apart."""

    def __init__(self, kernel: Kernel, source: Mapping[str, int], apart: Collection[str]) -> None:
        """`source` numbers the kernel of each instruction. The instructions in `apart` stay so."""
        self._kernel, self._source, self._apart = kernel, source, apart
        self._model = Model.of(kernel.nest)
        self._moves: dict[str, tuple[str, int]] = {}
        inames = [loop.iname for loop in loops_in(kernel.nest.body)]
        self._distributed = {iname for iname in set(inames) if inames.count(iname) > 1}
        self.notes: list[str] = []
        self._merge(kernel.nest.body, 0)

    def result(self) -> Kernel:
        if not self._moves:
            return self._kernel
        draft = Draft(self._kernel)
        origins: dict[str, Origin] = {}
        for position, item in enumerate(draft.items):
            moved = [iname for iname in sorted(item.all_loops) if iname in self._moves]
            values: dict[str, Expr] = {}
            item = draft.without_rules_over(item, moved)
            for iname in moved:
                into, shift = self._moves[iname]
                values[iname] = add(p.Variable(into), -shift)
                item = Remapping({iname: values[iname]}, [into]).item(item, (), draft.data)
            draft.items[position], origins[item.id] = item, Origin(item.id, values)
        return proved(self._kernel, with_loops_gathered(draft.build()), origins)

    def _merge(self, nodes: Sequence[Node], depth: int) -> None:
        groups: list[_Group] = []
        for node in nodes:
            statements = list(statements_in([node]))
            accesses = [access for s in statements for access in self._model.accesses(s)]
            kernel = self._source[statements[0].instruction]
            group = self._host(node, accesses, kernel, groups, depth)
            if group is None:
                groups.append(group := _Group())
            group.nodes.append(node)
            group.kernels.add(kernel)
            for access in accesses:
                group.accesses.setdefault(access.array, []).append(access)
        for group in groups:
            if len(group.nodes) > 1:
                body = [child for n in group.nodes if isinstance(n, Loop) for child in n.body]
                self._merge(body, depth + 1)

    def _can_move(self, node: Node) -> bool:
        return (
            isinstance(node, Loop)
            and node.iname not in self._distributed
            and not any(
                s.instruction in self._apart or s.barrier or self._kernel.nest.bound_variables(s)
                for s in node.statements
            )
        )

    def _host(
        self, loop: Node, accesses: list[Access], kernel: int, groups: list[_Group], depth: int
    ) -> _Group | None:
        """The nearest earlier loop, if this one can join it."""
        if not isinstance(loop, Loop) or not self._can_move(loop):
            return None
        tags = self._kernel.nest.tags
        for group in reversed(groups):
            head = group.nodes[0]
            pairs = list(_conflicting(group, accesses))
            if isinstance(head, Statement) or not self._can_move(head):
                # A reduction's start moves out of the way by itself.
                if not pairs or (isinstance(head, Statement) and head.part == "start"):
                    continue
                if any(self._can_move(g.nodes[0]) and g.kernels != {kernel} for g in groups):
                    self._explain(loop, None, pairs[0], "which must be complete first")
                return None
            if group.kernels == {kernel}:
                return None
            if tags[head.iname] != tags[loop.iname]:
                self.notes.append(f"{loop.iname} stays apart from {head.iname}: their tags differ.")
                return None
            shift = self._least_shift(loop, head, pairs, depth)
            if shift is None:
                return None
            self._moves[loop.iname] = (head.iname, shift)
            how = f", shifted by {shift}" if shift else ""
            self.notes.append(f"{loop.iname} joins {head.iname}{how}.")
            return group
        return None

    def _time(self, statement: Statement, depth: int) -> Relation:
        """From instances to the iterations of their loops up to that depth, once those move."""
        loops = statement.loops[: depth + 1]
        shifted = [add(p.Variable(i), self._moves.get(i, (i, 0))[1]) for i in loops]
        return self._model.function(statement, shifted)

    def _least_shift(
        self, loop: Loop, head: Loop, pairs: list[tuple[Access, Access]], depth: int
    ) -> int | None:
        needs = []
        for early, late in pairs:
            first, second = early.statement, late.statement
            relation = self._model.conflict(early, late).apply_domain(self._time(first, depth))
            relation = relation.apply_range(self._time(second, depth))
            relation = regions.in_one_iteration(relation, depth)
            if relation.is_empty():
                continue
            lead = relation.reverse().deltas().dim_max_val(depth)
            moves_together = any(
                first.loops[depth] in free_names(a) and second.loops[depth] in free_names(b)
                for a, b in zip(indices(early.node), indices(late.node))
            )
            if not lead.is_int() or lead.to_python() > (_MAX_SHIFT if moves_together else 0):
                is_affine = early.affine and late.affine
                reason = (
                    "in a far later iteration" if is_affine else "at an index that is not affine"
                )
                self._explain(loop, head, (early, late), reason)
                return None
            needs.append((lead.to_python(), early.is_write and not late.is_write))
        # Running early only pays if it brings a read up to its write.
        least = max((need for need, _ in needs), default=0)
        pays = least >= -_MAX_SHIFT and any(is_flow for _, is_flow in needs)
        if self._kernel.nest.tags[loop.iname] and needs and self._spreads(pairs, depth):
            self.notes.append(
                f"{loop.iname} stays apart from {head.iname}: it is tagged, and would race."
            )
            return None
        return least if least > 0 or pays else 0

    def _spreads(self, pairs: list[tuple[Access, Access]], depth: int) -> bool:
        """Whether a conflict links different iterations."""
        conflicts = (self._model.conflict(early, late) for early, late in pairs)
        return any(not c.is_subset(c.equate(IN, depth, OUT, depth)) for c in conflicts)

    def _explain(
        self, loop: Loop, head: Loop | None, pair: tuple[Access, Access], reason: str
    ) -> None:
        early, late = pair
        verbs = ["writes" if access.is_write else "reads" for access in pair]
        other = head.iname if head else "the loop before"
        actor = head.iname if head else "a statement between them"
        self.notes.append(
            f"{loop.iname} stays apart from {other}: it {verbs[1]} {show(late.node)}, and {actor} "
            f"{verbs[0]} {show(early.node)}{' ' if head else ', '}{reason}."
        )


def _conflicting(group: _Group, accesses: Sequence[Access]) -> Iterator[tuple[Access, Access]]:
    for late in accesses:
        for early in group.accesses.get(late.array, ()):
            if early.is_write or late.is_write:
                yield early, late
