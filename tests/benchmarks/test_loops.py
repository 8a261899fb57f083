"""Each loop problem, scheduled automatically, against an independent reference."""

from copy import deepcopy

import numpy as np
import pytest

import polyfuse as pf
from benchmarks.comparison import is_installed
from benchmarks.loops import peers
from benchmarks.loops.catalogue import POLYBENCH, PROBLEMS
from tests.benchmarks import references


def ragged_sizes(problem, first):
    """They fall, so that a matrix has more rows than columns."""
    spatial = [name for name in problem.sizes if name != "steps"]
    if max(shape.count(",") for shape in problem.shapes.values()) > 1:
        first = min(first, 19)
    sizes = {name: max(first - 2 * place, 1) for place, name in enumerate(spatial)}
    return {name: sizes.get(name, 1 + first // 6) for name in problem.sizes}


def require_right(name, run, first):
    arguments = PROBLEMS[name].arguments(ragged_sizes(PROBLEMS[name], first))
    expected = references.of(name)(**deepcopy(arguments))
    run(arguments)
    for array, values in expected.items():
        np.testing.assert_allclose(arguments[array], values, 1e-9, 1e-11, err_msg=array)


def test_polybench_is_complete():
    assert len(POLYBENCH) == 30


@pytest.mark.parametrize("name", PROBLEMS)
def test_under_jit(name):
    function = pf.jit(PROBLEMS[name].kernel())
    for first in (7, 71):
        require_right(name, lambda arguments: function(**arguments), first)


@pytest.mark.skipif(not is_installed("gcc"), reason="gcc is not installed")
@pytest.mark.parametrize("name", ["correlation", "durbin", "nussinov", "viterbi"])
def test_the_c_peer_computes_the_same(name):
    require_right(name, lambda arguments: peers.with_c("gcc", PROBLEMS[name], arguments)(), 13)
