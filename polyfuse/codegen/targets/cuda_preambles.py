"""A user's preamble, written in OpenCL C, as CUDA. Generated code never passes through here."""

from __future__ import annotations

import re
from collections.abc import Callable

from polyfuse.codegen.targets.cuda_library import DEVICE, VECTOR_TYPE
from polyfuse.codegen.targets.renderer import Renderer

# What no definition in `cuda_library` can supply.
_SYNTAX: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # The head of a function's definition or declaration, at the start of a line.
    (r"(?m)^(?!typedef|return|else)((?:\w+[\s*]+)+\w+\s*\([^(){};]*\)\s*[{;])", r"__device__ \1"),
    (re.escape(Renderer.inline), DEVICE),
    (r"(?m)^\s*#pragma OPENCL .*$", ""),
    (r"(?m)^( *)(.*\]) __attribute__\(\(aligned\((\d+)\)\)\)", r"\1alignas(\3) \2"),
    (r"\b(?:__)?(?:global|local|constant|private) (?=[\w ]+\*)", ""),
    (r"\b__local\b", "__shared__"),
    (r"\b__constant(?: const)?\b", "static __device__ const"),
    (r"\brestrict\b", "__restrict__"),
    (rf"\(({VECTOR_TYPE})\)\(", r"\1("),
    (r"(?<=[\w)\]])\.s([0-9a-f])\b", lambda m: f".s[{int(m[1], 16)}]"),
    (r"\blong\b(?: long\b)?", "long long"),
    (r"\b(\d+u?)L\b", r"\1LL"),
    (r"\bLONG_MIN\b", "LLONG_MIN"),
    (r"(?<!signed )\bchar\b", "signed char"),
]


def from_opencl(preamble: str) -> str:
    for pattern, replacement in _SYNTAX:
        preamble = re.sub(pattern, replacement, preamble)
    return preamble
