"""ATen's operators on tracers. Each takes what is known of its result, and then its arguments.

A name without an overload stands for all of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from polyfuse.ir.dtypes import is_inexact, widened
from polyfuse.tracing.arrays import Tracer, computed, node_of
from polyfuse.tracing.graph import DType
from polyfuse.tracing.ops.elementwise import apply
from polyfuse.tracing.scalars import concrete
from polyfuse.tracing.tensors import promoted_type
from polyfuse.tracing.trace import ACTIVE
from polyfuse.tracing.views import View

Table = dict[str, Callable[..., Any]]


class ResultFormat(NamedTuple):
    dtype: DType
    order: tuple[int, ...] | None
    """Its axes from the slowest to the fastest, if it is dense."""

    @property
    def inner(self) -> DType:
        """PyTorch computes half precision in single, and rounds once."""
        return widened(self.dtype)

    def typed(self, value: Any) -> Any:
        return _as(self.dtype, value)[...]

    def laid_out(self, value: Any, shape: Sequence[Any] | None = None) -> Any:
        """A new array, to which the value is broadcast."""
        layout = View.dense(value._view.shape if shape is None else concrete(shape), self.order)
        return computed(ACTIVE[-1], node_of(ACTIVE[-1], value, self.dtype), layout, False)


def _as(dtype: Any, value: Any) -> Any:
    if type(value) is Tracer:
        return value.astype(dtype, copy=False)
    return computed(ACTIVE[-1], node_of(ACTIVE[-1], value, np.dtype(dtype)))


def _pointwise(function: Any, result: ResultFormat, *operands: Any, **named: Any) -> Any:
    def converted(value: Any) -> Any:
        return None if value is None else _as(result.inner, value)

    return function(*map(converted, operands), **{n: converted(x) for n, x in named.items()})


def _predicate(function: Any, result: ResultFormat, *operands: Any) -> Any:
    dtype = promoted_type(list(operands))
    return function(*(_as(dtype, operand) for operand in operands))


def _special(name: str, x: Any) -> Any:
    """NumPy has no ufunc for it."""
    return apply(x._trace, name, [x], [x.dtype] * 2)


def _add(function: Any, result: ResultFormat, a: Any, b: Any, alpha: Any = None) -> Any:
    a, b = _as(result.inner, a), _as(result.inner, b)
    return function(a, b if alpha is None else b * _as(result.inner, alpha))


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    return np.clip(x, min, max)


_POWERS: dict[float, Callable[[Any], Any]] = {
    1: lambda x: x,
    2: np.square,
    3: lambda x: x * x * x,
    0.5: np.sqrt,
    -0.5: lambda x: 1 / np.sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}
"""PyTorch computes these without `pow` too."""


def _power(result: ResultFormat, base: Any, exponent: Any) -> Any:
    if type(exponent) in (int, float) and exponent in _POWERS:
        return _pointwise(_POWERS[exponent], result, base)
    return _pointwise(np.power, result, base, exponent)


_AS_IN_NUMPY = """
    abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil
    cos cosh exp exp2 expm1 floor log log10 log1p log2 maximum minimum sin sinh sqrt tan tanh trunc
