"""Loops become axes of array statements, whose order is then free to follow the memory."""

from __future__ import annotations

from collections import Counter
from functools import partial

from polyfuse.imperative.ir.blocks import all_blocks, consists_of, splice, walk
from polyfuse.imperative.ir.buffers import Buffer, Numbering
from polyfuse.imperative.ir.expressions import (
    INDEX,
    TRUE,
    Axis,
    Expr,
    Load,
    Reduce,
    Var,
    apply,
    compare,
    interval_of,
    neutral,
    substitute,
    totals_in,
    value_of,
    variables_of,
)
from polyfuse.imperative.ir.statements import (
    Accumulate,
    Allocate,
    ArrayStore,
    Block,
    Check,
    For,
    If,
    Let,
    Move,
    StructuredStatement,
)
from polyfuse.imperative.passes.accumulators import as_update, scatter_targets
from polyfuse.imperative.passes.dependences import (
    DependenceTest,
    names_crossing,
    reads,
    used_by,
    write,
)
from polyfuse.imperative.passes.inlining import inline_temporaries, is_too_large
from polyfuse.imperative.passes.strides import innermost_cost
from polyfuse.imperative.passes.work import cost_of_block

_MOST_REPEATED = 12
"""The operations of a scalar that may be computed again for each element of an array."""


def raise_loops(body: Block, dependences: DependenceTest, numbers: Numbering) -> None:
    """Those that stay loops learn whether they are independent."""
    if _Raiser(body, dependences, numbers).visit(body):
        inline_temporaries(body, dependences)
    _propagate_constants(body)


def _propagate_constants(body: Block) -> None:
    setters = Counter(name for each in walk(body) for name in each.assigned)
    lets = (x for x in walk(body) if isinstance(x, Let) and setters[x.variable] == 1)
    values = {let.variable: let.value for let in lets if isinstance(let.value, int)}
    for statement in walk(body) if values else ():
        statement.change(partial(substitute, values=values))
    for block in all_blocks(body):
        block[:] = [x for x in block if not (isinstance(x, Check) and x.condition == TRUE)]


