"""Building OpenCL source, or loading a binary, into functions that can be launched."""

from __future__ import annotations

import os
import shutil
import threading
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import pyopencl as cl

from polyfuse.errors import DeviceError
from polyfuse.foreign_caches import without_pyopencl_cache
from polyfuse.runtime.backend import build_failure

BUILD_SETTINGS = (
    "PYOPENCL_BUILD_OPTIONS",
    "OCLGRIND_BUILD_OPTIONS",
    "POCL_EXTRA_BUILD_FLAGS",
    "POCL_KERNELLIB_NAME",
    "POCL_LLVM_CPU_NAME",
    "POCL_WORK_GROUP_METHOD",
)
"""The environment variables that change a binary."""


class OpenCLProgram:
    """Device functions. Hold `lock` from setting a function's arguments until it is enqueued."""

    def __init__(self, program: Any, device: Any, options: Sequence[str]) -> None:
        self._device = device
        with warnings.catch_warnings(), without_pyopencl_cache():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            # Without -w, clang itself prints "1 warning generated." to stderr.
            self._program = program.build(["-w", *options], [self._device])
            self.functions: Mapping[str, Any] = {
                kernel.function_name: kernel for kernel in program.all_kernels()
            }
        self.lock = threading.Lock()

    def binary(self) -> bytes:
        return self._program.binaries[self._program.devices.index(self._device)]


# Variants often share their source: a call that supplies an output and one that doesn't, say.
@lru_cache(maxsize=16)
def build_program(
    context: Any, device: Any, source: str, options: tuple[str, ...]
) -> OpenCLProgram:
    try:
        return OpenCLProgram(cl.Program(context, source), device, options)
    except cl.Error as error:
        raise build_failure(device.name.strip(), str(error)) from error


def load_program(
    context: Any, device: Any, binary: bytes, options: tuple[str, ...]
) -> OpenCLProgram:
    return OpenCLProgram(cl.Program(context, [device], [binary]), device, options)


def require_linker() -> None:
    """PoCL links by running `ld`, and aborts the whole process if it can't."""
    if os.name == "posix" and shutil.which("ld") is None:
        raise DeviceError(
            "PoCL needs the linker `ld` to build kernels, and there is none on PATH. "
            "Install binutils, for example with `apt install binutils`."
        )
