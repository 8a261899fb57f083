"""Leaving out the scores that a causal mask or a sliding window hides.

A hidden score adds nothing only if its weight underflows to zero, and what that multiplies is
finite. So the nest comes with a condition on the largest elements of its operands.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from polyfuse.tracing.fusion.chains import below, prune
from polyfuse.tracing.fusion.nests import Band, Loop, Nest, Op
from polyfuse.tracing.graph import NO_AXES, Constant, DType, Graph, Node, Reduction
from polyfuse.tracing.views import View

_FEWEST_HIDDEN_ROWS = 128
"""A smaller triangle does not repay checking the condition."""
_HIGHEST_FILL = -5000
"""A mask puts this or less in the place of a hidden score, or adds it."""
_UNDERFLOW = -750
"""The exponential of anything below this is zero, even in float64."""
_MIRRORED = {"less": "greater", "less_equal": "greater_equal"}
_MIRRORED |= {b: a for a, b in _MIRRORED.items()}


class _Unbounded(Exception):
    """No bound is known for an operation."""


def narrow_to_band(graph: Graph, nest: Nest) -> Node | None:
    """Restrict a chain's passes to the visible scores, if it can. Returns when that is exact."""
    assert nest.passes is not None
    top, *sums = nest.passes.reductions
    (score,), row, (column,) = top.operands, nest.passes.row, top.loops
    inside = below([score])
    ops = [op for op in nest.ops if op in inside]
    cuts = {op: cut for op in ops if (cut := _cut(op, row, column)) is not None}
    if not cuts:
        return None
    lowest, highest = (pick(at for at, _ in cuts.values()) for pick in (min, max))
    left = _settled(ops, {op: not beyond for op, (_, beyond) in cuts.items()})
    right = _settled(ops, {op: beyond for op, (_, beyond) in cuts.items()})
    band = Band(lowest + 1 if _is_hidden(left) else None, highest if _is_hidden(right) else None)
    if not _is_worthwhile(band, row.extent, column.extent):
        return None
    known = {op: beyond for op, (at, beyond) in cuts.items() if at + 1 == band.first}
    known |= {op: not beyond for op, (at, beyond) in cuts.items() if at == band.last}
    visible = _settled(ops, known)
    hidden = [side for side, end in zip((left, right), band) if end is not None]
    try:
        is_exact = _Bounds(graph).condition(top, sums, visible, hidden)
    except _Unbounded:
        return None
    _replace(nest, score, visible)
    nest.band = band
    return is_exact


def _is_worthwhile(band: Band, rows: int, columns: int) -> bool:
    """A row with nothing visible is an average of its hidden terms, so there must be none."""
    first = 1 - rows if band.first is None else band.first
    last = columns - 1 if band.last is None else band.last
    triangles = min(rows, columns - last), min(rows + first, columns)
    has_no_empty_row = first <= min(last, columns - rows) and last >= 0
    return has_no_empty_row and max(triangles) >= _FEWEST_HIDDEN_ROWS


def _replace(nest: Nest, score: Op, visible: Op) -> None:
    def new_ones(op: Op) -> Iterator[Op]:
        if op not in old:
            old.add(op)
            for operand in op.operands:
                yield from new_ones(operand)
            yield op

    old, position = set(nest.ops), nest.ops.index(score)
    nest.ops[position:position] = new_ones(visible)
    for op in nest.ops:
        op.operands = [visible if x is score else x for x in op.operands]
        op.detail = visible if op.detail is score else op.detail
    prune(nest)


def _value(op: Op) -> Any:
    return np.frombuffer(op.detail.bits, op.dtype)[0] if op.kind == "constant" else None


def _constant(value: Any, dtype: DType) -> Op:
    return Op("constant", dtype, (), Constant(np.asarray(value).astype(dtype).tobytes(), False))


def _affine(op: Op) -> dict[Loop | None, int] | None:
    """An integer as multiples of loop counters, with its constant under None."""
    if op.dtype.kind != "i" or op.dtype.itemsize < 4:
        return None
    if op.kind == "load" and op.detail.buffer.kind == "positions":
        return {**op.detail.strides, None: op.detail.offset}
    if op.kind == "constant":
        return {None: int(_value(op))} if abs(int(_value(op))) < 1 << 24 else None
    signs = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,), "cast": (1,)}
    return (
        _combined(op.operands, signs[op.detail])
        if op.kind == "apply" and op.detail in signs
        else None
    )


