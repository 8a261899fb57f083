"""A pipeline that a jitted function calls."""

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.logits import LOGITS, FunctionOperator, LogitsPipe, Sample, Temperature, TopK
from polyfuse.pipeline import Operator, Pipeline
from tests.tracing.agreement import check, values

PIPE, DRAW = LogitsPipe([Temperature(), TopK(), Sample()]), LogitsPipe([Sample()], LOGITS)
X = values((6, 50))


def test_numbers_and_arrays_stay_arguments_and_are_checked(launcher):
    def step(x, temperature, k, seed):
        ids = PIPE(2 * x, temperature=temperature, top_k=k, seed=seed)
        ids -= 100
        return ids

    k = np.array([0, 1, 2, 3, -1, 2**40])
    jitted = check(step, X, 0.5, k, 1)
    for seed in range(2, 6):
        assert (jitted(X, seed / 2, k, seed) == step(X, seed / 2, k, seed)).all()
    assert jitted.cache_info() == (4, 1)
    with pytest.raises(pf.ArgumentError, match="temperature must be finite and at least 0"):
        jitted(X, -1.0, k, 1)
    with pytest.raises(pf.ArgumentError, match=r"top_k\[4\] must be a count"):
        jitted(X, 1.0, 2 * k, 1)
    with pytest.raises(pf.ArgumentError, match="Row 2 has NaN, at token 0"):
        jitted(np.where(np.arange(6)[:, None] == 2, np.nan, X), 1.0, k, 1)


def test_each_call_draws_anew():
    unseeded = pf.jit(lambda x: DRAW(x))
    seeded = pf.jit(lambda x, rng: DRAW(x, generator=rng))
    held = LogitsPipe([Sample(seed=np.random.default_rng(0))], LOGITS)
    holding = pf.jit(lambda x: held(x))
    ours, theirs = np.random.default_rng(0), np.random.default_rng(0)
    for expected in [DRAW(X, seed=theirs) for _ in range(4)]:
        assert seeded(X, ours).tolist() == holding(X).tolist() == expected.tolist()
    assert len({unseeded(X).tobytes() for _ in range(4)}) == 4
    assert unseeded.kernels and seeded.kernels and holding.kernels


def test_statuses_and_an_input_that_is_written_afterwards():
    def step(x):
        result = DRAW(x[1:], seed=3, return_status=True)
        x[...] = 0
        return result

    rows = X.copy()
    rows[2] = -np.inf
    check(step, rows)


def test_a_function_operator_is_traced_with_what_it_reaches():
    favourite = [3]

    def prefer(x):
        return x + 1000 * (np.arange(50) == favourite[0])

    pipe = LogitsPipe([FunctionOperator(prefer, LOGITS), Sample()])
    jitted = pf.jit(lambda x: pipe(x))
    for favourite[0] in (3, 3, 3, 8):
        assert jitted(X).tolist() == favourite * 6 and len(jitted.kernels) == 2


def test_a_users_indices_from_data_are_checked():
    class Pick(Operator):
        input_type, parameters = "table", ["at"]

        def lower(self):
            return pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[at[i]]")

    pipe = Pipeline([Pick()])
    jitted = check(lambda x, at: pipe(x, at=at), X[0], np.array([4, 49]))
    with pytest.raises(pf.ArgumentError, match="out of bounds"):
        jitted(X[0], np.array([4, 50]))
