"""Finding the scalars that a loop only adds to, so that their terms may be taken in any order."""

from __future__ import annotations

from polyfuse.imperative.ir.blocks import all_blocks, targets_in, walk
from polyfuse.imperative.ir.buffers import Buffer, may_alias
from polyfuse.imperative.ir.expressions import (
    Apply,
    Expr,
    Var,
    apply,
    loads_of,
    value_of,
    variables_of,
)
from polyfuse.imperative.ir.statements import (
    Accumulate,
    ArrayStore,
    Block,
    Exit,
    For,
    If,
    Jump,
    Label,
    Let,
    Move,
    StructuredStatement,
)
from polyfuse.imperative.passes.dependences import names_crossing, private_to

_ASSOCIATIVE = ("add", "multiply", "maximum", "minimum", "bitwise_or", "bitwise_and", "bitwise_xor")


def as_update(value: Expr, total: Expr) -> tuple[str, Expr] | None:
    """The ufunc and the term, if the value combines the total with one."""
    if not isinstance(value, Apply) or value.name not in (*_ASSOCIATIVE, "subtract"):
        return None
    (a, b), name = value.operands, value.name
    if name == "subtract":
        name, b = "add", apply("negative", value.dtype, b)
    for own, other in ((a, b), (b, a)):
        if own == total:
            return name, other
        if (inner := as_update(own, total)) and inner[0] == name:
            return name, apply(name, value.dtype, inner[1], other)
    return None


def scatter_targets(loop: For) -> list[Buffer]:
    """The arrays that the loop only adds to, somewhere at indices that come from data."""
    inside, own = list(walk(loop.body)), private_to(loop)
    data = {x for each in inside if isinstance(each, Let | Move) for x in each.assigned}
    targets = targets_in(loop.body)
    indirect = (x for x in targets if loads_of(*x.operands) or not data.isdisjoint(x.variables))

    def only_adds(statement: StructuredStatement, buffer: Buffer) -> bool:
        if not any(may_alias(buffer, each) for each in statement.buffers):
            return True
        if not isinstance(statement, ArrayStore) or statement.element.buffer is not buffer:
            return False
        name, term = as_update(statement.value, statement.element) or ("", 0)
        others = loads_of(term, *statement.element.operands)
        return name == "add" and not any(may_alias(buffer, each.buffer) for each in others)

    found = dict.fromkeys(each.buffer for each in indirect if each.buffer.root not in own)
    return [x for x in found if x.is_dense and all(only_adds(each, x) for each in inside)]


def find_accumulators(body: Block) -> None:
    crossing = names_crossing(body)
    for loop in (each for each in walk(body) if isinstance(each, For)):
        last = loop.body[-1] if loop.body else None
        for total in list(last.values) if isinstance(last, Move) else ():
            web = _Web(loop, total)
            if web.is_a_total() and web.members.isdisjoint(crossing[loop] - {total}):
                web.coalesce()


def is_total(loop: For, variable: Var) -> bool:
    last = loop.body[-1]
    return isinstance(last, Move) and variable in last.values and _Web(loop, variable).is_a_total()


class _Web:
    """A phi at the head of a loop, with the phis inside it through which its value passes."""

    def __init__(self, loop: For, total: Var) -> None:
        self._loop, self._total, self.members = loop, total, {total}
        self._names: set[str] = set()
        self._terms: dict[tuple[Move, Var], Expr | None] = {}
        self._at_labels: dict[Label, Var] = {}
        moves = [each for each in walk(loop.body) if isinstance(each, Move)]
        phis = {variable for move in moves for variable in move.values}
        pending = [total]
        while pending:
            variable = pending.pop()
            for value in (move.values[variable] for move in moves if variable in move.values):
                sources = [
                    x for x in variables_of(value) & phis if x is value or as_update(value, x)
                ]
                if sources and self.members.isdisjoint(sources):
                    pending.append(min(sources, key=lambda x: (x.stem != total.stem, x.number)))
                    self.members.add(pending[-1])

    def is_a_total(self) -> bool:
        if self._follow(self._loop.body, self._total) is not self._total or self._at_labels:
            return False
        return len(self._names) == 1

    def _follow(self, block: Block, current: Var | None) -> Var | None:
        """The member that has the value after the block. None if it is used in another way."""
        is_reached = True
        for statement in block:
            if isinstance(statement, Label):
                arrived = self._at_labels.pop(statement, current)
                current = arrived if current is arrived or not is_reached else None
                is_reached = True
            elif isinstance(statement, Jump):
                assert current is not None
                if self._at_labels.setdefault(statement.label, current) is not current:
                    return None
                is_reached = False
            else:
                assert current is not None
                current = self._after(statement, current)
            if current is None:
                return None
        return current

    def _after(self, statement: StructuredStatement, current: Var) -> Var | None:
        if isinstance(statement, Move):
            return self._after_move(statement, current)
        if isinstance(statement, Exit) or not self.members.isdisjoint(statement.variables):
            return None
        ends = [(self._follow(block, current), block) for block in statement.blocks]
        if any(end is None for end, _ in ends):
            return None
        found = {end for end, block in ends if not (block and isinstance(block[-1], Jump))}
        found |= set() if isinstance(statement, If) and found else {current}
        return found.pop() if len(found) == 1 else None

    def _after_move(self, move: Move, current: Var) -> Var | None:
        own = [variable for variable in move.values if variable in self.members]
        others = [value for variable, value in move.values.items() if variable not in own]
        others += (x for window in move.windows for x in window.expressions)
        if len(own) > 1 or not self.members.isdisjoint(variables_of(*others)):
            return None
        if not own:
            return current
        value = move.values[own[0]]
        if value is current:
            self._terms[move, own[0]] = None
            return own[0]
        update = as_update(value, current)
        # So a flag that is raised, and the tag of a type that changes, are totals too.
        if self._total.dtype.kind in "bi" and value_of(value) == self._total.interval[1]:
            update = "bitwise_or" if self._total.dtype.kind == "b" else "maximum", value
        if update is None or not self.members.isdisjoint(variables_of(update[1])):
            return None
        self._names.add(update[0])
        self._terms[move, own[0]] = update[1]
        return own[0]

    def coalesce(self) -> None:
        (name,) = self._names
        blocks = {each: block for block in all_blocks(self._loop.body) for each in block}
        for (move, variable), term in self._terms.items():
            del move.values[variable]
            if term is not None:
                update = Accumulate(self._total, name, term, line=move.line, facts=move.facts)
                blocks[move].insert(blocks[move].index(move), update)
