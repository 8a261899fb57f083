"""Whether two results differ by more than rounding can explain."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from polyfuse.ir.dtypes import finfo, kind_of
from polyfuse.runtime.memory import Array

_LEAST_ULPS, _HALF_ULPS = 32, 4
_NUDGES = 3


def is_inexact(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and kind_of(value.dtype) in "fc"


def relative_tolerance(dtypes: Iterable[Any], terms: int) -> float:
    """For arithmetic in the coarsest of these types, with sums of up to `terms` terms."""
    ulps = max(_LEAST_ULPS, 4 * math.sqrt(terms))
    epsilons = [float(finfo(d).eps) for d in map(np.dtype, dtypes) if kind_of(d) in "fc"]
    # 16-bit floats only store values. The sums are in float32.
    single = float(np.finfo(np.float32).eps)
    return max((max(ulps * min(eps, single), _HALF_ULPS * eps) for eps in epsilons), default=0.0)


def sensitivities(
    run: Callable[[Mapping[str, Any]], Mapping[str, Array]],
    arguments: Mapping[str, Any],
    results: Mapping[str, Array],
    inputs: Iterable[str],
) -> dict[str, Array]:
    """How far each output element moves, per relative change in the last bits of the inputs.

    Where terms cancel, that is the size of the terms, which rounding errors are relative to.
    """
    names = [name for name in inputs if is_inexact(arguments[name])]
    found = {name: np.zeros(result.shape) for name, result in results.items()}
    step = 2 * max((float(finfo(arguments[name].dtype).eps) for name in names), default=0)
    generator = np.random.default_rng(0)
    for _ in range(_NUDGES if names else 0):
        nudged = dict(arguments)
        for name in names:
            factors = 1 + step * generator.uniform(-1, 1, arguments[name].shape)
            value = np.asarray(arguments[name] * factors).astype(arguments[name].dtype)
            nudged[name] = value if isinstance(arguments[name], np.ndarray) else value[()]
        for name, result in run(nudged).items():
            moved = abs(_widened(result) - _widened(results[name])) / step
            found[name] = np.maximum(found[name], np.where(np.isfinite(moved), moved, 0))
    return found


def _widened(array: Array) -> Array:
    return array.astype(np.result_type(array.dtype, np.float64))


@dataclass(frozen=True)
class Difference:
    index: tuple[int, ...]
    """The first element that differs."""
    count: int
    allowed: float


def first_difference(
    found: Array,
    expected: Array,
    untouched: Array,
    rtol: float,
    atol: float,
    sensitivity: Callable[[], Array],
) -> Difference | None:
    """Integers, NaNs, infinities and the `untouched` elements must be equal, and the rest close."""
    if not (is_inexact(found) or is_inexact(expected)):
        return _difference(found != expected, np.zeros(()))
    dtype = found.dtype if is_inexact(found) else expected.dtype
    atol += 2 * float(finfo(dtype).smallest_subnormal) * is_inexact(found)
    if is_inexact(found) and (found.dtype.kind == "c" or expected.dtype.kind != "c"):
        # A wider reference may be finite where the kernel's type has to overflow.
        expected = np.where(np.isinf(narrow := expected.astype(dtype)), narrow, expected)
    found, expected = _widened(found), _widened(expected)
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    inexact = np.isfinite(expected) & ~untouched

    def beyond(magnitude: Array) -> Difference | None:
        # The median stands for the terms that cancelled in an element that came out near 0.
        typical = np.median(magnitude[inexact]) if inexact.any() else 0
        allowed = np.where(inexact, rtol * (magnitude + typical) + atol, 0)
        return _difference(~(same | (abs(found - expected) <= allowed)), allowed)

    size = np.asarray(abs(expected))
    return beyond(size) and beyond(np.asarray(size + sensitivity()))


def _difference(differs: Array, allowed: Array) -> Difference | None:
    if not differs.any():
        return None
    index = tuple(map(int, np.unravel_index(differs.argmax(), differs.shape)))
    return Difference(
        index, int(differs.sum()), float(np.broadcast_to(allowed, differs.shape)[index])
    )
