import math

import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret

LINE = "{[i]: 0<=i<n}"


def elementwise(expression, **arguments):
    return interpret(pf.make_kernel(LINE, f"y[i] = {expression}"), **arguments)["y"]


def test_matmul_has_numpys_values_and_type():
    knl = pf.make_kernel(
        "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}", "c[i,j] = sum(k, a[i,k]*b[k,j])"
    )
    a, b = np.arange(6, dtype=np.float32).reshape(2, 3), np.ones((3, 4), np.float32)
    np.testing.assert_array_equal(interpret(knl, a=a, b=b)["c"], a @ b, strict=True)


def test_runs_in_text_order_and_leaves_the_arguments_alone():
    knl = pf.make_kernel("{[i]: 1<=i<n}", "a[i] = a[i-1] + 1")
    a = np.zeros(4, int)
    assert interpret(knl, a=a)["a"].tolist() == [0, 1, 2, 3]
    assert not a.any()


def test_an_empty_loop_skips_only_its_body():
    knl = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<i}", "y[i] = 5 + sum(j, x[j])")
    assert interpret(knl, x=np.array([1, 2]))["y"].tolist() == [5, 6, 8]


def test_unwritten_elements_are_zero_or_as_given():
    knl = pf.make_kernel("{[i]: 0<=i<=4 and i mod 2 = 0}", "y[i] = 7")
    assert interpret(knl)["y"].tolist() == [7, 0, 7, 0, 7]
    assert interpret(knl, y=np.ones(5, np.int8))["y"].tolist() == [7, 1, 7, 1, 7]


