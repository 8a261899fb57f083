"""Common math functions as inline code without branches or calls, for CPU devices.

They keep OpenCL's error bounds, with or without fused multiply-adds. Those in `PARTIAL` give NaN
outside the range in which they can, and the device's own function then takes over.
tools/fit_vector_math.py derives the coefficients.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from polyfuse.codegen.library import macros
from polyfuse.codegen.targets.opencl import OPENCL
from polyfuse.codegen.targets.renderer import Renderer

_WIDTHS = (1, 2, 4, 8, 16, 32, 64)
_BRANCH_BYTES = 128
"""A vector this long repays a test of all its lanes."""
_LN2 = Fraction("0.69314718055994530941723212145817656807550013436")
_PI = Fraction("3.14159265358979323846264338327950288419716939937510582")

# Lowest power first.
_COEFFICIENTS = {
    ("exp", "float32"): ("0.9999997 0.4999915 0.16667637 0.041897964 0.008290308"),
    ("exp", "float64"): (
        "1.0 0.5000000000000012 0.16666666666666216 0.041666666666517735 0.008333333333549823 "
        "0.0013888888946378874 0.00019841269436614458 2.480149060715089e-05 "
        "2.7557626788917862e-06 2.763104523169817e-07 2.4991424063793312e-08"
    ),
    ("log", "float32"): ("0.66666776 0.39977568 0.2987106"),
    ("log", "float64"): (
        "0.6666666666666734 0.3999999999941604 0.28571428742096283 0.222221986018098 "
        "0.18183562905246825 0.15314085216885362 0.14795619324553036"
    ),
    ("tanh", "float32"): ("0.99999994 0.66666174 0.3333376 0.1338643 0.04442407"),
    ("tanh", "float64"): (
        "1.000000000000001 0.6666666666666635 0.33333333333261417 0.13333333333423267 "
        "0.04444444458098822 0.01269841262017581 0.0031745926760400585 0.0007054696328542999 "
        "0.00014144529730277007 2.565506590744142e-05"
    ),
    ("sin", "float32"): ("-0.1666666 0.0083330665 -0.00019809588 2.6057444e-06"),
    ("sin", "float64"): (
        "-0.16666666666666666 0.008333333333333194 -0.00019841269841209129 2.7557319211121508e-06 "
        "-2.5052106871320855e-08 1.6058939629617636e-10 -7.642989459125488e-13 "
        "2.7211531309855463e-15"
    ),
    ("erf", "float32"): (
        "1.1283791 0.18869828 0.05256417 0.0037029432 0.00028536626 2.0889086e-06"
    ),
    ("erf divisor", "float32"): (
        "1.0 0.5005623 0.113440506 0.014843094 0.0011507962 3.8516802e-05"
    ),
}


@dataclass(frozen=True)
class _Format:
    """A floating-point type at one vector width, and the ways to spell things in it."""

    dtype: np.dtype[Any]
    width: int

    @property
    def real(self) -> str:
        return OPENCL.type_name(self.dtype, self.width)

    @property
    def bits(self) -> str:
        return OPENCL.type_name(np.dtype(f"u{self.dtype.itemsize}"), self.width)

    @property
    def double(self) -> _Format:
        return _Format(np.dtype(np.float64), self.width)

    def convert(self, x: str) -> str:
        return f"({self.real})({x})" if self.width == 1 else f"pf_convert({x}, {self.real})"

    @property
    def mantissa(self) -> int:
        return np.finfo(self.dtype).nmant

    @property
    def bias(self) -> int:
        return np.finfo(self.dtype).maxexp - 1

    @property
    def rounder(self) -> float:
        """Adding this rounds a number to an integer, and leaves that in the sum's low bits."""
        return 1.5 * 2.0**self.mantissa

    def number(self, value: float | Fraction) -> str:
        rounded = self.dtype.type(float(value))
        return f"{rounded!s}f" if self.dtype == np.float32 else str(rounded)

    def splat(self, value: float) -> str:
        return f"({self.real})({self.number(value)})"

    def pattern(self, value: float) -> str:
        """The bits of a number, as an unsigned literal."""
        bits = self.dtype.type(value).view(f"u{self.dtype.itemsize}")
        return f"{bits:#x}{'u' if self.dtype == np.float32 else 'ul'}"

    def polynomial(self, name: str, x: str) -> str:
        return self.horner([*map(float, _COEFFICIENTS[name, self.dtype.name].split())], x)

    def horner(self, coefficients: Sequence[float], x: str) -> str:
        *rest, text = map(self.number, coefficients)
        for coefficient in reversed(rest):
            text = f"({text}*{x} + {coefficient})"
        return text


