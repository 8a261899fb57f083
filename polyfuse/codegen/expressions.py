"""A kernel's expressions as C expressions."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import LinearSubscript, TypeCast
from polyfuse.analysis import bounds
from polyfuse.analysis.types.powers import alternates, is_signed_power, with_float_operands
from polyfuse.analysis.types.promotion import BOOL, COUNT, Type, operation_type, promote
from polyfuse.codegen.bounds_checks import is_inside
from polyfuse.codegen.library import macros
from polyfuse.codegen.memory import DeclaredArray, ElementAccess
from polyfuse.codegen.module import Module, c_strides
from polyfuse.codegen.printer import infix, prefix, word
from polyfuse.codegen.scope import Scope
from polyfuse.codegen.values import ANY_LONG, INT, LONG, NotVectorizable, Value, fits
from polyfuse.codegen.vector.digits import with_digits_joined
from polyfuse.codegen.vector.peeling import settled
from polyfuse.errors import ArgumentError, KernelError
from polyfuse.ir import functions, regions
from polyfuse.ir.conversions import is_index_mark, is_mark, is_opaque
from polyfuse.ir.dtypes import is_half
from polyfuse.ir.expressions import (
    Expr,
    add,
    call,
    element,
    free_names,
    indices,
    is_constant,
    is_integer,
    is_reference,
    linear_form,
    multiply,
    name_of,
    negated,
    operands,
    subtract,
)
from polyfuse.ir.functions import addressed
from polyfuse.ir.listing import show, signed_term
from polyfuse.ir.regions import Region
from polyfuse.ir.statements import Statement

_SYMBOLS = {
    p.Product: "*",
    p.Quotient: "/",
    p.Max: "max",
    p.Min: "min",
    p.BitwiseAnd: "&",
    p.BitwiseOr: "|",
    p.BitwiseXor: "^",
    p.LeftShift: "left_shift",
    p.RightShift: "right_shift",
}
_BY_SIGN = {p.Remainder: "remainder", p.FloorDiv: "floor_divide", p.RightShift: "right_shift"}
_UINT64 = Type(np.dtype(np.uint64))
_MAX_LANE_STEP = 1 << 16
_FAR = 1 << 24
"""More than the steps of all lanes of the longest vector come to."""


@dataclass(frozen=True)
class ExpressionWriter:
    module: Module
    scope: Scope
    statement: Statement | None = None
    in_index: bool = False
    """Every integer counts as a wide one."""
    in_range: bool = False
    """The result is an index that lies inside its array."""
    first_lane: bool = False
    replaced: tuple[Expr, Value] | None = None
    """A reference whose value is already at hand."""

    def __call__(self, expr: Expr) -> Value:
        value = self._value(expr)
        if self.in_index and value.type.is_integer and not value.type.weak:
            return self.module.ops.cast(value, COUNT)
        return value

    def index(self, expr: Expr, *, in_range: bool = False) -> Value:
        value = replace(self, in_index=True, in_range=in_range)(expr)
        if value.type.kind not in "biu":
            raise KernelError(
                f"`{show(expr)}` is used as an index, but it is {value.type.dtype}. Use // to "
                "divide, or cast it with int64(...)."
            )
        return self.module.ops.cast(value, COUNT)

    def condition(self, expr: Expr) -> Value:
        return self.module.ops.cast(replace(self, in_range=False)(expr), BOOL)

    def under(self, condition: Expr, test: Value) -> ExpressionWriter:
        """For what is evaluated only where `condition`, lowered as `test`, holds."""
        scope = self.scope
        if test.width > 1:
            mask = test if scope.mask is None else self.module.ops.logical("&&", scope.mask, test)
            return replace(self, scope=replace(scope, mask=mask))
        facts = regions.to_region(condition, self.module.nest.integers)
        return self if facts is None else replace(self, scope=scope.given(facts))

    def _value(self, expr: Expr) -> Value:
        ops, calls = self.module.ops, self.module.calls
        if is_constant(expr):
            return ops.constant(expr)
        if is_reference(expr):
            return self._read(expr)
        if is_index_mark(expr):
            return self.index(expr.child)
        if is_mark(expr):
            value = replace(self, in_index=False, in_range=False)(expr.child)
            return self._hidden(value) if is_opaque(expr) else value
        if self.module.has_signed_powers:
            expr = with_float_operands(expr, self.module.types)
        if isinstance(expr, p.Sum):
            return reduce(self._add, expr.children[1:], self(expr.children[0]))
        if (operand := negated(expr)) is not None:
            return ops.negate(self(operand), in_range=self.in_range)
        if isinstance(expr, p.If):
            return self._conditional(expr)
        if isinstance(expr, p.LogicalAnd | p.LogicalOr):
            return self._logical(expr)
        if isinstance(expr, p.Comparison):
            return self._comparison(expr)
        if (array := addressed(expr)) is not None:
            return self._base_address(array)
        # Only sums and products come out right when their parts wrap around.
        writer = self if isinstance(expr, p.Product) else replace(self, in_range=False)
        parts = [writer(operand) for operand in operands(expr)]
        if is_signed_power(expr) and all(part.type.kind in "biu" for part in parts):
            parts[1] = self._natural_exponent(expr, parts)
        if isinstance(expr, p.Call):
            return calls.call(name_of(expr), parts)
        if self.in_index and type(expr) in _BY_SIGN and self._is_unsigned(expr, parts):
            left, right = (ops.cast(part, _UINT64) for part in parts)
            return ops.binary(_BY_SIGN[type(expr)], left, right)
        if type(expr) in _SYMBOLS:
            return reduce(lambda a, b: self._binary(expr, a, b), parts)
        return self._operation(expr, parts)

    def _hidden(self, value: Value) -> Value:
        """The same vector, with its origin unknown to an x86 compiler."""
        if self.module.target.kind != "cpu" or value.width not in (8, 16):
            return value
        self.module.helpers.require(macros.OPAQUE)
        return replace(value, code=call(f"pf_opaque{value.width}", value.code))

    def _base_address(self, reference: Expr) -> Value:
        """Where an array starts, as an integer, for C code that indexes it itself."""
        module, name, index = self.module, name_of(reference), indices(reference)
        anywhere, array = call(functions.ANYWHERE), module.array(name)
        if self.scope.lanes is not None:
            raise NotVectorizable("it has C code")
        if name in module.signature.layouts:
            raise ArgumentError(f"C code indexes {name!r}, so pass it with its declared strides.")
        if array.is_register or (index and index[-1] != anywhere):
            raise KernelError(f"C code indexes {name!r}, and this schedule has changed its layout.")
        first = element(name, [0 if each == anywhere else each for each in index])
        place = module.memory.element(replace(self, statement=None).address(first))
        return Value(
            module.renderer.cast(prefix("&", place), _UINT64.dtype), _UINT64, _UINT64.dtype
        )

    def _natural_exponent(self, power: Expr, parts: list[Value]) -> Value:
        """The exponent of an integer, with a check that makes the call raise if it is negative."""
        ops, exponent, mask = self.module.ops, parts[1], self.scope.mask
        is_natural = exponent.type.kind != "i" or (
            exponent.type.weak
            and (
                exponent.span[0] >= 0
                or alternates(power)
                or self._is_at_least(operands(power)[1], 0)
            )
        )
        if (
            is_natural
            or self.statement is None
            or promote(parts[0].type, exponent.type).kind == "f"
        ):
            return exponent
        self.module.checks_exponents = True
        message = (
            f"Integers to negative integer powers are not allowed, as in `{show(power)}`. "
            "Make the base a float."
        )
        # With its lowest bit gone, every natural number is below the limit.
        half = ops.binary("right_shift", exponent, ops.constant(1))
        test = is_inside(self.module, half, ops.constant(ANY_LONG[1]), mask, message)
        if test.width == 1 and mask is not None:
            test = ops.logical("&&", ops.any_lane(mask), test)
        return ops.select(test, exponent, ops.constant(0), exponent.type)

    def _is_unsigned(self, expr: Expr, parts: list[Value]) -> bool:
        """Whether it divides uint64 data, such as a hash, whose top bit is no sign."""
        left = operands(expr)[0]
        is_data = not free_names(left) <= self.module.nest.integers
        if is_data and all(part.type.is_integer for part in parts):
            # Some types go together only once they are widened.
            with suppress(KernelError):
                return self.module.types.of(left) == _UINT64
        return False

    def _binary(self, expr: Expr, a: Value, b: Value) -> Value:
        type_ = operation_type(expr, [a.type, b.type])
        return self.module.ops.binary(_SYMBOLS[type(expr)], a, b, type_, in_range=self.in_range)

    def _operation(self, expr: Expr, parts: list[Value]) -> Value:
        ops, calls = self.module.ops, self.module.calls
        type_ = operation_type(expr, [part.type for part in parts])
        if isinstance(expr, p.FloorDiv | p.Remainder):
            symbol = "remainder" if isinstance(expr, p.Remainder) else "floor_divide"
            a, b = parts
            is_natural = (
                type_.weak
                and type_.is_integer
                and (a.span[0] >= 0 or self._is_at_least(expr.numerator, 0))
                and (b.span[0] >= 1 or self._is_at_least(expr.denominator, 1))
            )
            return ops.divide(symbol, a, b, type_, is_natural=is_natural)
        if isinstance(expr, p.Power):
            return calls.power(parts[0], parts[1], type_)
        if isinstance(expr, p.LogicalNot):
            return ops.logical_not(parts[0])
        if isinstance(expr, p.BitwiseNot):
            return ops.invert(parts[0])
        if isinstance(expr, p.Lookup):
            return calls.call(expr.name, parts)
        if isinstance(expr, TypeCast) and is_half(type_.dtype):
            return ops.rounded_to_half(parts[0], type_.dtype)
        if isinstance(expr, TypeCast):
            return ops.cast(parts[0], type_)
        raise KernelError(f"polyfuse can't generate code for `{expr}`.")

    def _is_at_least(self, expr: Expr, least: int) -> bool:
        holds = regions.to_region(p.Comparison(expr, ">=", least), self.module.nest.integers)
        return holds is not None and self.scope.everywhere.is_subset(holds)

    def _add(self, total: Value, term: Expr) -> Value:
        ops = self.module.ops
        is_subtracted, rest = signed_term(term)
        value = self(rest)
        # `a - 128` has the same spelling as `a + -128`, which fits an int8.
        if is_subtracted and (is_constant(term) and not total.type.weak):
            is_subtracted = total.type.kind != "i"
            value = value if is_subtracted else self(term)
        elif is_subtracted and promote(total.type, value.type) == BOOL:
            is_subtracted, value = False, ops.negate(value)
        return ops.binary("-" if is_subtracted else "+", total, value, in_range=self.in_range)

    def _conditional(self, expr: Any) -> Value:
        ops, test = self.module.ops, self.condition(expr.condition)
        then = self.under(expr.condition, test)(expr.then)
        else_ = self.under(p.LogicalNot(expr.condition), ops.logical_not(test))(expr.else_)
        return ops.select(test, then, else_, promote(then.type, else_.type))

    def _logical(self, expr: Any) -> Value:
        ops, is_and = self.module.ops, isinstance(expr, p.LogicalAnd)
        writer, tests = self, []
        for child in expr.children:
            tests.append(writer.condition(child))
            if len(tests) < len(expr.children):
                goes_on = tests[-1] if is_and else ops.logical_not(tests[-1])
                writer = writer.under(child if is_and else p.LogicalNot(child), goes_on)
        return reduce(lambda a, b: ops.logical("&&" if is_and else "||", a, b), tests)

    def _comparison(self, expr: Any) -> Value:
        ops, lanes, writer = self.module.ops, self.scope.lanes, replace(self, in_range=False)
        if lanes is not None and lanes.iname in free_names(expr):
            holds = regions.to_region(expr, self.module.nest.integers)
            if holds is not None and self.scope.everywhere.is_subset(holds):
                return ops.constant(True)
            if holds is not None and self.scope.everywhere.is_disjoint(holds):
                return ops.constant(False)
        left, right = writer(expr.left), writer(expr.right)
        is_counting = all(side.type.weak and side.type.is_integer for side in (left, right))
        if lanes and is_counting and LONG in (left.dtype, right.dtype) and lanes.varies(expr):
            # 64-bit lanes are slow, and only the sign of the difference matters.
            difference = subtract(expr.left, expr.right)
            step = lanes.step(difference) if linear_form(difference) is not None else None
            if is_integer(step) and abs(step) <= _MAX_LANE_STEP:
                first = replace(writer, first_lane=True)(p.Max((p.Min((difference, _FAR)), -_FAR)))
                left, right = self._ramp(first, step, lanes.width), ops.constant(0)
        return ops.compare(expr.operator, left, right)

    def _ramp(self, first: Value, step: int, width: int) -> Value:
        """`first`, `first + step`, and so on."""
        reach = step * (width - 1)
        span = (first.span[0] + min(reach, 0), first.span[1] + max(reach, 0))
        dtype = INT if fits(span, INT) else LONG
        steps = self.module.renderer.vector(
            [word(str(n * step)) for n in range(width)], dtype, width
        )
        code = infix(self.module.ops.code_in(first, dtype), "+", steps)
        return Value(code, COUNT, dtype, width, span=span if fits(span, LONG) else first.span)

    def _read(self, reference: Expr) -> Value:
        module, lanes, name = self.module, self.scope.lanes, name_of(reference)
        if self.replaced is not None and reference == self.replaced[0]:
            return self.replaced[1]
        if lanes is not None and reference in lanes.loaded:
            return lanes.loaded[reference]
        if name in self.scope.values:
            module.used.add(name)
            value = self.scope.values[name]
            if lanes is None or name != lanes.iname or self.first_lane:
                return value
            return self._ramp(value, 1, lanes.width)
        if name not in module.nest.arrays:
            if name in functions.CONSTANTS:
                return module.ops.constant(functions.CONSTANTS[name])
            raise KernelError(f"{name!r} is used outside its loop, or is not declared.")
        array = module.array(name)
        if not array.is_register:
            return module.memory.load(self.address(reference))
        place, condition = self.register(reference)
        if condition is None:
            return place
        return module.ops.select(condition, place, module.ops.constant(False), place.type)

    def register(self, reference: Expr) -> tuple[Value, Value | None]:
        """A private scalar or a lane's own temporary, and what must hold before it is used."""
        name, lanes = name_of(reference), self.scope.lanes
        array, width = self.module.array(name), 1
        if lanes is not None and name in lanes.varying:
            width = lanes.width
        elif lanes is not None and name in lanes.private:
            lanes.taken_as_uniform.add(name)
        dtype = self.module.ops.computed_in(array.type)
        if not array.shape:
            return Value(word(array.c_name), array.type, dtype, width), None
        address = self.address(reference)
        if address.width > 1:
            raise NotVectorizable(f"each lane uses another element of its own {name!r}")
        code = self.module.memory.element(address)
        return Value(code, array.type, dtype, width), address.condition

    def address(self, reference: Expr, *, is_store: bool = False) -> ElementAccess:
        module, scope, name = self.module, self.scope, name_of(reference)
        ops, lanes, array = module.ops, scope.lanes, module.array(name)
        index, shape = indices(reference), bounds.extents(reference, array.shape)
        strides = array.strides
        if isinstance(reference, LinearSubscript):
            index, strides = self._unflattened(name, index[0], array)
        if lanes is not None:
            index = tuple(settled(each, scope.everywhere, module.nest.integers) for each in index)
        flat = add(*map(multiply, index, strides)) if index else 0
        if lanes and not module.helpers.on_cpu and lanes.step(flat) is None:
            flat = with_digits_joined(flat)
        step = lanes.step(flat) if lanes else 0
        width = lanes.width if lanes and lanes.varies(index) else 1

        mask = scope.mask
        if mask is not None and not is_store and self.is_always_inside(reference, shape):
            mask = None
        condition = ops.any_lane(mask) if mask is not None and width == 1 else None
        mask = mask if width > 1 else None
        for axis in self.checked_axes(reference):
            test = self._check(reference, axis, shape, mask)
            if test.width > 1:
                mask = test
            else:
                condition = test if condition is None else ops.logical("&&", condition, test)

        if lanes and step is None and module.helpers.on_cpu and (rows := lanes.as_rows(flat)):
            # Gathers from the same rows then share the work of taking the lanes apart.
            row, first, stride = map(replace(self, first_lane=False).index, rows)
            if row.width == width:
                return ElementAccess(array, row, width, None, condition, mask, rows=(first, stride))
        if width == 1 or step is None:
            offset = replace(self, first_lane=False).index(flat, in_range=True)
            if offset.width < width:
                return ElementAccess(array, offset, width, ops.constant(0), condition, mask)
            return ElementAccess(array, offset, width, None, condition, mask)
        first = replace(self, first_lane=True).index(flat, in_range=True)
        is_aligned = None
        if not module.renderer.has_unaligned_vectors and lanes and step == 1 and mask is None:
            is_aligned = module.alignment.of(array, flat, lanes)
        return ElementAccess(array, first, width, self.index(step), condition, mask, is_aligned)

    def _unflattened(self, name: str, flat: Expr, array: DeclaredArray) -> tuple[Any, Any]:
        """The indices and strides for `a[[flat]]`, which counts elements in the declared order."""
        if name not in self.module.signature.layouts:
            return (flat,), (1,)
        if len(array.shape) == 1:
            return (flat,), array.strides
        tags = self.module.nest.arrays[name].dim_tags
        steps = [tag.stride for tag in tags] if tags else c_strides(array.shape)
        index = [p.Remainder(p.FloorDiv(flat, step), n) for step, n in zip(steps, array.shape)]
        return index, array.strides

    def is_always_inside(self, reference: Expr, shape: tuple[Expr, ...]) -> bool:
        for index, extent in zip(indices(reference), shape):
            integers = self.module.nest.integers
            inside = None if extent is None else regions.inside(index, extent, integers)
            if not self._always_holds(inside):
                return False
        return len(shape) == len(indices(reference))

    def checked_axes(self, reference: Expr) -> list[int]:
        if self.statement is None or not self.module.signature.check_bounds:
            return []
        axes = sorted(self.module.bounds.checked(self.statement).get(reference, ()))
        return [axis for axis in axes if not self._is_settled(reference, axis)]

    def _is_settled(self, reference: Expr, axis: int) -> bool:
        extent = bounds.extents(reference, self.module.array(name_of(reference)).shape)[axis]
        holds = bounds.known_inside(indices(reference)[axis], extent, self.module.nest.integers)
        return self._always_holds(holds)

    def _always_holds(self, condition: Region | None) -> bool:
        """In all lanes, at the sizes that a call may have."""
        if condition is None:
            return False
        everywhere = self.scope.everywhere
        return everywhere.is_subset(condition) or everywhere.subtract(condition).is_subset(
            self.module.bounds.refused
        )

    def _check(
        self, reference: Expr, axis: int, shape: tuple[Expr, ...], mask: Value | None
    ) -> Value:
        """Whether an index is in range: a scalar for all lanes, or else `mask` narrowed."""
        module, lanes, index = self.module, self.scope.lanes, indices(reference)[axis]
        message = bounds.describe(reference, name_of(reference), axis, shape)
        step, writer = lanes.step(index) if lanes else 0, replace(self, first_lane=False)
        if lanes and mask is None and is_integer(step) and step > 0:
            # All lanes are in range if the first leaves room for the rest.
            room = self.index(subtract(shape[axis], step * (lanes.width - 1)))
            first = replace(self, first_lane=True).index(index)
            return is_inside(module, first, room, None, message)
        value = writer.index(index)
        test = is_inside(module, value, self.index(shape[axis]), mask, message)
        if value.width == 1 and mask is not None:
            return module.ops.logical("&&", module.ops.any_lane(mask), test)
        return test