@pytest.mark.parametrize(
    ("expression", "dtype", "expected"),
    [
        ("x[i]*sqrt(2.0)", "f4", lambda x: x * math.sqrt(2)),
        ("x[i]*sqrt(2.0)", "f8", lambda x: x * math.sqrt(2)),
        ("x[i]*0.1 + i", "f4", lambda x: x * 0.1 + np.arange(4, dtype="f4")),
        ("x[i]*100", "i1", lambda x: x * 100),
        ("x[i]*i*100", "i1", lambda x: x * np.arange(4, dtype="i4") * 100),
        ("-x[i]", "u1", lambda x: -x),
        ("3 - x[i]", "u4", lambda x: 3 - x),
        ("int32(3) - x[i]", "u1", lambda x: np.int32(3) - x),
        ("x[i]/2", "i4", lambda x: x / 2),
        ("(0 - x[i])//3 + (0 - x[i])%3", "i4", lambda x: -x // 3 + -x % 3),
        ("x[i]**2 + (x[i] << 1 | 1)", "i2", lambda x: x**2 + (x << 1 | 1)),
        ("x[i]*x[i]*1000/1000", "f2", lambda x: x * x),
        ("x[i] if x[i] > 2 else 0.5", "i4", lambda x: np.where(x > 2, x, 0.5)),
        ("x[i] > 1 and not x[i] == 5", "f4", lambda x: (x > 1) & (x != 5)),
        ("abs(x[i]*1j)", "c8", lambda x: abs(x * 1j)),
        ("erf(x[i])", "f8", np.vectorize(math.erf)),
        ("round(x[i]/2)", "f8", lambda x: np.floor(x / 2 + 0.5)),
    ],
)
def test_arithmetic_follows_numpy(expression, dtype, expected):
    x = np.array([1, 2, 5, 40], dtype)
    np.testing.assert_array_equal(elementwise(expression, x=x), expected(x), strict=True)


def test_nan_and_infinity_are_kept():
    x = np.array([np.nan, -1.0, 0.0])
    np.testing.assert_array_equal(elementwise("max(0, x[i])", x=x), [np.nan, 0, 0])
    np.testing.assert_array_equal(elementwise("min(x[i], 0)", x=x), [np.nan, -1, 0])
    np.testing.assert_array_equal(elementwise("1/i", n=2), [np.inf, 1])


def test_python_scalars_and_their_temporaries_are_weak():
    knl = pf.make_kernel(LINE, "<> t = s*3\ny[i] = (x[i] + t) - x[i]")
    x = np.full(2, 1e9, np.float32)
    assert interpret(knl, x=x, s=0.1)["y"].tolist() == [0, 0]
    assert interpret(knl, x=x, s=np.float64(1))["y"].tolist() == [3, 3]


def test_reductions_start_from_their_types_neutral_element():
    knl = pf.make_kernel(LINE, "top = max(i, x[i])\ntotal = sum(i, x[i])")
    result = interpret(knl, x=np.array([-100, -90, -120], np.int8))
    assert (result["top"], result["total"]) == (-90, -310)
    assert interpret(knl, x=np.zeros(0, np.int8))["top"] == -128


def test_conditions_short_circuit():
    knl = pf.make_kernel(
        "{[i]: 0<=i<3}",
        "y[i] = x[ix[i]] if ix[i] < 2 and x[ix[i]] > 0 else -1",
    )
    assert interpret(knl, x=np.array([0, 4]), ix=np.array([1, 9, 0]))["y"].tolist() == [4, -1, -1]


def test_loop_bounds_may_depend_on_data():
    knl = pf.make_kernel(
        ["{[i]: 0<=i<n}", "{[j]: first<=j<stop}"],
        "for i\n<> first = starts[i]\n<> stop = starts[i+1]\ny[i] = sum(j, values[j])\nend",
        [lp.GlobalArg("values", shape="nnz"), ...],
    )
    result = interpret(knl, starts=np.array([0, 2, 2, 3]), values=np.array([1, 2, 4]))
    assert result["y"].tolist() == [3, 0, 4]


def test_a_loopy_kernel_with_a_prefetch_and_private_temporaries():
    knl = lp.make_kernel(
        "{[i]: 0<=i<n}", "<> t = x[i] + x[i+1]\ny[i] = 2*t", lang_version=(2018, 2)
    )
    knl = lp.split_iname(knl, "i", 4, outer_tag="g.0", inner_tag="l.0")
    knl = lp.add_prefetch(knl, "x", ["i_inner"], fetch_bounding_box=True, default_tag=None)
    x = np.arange(11) ** 2
    np.testing.assert_array_equal(interpret(knl, x=x)["y"], 2 * (x[1:] + x[:-1]))


def test_an_opaque_function_needs_a_python_version():
    knl = pf.make_kernel(LINE, "y[i] = twice(x[i])")
    with pytest.raises(pf.KernelError, match="twice"):
        interpret(knl, x=np.ones(2))
    assert interpret(knl, x=np.ones(2), functions={"twice": lambda x: 2 * x})["y"].tolist() == [
        2,
        2,
    ]


@pytest.mark.parametrize("index", [-1, 2])
def test_an_index_out_of_range_is_an_error(index):
    with pytest.raises(pf.ArgumentError, match=r"x\[ix\[i\]\].*out of bounds at i=1"):
        elementwise("x[ix[i]]", x=np.ones(2), ix=np.array([0, index]))


def test_a_temporary_that_data_leaves_unset_is_zero():
    knl = pf.make_kernel(LINE, "if x[i] > 0\n<> t = x[i]\nend\ny[i] = t")
    assert interpret(knl, x=np.array([-1, 1]))["y"].tolist() == [0, 1]


def test_bad_arguments_are_named():
    knl = pf.make_kernel(LINE, "y[i] = x[i]", assumptions="n >= 4")
    with pytest.raises(pf.ArgumentError, match="'x' is missing"):
        interpret(knl, n=4)
    with pytest.raises(pf.ArgumentError, match="no argument 'z'"):
        interpret(knl, x=np.ones(4), z=1)
    with pytest.raises(pf.ArgumentError, match="assumption 4 <= n fails at n=2"):
        interpret(knl, x=np.ones(2))
