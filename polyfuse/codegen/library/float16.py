"""Conversions between float16 or bfloat16, held as 16 bits, and the types that are computed in."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from polyfuse.codegen.library import macros
from polyfuse.codegen.library.helpers import Helpers
from polyfuse.codegen.targets.renderer import DType
from polyfuse.ir.dtypes import is_bfloat16
from polyfuse.target import MAX_LANES

_FLOAT, _BITS = np.dtype(np.float32), np.dtype(np.uint16)

# On a CPU these beat vload_half and vstore_half, which PoCL may leave as calls.
_FROM_BITS = """\
const uint{n} wide = {widened};
const uint{n} moved = (wide & 0x7fffu) << 13;
const uint{n} subnormal = as_uint{n}(as_float{n}(moved + 0x38800000u) - 0x1p-14f);
const uint{n} normal = moved + (moved >= 0x0f800000u ? (uint{n})(0x70000000u) : 0x38000000u);
return as_float{n}((moved < 0x00800000u ? subnormal : normal) | ((wide & 0x8000u) << 16));"""
_TO_BITS = """\
const uint{n} size = as_uint{n}(a) & 0x7fffffffu;
const uint{n} subnormal = as_uint{n}(as_float{n}(size) + 0.5f) - 0x3f000000u;
const uint{n} normal = (size - 0x38000000u + 0xfffu + ((size >> 13) & 1u)) >> 13;
const uint{n} special = size > 0x7f800000u ? (uint{n})(0x7e00u) : 0x7c00u;
const uint{n} rounded = size >= 0x47800000u ? special : size < 0x38800000u ? subnormal : normal;
const uint{n} wide = rounded | ((as_uint{n}(a) >> 16) & 0x8000u);
return {narrowed};"""

_FROM_BFLOAT16 = "const uint{n} wide = {widened};\nreturn as_float{n}(wide << 16);"
# A NaN keeps only its sign, as in ml_dtypes.
_TO_BFLOAT16 = """\
const uint{n} given = as_uint{n}(a);
const uint{n} rounded = given + 0x7fffu + ((given >> 16) & 1u);
const uint{n} quiet = (given & 0x80000000u) | 0x7fc00000u;
const uint{n} wide = (a != a ? quiet : rounded) >> 16;
return {narrowed};"""
# Rounding to odd first makes the second rounding that of the exact value.
_DOUBLE_TO_BFLOAT16 = """\
const float near = (float)a;
const uint truncated = as_uint(near) - (a < 0 ? near < a : near > a);
return {of_float}(as_float(truncated | (near != a)));"""

# Going through a float would round twice. Adding a multiple of the exponent rounds once.
STORE_HALF = """\
void vstore_half(double a, size_t at, half *p)
{
  union { double value; long bits; } given = {a}, rounder, sum;
  const double size = __builtin_fabs(a);
  const int exponent = (int)(given.bits >> 52 & 0x7ff) - 1023;
  const int power = exponent < -14 ? -14 : exponent > 16 ? 16 : exponent;
  rounder.bits = (long)(power + 1023 + 42) << 52;
  sum.value = size + rounder.value;
  const int bits = ((power + 14) << 10) + (int)(sum.bits & 0xffff);
  ((ushort *)p)[at] = (given.bits < 0) << 15 | (a != a ? 0x7e00 : size >= 65520 ? 0x7c00 : bits);
}"""
"""OpenCL's function, for the compilers that lack it."""

