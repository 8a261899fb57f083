"""Ufuncs, and the other functions that work element by element."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from polyfuse.imperative.ir.buffers import Buffer, Reshaped
from polyfuse.imperative.ir.expressions import (
    BOOL,
    Expr,
    any_of,
    apply,
    cast,
    compare,
    constant,
    dtype_of,
    value_of,
)
from polyfuse.imperative.ir.expressions import where as choose
from polyfuse.imperative.values.arrays import (
    as_array,
    assign,
    broadcast,
    common_shape,
    copied,
    order_of,
    result_of,
    tabulated,
)
from polyfuse.imperative.values.builder import Unsupported, builder, raises
from polyfuse.imperative.values.kinds import as_dtype, converted, for_each_kind, truth, typed
from polyfuse.imperative.values.symbolic import (
    HANDLERS,
    Array,
    Number,
    as_number,
    handles,
    is_number,
    supported,
)
from polyfuse.ir.dtypes import DType
from polyfuse.tracing.decompositions.primitives import deliver
from polyfuse.tracing.operations import (
    COMPARISONS,
    COMPOSED,
    COSTLY,
    EXPRESSIONS,
    ON_COMPLEX,
    loop_types,
    promoted,
    require_castable,
)

_MOST_FACTORS = 16


def as_operand(value: Any) -> Array | Number:
    return as_number(value) if is_number(value) else as_array(value)


def _type_choices(operand: Array | Number) -> list[Any]:
    """A dtype, or the type of a Python number, which takes the precision of what it meets."""
    if isinstance(operand, Array):
        return [operand.dtype]
    return [kind if kind in (int, float, complex) else np.dtype(kind) for kind in operand.kinds]


def _same_for_all_types(resolve: Callable[..., Any], operands: Sequence[Any]) -> Any:
    first, *others = (resolve(*each) for each in itertools.product(*map(_type_choices, operands)))
    if any(other != first for other in others):
        raise Unsupported("the dtype of an array depends on the path")
    return first


def result_type(*values: Any) -> DType:
    operands = list(map(as_operand, values))
    return _same_for_all_types(lambda *types: supported(promoted(types)), operands)


def _loop_types(ufunc: Any, operands: Sequence[Any], dtype: Any) -> list[DType]:
    def resolve(*given: Any) -> list[DType]:
        if ufunc.__name__ in COMPARISONS and all(np.dtype(x).kind in "iu" for x in given):
            # Integers of any two types compare exactly.
            return [*map(supported, given), BOOL]
        return list(map(supported, loop_types(ufunc, given, dtype, "same_kind")))

    return _same_for_all_types(resolve, operands)


def _expression(name: str, dtype: DType, *operands: Expr) -> Expr:
    if dtype == BOOL and name in ("add", "maximum", "fmax", "multiply", "minimum", "fmin"):
        name = "bitwise_or" if name in ("add", "maximum", "fmax") else "bitwise_and"
    if name == "square":
        name, operands = "multiply", operands * 2
    if dtype.kind in "biu" and name in ("floor", "ceil", "trunc", "conjugate"):
        return operands[0]
    if name == "power" and (result := by_multiplying(dtype, *operands)) is not None:
        return result
    return apply(name, dtype, *operands)


def by_multiplying(dtype: DType, base: Expr, exponent: Expr) -> Expr | None:
    """A small constant power. That of a float may be negative, or end in a half."""
    known, multiply = value_of(exponent), partial(apply, "multiply", dtype)
    if known == 0.5:
        return apply("sqrt", dtype, base)
    if dtype.kind == "c" or known is None or not 0 < abs(known) <= _MOST_FACTORS or known * 2 % 1:
        return multiply(base, base) if known == 2 else None
    if known < 0 and dtype.kind != "f":
        return None
    factors, square = [], base
    builder().rounds_otherwise |= dtype.kind == "f"
    if known % 1:
        # The power of -inf is that of inf, and no power of -0.0 is negative.
        square = apply("absolute", dtype, base)
        is_infinite = apply("isinf", BOOL, base)
        is_special = any_of(is_infinite, compare("equal", base, constant(0, dtype)))
        factors.append(apply("sqrt", dtype, choose(is_special, square, base)))
    for bit in reversed(f"{int(abs(known)):b}"):
        factors += [square] * int(bit)
        square = multiply(square, square)
    result = reduce(multiply, factors)
    return apply("divide", dtype, constant(1, dtype), result) if known < 0 else result


def mapped(name: str, operands: Sequence[Array | Number], types: Sequence[DType]) -> Any:
    """`types` has the type that each operand is converted to, and then that of the result."""
    if name not in ON_COMPLEX and any(dtype.kind == "c" for dtype in types):
        raise Unsupported(f"it takes numpy.{name} of complex numbers")
    arrays = [each for each in operands if isinstance(each, Array)]
    shape = common_shape([array.extents for array in arrays] or [()])
    sources = [
        broadcast(each, shape) if isinstance(each, Array) else as_dtype(each, dtype)
        for each, dtype in zip(operands, types)
    ]

    def element(indices: Sequence[Expr]) -> Expr:
        values = (each.at(indices) if isinstance(each, Array) else each for each in sources)
        return _expression(name, types[-1], *map(cast, values, types))

    result = result_of(shape, types[-1], element, order_of(len(shape), *arrays))
    if isinstance(result, Array):
        parts = (x.identity if isinstance(x, Array) else y for x, y in zip(operands, sources))
        result.notes["recipe"] = (name, *types, *parts)
        # With a sparse mask, most of a costly function's work would be thrown away.
        is_product = name == "power" and getattr(element([0] * len(shape)), "name", "") != name
        if name not in COSTLY or is_product:
            _follow_selection(result, name, operands, types)
    return result


def _follow_selection(result: Array, name: str, operands: Any, types: Sequence[DType]) -> None:
    """`f(x[mask])` is `f(x)[mask]`, which a masked store or a sum can use without packing."""
    selections = [each.noted("selection") for each in operands if isinstance(each, Array)]
    if all(selections) and len({each.mask.identity for each in selections}) == 1:
        whole = [x.noted("selection").source if isinstance(x, Array) else x for x in operands]
        result.notes["selection"] = selections[0]._replace(source=mapped(name, whole, types))


def of_numbers(ufunc: Any, dtype: Any, *operands: Number) -> Number:
    name, types = ufunc.__name__, _loop_types(ufunc, operands, dtype)
    if name not in ON_COMPLEX and any(each.kind == "c" for each in types):
        raise Unsupported(f"it takes numpy.{name} of complex numbers")
    values = [
        typed(x) if name in COMPARISONS and own.kind in "iu" else converted(x, own)
        for x, own in zip(operands, types)
    ]
    if name == "power" and types[1].kind == "i":
        _require_exponents(apply("greater_equal", BOOL, values[1], constant(0, types[1])))
    return Number(_expression(name, types[-1], *values), types[-1].type)


def _require_exponents(are_not_negative: Expr) -> None:
    message = "Integers to negative integer powers are not allowed."
    builder().require(are_not_negative, raises(ValueError, message))


def _call(ufunc: Any, inputs: Sequence[Any], dtype: Any) -> Sequence[Any]:
    name, operands = ufunc.__name__, list(map(as_operand, inputs))
    if name in COMPOSED:
        types = _loop_types(ufunc, operands, dtype)
        results = COMPOSED[name](*(x.astype(own) for x, own in zip(map(as_array, operands), types)))
        pairs = zip(results if type(results) is tuple else [results], types[len(operands) :])
        return [_scalar_or_array(as_array(x).astype(own)) for x, own in pairs]
    if all(isinstance(each, Number) for each in operands):
        return [for_each_kind(partial(of_numbers, ufunc, dtype), *operands)]
    types = _loop_types(ufunc, operands, dtype)
    if name == "power" and types[1].kind == "i":
        _require_exponents(truth(np.all(operands[1] >= 0)))
    return [mapped(name, operands, types)]


def _require_casting(ufunc: Any, inputs: Sequence[Any], dtype: Any, casting: Any) -> None:
    """NumPy's own error, if the rule forbids a conversion that an input needs."""
    for given in itertools.product(*(_type_choices(as_operand(each)) for each in inputs)):
        loop_types(ufunc, given, dtype, casting)


