"""NumPy's functions that make arrays from numbers alone, such as a mask from the present length.

They know nothing of tracers, and would fix those numbers. So a trace with symbolic sizes puts
stand-ins in the place of the functions, and of NumPy itself, wherever the function can reach them.
"""

from __future__ import annotations

import builtins
import types
from collections.abc import Callable
from functools import wraps
from threading import get_ident
from typing import Any

import numpy as np

from polyfuse.runtime.symbols import has_symbols
from polyfuse.tracing.arrays import Tracer, as_array, assign, computed, uninitialised
from polyfuse.tracing.masks import up_to_diagonal
from polyfuse.tracing.scalars import sized
from polyfuse.tracing.trace import Trace, supported
from polyfuse.tracing.views import View


def _lengths(*lengths: Any) -> tuple[Any, ...]:
    if any(length < 0 for length in sized(lengths)):
        raise ValueError("negative dimensions are not allowed")
    return sized(lengths)


def _arange(trace: Trace, start: Any, stop: Any = None, *, dtype: Any = None) -> Tracer:
    integers = supported(
        np.result_type(np.int_, *(x.__class__ for x in (start, stop) if x is not None))
    )
    if integers.kind != "i":
        raise TypeError("only a range of integers has symbolic ends")
    start, stop = sized((0, start) if stop is None else (start, stop))
    value = trace.graph.positions(integers, View.of(_lengths(stop - start), (1,), start))
    return computed(trace, value, value.layout).astype(dtype or integers)


def _empty(trace: Trace, shape: Any, dtype: Any = None) -> Tracer:
    shape = shape if isinstance(shape, tuple | list) else (shape,)
    return uninitialised(trace, supported(dtype), View.dense(_lengths(*shape)))


def _full(trace: Trace, shape: Any, fill_value: Any, dtype: Any = None) -> Tracer:
    result = _empty(trace, shape, dtype or getattr(fill_value, "dtype", fill_value.__class__))
    assign(result, fill_value)
    return result


def _tri(trace: Trace, N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Tracer:
    rows, columns = _lengths(N, N if M is None else M)
    value = up_to_diagonal(trace.graph, rows, columns, sized(k))
    return computed(trace, value, value.layout).astype(dtype)


def _array(trace: Trace, numbers: Any, dtype: Any = None) -> Any:
    is_list = isinstance(numbers, list | tuple)
    result = Tracer.handlers[np.stack](trace, numbers) if is_list else as_array(trace, numbers)[...]
    return result.astype(dtype or result.dtype)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    np.arange: _arange,
    np.empty: _empty,
    np.full: _full,
    np.zeros: lambda trace, shape, dtype=None: _full(trace, shape, 0.0, dtype),
    np.ones: lambda trace, shape, dtype=None: _full(trace, shape, 1.0, dtype),
    np.tri: _tri,
    np.array: _array,
}


def stand_ins(trace: Trace) -> dict[int, Any]:
    """By the ids of what they stand for. To other threads, and for other values, they are that."""
    thread, length_of = get_ident(), len

    def stand_in(function: Any) -> Any:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            is_ours = get_ident() == thread and not trace.is_finished
            if is_ours and has_symbols(sized((*args, *kwargs.values()), fixing=False)):
                return _HANDLERS[function](trace, *args, **kwargs)
            return function(*args, **kwargs)

        return call

    def length(value: Any, /) -> Any:
        is_ours = type(value) is Tracer and get_ident() == thread and value.ndim
        return value.shape[0] if is_ours else length_of(value)

    functions = {function: stand_in(function) for function in _HANDLERS}
    module = types.ModuleType(np.__name__)
    vars(module).update(vars(np), **{x.__name__: own for x, own in functions.items()})
    return {id(np): module, id(builtins.len): length} | {id(x): y for x, y in functions.items()}
