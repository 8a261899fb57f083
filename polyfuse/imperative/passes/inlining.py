"""Fusion: a temporary is computed where it is read, unless its operands have changed by then."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any

from polyfuse.imperative.ir.blocks import all_blocks, walk
from polyfuse.imperative.ir.buffers import Buffer, Input, Reshaped, may_alias, origins
from polyfuse.imperative.ir.expressions import (
    Expr,
    Load,
    Reduce,
    TypedExpr,
    Var,
    loads_of,
    rewrite,
    substitute,
    totals_in,
    variables_of,
)
from polyfuse.imperative.ir.expressions import walk as walk_expression
from polyfuse.imperative.ir.statements import (
    Allocate,
    ArrayStore,
    Assignment,
    Block,
    EndlessLoop,
    Handover,
    Let,
    Line,
    StructuredStatement,
)
from polyfuse.imperative.passes.dependences import DependenceTest, reads, write
from polyfuse.imperative.passes.work import cost_of
from polyfuse.imperative.values.builder import Unsupported

_LONGEST_EXPRESSION = 20_000
_DEEPEST_EXPRESSION = 40
"""Expressions are walked by recursion, here and in the C compiler."""
_MOST_REPEATED = 12
"""So many operations cost about as much as storing an element and loading it again."""


class Timeline:
    """The statements in the order of the text, with the loops around each."""

    def __init__(self, body: Block) -> None:
        self.statements: list[StructuredStatement] = []
        self.loops: dict[StructuredStatement, tuple[EndlessLoop, ...]] = {}
        self.position: dict[StructuredStatement, int] = {}
        self._end: dict[StructuredStatement, int] = {}
        self._add(body, ())

    def _add(self, block: Block, loops: tuple[EndlessLoop, ...]) -> None:
        for statement in block:
            self.loops[statement], self.position[statement] = loops, len(self.statements)
            self.statements.append(statement)
            for inner in statement.blocks:
                self._add(
                    inner, (*loops, statement) if isinstance(statement, EndlessLoop) else loops
                )
            self._end[statement] = len(self.statements)

    def between(
        self, first: StructuredStatement, last: StructuredStatement
    ) -> list[StructuredStatement]:
        """All that may run after the one and before the other."""
        entered = [loop for loop in self.loops[last] if loop not in self.loops[first]]
        stop = self._end[entered[0]] if entered else self.position[last]
        return self.statements[self.position[first] + 1 : stop]


def is_too_large(*exprs: Expr) -> bool:
    is_deep = any(isinstance(x, TypedExpr) and x.depth > _DEEPEST_EXPRESSION for x in exprs)
    return is_deep or sum(len(repr(each)) for each in exprs) > _LONGEST_EXPRESSION


def inline_temporaries(
    body: Block, dependences: DependenceTest, outside: frozenset[Var | Buffer] = frozenset()
) -> None:
    """Those that are read once go first, which may leave others with one reader.

    If the body is only a part of a segment, `outside` is what the rest uses too.
    """
    while any(_Inliner(body, dependences, outside).run(repeats) for repeats in (False, True)):
        pass


class _Inliner:
    def __init__(self, body: Block, dependences: DependenceTest, outside: frozenset[Any]) -> None:
        self._body, self._dependences, self._timeline = body, dependences, Timeline(body)
        self._readers: dict[Any, dict[StructuredStatement, None]] = defaultdict(dict)
        self._writers: dict[Buffer, list[StructuredStatement]] = defaultdict(list)
        self._pinned = set(outside)
        """They are needed under their own names."""
        self._gone: set[StructuredStatement] = set()
        for statement in self._timeline.statements:
            self._note(statement)
            if target := statement.target:
                self._writers[target.buffer].append(statement)
            for buffer in statement.buffers:
                self._pinned.update([buffer.root] * isinstance(buffer, Reshaped))
                self._pinned.update(buffer.variables)
            for window in statement.windows:
                self._pinned.update([window.first.buffer.root], variables_of(*window.expressions))

    def _note(self, statement: StructuredStatement) -> None:
        for each in (*variables_of(*statement.expressions), *(x.buffer for x in statement.loads)):
            self._readers[each][statement] = None

    def run(self, may_repeat: bool) -> bool:
        allocations = {x.buffer: x for x in self._timeline.statements if isinstance(x, Allocate)}
        for statement in self._timeline.statements:
            allocation = allocations.get(statement.target.buffer) if statement.target else None
            if isinstance(statement, Let):
                self._inline_scalar(statement)
            elif allocation and isinstance(statement, ArrayStore):
                is_inlined = self._inline_array(statement, allocation, may_repeat)
                self._gone.update([allocation] * is_inlined)
        for block in all_blocks(self._body):
            block[:] = [each for each in block if each not in self._gone]
        return bool(self._gone)

    def _readers_of(self, name: Var | Buffer) -> list[StructuredStatement]:
        return [each for each in self._readers[name] if each not in self._gone]

    def _inline_scalar(self, let: Let) -> None:
        variable, loops = let.variable, self._timeline.loops
        if variable in self._pinned or len(readers := self._readers_of(variable)) != 1:
            return
        (reader,) = readers
        nodes = list(walk_expression(*reader.expressions, reader.target or 0))
        is_inside = any(variable in x.variables for x in nodes if isinstance(x, Load | Reduce))
        is_plain = isinstance(reader, Assignment) and not getattr(reader, "axes", ())
        if is_plain and not is_inside and loops[reader] == loops[let]:
            self._replace(let, readers, lambda x: let.value if x is variable else None)

    def _inline_array(self, store: ArrayStore, allocation: Allocate, may_repeat: bool) -> bool:
        buffer, indices = store.element.buffer, store.element.operands
        counters = {axis.counter: axis.extent for axis in store.axes}
        is_whole = [counters.get(i, 1 if i == 0 else None) for i in indices] == list(buffer.shape)  # type: ignore[call-overload]
        if buffer in self._pinned:
            return _keep(buffer, "it is returned, reshaped, or kept for a later iteration")
        if self._writers[buffer] != [store] or not is_whole:
            return _keep(buffer, "it is written in parts, or more than once")
        readers, timeline = self._readers_of(buffer), self._timeline
        is_repeated = len(set(indices) - {0}) < len(counters) or len(counters) < sum(
            i != 0 for i in indices
        )
        if (
            is_repeated
            or timeline.loops[allocation] != timeline.loops[store]
            or store.facts[: len(allocation.facts)] != allocation.facts
        ):
            return False
        if not readers or any(timeline.position[x] <= timeline.position[store] for x in readers):
            return False
        if not self._pays(store, readers, may_repeat):
            return _keep(buffer, "computing it again for each use would cost more")

        def rule(node: TypedExpr) -> Expr | None:
            if not isinstance(node, Load) or node.buffer is not buffer:
                return None
            at = (rewrite(index, rule) for index in node.operands)
            return substitute(
                store.value, {i: x for i, x in zip(indices, at) if isinstance(i, Var)}
            )

        is_inlined = self._replace(store, readers, rule)
        return is_inlined or _keep(buffer, "its operands may be overwritten before it is read")

    def _pays(
        self, store: ArrayStore, readers: Sequence[StructuredStatement], may_repeat: bool
    ) -> bool:
        buffer, loops, cost = store.element.buffer, self._timeline.loops, cost_of(store.value)
        has_total = bool(totals_in(store.value))
        around = loops[store]
        if any(loops[each][: len(around)] != around for each in readers):
            return False
        uses = [pair for each in readers for pair in _uses(each, buffer)]
        if any(loops[each] != around for each in readers):
            # A loop may be serial, so only what is nearly free goes into it, and only once.
            is_once = (len(uses) == 1 or cost == 0) and all(
                {getattr(x, "counter", None) for x in loops[each][len(around) :]} | axes
                <= load.variables
                for each in readers
                for load, axes in _uses(each, buffer)
            )
            return cost <= 1 and not has_total and (is_once or not loads_of(store.value))
        if any(
            not counters <= load.variables or loads_of(*load.operands) for load, counters in uses
        ):
            return not has_total and cost == 0
        if len(uses) == 1:
            return not has_total or not _is_summed(readers[0], uses[0][0])
        return may_repeat and not has_total and cost * (len(uses) - 1) <= _MOST_REPEATED

    def _replace(
        self, source: Let | ArrayStore, readers: Sequence[StructuredStatement], rule: Any
    ) -> bool:
        changed = list(map(copy, readers))
        for reader, new in zip(readers, changed):
            new.change(lambda expr: rewrite(expr, rule))
            if is_too_large(*new.expressions) or self._is_spoilt(source, reader, new):
                return False
        for reader, new in zip(readers, changed):
            vars(reader).update(vars(new))
            self._note(reader)
        self._gone.add(source)
        return True

    def _is_spoilt(
        self, source: Let | ArrayStore, reader: StructuredStatement, new: StructuredStatement
    ) -> bool:
        buffers = {load.buffer for load in source.loads}
        may_meet = self._dependences.may_meet
        for statement in self._timeline.between(source, reader):
            target = None if statement in self._gone else statement.target
            is_near = target and any(may_alias(target.buffer, each) for each in buffers)
            if is_near and any(may_meet(write(statement), each) for each in reads(source)):
                return True
        if not isinstance(new, ArrayStore) or not new.axes:
            return False
        if not any(may_alias(new.element.buffer, each) for each in buffers):
            return False
        own = write(new)
        return any(x.element != new.element and may_meet(own, x) for x in reads(new))


def _keep(buffer: Buffer, reason: str) -> bool:
    buffer.why_stored = reason
    return False


def _uses(reader: StructuredStatement, buffer: Buffer) -> Iterator[tuple[Load, frozenset[Var]]]:
    """Each load of the buffer, with the counters of the axes that it is evaluated along."""
    outer = frozenset(reader.assigned if isinstance(reader, ArrayStore) else ())
    pending, seen = [(each, outer) for each in reader.expressions], set()
    while pending:
        node, counters = pending.pop()
        if isinstance(node, TypedExpr) and node.loads and (node, counters) not in seen:
            seen.add((node, counters))
            if isinstance(node, Load) and node.buffer is buffer:
                yield node, counters
            if isinstance(node, Reduce):
                counters = counters | {axis.counter for axis in node.axes}
            pending += ((each, counters) for each in node.operands)


def _is_summed(reader: StructuredStatement, load: Load) -> bool:
    """A reduction inside another would have to keep the outer one's order of loops."""
    return any(load in total.loads for total in totals_in(*reader.expressions))


def require_unshared(body: Block, maybe_views: Sequence[tuple[Buffer, Buffer, Line]]) -> None:
    """Where NumPy might have made a view, the copy must be as good as one."""
    timeline = Timeline(body)
    windows = (x for each in walk(body) if isinstance(each, Handover) for x in each.windows)
    handed = {origin for window in windows for origin in origins(window.first.buffer)}
    for duplicate, source, line in maybe_views:
        users = [x for x in timeline.statements if any(duplicate in origins(b) for b in x.buffers)]
        if not users:
            continue
        first, *others = users
        is_written = any(x.target and duplicate in origins(x.target.buffer) for x in others)
        later = (x for each in others for x in timeline.between(first, each))
        is_seen = any(isinstance(each, Input) or each in handed for each in origins(source))
        is_written |= duplicate in handed and is_seen
        if is_written or any(x.target and may_alias(x.target.buffer, source) for x in later):
            error = Unsupported("NumPy may make a view here or a copy, and it matters which")
            error.line = line
            raise error
