"""Whether a sub-nest is an instruction's. The transform asks, and the code generator asks again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import TypeCast
from polyfuse.analysis.types.inference import Types
from polyfuse.errors import TransformError
from polyfuse.ir import regions
from polyfuse.ir.conversions import is_mark
from polyfuse.ir.dtypes import DType, is_half, kind_of, widened
from polyfuse.ir.expressions import (
    Expr,
    add,
    free_names,
    identical,
    indices,
    is_integer,
    is_reference,
    linear_form,
    name_of,
    operands,
    same_operator,
    substitute,
    subtract,
)
from polyfuse.ir.listing import show
from polyfuse.ir.nest import Nest
from polyfuse.ir.regions import Region
from polyfuse.ir.statements import Statement
from polyfuse.transform.hardware.instructions import ANY_STRIDE, HardwareInstruction

Locator = Callable[[Expr], tuple[str | None, Expr]]
"""An element's address space, if that is known yet, and its offset in its array."""


class Mismatch(TransformError):
    """The message says how the sub-nest differs from the instruction's."""


class Operand(NamedTuple):
    reference: Expr
    dtype: DType
    first: Expr
    """The offset of the element at which all the instruction's loops are 0."""
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Match:
    instruction: HardwareInstruction
    loops: Mapping[str, str]
    """The kernel's loop for each of the instruction's, those over a warp included."""
    operands: Mapping[str, Operand]

    @property
    def box(self) -> Region:
        """The iterations of one whole instruction."""
        return _box(self.instruction, self.loops)


def match(
    nest: Nest,
    statement: Statement,
    instruction: HardwareInstruction,
    types: Types,
    locate: Locator,
) -> Match:
    """The statement's region may cover only part of the instruction's loops."""
    if statement.guards or statement.atomic or nest.bound_variables(statement):
        raise Mismatch("it is atomic, or data decides whether it runs")
    depth = len(instruction.loops)
    own = statement.loops[-depth:]
    inside = nest.paths[statement][-depth].statements if len(own) == depth else ()
    if [each for each in inside if not each.barrier] != [statement]:
        raise Mismatch(f"it must be alone in its {depth} innermost loops")
    problems: list[tuple[int, str]] = []
    for found in _Unifier(instruction, types).bindings(statement):
        for order in permutations(own):
            loops = dict(zip(instruction.loops, order)) | _lanes(nest, statement, instruction)
            if not statement.region.is_subset(_box(instruction, loops)):
                lengths = ", ".join(map(str, instruction.lengths.values()))
                reason = f"the loops {', '.join(loops.values())} must count from 0, to {lengths}"
                problems.append((0, reason))
                continue
            placed: dict[str, Operand] = {}
            try:
                for name, reference in found.items():
                    dtype = types.storage(name_of(reference))
                    placed[name] = _placed(instruction, loops, name, reference, dtype, locate)
            except Mismatch as problem:
                problems.append((1 + len(placed), str(problem)))
                continue
            return Match(instruction, loops, placed)
    raise Mismatch(max(problems, key=lambda problem: problem[0])[1])


def _box(instruction: HardwareInstruction, loops: Mapping[str, str]) -> Region:
    return regions.box(map(p.Variable, loops.values()), map(instruction.lengths.get, loops))


def _lanes(nest: Nest, statement: Statement, instruction: HardwareInstruction) -> dict[str, str]:
    on_axis = {nest.tags.get(name): name for name in regions.names_in(statement.region)}
    for axis, length in instruction.lanes.values():
        if axis not in on_axis:
            raise Mismatch(f"it must be in a loop of {length} iterations that is tagged {axis}")
    return {name: on_axis[axis] for name, (axis, _) in instruction.lanes.items()}


def without_widening(expr: Expr, types: Types) -> Expr:
    """What is left inside the casts that keep every value."""
    while isinstance(expr, TypeCast):
        inner = expr.child.child if is_mark(expr.child) and not expr.child.prefix else expr.child
        dtype = exact_dtype(inner, types)
        if dtype is None or not holds_all(expr.type.numpy_dtype, dtype):
            break
        expr = inner
    return expr


def exact_dtype(expr: Expr, types: Types) -> DType | None:
    """The type that holds the value as it is. A float16 is computed in float32."""
    type_ = types.if_known(expr)
    if type_ is None or type_.weak:
        return None
    is_rounded = isinstance(expr, TypeCast) or types.is_in_memory(expr)
    return type_.dtype if is_rounded else widened(type_.dtype)


def holds_all(wide: DType, narrow: DType) -> bool:
    if is_half(wide) or is_half(narrow):
        is_byte = narrow.kind in "iu" and narrow.itemsize == 1
        return (
            wide == narrow
            or is_byte
            or (is_half(narrow) and wide.kind == "f" and wide.itemsize > 2)
        )
    # NumPy calls the cast of an int64 to a float64 safe.
    is_lossy = narrow.kind in "iu" and narrow.itemsize == 8 and wide != narrow
    return bool(np.can_cast(narrow, wide)) and not is_lossy


