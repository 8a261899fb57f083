"""`generate_code` and `export_code`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from polyfuse.adapter import CTarget
from polyfuse.codegen.interface import Signature
from polyfuse.errors import ArgumentError
from polyfuse.export.files import as_one_file, exported_files, write_files
from polyfuse.export.kernel_code import KernelCode
from polyfuse.export.launch_code import LaunchCode
from polyfuse.export.program_code import PlanCode
from polyfuse.export.snapshots import snapshot
from polyfuse.export.standalone import generate_standalone, target_for
from polyfuse.ir.kernel import Kernel
from polyfuse.loopy_io.from_loopy import as_kernel
from polyfuse.program.compiled import CompiledKernel
from polyfuse.program.program import Program
from polyfuse.target import Target
from polyfuse.tracing.function import TracedFunction


def generate_code(kernel: Any, target: str | None = None, device: Any = None) -> str:
    """The source of a kernel whose inputs have dtypes, in the language "opencl", "cuda" or "c".

    The default is OpenCL, or C for a kernel that was made with `target=lp.CTarget()`. With a
    `device`, the code is for that device. Without one it is for a typical CPU or CUDA GPU, and no
    driver needs to be installed.
    """
    kernel = as_kernel(kernel)
    if target is None:
        target = "c" if isinstance(kernel.entry.target, CTarget) else "opencl"
    return source_of(kernel, Signature(), target_for(target, device))


def source_of(kernel: Kernel, signature: Signature, target: Target) -> str:
    if target.language == "c":
        return as_one_file(KernelCode(kernel, signature, target))
    return generate_standalone(kernel, signature, target).source


def export_code(
    function: Any,
    folder: str | os.PathLike[str],
    parameters: Mapping[str, Any] | None = None,
    *,
    target: str = "c",
    device: Any = None,
) -> list[Path]:
    """Write files that a C program can use without Python, and return their paths.

    A kernel is exported as it is scheduled, for all sizes. A program or a jitted function is
    exported for the shapes and dtypes of `parameters`, which are its arguments by name.
    `target` and `device` are as for `generate_code`.
    """
    wanted = target_for(target, device)
    if isinstance(function, CompiledKernel):
        raise ArgumentError("Export the kernel itself, or the `kernel` of one of its variants.")
    if isinstance(function, Program | TracedFunction):
        code = program_code(function, parameters or {}, wanted)
    elif parameters:
        raise ArgumentError("A kernel takes no parameters here. Use add_dtypes and fix_parameters.")
    else:
        code = KernelCode(as_kernel(function), Signature(), wanted)
    files = exported_files(code)
    write_files(Path(folder), files)
    return [Path(folder, name) for name in files]


def program_code(
    function: Program | TracedFunction, parameters: Mapping[str, Any], target: Target
) -> LaunchCode:
    return PlanCode(snapshot(function, parameters, target), target)
