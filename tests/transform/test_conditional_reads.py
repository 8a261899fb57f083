"""A step that moves a read keeps the conditions under which it is safe."""

import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret

DATA = {
    "x": np.arange(1.0, 7.0),
    "ix": np.array([2, -1, 5, 99, 0, -7]),
    "w": np.arange(6, dtype=np.float32),
    "c": np.array([1, 0, 1, 0, 1, 0]),
    "y": np.array([1.0, -1, 1, -1, 1, -1]),
}


def K(text):
    declared = [lp.GlobalArg("x", shape="n"), ...]
    return pf.split_iname(pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<2}", text, declared), "i", 4)


def arguments(kernel, **changes):
    return {n: v.copy() for n, v in (DATA | changes).items() if n in kernel.entry.arg_dict}


def assert_proved_and_same(before, after):
    assert after.steps[-1].evidence == "proved"
    expected, found = (interpret(kernel, **arguments(before)) for kernel in (before, after))
    for name, wanted in expected.items():
        np.testing.assert_array_equal(found[name], wanted, strict=True)


GUARDED = [
    "y[i] = x[ix[i]] if c[i] > 0 else 0",
    "y[i] = 0 if ix[i] < 0 or ix[i] >= n else x[ix[i]]",
    "if c[i] > 0 \n y[i] = x[ix[i]] \n end",
    "z[i] = c[i] > 0 and x[ix[i]] > 2",
    "z[i] = c[i] == 0 or x[ix[i]] > 2",
    "z[i] = i > 0 and x[i-1] > 2",
    "for i \n <> ok = c[i] > 0 \n y[i] = x[ix[i]] if ok else 0 \n end",
    "y[i] = x[ix[i]] if y[i] > 0 else 0",
    "y[i] = (x[ix[i]] if c[i] > 0 else 0) + (x[ix[i]] if ix[i] == 5 else 1)",
    "y[i] = x[i+1] if c[i] > 0 else 0",
    "y[i] = x[i] + (x[i+1] if c[i] > 0 else 0)",
    "y[i] = sum(j, x[ix[i]]*j if c[i] > j else 0)",
    "f(a) := x[ix[a]] \n y[i] = f(i) if c[i] > 0 else 0",
]


@pytest.mark.parametrize("text", GUARDED)
def test_prefetch(text):
    kernel = K(text)
    assert_proved_and_same(kernel, pf.add_prefetch(kernel, "x", "i_inner"))


@pytest.mark.parametrize(
    "text",
    [
        "f(a) := 2*x[ix[a]] \n y[i] = f(i) if c[i] > 0 else 0",
        "f(a) := 2*x[a] \n y[i] = f(ix[i]) if c[i] > 0 else 0",
        "f(a) := 7 // ix[a] + 7 % ix[a] + x[a] \n y[i] = f(i) if c[i] > 0 and ix[i] != 0 else 0",
        "f(a) := x[ix[a]] > 2 \n z[i] = (c[i] > 0 and f(i)) or (i > 0 and c[i-1] > 0 and f(i-1))",
        "f(a) := 0.1 if x[ix[a]] > 2 else 2**(a-2)\n z[i] = f(i)*w[i] if c[i] > 0 and i > 1 else 0",
        "f(a) := 2**ix[a] + x[a] \n y[i] = f(i) if c[i] > 0 else 0",
    ],
)
def test_precompute(text):
    kernel = K(text)
    assert_proved_and_same(kernel, pf.precompute(kernel, "f", "i_inner"))


def test_a_guarded_weak_value_stays_weak():
    kernel = K("f(a) := 0.1 if x[ix[a]] > 2 else 3 \n z[i] = f(i)*w[i] if c[i] > 0 else 0")
    found = pf.compile(pf.precompute(kernel, "f", "i_inner"))(**arguments(kernel))
    np.testing.assert_array_equal(found, np.float32([0, 0, 0.2, 0, 12, 0]), strict=True)


def test_a_precomputed_reduction_takes_its_condition_along():
    kernel = K("f(a) := sum(j, j*x[ix[a]]) \n y[i] = f(i) if c[i] > 0 else 0")
    found = pf.compile(pf.precompute(kernel, "f", "i_inner"))(**arguments(kernel))
    assert found.tolist() == [3, 0, 6, 0, 1, 0]


@pytest.mark.parametrize("text", [GUARDED[0], GUARDED[6]])
def test_on_the_device_a_bad_index_that_is_used_is_still_an_error(text):
    kernel = pf.tag_inames(K(text), "i_outer:g.0, i_inner:l.0")
    run = pf.compile(pf.add_prefetch(kernel, "x", "i_inner", default_tag="l.auto"))
    assert run(**arguments(kernel)).tolist() == [3, 0, 6, 0, 1, 0]
    with pytest.raises(pf.ArgumentError, match="out of bounds"):
        run(**arguments(kernel, c=np.ones(6, int)))


@pytest.mark.parametrize(
    "text",
    [
        "if c[i] > 0 \n x[i] = x[i] + 5 \n end",
        "if c[i] > 0 \n x[i] = 5 \n end",
        "if c[i] > j \n x[i] = 2*x[i] + j \n end",
        "if x[i] > 2 \n x[i] = 0 \n else \n y[i] = x[i] \n end",
        "x[i] = x[i] + 5 if c[i] > 0 else 1",
    ],
)
def test_buffer_array(text):
    kernel = K(text)
    assert_proved_and_same(kernel, pf.buffer_array(kernel, "x", "i_inner"))


def test_a_buffered_output_need_not_be_supplied():
    buffered = pf.buffer_array(K("if c[i] > 0 \n x[i] = 5 \n end"), "x", "i_inner")
    assert pf.compile(buffered)(c=DATA["c"]).tolist() == [5, 0, 5, 0, 5, 0]


def test_a_buffer_stays_within_its_array():
    with pytest.raises(pf.TransformError, match="out of bounds"):
        pf.buffer_array(K("if c[i] > 0 \n x[i+1] = x[i+1] + 5 \n end"), "x", "i_inner")


def test_loop_bounds_from_data_are_conditions_too():
    kernel = pf.make_kernel(
        ["{[i]: 0<=i<n}", "{[k]: lo<=k<hi}"],
        "for i \n <> lo = start[i] \n <> hi = start[i+1] \n y[i] = y[i] + v[k]*x[ix[k]] \n end",
    )
    split = pf.split_iname(kernel, "k", 4)
    given = {"start": np.array([0, 1, 1, 6]), "v": DATA["x"], "x": DATA["x"], "y": np.ones(3)}
    given["ix"] = np.array([2, 0, 5, 1, 1, 3])
    assert interpret(pf.buffer_array(kernel, "y", "k"), **given)["y"].tolist() == [4, 1, 63]
    for name in "vx":
        with pytest.raises(pf.IllegalTransform):
            pf.add_prefetch(split, name, "k_inner")
