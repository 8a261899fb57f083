"""Compiling and calling a `LogitsPipe`, well and badly."""

import pickle

import numpy as np
import pyopencl.array
import pytest

import polyfuse as pf
from polyfuse.logits import (
    INDICES,
    LOGITS,
    PROBS,
    FunctionOperator,
    LogitsPipe,
    MinP,
    Sample,
    Softmax,
    Temperature,
    TopK,
    TopP,
)
from polyfuse.pipeline import CompileError, Operator, compile_pipeline
from polyfuse.runtime.devices import get_device
from tests.logits.cases import PIPELINES, WORST_MISFIT, misfit, per_row, random_rows
from tests.logits.exact import exact_row

ROWS = "{[i,j]: 0<=i<n and 0<=j<m}"


class Bias(Operator):
    input_type, parameters = LOGITS, ["bias"]

    def lower(self):
        return pf.make_kernel(ROWS, "y[i,j] = x[i,j] + bias[i,j]")

    def exact(self, row, bias, **others):
        return row + bias


class SoftCap(Operator):
    input_type, parameters = LOGITS, ["cap"]

    def lower(self):
        text = "<> t = x[r,c]/cap \n y[r,c] = cap*tanh(t)"
        return pf.make_kernel("{[r,c]: 0<=r<m and 0<=c<n}", text)

    def exact(self, row, cap, **others):
        return cap * np.tanh(row / cap)


class Relabel(Operator):
    input_type = INDICES

    def lower(self):
        return pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i] + 1")


@pytest.mark.parametrize(
    ("ops", "fused"),
    [
        ([Temperature(0.5), Softmax()], "FusedSoftmax(Temperature(temperature=0.5), Softmax())"),
        ([Softmax(), TopK(), TopP(), Sample()], "FusedSample(Softmax(), TopK(), TopP(), Sample())"),
        ([MinP(), Sample()], "FusedSample(MinP(), Sample())"),
        ([Softmax(), TopP()], "Softmax(), TopP()"),
        (
            [Temperature(), Temperature(), Sample()],
            "FusedKernels(Temperature(), FusedSample(Temperature(), Sample()))",
        ),
    ],
)
def test_the_default_rules(ops, fused):
    for pipe in (LogitsPipe(ops), compile_pipeline(ops)):
        assert ", ".join(map(repr, pipe.compiled_ops)) == fused
    assert len(LogitsPipe(ops, compile=False).compiled_ops) == len(ops)


def test_each_of_two_fused_filters_of_one_kind_keeps_its_own_value():
    pipe = LogitsPipe([TopK(9), TopK(4), Sample(seed=0)], PROBS)
    assert list(pipe._calls({})[0][1].values()) == [9, 4, 0]
    assert list(pipe._calls({"top_k": 2})[0][1].values()) == [2, 2, 0]


def test_a_subclass_with_its_own_kernel_is_not_taken_for_its_base():
    class Odd(TopK):
        def lower(self, *variant):
            return pf.make_kernel(ROWS, "y[i,j] = x[i,j] if j % 2 else -INFINITY")

    assert len(LogitsPipe([Odd(), Sample()], LOGITS).compiled_ops) == 2


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ([], "at least one operator"),
        ([Temperature(), TopP()], r"Operator 1 \(TopP\) expects PROBS, but found LOGITS"),
        ([Softmax(), Softmax()], r"Operator 1 \(Softmax\) expects LOGITS, but found PROBS"),
        ([Softmax(), Sample(), TopK()], "Operator 2 .* expects LOGITS or PROBS, but found INDICES"),
        ([Softmax(), Sample(), Relabel()], r"Operator 2 \(Relabel\) follows Sample"),
        ([Relabel()], "expects INDICES, but a pipeline's input is LOGITS or PROBS"),
        ([TopK(), Sample()], "accepts LOGITS or PROBS. Say which with input_type="),
        (
            [Temperature(), TopK(joint_topk_topp=True), Bias(), Softmax(), TopP()],
            r"Operator 2 \(Bias\) comes between a joint TopK and its TopP",
        ),
    ],
)
def test_pipelines_that_are_refused(make_pipe, ops, message):
    with pytest.raises(CompileError, match=message):
        make_pipe(ops)


def test_a_second_softmax_is_refused_even_if_the_types_allow_it():
    class Log(Operator):
        input_type, output_type = PROBS, LOGITS

    with pytest.raises(CompileError, match="Operator 2 is a second Softmax"):
        LogitsPipe([Softmax(), Log(), Softmax()])


