"""Exports, built by a C compiler and run without polyfuse."""

import shutil
import subprocess
from pathlib import Path

import loopy as lp
import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from polyfuse.analysis.sizes import solve_sizes
from polyfuse.cli.main import main
from tests.export.running import STRICT_C, Export, opencl_library
from tests.scheduled_kernels import CASES

KERNEL_FILE = """
import polyfuse as pf
knl = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i] = alpha*sum(j, a[i,j])", name="rows")
"""
MAIN = r"""
#include <stdio.h>
#include "rows.h"

int main(void)
{
  float a[6] = {1, 2, 3, 4, 5, 6}, y[2];
  cl_platform_id platform;
  cl_device_id device;
  rows_program *program;
  clGetPlatformIDs(1, &platform, NULL);
  clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL);
  cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
  cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
  cl_mem a_buffer = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof a, a, NULL);
  cl_mem y_buffer = clCreateBuffer(context, CL_MEM_READ_WRITE, sizeof y, NULL, NULL);
  int status = rows_build(context, device, &program);
  if (status || (status = rows_run(program, queue, a_buffer, 2, 3, 2, y_buffer)))
    return printf("%d: %s\n", status, rows_message(status));
  clEnqueueReadBuffer(queue, y_buffer, CL_TRUE, 0, sizeof y, y, 0, NULL, NULL);
  printf("%g %g\n", y[0], y[1]);
  puts(rows_message(rows_run(program, queue, a_buffer, 2, 4, 2, y_buffer)));
  rows_release(program);
  return 0;
}
"""
MAIN_BESIDE_POLYFUSE = """
import ctypes
from polyfuse.runtime.devices import list_devices

list_devices()
ctypes.CDLL("out/main").main()
"""


both = pytest.mark.parametrize("language", ["opencl", "cuda"])
every = pytest.mark.parametrize("language", ["opencl", "cuda", "gcc", "clang"])


@pytest.fixture
def kernel_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("rows.py").write_text(KERNEL_FILE)


def test_a_c_program_builds_and_runs_the_opencl_export(kernel_file, capsys, run_python):
    assert main(["emit", "rows.py", "--auto", "-o", "out"]) == 0
    assert capsys.readouterr().out.split() == ["out/rows.cl", "out/rows.h", "out/rows_host.c"]
    Path("out/main.c").write_text(MAIN)
    command = [*STRICT_C, "main.c", "rows_host.c", *opencl_library(), "-o", "main"]
    subprocess.run(command, cwd="out", check=True)
    result = subprocess.run("out/main", capture_output=True, text=True)
    if "unknown target CPU" in result.stderr:
        # The wheel's PoCL builds for a newer CPU only in a process where polyfuse has named it.
        assert "can't build" in result.stdout
        subprocess.run([*command, "-shared", "-fPIC"], cwd="out", check=True)
        result = run_python(MAIN_BESIDE_POLYFUSE)
    printed = result.stdout
    assert printed == "12 30\n'a' is missing, or is too small for the sizes.\n"


def test_the_cuda_export_has_a_header_for_c(kernel_file):
    assert main(["emit", "rows.py", "--auto", "--target", "cuda", "-o", "out"]) == 0
    assert "const float *a,\n    float alpha,\n    int64_t m," in Path("out/rows.h").read_text()
    assert "a: float32[n, m] with strides (m, 1), read\n" in Path("out/rows.h").read_text()
    if shutil.which("nvcc"):
        command = ["nvcc", "-arch=sm_80", "-Werror=all-warnings", "-c", "rows_host.cu"]
        subprocess.run(command, cwd="out", check=True)


def test_only_an_earlier_export_is_replaced(kernel_file, capsys):
    line = ["emit", "rows.py", "-o", "out"]
    assert main(line) == main([*line, "--dtype", "float64"]) == 0
    Path("out/rows.h").write_text("mine")
    assert main(line) == 1
    assert "out/rows.h exists, and is not from an earlier export" in capsys.readouterr().err
    assert Path("out/rows.h").read_text() == "mine"
    assert "double" in Path("out/rows.cl").read_text()
    assert main([*line[:-1], "rows.py"]) == 1
    assert "Can't write to rows.py" in capsys.readouterr().err


@both
@pytest.mark.parametrize(
    "name",
    ["shrinking_grid", "softmax_with_a_row_temporary", "empty_two_stage_sum", "rows_over_groups"],
)
def test_host_loops_temporaries_and_several_launches(name, language, tmp_path):
    case = CASES[name]()
    arrays = case.inputs()
    sizes = solve_sizes(case.plain.nest, {n: array.shape for n, array in arrays.items()}, {})
    for output, wanted in interpret(case.plain, **case.arguments).items():
        arrays.setdefault(output, np.full_like(wanted, np.nan))
    assert Export(case.scheduled, language, tmp_path)(**arrays, **sizes) == "No error."
    case.check(arrays)


@every
def test_scalars_of_every_kind_and_awkward_names(language, tmp_path):
    text = "new[i] = z*x[i] + (class if flag else scale)"
    dtypes = {"x,z": np.complex64, "flag": np.bool_, "class": np.int8, "scale": np.float16}
    kernel = pf.make_kernel("{[i]: 0<=i<n}", text, name="größe")
    run = Export(pf.add_dtypes(kernel, dtypes), language, tmp_path)
    x, new, z = np.array([1, 2j], "c8"), np.zeros(2, "c8"), np.array([3, 4], "f4")
    for flag, term in ((True, -7), (False, 0.5)):
        assert run(x=x, new=new, z=z, flag=flag, scale=0.5, n=2, **{"class": -7}) == "No error."
        assert_allclose(new, (3 + 4j) * x + term)


