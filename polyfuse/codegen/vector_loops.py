"""A `vec` loop: a body that runs several iterations at once, and scalar code for the rest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import cgen
import numpy as np
import pymbolic.primitives as p

from polyfuse.analysis.promotion import BOOL
from polyfuse.codegen import opencl
from polyfuse.codegen.assignments import Code, only_if
from polyfuse.codegen.declarations import temporary_declaration
from polyfuse.codegen.lane_totals import LaneTotals
from polyfuse.codegen.loop_heads import counted_loop, loop_values
from polyfuse.codegen.lowering import Lowering
from polyfuse.codegen.peeling import interior
from polyfuse.codegen.printer import term, text, word
from polyfuse.codegen.program import Program
from polyfuse.codegen.ranges import Range
from polyfuse.codegen.scope import Lanes, Scope
from polyfuse.codegen.values import NotVectorizable, Value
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
from polyfuse.kernel.statements import Statement

_MAX_PEELED_VECTORS = 2
_SHORT_LOOP_VECTORS = 8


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
        is_short = most is not None and most <= _SHORT_LOOP_VECTORS * width
        peeled = _MAX_PEELED_VECTORS * width
        inner = span if is_short else interior(program.nest, self._loop, span, context, peeled)
        return [cgen.Block(self._loops(span, inner, width))]

    def _loops(self, span: Range, inner: Range, width: int) -> Code:
        """The scalar start, the vectors over `inner`, and the scalar end."""
        program, scope = self._program, self._scope
        iname, first, stop = loop_values(program, inner, scope)
        steps = _Steps(program, iname, stop, width)
        totals = LaneTotals(program, self._loop, inner, scope, width)
        inside = scope.with_value(span.iname, iname).given(inner.region)
        trips = subtract(inner.stop, inner.first)
        lower = Lowering(program, scope, in_index=True)
        has_vector = lower.condition(p.Comparison(trips, ">=", width))
        is_short = is_integer(trips) and trips <= _SHORT_LOOP_VECTORS * width
        is_ragged = not is_integer(trips) or trips % width != 0
        # A vector that moves back is not aligned, and in CUDA that would slow all of them down.
        overlaps = is_ragged and not is_short and not program.helpers.in_cuda and self._may_repeat()
        start = None if overlaps else inner.first
        body = self._vector_body(inside, width, totals.slots(steps.copy), start)

        vectors = totals.start()
        if overlaps:
            vectors.append(steps.overlapping(body))
        else:
            # A short loop is a register tile, whose private arrays need constant indices.
            vectors += [cgen.Line(opencl.unroll())] * is_short
            if totals.copies > 1:
                vectors.append(steps.unrolled(body, totals.copies))
            if totals.copies == 1 or not is_integer(trips) or trips // width % totals.copies:
                vectors.append(steps.single(body, has_totals=bool(totals)))
            if is_ragged and not is_short and not scope.is_edge:
                masked = replace(inside, mask=steps.new_lanes)
                vectors.append(steps.last(self._vector_body(masked, width, totals.slots("0"))))

        code: Code = [
            cgen.Assign(f"{opencl.type_name(iname.dtype)} {steps.next}", text(first.code))
        ]
        if inner.first != span.first:
            code.append(self._scalar(replace(span, stop=p.Min((inner.first, span.stop)))))
        code += only_if(has_vector, [*vectors, *totals.end()])
        if is_short and inner.stop == span.stop:
            rest = replace(span, first=subtract(span.stop, trips % width))
            code += [self._scalar(rest)] if is_ragged else []
        elif is_ragged or inner.stop != span.stop:
            code.append(counted_loop(program, span, scope, self._body, resume_at=steps.next))
        return code

    def _may_repeat(self) -> bool:
        """Whether an iteration that runs twice leaves the same result."""
        statements = self._loop.statements
        shared = {statement.writes for statement in statements}.difference(self._private)
        return not any(shared & statement.reads for statement in statements)

    def _vector_body(
        self, scope: Scope, width: int, totals: dict[Statement, Value], first: Expr | None = None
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


class _Steps:
    """The C loops that move a vector body along, from the first iteration that has not run."""

    def __init__(self, program: Program, iname: Value, stop: Value, width: int) -> None:
        self._ops, self._width, self._stop = program.ops, width, term(stop.code)
        self._name = text(iname.code)
        self._declared = f"const {opencl.type_name(iname.dtype)} {self._name}"
        self.next, self.copy = map(program.names.own, (f"{self._name}_next", "copy"))
        self.new_lanes = Value(word(program.names.own("new_lanes")), BOOL, BOOL.dtype, width)

    def _whole(self, step: int, body: Code) -> cgen.Generable:
        test = f"{self.next} + {step} <= {self._stop}"
        return cgen.For("", test, f"{self.next} += {step}", cgen.Block(body))

    def single(self, body: Code, *, has_totals: bool) -> cgen.Generable:
        copy = [cgen.Assign(f"const int {self.copy}", "0")] * has_totals
        return self._whole(self._width, [*copy, cgen.Assign(self._declared, self.next), *body])

    def unrolled(self, body: Code, copies: int) -> cgen.Generable:
        start = cgen.Assign(self._declared, f"{self.next} + {self.copy} * {self._width}")
        head = (f"int {self.copy} = 0", f"{self.copy} < {copies}", f"++{self.copy}")
        each = cgen.For(*head, cgen.Block([start, *body]))
        return self._whole(copies * self._width, [cgen.Line(opencl.unroll()), each])

    def overlapping(self, body: Code) -> cgen.Generable:
        """The last vector moves back to fit, and so repeats some iterations."""
        last = f"{self._stop} - {self._width}"
        start = cgen.Assign(self._declared, f"{self.next} < {last} ? {self.next} : {last}")
        step = cgen.Assign(self.next, f"{self._name} + {self._width}")
        return cgen.While(f"{self.next} < {self._stop}", cgen.Block([start, *body, step]))

    def last(self, body: Code) -> cgen.Generable:
        """A vector that ends with the loop, in which the lanes that have run are masked off."""
        mask = self._ops.type_name(BOOL.dtype, self._width)
        numbers = f"({mask})({', '.join(map(str, range(self._width)))})"
        done = f"({opencl.type_name(self._ops.mask_dtype)})({self.next} - {self._name})"
        code = [
            cgen.Assign(self._declared, f"{self._stop} - {self._width}"),
            cgen.Assign(f"const {mask} {text(self.new_lanes.code)}", f"{numbers} >= {done}"),
            *body,
            cgen.Assign(self.next, self._stop),
        ]
        return cgen.If(f"{self.next} < {self._stop}", cgen.Block(code))
