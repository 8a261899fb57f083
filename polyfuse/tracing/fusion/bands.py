"""Leaving out the scores that a causal mask or a sliding window hides.

A hidden score adds nothing only if its weight underflows to zero, and what that multiplies is
finite. So the nest comes with a condition on the largest elements of its operands.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from polyfuse.runtime.layouts import Placement
from polyfuse.runtime.symbols import traced_value
from polyfuse.tracing.fusion.chains import below, replace_uses
from polyfuse.tracing.fusion.nests import ApplyOp, Band, FusedLoop, FusedNest, LiteralOp, LoadOp, Op
from polyfuse.tracing.fusion.score_bounds import ScoreBounds, Unbounded, constant_of, loaded_view
from polyfuse.tracing.graph import DType, Graph, InputNode, Node, PositionsNode
from polyfuse.tracing.masks import Bands, has_constant_diagonals
from polyfuse.tracing.views import View, view_into

_FEWEST_HIDDEN_ROWS = 128
"""A smaller triangle does not repay checking the condition."""
_HIGHEST_FILL = -5000
"""A mask puts this or less in the place of a hidden score, or adds it."""
_MIRRORED = {"less": "greater", "less_equal": "greater_equal"}
_MIRRORED |= {b: a for a, b in _MIRRORED.items()}


def narrow_to_band(graph: Graph, nest: FusedNest) -> Node | None:
    """Restrict a chain's passes to the visible scores, if it can. Returns when that is exact."""
    assert nest.passes is not None
    top, *sums = nest.passes.reductions
    (score,), row, (column,) = top.operands, nest.passes.row, top.loops
    inside = below([score])
    ops = [op for op in nest.ops if op in inside]
    if row.extent < _FEWEST_HIDDEN_ROWS:
        return None
    loads = (op for op in ops if isinstance(op, LoadOp))
    given = {op: found for op in loads if (found := _as_traced(graph, op, row, column))}
    masks = {op: found for op in ops if (found := _of_comparison(op, row, column))} | given
    if not (ends := [end for mask in masks.values() for end in mask.ends]):
        return None
    left, right = (_settled(ops, {op: x.values[n] for op, x in masks.items()}) for n in (0, -1))
    band = Band(
        min(ends) + 1 if _is_hidden(left) else None, max(ends) if _is_hidden(right) else None
    )
    if not _is_worthwhile(band, row.extent, column.extent):
        return None
    known = {op: x for op, mask in masks.items() if (x := _throughout(mask, band)) is not None}
    visible, bounds = _settled(ops, known), ScoreBounds(graph)
    hidden = [side for side, end in zip((left, right), band) if end is not None]
    try:
        tests = bounds.conditions(top, sums, visible, hidden)
    except Unbounded:
        return None
    tests += [bounds.has_bands(op, mask, row, column) for op, mask in given.items()]
    _replace(nest, score, visible)
    nest.band = band
    return reduce(partial(bounds.apply, "bitwise_and"), tests)


def _throughout(mask: Bands, band: Band) -> Any:
    """The mask's value in the band, if it has only one there."""
    before = sum(end + 1 == band.first for end in mask.ends)
    is_one = before + sum(end == band.last for end in mask.ends) == len(mask.ends)
    return mask.values[before] if is_one else None


def _as_traced(graph: Graph, op: LoadOp, row: FusedLoop, column: FusedLoop) -> Bands | None:
    """The bands that an argument has in the traced call. Each call must show that it has them."""
    buffer = op.access.buffer
    if not isinstance(buffer, InputNode) or {row, column} - op.access.strides.keys():
        return None
    if not isinstance(array := graph.arrays[buffer.position], np.ndarray):
        return None
    place = Placement(*loaded_view(op, row, column)).with_numbers(traced_value)
    matrices = view_into(array, View(place.shape, place.strides, place.offset))
    first = matrices[(0,) * (matrices.ndim - 2)]
    if not ((bands := Bands.of(first)) and has_constant_diagonals(first)):
        return None
    # With a cache, the diagonal moves along as the rows get longer.
    last = column.extent - row.extent
    ends = [last if end == traced_value(last) else end for end in bands.ends]
    return bands._replace(ends=ends) if (matrices == first).all() else None


