"""CUDA C++ from the writer's OpenCL C.

The two languages differ mostly in their words, so one writer serves both, and a kernel's own
preambles are carried over too. What C++ can't say at all, such as `?:` on vectors, the writer
avoids when its target is CUDA. `cuda_library` supplies what OpenCL has built in.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence

import cgen

from polyfuse.codegen.targets import cuda_library, opencl
from polyfuse.codegen.targets.cuda_library import DEVICE, SCALAR_TYPE, VECTOR_TYPE
from polyfuse.codegen.vector.alignment import ALL_ALIGNED
from polyfuse.errors import DeviceError
from polyfuse.ir import tags
from polyfuse.ir.expressions import is_integer
from polyfuse.lowering.plan import Axis

MAX_THREADS, MAX_THREADS_Z = 1024, 64
MAX_BLOCKS = 2**31 - 1

_IDS = {
    "group_id": "blockIdx",
    "local_id": "threadIdx",
    "num_groups": "gridDim",
    "local_size": "blockDim",
}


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


def _kernel_head(match: re.Match[str]) -> str:
    # Without a bound, the compiler may take more registers than the largest block leaves it.
    block = [int(size) for size in match[1].split(",")] if match[1] else [MAX_THREADS]
    require_block(block)
    return f'extern "C" __global__ void __launch_bounds__({max(math.prod(block), 1)})'


_SPELLINGS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"(?m)^\s*#pragma OPENCL .*$", ""),
    (r"__kernel void(?: __attribute__\(\(reqd_work_group_size\((.*)\)\)\))?", _kernel_head),
    (re.escape(opencl.INLINE), DEVICE),
    (re.escape(opencl.BARRIER), "__syncthreads()"),
    (rf"\bget_({'|'.join(_IDS)})\(([012])\)", lambda m: f"{_IDS[m[1]]}.{'xyz'[int(m[2])]}"),
    (r"(?m)^( *)(.*\]) __attribute__\(\(aligned\((\d+)\)\)\)", r"\1alignas(\3) \2"),
    # Pointers have no address space. Tables go to global memory: __constant__ holds only 64 KiB.
    (r"\b(?:__)?(?:global|local|constant|private) (?=[\w ]+\*)", ""),
    (r"\b__local\b", "__shared__"),
    (r"\b__constant(?: const)?\b", "static __device__ const"),
    (r"\brestrict\b", "__restrict__"),
    (rf"\(({VECTOR_TYPE})\)\(", r"\1("),
    (r"(?<=[\w)\]])\.s([0-9a-f])\b", lambda m: f".s[{int(m[1], 16)}]"),
    (rf"\bas_((?:{VECTOR_TYPE}|{SCALAR_TYPE}))\(", r"pf_as<\1>("),
    # A long has 32 bits on Windows, and a char has no sign on Arm.
    (r"\blong\b(?: long\b)?", "long long"),
    (r"\b(\d+u?)L\b", r"\1LL"),
    (r"\bLONG_MIN\b", "LLONG_MIN"),
    (r"(?<!signed )\bchar\b", "signed char"),
]

# The head of a function's definition or declaration, at the start of a line.
_FUNCTION_HEAD = re.compile(
    r"^(?!typedef|return|else)((?:\w+[\s*]+)+\w+\s*\([^(){};]*\)\s*[{;])", re.MULTILINE
)


def source(preambles: Sequence[str], parts: Iterable[str]) -> str:
    """A whole program, which needs no header. A preamble that is CUDA already stays as it is."""
    native = "".join(f"{preamble}\n\n" for preamble in preambles if "__device__" in preamble)
    foreign = (_FUNCTION_HEAD.sub(r"__device__ \1", p) for p in preambles if "__device__" not in p)
    code = "\n\n".join([*foreign, *(part for part in parts if part != opencl.QUIET_VECTOR_CALLS)])
    for pattern, replacement in _SPELLINGS:
        code = re.sub(pattern, replacement, code)
    body = "\n\n".join([*cuda_library.needed_by(code, native), code.strip()])
    # In a namespace, OpenCL's float4 can hide CUDA's, which has no operators.
    return f"{native}namespace polyfuse {{\n\n{body}\n\n}}  // namespace polyfuse\n"


def thread_ranges(axes: Sequence[Axis]) -> list[cgen.Generable]:
    """Tests that never hold, from which the compiler learns to drop guards in unrolled loops.

    `__builtin_assume` would do that too, but it costs the loads their read-only path.
    """
    return [
        cgen.Statement(f"if ({opencl.hardware_id(axis.tag)} >= {axis.extent}) return")
        for axis in axes
        if tags.is_local(axis.tag) and is_integer(axis.extent) and axis.extent > 0
    ]


def body_template(name: str, parameters: Sequence[str], body: str) -> str:
    """A kernel's body as a function that is compiled twice: see `alignment`."""
    listed = ",".join(f"\n    {parameter}" for parameter in parameters)
    return f"template <bool {ALL_ALIGNED}>\n{DEVICE} void\n{name}({listed})\n{body}"


def choice_of_body(name: str, parameters: Sequence[str], tests: Sequence[str]) -> cgen.Generable:
    arguments = ", ".join(re.split(r"[ *]", parameter)[-1] for parameter in parameters)
    calls = (cgen.Statement(f"{name}<{flag}>({arguments})") for flag in ("true", "false"))
    return cgen.If(" && ".join(tests), *calls)
