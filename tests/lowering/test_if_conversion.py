"""Branches in vector loops."""

import re

import numpy as np

import polyfuse as pf


def vectorised(text, dtypes):
    knl = pf.make_kernel("{[i]: 0<=i<n}", f"for i \n {text} \n end")
    return pf.tag_inames(pf.add_dtypes(knl, dtypes), "i:vec")


def test_branches_that_set_one_element_need_no_masked_store():
    text = "if x[i] < 0 \n y[i] = big[i] \n elif x[i] < 5 \n y[i] = x[i] \n else \n y[i] = 7 \n end"
    knl = vectorised(text, {"x": np.float64, "y,big": np.int64})
    assert not re.search(r"pf_store_\w+_if_", pf.generate_code(knl))
    x, big = np.linspace(-9, 9, 21), np.full(21, 2**60 + 1)
    expected = np.where(x < 0, big, np.where(x < 5, x.astype(np.int64), 7))
    np.testing.assert_array_equal(pf.compile(knl)(x=x, big=big), expected)


def test_a_branch_that_changes_the_test_stays_a_branch():
    text = "if y[i] < 0 \n y[i] = 1 \n end \n if not (y[i] < 0) \n y[i] = 2*y[i] \n end"
    y = np.linspace(-9, 9, 21)
    result = pf.compile(vectorised(text, {"y": np.float64}))(y=y.copy())
    np.testing.assert_array_equal(result, np.where(y < 0, 2, 2 * y))


def test_branches_that_set_a_bool():
    text = "if x[i] < 0 \n y[i] = x[i] + 3 \n else \n y[i] = x[i] > 4 \n end"
    x = np.arange(-9.0, 12)
    result = pf.compile(vectorised(text, {"x": np.float64, "y": np.bool_}))(x=x)
    np.testing.assert_array_equal(result, np.where(x < 0, x != -3, x > 4))
