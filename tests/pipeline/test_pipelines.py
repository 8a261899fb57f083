"""Lowering, fusing and running operators."""

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.pipeline import CompileError, Operator, Parameter, compile_pipeline

ROWS = "{[i,j]: 0<=i<n and 0<=j<m}"


def operator(*texts, parameters=(), domain=ROWS):
    def lower(self):
        return [pf.make_kernel(domain, text) for text in texts]

    return type("Op", (Operator,), {"input_type": "rows", "parameters": parameters, "lower": lower})


GAIN = Parameter("gain", default=2, valid=lambda gain: gain > 0, expected="positive")
Scale = operator("y[i,j] = gain[i,j]*x[i,j]", parameters=[GAIN])
Rectify = operator(
    "if x[r,c] > 0 \n y[r,c] = x[r,c] \n else \n y[r,c] = 0 \n end",
    domain="{[r,c]: 0<=r<m and 0<=c<n}",
)
Centre = operator("mean[i] = sum(j, x[i,j])/m", "y[i,j] = x[i,j] - mean[i]")
Total = operator("y[i] = sum(j, x[i,j])")
X = np.random.default_rng(0).standard_normal((3, 20))


def test_elementwise_operators_fuse_with_their_neighbours():
    gains = np.arange(1.0, 21)
    pipeline = compile_pipeline([Scale(gain=gains), Rectify(), Scale(), Total()])
    np.testing.assert_allclose(pipeline(X), 2 * np.maximum(gains * X, 0).sum(1))
    assert len(pipeline.compiled_ops) == 1

    (kernel,) = pipeline.kernels(X, "cpu")
    assert len(kernel.inames) == 2
    assert all(temporary.shape == () for temporary in kernel.nest.temporaries.values())
    assert "__kernel" in pf.generate_code(kernel)


def test_an_operator_of_two_kernels_and_a_calls_value_over_the_operators():
    pipeline = compile_pipeline([Centre(), Scale(gain=5)])
    assert len(pipeline.compiled_ops) == 1
    np.testing.assert_allclose(pipeline(X, gain=3), 3 * (X - X.mean(1, keepdims=True)))


def test_each_kernel_is_typed_for_the_result_of_the_one_before():
    Count = operator("y[i] = sum(j, x[i,j] > 0)")
    Reverse = operator("y[i] = x[n-1-i]", domain="{[i]: 0<=i<n}")
    kernels = compile_pipeline([Count(), Reverse()]).kernels(X, "gpu")
    assert [k.entry.arg_dict["x"].dtype.numpy_dtype for k in kernels] == [np.float64, np.int64]


def test_a_fused_operator_still_needs_the_whole_of_its_input():
    Four = operator("y[i,j] = x[i,j]", domain="{[i,j]: 0<=i<n and 0<=j<4}")
    with pytest.raises(pf.ArgumentError, match="4"):
        compile_pipeline([Scale(), Four()])(X)


def test_an_operator_that_relies_on_zeros_in_its_result_keeps_that_array():
    Positive = operator("if x[i,j] > 0 \n y[i,j] = x[i,j] \n end")
    assert len(compile_pipeline([Positive(), Total()]).compiled_ops) == 2
    assert len(compile_pipeline([Positive(), Scale()]).compiled_ops) == 2


def test_a_negative_status_makes_the_call_raise():
    Guard = operator("status[i] = -2 if x[i,0] < 0 else 0 \n y[i,j] = x[i,j]")
    pipeline = compile_pipeline([Guard()])
    assert (pipeline(abs(X)) == abs(X)).all()
    with pytest.raises(pf.ArgumentError, match="row 1 of its input, with the status -2"):
        pipeline(abs(X) * [[1], [-1], [1]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("z[i,j] = x[i,j]", "must read the array 'x' and write the array 'y'"),
        ("x[i,j] = 0 \n y[i,j] = x[i,j]", "must not write 'x'"),
        ("y[i,j] = x[i,j] + bias[j]", "reads 'bias'. List that in its `parameters`"),
    ],
)
def test_a_kernel_must_keep_to_the_operators_interface(text, message):
    with pytest.raises(CompileError, match=message):
        compile_pipeline([operator(text)()])


def test_a_parameter_of_the_wrong_length_is_named_in_a_fused_kernel():
    with pytest.raises(pf.ArgumentError, match=r"'gain' has shape \(7,\), .* m=20 from 'x'"):
        compile_pipeline([Scale(), Total()])(X, gain=np.ones(7))


def test_names_may_mean_other_things_in_a_neighbour():
    Shift = operator(
        "y[m,n] = x[m,n] + i", parameters=["i"], domain="{[m,n]: 0<=m<j and 0<=n<gain}"
    )
    np.testing.assert_allclose(compile_pipeline([Shift(i=1.0), Scale()])(X), 2 * (X + 1))


def test_parameters_are_checked():
    with pytest.raises(CompileError, match="can't have a parameter 'x'"):
        operator("y[i,j] = x[i,j]", parameters=["x"])()
    with pytest.raises(pf.ArgumentError, match="Did you mean 'gain'"):
        Scale(gian=1)
    with pytest.raises(pf.ArgumentError, match="gain must be positive, but it is -1"):
        Scale(gain=-1)
    with pytest.raises(pf.ArgumentError, match=r"gain\[0, 1\] must be positive, but it is 0"):
        compile_pipeline([Scale()])(X, gain=[[1, 0]])


def test_a_second_pipeline_proves_nothing_again():
    first, second = (
        compile_pipeline([Scale(), Total()])._fusions.first.stages[0] for _ in range(2)
    )
    assert first.kernel(X.shape, {"gain": 2}) is second.kernel(X.shape, {"gain": 3})


@pytest.mark.parametrize("value", [300, np.int64(-129), np.array([1, 128])])
def test_an_integer_parameter_must_fit_its_dtype(value):
    with pytest.raises(pf.ArgumentError, match="gain must fit in int8"):
        Parameter("gain", dtype=np.int8).argument(value)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Parameter(3), "a name or a Parameter"),
        (lambda: Parameter("gain", dtype="flot"), "not a dtype"),
        (lambda: Parameter("gain", valid=3), "takes a function"),
        (lambda: compile_pipeline([Total()], None, [lambda ops: np.False_]), "refuses"),
        (lambda: compile_pipeline([Total()._with(variant=lambda *_: 3)])(X), "return a tuple"),
    ],
)
def test_mistakes_in_declarations_are_named(make, message):
    with pytest.raises(CompileError, match=message):
        make()
