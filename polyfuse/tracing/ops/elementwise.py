"""Tracing ufuncs, and the other functions that work element by element."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from polyfuse.ir.dtypes import widened
from polyfuse.tracing.arrays import (
    Tracer,
    as_array,
    as_operand,
    assign,
    computed,
    handles,
    node_of,
    result_type,
    type_of,
    view_of,
)
from polyfuse.tracing.decompositions.primitives import OUTSIDE, deliver
from polyfuse.tracing.graph import DType, Node
from polyfuse.tracing.operations import (
    COMPARISONS,
    COMPOSED,
    EXPRESSIONS,
    ON_COMPLEX,
    loop_types,
    require_castable,
)
from polyfuse.tracing.scalars import Scalar, concrete
from polyfuse.tracing.trace import DerivedStorage, Trace, supported, untraceable
from polyfuse.tracing.views import View, broadcast_shape, common_order

_BOOL = np.dtype(bool)
_REDUCTIONS: dict[Any, Any] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.logical_or: np.any,
    np.logical_and: np.all,
}


def _layout(operands: Sequence[Any]) -> View:
    views = [view_of(operand) for operand in operands]
    shapes = {view.shape for view in views if view.shape}
    shape = shapes.pop() if len(shapes) == 1 else broadcast_shape([v.shape for v in views])
    return View.dense(shape, common_order(len(shape), views))


def apply(trace: Trace, name: str, operands: Sequence[Any], types: Sequence[DType]) -> Tracer:
    """`types` has the type that each operand is converted to, and then that of the result."""
    if name not in ON_COMPLEX and any(dtype.kind == "c" for dtype in types):
        raise untraceable(f"numpy.{name} of complex numbers", "Work on .real and .imag.")
    layout = _layout(operands)
    nodes = [node_of(trace, operand, dtype) for operand, dtype in zip(operands, types)]
    return computed(trace, trace.graph.apply(name, types[-1], layout, *nodes), layout)


@handles(np.copyto)
def _copy_to(
    trace: Trace, dst: Any, src: Any, casting: Any = "same_kind", where: Any = True
) -> None:
    src = as_operand(trace, src)
    if type(dst) is Tracer:
        require_castable(type_of(src), dst.dtype, casting)
        if where is not True:
            operands = [as_operand(trace, where), src, dst]
            src = apply(trace, "where", operands, [_BOOL, *[dst.dtype] * 3])
    assign(dst, src)


@handles(np.ufunc)
def _ufunc(trace: Trace, ufunc: Any, method: str, inputs: Any, options: dict[str, Any]) -> Any:
    name, outs = ufunc.__name__, options.pop("out", None) or (None,) * ufunc.nout
    if method == "reduce" and ufunc in _REDUCTIONS:
        given = {k: v for k, v in options.items() if k != "dtype" or v is not None}
        return _REDUCTIONS[ufunc](as_array(trace, inputs[0]), out=outs[0], **{"axis": 0, **given})
    if method == "outer":
        return Tracer.handlers[np.ufunc, method](trace, ufunc, *inputs, out=outs, **options)
    if ufunc in Tracer.handlers and method == "__call__":
        return Tracer.handlers[ufunc](trace, *inputs, out=outs[0], **options)
    if method != "__call__" or not (name in EXPRESSIONS or name in COMPOSED):
        raise untraceable(f"the ufunc {name}{f'.{method}' * (method != '__call__')}", OUTSIDE)
    operands = [as_operand(trace, value) for value in inputs]
    casting, where = options.pop("casting", "same_kind"), concrete(options.pop("where", True))
    types = _loop_types(ufunc, operands, options.pop("dtype", None), casting)
    for option in options:
        raise untraceable(f"numpy.{name} with {option}=", OUTSIDE)
    has_integer_exponent = name == "power" and types[1].kind == "i"
    if has_integer_exponent and type(operands[1]) is not Tracer and operands[1] < 0:
        raise ValueError("Integers to negative integer powers are not allowed.")
    if name in COMPOSED:
        results = _composed(trace, name, operands, types)
    else:
        results = [apply(trace, name, operands, types)]
    results = [deliver(result, out, casting, where) for result, out in zip(results, outs)]
    return results[0] if ufunc.nout == 1 else tuple(results)


def _loop_types(ufunc: Any, operands: Sequence[Any], dtype: Any, casting: str) -> list[DType]:
    given = [type_of(operand) for operand in operands]
    types = list(map(supported, loop_types(ufunc, given, dtype, casting)))
    if ufunc.__name__ in COMPARISONS and all(np.dtype(kind).kind in "iu" for kind in given):
        # NumPy compares with a Python integer exactly, even if it doesn't fit the array's type.
        for position, operand in enumerate(operands):
            if given[position] is int:
                types[position] = _type_that_holds(operand, types[position])
    return types


def _type_that_holds(number: Any, preferred: DType) -> DType:
    choices = [(np.iinfo(dtype), np.dtype(dtype)) for dtype in (preferred, np.int64, np.uint64)]

    def choose(value: int) -> DType:
        fitting = (dtype for info, dtype in choices if info.min <= value <= info.max)
        return next(fitting, np.dtype(np.float64))

    return number._fixed(choose) if type(number) is Scalar else choose(number)


def _composed(trace: Trace, name: str, operands: Sequence[Any], types: list[DType]) -> list[Tracer]:
    # NumPy computes a half-precision function in single precision, and rounds once.
    typed = [
        computed(trace, node_of(trace, operand, dtype), _layout([operand])).astype(widened(dtype))
        for operand, dtype in zip(operands, types)
    ]
    results, layout = COMPOSED[name](*typed), _layout(operands)
    pairs = zip(results if type(results) is tuple else [results], types[len(operands) :])
    return [computed(trace, node_of(trace, result, dtype), layout) for result, dtype in pairs]


@handles(np.where)
def _where(trace: Trace, condition: Any, *choices: Any) -> Tracer:
    if len(choices) != 2:
        raise untraceable("numpy.where with one argument", "Give it the two values to choose from.")
    operands = [as_operand(trace, value) for value in (condition, *choices)]
    dtype = result_type(operands[1:])
    for position in (1, 2):
        # Unlike a ufunc, np.where wraps a Python integer that doesn't fit.
        if type_of(operands[position]) is int and dtype.kind in "iu" and dtype != np.uint64:
            operands[position] = np.int64(0) + operands[position]
    result = apply(trace, "where", operands, [_BOOL, dtype, dtype, dtype])
    result._is_scalar = False
    return result


def _complex_part(trace: Trace, name: str, value: Tracer) -> Tracer:
    dtype, layout = np.finfo(value.dtype).dtype, _layout([value])

    def part() -> Node:
        return trace.graph.apply(name, dtype, layout, node_of(trace, value, value.dtype))

    # In NumPy it is a view. A write that didn't reach the complex array must not pass.
    storage = DerivedStorage(trace, dtype, layout, part)
    return Tracer(storage, layout, is_scalar=not layout.shape, is_writable=False)


@handles(np.real)
def _real(trace: Trace, val: Tracer) -> Tracer:
    return _complex_part(trace, "real", val) if val.dtype.kind == "c" else val


@handles(np.imag)
def _imag(trace: Trace, val: Tracer) -> Any:
    return _complex_part(trace, "imag", val) if val.dtype.kind == "c" else np.zeros_like(val)


@handles(np.astype)
def _astype(trace: Trace, x: Tracer, dtype: Any, *, copy: bool = True) -> Tracer:
    return x.astype(dtype, copy=copy)


@handles(np.result_type)
def _result_type(trace: Trace, *values: Any) -> Any:
    return np.result_type(*(x.dtype if type(x) is Tracer else concrete(x) for x in values))