class _Raiser:
    def __init__(self, body: Block, dependences: DependenceTest, numbers: Numbering) -> None:
        self._dependences, self._numbers = dependences, numbers
        # Neither changes as loops are raised, except for the names that go.
        self._crossing = names_crossing(body)
        self._setters = Counter(x for each in walk(body) for x in each.assigned)

    def visit(self, block: Block, is_nested: bool = False) -> bool:
        """Returns whether it has raised a loop."""
        has_changed = False
        for statement in list(block):
            is_loop = isinstance(statement, For)
            is_new = [self.visit(inner, is_nested or is_loop) for inner in statement.blocks]
            has_changed |= any(is_new)
            if isinstance(statement, For):
                outside = self._crossing[statement]
                if any(is_new):
                    inline_temporaries([statement], self._dependences, outside)
                self._note_independence(statement, outside)
                if (raised := self._raised(statement, outside, is_nested)) is not None:
                    splice(block, statement, raised)
                    has_changed = True
        if has_changed:
            self._fold_totals(block)
        return has_changed

    def _note_independence(self, loop: For, outside: frozenset[Var | Buffer]) -> None:
        loop.is_independent = self._dependences.is_independent(loop, outside)
        if not loop.is_independent and (found := scatter_targets(loop)):
            loop.scattered = found if self._dependences.is_independent(loop, outside, found) else ()

    def _fold_totals(self, block: Block) -> None:
        """`s = 0` and then one `s += sum(...)` is a value like any other."""
        for move in [each for each in block if isinstance(each, Move)]:
            for total, start in list(move.values.items()):
                if value_of(start) is None or self._setters[total] != 2:
                    continue
                later = block[block.index(move) + 1 :]
                update = next((x for x in later if total in used_by(list(walk([x])))), None)
                if isinstance(update, Accumulate) and update.total is total:
                    value = update.term
                    if start != neutral(update.name, total.dtype):
                        value = apply(update.name, total.dtype, start, value)
                    splice(block, update, [Let(total, value, line=update.line, facts=update.facts)])
                    del move.values[total]
            if not move.values and not move.pointers:
                block.remove(move)

    def _raised(self, loop: For, outside: frozenset[Var | Buffer], is_nested: bool) -> Block | None:
        body = loop.body
        if not body or not consists_of(body, Let | ArrayStore | Accumulate):
            return None
        own = {loop.counter, *(each.variable for each in body if isinstance(each, Let))}
        extents = variables_of(*(axis.extent for each in body for axis in each.all_axes))
        layouts = {x for each in body for buffer in each.buffers for x in buffer.variables}
        if not own.isdisjoint(extents | layouts | outside):
            return None
        if not loop.is_independent:
            return self._as_reduction(loop)
        are_totals = is_nested and consists_of(body, Accumulate)
        return self._distributed(loop) if are_totals or _gains_from_distribution(loop) else None

    def _axis(self, loop: For) -> tuple[Axis, dict[Var, Expr]]:
        low, high = loop.counter.interval
        counter = self._numbers.counter(loop.counter.stem, high - low)
        return Axis(counter, loop.trips), {loop.counter: loop.start + counter}

    def _as_reduction(self, loop: For) -> Block | None:
        """`c[i] += f(k)` in a loop over k."""
        *lets, store = loop.body
        if not isinstance(store, ArrayStore) or not consists_of(lets, Let):
            return None
        if store.axes and cost_of_block(lets) > _MOST_REPEATED:
            return None
        axis, values = self._axis(loop)
        for let in lets:
            assert isinstance(let, Let)
            values[let.variable] = substitute(let.value, values)
            if is_too_large(values[let.variable]):
                return None
        element, update = store.element, as_update(substitute(store.value, values), store.element)
        if update is None or not element.variables.isdisjoint(values) or totals_in(update[1]):
            return None
        total = Reduce(update[0], [axis], update[1])
        result = ArrayStore(
            element, total, store.axes, line=store.line, facts=_facts(store, values)
        )
        if any(self._dependences.may_meet(write(result), each) for each in reads(result)):
            return None
        result.value = apply(update[0], element.dtype, element, total)
        # Its indices were proved to be in range only where the loop runs.
        runs = compare("greater", loop.stop, loop.start)
        return [result if runs == TRUE else If(runs, [result], line=loop.line, facts=loop.facts)]

    def _distributed(self, loop: For) -> Block:
        result: Block = []
        arrays: dict[Var, Buffer] = {}
        for statement in loop.body:
            axis, values = self._axis(loop)
            values |= {name: Load(buffer, [axis.counter]) for name, buffer in arrays.items()}
            place = {"line": statement.line, "facts": loop.facts}
            facts = _facts(statement, {loop.counter: values[loop.counter]})
            statement.change(lambda expr, values=values: substitute(expr, values))  # type: ignore[misc]
            if isinstance(statement, Accumulate):
                statement.term, statement.facts = _summed(statement, axis), loop.facts
            elif isinstance(statement, Let):
                name = statement.variable
                buffer = self._numbers.buffer(name.stem, name.dtype, axis.extent)
                result.append(Allocate(arrays.setdefault(name, buffer), **place))  # type: ignore[arg-type]
                element = Load(buffer, [axis.counter])
                statement = ArrayStore(element, statement.value, [axis], **place)  # type: ignore[arg-type]
                statement.facts = facts
            else:
                assert isinstance(statement, ArrayStore)
                statement.axes, statement.facts = [axis, *statement.axes], facts
            result.append(statement)
        return result


def _facts(statement: StructuredStatement, values: dict[Var, Expr]) -> tuple[Expr, ...]:
    plain = {
        name: value
        for name, value in values.items()
        if name.dtype == INDEX and not getattr(value, "loads", ())
    }
    return tuple(substitute(fact, plain) for fact in statement.facts)


def _summed(update: Accumulate, axis: Axis) -> Expr:
    term = update.term
    if update.name == "maximum" and isinstance(term, int) and interval_of(axis.extent)[0] > 0:
        # The tag of a total's type is then known, and with it whether a division can raise.
        return term
    if isinstance(term, Reduce) and term.name == update.name:
        return Reduce(term.name, [axis, *term.axes], term.term)
    return Reduce(update.name, [axis], term)


def _gains_from_distribution(loop: For) -> bool:
    """A lone statement loses nothing. Several lose their order, so each deep one must gain."""
    depth = max(len(each.all_axes) for each in loop.body)
    if len(loop.body) == 1 and not depth:
        return True
    own = Axis(loop.counter, loop.trips)

    def gains(statement: StructuredStatement) -> bool:
        elements = statement.elements
        best = min(innermost_cost(axis, elements) for axis in statement.all_axes)
        return innermost_cost(own, elements)[0] < best[0]

    return depth > 0 and all(gains(each) for each in loop.body if len(each.all_axes) == depth)