def _is_worthwhile(band: Band, rows: int, columns: int) -> bool:
    """A row with nothing visible is an average of its hidden terms, so there must be none."""
    first = 1 - rows if band.first is None else band.first
    last = columns - 1 if band.last is None else band.last
    triangles = min(rows, columns - last), min(rows + first, columns)
    has_no_empty_row = first <= min(last, columns - rows) and last >= 0
    return has_no_empty_row and max(triangles) >= _FEWEST_HIDDEN_ROWS


def _replace(nest: FusedNest, score: Op, visible: Op) -> None:
    def new_ones(op: Op) -> Iterator[Op]:
        if op not in old:
            old.add(op)
            for operand in op.operands:
                yield from new_ones(operand)
            yield op

    old, position = set(nest.ops), nest.ops.index(score)
    nest.ops[position:position] = new_ones(visible)
    replace_uses(nest, {score: visible})


def _constant(value: Any, dtype: DType) -> Op:
    return LiteralOp(dtype, (), np.asarray(value).astype(dtype).tobytes(), is_size=False)


def _affine(op: Op) -> dict[FusedLoop | None, int] | None:
    """An integer as multiples of loop counters, with its constant under None."""
    if op.dtype.kind != "i" or op.dtype.itemsize < 4:
        return None
    if isinstance(op, LoadOp) and isinstance(op.access.buffer, PositionsNode):
        return dict([*op.access.strides.items(), (None, op.access.offset)])
    if isinstance(op, LiteralOp):
        return {None: int(op.value)} if abs(int(op.value)) < 1 << 24 else None
    signs = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,), "cast": (1,)}
    return _combined(op.operands, signs[op.function]) if op.function in signs else None


def _combined(ops: Sequence[Op], signs: Sequence[int]) -> dict[FusedLoop | None, int] | None:
    total = Counter[FusedLoop | None]()
    for op, sign in zip(ops, signs):
        if (form := _affine(op)) is None:
            return None
        total.update({loop: sign * step for loop, step in form.items()})
    return {loop: step for loop, step in total.items() if step != 0}


def _of_comparison(op: Op, row: FusedLoop, column: FusedLoop) -> Bands | None:
    if op.function not in _MIRRORED or (form := _combined(op.operands, (1, -1))) is None:
        return None
    name, at = op.function, -form.pop(None, 0)
    if form == {column: -1, row: 1}:
        name, at = _MIRRORED[name], -at
    elif form != {column: 1, row: -1}:
        return None
    beyond = name.startswith("greater")
    return Bands([at - (name in ("less", "greater_equal"))], [not beyond, beyond])


def _settled(ops: Sequence[Op], known: Mapping[Op, Any]) -> Op:
    """The last operation, simplified for these values of some masks."""
    new = {op: _constant(value, op.dtype) for op, value in known.items()}
    for op in ops:
        if isinstance(op, ApplyOp) and op not in new and not new.keys().isdisjoint(op.operands):
            new[op] = _folded(op, [new.get(x, x) for x in op.operands])
    return new.get(ops[-1], ops[-1])


def _folded(op: ApplyOp, operands: list[Op]) -> Op:
    name, values = op.name, list(map(constant_of, operands))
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
    return ApplyOp(op.dtype, operands, name)


def _is_hidden(op: Op) -> bool:
    """Whether a score is meant to have no weight."""
    if not isinstance(op, ApplyOp):
        return isinstance(op, LiteralOp) and op.value <= _HIGHEST_FILL
    last = constant_of(op.operands[-1])
    if op.function in ("add", "cast"):
        return any(map(_is_hidden, op.operands))
    if op.function == "where":
        return all(map(_is_hidden, op.operands[1:]))
    if op.function == "subtract" and last is not None and last >= -_HIGHEST_FILL:
        return True
    is_scaled = op.function in ("multiply", "divide") and last is not None and last > 0
    return is_scaled and _is_hidden(op.operands[0])
