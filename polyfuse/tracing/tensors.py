"""The stand-in for a PyTorch tensor, whose operators and methods have PyTorch's meaning.

What it lacks is left to Python, and so to PyTorch itself. NumPy's functions keep NumPy's meaning.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from polyfuse.ir.dtypes import as_dtype, is_inexact, kind_of, widened
from polyfuse.tracing.arrays import Tracer, as_array, type_of
from polyfuse.tracing.graph import DType
from polyfuse.tracing.scalars import (
    BINARY_OPERATORS,
    COMPARISON_OPERATORS,
    NUMBERS,
    concrete,
    is_traced,
)
from polyfuse.tracing.state.pytrees import map_leaves
from polyfuse.tracing.state.sharing import share
from polyfuse.tracing.trace import NeedsPython

_CATEGORIES = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}
_AS_IN_NUMPY = ("shape", "ndim", "dtype", "itemsize", "T", "mT", "real")
_ONLY_IN_NUMPY = ("astype", "copy", "fill")
_OF_FLOATS = ("exp", "log", "log1p", "expm1", "sqrt", "sin", "cos", "tanh", "abs")
_KEEP_TENSORS = (np.reshape, np.squeeze, np.swapaxes, np.transpose, np.moveaxis, np.clip, np.round)
"""These call the tensor's own method. NumPy's other functions return NumPy's arrays."""


def default_float() -> str:
    return str(getattr(sys.modules["torch"], "get_default_dtype", lambda: "float32")())


def _default_dtype() -> DType:
    return as_dtype(default_float().removeprefix("torch."))


class TensorTracer:
    _is_traced_array = True

    def __init__(self, array: Tracer) -> None:
        # PyTorch has no scalars, only tensors without axes.
        self._array = array[...] if array._is_scalar else array

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return sys.modules["torch"].Tensor

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        result = getattr(ufunc, method)(*_arrays(inputs), **_arrays(options))
        outputs = options.get("out", ())
        return outputs[0] if len(outputs) == 1 else _tensors(result)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = function(*_arrays(args), **_arrays(kwargs))
        if kwargs.get("out") is not None:
            return kwargs["out"]
        keeps = function in _KEEP_TENSORS and args and type(args[0]) is TensorTracer
        return _tensors(result) if keeps else result

    def __getattr__(self, name: str) -> Any:
        if name in _AS_IN_NUMPY:
            return _tensors(getattr(self._array, name))
        if name in _METHODS:
            return lambda *args, **kwargs: _tensors(
                _METHODS[name](self._array, *_arrays(args), **_arrays(kwargs))
            )
        if name.startswith("__"):
            raise AttributeError(name)
        raise self._array._trace.stop(NeedsPython(f"it uses Tensor.{name}"))

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_array":
            raise self._array._trace.stop(NeedsPython(f"it assigns to Tensor.{name}"))
        super().__setattr__(name, value)

    def __getitem__(self, key: Any) -> Any:
        return _tensors(self._array[_key(key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        self._array[_key(key)] = _arrays(value)

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self._array)))


def _key(key: Any) -> Any:
    if is_traced(type(key)):
        return _arrays(key)
    parts = concrete(_arrays(key if type(key) is tuple else (key,)))
    if any(type(part) is slice and (part.step or 1) < 0 for part in parts):
        raise ValueError("step must be greater than zero")
    # An element of a tensor is a view.
    return parts if any(part is ... for part in parts) else (*parts, ...)


def _arrays(value: Any) -> Any:
    return map_leaves(lambda leaf: leaf._array if type(leaf) is TensorTracer else leaf, value)


def _tensors(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_tensors, value))
    return TensorTracer(value) if type(value) is Tracer else value


def _category(dtype: DType) -> int:
    return _CATEGORIES[kind_of(dtype)]


def _promoted(stronger: DType, weaker: DType) -> DType:
    """The weaker type counts only if it is of a higher category."""
    if _category(weaker) <= _category(stronger):
        return stronger
    return np.promote_types(stronger, np.complex64) if is_inexact(stronger) else weaker


def _common(a: DType, b: DType) -> DType:
    low, high = sorted([a, b], key=_category)
    is_alike = _category(low) == _category(high) or is_inexact(low)
    return np.promote_types(low, high) if is_alike else high


def promoted_type(operands: list[Any]) -> DType:
    """Tensors with axes outrank those without, which outrank numbers."""
    ranks: list[list[DType]] = [[], [], []]
    for operand in operands:
        if type(operand) is Tracer:
            ranks[not operand.ndim].append(operand.dtype)
        else:
            kind, real = kind_of(np.dtype(type_of(operand))), _default_dtype()
            known = {"b": np.dtype(bool), "f": real, "c": np.promote_types(real, np.complex64)}
            ranks[2].append(known.get(kind, np.dtype(np.int64)))
    return reduce(_promoted, [reduce(_common, dtypes) for dtypes in ranks if dtypes])


