"""Seeded goodness-of-fit tests against the exact float64 distribution."""

import numpy as np
import pytest

from polyfuse.logits import LOGITS, LogitsPipe, Sample, Softmax, Temperature, TopP
from tests.logits.cases import PIPELINES, WORST_MISFIT, misfit, per_row, random_rows
from tests.logits.exact import exact_row

SETTINGS = [
    {"temperature": 0.8, "top_k": 40, "top_p": 0.7, "min_p": 0.02},
    {"temperature": 2.5, "top_k": 5, "top_p": 0.05, "min_p": 0.5},
    {"temperature": 1.3},
]


def draw(pipe, row, count, seed=1, **values):
    return pipe(np.tile(row, (count, 1)), seed=seed, **per_row(pipe.ops, count, **values))


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("values", SETTINGS)
@pytest.mark.parametrize("has_ties", [False, True])
def test_draws_fit_the_exact_distribution(make_pipe, name, values, has_ties):
    input_type, ops = PIPELINES[name]
    row = random_rows(input_type, 301)
    if has_ties:
        row = np.float32(np.round(row) if input_type is LOGITS else 2 ** np.round(np.log2(row)))
    own = {name: value[0] for name, value in per_row(ops, 1, **values).items()}
    ids = draw(make_pipe(ops, input_type), row, 12_000, **values)
    assert ids.dtype == np.int32
    assert misfit(ids, exact_row(ops, row, input_type, **own)) < WORST_MISFIT


@pytest.mark.parametrize(
    ("name", "change"),
    [("in sequence", {"temperature": 0.9}), ("in sequence", {"top_p": 0.75}), ("joint", {})],
)
def test_the_statistic_tells_near_distributions_apart(name, change):
    ops, row = PIPELINES["in sequence"][1], random_rows(LOGITS, 301)
    values = {"temperature": 0.8, "top_k": 40, "top_p": 0.7}
    ids = draw(LogitsPipe(ops), row, 12_000, **values)
    assert misfit(ids, exact_row(PIPELINES[name][1], row, **values | change)) > WORST_MISFIT


def test_one_row_fits_across_seeds_and_neighbouring_rows_are_independent():
    pipe, row = LogitsPipe([Sample()], LOGITS), random_rows(LOGITS, 6, spread=0.5)
    probs = exact_row(pipe.ops, row)
    pairs = np.array([draw(pipe, row, 2, seed) for seed in range(3000)])
    assert misfit(pairs @ [6, 1], np.outer(probs, probs).ravel()) < WORST_MISFIT
    assert (
        misfit(pairs[:-1:2, 0] * 6 + pairs[1::2, 0], np.outer(probs, probs).ravel()) < WORST_MISFIT
    )


def test_strided_float16_rows_of_a_long_vocabulary_with_indices_and_a_seed_for_each_id():
    ops = [Temperature(0.7), Softmax(), TopP(0.9), Sample()]
    pipe, logits = LogitsPipe(ops), np.float16(random_rows(LOGITS, (3, 280_002), spread=3))[:, ::-2]
    logits[1] = np.nan
    indices, seeds = np.arange(1000) % 2 * 2, np.arange(1000)
    ids = pipe(logits, indices=indices, seed=seeds)
    for row in (0, 2):
        assert misfit(ids[indices == row], exact_row(ops, logits[row])) < WORST_MISFIT
    moved = slice(20, 0, -1)
    assert (pipe(logits, indices=indices[moved], seed=seeds[moved]) == ids[moved]).all()
