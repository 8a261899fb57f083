"""The `cmath` module, by Python's formulas, since C's complex functions round otherwise."""

from __future__ import annotations

import cmath
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from polyfuse.imperative.ir.expressions import BOOL, apply
from polyfuse.imperative.ops.loops import run
from polyfuse.imperative.values.builder import builder, raises
from polyfuse.imperative.values.kinds import beyond_native
from polyfuse.imperative.values.symbolic import HANDLERS, handles

_TINY, _HUGE = sys.float_info.min, sys.float_info.max / 4
_LOG_HUGE = math.log(_HUGE)
"""Past this, a factor of e comes last, since a product may be finite though exp(x) is not."""


def _length(x: float, y: float) -> float:
    """C's `hypot`, which `math.hypot` is not."""
    return abs(complex(x, y))


def _sqrt(x: float, y: float) -> complex:
    a, b = abs(x), abs(y)
    if a >= _TINY or b >= _TINY:
        large = 2 * math.sqrt(a / 8 + _length(a / 8, b / 8))
    else:
        large = math.sqrt(a * 2.0**53 + _length(a * 2.0**53, b * 2.0**53)) * 2.0**-27
    small = b / (2 * large) if large else 0.0
    real, imag = (large, small) if x >= 0 else (small, large)
    return complex(real, math.copysign(imag, y))


def _log(x: float, y: float) -> complex:
    a, b = max(abs(x), abs(y)), min(abs(x), abs(y))
    if a > _HUGE:
        real = math.log(_length(x / 2, y / 2)) + math.log(2)
    elif a < _TINY:
        real = math.log(_length(x * 2.0**53, y * 2.0**53)) - 53 * math.log(2)
    else:
        size = _length(x, y)
        real = math.log1p((a - 1) * (a + 1) + b * b) / 2 if 0.71 <= size <= 1.73 else math.log(size)
    return complex(real, math.atan2(y, x))


def _exp(x: float, y: float) -> complex:
    x, rest = (x - 1, math.e) if x > _LOG_HUGE else (x, 1.0)
    size = math.exp(x)
    return complex(size * math.cos(y) * rest, size * math.sin(y) * rest)


def _hyperbolic(x: float, y: float, of_real: Any, of_imag: Any) -> complex:
    x, rest = (x - math.copysign(1, x), math.e) if abs(x) > _LOG_HUGE else (x, 1.0)
    return complex(math.cos(y) * of_real(x) * rest, math.sin(y) * of_imag(x) * rest)


def _sinh(x: float, y: float) -> complex:
    return _hyperbolic(x, y, math.sinh, math.cosh)


def _cosh(x: float, y: float) -> complex:
    return _hyperbolic(x, y, math.cosh, math.sinh)


def _tanh(x: float, y: float) -> complex:
    if abs(x) > _LOG_HUGE:
        return complex(math.copysign(1, x), 4 * math.sin(y) * math.cos(y) * math.exp(-2 * abs(x)))
    along, across, secant = math.tanh(x), math.tan(y), 1 / math.cosh(x)
    divisor = 1 + (along * across) * (along * across)
    return complex(along * (1 + across * across) / divisor, across / divisor * secant * secant)


def _sin(x: float, y: float) -> complex:
    turned = _sinh(-y, x)
    return complex(turned.imag, -turned.real)


def _cos(x: float, y: float) -> complex:
    return _cosh(-y, x)


def _tan(x: float, y: float) -> complex:
    turned = _tanh(-y, x)
    return complex(turned.imag, -turned.real)


def _call(name: str, formula: Callable[[float, float], complex], value: Any) -> Any:
    z, irregular = (
        HANDLERS[complex](value),
        beyond_native(f"cmath.{name} meets an infinity or a NaN"),
    )
    builder().require(apply("isfinite", BOOL, z.expr), irregular)
    result = run(formula, np.real(z), np.imag(z))
    overflow = raises(OverflowError, "math range error")
    builder().require(apply("isfinite", BOOL, HANDLERS[complex](result).expr), overflow)
    return result


for _formula in (_sqrt, _log, _exp, _sinh, _cosh, _tanh, _sin, _cos, _tan):
    _name = _formula.__name__.removeprefix("_")
    handles(getattr(cmath, _name))(partial(_call, _name, _formula))
