"""A `vec` loop: a body that runs several iterations at once, and scalar code for the rest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import cgen
import numpy as np
import pymbolic.primitives as p

from polyfuse.codegen import opencl, ranges
from polyfuse.codegen.assignments import SYMBOLS, Code, add_lanes, only_if, total_type
from polyfuse.codegen.declarations import temporary_declaration
from polyfuse.codegen.loop_heads import counted_loop, loop_values
from polyfuse.codegen.lowering import Lowering
from polyfuse.codegen.printer import text, word
from polyfuse.codegen.program import Program
from polyfuse.codegen.ranges import Range
from polyfuse.codegen.scope import Lanes, Scope
from polyfuse.codegen.values import NotVectorizable, Value
from polyfuse.kernel import regions
from polyfuse.kernel.expressions import (
    Expr,
    add,
    free_names,
    indices,
    is_integer,
    is_reference,
    name_of,
    subtract,
    walk,
)
from polyfuse.kernel.nest import Loop, Node
from polyfuse.kernel.regions import Region
from polyfuse.kernel.statements import Statement

_ACCUMULATORS = 4
"""Enough independent totals to hide the latency of an addition."""
_MAX_TOTALS = 8
_MAX_PEELED_VECTORS = 2
_MIN_VECTORS_TO_PEEL = 8


class VectorLoop:
    def __init__(
        self,
        program: Program,
        loop: Loop,
        span: Range,
        scope: Scope,
        write: Callable[[Sequence[Node], Scope], Code],
    ) -> None:
        self._program, self._loop, self._span = program, loop, span
        self._scope, self._write = scope, write
        storage = program.plan.storage
        self._private = [name for name in storage if storage[name].lane_loop == loop.iname]
        self._unsettled = ranges.set_inside(loop)

    def code(self) -> Code:
        try:
            return self._vectorized()
        except NotVectorizable as reason:
            self._program.notes[f"Loop {self._loop.iname!r} is not vectorised: {reason}."] = None
            return [self._scalar(self._span)]

    def _scalar(self, span: Range) -> cgen.Generable:
        return counted_loop(self._program, span, self._scope, self._body)

    def _body(self, scope: Scope) -> Code:
        code, lanes = self._write(self._loop.body, scope), scope.lanes
        widths = {n: lanes.width if lanes and n in lanes.varying else 1 for n in self._private}
        return [*(temporary_declaration(self._program, *item) for item in widths.items()), *code]

    def _vectorized(self) -> Code:
        program, span, context = self._program, self._span, self._scope.context
        element_bytes, most = self._element_bytes(), span.most_trips(context)
        width = min(max(program.target.vector_bytes // element_bytes, 2), opencl.MAX_WIDTH)
        width = 1 << min(width, max(width if most is None else most, 1)).bit_length() - 1
        if width == 1:
            return [self._scalar(span)]
        program.ops.mask_dtype = np.dtype(f"i{element_bytes}")
        program.helpers.require(opencl.QUIET_VECTOR_CALLS)
        if most is not None and span.always_takes(most, context):
            span = replace(span, stop=add(span.first, most))
        is_short = most is not None and most <= _MIN_VECTORS_TO_PEEL * width
        inner = span if is_short else self._interior(span, width)
        return [cgen.Block(self._loops(span, inner, width))]

    def _loops(self, span: Range, inner: Range, width: int) -> Code:
        """The scalar start, the vector loops over `inner`, and the scalar end."""
        program, scope, own = self._program, self._scope, self._program.names.own
        iname, first, stop = loop_values(program, inner, scope)
        name, index_type = text(iname.code), opencl.type_name(iname.dtype)
        trips = subtract(inner.stop, inner.first)
        vectors = trips // width if is_integer(trips) else None
        accumulations = self._accumulations()
        copies = min(_ACCUMULATORS, _MAX_TOTALS // max(len(accumulations), 1))
        if not accumulations or any(isinstance(node, Loop) for node in self._loop.body):
            copies = 1
        most = inner.most_trips(scope.context)
        copies = max(min(copies, copies if most is None else most // width), 1)

        done, copy = own(f"{name}_next"), own("copy")
        totals = {s: self._total(s, number, width) for number, s in enumerate(accumulations)}
        slots = {s: replace(t, code=p.Subscript(t.code, word(copy))) for s, t in totals.items()}
        body = self._vector_body(
            scope.with_value(span.iname, iname).given(inner.region), width, slots
        )

        def vector_loop(copies: int) -> cgen.Generable:
            step, at = copies * width, f"{done} + {copy} * {width}" if totals else done
            inside = [cgen.Assign(f"const {index_type} {name}", at), *body]
            if totals:
                each = cgen.For(
                    f"int {copy} = 0", f"{copy} < {copies}", f"++{copy}", cgen.Block(inside)
                )
                inside = [cgen.Line(opencl.unroll()), each]
            test = f"{done} + {step} <= {text(stop.code)}"
            return cgen.For("", test, f"{done} += {step}", cgen.Block(inside))

        code: Code = [cgen.Assign(f"{index_type} {done}", text(first.code))]
        if inner.first != span.first:
            code.append(self._scalar(replace(span, stop=p.Min((inner.first, span.stop)))))
        code += [self._start(s, total, copies) for s, total in totals.items()]
        # A short loop is a register tile, whose private arrays need constant indices.
        code += [cgen.Line(opencl.unroll())] * (
            vectors is not None and vectors <= _MIN_VECTORS_TO_PEEL
        )
        code.append(vector_loop(copies))
        if copies > 1 and (vectors is None or vectors % copies):
            code.append(vector_loop(1))
        ends = [line for s, total in totals.items() for line in self._end(s, total, copies)]
        has_run = Lowering(program, scope, in_index=True).condition(
            p.Comparison(trips, ">=", width)
        )
        code += only_if(has_run, ends)
        if inner.stop != span.stop or vectors is None:
            code.append(counted_loop(program, span, scope, self._body, resume_at=done))
        elif trips % width:
            code.append(self._scalar(replace(span, first=add(inner.first, vectors * width))))
        return code

    def _vector_body(self, scope: Scope, width: int, totals: dict[Statement, Value]) -> Code:
        """A private temporary stays a scalar until a write shows that it differs between lanes."""
        varying = {self._loop.iname}
        while True:
            lanes = Lanes(self._loop.iname, width, frozenset(self._private), varying, totals=totals)
            code = self._body(replace(scope, lanes=lanes))
            if varying.isdisjoint(lanes.taken_as_uniform):
                return code

    def _element_bytes(self) -> int:
        """The commonest size among the values that the lanes load and store."""
        program, sizes = self._program, Counter[int]()
        for statement in self._loop.statements:
            for node in walk((statement.target, statement.value)):
                if is_reference(node) and self._loop.iname in free_names(indices(node)):
                    dtype = program.ops.computed_in(program.types.variables[name_of(node)])
                    # Masks and small integers are mostly widened before they are used.
                    sizes[min(dtype.itemsize, 8)] += 2 if dtype.kind == "f" else dtype.kind != "b"
        return max(sorted(+sizes), key=sizes.__getitem__, default=4)

    def _interior(self, span: Range, width: int) -> Range:
        """The range less the few iterations at its ends in which some condition goes the other way."""
        iname, context = p.Variable(span.iname), self._scope.context.intersect(span.region)
        firsts, stops, most = [span.first], [span.stop], _MAX_PEELED_VECTORS * width
        for holds in self._lane_conditions():
            fails = context.subtract(holds)
            if fails.is_empty():
                continue
            first, last = (regions.outer_bound(holds, span.iname, upper=up) for up in (False, True))
            if (first is None) == (last is None):
                continue
            distance = subtract(iname, span.first) if last is None else subtract(span.stop, iname)
            farthest = ranges.greatest(fails, distance)
            if farthest is not None and farthest <= most:
                firsts += [] if first is None else [first]
                stops += [] if last is None else [add(last, 1)]
        return Range(span.iname, _extreme(p.Max, firsts), _extreme(p.Min, stops))

    def _lane_conditions(self) -> Iterator[Region]:
        """The affine comparisons on the iname, and on nothing else that changes in the loop."""
        statements, iname = self._loop.statements, self._loop.iname
        comparisons = {
            node: None
            for region in ranges.distinct_regions(statements)
            for node in walk(regions.to_condition(region))
        }
        for node in walk([statement.value for statement in statements]):
            if isinstance(node, p.If):
                comparisons.update(dict.fromkeys(walk(node.condition)))
        for node in comparisons:
            if isinstance(node, p.Comparison) and free_names(node) & self._unsettled == {iname}:
                operators = ("<", ">") if node.operator in ("==", "!=") else (node.operator,)
                for operator in operators:
                    test = replace(node, operator=operator)
                    if (holds := regions.to_region(test, self._program.nest.integers)) is not None:
                        yield from (holds, holds.complement())

    def _accumulations(self) -> list[Statement]:
        """Those whose target is one element for the whole loop, and may be updated after it."""
        found, everywhere = [], self._scope.context.intersect(self._span.region)
        for statement in self._loop.statements:
            target = statement.target
            if statement.accumulation is None or statement.writes in self._private:
                continue
            if statement.atomic or free_names(indices(target)) & self._unsettled:
                continue
            always_runs = not statement.guards and everywhere.is_subset(statement.region)
            if always_runs or self._is_own(target):
                found.append(statement)
        return found

    def _is_own(self, target: Expr) -> bool:
        """Whether it is harmless to update `target` by nothing."""
        array = self._program.array(name_of(target))
        lower = Lowering(self._program, self._scope)
        return array.space == "private" and lower.is_always_inside(target, array.shape)

    def _total(self, statement: Statement, number: int, width: int) -> Value:
        assert statement.accumulation is not None
        program = self._program
        type_ = total_type(Lowering(program, self._scope), statement, statement.accumulation)
        name = program.names.own(f"{statement.writes}_lanes{number or ''}")
        return Value(word(name), type_, program.ops.computed_in(type_), width)

    def _start(self, statement: Statement, total: Value, copies: int) -> cgen.Generable:
        assert statement.accumulation is not None
        ops = self._program.ops
        start = Lowering(self._program, self._scope)(statement.accumulation.operation.start)
        code = text(ops.code_in(ops.to(start, total.type), total.dtype, total.width))
        declared = f"{ops.type_name(total.dtype, total.width)} {text(total.code)}[{copies}]"
        return cgen.Assign(declared, f"{{{', '.join([code] * copies)}}}")

    def _end(self, statement: Statement, total: Value, copies: int) -> Code:
        assert statement.accumulation is not None
        ops, symbol = self._program.ops, SYMBOLS[statement.accumulation.operation.name]
        parts = [replace(total, code=p.Subscript(total.code, word(str(n)))) for n in range(copies)]
        while len(parts) > 1:
            parts = [*parts[2:], ops.binary(symbol, parts[0], parts[1], total.type)]
        return add_lanes(Lowering(self._program, self._scope, statement), statement, parts[0])


def _extreme(node: type, values: list[Expr]) -> Expr:
    if all(map(is_integer, values)):
        return (max if node is p.Max else min)(values)
    distinct = tuple(dict.fromkeys(values))
    return distinct[0] if len(distinct) == 1 else node(distinct)
