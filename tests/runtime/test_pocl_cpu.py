import ctypes
from pathlib import Path

import pytest

from polyfuse.runtime.backend import build_failure
from polyfuse.runtime.opencl import pocl_cpu

TRIPLE = "x86_64-unknown-linux-gnu"
AVX2 = {"avx2", "fma", "f16c", "bmi1", "bmi2", "abm", "movbe"}
AVX512 = AVX2 | {"avx512f", "avx512cd", "avx512vl", "avx512bw", "avx512dq"}
needs_proc = pytest.mark.skipif(not Path("/proc/self/mem").exists(), reason="needs Linux")


class FakeDevice:
    """A record like PoCL's: numbers, null and wild pointers, and then some strings."""

    def __init__(self, name, *strings):
        self.version = f"OpenCL 3.0 PoCL HSTR: pthread-{TRIPLE}-{name}"
        self.strings = (ctypes.c_char_p * 256)(7, None, 2**64 - 1, 2**46, *map(str.encode, strings))
        self.int_ptr = ctypes.addressof(self.strings)


@needs_proc
def test_an_unknown_cpu_gets_a_stand_in():
    device = FakeDevice("generic", "generic", TRIPLE, "generic")
    name = pocl_cpu.prepare_cpu(device)
    assert name in ("skylake-avx512", "haswell", "x86-64")
    assert device.strings[4:7] == [b"generic", TRIPLE.encode(), name.encode()]


@needs_proc
def test_a_record_of_another_shape_is_left_alone():
    device = FakeDevice("generic", TRIPLE, "other", "generic")
    assert pocl_cpu.prepare_cpu(device) == "generic"
    assert device.strings[4:7] == [TRIPLE.encode(), b"other", b"generic"]


def test_a_known_cpu_keeps_its_name():
    device = FakeDevice("znver3", TRIPLE, "znver3")
    assert pocl_cpu.prepare_cpu(device) == "znver3"
    assert device.strings[5] == b"znver3"


@pytest.mark.parametrize(
    ("flags", "name"),
    [(AVX512, "skylake-avx512"), (AVX512 - {"avx512bw"}, "haswell"), (AVX2 - {"fma"}, "x86-64")],
)
def test_a_stand_in_has_no_instruction_that_the_cpu_lacks(flags, name):
    assert pocl_cpu.stand_in(flags) == name


def test_which_cpus_are_compiled_for_with_avx512():
    assert all(map(pocl_cpu.has_avx512, ["skylake-avx512", "icelake-server", "znver4"]))
    assert not any(map(pocl_cpu.has_avx512, ["skylake", "alderlake", "znver3", "generic", None]))


def test_a_compiler_that_does_not_know_the_cpu_says_what_to_install():
    assert "pocl-opencl-icd" in str(build_failure("cpu", "error: unknown target CPU 'generic'"))


def test_a_script_may_build_its_own_kernels_before_any_of_ours(run_python):
    script = """
        import pyopencl as cl, polyfuse

        context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
        print(cl.Program(context, "kernel void own() {}").build().kernel_names)
    """
    assert run_python(script).stdout == "own\n"
