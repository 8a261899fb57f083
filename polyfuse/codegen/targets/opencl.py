"""OpenCL C."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import ClassVar

from polyfuse.codegen.targets.renderer import SCALAR_TYPE, DType, Renderer
from polyfuse.lowering.lowered import Grid
from polyfuse.target import MAX_LANES, Target

COMPLEX_HEADER = "pyopencl-complex.h"
INCLUDE_COMPLEX = f"#include <{COMPLEX_HEADER}>"
IF_LONG_VECTORS = "#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))"
"""Vectors of more than 16 lanes, such as `float16x2`, are an extension that SPIR-V lacks."""
_LONG_VECTOR = re.compile(rf"\b(?:as_)?(({SCALAR_TYPE}){MAX_LANES}x([24]))\b")
_QUIET_VECTOR_CALLS = """\
/* Wide vectors are passed only to functions that get inlined, so their ABI doesn't matter. */
#ifdef __has_warning
#if __has_warning("-Wpsabi")
#pragma clang diagnostic ignored "-Wpsabi"
#endif
#endif"""


class OpenCLRenderer(Renderer):
    spaces: ClassVar[Mapping[str, str]] = {"local": "__local", "constant": "__constant"}
    barrier = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)"
    shuffle = "intel_sub_group_shuffle_xor({value}, {distance})"
    started_groups = "get_num_groups(0)"
    contract_off = "#pragma OPENCL FP_CONTRACT OFF"
    contract_on = "#pragma OPENCL FP_CONTRACT ON"
    enable_atomics64 = "#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable"
    quiet_vector_calls = _QUIET_VECTOR_CALLS
    multiply_add = "mad"
    # PoCL may not inline `mad`.
    cpu_multiply_add = f"{contract_on}\nreturn a * b + c;"

    def source(
        self, preambles: Sequence[str], parts: Sequence[str], target: Target
    ) -> tuple[str, tuple[str, ...]]:
        parts = [*preambles, *_with_long_vectors(parts)]
        words = set(re.findall(r"\b(cdouble|cfloat|double)(?:_|\d*\b)", "\n".join(parts)))
        has_float64 = target.has_float64 and bool(words - {"cfloat"})
        options: tuple[str, ...] = ()
        if words - {"double"}:
            parts.insert(0, "#define PYOPENCL_DEFINE_CDOUBLE\n" * has_float64 + INCLUDE_COMPLEX)
            path = pyopencl_headers()
            options = ("-I", f'"{path}"' if " " in path else path)
        if has_float64:
            parts.insert(0, "#pragma OPENCL EXTENSION cl_khr_fp64 : enable")
        return "\n\n".join(parts) + "\n", options

    def kernel_qualifiers(self, group_size: Sequence[int] | None, grid: Grid) -> str:
        wishes = [f"intel_reqd_sub_group_size({grid.warp_size})"] * bool(grid.warp_size)
        if group_size is not None:
            wishes.append(f"reqd_work_group_size({', '.join(map(str, group_size))})")
        return " ".join(["__kernel void", *(f"__attribute__(({each}))" for each in wishes)])

    def atomic(self, operation: str, dtype: DType) -> str | None:
        if dtype.kind == "f" or (dtype.itemsize == 8 and operation != "sum"):
            return None
        name = "add" if operation == "sum" else operation
        return f"atomic_{name}" if dtype.itemsize == 4 else f"atom_{name}"

    def hardware_id(self, tag: str) -> str:
        return f"get_{'group' if tag[0] == 'g' else 'local'}_id({tag[2:]})"

    def pointee_space(self, space: str) -> str:
        return f"__{space} "

    def complex_initializer(self, real: str, imag: str) -> str:
        # PyOpenCL's complex number is a union around a struct.
        return f"{{{super().complex_initializer(real, imag)}}}"


OPENCL = OpenCLRenderer()


def _with_long_vectors(parts: Sequence[str]) -> Iterator[str]:
    """Their types come first, and a function that uses one is defined only where they are."""
    definitions = [
        f"typedef {lane} {name} __attribute__((ext_vector_type({MAX_LANES * int(count)}), "
        f"aligned(64)));\n#define as_{name}(x) __builtin_astype((x), {name})"
        for name, lane, count in sorted({*_LONG_VECTOR.findall("\n".join(parts))})
    ]
    for part in ["\n".join(definitions), *parts] if definitions else parts:
        is_bare = _LONG_VECTOR.search(part) and IF_LONG_VECTORS not in part
        yield f"{IF_LONG_VECTORS}\n{part}\n#endif" if is_bare else part


def pyopencl_headers() -> str:
    spec = find_spec("pyopencl")
    assert spec is not None and spec.origin is not None
    return os.path.join(os.path.dirname(spec.origin), "cl")
