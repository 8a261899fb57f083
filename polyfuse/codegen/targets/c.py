"""C11 with GNU extensions, for gcc and clang."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from string import Template
from typing import ClassVar

from polyfuse.codegen.library.complex_math import BASICS, basic_function
from polyfuse.codegen.library.float16 import STORE_HALF
from polyfuse.codegen.targets.renderer import SCALAR_TYPE, Renderer
from polyfuse.errors import KernelError
from polyfuse.ir import tags
from polyfuse.ir.functions import CONSTANTS
from polyfuse.ir.nest import Nest
from polyfuse.lowering.lowered import Grid
from polyfuse.target import Target

_HEAD = """\
#include <float.h>
#include <limits.h>
#include <stddef.h>
#include <stdint.h>
#include <tgmath.h>
#undef I

_Static_assert(sizeof(long) == 8, "polyfuse's C needs a long of 64 bits.");
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;

/* Each of OpenMP's threads is a started group. */
#ifdef _OPENMP
#include <omp.h>
#define pf_thread() omp_get_thread_num()
#define pf_team_size() omp_get_num_threads()
#else
#define pf_thread() 0
#define pf_team_size() 1
#endif"""

_CONTRACT_OFF = """\
/* Each operation rounds by itself. gcc ignores the standard's pragma, and gcc 12 fuses the two
 * parts of a complex operation into one multiply-add if it may vectorise them. */
#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#else
#pragma GCC optimize("fp-contract=off", "no-tree-slp-vectorize")
#endif"""

_MULTIPLY_ADD = """\
#if defined(__FMA__) || defined(__aarch64__)
return fma(a, b, c);
#else
return a * b + c;
#endif"""

_SWAP = "(p, old, value) __sync_val_compare_and_swap(p, old, value)"
MACROS = {
    **{name: f" {value!r}" for name, value in CONSTANTS.items() if name.startswith("M_")},
    "sincos": "(x, cosine) (*(cosine) = cos(x), sin(x))",
    "atomic_inc": "(p) __sync_fetch_and_add(p, 1)",
    "atomic_cmpxchg": _SWAP,
    "atom_cmpxchg": _SWAP,
    **{name: f"(x) (__builtin_{name}(x) != 0)" for name in ("isinf", "signbit")},
}
"""OpenCL's names that a C compiler lacks, or that return other values there."""
_OWN_MACROS = MACROS | {
    "rsqrt": "(x) (1 / sqrt(x))",
    "exp10": "(x) pow((__typeof__(x))10, x)",
    # Only a user's preamble or call has these.
    "barrier": "(flags)",
    "get_group_id": "(axis) pf_thread()",
    "get_num_groups": "(axis) pf_team_size()",
    "__kernel": " static",
    "__constant": " static const",
    **dict.fromkeys(("__global", "__local", "__private"), ""),
}
_REINTERPRET = Template("""\
#define $name(x) __extension__({ const __auto_type pf_from = (x); $type pf_to; \\
  __builtin_memcpy(&pf_to, &pf_from, sizeof pf_to); pf_to; })""")
_SCALAR = re.compile(rf"as_({SCALAR_TYPE})")


class CRenderer(Renderer):
    has_vectors = False
    # A char has no sign on Arm.
    scalar_names: ClassVar[Mapping[str, str]] = {"char": "int8_t"}
    spaces: ClassVar[Mapping[str, str]] = {"constant": "static const"}
    started_groups = "pf_team_size()"
    contract_off = _CONTRACT_OFF
    cpu_multiply_add = _MULTIPLY_ADD

    def require_support(self, nest: Nest) -> None:
        for iname in (iname for iname, tag in nest.tags.items() if tags.is_local(tag)):
            raise KernelError(
                f"The loop {iname} is tagged {nest.tags[iname]}, and C has no work-items. Remove "
                f'the tag with tag_inames(knl, {{"{iname}": None}}), or use target="opencl".'
            )

    def source(
        self, preambles: Sequence[str], parts: Sequence[str], target: Target
    ) -> tuple[str, tuple[str, ...]]:
        code = "\n\n".join([*preambles, *parts])
        definitions = _definitions(set(re.findall(r"\w+", code)))
        return "\n\n".join([_HEAD, *definitions, code]) + "\n", ()

    def kernel_qualifiers(self, group_size: Sequence[int] | None, grid: Grid) -> str:
        return "static void __attribute__((unused))"

    def hardware_id(self, tag: str) -> str:
        return "pf_thread()"

    def unroll(self, count: int | None = None) -> str:
        # gcc's pragma needs a count, and it unrolls short constant loops by itself.
        return "" if count is None else f"#pragma GCC unroll {count}"


def _definitions(words: set[str]) -> Iterator[str]:
    for name in sorted(words):
        if name in _OWN_MACROS:
            yield f"#undef {name}\n#define {name}{_OWN_MACROS[name]}"
        elif found := _SCALAR.fullmatch(name):
            type_ = CRenderer.scalar_names.get(found[1], found[1])
            yield _REINTERPRET.substitute(name=name, type=type_)
    if "vstore_half" in words:
        yield f"typedef ushort half;\n{CRenderer.inline} {STORE_HALF}"
    for real in ("float", "double"):
        if f"{real}2" in words:
            yield f"typedef struct {{ {real} s0, s1; }} {real}2;"
        if any(word.startswith(f"c{real}_") for word in words):
            yield f"typedef struct {{ {real} real, imag; }} c{real}_t;"
            for name in BASICS:
                yield f"{CRenderer.inline} {basic_function(name, real, f'(c{real}_t)')}"
