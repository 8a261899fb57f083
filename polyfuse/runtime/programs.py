"""Building OpenCL source, or loading a binary, into functions that can be launched."""

from __future__ import annotations

import os
import re
import shutil
import threading
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import pyopencl as cl

from polyfuse.errors import DeviceError, KernelError, unknown_name
from polyfuse.foreign_caches import without_pyopencl_cache
from polyfuse.kernel.functions import ARITIES
from polyfuse.runtime.devices import Device

BUILD_SETTINGS = (
    "PYOPENCL_BUILD_OPTIONS",
    "OCLGRIND_BUILD_OPTIONS",
    "POCL_EXTRA_BUILD_FLAGS",
    "POCL_KERNELLIB_NAME",
    "POCL_LLVM_CPU_NAME",
    "POCL_WORK_GROUP_METHOD",
)
"""The environment variables that change a binary."""


class Program:
    """Device functions. Hold `lock` from setting a function's arguments until it is enqueued."""

    def __init__(self, program: Any, device: Device, options: Sequence[str]) -> None:
        self._device = device.cl_device
        with warnings.catch_warnings(), without_pyopencl_cache():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            # Without -w, clang itself prints "1 warning generated." to stderr.
            self._program = program.build(["-w", *options], [self._device])
            self.functions = {kernel.function_name: kernel for kernel in program.all_kernels()}
        self.lock = threading.Lock()

    def binary(self) -> bytes:
        return self._program.binaries[self._program.devices.index(self._device)]


# Variants often share their source: a call that supplies an output and one that doesn't, say.
@lru_cache(maxsize=16)
def build_program(device: Device, source: str, options: tuple[str, ...]) -> Program:
    _require_linker(device)
    try:
        return Program(cl.Program(device.context, source), device, options)
    except cl.Error as error:
        if unknown := re.search(r"(?:declaration of|undeclared) function '(\w+)'", str(error)):
            raise KernelError(unknown_name("function", unknown[1], ARITIES)) from None
        log = [line.strip() for line in str(error).splitlines()]
        causes = [line for line in log if "error" in line.lower()][:3] or log[:1]
        raise DeviceError(
            f"{device.name!r} can't build the kernel. pf.generate_code shows its source.\n  "
            + "\n  ".join(causes)
        ) from error


def load_program(device: Device, binary: bytes, options: tuple[str, ...]) -> Program:
    return Program(cl.Program(device.context, [device.cl_device], [binary]), device, options)


def _require_linker(device: Device) -> None:
    """PoCL links by running `ld`, and aborts the whole process if it can't."""
    if device.is_pocl and device.target.kind == "cpu" and os.name == "posix":  # noqa: SIM102
        if shutil.which("ld") is None:
            raise DeviceError(
                "PoCL needs the linker `ld` to build kernels, and there is none on PATH. "
                "Install binutils, for example with `apt install binutils`."
            )