def _exp(f: _Format) -> list[str]:
    """2**n * exp(r). The power comes in two factors, so that subnormal results round once."""
    lowest = -(f.bias + f.mantissa) * math.log(2) - 0.01
    highest = (f.bias + 1) * math.log(2) + 0.01
    return [
        *(_exp_of_moderate(f) if f.width * f.dtype.itemsize >= _BRANCH_BYTES else ()),
        f"{f.real} a = x > {f.number(highest)} ? {f.splat(highest)} : x;",
        f"a = a < {f.number(lowest)} ? {f.splat(lowest)} : a;",
        *_exp_reduced(f, "a", 2 * f.bias),
        f"{f.bits} k = as_{f.bits}(t), h = k >> 1;",
        f"{f.real} s = as_{f.real}((k - h) << {f.mantissa});",
        # Multiplying by 0 is fast. Underflowing to 0, as masked logits would, is not.
        f"s = x <= {f.number(lowest)} ? {f.splat(0)} : s;",
        f"return y*as_{f.real}(h << {f.mantissa})*s;",
    ]


def _exp_reduced(f: _Format, x: str, offset: int) -> list[str]:
    """Defines y = exp(r), and t, whose low bits are n + `offset`."""
    # With its low bits clear, the first part of log(2) multiplies by n exactly.
    ln2_high = Fraction(round(_LN2 * 2 ** (f.mantissa - 10)), 2 ** (f.mantissa - 10))
    rounder = f.number(f.rounder + offset)
    return [
        f"{f.real} t = {x}*{f.number(1 / _LN2)} + {rounder}, n = t - {rounder};",
        f"{f.real} r = n*{f.number(-ln2_high)} + {x};",
        f"r = n*{f.number(ln2_high - _LN2)} + r;",
        f"{f.real} y = {f.polynomial('exp', 'r')}*r + {f.number(1)};",
    ]


def _exp_of_moderate(f: _Format) -> list[str]:
    """If every result is a normal number, adding n to the exponents gives the same bits sooner."""
    sign, limit = f.pattern(-0.0), f.pattern((f.bias - 2) * math.log(2))
    lines = [f"{f.bits} past{f.width} = (as_{f.bits}(x) & ~{sign}) + ({sign} - {limit});"]
    for width in (n for n in reversed(_WIDTHS) if n < f.width):
        whole = f"past{2 * width}"
        lines.append(f"{_Format(f.dtype, width).bits} past{width} = {whole}.lo | {whole}.hi;")
    scaled = f"return as_{f.real}(as_{f.bits}(y) + (as_{f.bits}(t) << {f.mantissa}));"
    body = (f"  {line}" for line in (*_exp_reduced(f, "x", 0), scaled))
    return [*lines, f"if (__builtin_expect(past1 < {sign}, 1))", "{", *body, "}"]


def _log(f: _Format) -> list[str]:
    """n*log(2) + log(1 + d), with 1 + d between sqrt(1/2) and sqrt(2)."""
    is_subnormal, scale = f"x < {f.number(2.0 ** (1 - f.bias))}", 2.0**f.mantissa
    root, fraction = f.pattern(math.sqrt(0.5)), f.pattern(2.0 ** (1 - f.bias)) + " - 1"
    offset = f.rounder + f.bias
    return [
        f"{f.real} a = x*({is_subnormal} ? {f.splat(scale)} : {f.splat(1)});",
        f"{f.bits} k = as_{f.bits}(a) + ({f.pattern(1)} - {root});",
        f"{f.real} n = as_{f.real}((k >> {f.mantissa}) | {f.pattern(f.rounder)});",
        f"n -= {is_subnormal} ? {f.splat(offset + f.mantissa)} : {f.splat(offset)};",
        f"{f.real} d = as_{f.real}((k & ({fraction})) + {root}) - {f.number(1)};",
        f"{f.real} s = d/(d + {f.number(2)}), z = s*s;",
        f"{f.real} y = n*{f.number(_LN2)} + (({f.polynomial('log', 'z')}*z - d)*s + d);",
        f"y = x < ({f.real})(INFINITY) ? y : x;",
        f"y = x < {f.number(0)} ? ({f.real})(NAN) : y;",
        f"return x == {f.number(0)} ? ({f.real})(-INFINITY) : y;",
    ]