def _scalar_or_array(value: Any) -> Any:
    return as_number(value) if isinstance(value, Array) and not value.ndim else value


@handles(np.copyto)
def _copy_to(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    src = as_operand(src)
    for kind in _type_choices(src):
        require_castable(kind, dst.dtype, casting)
    if where is not True:
        src = mapped("where", [as_operand(where), src, dst], [BOOL, *[dst.dtype] * 3])
    assign(dst, src if isinstance(src, Array) else Number(as_dtype(src, dst.dtype), dst.dtype.type))


@handles(np.ufunc)
def _ufunc(ufunc: Any, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
    outs = out if isinstance(out, tuple) else (out,) * ufunc.nout
    if method == "__call__" and len(inputs) > ufunc.nin:
        inputs, outs = inputs[: ufunc.nin], inputs[ufunc.nin :]
    if handler := HANDLERS.get(ufunc if method == "__call__" else (np.ufunc, method)):
        first = () if method == "__call__" else (ufunc,)
        options |= {} if outs[0] is None else {"out": outs if ufunc.nout > 1 else outs[0]}
        return handler(*first, *inputs, **options)
    if method != "__call__" or not (ufunc.__name__ in EXPRESSIONS or ufunc.__name__ in COMPOSED):
        raise Unsupported(f"it calls the ufunc {ufunc.__name__}.{method}".removesuffix(".__call__"))
    casting, where = options.pop("casting", "same_kind"), options.pop("where", True)
    dtype = options.pop("dtype", None)
    if casting != "same_kind":
        _require_casting(ufunc, inputs, dtype, casting)
    results = _call(ufunc, inputs, dtype)
    for option in options:
        raise Unsupported(f"it calls numpy.{ufunc.__name__} with {option}=")
    results = [deliver(result, each, casting, where) for result, each in zip(results, outs)]
    return results[0] if ufunc.nout == 1 else tuple(results)


@handles(np.where)
def _where(condition: Any, *choices: Any) -> Any:
    if not choices:
        return HANDLERS[np.nonzero](condition)
    dtype, operands = result_type(*choices), list(map(as_operand, (condition, *choices)))
    for n in (1, 2):
        # Unlike a ufunc, np.where wraps a Python integer that doesn't fit.
        if isinstance(each := operands[n], Number) and each.kinds == (int,):
            operands[n] = Number(each.expr, dtype_of(each.expr).type)
    return as_array(mapped("where", operands, [BOOL, dtype, dtype, dtype]))


@handles(np.ndarray.astype, np.astype)
def _astype(x: Any, dtype: Any, order: Any = "K", *, copy: bool = True) -> Any:
    dtype = supported(dtype)
    if x.dtype.kind == "c" and dtype.kind in "iuf":
        raise Unsupported("it converts complex numbers to real ones")
    if not isinstance(x, Array):
        return for_each_kind(lambda each: Number(cast(typed(each), dtype), dtype.type), x)
    return x if not copy and dtype == x.dtype and order == "K" else copied(x, dtype, order)


def _part(name: str, val: Any) -> Any:
    if is_number(val):
        return for_each_kind(partial(_part_of_number, name), val)
    if val.dtype.kind != "c":
        return val if name == "real" else np.broadcast_to(np.zeros_like(val), val.shape)
    dtype, own = np.finfo(val.dtype).dtype, val.buffer
    if type(own) is Buffer and not own.title:
        # Nothing else can reach an array that has no name, so a copy will do, and that fuses.
        result = tabulated(val.extents, dtype, lambda at: apply(name, dtype, val.at(at)))
        builder().maybe_views.append((result.buffer, own, builder().line))
        return result
    layout = dtype, own.shape, tuple(2 * stride for stride in own.strides)
    offset = 2 * own.address(()) + int(name == "imag")
    parts = Reshaped(own.stem, next(builder().numbers), *layout, own.root, offset)
    return Array(parts, val.extents, val.locate, is_writable=val.is_writable)


def _part_of_number(name: str, value: Number) -> Number:
    if value.dtype.kind != "c":
        kind = int if value.kind is bool else value.kind
        return Number(cast(typed(value) if name == "real" else 0, np.dtype(kind)), kind)
    dtype = np.finfo(value.dtype).dtype
    return Number(apply(name, dtype, typed(value)), float if value.kind is complex else dtype.type)


handles(np.real)(partial(_part, "real"))
handles(np.imag)(partial(_part, "imag"))


@handles(np.result_type)
def _result_type(*values: Any) -> DType:
    return result_type(
        *(x if isinstance(x, Array) or is_number(x) else np.dtype(x).type(0) for x in values)
    )
