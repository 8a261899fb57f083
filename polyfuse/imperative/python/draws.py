"""Random numbers from NumPy's generators, through its C API, so the streams are NumPy's own."""

from __future__ import annotations

import ctypes
import inspect
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np

from polyfuse.imperative.ir.expressions import (
    INDEX,
    REAL,
    Expr,
    any_of,
    compare,
    dtype_of,
    negation,
)
from polyfuse.imperative.ir.statements import ArrayStore, Draw
from polyfuse.imperative.python.inputs import GuardedObject, Inputs
from polyfuse.imperative.values.arrays import as_array
from polyfuse.imperative.values.builder import Unsupported, builder, raises
from polyfuse.imperative.values.kinds import truth
from polyfuse.imperative.values.symbolic import (
    HANDLERS,
    Number,
    as_index,
    as_number,
    as_shape,
    is_number,
)


class _LegacyState(ctypes.Structure):
    """What a `RandomState` has in it: a `bitgen_t`, its address, and a spare normal number."""

    _fields_ = (
        ("bitgen", ctypes.c_void_p * 5),
        ("address", ctypes.c_void_p),
        ("has_spare", ctypes.c_int),
        ("spare", ctypes.c_double),
    )


@cache
def _legacy_offset() -> int:
    """Where that is. `get_state` would tell the spare too, but takes as long as 10,000 draws."""
    probe = np.random.RandomState(0)
    probe.standard_normal()
    spare = probe.get_state(legacy=False)["gauss"]
    for offset in range(0, type(probe).__basicsize__ - ctypes.sizeof(_LegacyState) + 1, 8):
        found = _LegacyState.from_address(id(probe) + offset)
        if (found.address, found.has_spare, found.spare) == (id(probe) + offset, 1, spare):
            return offset
    raise Unsupported("it uses a RandomState, whose layout this NumPy has changed")


@cache
def _routine(name: str) -> int:
    library = ctypes.CDLL(sys.modules[np.random.Generator.__module__].__file__)
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


def _bitgen(generator: Any) -> int:
    if type(generator) is np.random.RandomState:
        return id(generator) + _legacy_offset()
    return generator.bit_generator.ctypes.bit_generator.value


def locks_of(generators: list[Any]) -> ExitStack:
    """They are taken, in an order that all threads agree on."""
    stack = ExitStack()
    for lock in sorted({each._bit_generator.lock for each in generators}, key=id):
        stack.enter_context(lock)
    return stack


def is_numpys_generator(value: Any) -> bool:
    # The module is not imported for this.
    module = sys.modules.get("numpy.random")
    return module is not None and type(value) in (module.Generator, module.RandomState)


