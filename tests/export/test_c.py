"""Kernels as C, built by gcc and by clang."""

import subprocess
from pathlib import Path

import loopy as lp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from polyfuse.ir.functions import ARITIES, FLOATING
from tests.export.running import C_COMPILERS, Export, c_compiler

LINE = "{[i]: 0<=i<n}"
RNG = np.random.default_rng(0)
compilers = pytest.mark.parametrize("compiler", C_COMPILERS)
MAIN = r"""
#include <stdio.h>
int main(void)
{
  double x[3] = {1, 2, 3}, y[3];
  int status = twice_run(3, x, y);
  printf("%d %g %s\n", status, y[2], twice_message(twice_run(3, x, x + 1)));
}
"""


@compilers
def test_the_source_is_one_file_that_a_program_can_call(compiler, tmp_path):
    kernel = pf.make_kernel(LINE, "y[i] = 2*x[i]", name="twice", target=lp.CTarget())
    kernel = pf.autoschedule(pf.add_dtypes(kernel, {"x": np.float64}), "cpu")
    assert pf.generate_code(kernel) == pf.generate_code(kernel, target="c")
    Path(tmp_path, "main.c").write_text(pf.generate_code(kernel) + MAIN)
    subprocess.run([*c_compiler(compiler), "-std=c11", "main.c", "-lm"], cwd=tmp_path, check=True)
    output = subprocess.check_output(tmp_path / "a.out", text=True)
    assert output == "0 6 'x' and 'y' must not share memory.\n"


def run_in_c(compiler, folder, text, **inputs):
    """The outputs, and those of the interpreter."""
    dtypes = {name: array.dtype for name, array in inputs.items()}
    kernel = pf.add_dtypes(pf.make_kernel(LINE, text), dtypes)
    with np.errstate(all="ignore"):
        expected = interpret(kernel, **inputs)
    found = {name: inputs.get(name, np.zeros_like(array)) for name, array in expected.items()}
    run = Export(pf.autoschedule(kernel, "cpu"), compiler, folder)
    assert run(**inputs | found, n=len(inputs["x"])) == "No error."
    return found, expected


@compilers
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_every_math_function(compiler, dtype, tmp_path):
    names = sorted({*FLOATING, "floor", "round", "rint", "abs", "fmod", "pow", "isinf", "signbit"})
    calls = {name: ", ".join(["x[i]", "z[i]", "x[i]"][: ARITIES[name]]) for name in names}
    text = "\n".join(f"y_{name}[i] = {name}({call})" for name, call in calls.items())
    x = np.array([0.3, -0.7, 2.5, 0.0, 11.0, -np.inf, np.nan], dtype)
    found, expected = run_in_c(compiler, tmp_path, text, x=x, z=np.roll(x, 1))
    for name, array in expected.items():
        assert_allclose(found[name], array, rtol=16 * np.finfo(dtype).eps, err_msg=name)


@compilers
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u4", "i4", "i8"])
def test_integers_wrap_divide_and_shift_as_in_numpy(compiler, dtype, tmp_path):
    results = ["x[i]*z[i] + x[i]", "x[i] // z[i]", "x[i] % z[i]", "x[i] << z[i]", "x[i] >> z[i]"]
    results += ["abs(x[i])", "-x[i]", "max(x[i], z[i])", "x[i] + 1 > x[i]", "float16(x[i])"]
    info = np.iinfo(dtype)
    values = np.array([info.min, info.max, -1, 0, 1, 3, 70]).astype(dtype)
    x, z = (each.ravel() for each in np.meshgrid(values, values))
    text = "\n".join(f"y{n}[i] = {result}" for n, result in enumerate(results))
    np.testing.assert_equal(*run_in_c(compiler, tmp_path, text, x=x, z=z))


@compilers
def test_rounding_float16_and_complex_numbers(compiler, tmp_path):
    text = """
        zero[i] = x[i]*x[i] - z[i]*z[i]
        h[i] = float16(x[i]) + g[i]
        w[i] = sqrt(c[i])/(c[i] + 1j) + abs(c[i])*exp(c[i])
    """
    x = RNG.normal(size=50)
    arrays = {"x": x, "z": x.copy(), "g": np.zeros(50, "f2"), "c": x + 1j * x[::-1]}
    found, expected = run_in_c(compiler, tmp_path, text, **arrays)
    assert_array_equal(found["zero"], 0)
    assert_array_equal(found["h"], x.astype("f2"))
    assert_allclose(found["w"], expected["w"], rtol=1e-14)


@compilers
def test_a_tiled_product_on_several_threads(compiler, tmp_path):
    domain = "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}"
    kernel = pf.add_dtypes(pf.make_kernel(domain, "c[i,j] = sum(k, a[i,k]*b[k,j])"), {"a,b": "f4"})
    run = Export(pf.autoschedule(kernel, "cpu"), compiler, tmp_path)
    a, b = (RNG.integers(-3, 4, shape).astype("f4") for shape in ((301, 270), (270, 213)))
    c = np.full((301, 213), np.nan, "f4")
    assert run(a=a, b=b, c=c, m=301, n=213, p=270) == "No error."
    assert_array_equal(c, a @ b)


def test_work_items_are_refused_with_a_remedy():
    kernel = pf.add_dtypes(pf.make_kernel("{[i]: 0<=i<8}", "y[i] = x[i]"), {"x": "f4"})
    with pytest.raises(pf.KernelError, match="C has no work-items"):
        pf.generate_code(pf.tag_inames(kernel, "i:l.0"), target="c")
