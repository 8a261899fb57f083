"""CUDA source as a shared library for the host, built against host_cuda.h."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

FAULTS = [None, "bad launch configuration", "divergent barrier", "misaligned address"]
FAULTS += ["divergent warp"]
_FLAGS = ["-std=c++17", "-w", "-fPIC", "-fno-gnu-unique", "-fno-strict-aliasing"]
# The header spells `__fmul_rn` as a plain product.
_FLAGS += ["-ffp-contract=off"]
# As on Arm, and as on a GPU.
_FLAGS += ["-funsigned-char", "-fsanitize=alignment"]


def _without_ptx(source):
    """Each instruction becomes a call of host_ptx.h, with its operands in the listed order."""

    def call(match):
        name, _, places = match[1].rstrip(";").partition(" ")
        operands = re.findall(r'"[=+]?\w"\((\w+(?:\[\d+\])?)\)', match[2])
        given = (operands[int(n)] if sign else n for sign, n in re.findall(r"(%?)(\d+)", places))
        return f"ptx::{name.replace('.', '_')}({', '.join(given)});"

    return re.sub(r'asm(?: volatile)?\(\s*"([^"]*)"([^;]*);', call, source)


def build(source, *options):
    """The library's bytes. It has a function launch_NAME for each kernel."""
    text = _without_ptx(source) + "".join(
        f'\nextern "C" int launch_{name}(const dim3 *shape, void **values, const int *sizes)'
        f"{{ return emulator::launch(polyfuse::{name}, shape, values, sizes); }}"
        for name in re.findall(r"__global__ .*\n(\w+)\(", source)
    )
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    header = Path(__file__).with_name("host_cuda.h")
    meetings = f"-DTHREADS_MEET={int('sync' in source)}"
    with tempfile.TemporaryDirectory() as folder:
        compiled, library = Path(folder, "kernel.o"), Path(folder, "kernel.so")
        command = ["g++", *_FLAGS, meetings, *options, "-include", header, "-xc++", "-c"]
        _run([*command, "-", "-o", compiled], text)
        # On its own, so that the sanitizer's library stays out.
        _run(["gcc", "-shared", compiled, "-o", library, "-lm"])
        return library.read_bytes()


def _run(command, text=""):
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:1500]


def load(binary):
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(binary)
        file.flush()
        # Its calls keep Python's lock: the emulator's state is global.
        return ctypes.PyDLL(file.name)
