"""bfloat16, from arrays and tensors to each language."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from tests.export.running import C_COMPILERS
from tests.export.test_c import run_in_c

LINE = "{[i]: 0<=i<n}"
EVERY = np.arange(2**16, dtype=np.uint16).view(bfloat16)
CONVERSIONS = """
    wide[i] = float32(x[i])
    of_single[i] = bfloat16(s[i])
    of_double[i] = bfloat16(d[i])
    of_integer[i] = bfloat16(k[i])
"""
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def near_ties(step):
    """Values at, just under and just over the midpoints of neighbours."""
    b = np.repeat(EVERY[::step], 3)
    nudges = np.tile([-1, 0, 1], len(b) // 3)
    ties = b.astype("f4").view("i4") + np.int32(0x8000)
    return {
        "x": b,
        "s": (ties + nudges).astype("i4").view("f4"),
        "d": ties.view("f4").astype("f8") * (1 + nudges * 2.0**-40),
        "k": (2**30 + 2**22 * np.arange(len(b)) + nudges).astype("i4"),
    }


def assert_converted(found, x, s, d, k):
    assert_array_equal(found["wide"], x.astype("f4"))
    for name, given in {"of_single": s, "of_double": d, "of_integer": k}.items():
        assert_array_equal(found[name].view("u2"), given.astype(bfloat16).view("u2"), name)


def random(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(bfloat16)


def test_conversions_round_as_ml_dtypes_does(launcher):
    inputs = near_ties(1)
    assert_converted(pf.jit(pf.make_kernel(LINE, CONVERSIONS))(**inputs)._asdict(), **inputs)


@pytest.mark.parametrize("compiler", C_COMPILERS)
def test_so_do_those_of_c_and_of_the_interpreter(compiler, tmp_path):
    inputs = near_ties(127)
    for found in run_in_c(compiler, tmp_path, CONVERSIONS, **inputs):
        assert_converted(found, **inputs)


def test_a_kernel_rounds_only_what_it_stores():
    text = "<> t = a*x[i] + c\n<bfloat16> u = t\ny[i] = t*t\nz[i] = u + h[i]"
    kernel = pf.add_dtypes(pf.make_kernel(LINE, text), {"x,c": "bfloat16"})
    kernel = pf.fix_parameters(kernel, c=0.1)
    inputs = {"x": random(37), "h": random(37).astype("f2"), "a": bfloat16(1.7)}
    t = np.float32(inputs["a"]) * inputs["x"].astype("f4") + np.float32(bfloat16(0.1))
    for found in (pf.jit(kernel)(**inputs)._asdict(), interpret(kernel, **inputs)):
        assert_array_equal(found["y"], (t * t).astype(bfloat16), strict=True)
        assert_array_equal(found["z"], t.astype(bfloat16) + inputs["h"], strict=True)
    assert '"bfloat16"' in str(kernel.steps)
    pf.auto_test_vs_ref(kernel, pf.split_iname(kernel, "i", 4), parameters=inputs)


def test_a_numpy_function_rounds_each_operation():
    def function(x, scale):
        y = np.where(x > 0.1, x * 0.3 + bfloat16(1.1), np.sqrt(abs(x)) / scale)
        return y, np.clip(y, 0, 1), y + x.astype(np.int16), x.max(1), x.argmax(1), x[::2].T

    x, jitted = random(9, 35), pf.jit(function, strict=True)
    x[2, 3] = np.nan
    for scale in map(bfloat16, (3, 0.7)):
        for found, expected in zip(jitted(x, scale), function(x, scale), strict=True):
            assert found.dtype == expected.dtype
            assert_array_equal(found.astype("f8"), expected.astype("f8"))


def test_sums_and_products_are_added_up_in_float32():
    x, w = random(30, 700), pf.constant(random(700, 50))
    function = pf.jit(lambda x, w: (x @ w, x[0] @ w, abs(x).mean(1)), strict=True)
    product, row, mean = function(x, w)
    assert_allclose(product, x @ w, atol=1e-4, strict=True)
    assert_allclose(row, product[0], atol=1e-4)
    assert mean.dtype == bfloat16
    assert_allclose(mean.astype("f4"), abs(x).astype("f4").mean(1), rtol=2**-8)


def test_tensors_go_through_jit_and_the_back_end():
    torch = pytest.importorskip("torch")
    from polyfuse.pytorch.compiler import Backend

    def function(x, w):
        return ((x * 0.3 + 1) @ w.T).tanh()

    torch.manual_seed(0)
    x, w, backend = torch.randn(20, 40).bfloat16(), torch.randn(30, 40).bfloat16(), Backend()
    for compiled in (pf.jit(function, strict=True), torch.compile(function, backend=backend)):
        torch.testing.assert_close(compiled(x, w), function(x, w))
    assert "left to PyTorch" not in backend.explain() and "launches" in backend.explain()


def test_ml_dtypes_is_needed_only_for_bfloat16(run_python):
    script = """
        import sys
        sys.modules["ml_dtypes"] = None
        import polyfuse as pf
        pf.make_kernel("{[i]: 0<=i<n}", "y[i] = float16(x[i])")
        try:
            pf.make_kernel("{[i]: 0<=i<n}", "y[i] = bfloat16(x[i])")
        except pf.PolyfuseError as error:
            print(error)
    """
    assert "Install the bfloat16 extra" in run_python(script).stdout
