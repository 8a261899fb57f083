"""Each loop problem, scheduled automatically, against an independent reference."""

from copy import deepcopy

import numpy as np
import pytest

import polyfuse as pf
from benchmarks.comparison import is_installed
from benchmarks.loops import peers
from benchmarks.loops.catalogue import POLYBENCH, PROBLEMS
from benchmarks.loops.parallel import PARALLEL_LOOPS
from benchmarks.loops.sources import python_source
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
def test_the_c_peer_computes_the_same(name, tmp_path):
    peer = "parallel gcc" if PARALLEL_LOOPS[name] else "gcc"
    require_right(name, lambda given: peers.prepared(peer, PROBLEMS[name], given, tmp_path)(), 13)


@pytest.mark.parametrize("name", [name for name in PROBLEMS if PARALLEL_LOOPS[name]])
def test_the_loops_marked_as_parallel_may_run_backwards(name):
    problem, parallel = PROBLEMS[name], PARALLEL_LOOPS[name].split()

    def run(arguments):
        source = python_source(problem, {n: arguments[n] for n in problem.sizes}, parallel)
        assert source.count("prange") == len(parallel)
        names = {"prange": lambda *bounds: reversed(range(*bounds))}
        exec(source, names)
        names["loops"](*(arguments[n] for n in (*problem.shapes, *problem.scalars)))

    require_right(name, run, 9 if len(problem.sizes) > 1 else 6)