"""
_POINTWISE: Table = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{name: partial(_special, name) for name in ("erf", "erfc")},
    **dict.fromkeys(["div.Tensor", "div.Scalar"], np.divide),
    "mul": np.multiply,
    "neg": np.negative,
    "round.default": np.rint,
    "reciprocal": _POWERS[-1],
    "rsqrt": _POWERS[-0.5],
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, x.dtype.type(0)),
    # Unlike NumPy's, it is 0 for NaN.
    "sign": lambda x: (x > 0).astype(np.int8) - (x < 0).astype(np.int8),
    "clamp": _clamp,
}
_LOGICAL = ("logical_and", "logical_not", "logical_or", "logical_xor", "isinf", "isnan")
_PREDICATES: Table = {
    **{name: getattr(np, name) for name in _LOGICAL},
    **{"eq": np.equal, "lt": np.less, "gt": np.greater},
    **{"ne": np.not_equal, "le": np.less_equal, "ge": np.greater_equal},
}
ON_FLOATS_ONLY = frozenset(
    ["pow", "floor", "ceil", "trunc", "round.default", "convolution.default"]
)


def _axes(x: Any, dim: Any) -> Any:
    """To ATen an empty list means all axes, and a tensor without axes has the axis 0."""
    if dim is None or dim == [] or not x.ndim:
        return None
    return tuple(dim) if isinstance(dim, list) else dim


def _reduce(
    function: Any,
    result: ResultFormat,
    x: Any,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Any:
    x = _as(result.inner, _as(result.dtype, x))
    return function(x, _axes(x, dim), keepdims=keepdim)


def _any(result: ResultFormat, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return np.any(x, () if dim == [] else _axes(x, dim), keepdims=keepdim)


def _variance(
    result: ResultFormat, x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> Any:
    ddof = 1 if correction is None else correction
    return np.var(_as(result.inner, x), _axes(x, dim), ddof=ddof, keepdims=keepdim)


def _position(
    function: Any, result: ResultFormat, x: Any, dim: Any = None, keepdim: bool = False
) -> Any:
    return function(x, _axes(x, dim), keepdims=keepdim)


def _addmm(result: ResultFormat, bias: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    product = _pointwise(np.matmul, result, a, b)
    if alpha != 1:
        product = product * _as(result.inner, alpha)
    if beta == 0:
        # It hides even NaN.
        return product
    return _add(np.add, result, product, bias, None if beta == 1 else beta)


def _convolution(
    result: ResultFormat,
    x: Any,
    weight: Any,
    bias: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    *_: Any,
) -> Any:
    """One that is not transposed, and has one group."""
    x, weight, rank = _as(result.inner, x), _as(result.inner, weight), x.ndim - 2
    # One number stands for all axes.
    stride, padding, dilation = (
        np.broadcast_to(concrete(list(each)), rank).tolist() for each in (stride, padding, dilation)
    )
    if any(padding):
        # np.pad would lose a layout with the channels last.
        order = x._view.order
        widths = np.array([0, 0, *padding])[order, None]
        x = np.pad(x.transpose(order), widths).transpose(np.argsort(order))
    spans = [(n - 1) * step + 1 for n, step in zip(weight._view.shape[2:], dilation)]
    windows: Any = sliding_window_view(x, spans, tuple(range(2, x.ndim)))
    windows = windows[(..., *(slice(None, None, step) for step in (*stride, *dilation)))]
    pixels, window = "dhw"[:rank], "rst"[:rank]
    inputs = f"nc{pixels}{window},oc{window}"
    if result.order is not None and result.order[-1] == 1:
        y = np.moveaxis(np.einsum(f"{inputs}->n{pixels}o", windows, weight).copy("C"), -1, 1)
    else:
        y = np.einsum(f"{inputs}->no{pixels}", windows, weight)
    return y if bias is None else y + _as(result.inner, bias).reshape(-1, *[1] * rank)


def _along(x: Any, dim: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % x.ndim), index, ...)


def _slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    return x[_along(x, dim, slice(start, end, step))]


def _select(x: Any, dim: int, index: Any) -> Any:
    return x[_along(x, dim, index)]


def _expand(x: Any, size: Sequence[Any], implicit: bool = False) -> Any:
    own = (*[1] * (len(size) - x.ndim), *x._view.shape)
    return np.broadcast_to(x, [old if new == -1 else new for old, new in zip(own, concrete(size))])


def _squeeze(x: Any, dim: Sequence[int]) -> Any:
    return np.squeeze(x, tuple(axis for axis in dim if x.ndim and x._view.shape[axis] == 1))


VIEWS: Table = {
    "alias": lambda x: x,
    "detach": lambda x: x,
    "view.default": np.reshape,
    "permute": np.transpose,
    "unsqueeze": np.expand_dims,
    "squeeze.dims": _squeeze,
    "expand": _expand,
    "slice.Tensor": _slice,
    "select.int": _select,
}


def _view(function: Any, result: ResultFormat, *args: Any, **named: Any) -> Any:
    return function(*args, **named)


def _scatter(part: Any, result: ResultFormat, x: Any, values: Any, *args: Any, **named: Any) -> Any:
    x = result.laid_out(x)
    part(x, *args, **named)[...] = values
    return x


SCATTERS: Table = {
    "slice_scatter": partial(_scatter, _slice),
    "select_scatter": partial(_scatter, _select),
}


def _concatenate(result: ResultFormat, parts: Sequence[Any], dim: int = 0) -> Any:
    # ATen skips a tensor of the shape (0,), whatever the rank of the others.
    kept = [part for part in parts if part._view.shape != (0,)] or parts
    return np.concatenate([_as(result.dtype, part) for part in kept], dim)


def _pad(result: ResultFormat, x: Any, pad: Sequence[Any], value: Any = 0) -> Any:
    """The widths come in pairs, from the last axis. A negative one cuts."""
    ends = concrete(list(pad))
    widths = [(0, 0)] * (x.ndim - len(ends) // 2) + list(zip(ends[::2], ends[1::2]))[::-1]
    x = x[(*(slice(max(-low, 0), high if high < 0 else None) for low, high in widths), ...)]
    return np.pad(x, np.maximum(widths, 0), constant_values=value) if ends else x


def _arange(result: ResultFormat, start: Any, end: Any, step: Any = 1, **placement: Any) -> Any:
    trace, wide = ACTIVE[-1], np.dtype(np.float64 if is_inexact(result.dtype) else np.int64)
    first, last, stride = concrete((start, end, step))
    if wide.kind == "i" and any(bound % 1 for bound in (first, last, stride)):
        raise ValueError("it counts integers between fractions")
    layout = View.dense([max(int(np.ceil((last - first) / stride)), 0)])
    positions = computed(trace, trace.graph.positions(np.int64, layout), layout)
    return _as(wide, start) + _as(wide, step) * _as(wide, positions)


SOURCES: Table = {
    "full.default": lambda result, size, value, **_: result.laid_out(value, size),
    "scalar_tensor": lambda result, value, **_: value,
    "arange.start_step": _arange,
}
"""They read no tensor."""
_COPIES = ("clone", "_to_copy", "lift_fresh_copy", "prims.convert_element_type.default")
_REDUCTIONS: Table = {
    **{name: getattr(np, name) for name in ("sum", "prod", "mean", "amax", "amin")},
    **{"max.default": np.max, "min.default": np.min},
}
OPERATORS: Table = {
    **{name: partial(_pointwise, function) for name, function in _POINTWISE.items()},
    **{name: partial(_predicate, function) for name, function in _PREDICATES.items()},
    **{name: partial(_reduce, function) for name, function in _REDUCTIONS.items()},
    **{name: partial(_position, getattr(np, name)) for name in ("argmax", "argmin")},
    **{name: partial(_view, function) for name, function in VIEWS.items()},
    **dict.fromkeys(["mm.default", "bmm.default"], partial(_pointwise, np.matmul)),
    **dict.fromkeys(_COPIES, lambda result, x, *_, **__: result.laid_out(x)),
    **SOURCES,
    **SCATTERS,
    "add": partial(_add, np.add),
    "sub": partial(_add, np.subtract),
    "pow": _power,
    "where.self": lambda result, mask, a, b: np.where(mask, result.typed(a), result.typed(b)),
    "any": _any,
    "var.correction": _variance,
    "addmm.default": _addmm,
    "convolution.default": _convolution,
    "copy.default": lambda result, x, source, *_, **__: result.laid_out(source, x._view.shape),
    "full_like": lambda result, x, value, **_: result.laid_out(value, x._view.shape),
    "flip": lambda result, x, dims: np.flip(x, _axes(x, dims)) if dims and x.ndim else x,
    "cat.default": _concatenate,
    "constant_pad_nd": _pad,
}
