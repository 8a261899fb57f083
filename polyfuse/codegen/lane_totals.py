"""Accumulations across a `vec` loop: vectors collect the terms, and are folded after the loop."""

from __future__ import annotations

from dataclasses import replace

import cgen
import pymbolic.primitives as p

from polyfuse.codegen import ranges
from polyfuse.codegen.assignments import SYMBOLS, Code, add_lanes, total_type
from polyfuse.codegen.lowering import Lowering
from polyfuse.codegen.printer import text, word
from polyfuse.codegen.program import Program
from polyfuse.codegen.ranges import Range
from polyfuse.codegen.scope import Scope
from polyfuse.codegen.values import Value
from polyfuse.kernel.expressions import free_names, indices, name_of
from polyfuse.kernel.nest import Loop
from polyfuse.kernel.reductions import Accumulation
from polyfuse.kernel.statements import Statement

_COPIES = 4
"""Enough independent totals to hide the latency of an addition."""
_MAX_VECTORS = 8


class LaneTotals:
    def __init__(self, program: Program, loop: Loop, span: Range, scope: Scope, width: int) -> None:
        self._program, self._lower = program, Lowering(program, scope)
        self._totals: dict[Statement, tuple[Accumulation, Value]] = {}
        unsettled, everywhere = ranges.set_inside(loop), scope.context.intersect(span.region)
        for statement in loop.statements:
            accumulation = statement.accumulation
            if accumulation is None or free_names(indices(statement.target)) & unsettled:
                continue
            array = program.array(name_of(statement.target))
            # The update after the loop must not touch an element that the loop would not have.
            is_harmless = (not statement.guards and everywhere.is_subset(statement.region)) or (
                array.space == "private"
                and self._lower.is_always_inside(statement.target, array.shape)
            )
            if is_harmless and not statement.atomic and array.lane_loop != loop.iname:
                type_ = total_type(self._lower, statement, accumulation)
                name = program.names.own(f"{statement.writes}_lanes{len(self._totals) or ''}")
                total = Value(word(name), type_, program.ops.computed_in(type_), width)
                self._totals[statement] = accumulation, total

        self.copies = 1
        """How many vectors each total has. The main loop is unrolled that many times."""
        if self._totals and not any(isinstance(node, Loop) for node in loop.body):
            most = span.most_trips(scope.context)
            vectors = _COPIES if most is None else most // width
            self.copies = max(min(_COPIES, _MAX_VECTORS // len(self._totals), vectors), 1)

    def __bool__(self) -> bool:
        return bool(self._totals)

    def slots(self, copy: str) -> dict[Statement, Value]:
        return {statement: _slot(total, copy) for statement, (_, total) in self._totals.items()}

    def start(self) -> Code:
        ops, code = self._program.ops, []
        for accumulation, total in self._totals.values():
            neutral = ops.to(self._lower(accumulation.operation.start), total.type)
            lanes = text(ops.code_in(neutral, total.dtype, total.width))
            declared = (
                f"{ops.type_name(total.dtype, total.width)} {text(total.code)}[{self.copies}]"
            )
            code.append(cgen.Assign(declared, f"{{{', '.join([lanes] * self.copies)}}}"))
        return code

    def end(self) -> Code:
        ops, code = self._program.ops, []
        for statement, (accumulation, total) in self._totals.items():
            symbol = SYMBOLS[accumulation.operation.name]
            parts = [_slot(total, str(copy)) for copy in range(self.copies)]
            while len(parts) > 1:
                parts = [*parts[2:], ops.binary(symbol, parts[0], parts[1], total.type)]
            code += add_lanes(replace(self._lower, statement=statement), statement, parts[0])
        return code


def _slot(total: Value, copy: str) -> Value:
    return replace(total, code=p.Subscript(total.code, word(copy)))
