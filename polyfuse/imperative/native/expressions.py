"""Expressions in C."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from polyfuse.imperative.ir.expressions import (
    Apply,
    Const,
    Expr,
    Load,
    Polynomial,
    Var,
    dtype_of,
    walk,
)
from polyfuse.ir.dtypes import DType
from polyfuse.tracing.operations import COMPARISONS, COSTLY

_OPERATORS = {
    **{"add": "+", "subtract": "-", "multiply": "*", "divide": "/"},
    **{"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"},
}
_OWN = {
    "i": "floor_divide remainder fmod left_shift right_shift power absolute sign maximum minimum",
    "f": "floor_divide remainder sign maximum minimum",
    "c": "multiply divide absolute power",
}
"""Those that arithmetic.h defines, by the kind of their operands."""
_LIBM_NAMES = {"absolute": "fabs", "power": "pow", "conjugate": "conj"}
_PARTS = {"real": "__real__", "imag": "__imag__"}


def type_name(dtype: DType) -> str:
    return f"{dtype.kind}{8 * dtype.itemsize}"


def libm_name(name: str, dtype: DType) -> str:
    base = _LIBM_NAMES.get(name, name.replace("arc", "a"))
    is_single = dtype.char in "fF"
    return f"{'c' * (dtype.kind == 'c' and base != 'conj')}{base}{'f' * is_single}"


def _integer(value: int) -> str:
    return (
        "(-__INT64_MAX__ - 1)"
        if value == -(1 << 63)
        else f"{value}{'ULL' if value >> 63 > 0 else 'LL'}"
    )


def _real(value: float) -> str:
    if math.isfinite(value):
        return value.hex()
    return '__builtin_nan("")' if math.isnan(value) else f"{'-' * (value < 0)}__builtin_inf()"


def _is_costly(node: Apply) -> bool:
    names = (getattr(each, "name", "") for each in walk(*node.operands[1:]))
    return any(name.removeprefix("math.") in COSTLY for name in names)


class Printer:
    def __init__(self, *, is_wide: bool = False) -> None:
        """Wide polynomials are computed in 128 bits."""
        self._cast = "(__int128)" * is_wide
        self.functions: dict[tuple[str, DType, int], None] = {}
        """The name, type and arity of each function of the C library that has been printed."""

    def __call__(self, expr: Expr) -> str:
        if isinstance(expr, int):
            return f"({_integer(expr)})" if abs(expr) < 1 << 63 else self._huge(expr)
        if isinstance(expr, Var):
            return expr.key
        if isinstance(expr, Const):
            return self._constant(expr.value, expr.dtype)
        if isinstance(expr, Polynomial):
            factors: Any = (
                each if each and n == 1 else (n, *each) for each, n in expr.terms.items()
            )
            return f"({' + '.join(self._cast + '*'.join(map(self, each)) for each in factors)})"
        if isinstance(expr, Load):
            return f"({self.element(expr)} != 0)" if expr.dtype.kind == "b" else self.element(expr)
        assert isinstance(expr, Apply)
        if not expr.operands:
            return f"pf_{expr.name}()"
        return self._apply(expr, *map(self, expr.operands))

    def _huge(self, value: int) -> str:
        """It is exact in 128 bits, and right modulo 2**64 in a sum of int64."""
        if not self._cast:
            return f"((i64){value % (1 << 64)}ULL)"
        return f"((__int128){self(value >> 62)} * {1 << 62}LL + {value % (1 << 62)}LL)"

    def element(self, load: Load) -> str:
        root = load.buffer.root
        start = (
            root.name if root.dtype == load.dtype else f"(({type_name(load.dtype)} *){root.name})"
        )
        return f"{start}[{self(load.buffer.address(load.operands))}]"

    def _constant(self, value: Any, dtype: DType) -> str:
        if dtype.kind == "c":
            part = "f32" if dtype.itemsize == 8 else "f64"
            return f"__builtin_complex(({part}){_real(value.real)}, ({part}){_real(value.imag)})"
        return (
            f"(({type_name(dtype)}){_real(value) if dtype.kind == 'f' else _integer(int(value))})"
        )

    def _apply(self, node: Apply, *operands: str) -> str:
        name, result, own = node.name, type_name(node.dtype), dtype_of(node.operands[0])
        (a, *_), b, joined = operands, operands[-1], ", ".join(operands)
        kind = own.kind.replace("u", "i")
        if name == "where" and node.loads and not _is_costly(node):
            # Loads that depend on no branch make better vectors, and all are in range.
            return f"pf_choose({result}, {joined})"
        if name == "where":
            return f"({a} ? {operands[1]} : {b})"
        if name == "cast":
            return self._converted(a, own, node.dtype)
        if name in COMPARISONS:
            is_mixed = own != dtype_of(node.operands[1])
            return f"({'(__int128)' * is_mixed}{a} {COMPARISONS[name]} {b})"
        if kind == "i" and name in ("fmax", "fmin"):
            name = f"{name[1:]}imum"
        if name in _OWN.get(kind, "").split():
            return f"{name}_{type_name(own)}({joined})"
        if name in _OPERATORS:
            return f"(({result})({a} {_OPERATORS[name]} {b}))"
        if name in ("negative", "invert"):
            return f"(({result}){'-' if name == 'negative' else '!' if kind == 'b' else '~'}{a})"
        if name.endswith("_overflows") or name == "multiply_add":
            return f"{'pf_' * (name == 'multiply_add')}{name}({joined})"
        if name == "complex":
            return f"__builtin_complex({joined})"
        if name in ("isnan", "isinf", "isfinite", "signbit"):
            return self._classified(name, a, kind)
        if name in _PARTS:
            return f"({_PARTS[name]} {a})"
        if kind == "b" or (name == "conjugate" and kind == "f"):
            return a
        if name.startswith("math.") and kind == "c":
            return f"single_{name[5:]}_{type_name(own)}({joined})"
        if name == "math.hypot":
            return f"rounded_hypot({joined})"
        if name.startswith("math."):
            self.functions[name, own, len(operands)] = None
            return f"libm_{libm_name(name[5:], own)}({joined})"
        if (name, kind) == ("exp", "c"):
            part = np.finfo(own).dtype
            self.functions |= {(each, part, 1): None for each in ("exp", "sin", "cos")}
            return f"exp_{result}({a})"
        self.functions[name, own, len(operands)] = None
        return f"__builtin_{libm_name(name, own)}({joined})"

    def _converted(self, text: str, own: DType, dtype: DType) -> str:
        if dtype.kind == "b":
            return f"({text} != 0)"
        if own.kind == "f" and dtype.kind in "iu":
            # As on x86, a float wraps around in a narrow or unsigned type.
            is_narrow = type_name(dtype) in ("i8", "u8", "i16", "u16", "i32")
            through = "i32" if is_narrow else "u64" if type_name(dtype) == "u64" else "i64"
            text = (
                f"truncate_{through}({text})"
                if own.itemsize == 8
                else f"truncatef_{through}({text})"
            )
        return f"(({type_name(dtype)}){text})"

    def _classified(self, name: str, text: str, kind: str) -> str:
        if kind in "bi":
            return str(int(name == "isfinite"))
        parts = [f"{part} {text}" for part in _PARTS.values()] if kind == "c" else [text]
        tests = (f"!!__builtin_{name}({part})" for part in parts)
        return f"({(' & ' if name == 'isfinite' else ' | ').join(tests)})"
