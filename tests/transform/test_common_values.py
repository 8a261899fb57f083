"""A costly value is computed once, and where it waits must not change it."""

import numpy as np
import pytest

import polyfuse as pf
from tests.kernel_zoo import assert_same_results, matmul, softmax


@pytest.mark.parametrize("in_output", [False, True])
def test_exp_is_computed_once(in_output):
    kernel = pf.add_dtypes(softmax(), {"x,y": np.float32})
    result = pf.reuse_values(kernel, "j_1", "j_2", in_output=in_output)
    assert (str(result).count("exp("), result.steps[-1].evidence) == (1, "proved")
    assert ("kept" in result.entry.temporary_variables) != in_output
    assert_same_results(kernel, result)


@pytest.mark.parametrize("dtypes", [{"x": np.float32}, {"x": np.float32, "y": np.int32}])
def test_an_output_of_another_or_unknown_type_is_no_place_to_wait(dtypes):
    with pytest.raises(pf.IllegalTransform, match="converts its value"):
        pf.reuse_values(pf.add_dtypes(softmax(), dtypes), "j_1", "j_2", in_output=True)


def test_a_value_whose_input_changes_is_not_reused():
    text = "<> s = sum(j, exp(x[j])) \n x[0] = s \n y[j] = exp(x[j])"
    with pytest.raises(pf.IllegalTransform):
        pf.reuse_values(pf.make_kernel("{[j]: 0<=j<n}", text), "j", "j_1")


def test_nothing_in_common():
    with pytest.raises(pf.TransformError, match="no costly value"):
        pf.reuse_values(matmul(), "j", "k")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_jit_reuses_values(dtype):
    x = np.random.default_rng(0).normal(size=(9, 77)).astype(dtype)
    e = np.exp(x.astype(float))
    run = pf.jit(softmax())
    np.testing.assert_allclose(run(x=x), e / e.sum(1, keepdims=True), rtol=4 * np.finfo(dtype).eps)
    assert str(run.variant(x=x).kernel).count("exp(") == 1
