"""How OpenCL C spells types, literals, conversions and the work-item functions."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pymbolic.primitives as p

from polyfuse.codegen.printer import prefix, word
from polyfuse.ir.expressions import Expr, call

DType: TypeAlias = np.dtype[Any]

SPACES = {
    "global": "__global",
    "local": "__local",
    "constant": "__constant",
    "private": "__private",
}
INLINE = "static inline __attribute__((always_inline))"
BARRIER = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)"
ENABLE_FLOAT64 = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable"
ENABLE_ATOMICS64 = "#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable"
CONTRACT_OFF, CONTRACT_ON = (f"#pragma OPENCL FP_CONTRACT {state}" for state in ("OFF", "ON"))
COMPLEX_HEADER = "pyopencl-complex.h"
INCLUDE_COMPLEX = f"#include <{COMPLEX_HEADER}>"
CONVERT = """\
/* PoCL's convert_* functions may go lane by lane. */
#ifdef __clang__
#define pf_convert(x, type) __builtin_convertvector(x, type)
#else
#define pf_convert(x, type) convert_##type(x)
#endif"""
HAS_MATH_INSTRUCTIONS = "defined(__clang__) && defined(__AVX2__) && defined(__FMA__)"
CALL_BYTES = """\
/* The widest vector that this program and the device's library are sure to pass alike. */
#if !defined(__x86_64__) || defined(__AVX512F__)
#define PF_CALL_BYTES 128
#elif defined(__AVX__)
#define PF_CALL_BYTES 32
#else
#define PF_CALL_BYTES 16
#endif"""
LINE_BYTES = 64
STREAM, END_STREAMS = "pf_stream", "pf_end_streams()"
CACHE_HINTS = """\
#if defined(__clang__) && defined(__x86_64__)
#define pf_stream(value, place) __builtin_nontemporal_store(value, place)
#define pf_end_streams() __builtin_ia32_sfence()
#define pf_prefetch(address) __builtin_prefetch((const void *)(address))
#else
#define pf_stream(value, place) (*(place) = (value))
#define pf_end_streams()
#define pf_prefetch(address)
#endif"""
WHOLE_STORE = """\
/* From version 22 on, clang turns the store of a select into a masked store, which on AMD's AVX2
   cores takes several times as long. The fence hides the select, and emits no instruction. */
#if __clang_major__ >= 22 && defined(__AVX__) && !defined(__AVX512F__)
#define pf_whole(value) ({ _Pragma("clang fp reassociate(on)") \\
  typedef float bits __attribute__((vector_size(sizeof(value)))); \\
  __builtin_astype(__arithmetic_fence(__builtin_astype(value, bits)), __typeof__(value)); })
#else
#define pf_whole(value) (value)
#endif"""
QUIET_VECTOR_CALLS = """\
/* Wide vectors are passed only to functions that get inlined, so their ABI doesn't matter. */
#ifdef __has_warning
#if __has_warning("-Wpsabi")
#pragma clang diagnostic ignored "-Wpsabi"
#endif
#endif"""

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_OTHERS = {"b1": "int", "f4": "float", "f8": "double", "c8": "cfloat_t", "c16": "cdouble_t"}
_RESERVED = re.compile(
    r"""
    auto|break|case|const|continue|default|do|else|enum|extern|for|goto|if|inline|register|restrict
    |return|signed|sizeof|static|struct|switch|typedef|typeof|union|unsigned|void|volatile|while|asm
    |global|local|constant|private|generic|kernel|read_only|write_only|read_write|uniform|pipe
    |true|false|complex|imaginary|vec_step|kernel_exec|defined|barrier|linux|unix|i386
    |alignas|alignof|and|and_eq|bitand|bitor|catch|class|co_(await|return|yield)|compl|concept
    |const(eval|expr|init)|(const|dynamic|reinterpret|static)_cast|decltype|delete|explicit|export
    |friend|mutable|namespace|new|noexcept|not|not_eq|nullptr|operator|or|or_eq|protected|public
    |requires|static_assert|template|this|thread_local|throw|try|typeid|typename|using|virtual
    |xor|xor_eq|(block|thread)Idx|(block|grid)Dim|cuda[A-Z]\w*|std(in|out|err)|errno|math_errhandling
    |(bool|u?char|u?short|u?int|u?long|half|float|double|quad)(\d+(x\d+)?)?
    |\w+_t|(as|convert|get|atom|atomic|memory|vload|vstore|cfloat|cdouble|cl|cles|pocl|pf)_\w*
    |[A-Z][A-Z0-9]*_\w*|[A-Z]{3,}\w*
    """,
    re.VERBOSE,
)


