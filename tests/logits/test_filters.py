"""Pipelines that end in logits or probabilities, and the sets that each filter keeps."""

import numpy as np
import pytest

from polyfuse.logits import (
    LOGITS,
    PROBS,
    LogitsPipe,
    MinP,
    Softmax,
    Temperature,
    TopK,
    TopP,
)
from tests.logits.cases import PIPELINES, per_row, random_rows
from tests.logits.exact import exact

TINY = np.finfo(np.float32).smallest_subnormal
HUGE = np.finfo(np.float32).max


def run(op, input_type, rows, **values):
    rows = np.atleast_2d(np.float32(rows))
    own = per_row([op], len(rows), **values)
    result = LogitsPipe([op], input_type)(rows, **own)
    assert result.dtype == np.float32
    return result, exact([op], rows, input_type, **own)


def assert_agree(result, expected):
    assert ((result == 0) == (np.float32(expected) == 0)).all()
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=TINY)


@pytest.mark.parametrize("vocabulary", [1, 2, 7, 127, 128, 129, 1000, 5003])
@pytest.mark.parametrize(
    ("op", "input_type", "values"),
    [
        (Temperature(), LOGITS, {"temperature": [0, 0.5, 1, 7]}),
        (Softmax(), LOGITS, {}),
        (TopK(), LOGITS, {"top_k": [1, 7, 128, 900]}),
        (TopK(), PROBS, {"top_k": [1, 7, 128, 900]}),
        (TopP(), PROBS, {"top_p": [1e-9, 0.31, 0.9, 1]}),
        (MinP(), PROBS, {"min_p": [0, 0.01, 0.3, 1]}),
    ],
    ids=str,
)
def test_each_operator_agrees_with_sorting(op, input_type, values, vocabulary):
    assert_agree(*run(op, input_type, random_rows(input_type, (4, vocabulary)), **values))


@pytest.mark.parametrize(
    "row",
    [
        np.zeros(300),
        np.arange(300) % 3,
        np.arange(300) * TINY,
        np.where(np.arange(300) % 100, -np.inf, 1.0),
        np.where(np.arange(300) % 9, -1e9, np.arange(300)),
        np.tile([-HUGE, HUGE, -0.0, 0.0, TINY, -TINY], 50),
        2.0 ** np.arange(-149, 128),
        -(2.0 ** np.arange(-149, 128)),
    ],
)
def test_top_k_of_awkward_logits_at_every_k(row):
    ks = np.arange(1, len(row) + 2)
    result, expected = run(TopK(), LOGITS, np.tile(row, (len(ks), 1)), top_k=ks)
    assert (result == expected).all()


@pytest.mark.parametrize("scale", [1 / 16, float(TINY), 2.0**125])
@pytest.mark.parametrize(
    ("op", "values", "kept"),
    [
        (TopP(), {"top_p": [6 / 16, 0.376, 15 / 16, 0.938, 1]}, [1, 4, 4, 5, 5]),
        (MinP(), {"min_p": [1, 0.51, 0.5, 0.2, 0.16]}, [1, 1, 4, 4, 5]),
    ],
)
def test_edges_and_ties_at_any_scale(op, values, kept, scale):
    result, expected = run(op, PROBS, np.tile([3, 0, 6, 1, 3, 3], (5, 1)) * scale, **values)
    assert np.count_nonzero(result, axis=1).tolist() == kept
    assert_agree(result, expected)


def test_top_p_of_one_keeps_a_tail_that_is_lost_in_the_sum():
    result, _ = run(TopP(), PROBS, [1, 1e-30, TINY, 0], top_p=1)
    assert (result[0] > 0).tolist() == [True, True, True, False]


@pytest.mark.parametrize("temperature", [0, 1e-44, 1e-38, 0.7, HUGE])
def test_extreme_temperatures_give_the_softmax_of_the_quotient(make_pipe, temperature):
    ops, rows = [Temperature(), Softmax()], np.float32([[90, 100, -np.inf, 100], [-7, -9, -6, -8]])
    values = per_row(ops, 2, temperature=temperature)
    assert_agree(make_pipe(ops)(rows, **values), exact(ops, rows, **values))


@pytest.mark.parametrize("name", PIPELINES)
def test_draws_from_awkward_rows_are_never_filtered_tokens(make_pipe, name):
    input_type, ops = PIPELINES[name]
    pipe, rng = make_pipe(ops, input_type), np.random.default_rng(5)
    logits = [-np.inf, -HUGE, -200, -1, -0.5, 0, 1, 50, HUGE]
    pool = logits if input_type is LOGITS else [0, TINY, 3 * TINY, 1e-30, 0.11, 1, HUGE]
    for vocabulary in (1, 3, 130, 700):
        rows = np.full((200, vocabulary), pool[0], np.float32)
        for row in rows:
            places = rng.choice(vocabulary, rng.choice([1, 2, vocabulary]))
            row[places] = rng.choice(rng.choice(pool[1:], 3), len(places))
        values = per_row(
            ops,
            len(rows),
            temperature=rng.choice([0, 0.5, 1], len(rows)),
            top_k=rng.choice([1, 2, 50, 10**6], len(rows)),
            top_p=rng.choice([1e-50, 0.4321, 1], len(rows)),
            min_p=rng.choice([0, 0.3], len(rows)),
        )
        ids = pipe(rows, seed=vocabulary, **values)
        assert (exact(ops, rows, input_type, **values)[np.arange(len(rows)), ids] > 0).all()


@pytest.mark.parametrize("name", ["min-p", "in sequence", "joint"])
def test_a_temperature_of_zero_takes_the_first_largest_logit(make_pipe, name):
    ops, rows = PIPELINES[name][1], np.round(random_rows(LOGITS, (50, 700), spread=0.6))
    ids = make_pipe(ops)(rows, seed=0, **per_row(ops, 50, temperature=0, top_k=3, top_p=0.5))
    assert (ids == rows.argmax(1)).all()


def test_joint_filters_differ_from_filters_in_sequence():
    rows, values = np.float32([[0.4, 0.3, 0.2, 0.1]]), {"top_k": [2], "top_p": [0.5]}
    in_sequence = LogitsPipe([TopK(), TopP()], PROBS)(rows, **values)
    joint = LogitsPipe([TopK(joint_topk_topp=True), TopP()], PROBS)(rows, **values)
    np.testing.assert_allclose([*in_sequence, *joint], [[1, 0, 0, 0], [4 / 7, 3 / 7, 0, 0]], 1e-6)


def test_indices_choose_the_rows_of_a_result_that_is_not_drawn():
    rows = random_rows(LOGITS, (3, 10))
    rows[1] = np.nan
    result = LogitsPipe([Softmax()])(rows, indices=[2, 0, 2])
    assert_agree(result, exact([Softmax()], rows[[2, 0, 2]]))
