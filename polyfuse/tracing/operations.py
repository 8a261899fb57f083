"""The elementwise operations of a graph, in the kernel language. They have their ufuncs' names."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import type_cast
from polyfuse.ir.dtypes import DType, is_inexact
from polyfuse.ir.expressions import Expr, call

_TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_COSTLY_NAMES = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "hypot", "erf", "erfc"),
    *_TRIGONOMETRIC,
)
_CHEAP_NAMES = (
    *("sqrt", "fabs", "rint", "floor", "ceil", "trunc", "sign", "copysign", "nextafter"),
    *("fmax", "fmin", "fmod", "isnan", "isinf", "isfinite", "signbit", "real", "imag"),
)
_COSTLY_CALLS = {
    **{name: name for name in _COSTLY_NAMES},
    **{f"arc{name}": f"a{name}" for name in (*_TRIGONOMETRIC, "tan2")},
}
_CALLS = {
    **{name: name for name in _CHEAP_NAMES},
    **_COSTLY_CALLS,
    "absolute": "abs",
    "conjugate": "conj",
}
_OF_A_TUPLE = {
    "add": p.Sum,
    "multiply": p.Product,
    "maximum": p.Max,
    "minimum": p.Min,
    "bitwise_and": p.BitwiseAnd,
    "bitwise_or": p.BitwiseOr,
    "bitwise_xor": p.BitwiseXor,
}
COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}

EXPRESSIONS: dict[str, Callable[..., Expr]] = {
    **{name: partial(call, function) for name, function in _CALLS.items()},
    **{name: lambda *both, node=node: node(both) for name, node in _OF_A_TUPLE.items()},
    **{name: lambda a, b, s=sign: p.Comparison(a, s, b) for name, sign in COMPARISONS.items()},
    "subtract": lambda a, b: p.Sum((a, p.Product((-1, b)))),
    "negative": lambda a: p.Product((-1, a)),
    "square": lambda a: p.Power(a, 2),
    "divide": p.Quotient,
    "floor_divide": p.FloorDiv,
    "remainder": p.Remainder,
    "power": p.Power,
    "invert": p.BitwiseNot,
    "left_shift": p.LeftShift,
    "right_shift": p.RightShift,
    "where": p.If,
}
_ON_COMPLEX = """
    add subtract multiply divide negative square power sqrt exp log sin cos tan sinh cosh tanh
    conjugate absolute real imag equal not_equal isnan isinf isfinite where
"""
ON_COMPLEX = frozenset(_ON_COMPLEX.split())
COSTLY = frozenset([*_COSTLY_CALLS, "power"])
"""Storing such a result and loading it again is cheaper than computing it twice."""


_METHOD_NAMES = """
    all any argmax argmin clip conj conjugate cumprod cumsum diagonal dot max mean min nonzero prod
    ravel repeat round searchsorted squeeze std sum swapaxes take trace var
"""
ARRAY_METHODS = frozenset(_METHOD_NAMES.split())
"""Those that are NumPy's function of the same name."""


def _log_add(a: Any, b: Any, exp: Any, log_of_base: float) -> Any:
    # Equal infinities have no difference.
    return np.maximum(a, b) + np.log1p(exp(np.where(a == b, 0, -abs(a - b)))) / log_of_base


def _reciprocal(a: Any) -> Any:
    return a**-1 if is_inexact(a.dtype) else np.where(abs(a) == 1, a, 0)


COMPOSED: dict[str, Callable[..., Any]] = {
    "positive": lambda a: a,
    "reciprocal": _reciprocal,
    "float_power": np.power,
    "logical_not": lambda a: ~a.astype(bool),
    "logical_and": lambda a, b: a.astype(bool) & b.astype(bool),
    "logical_or": lambda a, b: a.astype(bool) | b.astype(bool),
    "logical_xor": lambda a, b: a.astype(bool) ^ b.astype(bool),
    "divmod": lambda a, b: (a // b, a % b),
    "modf": lambda a: (np.copysign(np.where(np.isinf(a), 0, a - np.trunc(a)), a), np.trunc(a)),
    "heaviside": lambda a, b: np.where(a == 0, b, np.maximum(np.sign(a), 0)),
    "logaddexp": lambda a, b: _log_add(a, b, np.exp, 1),
    "logaddexp2": lambda a, b: _log_add(a, b, np.exp2, math.log(2)),
    "expit": lambda a: 1 / (1 + np.exp(-a)),
    **dict.fromkeys(["deg2rad", "radians"], lambda a: a * (math.pi / 180)),
    **dict.fromkeys(["rad2deg", "degrees"], lambda a: a * (180 / math.pi)),
}
"""Ufuncs in terms of others. The operands already have the types of the ufunc's loop."""


def expression(name: str, dtype: DType, operands: Sequence[Any]) -> Expr:
    if name != "cast":
        return EXPRESSIONS[name](*operands)
    if dtype.kind == "b":
        return p.Comparison(operands[0], "!=", 0)
    return type_cast(dtype, operands[0])


def loop_types(ufunc: Any, given: Sequence[Any], dtype: Any, casting: str) -> tuple[DType, ...]:
    """Of the operands and the results. `given` has dtypes, and the types of Python's numbers."""
    if not any(isinstance(kind, np.dtype) for kind in given):
        given = [np.dtype(kind) for kind in given]
    signature = (None,) * ufunc.nin + (dtype if dtype is None else np.dtype(dtype),) * ufunc.nout
    fixed = {} if dtype is None else {"signature": signature}
    return ufunc.resolve_dtypes((*given, *[None] * ufunc.nout), casting=casting, **fixed)


def promoted(given: Iterable[Any]) -> DType:
    """`np.result_type`, in which the type of a Python number takes the precision that it meets."""
    return np.result_type(*(kind if isinstance(kind, np.dtype) else kind(0) for kind in given))


def require_castable(given: Any, dtype: DType, casting: Any) -> None:
    """NumPy's own error, for a dtype or the type of a Python number."""
    example = np.empty(0, given) if isinstance(given, np.dtype) else given(0)
    np.copyto(np.empty(0, dtype), example, casting)