def _operate(name: str, *operands: Any) -> Any:
    function, arrays = getattr(operator, f"__{name}__"), _arrays(list(operands))
    if not all(type(x) is TensorTracer or isinstance(x, NUMBERS) for x in operands):
        if any(x is None or isinstance(x, str) for x in operands):
            return NotImplemented
        # PyTorch leaves an operation with an ndarray to NumPy.
        return _tensors(function(*arrays))
    trace, dtype = next(x._trace for x in arrays if type(x) is Tracer), promoted_type(arrays)
    if name == "truediv" and dtype.kind in "biu":
        dtype = _default_dtype()
    is_division = name in ("floordiv", "mod") and kind_of(dtype) != "f"
    if is_division or (name == "matmul" and arrays[0].dtype != arrays[1].dtype):
        raise trace.stop(NeedsPython(f"PyTorch may refuse the operands of {name}"))
    inner = dtype if name in COMPARISON_OPERATORS else widened(dtype)

    def convert(x: Any) -> Any:
        if type(x) in (int, float) and (is_inexact(inner) or type(x) is int):
            return x if name not in COMPARISON_OPERATORS else inner.type(x)
        return as_array(trace, x).astype(inner, copy=False)

    result = function(*map(convert, arrays))
    return TensorTracer(
        result if name in COMPARISON_OPERATORS else result.astype(dtype, copy=False)
    )


def _operate_in_place(name: str, self: TensorTracer, other: Any) -> TensorTracer:
    target: Any = self._array
    np.copyto(target, _operate(name, self, other)._array)
    return self


def _axes(dim: Any, axis: Any) -> Any:
    dim = concrete(axis if dim is None else dim)
    return (tuple(dim) or None) if isinstance(dim, list | tuple) else dim


def _reduction(
    function: Any, x: Tracer, dim: Any = None, keepdim: bool = False, *, axis: Any = None,
    keepdims: bool = False,
) -> Any:  # fmt: skip
    if function in (np.sum, np.prod) and x.dtype.kind in "bui":
        x = x.astype(np.int64)
    refused = {np.mean: "bui", np.any: "u", np.all: "u", np.argmax: "b", np.argmin: "b"}
    if x.dtype.kind in refused.get(function, ""):
        raise TypeError(f"Tensor.{function.__name__} of {x.dtype} is not NumPy's")
    return function(x, _axes(dim, axis), keepdims=keepdim or keepdims)


def _spread(
    function: Any, x: Tracer, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *,
    correction: Any = None, axis: Any = None, keepdims: bool = False,
) -> Any:  # fmt: skip
    if type(dim) is bool:
        dim, unbiased = None, dim
    ddof = int(unbiased) if correction is None else concrete(correction)
    return function(_floats(x), _axes(dim, axis), ddof=ddof, keepdims=keepdim or keepdims)


def _floats(x: Tracer) -> Tracer:
    if not is_inexact(x.dtype):
        raise TypeError(f"this method of a tensor of {x.dtype} is not NumPy's")
    return x


def _clamp(x: Tracer, min: Any = None, max: Any = None) -> Any:
    dtype = promoted_type([x, *(bound for bound in (min, max) if bound is not None)])
    return np.clip(x.astype(dtype), min, max).astype(dtype)


def _of_floats(name: str, x: Tracer) -> Any:
    return getattr(np, name)(_floats(x))


def _numpys(name: str, x: Tracer, *args: Any, **kwargs: Any) -> Any:
    return getattr(x, name)(*args, **kwargs)


_METHODS: dict[str, Callable[..., Any]] = {
    **{name: partial(_numpys, name) for name in _ONLY_IN_NUMPY},
    **{name: partial(_of_floats, name) for name in _OF_FLOATS},
    **{
        name: partial(_reduction, getattr(np, name))
        for name in ("sum", "prod", "mean", "amax", "amin", "argmax", "argmin", "any", "all")
    },
    "var": partial(_spread, np.var),
    "std": partial(_spread, np.std),
    # With an axis, these return the indices too.
    "max": lambda x: np.max(x),
    "min": lambda x: np.min(x),
    "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    "dim": lambda x: x.ndim,
    "numel": lambda x: x.size,
    "transpose": lambda x, dim0, dim1: np.swapaxes(x, dim0, dim1),
    "swapaxes": lambda x, axis0, axis1: np.swapaxes(x, axis0, axis1),
    "permute": lambda x, first, *more: x.transpose(first, *more),
    "reshape": lambda x, *shape: x.reshape(*shape),
    "unsqueeze": lambda x, dim: np.expand_dims(x, dim),
    "squeeze": lambda x, dim=None: np.squeeze(x, dim),
    "clone": lambda x: x.copy("K"),
    "clamp": _clamp,
    "clip": _clamp,
}


def _define_operators() -> None:
    def define(name: str, method: Callable[..., Any]) -> None:
        setattr(TensorTracer, f"__{name}__", method)

    for name in (*BINARY_OPERATORS, "matmul", *COMPARISON_OPERATORS):
        define(name, lambda self, other, name=name: _operate(name, self, other))
        if name not in COMPARISON_OPERATORS:
            define(f"r{name}", lambda self, other, name=name: _operate(name, other, self))
            define(f"i{name}", lambda self, other, name=name: _operate_in_place(name, self, other))
    unary = "neg pos abs invert len bool float int index complex array repr format contains"
    for name in unary.split():
        define(
            name,
            lambda self, *args, name=name, **kwargs: _tensors(
                getattr(self._array, f"__{name}__")(*args, **kwargs)
            ),
        )
    for name in ("hash", "copy", "deepcopy"):
        define(name, lambda self, *_, name=name: self.__getattr__(name + "()"))


_define_operators()
share(TensorTracer)