def _tanh(f: _Format) -> list[str]:
    """h/(h + 1), where h = (exp(2|x|) - 1)/2 is computed without cancellation."""
    saturated = (f.mantissa + 6) * math.log(2) / 2
    rounder, sign = f.number(f.rounder + f.bias), f.pattern(-0.0)
    return [
        f"{f.real} a = as_{f.real}(as_{f.bits}(x) & ~{sign});",
        f"a = a > {f.number(saturated)} ? {f.splat(saturated)} : a;",
        f"{f.real} t = a*{f.number(2 / _LN2)} + {rounder};",
        f"{f.real} r = (t - {rounder})*{f.number(-_LN2 / 2)} + a;",
        f"{f.real} s = as_{f.real}(as_{f.bits}(t) << {f.mantissa});",
        f"{f.real} q = {f.polynomial('tanh', 'r')}*(r*r) + r;",
        f"{f.real} h = s*{f.number(0.5)} - {f.number(0.5)};",
        "h = s*q + h;",
        f"return as_{f.real}(as_{f.bits}(h/(h + {f.number(1)})) | (as_{f.bits}(x) & {sign}));",
    ]


def _erf(f: _Format) -> list[str]:
    """A rational function. Past its range it goes on as a line, which the clamp cuts off at 1."""
    return [
        f"{f.real} z = x*x;",
        f"z = z < {f.number(15)} ? z : {f.splat(15)};",
        f"{f.real} y = x*({f.polynomial('erf', 'z')}/{f.polynomial('erf divisor', 'z')});",
        f"y = y > {f.number(1)} ? {f.splat(1)} : y;",
        f"return y < {f.number(-1)} ? {f.splat(-1)} : y;",
    ]


def _sine(f: _Format, *, is_cosine: bool) -> list[str]:
    """x = n*pi + r, and the sign follows from n. For the cosine, n is an odd number of halves."""
    d, parts = f.double, list[Fraction]()
    # Short parts of pi multiply by n exactly, and positive ones keep the sign of a zero.
    for bits in (30, 62, 94) if f.dtype == np.float64 else (30,):
        parts.append(Fraction(math.floor((_PI - sum(parts)) * 2**bits), 2**bits))
    half = " + 0.5" * is_cosine
    return [
        f"{d.real} a = {d.convert('x')}, t = a*{d.number(1 / _PI)}{half} + {d.number(d.rounder)};",
        f"{d.real} n = t - {d.number(d.rounder)}{half.replace('+', '-')};",
        *(f"a -= n*{d.number(part)};" for part in (*parts, _PI - sum(parts))),
        f"a = as_{d.real}(as_{d.bits}(a) ^ as_{d.bits}(t) << 63);",
        f"{f.real} r = {f.convert('a')}, z = r*r;",
        f"{f.real} y = r*({f.polynomial('sin', 'z')}*z) + r;",
        f"y = z < {f.number(2.0**-60)} ? r : y;",
        f"y = y > {f.number(1)} ? {f.splat(1)} : y;",
        f"y = y < {f.number(-1)} ? {f.splat(-1)} : y;",
        f"return x*x < {f.number(2.0**40)} ? y : ({f.real})(NAN);",
    ]


