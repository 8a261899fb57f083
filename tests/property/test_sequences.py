from collections import Counter

import numpy as np
import pytest

import polyfuse as pf
import polyfuse.transform.core
from polyfuse.analysis.interpreter import interpret
from polyfuse.analysis.violations import Violation
from tests.property.sequences import run_sequence

BATCH = 50


@pytest.mark.parametrize("first", range(0, 2 * BATCH, BATCH))
def test_verdicts_and_results_agree_with_brute_force(first):
    tally = Counter()
    for seed in range(first, first + BATCH):
        script = run_sequence(seed, tally, compiled=seed % 10 == 0)
        assert script is None, f"seed {seed}\n{script}"
    verdicts = Counter(verdict for _, verdict in tally.elements())
    assert not verdicts["past the limit on effort"]
    assert verdicts["accepted"] >= BATCH
    assert verdicts["refused"] >= BATCH // 4


@pytest.mark.parametrize(
    "seed",
    [3012, 4157, 4532, 4553, 5028],
    ids=["many cases", "isl fails to coalesce", "skewed chunks", "unused", "unused and unset"],
)
def test_a_hard_sequence(seed):
    tally = Counter()
    assert run_sequence(seed, tally) is None
    assert not any(verdict == "past the limit on effort" for _, verdict in tally)


def test_a_reduction_that_two_steps_have_masked_may_be_shifted():
    kernel = pf.make_kernel(
        ["{[i]: 0<=i<n}", "{[r]: 0<=r<=i}", "{[j]: 0<=j<n}"],
        "for i\n a[i] = sum(r, x[i,r]) {id=total}\n for j\n b[i,j] = x[i,j]\n end\n end",
    )
    merged = pf.rename_iname(kernel, "r", "j", existing_ok=True)
    shifted, x = pf.shift(merged, "j", 2, within="id:total"), np.arange(9).reshape(3, 3)
    assert interpret(shifted, x=x)["a"].tolist() == [0, 7, 21]


def accept_all(*nests):
    pass


def refuse_all(*nests):
    raise Violation("No.")


@pytest.mark.parametrize(
    ("check", "complaint"),
    [(accept_all, "accepted an illegal step"), (refuse_all, "refused a legal step")],
)
def test_a_broken_checker_is_noticed(monkeypatch, check, complaint):
    monkeypatch.setattr(polyfuse.transform.core, "check", check)
    assert any(complaint in (run_sequence(seed, Counter()) or "") for seed in range(10))