class _Unifier:
    """Finds the kernel's element for each operand."""

    def __init__(self, instruction: HardwareInstruction, types: Types) -> None:
        self._instruction, self._types = instruction, types

    def bindings(self, statement: Statement) -> list[dict[str, Expr]]:
        instruction, types = self._instruction, self._types
        self._total = types.storage(name_of(statement.target))
        found = list(self._unify(instruction.assignment, (statement.target, statement.value), {}))
        found = [
            each
            for each in found
            if [*map(name_of, each.values())].count(statement.writes or "") == 1
        ]
        if not found:
            raise Mismatch(f"it does not compute `{instruction.statement}`, in those types")
        dtypes = [{n: types.storage(name_of(x)).name for n, x in each.items()} for each in found]
        if typed := [each for each, own in zip(found, dtypes) if own in instruction.dtypes]:
            return typed
        given = ", ".join(f"{name}: {dtype}" for name, dtype in dtypes[0].items())
        raise Mismatch(f"the instruction takes no operands of the types {given}")

    def _unify(
        self, pattern: Expr, expr: Expr, found: dict[str, Expr]
    ) -> Iterator[dict[str, Expr]]:
        if is_reference(pattern):
            name = name_of(pattern)
            is_element = (
                isinstance(expr, p.Subscript | p.Variable) and name not in self._instruction.lengths
            )
            if is_element and name_of(expr) in self._types.variables:
                yield from [found | {name: expr}] * identical(found.get(name, expr), expr)
            return
        wanted, given = operands(pattern), operands(expr)
        if self._is_widened_product(pattern, expr):
            wanted = tuple(cast.child for cast in wanted)
            given = tuple(without_widening(factor, self._types) for factor in given)
        elif not same_operator(pattern, expr):
            return
        commutes = isinstance(pattern, p.Sum | p.Product) and len(given) == 2
        for order in (given, given[::-1])[: 1 + commutes]:
            yield from self._unify_all(wanted, order, found)

    def _unify_all(
        self, wanted: Sequence[Expr], given: Sequence[Expr], found: dict[str, Expr]
    ) -> Iterator[dict[str, Expr]]:
        if not wanted:
            yield found
            return
        for more in self._unify(wanted[0], given[0], found):
            yield from self._unify_all(wanted[1:], given[1:], more)

    def _is_widened_product(self, pattern: Expr, expr: Expr) -> bool:
        """Whether it is the sum's `T(a)*T(b)`, with any casts that leave the total the same."""
        is_term = isinstance(self._instruction.assignment[1], p.Sum) and not self._instruction.code
        if not is_term or not all(
            isinstance(x, p.Product) and len(x.children) == 2 for x in (pattern, expr)
        ):
            return False
        wanted, own = pattern.children[0].type.numpy_dtype, self._types.if_known(expr)
        if own is None or own.weak:
            return False
        if kind_of(wanted) == "f":
            return widened(own.dtype) == wanted
        # A product that wraps around where the total does too adds the same.
        is_signed = own.dtype.kind == "i" or own.dtype.itemsize >= self._total.itemsize
        least = min(wanted.itemsize, self._total.itemsize)
        is_sum_exact = (
            self._total.kind in "iu" and np.result_type(own.dtype, self._total).kind in "iu"
        )
        return own.is_integer and is_signed and is_sum_exact and own.dtype.itemsize >= least


def _placed(
    instruction: HardwareInstruction,
    loops: Mapping[str, str],
    name: str,
    reference: Expr,
    dtype: DType,
    locate: Locator,
) -> Operand:
    (space, offset), wanted = locate(reference), instruction.spaces.get(name)
    if space and wanted and space != wanted:
        raise Mismatch(f"`{show(reference)}` must be in {wanted} memory, not in {space}")
    box = _box(instruction, loops)
    steps = {own: _step(offset, iname, box) for own, iname in loops.items()}
    first = add(substitute(offset, dict.fromkeys(loops.values(), 0)))
    forms = [linear_form(index) or {} for index in indices(instruction.operands[name])]
    # Each axis has a loop that takes single steps along it.
    strides = [
        next((steps[n] for n, weight in form.items() if weight == 1), None) for form in forms
    ]
    is_strided = None not in strides and all(
        step == sum((stride or 0) * form.get(own, 0) for stride, form in zip(strides, forms))
        for own, step in steps.items()
    )
    known = tuple(stride or 0 for stride in strides)
    if not is_strided or not _suits(instruction, name, known, dtype):
        moves = ", ".join(f"{loops[n]}: {'uneven' if s is None else s}" for n, s in steps.items())
        raise Mismatch(
            f"`{show(reference)}` does not lie in memory as `{show(instruction.operands[name])}` "
            f"must. Its strides are {moves}"
        )
    return Operand(reference, dtype, first, known)


def _suits(
    instruction: HardwareInstruction, name: str, strides: tuple[int, ...], dtype: DType
) -> bool:
    if instruction.lanes and instruction.spaces.get(name) == "private":
        # Registers have no layout. They only have to be distinct.
        return 0 not in strides and len(set(map(abs, strides))) == len(strides)
    unit = max(instruction.alignment // dtype.itemsize, 1)
    return any(
        all(s == w or (w is ANY_STRIDE and s % unit == 0) for s, w in zip(strides, layout))
        for layout in instruction.layouts.get(name) or [_dense(instruction, name)]
    )


def _dense(instruction: HardwareInstruction, name: str) -> tuple[int, ...]:
    strides, stride = list[int](), 1
    for index in reversed(indices(instruction.operands[name])):
        strides.insert(0, stride)
        form = linear_form(index) or {}
        stride *= 1 + sum(weight * (instruction.lengths[n] - 1) for n, weight in form.items())
    return tuple(strides)


def _step(offset: Expr, iname: str, box: Region) -> int | None:
    """How far each step of the loop moves, if that is constant."""
    terms = offset.children if isinstance(offset, p.Sum) else [offset]
    moving = add(*(term for term in terms if iname in free_names(term)))
    following = {iname: add(p.Variable(iname), 1)}
    step = subtract(substitute(moving, following), moving)
    if is_integer(step):
        return step
    if regions.to_affine(step) is None:
        return None
    span = regions.range_of(box.intersect(regions.substitute(box, following)), step)
    return span[0] if span is not None and len(span) == 1 else None
