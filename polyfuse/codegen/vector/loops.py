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
from polyfuse.codegen.expressions import ExpressionWriter
from polyfuse.codegen.library.vector_math import INLINED, PARTIAL
from polyfuse.codegen.loop_heads import counted_loop, loop_values
from polyfuse.codegen.module import Module
from polyfuse.codegen.printer import text, word
from polyfuse.codegen.ranges import Range
from polyfuse.codegen.scope import Lanes, Scope
from polyfuse.codegen.targets.opencl import IF_LONG_VECTORS
from polyfuse.codegen.values import NotVectorizable, Value
from polyfuse.codegen.vector.accumulators import LaneAccumulators
from polyfuse.codegen.vector.addresses import integer_address, memory_step
from polyfuse.codegen.vector.load_reuse import COPIES, LoadReuse
from polyfuse.codegen.vector.peeling import interior
from polyfuse.codegen.vector.prefetching import Prefetcher
from polyfuse.codegen.vector.steps import FEWEST_STREAMED_LINES, VectorSteps
from polyfuse.codegen.vector.streaming_stores import exceeds_cache, streamable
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
from polyfuse.target import LINE_BYTES, MAX_LANES

_MAX_PEELED_VECTORS = 2
_SHORT_LOOP_VECTORS = 8
_FEW_TRIPS = "#pragma clang loop vectorize(disable) unroll(disable)"
"""For what is left after the vectors. Working on it can triple the time of a build."""
_MOST_NODES_TWICE = 400
"""A larger body is not written at a second width, which would slow the build."""
_INTERLEAVED, _MOST_NODES_INTERLEAVED = 4, 200


