"""Generated OpenCL C as a loaded library, with an entry point for each device function."""

from __future__ import annotations

import _ctypes
import ctypes
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from polyfuse.codegen.interface import DeviceParameter, Generated, Launch, launches_in
from polyfuse.codegen.targets import opencl
from polyfuse.runtime.host import builtins, cpu
from polyfuse.runtime.host.toolchain import compile_shared, load_shared

_FLAGS = (
    *("-x", "cl", "-cl-std=CL1.2", "-cl-no-stdinc", "-cl-fp32-correctly-rounded-divide-sqrt"),
    # No barrier is left, and the compiler may unroll more once it knows that.
    "-fno-convergent-functions",
    # On Arm, clang would have no double, and an unsigned char.
    *("-Xclang", "-cl-ext=+cl_khr_fp64", "-fsigned-char"),
)
THIS_CPU = ("-march=native", "-mprefer-vector-width=512") if cpu.IS_X86 else ("-mcpu=native",)
_ENTRY = "pf_entry_"


class HostProgram:
    """`functions` has the address of each entry point."""

    def __init__(self, binary: bytes, generated: Generated) -> None:
        self._binary, library = binary, load_shared(binary, ctypes.CDLL)
        self.functions: Mapping[str, Any] = {
            launch.function: ctypes.cast(library[_ENTRY + launch.function], ctypes.c_void_p).value
            for launch in launches_in(generated.schedule)
        }
        weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False

    def binary(self) -> bytes:
        return self._binary


def compile_program(generated: Generated) -> bytes:
    source = "\n".join([generated.source, *map(_entry_point, launches_in(generated.schedule))])
    header = Path(opencl.pyopencl_headers(), opencl.COMPLEX_HEADER)
    included = header.read_text() if opencl.COMPLEX_HEADER in source else ""
    text = f"{builtins.prelude(included + source)}#line 1\n{source}"
    return compile_shared(
        text, [*_FLAGS, *THIS_CPU, "-I", str(header.parent)], builtins.library_paths()
    )


def _entry_point(launch: Launch) -> str:
    """It takes the address of each buffer and of each scalar."""
    arguments = (_read(p, f"pf_places[{n}]") for n, p in enumerate(launch.parameters))
    call = f"{launch.function}({', '.join(arguments)})"
    return f"void {_ENTRY}{launch.function}(void *const *pf_places) {{ {call}; }}"


def _read(parameter: DeviceParameter, place: str) -> str:
    dtype = parameter.dtype
    if dtype is None:
        return place
    if dtype.kind != "c":
        return f"*(const {opencl.OPENCL.type_name(dtype)} *){place}"
    part = opencl.OPENCL.type_name(np.finfo(dtype).dtype)
    return f"({part}2)(((const {part} *){place})[0], ((const {part} *){place})[1])"
