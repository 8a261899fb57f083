"""The functions and constants that a kernel may name."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.ir.expressions import Expr, name_of, walk
from polyfuse.ir.reductions import HIGHEST, LOWEST

CONSTANTS: dict[str, Any] = {
    **dict.fromkeys(("INFINITY", "HUGE_VAL", "inf"), math.inf),
    **dict.fromkeys(("NAN", "nan"), math.nan),
    "M_PI": math.pi,
    "M_E": math.e,
    "M_SQRT2": math.sqrt(2),
    "M_SQRT1_2": math.sqrt(0.5),
    "M_LN2": math.log(2),
    "INT_MAX": 2**31 - 1,
    "INT_MIN": -(2**31),
    "FLT_MAX": float(np.finfo(np.float32).max),
    "DBL_MAX": float(np.finfo(np.float64).max),
}


def _names(text: str, arity: int) -> dict[str, int]:
    return dict.fromkeys(text.split(), arity)


FLOATING = {
    **_names("sqrt rsqrt cbrt exp exp2 exp10 expm1 log log2 log10 log1p erf erfc tgamma lgamma", 1),
    **_names("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh fabs rint round", 1),
    **_names("atan2 hypot copysign nextafter fdim", 2),
    **_names("fma", 3),
}
"""Functions with a floating-point result, and their numbers of arguments."""

COSTLY = (FLOATING.keys() | {"pow"}) - {"fabs", "rint", "round", "copysign", "fdim", "fma", "sqrt"}
"""Functions that take far longer than storing a result and loading it again."""

SAME_TYPE = {**_names("floor ceil trunc sign conj", 1), **_names("pow fmax fmin fmod", 2)}
"""Functions whose result has the type of their arguments."""

REAL = _names("abs real imag", 1)
"""Functions that turn a complex argument into a real result."""

TESTS = _names("isnan isinf isfinite signbit", 1)

ADDRESS, ANYWHERE = "_address", "_anywhere"
"""C code gets an array as `_address(a[_anywhere()])`, which may read any element."""

ARITIES = {**FLOATING, **SAME_TYPE, **REAL, **TESTS, LOWEST: 0, HIGHEST: 0}


def addressed(expr: Expr) -> Expr | None:
    """The reference in an `_address(...)`. One that is only written stands in a dead branch."""
    if not isinstance(expr, p.Call) or getattr(expr.function, "name", None) != ADDRESS:
        return None
    return getattr(expr.parameters[0], "then", expr.parameters[0])


def addressed_arrays(expr: Expr) -> set[str]:
    return {name_of(found) for node in walk(expr) if (found := addressed(node)) is not None}
