"""Accumulations across a `vec` loop: vectors collect the terms, and are folded after the loop."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product

import cgen
import pymbolic.primitives as p

from polyfuse.codegen import ranges
from polyfuse.codegen.assignments import SYMBOLS, Code, accumulator_type, add_lanes
from polyfuse.codegen.expressions import ExpressionWriter
from polyfuse.codegen.module import Module
from polyfuse.codegen.printer import text, word
from polyfuse.codegen.ranges import Range
from polyfuse.codegen.scope import Scope
from polyfuse.codegen.tiles import UNROLLED
from polyfuse.codegen.values import Value
from polyfuse.ir import regions
from polyfuse.ir.expressions import free_names, indices, name_of, substitute
from polyfuse.ir.nest import Loop
from polyfuse.ir.reductions import Accumulation
from polyfuse.ir.statements import Statement

_COPIES = 4
"""Enough independent accumulators to hide the latency of an addition."""
_MAX_VECTORS = 8
_MAX_BLOCK = 32


@dataclass(frozen=True)
class _Accumulator:
    accumulation: Accumulation
    vectors: Value
    block: Mapping[str, range]
    """The unrolled loops inside the `vec` loop that pick the element. Each has its own vector."""

    @property
    def size(self) -> int:
        return math.prod(map(len, self.block.values()))


class LaneAccumulators:
    def __init__(self, module: Module, loop: Loop, span: Range, scope: Scope, width: int) -> None:
        self._module, self._lower = module, ExpressionWriter(module, scope)
        self._accumulators: dict[Statement, _Accumulator] = {}
        unsettled, everywhere = ranges.set_inside(loop), scope.context.intersect(span.region)
        for statement in loop.statements:
            accumulation = statement.accumulation
            picks = free_names(indices(statement.target)) & unsettled
            block = _block(module, statement, picks) if accumulation else None
            if accumulation is None or block is None:
                continue
            box = (regions.between(r.start, p.Variable(i), r.stop) for i, r in block.items())
            reach = regions.intersect([everywhere, *box])
            array = module.array(name_of(statement.target))
            # The update after the loop must not touch an element that the loop would not have.
            summed = set(statement.loops[statement.loops.index(loop.iname) + 1 :]) - picks
            runs = regions.without(statement.region, summed)
            is_harmless = (not statement.guards and reach.is_subset(runs)) or (
                array.space == "private"
                and not block
                and self._lower.is_always_inside(statement.target, array.shape)
            )
            if is_harmless and not statement.atomic and array.lane_loop != loop.iname:
                type_ = accumulator_type(self._lower, statement, accumulation)
                name = module.names.own(f"{statement.writes}_lanes{len(self._accumulators) or ''}")
                total = Value(word(name), type_, module.ops.computed_in(type_), width)
                self._accumulators[statement] = _Accumulator(accumulation, total, block)

        self.copies = 1
        """How many vectors each accumulator has. The main loop is unrolled that many times."""
        if self._accumulators and not any(isinstance(node, Loop) for node in loop.body):
            most = span.most_trips(scope.context)
            vectors = _COPIES if most is None else most // width
            self.copies = max(min(_COPIES, _MAX_VECTORS // len(self._accumulators), vectors), 1)

    def __bool__(self) -> bool:
        return bool(self._accumulators)

    def slots(self, copy: str) -> dict[Statement, Value]:
        slots = {}
        for statement, total in self._accumulators.items():
            index = copy
            for iname, span in total.block.items():
                index = f"({index}) * {len(span)} + {self._module.names[iname]} - ({span.start})"
            slots[statement] = _slot(total.vectors, index)
        return slots

    def start(self) -> Code:
        ops, code = self._module.ops, []
        for total in self._accumulators.values():
            vectors, count = total.vectors, self.copies * total.size
            neutral = ops.to(self._lower(total.accumulation.operation.start), vectors.type)
            lanes = text(ops.code_in(neutral, vectors.dtype, vectors.width))
            declared = (
                f"{ops.type_name(vectors.dtype, vectors.width)} {text(vectors.code)}[{count}]"
            )
            code.append(cgen.Assign(declared, f"{{{', '.join([lanes] * count)}}}"))
        return code

    def end(self) -> Code:
        ops, code = self._module.ops, []
        for statement, total in self._accumulators.items():
            symbol, vectors = SYMBOLS[total.accumulation.operation.name], total.vectors
            for number, point in enumerate(product(*total.block.values())):
                places = range(number, self.copies * total.size, total.size)
                parts = [_slot(vectors, str(place)) for place in places]
                while len(parts) > 1:
                    parts = [*parts[2:], ops.binary(symbol, parts[0], parts[1], vectors.type)]
                one = _at(statement, dict(zip(total.block, point)))
                code += add_lanes(replace(self._lower, statement=one), one, parts[0])
        return code


def _block(module: Module, statement: Statement, picks: set[str]) -> dict[str, range] | None:
    """The range of each name that picks the element, if all are short unrolled loops."""
    block = {}
    for iname in sorted(picks):
        is_unrolled = module.nest.tags.get(iname) in UNROLLED
        span = regions.constant_range(statement.region, iname) if is_unrolled else None
        if not span:
            return None
        block[iname] = span
    return block if math.prod(map(len, block.values())) <= _MAX_BLOCK else None


def _at(statement: Statement, point: Mapping[str, int]) -> Statement:
    """The statement in one iteration of some of its loops."""
    if not point:
        return statement
    target, value = substitute((statement.target, statement.value), point)
    loops = tuple(iname for iname in statement.loops if iname not in point)
    region = regions.substitute(statement.region, point)
    return replace(statement, loops=loops, region=region, target=target, value=value)


def _slot(total: Value, copy: str) -> Value:
    return replace(total, code=p.Subscript(total.code, word(copy)))
