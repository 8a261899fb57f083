"""The host's clang builds for CPUs that the tests may not be running on."""

import subprocess

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.codegen.generate import generate
from polyfuse.codegen.interface import Signature
from polyfuse.runtime.host import builtins, commands, cpu, programs
from polyfuse.runtime.host.toolchain import compile_shared, zig_path

X86, ARM = "--target=x86_64-linux-gnu", "--target=aarch64-linux-gnu"
CPUS = {
    "sse2": (16, X86, "-march=x86-64"),
    "avx2": (32, X86, "-march=haswell"),
    "avx512": (64, X86, "-march=skylake-avx512"),
    "neon": (16, ARM, "-mcpu=neoverse-n1"),
}
ELF_MACHINES = {X86: 62, ARM: 183}
TEXT = """
    h[i] = float16(exp(x[i]) * sqrt(g[i]))
    if x[i] > 0
        y[i] = atan(x[i])
        z[i] = float64(x[i])
    end
    s[0] = s[0] + x[i]*x[i]
"""


def compile_for(name, kernel, monkeypatch):
    vector_bytes, *flags = CPUS[name]
    monkeypatch.setattr(programs, "THIS_CPU", flags)
    monkeypatch.setattr(cpu, "IS_X86", cpu.IS_X86 and flags[0] == X86)
    monkeypatch.setattr(builtins, "library_paths", list)
    target = pf.Target(vector_bytes=vector_bytes)
    generated = generate(pf.tag_inames(kernel, "i:vec"), Signature(), target)
    assert not generated.notes
    return programs.compile_program(generated)


def assembly(source, flags, libraries):
    command = [zig_path(), "clang", *flags, "-O2", "-S", "-", "-o", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("name", CPUS)
def test_vector_code_builds(name, monkeypatch):
    types = {"x": np.float32, "g": np.float16, "s": np.float32}
    kernel = pf.add_dtypes(pf.make_kernel("{[i]: 0<=i<n}", TEXT), types)
    assert compile_for(name, kernel, monkeypatch)[18] == ELF_MACHINES[CPUS[name][1]]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_a_select_in_place_is_no_masked_store_with_avx2(dtype, monkeypatch):
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i] if x[i] > 1 else y[i]")
    monkeypatch.setattr(programs, "compile_shared", assembly)
    code = compile_for("avx2", pf.add_dtypes(kernel, {"x,y": dtype}), monkeypatch)
    assert "blendv" in code and "maskmov" not in code


def test_stores_keep_integers_whose_bits_are_signalling_nans():
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i] if x[i] < 0 else 2139095041")
    x = np.arange(-(2**23) - 20, -(2**23) + 20, dtype=np.int32) * np.int32([1, -1] * 20)
    y = pf.compile(pf.tag_inames(kernel, "i:vec"))(x=x)
    np.testing.assert_array_equal(y, np.where(x < 0, x, 2139095041))


def test_the_launcher_builds_for_arm():
    binary = compile_shared(commands.launcher_source(), [*commands.LAUNCHER_FLAGS, ARM])
    assert binary[18] == ELF_MACHINES[ARM]
