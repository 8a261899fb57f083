"""The loops and conditions of a device function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import cgen
import pymbolic.primitives as p

from polyfuse.analysis.types.promotion import BOOL
from polyfuse.codegen import ranges, tiles
from polyfuse.codegen.assignments import Code, assignment, only_if
from polyfuse.codegen.bounds_checks import all_inside
from polyfuse.codegen.declarations import temporary_declaration
from polyfuse.codegen.expressions import ExpressionWriter
from polyfuse.codegen.hardware.sub_nests import instruction_code, waits_before_barriers
from polyfuse.codegen.loop_heads import counted_loop
from polyfuse.codegen.module import Module
from polyfuse.codegen.printer import text, word
from polyfuse.codegen.ranges import Range
from polyfuse.codegen.scope import Scope
from polyfuse.codegen.shuffles import shuffled
from polyfuse.codegen.values import NotVectorizable, Value
from polyfuse.codegen.vector.loops import VectorLoop
from polyfuse.codegen.vector.prefetching import Prefetcher
from polyfuse.errors import TransformError
from polyfuse.ir import limits, regions
from polyfuse.ir.expressions import add, contains, is_integer
from polyfuse.ir.nest import Loop, Node, statements_in
from polyfuse.ir.regions import Region
from polyfuse.ir.statements import Statement
from polyfuse.target import MAX_LANES


class BodyWriter:
    def __init__(self, module: Module) -> None:
        self._module, self._nest = module, module.nest
        self._masks = 0

    def write(self, nodes: Sequence[Node], scope: Scope) -> Code:
        # Work-items may take different versions, so none of those can hold a barrier.
        runs = groupby(nodes, key=lambda node: any(s.barrier for s in statements_in([node])))
        return [line for _, run in runs for line in self._versions(list(run), scope)]

    def _versions(self, nodes: Sequence[Node], scope: Scope) -> Code:
        known = scope.values.keys() - (scope.lanes.varying if scope.lanes else ())
        full = None if scope.is_edge else tiles.full_tile(self._nest, nodes, known, scope.context)
        if full is None:
            return self._guarded(nodes, scope)
        whole = scope.given(full)
        own = [
            temporary_declaration(self._module, name)
            for name in self._private_arrays(nodes)
            if tiles.starts_afresh(self._nest, name, nodes, whole.context)
        ]
        fast = cgen.Block([*own, *self._guarded(nodes, whole)])
        edge = cgen.Block(self._guarded(nodes, replace(scope, is_edge=True)))
        return [cgen.If(text(self._test(full, scope).code), fast, edge)]

    def _private_arrays(self, nodes: Sequence[Node]) -> list[str]:
        written = {statement.writes or "" for statement in statements_in(nodes)}
        return [
            name
            for name, storage in self._module.lowered.storage.items()
            if name in written and storage.space == "private"
            if storage.shape and storage.lane_loop is None
        ]

    def _test(self, region: Region, scope: Scope) -> Value:
        writer = ExpressionWriter(self._module, scope, in_index=True)
        return writer.condition(regions.to_condition(region))

    def _guarded(self, nodes: Sequence[Node], scope: Scope) -> Code:
        """Each node under the condition that it needs, which neighbours share."""
        runs: list[tuple[Region, list[Node]]] = []
        known: dict[int, tuple[Region, Region]] = {}
        for node in nodes:
            needed = ranges.needed_by(node)
            if id(needed) not in known:
                known[id(needed)] = needed, _beyond(needed, scope.context)
            guard = known[id(needed)][1]
            if runs and self._may_share(guard, *runs[-1]):
                runs[-1][1].append(node)
            else:
                runs.append((guard, [node]))
        return [line for guard, run in runs for line in self._run(guard, run, scope)]

    def _may_share(self, guard: Region, earlier: Region, run: list[Node]) -> bool:
        if guard is not earlier and not guard.plain_is_equal(earlier):
            return False
        names = regions.names_in(guard)
        return not any(statement.writes in names for statement in statements_in(run[-1:]))

    def _run(self, guard: Region, nodes: Sequence[Node], scope: Scope) -> Code:
        def body(scope: Scope) -> Code:
            return [line for node in nodes for line in self._node(node, scope)]

        if guard is regions.EVERYWHERE:
            return body(scope)
        if guard is regions.NOWHERE:
            return []
        test = self._test(guard, scope)
        if test.width == 1:
            return only_if(test, body(scope.given(guard)))
        return self._masked(test, replace(scope, context=scope.context.intersect(guard)), body)

    def _masked(
        self, test: Value, scope: Scope, body: Callable[[Scope], Code], *, is_cheap: bool = False
    ) -> Code:
        """A cheap body runs even if no lane needs it, which saves a branch on data."""
        ops = self._module.ops
        if scope.mask is not None:
            test = ops.logical("&&", scope.mask, test)
        self._masks += 1
        name = self._module.names.own(f"mask{self._masks}")
        mask = Value(word(name), BOOL, BOOL.dtype, test.width)
        declared = f"const {ops.type_name(BOOL.dtype, test.width)} {name}"
        inside = only_if(None if is_cheap else ops.any_lane(mask), body(replace(scope, mask=mask)))
        return [cgen.Assign(declared, text(test.code)), *inside]

    def _node(self, node: Node, scope: Scope) -> Code:
        if isinstance(node, Loop):
            return self._loop(node, scope)
        if not node.barrier:
            return self._statement(node, node.guards, scope)
        if scope.lanes is not None:
            raise NotVectorizable("it has a barrier")
        if node.shuffle:
            return shuffled(ExpressionWriter(self._module, scope), node)
        if node.barrier == "warp":
            return []
        return [*waits_before_barriers(self._module), cgen.Statement(self._module.renderer.barrier)]

    def _statement(self, statement: Statement, guards: Sequence[object], scope: Scope) -> Code:
        writer = ExpressionWriter(self._module, scope, statement)
        if not guards:
            return assignment(writer, statement)
        test = writer.condition(guards[0])
        if test.width == 1:
            return only_if(test, self._statement(statement, guards[1:], scope))
        body = partial(self._statement, statement, guards[1:])
        return self._masked(test, scope, body, is_cheap=self._stays_in_registers(statement))

    def _stays_in_registers(self, statement: Statement) -> bool:
        is_plain = not contains(statement.expressions, p.Call | p.Power | p.Subscript)
        return is_plain and self._module.array(statement.writes or "").is_register

    def _loop(self, loop: Loop, scope: Scope) -> Code:
        as_loops = partial(self._plain_loop, loop, scope)
        return instruction_code(self._module, loop, scope, as_loops) or as_loops()

    def _plain_loop(self, loop: Loop, scope: Scope) -> Code:
        span, tag = ranges.loop_range(loop, scope.context), self._nest.tags[loop.iname] or ""
        if span is None:
            return []
        if scope.varies((span.first, span.stop)):
            raise NotVectorizable(
                f"the range of loop {loop.iname!r} differs between its iterations"
            )
        is_last = tag == "vec" or not any(isinstance(node, Loop) for node in loop.body)
        may_split = is_last and scope.lanes is None and not scope.is_edge and tag in ("", "vec")
        if may_split and (safe := all_inside(self._module, loop, span, scope)) is not None:
            return [self._checked_once(loop, span, scope, safe)]
        return self._tagged(loop, span, scope, tag)

    def _checked_once(self, loop: Loop, span: Range, scope: Scope, safe: Region) -> cgen.If:
        fast = self._tagged(loop, span, scope.given(safe), self._nest.tags[loop.iname] or "")
        if self._nest.tags[loop.iname] == "vec":
            slow = [VectorLoop(self._module, loop, span, scope, self.write).scalar(span)]
        else:
            slow = self._tagged(loop, span, replace(scope, is_edge=True), "")
        return cgen.If(text(self._test(safe, scope).code), cgen.Block(fast), cgen.Block(slow))

    def _tagged(self, loop: Loop, span: Range, scope: Scope, tag: str) -> Code:
        write: Callable[[Scope], Code] = partial(self.write, loop.body)
        if tag == "vec" and scope.is_edge and self._is_one_gpu_vector(span, scope):
            # A private array stays in registers only if every index is a constant.
            tag, write = "unr", VectorLoop(self._module, loop, span, scope, self.write).iteration
        if tag == "vec":
            if scope.lanes is not None:
                raise NotVectorizable(f"loop {loop.iname!r} inside it is tagged vec too")
            return VectorLoop(self._module, loop, span, scope, self.write).code()
        pragma = ""
        if tag in tiles.UNROLLED:
            span, scope = self._unrolled(loop, span, scope)
            # A CPU's compiler would spend most of its time on the few partial tiles.
            is_rare = scope.is_edge and self._module.target.kind == "cpu"
            pragma = self._module.renderer.unroll(1 if is_rare else None)
        elif tag.startswith("unr_hint"):
            pragma = self._module.renderer.unroll(int(tag[9:]) if tag[9:] else None)

        def body(inner: Scope) -> Code:
            return [*Prefetcher(self._module, loop, inner).for_strip(), *write(inner)]

        return [*[cgen.Line(pragma)] * bool(pragma), counted_loop(self._module, span, scope, body)]

    def _is_one_gpu_vector(self, span: Range, scope: Scope) -> bool:
        if self._module.target.kind != "gpu":
            return False
        trips = span.most_trips(scope.context)
        return trips is not None and trips <= MAX_LANES

    def _unrolled(self, loop: Loop, span: Range, scope: Scope) -> tuple[Range, Scope]:
        """A range of constant length that covers `span`."""
        trips = span.most_trips(scope.context)
        if not is_integer(span.first):
            fixed = regions.constant_range(scope.context.intersect(span.region), loop.iname)
            if fixed is not None and (trips is None or len(fixed) <= trips):
                span, trips = replace(span, first=fixed.start), len(fixed)
        if trips is None:
            # Simplified bounds may have lost the constant ones.
            fixed = self._nest.span(loop.iname)
            if fixed is not None:
                span, trips = replace(span, first=fixed.start), len(fixed)
        if trips is None:
            raise TransformError(
                f"Loop {loop.iname!r} can't be unrolled, because its length has no constant bound. "
                "Split it and unroll the inner loop, or tag it unr_hint."
            )
        limits.require_within(
            scope.copies * trips * sum(isinstance(node, Statement) for node in loop.body),
            limits.MAX_UNROLLED_STATEMENTS,
            f"The number of statements after unrolling loop {loop.iname!r}",
            "Unroll fewer or shorter loops.",
        )
        span = replace(span, stop=add(span.first, trips))
        return span, replace(scope, copies=scope.copies * trips)


def _beyond(needed: Region, context: Region) -> Region:
    """What is left to test of `needed` where `context` holds."""
    if context.is_subset(needed):
        return regions.EVERYWHERE
    return regions.NOWHERE if context.is_disjoint(needed) else needed.gist(context)
