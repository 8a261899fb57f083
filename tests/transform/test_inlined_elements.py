"""A formula takes the place of a stored element only where that element is known to hold it."""

import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret

DATA = {
    "x": np.array([3.0, 1000, -2, 2000]),
    "c": np.array([1, 0, 1, 0]),
    "ix": np.array([3, 0, 0, 1]),
    "z": np.full(4, 7.0),
}
GUARDED = "if c[i] > 0 \n z[i] = 2*x[i] \n end \n"
FILLED = "z[i] = 2*x[i] \n"
# Random inputs are all under 999, so no test would tell these from the legal ones.
RARELY_UNSET = "if x[i] < 999 \n z[i] = 2*x[i] \n end \n"


# Some kernels change an input after reading it, which loopy would order otherwise.
pytestmark = pytest.mark.filterwarnings("ignore:.*statements run in text order")


def kernel_of(text):
    names = [name for name in DATA if f"{name}[" in text]
    arrays = [lp.GlobalArg(name, DATA[name].dtype, shape="n") for name in names]
    return pf.make_kernel(["{[i]: 0<=i<n}", "{[j]: 0<=j<n}"], text, [*arrays, ...])


def result(kernel):
    return interpret(kernel, **{n: DATA[n].copy() for n in DATA if n in kernel.entry.arg_dict})["y"]


@pytest.mark.parametrize(
    ("text", "evidence", "wanted"),
    [
        (GUARDED + "if c[j] > 0 \n y[j] = z[j] + 1 \n end", "proved", [7, 0, -3, 0]),
        (GUARDED + "y[j] = z[j] + 1 if c[j] > 0 else 5", "proved", [7, 5, -3, 5]),
        (GUARDED + "y[j] = 1 if c[j] > 0 and z[j] > 0 else 5", "proved", [1, 5, 5, 5]),
        (GUARDED + "if c[j] > 0 and z[j] > 0 \n y[j] = 1 \n end", "proved", [1, 0, 0, 0]),
        (
            "if i > 0 \n z[i] = 2*x[i] \n end \n y[j] = z[j] if j > 1 else 5",
            "proved",
            [5, 5, -4, 4e3],
        ),
        ("<bool> t[i] = x[i] - 3 \n y[j] = 5*t[j]", "proved", [0, 5, 5, 5]),
        (FILLED + "y[j] = z[ix[j]]", "tested", [4000, 6, 6, 2000]),
        ("x[i] = x[i] + 1 \n <> t[j] = 2*x[j] \n y[i] = t[ix[i]]", "tested", [4002, 8, 8, 2002]),
    ],
)
def test_an_element_that_is_set_is_inlined(text, evidence, wanted):
    after = pf.assignment_to_subst(kernel_of(text), "t" if "t[" in text else "z")
    assert after.steps[-1].evidence == evidence
    np.testing.assert_array_equal(result(after), wanted)


@pytest.mark.parametrize(
    "text",
    [
        RARELY_UNSET + "y[j] = z[j]",
        RARELY_UNSET + "y[j] = z[j] if x[j] < 9999 else 0",
        RARELY_UNSET + "y[j] = 0 if x[j] < 999 else z[j]",
        RARELY_UNSET + "if x[n - 1 - j] < 999 \n y[j] = z[j] \n end",
        "if i > 0 \n z[i] = x[i] // 999 \n end \n y[j] = z[j] > 9",
        GUARDED + "c[j] = c[j] + (x[j] > 999) \n y[i] = z[i] if c[i] > 0 else 0",
    ],
)
@pytest.mark.parametrize("step", [pf.assignment_to_subst, pf.checked(lp.assignment_to_subst)])
def test_an_element_that_may_be_unset_is_not(text, step):
    with pytest.raises(pf.IllegalTransform):
        step(kernel_of(text), "z")


def test_the_refusal_names_the_read_and_the_write():
    with pytest.raises(
        pf.IllegalTransform, match=r"`z\[j\]` in .* `z\[i\] = 2\*x\[i\]` has not set"
    ):
        pf.assignment_to_subst(kernel_of(RARELY_UNSET + "y[j] = z[j]"), "z")


@pytest.mark.parametrize(
    "text",
    [
        RARELY_UNSET + "y[j] = z[ix[j]]",
        FILLED + "x[j] = min(x[j], 999) \n y[i] = z[ix[i]]",
    ],
)
def test_a_table_that_may_not_hold_its_formula_is_not_inlined(text):
    with pytest.raises(pf.IllegalTransform):
        pf.assignment_to_subst(kernel_of(text), "z")


def test_a_rule_stays_whose_parameter_is_named_like_the_temporary():
    kernel = kernel_of("f(t) := 2*t \n <> t = x[i] + 1 \n z[i] = t \n y[i] = f(x[i])")
    assert result(pf.assignment_to_subst(kernel, "t")).tolist() == [6, 2000, -4, 4000]
