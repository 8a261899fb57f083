"""A fused pipeline gives what the unfused one gives."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import polyfuse as pf
from polyfuse.logits import LOGITS, LogitsPipe, Sample, Softmax, Temperature, TopK
from polyfuse.pipeline import FusionRule, Operator, Parameter, Pipeline, compile_pipeline

ROWS = "{[i,j]: 0<=i<n and 0<=j<m}"
X = np.arange(6.0).reshape(2, 3)


def operator(text, *parameters, domain=ROWS, input_type="signal"):
    kernel = pf.make_kernel(domain, text)
    members = {"input_type": input_type, "parameters": parameters, "lower": lambda self: kernel}
    return type("Op", (Operator,), members)


Gain = operator("y[i,j] = gain[j]*x[i,j]", Parameter("gain", valid=lambda gain: gain > 0))
Shift = operator("y[i,j] = x[i,j] + shift", "shift")
Affine = operator("y[i,j] = gain[j]*x[i,j] + shift", "gain", "shift")
Renamed = operator("y[i,j] = a*x[i,j] + shift", "a", "shift")


def product(ops):
    return Gain(gain=ops[0].values["gain"] * ops[1].values["gain"])


def lenient_product(ops):
    return Gain(gain=ops[0].values.get("gain", 1) * ops[1].values.get("gain", 1))


@pytest.mark.parametrize(
    "rule",
    [
        FusionRule((Gain, Gain), lambda ops: all("gain" in op.values for op in ops), product),
        FusionRule((Gain, Gain), None, product),
        FusionRule((Gain, Gain), None, lenient_product),
    ],
)
def test_a_calls_value_goes_to_both_operators_that_a_rule_folded(rule):
    pipeline = compile_pipeline([Gain(gain=2.0), Gain(gain=3.0)], [rule])
    assert pipeline.compiled_ops[0].values == {"gain": 6}
    assert_array_equal(pipeline(X, gain=4.0), 16 * X)
    assert_array_equal(pipeline(X, gain=None), 6 * X)


def test_a_calls_value_reaches_a_parameter_that_a_rule_dropped_or_renamed():
    is_one = FusionRule((Gain, Shift), lambda o: o[0].values.get("gain", 1) == 1, lambda o: o[1])
    renames = FusionRule((Gain, Shift), None, lambda ops: Renamed(a=ops[0].values["gain"]))
    for rule in (is_one, renames):
        pipeline = compile_pipeline([Gain(gain=1.0), Shift(shift=5.0)], [rule])
        assert_array_equal(pipeline(X, gain=4.0), 4 * X + 5)
        assert_array_equal(pipeline(X, shift=1.0), X + 1)


def test_a_calls_value_does_not_reach_a_parameter_that_a_rule_added():
    rule = FusionRule((Shift,), None, lambda ops: Affine(gain=1.0))
    assert_array_equal(
        compile_pipeline([Gain(), Shift()], [rule])(X, gain=4.0, shift=5.0), 4 * X + 5
    )


def test_a_rule_that_passes_values_on_still_applies_and_they_are_still_checked():
    rule = FusionRule((Gain, Shift), None, lambda ops: Affine())
    pipeline = compile_pipeline([Gain(gain=2.0), Shift(shift=5.0)], [rule])
    assert [type(stage.op) for stage, _ in pipeline._calls({"gain": 4.0})] == [Affine]
    assert_array_equal(pipeline(X, gain=4.0), 4 * X + 5)
    with pytest.raises(pf.ArgumentError, match="gain must be"):
        pipeline(X, gain=-1.0)


def test_an_array_that_a_rule_computed_with_may_be_written():
    gain = np.full(3, 2.0)
    rule = FusionRule((Gain, Gain), None, product)
    pipeline = compile_pipeline([Gain(gain=gain), Gain(gain=3.0)], [rule])
    assert_array_equal(pipeline(X), 6 * X)
    gain[1] = 5
    assert_array_equal(pipeline(X), [6, 15, 6] * X)


def test_operators_that_share_a_parameters_name_keep_their_values():
    Lift = operator("y[i,j] = x[i,j] + top_k", "top_k", input_type=LOGITS)
    pipe = LogitsPipe([Lift(top_k=7), TopK(2), TopK(1), Sample()])
    assert [p.default for p in pipe.compiled_ops[0].arguments.values()][:3] == [7, 2, 1]


def test_a_subclass_with_a_kernel_of_its_own_is_not_taken_for_its_base():
    class Repeat(Temperature):
        def lower(self, *variant):
            return pf.make_kernel("{[i,j,r]: 0<=i<n and 0<=j<m and 0<=r<2}", "y[i,2*j+r] = x[i,j]")

    assert [op.name for op in LogitsPipe([Repeat(1.0), Softmax()]).compiled_ops] == [
        "Repeat",
        "Softmax",
    ]


@pytest.mark.parametrize("last", ["0", "x[i,ids[i,t]]/2"])
def test_an_axis_that_data_and_a_loop_index_is_as_long_as_the_loop(last):
    Ban = operator(
        f"y[i,j] = x[i,j]\ny[i,ids[i,t]] = {last}",
        "ids",
        domain="{[i,j,t]: 0<=i<n and 0<=j<m and 0<=t<k}",
    )
    expected = X + 1
    expected[[0, 1], [0, 2]] *= 0 if last == "0" else 0.5
    pipeline = Pipeline([Shift(shift=1.0), Ban()])
    assert_array_equal(pipeline(X, ids=[[0], [2]]), expected)
    with pytest.raises(pf.ArgumentError, match="out of bounds"):
        pipeline(X, ids=[[0], [3]])


def test_the_advice_for_a_size_that_nothing_gives_can_be_followed():
    text, rows = "y[i,ids[j]] = x[i,j]", X[:, :2]
    with pytest.raises(pf.ArgumentError, match="'y_shape1'. List each in its operator's"):
        Pipeline([operator(text, "ids")()])(rows, ids=[2, 0])
    found = Pipeline([operator(text, "ids", "y_shape1")()])(rows, ids=[2, 0], y_shape1=3)
    assert_array_equal(found, [[1, 0, 0], [4, 0, 3]])


@pytest.mark.parametrize(
    ("first", "x", "between"),
    [
        ("0.3 if x[i,j] > 4 else 0.1", np.float32([[3, 7]]), np.float64([[0.1, 0.3]])),
        ("100 if x[i,j] > 4 else 7", np.uint8([[3, 200]]), np.int64([[7, 100]])),
        ("x[i,j]*x[i,j]", np.float16([[0.25, 512]]), np.float16([[0.0625, np.inf]])),
    ],
)
def test_a_result_that_is_passed_on_has_the_type_of_an_array(first, x, between):
    ops = [operator(f"y[i,j] = {first}")(), operator("y[i,j] = x[i,j]*w[j]", "w")()]
    w = 1 / x[0] if x.dtype.kind == "f" else x[0]
    assert_array_equal(Pipeline(ops)(x, w=w), between * w, strict=True)