@pytest.mark.parametrize(
    ("kind", "name", "values"),
    [
        (Temperature, "temperature", [-1, np.nan, np.inf, 1e39, np.float16("inf"), "hot", 1j]),
        (TopK, "top_k", [-2, 2.5, True, [1, -2], [1.0, 2.0], np.ones((2, 1), int)]),
        (TopP, "top_p", [0, 1.0001, np.nan, [0.5, 0], [0.5, None]]),
        (MinP, "min_p", [-0.1, 1.1, np.float32([0.5, np.nan])]),
        (Sample, "seed", [-1, 2**64, 0.5, [3, -1], np.random.RandomState(0)]),
        (Sample, "indices", [1, [-1], [0.0], [2**32], [[0]], [True, False]]),
    ],
)
def test_parameters_are_checked_at_construction_and_at_the_call(kind, name, values):
    pipe = LogitsPipe([kind()], LOGITS if kind is Temperature else PROBS)
    for value in values:
        with pytest.raises(pf.ArgumentError, match=name):
            kind(**{name: value})
        with pytest.raises(pf.ArgumentError, match=name):
            pipe(np.ones((2, 3), np.float32), **{name: value})


@pytest.mark.parametrize(
    ("array", "values", "message"),
    [
        (np.ones(3, np.float32), {}, r"\(batch, vocabulary\), not \(3,\)"),
        (np.ones((2, 0), np.float32), {}, "tokens, not 0"),
        (np.ones((2, 3)), {}, "float16 or bfloat16, not float64"),
        (None, {"top_p": None}, "top_p is missing"),
        (None, {"topp": 0.5}, "Did you mean 'top_p'"),
        (None, {"top_p": [0.5, 1.5]}, r"top_p\[1\] must be in \(0, 1\], but it is 1.5"),
        (None, {"top_p": [0.5] * 3}, r"'top_p' has shape \(3,\)"),
        (None, {"indices": [0, 2]}, r"indices\[1\] is 2, but the input has 2 rows"),
        (None, {"seed": 1, "generator": np.random.default_rng()}, "not both"),
    ],
)
def test_calls_that_are_refused(make_pipe, array, values, message):
    array = np.ones((2, 3), np.float32) if array is None else array
    with pytest.raises(pf.ArgumentError, match=message):
        make_pipe([TopP(), Sample()])(array, **{"top_p": [0.5, 0.5], **values})


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("has_draw", [True, False])
def test_a_bad_row_is_named(name, has_draw):
    input_type, ops = PIPELINES[name]
    ops = ops if has_draw or len(ops) == 1 else ops[:-1]
    pipe, good = LogitsPipe(ops, input_type, has_draw), random_rows(input_type, (5, 300))
    faults = [(299, np.nan, "has NaN, at token 299"), (0, np.inf, r"has \+inf, at token 0")]
    if input_type is LOGITS:
        faults += [(..., -np.inf, "has no finite logit")]
    else:
        faults += [(..., 0, "has no positive probability"), (7, -1e-9, "has a negative")]
    for temperature in (0, 1):
        values = per_row(ops, 5, temperature=temperature, top_k=3, top_p=0.5)
        for place, value, message in faults:
            rows = good.copy()
            rows[3, place] = value
            with pytest.raises(pf.ArgumentError, match=f"Row 3 {message}"):
                pipe(rows, **values)


def test_a_plain_pipeline_of_these_operators_refuses_bad_rows_too():
    with pytest.raises(pf.ArgumentError, match="refuses row 1"):
        compile_pipeline([Sample()], input_type=LOGITS)(np.float32([[0, 1], [np.nan, 1]]))


def test_an_empty_batch(make_pipe):
    input_type, ops = PIPELINES["in sequence"]
    ids = make_pipe(ops, input_type)(np.ones((0, 9), np.float32), **per_row(ops, 0))
    assert ids.shape == (0,) and ids.dtype == np.int32


def test_seeds_and_generators():
    pipe, rows = LogitsPipe([Sample()], LOGITS), np.zeros((40, 100), np.float32)
    assert (pipe(rows, seed=7) == LogitsPipe([Sample(seed=7)], LOGITS)(rows)).all()
    assert (pipe(rows, seed=7) == pickle.loads(pickle.dumps(pipe))(rows, seed=np.int8(7))).all()
    ours, theirs = np.random.default_rng(3), np.random.default_rng(3)
    first = pipe(rows, seed=ours)
    assert (first == pipe(rows, generator=theirs)).all()
    others = [pipe(rows, seed=seed) for seed in (ours, 7, 7 + 2**32, 2**64 - 1, None, None)]
    assert len({ids.tobytes() for ids in [first, *others]}) == 7


