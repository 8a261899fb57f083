"""Segments draw the numbers that NumPy would, and leave its generators where it would."""

import numpy as np
import pytest
from numpy.random import rand

import polyfuse as pf
from tests.tracing.agreement import assert_same


def modern(rng, n, scale):
    found = np.empty((n, 4))
    for i in range(n):
        rng.random()
        found[i] = rng.normal(1, scale), rng.uniform(-1, i), rng.exponential(2), rng.integers(7)
    wide = rng.integers(-(2**63), 2**63 - 1, size=(2, n))
    p = np.arange(1, 5) / 10
    chosen = rng.choice(9), rng.choice(p, 3), rng.choice(4, p=p), rng.choice(p, (2, n), p=p)
    chosen += rng.choice(p, ()), rng.integers(2**63), rng.integers(-(2**63), 2**63)
    return *chosen, found, wide, rng.standard_normal(n), rng.integers(3, 4), rng.random()


def legacy(n, scale):
    total = 0.0
    for i in range(n):
        if np.random.random() < 0.7:
            total += np.random.normal(i, scale=scale)
    others = np.random.randint(5), np.random.uniform(2, 1), np.random.exponential()
    others += np.random.choice(9), np.random.choice(2, p=[0.5, 0.5]), np.random.choice([4, 5], 3)
    return total, rand(2, n), np.random.randn(n), np.random.randint(-3, 2**40, n), *others


@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.MT19937])
def test_a_generator_has_its_own_stream(kind):
    jitted = pf.jit(modern, strict=True)
    ours, theirs = (np.random.Generator(kind(5)) for _ in range(2))
    for n in (31, 0, 4):
        assert_same(jitted(ours, n, 2.0), modern(theirs, n, 2.0), 1)
    for function, rng in ((jitted, ours), (modern, theirs)):
        with pytest.raises(ValueError, match="scale < 0"):
            function(rng, 3, -1.0)
    assert ours.integers(1000, size=9).tolist() == theirs.integers(1000, size=9).tolist()


def test_the_global_generator_keeps_its_spare_normal_number():
    def run(function):
        np.random.seed(3)
        return [(np.random.randn(), function(n, 0.5)) for n in (20, 21, 0, 1, 2)], np.random.randn()

    assert_same(run(pf.jit(legacy, strict=True)), run(legacy), 4)


def test_other_distributions_are_left_to_python_in_order():
    def function(rng, x):
        for i in range(len(x)):
            x[i] = rng.random()
        k = rng.poisson(9) + rng.integers(9, dtype=np.int8)
        k += rng.integers(np.uint64(2**63)) % 2
        for i in range(len(x)):
            x[i] += k * rng.random()
        return x

    calls = ((np.random.default_rng(1), np.zeros(99)) for _ in range(2))
    assert_same((jitted := pf.jit(function))(*next(calls)), function(*next(calls)))
    assert "numpy.random's poisson" in pf.explain(jitted)