def draw(inputs: Inputs, generator: GuardedObject, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """What the generator's method of this name returns."""
    kind = _Legacy if type(generator.value) is np.random.RandomState else _Generator
    if name.startswith("_") or not hasattr(kind, name):
        raise Unsupported(f"it calls numpy.random's {name}")
    method = getattr(kind(inputs, generator), name)
    try:
        inspect.signature(method).bind(*args, **kwargs)
    except TypeError:
        raise Unsupported(
            f"it calls numpy.random's {name} with other arguments than usual"
        ) from None
    return method(*args, **kwargs)


def _real(value: Any) -> Any:
    return HANDLERS[float](as_number(value))


def _bound(value: Any) -> Expr:
    if dtype_of(as_number(value).expr) == np.uint64:
        raise Unsupported("it draws integers with a bound that may not fit an int64")
    return as_index(value)


def _require_not_negative(value: Any, name: str) -> None:
    is_negative = truth(np.signbit(value) & (value == value))
    builder().require(negation(is_negative), raises(ValueError, f"{name} < 0"))


def _sample(size: Any, one: Callable[[], Any], dtype: Any = REAL) -> Any:
    if size is None:
        return one()
    result = HANDLERS[np.empty](size, dtype)
    with ExitStack() as stack:
        at = [stack.enter_context(builder().loop(extent)) for extent in result.extents]
        builder().emit(ArrayStore(result.at(at), one().expr))
    return result


class _Distributions:
    def __init__(self, inputs: Inputs, generator: GuardedObject) -> None:
        self._inputs = inputs
        inputs.generators[generator.register.number] = None
        self._state = self._address(_bitgen, str(generator.register), _bitgen(generator.value))

    def _address(self, find: Callable[[Any], int], argument: str, value: int) -> Expr:
        source = f"{self._inputs.constant(find)}({argument})"
        return self._inputs.fetch(source, value, "address").expr

    def _call(self, name: str, dtype: Any, *operands: Expr) -> Expr:
        routine = self._address(_routine, repr(name), _routine(name))
        result = builder().variable("drawn", dtype)
        return builder().emit(Draw("", [routine, self._state, *operands], (), result)).variable

    def _uniform(self) -> Any:
        return Number(self._call("random_standard_uniform", REAL), float)

    def _normal(self) -> Any:
        raise NotImplementedError

    def _exponential(self) -> Any:
        raise NotImplementedError

    def _integers(self, low: Any, high: Any, size: Any, kind: type, *, is_masked: bool) -> Any:
        low, high = (0, low) if high is None else (low, high)
        # A constant `high` may be 2**63, which is past the end of an int64.
        is_constant = type(high) is int
        low, high = _bound(low), _bound(high - 1 if is_constant else high)
        has_values = compare("less_equal" if is_constant else "less", low, high)
        lengths = () if size is None else as_shape(size)
        is_possible = any_of(has_values, *(compare("equal", n, 0) for n in lengths))
        builder().require(is_possible, raises(ValueError, "low >= high"))
        span = high - low - int(not is_constant)
        operands = ("random_bounded_uint64_fill", INDEX, low, span, int(is_masked))
        return _sample(size, lambda: Number(self._call(*operands), kind), INDEX)

    def _between(self, low: Any, width: Any, size: Any) -> Any:
        unbounded = raises(OverflowError, "Range exceeds valid bounds")
        builder().require(truth(np.isfinite(width)), unbounded)
        return _sample(size, lambda: low + width * self._uniform())

    def _chosen(self, a: Any, size: Any, p: Any, pick: Callable[[Any, Any], Any]) -> Any:
        """With replacement. `pick` draws positions that are equally likely."""
        items = None if is_number(a) else as_array(a)
        count = a if items is None else items.shape[0]
        if (items is not None and items.ndim != 1) or not builder().assumes(as_index(count) - 1):
            raise Unsupported("it chooses from what may not be a row of items")
        places = pick(count, size) if p is None else self._weighted(as_array(p), count, size)
        if items is None:
            return HANDLERS[int](places) if size is None else places
        return items[places] if size is None else as_array(items[places])

    def _weighted(self, p: Any, count: Any, size: Any) -> Any:
        if p.dtype != REAL or p.ndim != 1 or not builder().equal(p.extents[0], as_index(count)):
            raise Unsupported("it chooses by what may not be one float64 for each item")
        bounds = np.cumsum(p)
        is_valid = np.all(p >= 0) & (abs(bounds[-1] - 1) <= math.sqrt(np.finfo(REAL).eps))
        invalid = raises(ValueError, "Probabilities are not non-negative, or do not sum to 1")
        builder().require(truth(is_valid), invalid)
        return np.searchsorted(bounds / bounds[-1], self.random(size), side="right")

    def random(self, size: Any = None) -> Any:
        return _sample(size, self._uniform)

    def standard_normal(self, size: Any = None) -> Any:
        return _sample(size, self._normal)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        loc, scale = _real(loc), _real(scale)
        _require_not_negative(scale, "scale")
        return _sample(size, lambda: loc + scale * self._normal())

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        _require_not_negative(scale := _real(scale), "scale")
        return _sample(size, lambda: scale * self._exponential())


class _Generator(_Distributions):
    def _normal(self) -> Any:
        return Number(self._call("random_standard_normal", REAL), float)

    def _exponential(self) -> Any:
        return Number(self._call("random_standard_exponential", REAL), float)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        width = _real(high) - _real(low)
        _require_not_negative(np.where(np.isfinite(width), width, 0)[()], "high - low")
        return self._between(_real(low), width, size)

    def integers(self, low: Any, high: Any = None, size: Any = None) -> Any:
        return self._integers(low, high, size, np.int64, is_masked=False)

    def choice(self, a: Any, size: Any = None, *, p: Any = None) -> Any:
        return self._chosen(a, size, p, partial(self.integers, 0))


class _Legacy(_Distributions):
    random_sample = _Distributions.random

    def _normal(self) -> Any:
        result = builder().variable("drawn", REAL)
        builder().emit(Draw("pf_polar_normal", [self._state], (), result))
        return Number(result, float)

    def _exponential(self) -> Any:
        return -HANDLERS[math.log](1.0 - self._uniform())

    def rand(self, *shape: Any) -> Any:
        return self.random(shape or None)

    def randn(self, *shape: Any) -> Any:
        return self.standard_normal(shape or None)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return self._between(_real(low), _real(high) - _real(low), size)

    def randint(self, low: Any, high: Any = None, size: Any = None) -> Any:
        return self._integers(low, high, size, int, is_masked=True)

    def choice(self, a: Any, size: Any = None, *, p: Any = None) -> Any:
        return self._chosen(a, size, p, partial(self.randint, 0))
