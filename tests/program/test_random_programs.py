"""Random programs, over two contexts and two layouts, against NumPy call by call."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import polyfuse as pf
from tests.program.kernels import DOUBLE, MATRIX, TILES

ADD_TRANSPOSE = pf.make_kernel(
    "{[i,j]: 0<=i,j<n}", "y[i,j] = y[i,j] + x[j,i]", name="add_transpose"
)
LOWER = pf.make_kernel(MATRIX, "if j <= i\n y[i,j] = x[i,j]\n end", name="lower")
MEANINGS = {
    DOUBLE: lambda x, y: 2 * x,
    ADD_TRANSPOSE: lambda x, y: y + x.T,
    LOWER: lambda x, y: np.tril(x) + np.triu(y, 1),
}


@pytest.mark.parametrize("seed", range(40))
def test_random_program(seed, resolver, elsewhere):
    resolver("cpu", lambda *_: TILES)
    resolver(elsewhere, lambda *_: None)
    choice, numbers = random.Random(seed), np.random.default_rng(seed)
    start = {name: numbers.integers(-9, 9, (5, 5)).astype("f") for name in "ab"}
    known, calls = dict(start), []
    for _ in range(choice.randint(1, 7)):
        kernel = choice.choice(list(MEANINGS))
        x, y = (
            choice.choice(list(known)),
            choice.choice(list(known) if kernel is ADD_TRANSPOSE else "bcd"),
        )
        calls.append(pf.Call(kernel, x=x, y=y, device=choice.choice([None, elsewhere])))
        known[y] = MEANINGS[kernel](known[x], known.get(y, np.zeros((5, 5), "f")))
    used = sorted({name for call in calls for name in call.arguments.values()})
    written = {call.arguments["y"] for call in calls}
    outputs = [
        name for name in used if name in written and (name in start or choice.random() < 0.6)
    ]
    roles = {name: "left" for name in used if choice.random() < 0.4}
    program = pf.Program(calls, outputs=outputs or [y], roles=roles)
    arguments = {
        name: start[name].copy() if name in written or seed % 2 else pf.constant(start[name])
        for name in start.keys() & used
    }
    results = program(**arguments)
    for name, result in zip(program.outputs, results if len(program.outputs) > 1 else [results]):
        assert_array_equal(result, known[name], f"{name} of\n{program.plan(**arguments)}")
