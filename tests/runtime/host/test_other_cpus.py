"""The host's clang builds for CPUs that the tests may not be running on."""

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.codegen.generate import generate
from polyfuse.codegen.interface import Signature
from polyfuse.runtime.host import builtins, commands, cpu, programs
from polyfuse.runtime.host.toolchain import compile_shared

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


@pytest.mark.parametrize("name", CPUS)
def test_vector_code_builds(name, monkeypatch):
    vector_bytes, *flags = CPUS[name]
    monkeypatch.setattr(programs, "_THIS_CPU", flags)
    monkeypatch.setattr(cpu, "IS_X86", cpu.IS_X86 and flags[0] == X86)
    monkeypatch.setattr(builtins, "library_paths", list)
    types = {"x": np.float32, "g": np.float16, "s": np.float32}
    kernel = pf.add_dtypes(pf.make_kernel("{[i]: 0<=i<n}", TEXT), types)
    target = pf.Target(vector_bytes=vector_bytes)
    generated = generate(pf.tag_inames(kernel, "i:vec"), Signature(), target)
    assert not generated.notes
    assert programs.compile_program(generated)[18] == ELF_MACHINES[flags[0]]


def test_the_launcher_builds_for_arm():
    binary = compile_shared(commands.launcher_source(), [*commands.LAUNCHER_FLAGS, ARM])
    assert binary[18] == ELF_MACHINES[ARM]