def is_reserved(name: str) -> bool:
    """Whether a name may be a keyword, a type or a macro of some OpenCL or CUDA compiler."""
    return _RESERVED.fullmatch(name) is not None


def type_name(dtype: DType, width: int = 1) -> str:
    if dtype.kind in "iu":
        name = "u" * (dtype.kind == "u") + _INTEGERS[dtype.itemsize]
    else:
        name = _OTHERS[f"{dtype.kind}{dtype.itemsize}"]
    return name if width == 1 else f"{name}{width}"


def complex_function(name: str, dtype: DType, *arguments: Expr) -> Expr:
    return call(f"{type_name(dtype)[:-2]}_{name}", *arguments)


def complex_header(has_float64: bool) -> str:
    return "#define PYOPENCL_DEFINE_CDOUBLE\n" * has_float64 + INCLUDE_COMPLEX


def literal(value: Any, dtype: DType) -> Expr:
    """A constant that is already in the range of `dtype`."""
    if dtype.kind == "c":
        parts = (literal(part, np.finfo(dtype).dtype) for part in (value.real, value.imag))
        return complex_function("new", dtype, *parts)
    if dtype.kind == "f":
        if math.isfinite(value):
            return word(f"{np.float32(value)!s}f" if dtype.itemsize == 4 else repr(float(value)))
        special = word("NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY")
        return special if dtype.itemsize == 4 else cast(special, dtype)
    if dtype.itemsize < 4:
        return word(str(int(value)))
    suffix = "u" * (dtype.kind == "u") + "L" * (dtype.itemsize == 8)
    if dtype.kind == "i" and value == np.iinfo(dtype).min:
        return word(f"{type_name(dtype).upper()}_MIN")
    return word(f"{int(value)}{suffix}")


def cast(code: Expr, dtype: DType) -> Expr:
    return prefix(f"({type_name(dtype)})", code)


def convert(code: Expr, dtype: DType, width: int) -> Expr:
    """Needs `CONVERT`."""
    return call("pf_convert", code, word(type_name(dtype, width)))


def reinterpret(code: Expr, dtype: DType, width: int = 1) -> Expr:
    return call(f"as_{type_name(dtype, width)}", code)


def vector(lanes: Sequence[Expr], dtype: DType, width: int) -> Expr:
    """A vector from its lanes, or from one value for them all."""
    # The cast's operand must not take in a suffix, so the literal ranks as a unary expression.
    return prefix(f"({type_name(dtype, width)})", p.Call(p.Variable(""), tuple(lanes)))


def lane(name: str, number: int) -> str:
    return f"{name}.s{number:x}"


def hardware_id(tag: str) -> str:
    return f"get_{'group' if tag[0] == 'g' else 'local'}_id({tag[2:]})"


STARTED_GROUP, STARTED_GROUPS = "get_group_id(0)", "get_num_groups(0)"


def kernel_head(name: str, parameters: Sequence[str], group_size: Sequence[int] | None) -> str:
    head = "__kernel void"
    if group_size is not None:
        sizes = ", ".join(map(str, (*group_size, 1, 1)[:3]))
        head += f" __attribute__((reqd_work_group_size({sizes})))"
    return f"{head}\n{name}(" + ",".join(f"\n    {parameter}" for parameter in parameters) + ")"


def pointer(space: str, dtype: DType, *, const: bool = False) -> str:
    return f"{SPACES[space]} {'const ' * const}{type_name(dtype)} *"


def compare_and_swap(dtype: DType) -> str:
    return "atomic_cmpxchg" if dtype.itemsize == 4 else "atom_cmpxchg"


def unroll(count: int | None = None) -> str:
    return "#pragma unroll" if count is None else f"#pragma unroll {count}"
