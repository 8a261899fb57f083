"""A `vec` loop: a body that runs several iterations at once, and scalar code for the rest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import cgen
import numpy as np
import pymbolic.primitives as p

from polyfuse.codegen.assignments import Code, only_if
from polyfuse.codegen.declarations import temporary_declaration
from polyfuse.codegen.expressions import Lowering
from polyfuse.codegen.library import macros
from polyfuse.codegen.library.vector_math import INLINED
from polyfuse.codegen.loop_heads import counted_loop, loop_values
from polyfuse.codegen.printer import text, word
from polyfuse.codegen.ranges import Range
from polyfuse.codegen.scope import Lanes, Scope
from polyfuse.codegen.unit import Program
from polyfuse.codegen.values import NotVectorizable, Value
from polyfuse.codegen.vector.accumulators import LaneTotals
from polyfuse.codegen.vector.cache_hints import CacheHints
from polyfuse.codegen.vector.load_reuse import COPIES, Windows
from polyfuse.codegen.vector.peeling import interior
from polyfuse.codegen.vector.steps import VectorSteps
from polyfuse.codegen.vector.transposed_loads import transposed_loads
from polyfuse.ir.expressions import (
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
from polyfuse.ir.nest import Loop, Node
from polyfuse.ir.statements import Statement
from polyfuse.target import MAX_LANES

_MAX_PEELED_VECTORS = 2
_SHORT_LOOP_VECTORS = 8
_FEW_TRIPS = "#pragma clang loop vectorize(disable) unroll(disable)"
"""For what is left after the vectors. Working on it can triple the time of a build."""
_MOST_NODES_TWICE = 400
"""A larger body is not written at a second width, which would slow the build."""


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

    def code(self) -> Code:
        if not self._program.renderer.has_vectors:
            return [self._scalar(self._span)]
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
        width = min(max(program.target.vector_bytes // element_bytes, 2), MAX_LANES)
        width = 1 << min(width, max(width if most is None else most, 1)).bit_length() - 1
        if width == 1:
            return [self._scalar(span)]
        program.ops.mask_dtype = np.dtype(f"i{element_bytes}")
        program.helpers.require(program.renderer.quiet_vector_calls)
        if most is not None and span.always_takes(most, context):
            span = replace(span, stop=add(span.first, most))
        is_short = most is not None and most <= _SHORT_LOOP_VECTORS * width
        peeled = _MAX_PEELED_VECTORS * width
        inner = span if is_short else interior(program.nest, self._loop, span, context, peeled)
        return [cgen.Block(self._loops(span, inner, width))]

    def _loops(self, span: Range, inner: Range, width: int) -> Code:
        """The scalar start, the vectors over `inner`, and the scalar end."""
        program, scope = self._program, self._scope
        iname, first, stop = loop_values(program, inner, scope)
        steps = VectorSteps(program, iname, stop, width)
        totals = LaneTotals(program, self._loop, inner, scope, width)
        inside = scope.with_value(span.iname, iname).given(inner.region)
        trips = subtract(inner.stop, inner.first)
        lower = Lowering(program, scope, in_index=True)
        has_vector = lower.condition(p.Comparison(trips, ">=", width))
        is_short = is_integer(trips) and trips <= _SHORT_LOOP_VECTORS * width
        is_ragged = not is_integer(trips) or trips % width != 0
        # A vector that moves back is not aligned, which in CUDA would slow all of them down.
        may_move_back = not is_short and program.renderer.has_unaligned_vectors
        overlaps = may_move_back and self._may_repeat()
        start = None if overlaps else inner.first
        hints = CacheHints(program, self._loop, inside)
        blocks, loaded = transposed_loads(program, self._loop, inside, width)
        body = self._vector_body(inside, width, totals.slots(steps.copy), start, loaded=loaded)
        body = [*(hints.packing_prefetches() if is_short else hints.prefetches()), *blocks, *body]

        vectors = totals.start()
        at_first = inside.with_value(span.iname, replace(iname, code=word(steps.next)))
        if not (is_short or totals or hints.streamable(self._element_bytes())):
            vectors += self._sliding(steps, hints, width, inside, at_first)
        if overlaps:
            vectors += self._repeating(steps, hints, body, width, inside, at_first)
        else:
            # A short loop is a register tile, whose private arrays need constant indices.
            vectors += [cgen.Line(program.renderer.unroll())] * is_short
            if totals.copies > 1:
                vectors.append(steps.unrolled(body, totals.copies))
            if totals.copies == 1 or not is_integer(trips) or trips // width % totals.copies:
                vectors.append(steps.single(body, has_totals=bool(totals)))
            if is_ragged and may_move_back and not scope.is_edge:
                masked = replace(inside, mask=steps.new_lanes)
                vectors.append(steps.last(self._vector_body(masked, width, totals.slots("0"))))

        code: Code = [
            cgen.Assign(f"{program.renderer.type_name(iname.dtype)} {steps.next}", text(first.code))
        ]
        if inner.first != span.first:
            code.append(self._scalar(replace(span, stop=p.Min((inner.first, span.stop)))))
        code += only_if(has_vector, [*vectors, *totals.end()])
        if is_short and inner.stop == span.stop:
            rest = replace(span, first=subtract(span.stop, trips % width))
            code += [self._scalar(rest)] if is_ragged else []
        elif is_ragged or inner.stop != span.stop:
            code += [cgen.Line(_FEW_TRIPS)] * (program.target.kind == "cpu")
            code.append(counted_loop(program, span, scope, self._body, resume_at=steps.next))
        return code

    def _sliding(
        self, steps: VectorSteps, hints: CacheHints, width: int, inside: Scope, at_first: Scope
    ) -> Code:
        """All but the last few vectors, if their loads can be shared."""
        found = Windows(self._program, self._loop, inside, hints, width)
        if not found:
            return []
        body = [*hints.prefetches(), *self._vector_body(inside, width, {}, loaded=found.values())]
        return [steps.looking_ahead(found.opened(at_first), found.around(body), COPIES)]

    def _repeating(
        self,
        steps: VectorSteps,
        hints: CacheHints,
        body: Code,
        width: int,
        inside: Scope,
        at_first: Scope,
    ) -> Code:
        """A loop whose iterations may repeat. On a CPU, most of it may go two vectors at a time.

        That fills a cache line, and keeps the core busy during a math function's long chain.
        """
        program, size = self._program, self._element_bytes()
        nodes = [node for statement in self._loop.statements for node in walk(statement.value)]
        wide = min(2 * width, macros.LINE_BYTES // size, MAX_LANES)
        # What an inner loop keeps in registers might not fit there twice.
        has_loops = any(isinstance(node, Loop) for node in self._loop.body)
        if program.target.kind != "cpu" or has_loops or len(nodes) > _MOST_NODES_TWICE:
            return [steps.overlapping(body)]
        streamed = hints.streamable(size) if wide * size == macros.LINE_BYTES else []
        has_math = any(isinstance(node, p.Call) and name_of(node) in INLINED for node in nodes)
        if not streamed and not (has_math and wide > width):
            return [steps.overlapping(body)]
        flags = {statement.target: steps.streams for statement in streamed}
        wide_body = [*hints.prefetches(), *self._vector_body(inside, wide, {}, streamed=flags)]
        if not streamed:
            return [steps.wide(wide_body, wide), steps.overlapping(body)]
        pointers = [hints.pointer(target, at_first) for target in flags]
        return steps.streaming(body, wide_body, wide, hints.is_large(streamed[0]), pointers)

    def _may_repeat(self) -> bool:
        """Whether an iteration that runs twice leaves the same result."""
        statements = self._loop.statements
        shared = {statement.writes for statement in statements}.difference(self._private)
        return not any(shared & statement.reads for statement in statements)

    def _vector_body(
        self,
        scope: Scope,
        width: int,
        totals: dict[Statement, Value],
        first: Expr | None = None,
        streamed: dict[Expr, str] | None = None,
        loaded: dict[Expr, Value] | None = None,
    ) -> Code:
        """A private temporary stays a scalar until a write shows that it differs between lanes."""
        varying = {self._loop.iname}
        while True:
            lanes = Lanes(
                self._loop.iname,
                width,
                frozenset(self._private),
                varying,
                set(),
                totals,
                scope.mask,
                first,
                streamed or {},
                loaded or {},
            )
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
