"""The polyhedral rule: the structure that it finds, and results over several ragged tiles."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import polyfuse as pf
from benchmarks.loops.catalogue import PROBLEMS
from benchmarks.loops.problem import Problem, dominant
from polyfuse.analysis.interpreter import interpret
from polyfuse.analysis.sizes import evaluate
from polyfuse.codegen.interface import HostLoop, Signature
from polyfuse.ir import limits
from polyfuse.runtime.variants import schedule_and_generate
from polyfuse.schedule import LoopNest
from polyfuse.schedule.polyhedral import Polyhedral, outer_loops, with_parallel_loops

SMALL_TILES = Polyhedral(product_tile=8, steps=4, height=4, width=16)
GRID = "{[i,j]: 1<=i<m and 1<=j<n}"


def letters(x):
    return np.floor(3 * x)


OTHERS = [
    Problem(
        "subsequence",
        {"m": 37, "n": 90},
        "d[m,n] a[m] b[n]",
        GRID,
        """
        for i, j
            if a[i] == b[j]
                d[i,j] = d[i-1,j-1] + 1
            else
                d[i,j] = max(d[i-1,j], d[i,j-1])
            end
        end
        """,
        shaped={"a": letters, "b": letters},
    ),
    Problem(
        "elimination",
        {"n": 27},
        "a[n,n]",
        "{[k,i,j]: 0<=k<n and k<i<n and k<j<n}",
        """
        for k, i
            a[i,k] = a[i,k] / a[k,k]
            for j
                a[i,j] = a[i,j] - a[i,k]*a[k,j]
            end
        end
        """,
        shaped={"a": dominant},
    ),
    Problem(
        "repeated-blur",
        {"steps": 5, "m": 33, "n": 5},
        "a[m,n] b[m,n] w[3,3]",
        "{[t,i,j,r,s]: 0<=t<steps and 1<=i<m-1 and 1<=j<n-1 and 0<=r,s<3}",
        """
        for t
            for i, j
                b[i,j] = sum((r,s), w[r,s]*a[i+r-1,j+s-1]) / 5  {dep=*}
            end
            for i, j
                a[i,j] = b[i,j]
            end
        end
        """,
    ),
    Problem(
        "pair-forces",
        {"n": 40},
        "x[n] f[n]",
        "{[i,j]: 0<=i<n and i<j<n}",
        """
        for i, j
            <> pull = 1 / sqrt(1 + (x[j] - x[i])**2)
            f[i] = f[i] + pull
            f[j] = f[j] - pull
        end
        """,
    ),
    Problem(
        "upwind",
        {"steps": 37, "n": 150},
        "a[n] b[n]",
        "{[t,i]: 0<=t<steps and 2<=i<n}",
        """
        for t
            for i
                b[i] = a[i] - 0.1*(3*a[i] - 4*a[i-1] + a[i-2])  {dep=*}
            end
            for i
                a[i] = b[i]
            end
        end
        """,
    ),
    # isl's scheduler finds nothing for this one.
    Problem(
        "red-black",
        {"steps": 2, "n": 11},
        "u[n,n]",
        "{[t,c,i,j]: 0<=t<steps and 0<=c<2 and 1<=i,j<n-1}",
        """
        for t, c, i, j
            if (i + j) % 2 == c
                u[i,j] = 0.25*(u[i-1,j] + u[i+1,j] + u[i,j-1] + u[i,j+1])
            end
        end
        """,
    ),
    Problem("column-scan", {"m": 5, "n": 9}, "y[m,n]", GRID, "y[i,j] = y[i-1,j] + y[i,j]"),
]
SIZES = {
    "cholesky": {"n": 27},
    "ludcmp": {"n": 21},
    "nussinov": {"n": 29},
    "gramschmidt": {"m": 21, "n": 18},
    "floyd-warshall": {"n": 9},
    "fdtd-2d": {"steps": 10, "m": 19, "n": 21},
    "heat-3d": {"steps": 3, "n": 8},
    "seidel-2d": {"steps": 3, "n": 19},
    "adi": {"steps": 2, "n": 11},
    "viterbi": {"steps": 4, "n": 9},
    "row-scan": {"m": 11, "n": 5},
}
CASES = {name: replace(PROBLEMS[name], sizes=sizes) for name, sizes in SIZES.items()}
CASES |= {problem.name: problem for problem in OTHERS}


@cache
def scheduled(name):
    with pytest.MonkeyPatch.context() as patch:
        # So that the versions for large sizes run too.
        patch.setattr(outer_loops, "_LAUNCH_WORK", 36)
        patch.setattr(outer_loops, "_FEWEST_DIAMONDS", 1)
        patch.setattr(outer_loops, "_FEWEST_WAVE_TILES", 1)
        return pf.autoschedule(CASES[name].kernel(), "cpu", [SMALL_TILES])


def paths(kernel):
    """The tags of the loops around each statement, with a dot for a sequential loop."""
    tags = kernel.nest.tags
    return {" ".join(tags[i] or "." for i in s.loops) for s in kernel.nest.statements}


def require_right(problem, run, sizes=None):
    def arguments():
        return problem.arguments(sizes or problem.sizes)

    actual = run(arguments())
    for name, expected in interpret(problem.kernel(), **arguments()).items():
        np.testing.assert_allclose(actual[name], expected, 1e-9, 1e-11, err_msg=name)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("cholesky", ". g.0 . . . vec unr unr"),
        ("ludcmp", ". g.0 . . . . unr vec"),
        ("nussinov", ". g.0 . . . . unr vec"),
        ("elimination", ". g.0 . . . . unr vec"),
        ("gramschmidt", ". g.0 . . vec"),
        ("floyd-warshall", ". g.0 vec"),
        ("fdtd-2d", ". . g.0 . . . vec"),
        ("heat-3d", ". . g.0 . . . vec"),
        ("repeated-blur", ". . g.0 . . . vec unr unr"),
        ("upwind", ". . g.0 . vec"),
        ("red-black", ". . g.0 ."),
        ("seidel-2d", ". g.0 . . vec"),
        ("subsequence", ". g.0 . . vec"),
        ("pair-forces", ". g.0 . vec"),
        ("adi", ". g.0 . vec"),
        ("viterbi", ". g.0 . vec"),
        ("row-scan", "g.0 . vec"),
        ("column-scan", "g.0 . vec"),
    ],
)
def test_the_loops_and_their_meaning(name, path):
    kernel = scheduled(name)
    assert path in paths(kernel)
    assert {step.evidence for step in kernel.steps} == {"proved"}
    require_right(CASES[name], lambda arguments: interpret(kernel, **arguments))


@pytest.mark.parametrize("name", ["fdtd-2d", "floyd-warshall", "subsequence", "elimination"])
def test_the_generated_code_over_several_tiles(name):
    function, problem = pf.compile(scheduled(name)), CASES[name]

    def run(arguments):
        function(**arguments)
        return arguments

    for sizes in (problem.sizes, dict.fromkeys(problem.sizes, 3), dict.fromkeys(problem.sizes, 1)):
        require_right(problem, run, sizes)


def test_the_steps_replay(tmp_path):
    scheduled("viterbi").steps.save(tmp_path / "steps.json")
    assert pf.replay(CASES["viterbi"].kernel(), tmp_path / "steps.json") == scheduled("viterbi")


def test_temporaries_get_no_more_axes_than_they_need():
    def ranks(name):
        return {len(t.shape) for t in scheduled(name).entry.temporary_variables.values()}

    assert (ranks("repeated-blur"), ranks("viterbi"), ranks("row-scan")) == ({0}, {1}, {1})


def test_a_strip_of_rows_prefetches_the_next():
    assert "pf_prefetch((ulong)(d + " in pf.generate_code(scheduled("subsequence"))


def test_small_sizes_take_one_launch():
    kernel = pf.autoschedule(PROBLEMS["viterbi"].kernel(), "cpu")
    loop, _ = schedule_and_generate(kernel, Signature(), pf.Target())[1].schedule
    assert isinstance(loop, HostLoop)

    def launches(n):
        first, last = (evaluate(x, {"steps": 9, "n": n}) for x in (loop.first, loop.last))
        return last - first + 1

    assert (launches(100), launches(1000)) == (0, 8)


def test_cheap_launches_share_a_small_matrix_among_the_cores():
    problem, sizes = PROBLEMS["viterbi"], {"steps": 9, "n": 203}
    kernel = pf.autoschedule(problem.kernel(), pf.Target(has_cheap_launches=True))
    loop, _ = schedule_and_generate(kernel, Signature(), pf.Target())[1].schedule
    assert [evaluate(x, sizes) for x in (loop.first, loop.last)] == [1, 8]
    arguments = problem.arguments(sizes)
    best, move, emit = (arguments[name].copy() for name in ("best", "move", "emit"))
    for t in range(1, len(best)):
        best[t] = emit[t] + (best[t - 1, :, None] + move).max(axis=0)
    pf.compile(kernel)(**arguments)
    np.testing.assert_array_equal(arguments["best"], best)


def test_a_stencil_takes_two_launches_for_a_band_of_steps_and_a_small_one_none():
    kernel = pf.autoschedule(PROBLEMS["jacobi-1d"].kernel(), "cpu")
    bands, _ = schedule_and_generate(kernel, Signature(), pf.Target())[1].schedule

    def trips(loop, n):
        sizes = {"steps": 1000, "n": n, bands.iname: 0}
        return evaluate(loop.last, sizes) - evaluate(loop.first, sizes) + 1

    assert (trips(bands, 2000), trips(bands, 10**6), trips(bands.body[0], 10**6)) == (0, 2, 2)


def test_past_its_budget_the_scheduler_gives_way_and_says_so(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SCHEDULER_OPERATIONS", 100)
    kernel = pf.autoschedule(PROBLEMS["jacobi-2d"].kernel(), "cpu")
    assert "isl's scheduler exceeded its budget of 100 isl operations" in pf.explain(kernel)
    assert paths(kernel) == {". g.0 vec", ". . vec"}


def test_two_products_get_a_nest_each():
    explanation = pf.explain(pf.autoschedule(PROBLEMS["symm"].kernel(), "cpu"))
    assert "Distribution applied" in explanation
    assert explanation.count("block_depth=None) applied") == 2


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("y[i] = sum(j, x[i,j])", "its loops carry only reductions"),
        ("for i, j \n y[0] = y[0]*y[0] + x[i,j] \n end", "no loop can run in parallel"),
    ],
)
def test_declines(text, reason):
    assert reason in Polyhedral().apply(pf.make_kernel(GRID, text), pf.Target())


def test_a_tile_size_must_be_positive():
    with pytest.raises(pf.TransformError, match="height must be a positive integer"):
        Polyhedral(height=0).apply(CASES["subsequence"].kernel(), pf.Target())


@pytest.mark.parametrize("name", ["seidel-2d", "subsequence", "elimination", "adi", "red-black"])
def test_the_untiled_schedule_has_parallel_loops_around_the_most_work(name):
    plain = CASES[name].kernel()
    kernel = with_parallel_loops(plain, LoopNest.first(plain))
    deepest = max(kernel.nest.statements, key=lambda statement: len(statement.loops))
    nest = next(nest for nest in LoopNest.all(kernel) if deepest in nest.statements)
    assert None in map(nest.carries, deepest.loops)
    require_right(CASES[name], lambda arguments: interpret(kernel, **arguments))
