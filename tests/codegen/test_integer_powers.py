"""A negative power of an integer is a fraction where Python has one, and else an error."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret

X = np.arange(1.0, 41.0)


def line(text):
    return pf.make_kernel("{[i]: 0<=i<n}", text)


def runners(text):
    return pf.jit(line(text)), lambda **given: interpret(line(text), **given)["y"]


@pytest.mark.parametrize("x", [X, X.astype("f4"), X.astype("i4")])
def test_an_argument_as_the_exponent(x):
    for run in runners("y[i] = x[i]*10**e"):
        for e in (2, -3, 2):
            found, wanted = run(x=x, e=e), x * 10**e
            assert found.dtype == wanted.dtype
            assert_array_equal(found, wanted)


@pytest.mark.parametrize("text", ["x[i]*2**-i", "x[i] + 3*2**(5-i)", "x[i]*(-1)**(i-n)"])
def test_an_iname_in_the_exponent(text):
    wanted = [eval(text, {"x": X, "i": i, "n": len(X)}) for i in range(len(X))]
    for run in runners(f"y[i] = {text}"):
        assert_allclose(run(x=X), wanted, rtol=1e-15)


@pytest.mark.parametrize("text", ["x[i]**e[i]", "2**e[i]*0.5 + x[i]"])
def test_a_negative_exponent_from_an_array_raises(text):
    x, e = np.arange(40), np.arange(40) % 3
    for run in runners(f"y[i] = {text}"):
        assert_array_equal(run(x=x, e=e), eval(text.replace("[i]", "")))
        with pytest.raises(ValueError, match="negative integer powers"):
            run(x=x, e=e - 1)


def test_a_guarded_exponent_does_not_raise():
    e = np.arange(40) % 3 - 1
    for run in runners("y[i] = 3**e[i] if e[i] >= 0 else 0"):
        assert_array_equal(run(e=e), np.array([0, 1, 3])[e + 1])


def test_a_traced_function_raises_as_numpy_does():
    with pytest.raises(ValueError, match="negative integer powers"):
        pf.jit(lambda a, b: a**b)(np.arange(4), np.arange(4) - 1)