@every
def test_an_unset_temporary_is_zero_or_refused(language, tmp_path):
    text = "<> t[i] = x[i] {if=i < 3 and x[i] > 0} \n y[j] = t[n-1-j]"
    kernel = pf.add_dtypes(pf.make_kernel("{[i,j]: 0<=i,j<n}", text), {"x": "i4"})
    run = Export(pf.tag_inames(kernel, "i:g.0, j:g.0"), language, tmp_path)
    x, y = np.array([5, 6, 7, 8], "i4"), np.ones(4, "i4")
    for sign in (1, -1):
        assert run(x=sign * x, y=y, n=3) == "No error."
        assert_array_equal(y[:3], (sign * x).clip(0)[2::-1])
    assert "nothing has written t[3]" in run(x=x, y=y, n=4)


@every
def test_a_bad_call_is_refused_with_its_cause(language, tmp_path):
    declared = [lp.GlobalArg("x", "i4", "m"), lp.GlobalArg("ix", "i4", "n"), ...]
    kernel = pf.make_kernel(
        "{[i]: 0<=i<n}", "y[i] = x[ix[i]] + x[i]", declared, assumptions="n mod 2 = 0"
    )
    run = Export(kernel, language, tmp_path, wide_indices=False)
    x, ix, y = np.array([5, 6, 7], "i4"), np.array([2, 0], "i4"), np.zeros(2, "i4")
    good = {"x": x, "ix": ix, "y": y, "n": 2, "m": 3}
    assert run(**good | {"n": 1}) == "The kernel assumes n mod 2 = 0."
    assert "`x[i]`" in run(**good | {"m": 1})
    assert "too large for 32-bit indices" in run(**good | {"m": 2**28})
    assert run(**good | {"y": ix}) == "'ix' and 'y' must not share memory."
    assert_array_equal(y, 0)
    assert "`x[ix[i]]` is out of bounds" in run(**good | {"ix": ix + 1})
    assert run(**good) == "No error."
    assert_array_equal(y, [12, 11])
    if language == "opencl":
        unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        run.queue = cl.CommandQueue(run.queue.context, properties=unordered)
        assert run(**good) == "The queue must run its work in order."


def test_a_declared_offset_and_a_negative_stride_stay_within_the_buffer(tmp_path):
    declared = [lp.GlobalArg("x", "i4", "n", offset=3, dim_tags="stride:-1"), ...]
    run = Export(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i]", declared), "opencl", tmp_path)
    assert "from element 3 on" in (tmp_path / "loopy_kernel.h").read_text()
    x, y = np.arange(4, dtype="i4"), np.zeros(5, "i4")
    assert run(x=x, y=y, n=5) == "'x' would start before its buffer."
    assert "too small" in run(x=x[:3], y=y, n=3)
    assert run(x=x, y=y, n=4) == "No error."
    assert_array_equal(y, [3, 2, 1, 0, 0])


def test_buffers_that_overlap_in_part_are_refused(tmp_path):
    kernel = pf.add_dtypes(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i] + 1"), {"x": "u1"})
    run = Export(kernel, "opencl", tmp_path)
    context, step = run.queue.context, run.queue.device.mem_base_addr_align
    memory = np.zeros(4 * step, "u1")
    whole = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=memory)
    first, second = (
        cl.Buffer(context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory[at:]) for at in (0, step)
    )
    for x, y in (
        (whole, whole[step:]),
        (first, second),
        (first, second.get_sub_region(0, 2 * step)),
    ):
        assert "must not share memory" in run(x=x, y=y, n=step + 1)
        assert "must not share memory" in run(x=y, y=x, n=step + 1)
        assert run(x=x, y=y, n=step) == "No error."
        found = np.zeros(step, "u1")
        cl.enqueue_copy(run.queue, found, y)
        assert_array_equal(found, 1)


def test_pointers_may_interleave_but_not_overlap(tmp_path):
    declared = [lp.GlobalArg("x,y", "i4", "n,m", dim_tags="stride:pitch,stride:1"), ...]
    kernel = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = x[i,j] + 1", declared)
    run = Export(kernel, "cuda", tmp_path)
    for row, column in np.ndindex(5, 5):
        memory = np.zeros((6, 6), "i4")
        x, y = memory[2:4, 2:4], memory[row : row + 2, column : column + 2]
        is_shared = np.shares_memory(x, y)
        assert ("share memory" in run(x=x, y=y, n=2, m=2, pitch=6)) == is_shared
        assert_array_equal(y, not is_shared)


def test_a_read_of_an_unset_temporary_is_refused(tmp_path):
    kernel = pf.make_kernel(
        "{[i,j]: 0<=i<m and 0<=j<n}",
        "t[i] = x[i]\ny[j] = t[j]",
        [lp.TemporaryVariable("t", shape=4), lp.GlobalArg("x", "i4", "m"), ...],
    )
    run = Export(kernel, "opencl", tmp_path)
    x, y = np.array([1, 2], "i4"), np.zeros(3, "i4")
    assert "t[" in run(x=x, y=y, m=2, n=3)
    assert run(x=x, y=y, m=2, n=2) == "No error."
    assert_array_equal(y, [1, 2, 0])
