"""What OpenCL C has built in, for a clang that has no OpenCL library.

A program gets the definitions of the names that it uses, for the types that it names.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from polyfuse.codegen.library.float16 import STORE_HALF
from polyfuse.codegen.targets import c
from polyfuse.ir.functions import ARITIES, FLOATING
from polyfuse.runtime.host import cpu
from polyfuse.runtime.host.toolchain import path_of

_HEADER = """\
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define __kernel static
#define __global
#define __local
#define reqd_work_group_size(...) unused
#define PF_BUILTIN static inline __attribute__((overloadable, always_inline))
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong, size_t;
size_t pf_host_group_id(void) __attribute__((const));
size_t pf_host_group_count(void) __attribute__((const));
#define get_group_id(axis) pf_host_group_id()
#define get_num_groups(axis) pf_host_group_count()
#define barrier(flags)"""

_MACROS = {
    **c.MACROS,
    "NAN": ' __builtin_nanf("")',
    "INFINITY": " __builtin_inff()",
    "HUGE_VAL": " __builtin_inf()",
    **{name: f" __{name}__" for name in ("FLT_MAX", "DBL_MAX", "FLT_MIN", "DBL_MIN", "LONG_MAX")},
    **{name: f" __{name}__" for name in ("FLT_EPSILON", "DBL_EPSILON")},
    "INT_MIN": " (-__INT_MAX__ - 1)",
    "LONG_MIN": " (-__LONG_MAX__ - 1)",
    **{name: f"(x) __builtin_{name}(x)" for name in ("isnan", "isfinite")},
}

_SIZES = {"char": 1, "short": 2, "int": 4, "long": 8, "float": 4, "double": 8}
_TYPE = re.compile(r"(u?(?:char|short|int|long)|float|double)(2|4|8|16)?")
_INSTRUCTIONS = {
    **{name: f"__builtin_elementwise_{name}" for name in ("sqrt", "fma", "copysign")},
    **{
        name: f"__builtin_elementwise_{name}"
        for name in ("floor", "ceil", "trunc", "rint", "round")
    },
    "fabs": "__builtin_elementwise_abs",
    "fmax": "__builtin_elementwise_maximumnum",
    "fmin": "__builtin_elementwise_minimumnum",
    "rsqrt": "1 / __builtin_elementwise_sqrt",
}
_MATH = {*FLOATING, *_INSTRUCTIONS, "pow", "fmod"}
# These have inline vector versions, which leave only the hard cases to the library.
_SCALAR_ONLY = {"exp", "log", "tanh", "sin", "cos", "pow"}


class _Type(NamedTuple):
    lane: str
    width: int = 1

    def __str__(self) -> str:
        return self.lane if self.width == 1 else f"{self.lane}{self.width}"


def prelude(source: str) -> str:
    """The text to put before `source`."""
    words = set(re.findall(r"\b[A-Za-z_]\w*", source))
    lines = [_HEADER]
    for lane in (*_SIZES, "uchar", "ushort", "uint", "ulong"):
        lines += (
            f"typedef {lane} {lane}{width} __attribute__((ext_vector_type({width})));"
            for width in (2, 4, 8, 16)
        )
    named = (_TYPE.fullmatch(word.removeprefix("as_")) for word in words)
    types = sorted({_Type(found[1], int(found[2] or 1)) for found in named if found})
    # PyOpenCL's header for complex numbers pastes these names together.
    words |= {"FLT_MAX", "DBL_MAX"}
    called = set(re.findall(r"\b(\w+)\(", source))
    lines += (f"#define {name}{_MACROS[name]}" for name in sorted(words & _MACROS.keys()))
    for name in sorted(called):
        lines += _definitions(name, types)
    return "\n".join(lines) + "\n"


