"""C11 for gcc and clang. Without vectors, the writer's OpenCL C needs few changes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from string import Template

from polyfuse.codegen.library.complex_math import BASICS
from polyfuse.codegen.library.float16 import STORE_HALF
from polyfuse.codegen.targets import opencl
from polyfuse.errors import KernelError
from polyfuse.ir import tags
from polyfuse.ir.functions import CONSTANTS
from polyfuse.ir.nest import Nest

_HEAD = """\
#include <float.h>
#include <limits.h>
#include <stddef.h>
#include <tgmath.h>
#undef I

_Static_assert(sizeof(long) == 8, "polyfuse's C needs a long of 64 bits.");
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;

#define __kernel static
#define __global
#define __local
#define __private
#define __constant static const
#define reqd_work_group_size(...) unused

/* Each of OpenMP's threads is a started group. */
#ifdef _OPENMP
#include <omp.h>
#define get_group_id(axis) omp_get_thread_num()
#define get_num_groups(axis) omp_get_num_threads()
#else
#define get_group_id(axis) 0
#define get_num_groups(axis) 1
#endif"""

_CONTRACT_OFF = """\
/* Each operation rounds by itself. gcc ignores the standard's pragma, and gcc 12 fuses the two
 * parts of a complex operation into one multiply-add if it may vectorise them. */
#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#else
#pragma GCC optimize("fp-contract=off", "no-tree-slp-vectorize")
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
    "barrier": "(flags)",
}
_REINTERPRET = Template("""\
#define $name(x) __extension__({ const __auto_type pf_from = (x); $type pf_to; \\
  __builtin_memcpy(&pf_to, &pf_from, sizeof pf_to); pf_to; })""")
_SCALAR = re.compile(r"as_(u?(?:char|short|int|long)|float|double)")


def require_no_work_items(nest: Nest) -> None:
    for iname in (iname for iname, tag in nest.tags.items() if tags.is_local(tag)):
        raise KernelError(
            f"The loop {iname} is tagged {nest.tags[iname]}, and C has no work-items. Remove the "
            f'tag with tag_inames(knl, {{"{iname}": None}}), or use target="opencl".'
        )


def source(preambles: Sequence[str], parts: Sequence[str]) -> str:
    parts = [_CONTRACT_OFF if part == opencl.CONTRACT_OFF else part for part in parts]
    # A char has no sign on Arm.
    code = re.sub(r"\bchar\b", "signed char", "\n\n".join(parts))
    code = re.sub(r"(?m)^ *#pragma (OPENCL .*|unroll)\n", "", code)
    code = code.replace("#pragma unroll ", "#pragma GCC unroll ")
    code = "\n\n".join([*preambles, code])
    if "vstore_half(" in code:
        code = f"typedef ushort half;\n{opencl.INLINE} {STORE_HALF}\n\n{code}"
    return "\n\n".join([_HEAD, *_definitions(set(re.findall(r"\w+", code))), code]) + "\n"


def _definitions(words: set[str]) -> Iterator[str]:
    for name in sorted(words):
        if name in _OWN_MACROS:
            yield f"#undef {name}\n#define {name}{_OWN_MACROS[name]}"
        elif found := _SCALAR.fullmatch(name):
            type_ = "signed char" if found[1] == "char" else found[1]
            yield _REINTERPRET.substitute(name=name, type=type_)
    for real in ("float", "double"):
        if f"{real}2" in words:
            yield f"typedef struct {{ {real} s0, s1; }} {real}2;"
        if any(word.startswith(f"c{real}_") for word in words):
            yield f"typedef struct {{ {real} real, imag; }} c{real}_t;"
            for head, body in BASICS.items():
                text = f"{opencl.INLINE} {head[:2]} c{real}_{head[3:]} {{ {body} }}"
                yield Template(text).substitute(T=real, Z=f"c{real}_t", make=f"(c{real}_t)")