class VectorLoop:
    def __init__(
        self,
        module: Module,
        loop: Loop,
        span: Range,
        scope: Scope,
        write: Callable[[Sequence[Node], Scope], Code],
    ) -> None:
        self._module, self._loop, self._span = module, loop, span
        self._scope, self._write = scope, write
        storage = module.lowered.storage
        self._private = [name for name in storage if storage[name].lane_loop == loop.iname]

    def code(self) -> Code:
        if not self._module.renderer.has_vectors:
            return [self.scalar(self._span)]
        try:
            return self._vectorized()
        except NotVectorizable as reason:
            self._module.notes[f"Loop {self._loop.iname!r} is not vectorised: {reason}."] = None
            return [self.scalar(self._span)]

    def scalar(self, span: Range) -> cgen.Generable:
        return counted_loop(self._module, span, self._scope, self.iteration)

    def iteration(self, scope: Scope) -> Code:
        """The body, after its own temporaries."""
        code, lanes = self._write(self._loop.body, scope), scope.lanes
        widths = {n: lanes.width if lanes and n in lanes.varying else 1 for n in self._private}
        return [*(temporary_declaration(self._module, *item) for item in widths.items()), *code]

    def _vectorized(self) -> Code:
        module, span, context = self._module, self._span, self._scope.context
        element_bytes, most = self._element_bytes(), span.most_trips(context)
        width = min(max(module.target.vector_bytes // element_bytes, 2), MAX_LANES)
        width = 1 << min(width, max(width if most is None else most, 1)).bit_length() - 1
        if width == 1:
            return [self.scalar(span)]
        module.ops.mask_dtype = np.dtype(f"i{element_bytes}")
        module.helpers.require(module.renderer.quiet_vector_calls)
        if most is not None and span.always_takes(most, context):
            span = replace(span, stop=add(span.first, most))
        is_short = most is not None and most <= _SHORT_LOOP_VECTORS * width
        peeled = _MAX_PEELED_VECTORS * width
        inner = span if is_short else interior(module.nest, self._loop, span, context, peeled)
        return [cgen.Block(self._loops(span, inner, width))]

    def _loops(self, span: Range, inner: Range, width: int) -> Code:
        """The scalar start, the vectors over `inner`, and the scalar end."""
        module, scope = self._module, self._scope
        iname, first, stop = loop_values(module, inner, scope)
        steps = VectorSteps(module, iname, stop, width)
        accumulators = LaneAccumulators(module, self._loop, inner, scope, width)
        inside = scope.with_value(span.iname, iname).given(inner.region)
        trips = subtract(inner.stop, inner.first)
        writer = ExpressionWriter(module, scope, in_index=True)
        has_vector = writer.condition(p.Comparison(trips, ">=", width))
        is_short = is_integer(trips) and trips <= _SHORT_LOOP_VECTORS * width
        is_ragged = not is_integer(trips) or trips % width != 0
        is_short = is_short and not (is_ragged and self._prefers_overlap())
        # A vector that moves back is not aligned, which in CUDA would slow all of them down.
        may_move_back = not is_short and module.renderer.has_unaligned_vectors
        overlaps = may_move_back and self._may_repeat()
        start = None if overlaps else inner.first
        blocks, loaded = transposed_loads(module, self._loop, inside, width)
        body = self._vector_body(
            inside, width, accumulators.slots(steps.copy), start, loaded=loaded
        )
        body = [
            *Prefetcher(module, self._loop, inside).for_vectors(is_short=is_short),
            *blocks,
            *body,
        ]

        vectors: Code = []
        at_first = inside.with_value(span.iname, replace(iname, code=word(steps.next)))
        if not (
            is_short
            or accumulators
            or streamable(module, self._loop, inside, self._element_bytes())
        ):
            vectors += self._sliding(steps, width, inside, at_first)
        if overlaps:
            vectors += self._repeating(steps, body, width, inside, at_first)
        else:
            has_registers = not accumulators or accumulators.copies >= _INTERLEAVED
            if not is_short and has_registers and self._interleaves(width, inside):
                vectors += self._interleaved(steps, _INTERLEAVED * width, inner, inside)
                accumulators.copies = 1
            vectors += accumulators.start()
            # A short loop is a register tile, whose private arrays need constant indices.
            vectors += [cgen.Line(module.renderer.unroll())] * is_short
            if accumulators.copies > 1:
                vectors.append(steps.unrolled(body, accumulators.copies))
            if (
                accumulators.copies == 1
                or not is_integer(trips)
                or trips // width % accumulators.copies
            ):
                vectors.append(steps.single(body, has_accumulators=bool(accumulators)))
            if is_ragged and may_move_back and not scope.is_edge:
                masked = replace(inside, mask=steps.new_lanes)
                vectors.append(
                    steps.last(self._vector_body(masked, width, accumulators.slots("0")))
                )

        code: Code = [
            cgen.Assign(f"{module.renderer.type_name(iname.dtype)} {steps.next}", text(first.code))
        ]
        if inner.first != span.first:
            code.append(self.scalar(replace(span, stop=p.Min((inner.first, span.stop)))))
        code += only_if(has_vector, [*vectors, *accumulators.end()])
        if is_short and inner.stop == span.stop:
            rest = replace(span, first=subtract(span.stop, trips % width))
            code += [self.scalar(rest)] if is_ragged else []
        elif is_ragged or inner.stop != span.stop:
            code += [cgen.Line(_FEW_TRIPS)] * (module.target.kind == "cpu")
            code.append(counted_loop(module, span, scope, self.iteration, resume_at=steps.next))
        return code

    def _sliding(self, steps: VectorSteps, width: int, inside: Scope, at_first: Scope) -> Code:
        """All but the last few vectors, if their loads can be shared."""
        found = LoadReuse(self._module, self._loop, inside, width)
        if not found:
            return []
        prefetches = Prefetcher(self._module, self._loop, inside).for_vectors()
        body = [*prefetches, *self._vector_body(inside, width, {}, loaded=found.values())]
        return [steps.looking_ahead(found.opened(at_first), found.around(body), COPIES)]

    def _repeating(
        self,
        steps: VectorSteps,
        body: Code,
        width: int,
        inside: Scope,
        at_first: Scope,
    ) -> Code:
        """A loop whose iterations may repeat. On a CPU, most of it may go in longer vectors.

        That fills a cache line, and keeps the core busy during a math function's long chain.
        """
        module, size = self._module, self._element_bytes()
        nodes = [node for statement in self._loop.statements for node in walk(statement.value)]
        wide = min(2 * width, LINE_BYTES // size, MAX_LANES)
        # What an inner loop keeps in registers might not fit there twice.
        has_loops = any(isinstance(node, Loop) for node in self._loop.body)
        if module.target.kind != "cpu" or has_loops or len(nodes) > _MOST_NODES_TWICE:
            return [steps.overlapping(body)]
        wide = _INTERLEAVED * width if self._interleaves(width, inside) else wide
        line = LINE_BYTES // size
        most = self._span.most_trips(self._scope.context)
        may_stream = wide >= line and (most is None or most >= FEWEST_STREAMED_LINES * line)
        streamed = streamable(module, self._loop, inside, size) if may_stream else []
        has_math = any(isinstance(node, p.Call) and name_of(node) in INLINED for node in nodes)
        if not streamed and not (has_math and wide > width):
            return [steps.overlapping(body)]
        flags = {statement.target: steps.streams for statement in streamed}
        prefetches = Prefetcher(module, self._loop, inside).for_vectors(lines=-(-wide // line))
        wide_body = [*prefetches, *self._vector_body(inside, wide, {}, streamed=flags)]
        if not streamed:
            return [*_if_long([steps.wide(wide_body, wide)], wide), steps.overlapping(body)]
        pointers = [integer_address(module, target, at_first) for target in flags]
        is_large = exceeds_cache(module, streamed[0], inside)
        lines = _if_long([steps.wide(wide_body, wide, steps.end)], wide)
        return steps.streaming(body, lines, line, is_large, pointers)

    def _interleaves(self, width: int, inside: Scope) -> bool:
        """Whether to take several vectors through each instruction of an inline math function.

        Its chain of dependent instructions is longer than a core looks ahead.
        """
        module, loop = self._module, self._loop
        nodes = list(walk([(statement.target, statement.value) for statement in loop.statements]))
        called = {name_of(node) for node in nodes if isinstance(node, p.Call)}
        if module.target.kind != "cpu" or called.isdisjoint(INLINED) or called & PARTIAL:
            return False
        most, writer = self._span.most_trips(self._scope.context), ExpressionWriter(module, inside)
        return (
            len(nodes) <= _MOST_NODES_INTERLEAVED
            and (most is None or most >= _INTERLEAVED * width)
            # Masks and gathers would take so long a vector apart.
            and all(
                isinstance(node, Statement)
                and not node.guards
                and inside.context.is_subset(node.region)
                for node in loop.body
            )
            and all(
                memory_step(module, node, loop.iname, inside) in (0, 1)
                and writer.is_always_inside(node, module.array(name_of(node)).shape)
                for node in filter(indices, nodes)
            )
        )

    def _interleaved(self, steps: VectorSteps, wide: int, span: Range, inside: Scope) -> Code:
        """Most of a loop whose iterations may not repeat, with accumulators of its own."""
        totals = LaneAccumulators(self._module, self._loop, span, self._scope, wide)
        totals.copies = 1
        lines = -(-wide * self._element_bytes() // LINE_BYTES)
        prefetches = Prefetcher(self._module, self._loop, inside).for_vectors(lines=lines)
        body = [*prefetches, *self._vector_body(inside, wide, totals.slots("0"), span.first)]
        code = [*totals.start(), steps.wide(body, wide), *totals.end()]
        return _if_long([cgen.If(steps.has_left(wide), cgen.Block(code))], wide)

    def _prefers_overlap(self) -> bool:
        """Whether a short loop should end with a vector that moves back, and not with scalars."""
        module, statements = self._module, self._loop.statements
        nodes = walk([(statement.target, statement.value) for statement in statements])
        picked = (x for x in nodes if self._loop.iname in free_names(indices(x)))
        # An array in registers needs constant indices.
        is_in_memory = all(module.array(name_of(x)).space != "private" for x in picked)
        return module.target.kind == "cpu" and is_in_memory and self._may_repeat()

    def _may_repeat(self) -> bool:
        """Whether an iteration that runs twice leaves the same result."""
        statements = self._loop.statements
        shared = {statement.writes for statement in statements}.difference(self._private)
        return not any(shared & statement.reads for statement in statements)

    def _vector_body(
        self,
        scope: Scope,
        width: int,
        accumulators: dict[Statement, Value],
        first: Expr | None = None,
        streamed: dict[Expr, str] | None = None,
        loaded: dict[Expr, Value] | None = None,
    ) -> Code:
        """A private temporary stays a scalar until a write shows that it differs between lanes."""
        varying, statements = {self._loop.iname}, self._loop.statements
        # Spare lanes repeat earlier iterations, which is harmless until they reach a total.
        only_adds = all(s in accumulators or s.writes in self._private for s in statements)
        mask = None if only_adds else scope.mask
        while True:
            lanes = Lanes(
                self._loop.iname,
                width,
                frozenset(self._private),
                varying,
                set(),
                accumulators,
                scope.mask,
                first,
                streamed or {},
                loaded or {},
            )
            code = self.iteration(replace(scope, lanes=lanes, mask=mask))
            if varying.isdisjoint(lanes.taken_as_uniform):
                return code

    def _element_bytes(self) -> int:
        """The commonest size among the values that the lanes load and store."""
        module, sizes = self._module, Counter[int]()
        varying = {self._loop.iname, *self._private}
        for statement in self._loop.statements:
            for node in walk((statement.target, statement.value)):
                if is_reference(node) and not varying.isdisjoint(free_names(indices(node))):
                    dtype = module.ops.computed_in(module.types.variables[name_of(node)])
                    # Masks and small integers are mostly widened before they are used.
                    sizes[min(dtype.itemsize, 8)] += 2 if dtype.kind == "f" else dtype.kind != "b"
        return max(sorted(+sizes), key=sizes.__getitem__, default=4)


def _if_long(code: Code, width: int) -> Code:
    """Where the compiler has no vectors of this width, the next loop does all the work."""
    return [cgen.Line(IF_LONG_VECTORS), *code, cgen.Line("#endif")] if width > MAX_LANES else code
