"""A warp's matrix product: fragments from shared memory by `ldmatrix`, and then `mma`.

A fragment of A is four registers: the upper and the lower 8 rows of the first half of the depth,
and then those of the second half. One of B is two: its halves of the depth. In each register,
thread t of a quad has the 4 bytes from 4*t on of its quad's row.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import cgen
import numpy as np
import pymbolic.primitives as p

from polyfuse.analysis.types.promotion import Type
from polyfuse.codegen.assignments import Code, only_if, store
from polyfuse.codegen.expressions import ExpressionWriter
from polyfuse.codegen.hardware.operands import address, alignment_tests, holds_throughout
from polyfuse.codegen.loop_heads import counted_loop
from polyfuse.codegen.module import Module
from polyfuse.codegen.printer import text, word
from polyfuse.codegen.ranges import Range
from polyfuse.codegen.scope import Scope
from polyfuse.codegen.targets.cuda_instructions import mma_name
from polyfuse.codegen.values import FLOAT, INT, Value
from polyfuse.ir import regions
from polyfuse.ir.expressions import Expr, add, free_names, multiply, name_of, substitute
from polyfuse.ir.listing import show
from polyfuse.ir.regions import Region
from polyfuse.ir.statements import Statement
from polyfuse.transform.hardware.matching import Match, Mismatch

_REGISTERS = {"a": 4, "b": 2}


class WarpProduct:
    """The instruction in a block of unrolled loops, each of which reuses one operand's fragments.

    Where the statement covers only a part of the rows or columns, the other totals are not stored.
    Where it covers a part of the depth, the rest of both fragments is cleared.
    """

    def __init__(
        self,
        module: Module,
        statement: Statement,
        found: Match,
        around: Sequence[str],
        scope: Scope,
    ) -> None:
        self._module, self._statement, self._found, self._scope = module, statement, found, scope
        self._around, self._loops = around, found.loops
        self._depth = found.instruction.loops["k"]
        self._moving = {
            name: [i for i in around if i in free_names(found.operands[name].first)]
            for name in "ab"
        }
        self._fragments = {name: module.names.own(f"{name}_fragments") for name in "ab"}
        self._lengths: dict[str, int] = {}

    def code(self) -> Code | None:
        """None if the block starts further in."""
        nest, context, region = self._module.nest, self._scope.context, self._statement.region
        for iname in self._around:
            span = regions.constant_range(region, iname)
            is_reusing = sum(iname in moving for moving in self._moving.values()) == 1
            if nest.tags[iname] != "unr" or not span or span.start or not is_reusing:
                return None
            self._lengths[iname] = len(span)
        steps = regions.box(map(p.Variable, self._lengths), self._lengths.values())
        box = self._found.box.intersect(steps)
        self._require_whole_warps_and_tiles(box)
        k, sides = self._loops["k"], [*self._around, *self._loops.values()]
        sides.remove(k)
        inside = context.intersect(box)
        depth = regions.without(region, sides).gist(inside)
        outputs = regions.without(region, [k])
        if not regions.intersect([inside, depth, outputs]).is_subset(region):
            raise Mismatch("the range of its sum differs among its rows or columns")
        stored = outputs.gist(inside.intersect(regions.without(region, [*sides, k])))
        declarations = [
            cgen.Statement(f"uint {array}{self._shape(name)}[{_REGISTERS[name]}]")
            for name, array in self._fragments.items()
        ]
        loads = [*self._loads("a"), *self._loads("b"), *self._clearing(depth)]
        products = self._unrolled(self._lengths, lambda scope: self._product(scope, stored))
        return [cgen.Block([*declarations, *loads, *products])]

    def _require_whole_warps_and_tiles(self, box: Region) -> None:
        for name, (axis, length) in self._found.instruction.lanes.items():
            if regions.constant_range(self._scope.context, self._loops[name]) != range(length):
                raise Mismatch(f"the group must have exactly {length} work-items along {axis}")
        writer = ExpressionWriter(self._module, self._scope.given(box))
        for operand in (self._found.operands[name] for name in "ab"):
            shape = self._module.array(name_of(operand.reference)).shape
            if not writer.is_always_inside(operand.reference, shape):
                raise Mismatch(f"a whole fragment of `{show(operand.reference)}` passes its end")
            alignment_tests(writer, self._found, operand)

    def _shape(self, name: str) -> str:
        return "".join(f"[{self._lengths[iname]}]" for iname in self._moving[name])

    def _fragment(self, scope: Scope, name: str, values: Mapping[str, Expr] | None = None) -> str:
        writer = ExpressionWriter(self._module, scope)
        index = (substitute(p.Variable(iname), values or {}) for iname in self._moving[name])
        return self._fragments[name] + "".join(f"[{text(writer.index(i).code)}]" for i in index)

    def _unrolled(
        self, lengths: Mapping[str, int], body: Callable[[Scope], Code], scope: Scope | None = None
    ) -> Code:
        if not lengths:
            return body(scope or self._scope)
        (iname, length), *rest = lengths.items()
        loop = counted_loop(
            self._module,
            Range(iname, 0, length),
            scope or self._scope,
            lambda inner: self._unrolled(dict(rest), body, inner),
        )
        return [cgen.Line(self._module.renderer.unroll()), loop]

    def _loads(self, name: str) -> Code:
        """Each thread gives the address of one row of 16 bytes. Two fragments of B share a load."""
        operand = self._found.operands[name]
        lengths = {iname: self._lengths[iname] for iname in self._moving[name]}
        quad, thread = (p.Variable(self._loops[each]) for each in ("quad", "thread"))
        row = add(multiply(4, p.Remainder(quad, 2)), thread)
        second, later = p.Remainder(p.FloorDiv(quad, 2), 2), p.FloorDiv(quad, 4)
        side, half = (second, later) if name == "a" else (0, second)
        side, k = multiply(8, side), multiply(self._depth // 2, half)
        is_transposed = operand.strides[1] != 1
        side, k = (side, add(k, row)) if is_transposed else (add(side, row), k)
        offset = add(operand.first, *map(multiply, (side, k), operand.strides))
        parts: list[dict[str, Expr]] = [{}]
        last = next(reversed(lengths), None)
        if name == "b" and last is not None and lengths[last] % 2 == 0:
            lengths[last] //= 2
            even = multiply(2, p.Variable(last))
            offset = substitute(offset, {last: add(even, later)})
            parts = [{last: add(even, n)} for n in (0, 1)]
        function = f"pf_ldmatrix_x{len(parts) * _REGISTERS[name]}{'_trans' * is_transposed}"

        def load(scope: Scope) -> Code:
            fragments = (self._fragment(scope, name, values) for values in parts)
            registers = (f"{each}[{n}]" for each in fragments for n in range(_REGISTERS[name]))
            place = address(ExpressionWriter(self._module, scope), operand.reference, offset)
            return [cgen.Statement(f"{function}({place}, {', '.join(registers)})")]

        return self._unrolled(lengths, load)

    def _clearing(self, depth: Region) -> Code:
        """What lies past the end of the sum may be a NaN, so both sides are cleared."""
        scope, k = self._scope, self._loops["k"]
        whole = holds_throughout(
            depth, regions.between(0, p.Variable(k), self._depth), [k], scope.context
        )
        if scope.context.is_subset(whole):
            return []
        writer, count = ExpressionWriter(self._module, scope, in_index=True), self._depth // 8
        masks, bits, condition = [], 32 // count, regions.to_condition(depth)
        for half in range(2):
            first = add(multiply(count, p.Variable(self._loops["thread"])), half * self._depth // 2)
            tests = (
                writer.condition(substitute(condition, {k: add(first, n)})) for n in range(count)
            )
            ones = (((1 << bits) - 1) << bits * n for n in range(count))
            masks.append(" | ".join(f"({text(t.code)} ? {x:#x}u : 0)" for t, x in zip(tests, ones)))
        kept = self._module.names.own("kept")
        code: Code = [cgen.Assign(f"const uint {kept}[2]", f"{{{', '.join(masks)}}}")]

        def clear(name: str, scope: Scope) -> Code:
            own, registers = self._fragment(scope, name), _REGISTERS[name]
            lines = (f"{own}[{n}] &= {kept}[{2 * n // registers}]" for n in range(registers))
            return list(map(cgen.Statement, lines))

        for name, moving in self._moving.items():
            code += self._unrolled({i: self._lengths[i] for i in moving}, partial(clear, name))
        return only_if(writer.condition(p.LogicalNot(regions.to_condition(whole))), code)

    def _product(self, scope: Scope, stored: Region) -> Code:
        module, (c, a, b) = self._module, (self._found.operands[name] for name in "cab")
        ops, writer, totals = (
            module.ops,
            ExpressionWriter(module, scope),
            module.names.own("totals"),
        )
        dtype = FLOAT if c.dtype == FLOAT else INT
        # The sum of one instruction can't overflow 32 bits, so a wider total takes it from 0.
        is_wider, condition = c.dtype.itemsize > dtype.itemsize, regions.to_condition(stored)
        zero, starts, stores = ops.constant(0, Type(dtype)), [], []
        for number, point in enumerate(product(range(2), repeat=2)):
            values = dict(zip((self._loops["half"], self._loops["pair"]), point))
            target = substitute(c.reference, values)
            is_stored = replace(writer, in_index=True).condition(substitute(condition, values))
            start = zero
            if not is_wider:
                start = ops.select(is_stored, ops.cast(writer(target), zero.type), zero, zero.type)
            starts.append(text(ops.code_in(start, dtype)))
            total = Value(word(f"{totals}[{number}]"), zero.type, dtype)
            total = ops.cast(total, Type(np.dtype(c.dtype)))
            total = ops.binary("+", writer(target), total) if is_wider else total
            stores += only_if(is_stored, store(writer, target, total))
        fragments = ", ".join(self._fragment(scope, name) for name in "ab")
        return [
            cgen.Assign(f"{ops.type_name(dtype)} {totals}[4]", f"{{{', '.join(starts)}}}"),
            cgen.Statement(f"{mma_name(a.dtype, b.dtype)}({totals}, {fragments})"),
            *stores,
        ]