def _combined(ops: Sequence[Op], signs: Sequence[int]) -> dict[Loop | None, int] | None:
    total = Counter[Loop | None]()
    for op, sign in zip(ops, signs):
        if (form := _affine(op)) is None:
            return None
        total.update({loop: sign * step for loop, step in form.items()})
    return {loop: step for loop, step in total.items() if step != 0}


def _cut(op: Op, row: Loop, column: Loop) -> tuple[int, bool] | None:
    """For a comparison that changes beyond a diagonal: that, and its value beyond."""
    is_comparison = op.kind == "apply" and op.detail in _MIRRORED
    if not is_comparison or (form := _combined(op.operands, (1, -1))) is None:
        return None
    name, at = op.detail, -form.pop(None, 0)
    if form == {column: -1, row: 1}:
        name, at = _MIRRORED[name], -at
    elif form != {column: 1, row: -1}:
        return None
    return at - (name in ("less", "greater_equal")), name.startswith("greater")


def _settled(ops: Sequence[Op], known: Mapping[Op, bool]) -> Op:
    """The last operation, simplified for these values of some comparisons."""
    new = {op: _constant(value, op.dtype) for op, value in known.items()}
    for op in ops:
        if op.kind == "apply" and op not in new and not new.keys().isdisjoint(op.operands):
            new[op] = _folded(op, [new.get(x, x) for x in op.operands])
    return new.get(ops[-1], ops[-1])


def _folded(op: Op, operands: list[Op]) -> Op:
    name, values = op.detail, list(map(_value, operands))
    if name == "where" and values[0] is not None:
        return operands[1 if values[0] else 2]
    if not any(value is None for value in values) and (name == "cast" or hasattr(np, name)):
        with np.errstate(all="ignore"):
            return _constant(values[0] if name == "cast" else getattr(np, name)(*values), op.dtype)
    for position, value in enumerate(values if len(values) == 2 else ()):
        if value is None:
            continue
        if op.dtype == bool and name in ("bitwise_and", "bitwise_or"):
            return operands[position if value == (name == "bitwise_or") else 1 - position]
        neutral = {"add": 0, "multiply": 1, **({"subtract": 0} if position else {})}
        if name in neutral and value == neutral[name]:
            return operands[1 - position]
    return Op("apply", op.dtype, operands, name)


def _is_hidden(op: Op) -> bool:
    """Whether a score is meant to have no weight."""
    if op.kind != "apply":
        return op.kind == "constant" and _value(op) <= _HIGHEST_FILL
    last = _value(op.operands[-1])
    if op.detail in ("add", "cast"):
        return any(map(_is_hidden, op.operands))
    if op.detail == "where":
        return all(map(_is_hidden, op.operands[1:]))
    if op.detail == "subtract" and last is not None and last >= -_HIGHEST_FILL:
        return True
    is_scaled = op.detail in ("multiply", "divide") and last is not None and last > 0
    return is_scaled and _is_hidden(op.operands[0])


