"""The conditions under which the scores that a mask hides have no effect."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from polyfuse.tracing.fusion.chains import below
from polyfuse.tracing.fusion.nests import (
    ApplyOp,
    FusedLoop,
    LiteralOp,
    LoadOp,
    Op,
    ReduceOp,
    RowOp,
    TapeOp,
)
from polyfuse.tracing.graph import (
    NO_AXES,
    DType,
    Graph,
    Node,
)
from polyfuse.tracing.masks import Bands
from polyfuse.tracing.views import View

_UNDERFLOW = -750
"""The exponential of anything below this is zero, even in float64."""


class Unbounded(Exception):
    """No bound is known for an operation."""


def constant_of(op: Op) -> Any:
    return op.value if isinstance(op, LiteralOp) else None


def loaded_view(load: LoadOp, *last: FusedLoop) -> View:
    """All that is loaded, with these loops for its last axes."""
    strides = load.access.strides
    loops = [*(loop for loop in strides if loop not in last), *last]
    return View.of([x.extent for x in loops], [strides[x] for x in loops], load.access.offset)


class ScoreBounds:
    """Nodes for numbers that bound all the values of operations. A NaN among those gives NaN."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._maxima: dict[Node, Node] = {}

    def conditions(
        self, top: Op, sums: Sequence[Op], visible: Op, hidden: Sequence[Op]
    ) -> list[Node]:
        factors = [x for each in sums for x in self._factors(each.operands[0], top)]
        tests = [self._below(self._magnitude(factor), math.inf) for factor in factors]
        for score in hidden:
            highest = self._upper(score)
            if not any(constant_of(op) == -math.inf for op in below([score])):
                self._require_shift(sums, top)
                highest = self.apply("add", highest, self._magnitude(visible))
                tests.append(self._below(highest, _UNDERFLOW))
            else:
                tests.append(self._below(highest, np.finfo(score.dtype).min))
        return tests

    def has_bands(self, load: LoadOp, bands: Bands, row: FusedLoop, column: FusedLoop) -> Node:
        graph, view = self._graph, loaded_view(load, row, column)
        operands = graph.load(load.access.buffer, view), bands.node(graph, *view.shape[-2:])
        differs = graph.apply("not_equal", bool, operands[0].layout, *operands)
        # A maximum of bytes makes better vectors than `any` does.
        return self._below(self._maximum(graph.cast(differs, np.dtype(np.uint8)), view), 1)

    def _factors(self, term: Op, top: Op) -> Iterator[Op]:
        """What a weight is multiplied by. A total is that of the visible terms too."""
        inside = below([term])
        if top not in inside and not any(isinstance(op, RowOp) for op in inside):
            yield term
        elif term.function in ("multiply", "cast", "divide"):
            if term.function == "divide" and top not in below(term.operands[1:]):
                raise Unbounded
            for operand in term.operands:
                yield from self._factors(operand, top)

    def _require_shift(self, sums: Sequence[Op], top: Op) -> None:
        """A finite score is negligible only beside the maximum itself."""
        for op in below(sums):
            is_shifted = op.function == "subtract" and isinstance(op.operands[0], RowOp)
            if is_shifted and op.operands[1] is not top:
                raise Unbounded

    def _upper(self, op: Op) -> Node:
        name = op.function
        last = constant_of(op.operands[-1]) if name else None
        if isinstance(op, LoadOp) and op.dtype.kind == "f":
            return self._largest(op, of_magnitudes=False)
        if (number := self._exact(op)) is not None:
            return number
        if name == "where":
            return self.apply("maximum", *map(self._upper, op.operands[1:]))
        is_scaled = name in ("multiply", "divide") and last is not None and last > 0
        if name and (name == "add" or is_scaled or (name == "subtract" and last is not None)):
            return self.apply(name, *map(self._upper, op.operands))
        if name == "cast" and op.operands[0].dtype.kind == "f":
            return self._graph.cast(self._upper(op.operands[0]), op.dtype)
        return self._magnitude(op)

    def _magnitude(self, op: Op) -> Node:
        if op.dtype.kind != "f":
            raise Unbounded
        if (number := self._exact(op)) is not None:
            return self.apply("absolute", number)
        if isinstance(op, LoadOp):
            return self._largest(op, of_magnitudes=True)
        if isinstance(op, ReduceOp):
            # Twice the count leaves room for rounding.
            count = self._graph.constant(op.dtype.type(2 * op.loops[0].extent), is_size=True)
            return self.apply("multiply", self._magnitude(op.operands[0]), count)
        if op.function == "cast" and op.operands[0].dtype.kind != "f":
            return self._number(2.0 ** (8 * op.operands[0].dtype.itemsize), op.dtype)
        if op.function == "divide" and self._exact(op.operands[1]) is None:
            raise Unbounded
        bounds = [self._magnitude(operand) for operand in op.operands]
        if op.function in ("add", "subtract", "multiply", "divide"):
            return self.apply("add" if op.function == "subtract" else op.function, *bounds)
        if op.function in ("negative", "absolute", "cast"):
            return self._graph.cast(bounds[0], op.dtype)
        if op.function == "tanh":
            nan_or_zero = self.apply("subtract", bounds[0], bounds[0])
            return self.apply("add", nan_or_zero, self._number(1, op.dtype))
        raise Unbounded

    def _exact(self, op: Op) -> Node | None:
        """The node of an operation that has one value."""
        if isinstance(op, LiteralOp):
            return self._graph.constant(op.value, is_size=op.is_size)
        if isinstance(op, TapeOp):
            return self._graph.tape(op.dtype, op.slot)
        if not isinstance(op, ApplyOp):
            return None
        operands = [node for node in map(self._exact, op.operands) if node is not None]
        is_one = len(operands) == len(op.operands)
        return self._graph.apply(op.name, op.dtype, NO_AXES, *operands) if is_one else None

    def _largest(self, load: LoadOp, *, of_magnitudes: bool) -> Node:
        value: Node = self._graph.load(load.access.buffer, view := loaded_view(load))
        if of_magnitudes:
            value = self._graph.apply("absolute", value.dtype, value.layout, value)
        return self._maximum(value, view) if view.shape else value

    def _maximum(self, value: Node, view: View) -> Node:
        """It is stored by itself, so that one kernel serves all the operands."""
        if value not in self._maxima:
            graph = self._graph
            largest = graph.reduce("max", value, view, range(len(view.shape)))
            memory = graph.assembled(value.dtype, 1, [(largest.layout, largest)])
            graph.origins.reasons[memory] = "it shows whether the masked scores can be left out"
            self._maxima[value] = graph.load(memory, NO_AXES)
        return self._maxima[value]

    def apply(self, name: str, *operands: Node) -> Node:
        return self._graph.apply(name, operands[0].dtype, NO_AXES, *operands)

    def _number(self, value: Any, dtype: DType) -> Node:
        return self._graph.constant(dtype.type(value))

    def _below(self, value: Node, limit: Any) -> Node:
        return self._graph.apply("less", bool, NO_AXES, value, self._number(limit, value.dtype))