def _pow_of_doubles(f: _Format) -> list[str]:
    """exp(y*log(x)), with each step as a head and a tail, so that whole powers come out exact.

    Heads have so few bits that their products are exact, whether or not they are fused.
    """
    real, bits, root = f.real, f.bits, f.pattern(math.sqrt(0.5))
    ln2_high = Fraction(round(_LN2 * 2**40), 2**40)
    high, low = f.number(ln2_high), f.number(_LN2 - ln2_high)
    rounder, nan = f.number(f.rounder + f.bias), f"({real})(NAN)"

    def head(x: str, length: int) -> str:
        return f"as_{real}(as_{bits}({x}) & {2**64 - 2 ** (f.mantissa + 1 - length):#x}ul)"

    atanh_tail = f.horner([2 / k for k in range(5, 25, 2)], "z")
    exp_tail = f.horner([1 / math.factorial(k) for k in range(2, 15)], "r")
    return [
        # log(x) = n*log(2) + 2*atanh(s) + 2*atanh(t), where s is short and t is tiny.
        f"{bits} k = as_{bits}(x) + ({f.pattern(1)} - {root});",
        f"{real} n = as_{real}((k >> {f.mantissa}) | {f.pattern(f.rounder)}) - {rounder};",
        f"{real} d = as_{real}((k & {2**f.mantissa - 1:#x}ul) + {root}) - 1.0;",
        f"{real} s = {head('d/(d + 2.0)', 17)}, dh = {head('d', 26)};",
        f"{real} t = (((d - 2.0*s) - s*dh) - s*(d - dh))/((d + 2.0) - d*s);",
        f"{real} z = s*s, c = z*s, q = {head(f'c*{f.number(2 / 3)}', 26)};",
        f"{real} rest = (2.0*c - 3.0*q)*{f.number(1 / 3)} + c*z*{atanh_tail};",
        f"rest += t*(t*t*{f.number(2 / 3)} + 2.0) + n*{low};",
        f"{real} lh = {head(f'n*{high} + 2.0*s + q + rest', 26)}, yh = {head('y', 26)};",
        f"{real} ll = (((n*{high} - lh) + 2.0*s) + q) + rest;",
        # y*log(x) = m*log(2) + r + e.
        f"{real} ph = yh*lh, pl = (y - yh)*lh + y*ll, whole = ph + pl;",
        f"{real} u = whole*{f.number(1 / _LN2)} + {rounder}, m = u - {rounder};",
        f"{real} rh = ph - m*{high}, rl = pl - m*{low}, r = rh + rl, e = (rh - r) + rl;",
        f"{real} w = 1.0 + r, power = w + (((1.0 - w) + r) + (r*r*{exp_tail} + e*w));",
        f"power *= as_{real}(as_{bits}(u) << {f.mantissa});",
        f"power = whole*whole < {700.0**2} ? power : whole < -746.0 ? {f.splat(0)} : {nan};",
        f"power = x >= {f.number(2.0 ** (1 - f.bias))} && x < ({real})(INFINITY) ? power : {nan};",
        f"return as_{bits}(x) == 0 && y > 0.0 ? {f.splat(0)} : power;",
    ]


def _pow(f: _Format) -> list[str]:
    """exp(y*log(x)) in double precision, which leaves room for the error of the logarithm."""
    if f.dtype == np.float64:
        return _pow_of_doubles(f)
    d = f.double
    power = f"pf_exp_{d.real}({d.convert('y')}*pf_log_{d.real}({d.convert('x')}))"
    return [f"return as_{f.bits}(x) >> 31 != 0 ? ({f.real})(NAN) : {f.convert(power)};"]


_BODIES: dict[str, Callable[[_Format], list[str]]] = {
    "exp": _exp,
    "log": _log,
    "tanh": _tanh,
    "erf": _erf,
    "sin": partial(_sine, is_cosine=False),
    "cos": partial(_sine, is_cosine=True),
    "pow": _pow,
}
INLINED = frozenset(_BODIES)
PARTIAL = frozenset({"sin", "cos", "pow"})
"""These also need float64."""
_FLOAT32_ONLY = ("erf",)


def inline_function(
    name: str, dtype: Any, width: int, renderer: Renderer = OPENCL
) -> tuple[str, list[str]] | None:
    """The name of a faster version of a math function, if there is one, and what defines it."""
    f = _Format(np.dtype(dtype), width)
    dtypes = (np.float32,) if name in _FLOAT32_ONLY else (np.float32, np.float64)
    if name not in _BODIES or f.dtype not in dtypes or width not in _WIDTHS:
        return None
    widens = name == "pow" and f.dtype == np.float32
    needed = [_definition(each, f.double, renderer) for each in ("exp", "log") if widens]
    needed += [macros.CONVERT] * (name in PARTIAL)
    return f"pf_{name}_{f.real}", [*needed, _definition(name, f, renderer)]


def _definition(name: str, f: _Format, renderer: Renderer) -> str:
    body = "".join(f"  {line}\n" for line in (renderer.contract_on, *_BODIES[name](f)) if line)
    parameters = f"{f.real} x" + f", {f.real} y" * (name == "pow")
    return f"{renderer.inline} {f.real} pf_{name}_{f.real}({parameters})\n{{\n{body}}}"