# By width, the calls that x86 has a single instruction for, each with what it needs.
_FROM_BY_X86 = {
    1: {"__F16C__ && __clang_major__ >= 17": "(float)__builtin_astype(bits, _Float16)"},
    8: {
        # Clang 22 has dropped the built-in, and clang 14 has no _Float16.
        "__F16C__ && __clang_major__ >= 17": "__builtin_convertvector(__builtin_astype(bits, "
        "_Float16 __attribute__((ext_vector_type(8)))), float8)",
        "__F16C__": "as_float8(__builtin_ia32_vcvtph2ps256(__builtin_astype(bits, shorts)))",
    },
    16: {
        # The last 4 keeps the rounding mode.
        "__AVX512F__": "as_float16(__builtin_ia32_vcvtph2ps512_mask("
        "__builtin_astype(bits, shorts), __builtin_astype((float16)(0), floats), 0xffff, 4))",
    },
}
_TO_BY_X86 = {
    8: {"__F16C__": "as_ushort8(__builtin_ia32_vcvtps2ph256(__builtin_astype(a, floats), 0))"},
    16: {
        "__AVX512F__": "as_ushort16(__builtin_ia32_vcvtps2ph512_mask("
        "__builtin_astype(a, floats), 0, __builtin_astype((short16)(0), shorts), 0xffff))",
    },
}


def _with_instruction(calls: Mapping[int, Mapping[str, str]], width: int, portable: str) -> str:
    if width not in calls:
        return portable
    branches = (
        f"if __clang__ && {needed}\n"
        f"typedef short shorts __attribute__((vector_size({2 * width})));\n"
        f"typedef float floats __attribute__((vector_size({4 * width})));\n"
        f"return {code};\n"
        for needed, code in calls[width].items()
    )
    return f"#{'#el'.join(branches)}#else\n{portable}\n#endif"


def from_bits(helpers: Helpers, half: DType, width: int) -> str:
    """The function from the bits of a float16 or a bfloat16 to a float."""
    n = "" if width == 1 else width
    name = f"pf_from_bfloat16_float{n}" if is_bfloat16(half) else f"pf_from_half{n}"
    if helpers.goes_by_lanes(width):
        return helpers.lanewise(name, _FLOAT, _BITS, 1, from_bits(helpers, half, 1), width)
    if width > MAX_LANES:
        return helpers.in_halves(from_bits(helpers, half, width // 2), _FLOAT, _BITS, 1, width)
    if is_bfloat16(half):
        body = _FROM_BFLOAT16.format(n=n, widened=_resized(helpers, "bits", "uint", width))
    elif helpers.on_cpu:
        body = _FROM_BITS.format(n=n, widened=_resized(helpers, "bits", "uint", width))
        body = _with_instruction(_FROM_BY_X86, width, body)
    else:
        body = helpers.renderer.from_half(width)
    return helpers.define(name, f"float{n}", [f"ushort{n} bits"], body)


def to_bits(helpers: Helpers, half: DType, dtype: DType, width: int) -> str:
    """The function from a float or a double to the bits of the nearest float16 or bfloat16."""
    n, own = "" if width == 1 else width, helpers.renderer.type_name(dtype, width)
    name = f"pf_to_{'bfloat16' if is_bfloat16(half) else 'half'}_{own}"
    has_doubles = width > 1 and dtype != _FLOAT
    if helpers.goes_by_lanes(width) or (has_doubles and is_bfloat16(half)):
        return helpers.lanewise(name, _BITS, dtype, 1, to_bits(helpers, half, dtype, 1), width)
    if width > MAX_LANES or (has_doubles and helpers.on_cpu):
        return helpers.in_halves(to_bits(helpers, half, dtype, width // 2), _BITS, dtype, 1, width)
    if is_bfloat16(half) and dtype == _FLOAT:
        body = _TO_BFLOAT16.format(n=n, narrowed=_resized(helpers, "wide", "ushort", width))
    elif is_bfloat16(half):
        body = _DOUBLE_TO_BFLOAT16.format(of_float=to_bits(helpers, half, _FLOAT, 1))
    elif helpers.on_cpu and dtype == _FLOAT:
        body = _TO_BITS.format(n=n, narrowed=_resized(helpers, "wide", "ushort", width))
        body = _with_instruction(_TO_BY_X86, width, body)
    else:
        body = helpers.renderer.to_half(dtype, width)
    return helpers.define_on(name, dtype, width, 1, body, f"ushort{n}")


def _resized(helpers: Helpers, name: str, scalar: str, width: int) -> str:
    if width == 1:
        return name
    helpers.require(macros.CONVERT)
    return f"pf_convert({name}, {scalar}{width})"
