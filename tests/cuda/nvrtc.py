"""NVIDIA's run-time compiler, from the wheel in the `dev` extra. It needs no GPU and no driver."""

import ctypes
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest


class CompileError(Exception):
    pass


@cache
def _library():
    folders = getattr(find_spec("nvidia"), "submodule_search_locations", ())
    found = [path for folder in folders for path in Path(folder).glob("*/lib/libnvrtc.so.*")]
    if not found:
        pytest.skip("NVRTC has wheels for Linux only")
    # It opens its built-in functions by name.
    ctypes.CDLL(str(next(found[0].parent.glob("libnvrtc-builtins.so.*"))))
    return ctypes.CDLL(str(found[0]))


def _read(program, what):
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    content = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{what}")(program, content)
    return content.value.decode()


def compile_for(architecture, source):
    """The PTX, and the log of making machine code from it, as for the architecture "sm_80"."""
    library, program = _library(), ctypes.c_void_p()
    library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    options = [f"--gpu-architecture={architecture}".encode(), b"--ptxas-options=--verbose"]
    try:
        array = (ctypes.c_char_p * len(options))(*options)
        if library.nvrtcCompileProgram(program, len(options), array):
            raise CompileError(_read(program, "ProgramLog"))
        return _read(program, "PTX"), _read(program, "ProgramLog")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def stack_bytes(log):
    """For each function: its stack frame, its spill stores and its spill loads."""
    pattern = (
        r"properties for (\w+)\n.*?(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes"
    )
    return {name: tuple(map(int, sizes)) for name, *sizes in re.findall(pattern, log)}