class _Bounds:
    """Nodes for numbers that bound all the values of operations. A NaN among those gives NaN."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._extremes: dict[Node, Node] = {}

    def condition(self, top: Op, sums: Sequence[Op], visible: Op, hidden: Sequence[Op]) -> Node:
        factors = [x for each in sums for x in self._factors(each.operands[0], top)]
        tests = [self._below(self._magnitude(factor), math.inf) for factor in factors]
        for score in hidden:
            highest = self._upper(score)
            if not any(_value(op) == -math.inf for op in below([score])):
                self._require_shift(sums, top)
                highest = self._apply("add", highest, self._magnitude(visible))
                tests.append(self._below(highest, _UNDERFLOW))
            else:
                tests.append(self._below(highest, np.finfo(score.dtype).min))
        while len(tests) > 1:
            tests.append(self._apply("bitwise_and", tests.pop(), tests.pop()))
        return tests[0]

    def _factors(self, term: Op, top: Op) -> Iterator[Op]:
        """What a weight is multiplied by. A total is that of the visible terms too."""
        inside = below([term])
        if top not in inside and not any(op.kind == "row" for op in inside):
            yield term
        elif term.kind == "apply" and term.detail in ("multiply", "cast", "divide"):
            if term.detail == "divide" and top not in below(term.operands[1:]):
                raise _Unbounded
            for operand in term.operands:
                yield from self._factors(operand, top)

    def _require_shift(self, sums: Sequence[Op], top: Op) -> None:
        """A finite score is negligible only beside the maximum itself."""
        for op in below(sums):
            is_shifted = op.detail == "subtract" and op.operands[0].kind == "row"
            if is_shifted and op.operands[1] is not top:
                raise _Unbounded

    def _upper(self, op: Op) -> Node:
        name, last = (op.detail, _value(op.operands[-1])) if op.kind == "apply" else (None, None)
        if op.kind == "load" and op.dtype.kind == "f":
            return self._largest(op, of_magnitudes=False)
        if (number := self._exact(op)) is not None:
            return number
        if name == "where":
            return self._apply("maximum", *map(self._upper, op.operands[1:]))
        is_scaled = name in ("multiply", "divide") and last is not None and last > 0
        if name == "add" or is_scaled or (name == "subtract" and last is not None):
            return self._apply(op.detail, *map(self._upper, op.operands))
        if name == "cast" and op.operands[0].dtype.kind == "f":
            return self._graph.cast(self._upper(op.operands[0]), op.dtype)
        return self._magnitude(op)

    def _magnitude(self, op: Op) -> Node:
        if op.dtype.kind != "f":
            raise _Unbounded
        if (number := self._exact(op)) is not None:
            return self._apply("absolute", number)
        if op.kind == "load":
            return self._largest(op, of_magnitudes=True)
        if op.kind == "reduce":
            # Twice the count leaves room for rounding.
            count = self._graph.constant(op.dtype.type(2 * op.loops[0].extent), is_size=True)
            return self._apply("multiply", self._magnitude(op.operands[0]), count)
        if op.detail == "cast" and op.operands[0].dtype.kind != "f":
            return self._number(2.0 ** (8 * op.operands[0].dtype.itemsize), op.dtype)
        if op.detail == "divide" and self._exact(op.operands[1]) is None:
            raise _Unbounded
        bounds = [self._magnitude(operand) for operand in op.operands]
        if op.detail in ("add", "subtract", "multiply", "divide"):
            return self._apply("add" if op.detail == "subtract" else op.detail, *bounds)
        if op.detail in ("negative", "absolute", "cast"):
            return self._graph.cast(bounds[0], op.dtype)
        if op.detail == "tanh":
            nan_or_zero = self._apply("subtract", bounds[0], bounds[0])
            return self._apply("add", nan_or_zero, self._number(1, op.dtype))
        raise _Unbounded

    def _exact(self, op: Op) -> Node | None:
        """The node of an operation that has one value."""
        if op.kind not in ("constant", "scalar", "apply"):
            return None
        operands = [node for node in map(self._exact, op.operands) if node is not None]
        is_one = len(operands) == len(op.operands)
        return self._graph.node(op.kind, op.dtype, NO_AXES, operands, op.detail) if is_one else None

    def _largest(self, load: Op, *, of_magnitudes: bool) -> Node:
        """It is stored by itself, so that one kernel serves all the operands."""
        graph, access, dtype = self._graph, load.detail, load.dtype
        view = View.of(
            [x.extent for x in access.strides], [*access.strides.values()], access.offset
        )
        value = graph.load(access.buffer, view)
        if of_magnitudes:
            value = graph.node("apply", dtype, value.layout, [value], "absolute")
        if view.shape and value not in self._extremes:
            detail = Reduction("max", tuple(view.order), view.shape, False, False)
            layout = View.dense((1,) * len(view.shape))
            largest = graph.node("reduce", dtype, layout, [value], detail)
            memory = graph.assembled(dtype, 1, [(layout, largest)])
            graph.origins.reasons[memory] = "it shows whether the masked scores can be left out"
            self._extremes[value] = graph.load(memory, NO_AXES)
        return self._extremes.get(value, value)

    def _apply(self, name: str, *operands: Node) -> Node:
        return self._graph.node("apply", operands[0].dtype, NO_AXES, operands, name)

    def _number(self, value: Any, dtype: DType) -> Node:
        return self._graph.constant(dtype.type(value))

    def _below(self, value: Node, limit: Any) -> Node:
        operands = (value, self._number(limit, value.dtype))
        return self._graph.node("apply", np.dtype(bool), NO_AXES, operands, "less")