def test_device_arrays_give_device_arrays():
    pipe, rows = LogitsPipe([Sample()], LOGITS), random_rows(LOGITS, (4, 50))
    on_device = pyopencl.array.to_device(get_device("cpu").queue, rows)
    assert (pipe(on_device, seed=2).get() == pipe(rows, seed=2)).all()
    on_device[2] = np.nan
    with pytest.raises(pf.ArgumentError, match="Row 2 has NaN"):
        pipe(on_device)


def test_a_users_operators_run_inside_the_draw():
    ops = [Bias(), Temperature(0.5), SoftCap(cap=3.0), Sample()]
    pipe, rows = LogitsPipe(ops), np.float16(random_rows(LOGITS, (2, 200)))
    bias = random_rows(LOGITS, 200, seed=1)
    call = {"bias": bias, "indices": np.ones(10_000, int), "seed": 0}
    assert misfit(pipe(rows, **call), exact_row(ops, rows[1], bias=bias)) < WORST_MISFIT
    (stage,) = pipe._fusions.first.stages
    (kernel,) = stage._kernels.values()
    assert max(len(array.shape) for array in kernel.nest.temporaries.values()) == 1
    with pytest.raises(pf.ArgumentError, match="Row 1 is valid as given, but an operator"):
        pipe(rows, **call | {"bias": bias * np.nan})


def test_a_top_k_of_0_or_minus_1_is_no_limit():
    pipe, rows = LogitsPipe([TopK()], LOGITS), random_rows(LOGITS, (3, 20))
    kept = np.isfinite(pipe(rows, top_k=np.int8([0, 2, -1]))).sum(1)
    assert kept.tolist() == [20, 2, 20]
    assert np.isfinite(LogitsPipe([TopK(-1)], LOGITS)(rows, top_k=[0, 0, 0])).all()


@pytest.mark.parametrize("compile", [True, False])
def test_with_statuses_a_bad_row_leaves_the_others_alone(compile):
    pipe = LogitsPipe([Softmax(), Sample(deterministic=True)], compile=compile)
    rows = random_rows(LOGITS, (3, 20))
    expected, rows[1, 4] = pipe(rows, seed=5), np.nan
    ids, status = pipe(rows, seed=5, return_status=True)
    assert ids.tolist() == [expected[0], -1, expected[2]] and status.tolist() == [0, -1, 0]
    status = LogitsPipe([Softmax()])(rows, indices=[1, 2, 1], return_status=True)[1]
    assert status.tolist() == [-1, 0, -1]


def test_an_operator_from_a_function():
    def banned(x, mask, floor=-np.inf):
        x += np.where(mask, floor, 0)
        return x - x.max(-1, keepdims=True)

    pipe = LogitsPipe([FunctionOperator(banned, LOGITS), Sample()])
    rows = np.zeros((4, 9), np.float32)
    assert pipe(rows, mask=np.arange(9) != 7).tolist() == [7] * 4 and not rows.any()
    assert "0. banned(): LOGITS -> LOGITS" in pipe.explain()
    with pytest.raises(pf.ArgumentError, match="mask is missing"):
        pipe(rows)
    with pytest.raises(CompileError, match="an array, and then parameters by name"):
        FunctionOperator(lambda *arrays: 0, LOGITS)


def test_tensors_and_pytorchs_generator():
    torch = pytest.importorskip("torch")
    pipe, rows = LogitsPipe([Sample()], LOGITS), torch.zeros(40, 100, requires_grad=True)
    ours, theirs = torch.Generator().manual_seed(3), torch.Generator().manual_seed(3)
    ids, status = pipe(rows, generator=ours, return_status=True)
    assert ids.dtype == status.dtype == torch.int32
    assert torch.equal(ids, pipe(rows, seed=theirs))
    assert not torch.equal(ids, pipe(rows, generator=ours))
    step = pf.jit(lambda x: pipe(2 * x, seed=1))
    assert torch.equal(step(rows), pipe(rows, seed=1)) and len(step.kernels) == 2
    with pytest.raises(pf.ArgumentError, match="computes no gradients"):
        LogitsPipe([Softmax()])(rows).sum().backward()
