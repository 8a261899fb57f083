"""Loop versioning: a test before an innermost loop picks a copy of it without its index checks.

The test assumes that no index counts from the end. Where it fails, the loop runs as it was.
"""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy

from polyfuse.imperative.ir.blocks import all_blocks, consists_of, contains, splice, with_values
from polyfuse.imperative.ir.buffers import Buffer, Numbering
from polyfuse.imperative.ir.expressions import (
    BOOL,
    INDEX,
    TRUE,
    Apply,
    Expr,
    Var,
    all_of,
    as_wrapped,
    compare,
    dtype_of,
    loads_of,
    negation,
    split,
    substitute,
    variables_of,
)
from polyfuse.imperative.ir.statements import (
    Accumulate,
    ArrayStore,
    Assignment,
    Block,
    Check,
    For,
    If,
    Let,
    StructuredStatement,
)
from polyfuse.imperative.passes.dependences import private_to
from polyfuse.imperative.passes.work import cost_of_block

_ORDERINGS = ("less", "less_equal", "greater", "greater_equal")
_LEAST_COST = 24
"""A body that costs this much repays a pass over its indices, if it then runs in vectors."""


def version_checked_loops(body: Block, numbers: Numbering) -> None:
    for block in list(all_blocks(body)):
        for loop in [each for each in block if isinstance(each, For)]:
            if consists_of(loop.body, Assignment | If | Check):
                splice(block, loop, _versions(loop, numbers))


def _versions(loop: For, numbers: Numbering) -> Block:
    data = private_to(loop) - {loop.counter}
    speculation = _Speculation(loop, data, may_probe=True)
    if not speculation.pays_for_its_probe():
        speculation = _Speculation(loop, data, may_probe=False)
    if not speculation.at_ends and not speculation.probed:
        return [loop]
    fast, is_safe = copy(loop), numbers.variable("is_safe", BOOL)
    fast.body = speculation.body
    result: Block = [Let(is_safe, all_of(*speculation.at_ends))]
    if speculation.probed:
        is_wrong = numbers.variable("is_wrong", BOOL)
        found = Accumulate(is_wrong, "bitwise_or", negation(all_of(*speculation.probed)))
        probe = For([*speculation.needed_lets(), found], loop.counter, loop.start, loop.stop)
        result += [Let(is_wrong, negation(is_safe)), If(is_safe, [probe])]
        return [*result, If(is_wrong, [loop], [fast], line=loop.line)]
    return [*result, If(is_safe, [fast], [loop], line=loop.line)]


class _Speculation:
    def __init__(self, loop: For, data: frozenset[Var | Buffer], *, may_probe: bool) -> None:
        self._loop, self._data, self._may_probe = loop, data, may_probe
        self.at_ends: list[Expr] = []
        """What holds for all iterations if it does for the first and the last."""
        self.probed: list[Expr] = []
        """What a loop of its own must find out."""
        self.body: Block = []
        self._known: dict[Var, Let] = {}
        """The variables that such a loop can compute."""
        values: dict[Expr, Expr] = {}
        for original in loop.body:
            for statement in with_values([original], values):
                found = as_wrapped(statement.value) if isinstance(statement, Let) else None
                if found and self._settles(compare("greater_equal", index := found[0], 0)):
                    # It stays, as the address of a view may need it.
                    values[statement.assigned[0]] = index
                    self.body.append(Let(statement.assigned[0], index))
                elif not (isinstance(statement, Check) and self._settles(statement.condition)):
                    self.body.append(statement)
                    if isinstance(statement, Let) and self._can_compute(statement.value):
                        self._known[statement.variable] = statement

    def _can_compute(self, expr: Expr) -> bool:
        """A load that comes after a check on data may be in range only because of it."""
        loads = loads_of(expr)
        if loads and (self.probed or any(isinstance(each, Check) for each in self.body)):
            return False
        places = [
            x for load in loads for x in (*load.buffer.strides, load.buffer.address(load.operands))
        ]
        is_direct = not loads_of(*places) and self._data.isdisjoint(variables_of(*places))
        is_fixed = self._data.isdisjoint(load.buffer.root for load in loads)
        return is_direct and is_fixed and self._data & variables_of(expr) <= self._known.keys()

    def _settles(self, condition: Expr) -> bool:
        loop, parts = self._loop, list(_conjuncts(condition))
        if all(map(self._is_monotonic, parts)):
            ends = (loop.start, loop.stop - 1)
            self.at_ends += (substitute(x, {loop.counter: end}) for x in parts for end in ends)
            return True
        if self._may_probe and self._can_compute(condition):
            self.probed.append(condition)
            return True
        return False

    def _is_monotonic(self, test: Expr) -> bool:
        if not isinstance(test, Apply) or test.name not in _ORDERINGS or test.loads:
            return test == TRUE
        a, b = test.operands
        if not dtype_of(a) == dtype_of(b) == INDEX or not self._data.isdisjoint(test.variables):
            return False
        parts = split(a - b, self._loop.counter)
        return parts is not None and self._loop.counter not in variables_of(*parts)

    def pays_for_its_probe(self) -> bool:
        # A store might change the indices after the probe has read them.
        return (
            not contains(self.body, Check | ArrayStore) and cost_of_block(self.body) >= _LEAST_COST
        )

    def needed_lets(self) -> Block:
        needed, lets = set(variables_of(*self.probed)), list[StructuredStatement]()
        for variable, let in reversed(self._known.items()):
            if variable in needed:
                needed |= variables_of(let.value)
                lets.insert(0, copy(let))
        return lets


def _conjuncts(condition: Expr) -> Iterator[Expr]:
    if isinstance(condition, Apply) and condition.name == "bitwise_and":
        for operand in condition.operands:
            yield from _conjuncts(operand)
    else:
        yield condition
