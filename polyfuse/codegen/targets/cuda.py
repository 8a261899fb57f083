"""CUDA C++."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

import cgen

from polyfuse.codegen.targets import cuda_library
from polyfuse.codegen.targets.cuda_preambles import from_opencl
from polyfuse.codegen.targets.renderer import DType, Renderer, function_head
from polyfuse.errors import DeviceError
from polyfuse.ir import tags
from polyfuse.ir.expressions import is_integer
from polyfuse.lowering.lowered import Grid, HardwareAxis
from polyfuse.target import Target

MAX_THREADS, MAX_THREADS_Z = 1024, 64
MAX_BLOCKS = 2**31 - 1
ALL_ALIGNED = "pf_aligned"
"""The template parameter of a kernel's body: whether all its vectors are aligned."""


class CUDARenderer(Renderer):
    has_vector_functions = has_unaligned_vectors = False
    scalar_names: ClassVar[Mapping[str, str]] = cuda_library.SIGNED
    long_suffix, least_long = "LL", "LLONG_MIN"
    # Tables go to global memory, since __constant__ holds only 64 KiB.
    spaces: ClassVar[Mapping[str, str]] = {
        "local": "__shared__",
        "constant": "static __device__ const",
    }
    restrict = "__restrict__"
    inline = cuda_library.DEVICE
    barrier = "__syncthreads()"
    shuffle = "__shfl_xor_sync(0xffffffffu, {value}, {distance})"
    started_groups = "gridDim.x"
    # Exported source can't rely on a compiler's options.
    rounded_products: ClassVar[Mapping[int, str]] = {4: "__fmul_rn", 8: "__dmul_rn"}

    def source(
        self, preambles: Sequence[str], parts: Sequence[str], target: Target
    ) -> tuple[str, tuple[str, ...]]:
        """It needs no header. A preamble that is CUDA already stays as it is."""
        native = "".join(f"{each}\n\n" for each in preambles if "__device__" in each)
        translated = (from_opencl(each) for each in preambles if "__device__" not in each)
        code = "\n\n".join([*translated, *parts])
        body = "\n\n".join([*cuda_library.needed_by(code, native), code.strip()])
        # In a namespace, our float4 can hide CUDA's, which has no operators.
        return f"{native}namespace polyfuse {{\n\n{body}\n\n}}  // namespace polyfuse\n", ()

    def kernel_qualifiers(self, group_size: Sequence[int] | None, grid: Grid) -> str:
        # Without a bound, the compiler may take more registers than the largest block leaves it.
        block = group_size or [MAX_THREADS]
        require_block(block)
        bounds = [max(math.prod(block), 1), *[grid.groups_per_core] * bool(grid.groups_per_core)]
        return f'extern "C" __global__ void __launch_bounds__({", ".join(map(str, bounds))})'

    def atomic(self, operation: str, dtype: DType) -> str | None:
        if operation == "sum":
            return "pf_atomic_add" if dtype.kind == "i" and dtype.itemsize == 8 else "atomicAdd"
        return None if dtype.kind == "f" else f"atomic{operation.title()}"

    def hardware_id(self, tag: str) -> str:
        return f"{'block' if tag[0] == 'g' else 'thread'}Idx.{'xyz'[int(tag[2:])]}"

    def id_ranges(self, axes: Sequence[HardwareAxis]) -> list[cgen.Generable]:
        """Tests that never hold, from which the compiler learns to drop guards in unrolled loops.

        `__builtin_assume` would do that too, but it costs the loads their read-only path.
        """
        return [
            cgen.Statement(f"if ({self.hardware_id(axis.tag)} >= {axis.extent}) return")
            for axis in axes
            if tags.is_local(axis.tag) and is_integer(axis.extent) and axis.extent > 0
        ]

    def aligned(self, declaration: str, alignment: int) -> str:
        return f"alignas({alignment}) {declaration}"

    def constructor(self, dtype: DType, width: int) -> str:
        return self.type_name(dtype, width)

    def lane(self, name: str, number: int) -> str:
        return f"{name}.s[{number}]"

    def from_half(self, width: int) -> str:
        return 'float a;\nasm("cvt.f32.f16 %0, %1;" : "=f"(a) : "h"(bits));\nreturn a;'

    def to_half(self, dtype: DType, width: int) -> str:
        source, register = ("f32", "f") if dtype.itemsize == 4 else ("f64", "d")
        convert = f'asm("cvt.rn.f16.{source} %0, %1;" : "=h"(bits) : "{register}"(a));'
        return f"ushort bits;\n{convert}\nreturn bits;"


def require_block(group_size: Sequence[int]) -> None:
    if math.prod(group_size) > MAX_THREADS:
        raise DeviceError(
            f"The kernel needs groups of {' x '.join(map(str, group_size))} work-items, but CUDA "
            f"allows {MAX_THREADS}. Split the loops tagged l.N."
        )
    if len(group_size) > 2 and group_size[2] > MAX_THREADS_Z:
        raise DeviceError(
            f"The loops tagged l.2 have {group_size[2]} iterations, and CUDA allows "
            f"{MAX_THREADS_Z} on that axis. Tag the longest loop l.0."
        )


def versioned_by_alignment(
    name: str, parameters: Sequence[str], body: str, tests: Sequence[str]
) -> tuple[str, cgen.Generable]:
    """A kernel's body as a template, and the statement that chooses its instance."""
    head = function_head(f"{cuda_library.DEVICE} void", name, parameters)
    arguments = ", ".join(re.split(r"[ *]", parameter)[-1] for parameter in parameters)
    calls = (cgen.Statement(f"{name}<{flag}>({arguments})") for flag in ("true", "false"))
    return f"template <bool {ALL_ALIGNED}>\n{head}\n{body}", cgen.If(" && ".join(tests), *calls)