def _definitions(name: str, types: Sequence[_Type]) -> Iterator[str]:
    if name.startswith("as_") and _TYPE.fullmatch(name[3:]):
        yield f"#define {name}(x) __builtin_astype((x), {name[3:]})"
    elif access := re.fullmatch(r"v(load|store)(2|4|8|16)", name):
        for lane in sorted({each.lane for each in types}):
            yield from _vector_access(access[1], _Type(lane, int(access[2])))
    elif name in _MATH:
        for lane in ("float", "double"):
            widest = max((each.width for each in types if each.lane == lane), default=1)
            yield from _math_function(name, lane, widest)
    elif name == "vstore_half":
        yield f"PF_BUILTIN {STORE_HALF}"


def _vector_access(action: str, vector: _Type) -> Iterator[str]:
    name, lane, width = f"v{action}{vector.width}", vector.lane, vector.width
    loose = f"typedef {vector} loose __attribute__((aligned(sizeof({lane})), may_alias));"
    if action == "store":
        head = f"void {name}({vector} x, size_t at, {lane} *p)"
        yield f"PF_BUILTIN {head} {{ {loose} *(loose *)(p + at*{width}) = x; }}"
    for space in ("const", "__constant") if action == "load" else ():
        head = f"{vector} {name}(size_t at, {space} {lane} *p)"
        yield f"PF_BUILTIN {head} {{ {loose} return *({space} loose *)(p + at*{width}); }}"


def _math_function(name: str, lane: str, widest: int) -> Iterator[str]:
    """Every width ends in one routine, so that a value doesn't depend on the lane that has it."""
    names = "abc"[: ARITIES[name]]

    def define(width: int, value: str) -> str:
        own = _Type(lane, width)
        parameters = ", ".join(f"{own} {x}" for x in names)
        return f"PF_BUILTIN {own} {name}({parameters}) {{ return {value}; }}"

    def call(function: str, pattern: str) -> str:
        return f"{function}({', '.join(pattern.format(x) for x in names)})"

    widths = [width for width in (1, 2, 4, 8, 16) if width <= widest]
    if name in _INSTRUCTIONS:
        yield from (define(width, call(_INSTRUCTIONS[name], "{}")) for width in widths)
        return
    symbol, native = _routine(name, lane)
    own, routine = _Type(lane, native), f"pf_libm_{name}_{lane}"
    parameters = ", ".join([str(own)] * len(names))
    yield f'{own} {routine}({parameters}) __asm__("{symbol}") __attribute__((const));'
    yield define(native, call(routine, "{}"))
    for width in (width for width in (8, 4, 2, 1) if width < native):
        yield define(width, call(name, f"({_Type(lane, 2 * width)})({{0}}, {{0}})") + ".lo")
    for width in (width for width in widths if width > native):
        halves = f"{call(name, '{}.lo')}, {call(name, '{}.hi')}"
        yield define(width, f"({_Type(lane, width)})({halves})")


def has_routine(symbol: str) -> bool:
    return any(hasattr(library, symbol) for library in _math_libraries())


def _routine(name: str, lane: str) -> tuple[str, int]:
    """The C library's function, and how many lanes it takes. glibc has vector versions."""
    scalar = name + "f" * (lane == "float")
    if cpu.IS_X86 and name not in _SCALAR_ONLY and "avx2" in cpu.features():
        letter, size = ("e", 64) if cpu.has_avx512() else ("d", 32)
        width = size // _SIZES[lane]
        symbol = f"_ZGV{letter}N{width}{'v' * ARITIES[name]}_{scalar}"
        if has_routine(symbol):
            return symbol, width
    return scalar, 1


@cache
def _math_libraries() -> list[ctypes.CDLL]:
    found = []
    for name in ("libm.so.6", "libmvec.so.1"):
        with suppress(OSError):
            found.append(ctypes.CDLL(name))
    return found


def library_paths() -> list[str]:
    """Unless it is linked to these, a program gets each function's oldest, slowest version."""
    return [path_of(library) for library in _math_libraries()]
