"""An outline as an ordinary kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pymbolic.primitives as p
from pytools import UniqueNameGenerator

from polyfuse.adapter import ValueArg
from polyfuse.frontend.builder import InsertionPoint, KernelBuilder
from polyfuse.ir import regions
from polyfuse.ir.dtypes import is_half
from polyfuse.ir.expressions import Expr, add, element, is_integer, literal, multiply
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.reductions import OPERATIONS
from polyfuse.tracing.fusion.outline import (
    ApplyStep,
    Axes,
    Body,
    NumberStep,
    Outline,
    OutlineStep,
    PositionStep,
    ReadStep,
    ReduceStep,
    RowStep,
    WriteStep,
)
from polyfuse.tracing.graph import DType
from polyfuse.tracing.operations import expression

SUM_BLOCK = 1024
"""The most terms that are added up before their sum joins a wider total."""
_MAX_INLINE_DEPTH = 12
_WIDER: dict[Any, Any] = {np.float32: np.float64, np.complex64: np.complex128}


def write_kernel(
    name: str,
    outline: Outline,
    literals: Mapping[str, Any],
    scalars: Mapping[str, DType],
    has_float64: bool,
) -> Kernel:
    """Each of the outline's constants and scalars is among `literals` or among `scalars`.

    Some of its sizes may be among `literals` too.
    """
    return _Writer(name, outline, literals, scalars, has_float64).kernel()


def steps_in(body: Body | None) -> Iterator[OutlineStep]:
    while body is not None:
        for step in body.steps:
            yield from steps_in(step.body) if isinstance(step, ReduceStep) else ()
            yield step
        body = body.inner


class _Writer:
    def __init__(
        self,
        name: str,
        outline: Outline,
        literals: Mapping[str, Any],
        scalars: Mapping[str, DType],
        has_float64: bool,
    ) -> None:
        self._outline, self._literals, self._scalars = outline, literals, scalars
        self._has_float64 = has_float64
        self._draft = KernelBuilder(name)
        self._sizes = {iname: self._number(size) for iname, size in outline.sizes}
        sizes = (each[-1] for each in (*outline.sizes, *outline.bounds))
        self._size_names = dict.fromkeys(name for name in sizes if name not in literals)
        self._counters: dict[str, Expr] = {iname: p.Variable(iname) for iname in self._sizes}
        arrays = (array.name for array in outline.arrays)
        self._fresh = UniqueNameGenerator(
            {*scalars, *arrays, *self._sizes, *self._size_names, *outline.offsets}
        )
        self._steps = list(steps_in(outline.body))
        self._uses = Counter(operand for step in self._steps for operand in step.operands)
        self._rows = {s.source: self._fresh("row") for s in self._steps if isinstance(s, RowStep)}
        self._values: dict[int, Expr] = {}
        self._depths = Counter[int]()

    def kernel(self) -> Kernel:
        draft, steps = self._draft, self._steps
        self._write(self._outline.body, InsertionPoint())
        read, written = (
            {s.array for s in steps if isinstance(s, k)} for k in (ReadStep, WriteStep)
        )
        for name, dtype, axes, margin in self._outline.arrays:
            shape = tuple(
                add(*(self._sizes[iname] for iname in loops), 1 - len(loops) + more)
                for loops, more in zip(axes, margin)
            )
            draft.add_array(name, dtype, shape, is_input=name in read, is_output=name in written)
        draft.args += [ValueArg(name, dtype) for name, dtype in self._scalars.items()]
        draft.args += [ValueArg(name) for name in self._size_names]
        draft.args += [ValueArg(name, np.int64) for name in self._outline.offsets]
        return draft.build()

    def _temporary(self, stem: str, dtype: Any, value: Expr, place: InsertionPoint) -> Expr:
        variable = self._draft.add_temporary(self._fresh(stem), np.dtype(dtype))
        self._draft.add_assignment(variable, value, place)
        return variable

    def _enter(self, loops: tuple[str, ...], place: InsertionPoint) -> InsertionPoint:
        for iname in loops:
            region = regions.between(0, p.Variable(iname), self._sizes[iname])
            for _, operator, row, size in (x for x in self._outline.bounds if x[0] == iname):
                diagonal = add(p.Variable(row), self._number(size))
                region &= regions.compare(p.Variable(iname), operator, diagonal)
            place = self._draft.add_loop(iname, region, place)
        return place

    def _write(self, body: Body, place: InsertionPoint) -> None:
        place = self._enter(body.loops, place)
        self._write_steps(body, place)
        if body.inner is not None:
            self._write(body.inner, place)

    def _write_steps(self, body: Body, place: InsertionPoint, terms: Sequence[int] = ()) -> None:
        """`terms` are the steps whose values a reduction takes at the end of the body."""
        used_here = Counter(
            x for step in body.steps if not isinstance(step, ReduceStep) for x in step.operands
        )
        used_here.update(terms)
        written = {step.array for step in body.steps if isinstance(step, WriteStep)}
        for step in body.steps:
            number, operands = step.number, [self._values.get(x) for x in step.operands]
            if isinstance(step, WriteStep):
                self._draft.add_assignment(
                    self._element(step.array, step.axes, step.shift), operands[0], place
                )
                continue
            value = self._value(step, operands, body, place)
            depth = 1 + max((self._depths[operand] for operand in step.operands), default=0)
            if isinstance(step, ApplyStep):
                # A temporary is where a 16-bit float gets rounded.
                is_inline = (
                    self._uses[number] == used_here[number] == 1
                    and depth < _MAX_INLINE_DEPTH
                    and not is_half(step.dtype)
                    and number not in self._rows
                )
            else:
                is_inline = not isinstance(step, ReadStep) or step.array not in written
            if is_inline:
                self._depths[number] = depth if isinstance(step, ApplyStep) else 0
            else:
                value = self._temporary("t", step.dtype, value, place)
            self._values[number] = value
            if number in self._rows:
                name, shape = self._rows[number], (self._sizes[body.loops[0]],)
                self._draft.add_temporary(name, step.dtype, shape)
                self._draft.add_assignment(self._element(name, (body.loops,), [0]), value, place)

    def _element(self, name: str, axes: Axes, shift: Sequence[int]) -> Expr:
        counters = ([self._counters[iname] for iname in loops] for loops in axes)
        return element(name, [add(*terms, by) for terms, by in zip(counters, shift)])

    def _number(self, name: int | str) -> Expr:
        if isinstance(name, int):
            return name
        return literal(self._literals.get(name, p.Variable(name)))

    def _value(
        self, step: OutlineStep, operands: list[Expr], body: Body, place: InsertionPoint
    ) -> Expr:
        match step:
            case ApplyStep():
                return expression(step.name, step.dtype, operands)
            case ReadStep():
                return self._element(step.array, step.axes, step.shift)
            case RowStep():
                return self._element(self._rows[step.source], (body.loops,), [0])
            case ReduceStep():
                return self._reduce(step, place)
            case PositionStep():
                terms = [multiply(self._number(n), self._counters[i]) for i, n in step.strides]
                return expression("cast", step.dtype, [add(self._number(step.start), *terms)])
        assert isinstance(step, NumberStep)
        return self._number(step.name)

    def _reduce(self, step: ReduceStep, place: InsertionPoint) -> Expr:
        name, in_blocks, body = step.operation, step.in_blocks, step.body
        in_blocks = in_blocks and not all(is_integer(self._sizes[iname]) for iname in body.loops)
        operation, dtype = OPERATIONS[name], step.dtype
        if in_blocks and self._has_float64:
            dtype = np.dtype(_WIDER.get(dtype.type, dtype))
        total = part = self._temporary(f"{name}_of", dtype, operation.start, place)
        if in_blocks:
            blocks, inner = self._enter_blocks(body.loops, place)
            part = self._temporary("block_sum", step.dtype, operation.start, blocks)
        else:
            inner = self._enter(body.loops, place)
        self._write_steps(body, inner, step.operands)
        self._draft.add_assignment(
            part, operation.combine(part, self._values[step.operands[0]]), inner
        )
        if in_blocks:
            self._draft.add_assignment(total, operation.combine(total, part), blocks)
        if dtype == step.dtype:
            return total
        return self._temporary("t", step.dtype, expression("cast", step.dtype, [total]), place)

    def _enter_blocks(
        self, loops: tuple[str, ...], place: InsertionPoint
    ) -> tuple[InsertionPoint, InsertionPoint]:
        """The place of each block of the last long loop, and the innermost place in a block."""
        position = max(n for n, iname in enumerate(loops) if not is_integer(self._sizes[iname]))
        place, last = self._enter(loops[:position], place), loops[position]
        block, size = self._fresh(f"{last}_block"), self._sizes[last]
        first = multiply(SUM_BLOCK, p.Variable(block))
        self._counters[last] = add(first, p.Variable(last))
        blocks = self._draft.add_loop(block, regions.between(0, first, size), place)
        within = regions.between(0, p.Variable(last), SUM_BLOCK)
        within &= regions.compare(self._counters[last], "<", size)
        inner = self._draft.add_loop(last, within, blocks)
        return blocks, self._enter(loops[position + 1 :], inner)
