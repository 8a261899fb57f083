"""Each stage of a chain of stencils is computed once, and only where it was before."""

import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from tests.kernel_zoo import assert_same_results

PLANE = "{[i,j]: 0<=i<n and 0<=j<6}"
CHAINS = {
    "rows first": ("f(a,b) := exp(x[a,b] + x[a,b+1]) \n y[i,j] = f(i,j) - 2*f(i+2,j)", [(3, 16)]),
    "columns first": ("f(a,b) := exp(x[a,b] + x[a+1,b]) \n y[i,j] = f(i,j) - f(i,j+3)", [(16,)]),
    "a cross": (
        "f(a,b) := sin(x[a,b]) \n y[i,j] = f(i,j+1) + f(i+1,j) - f(i+1,j+2)*f(i+2,j+1)",
        [(3, 16)],
    ),
    "three stages": (
        """
        f(a,b) := sin(x[a,b])
        g(a,b) := cos(f(a,b) - f(a+1,b+1))
        y[i,j] = g(i,j+1) - g(i+2,j) + f(i,j)
        """,
        [(3, 16), (4, 16)],
    ),
    "temporaries": (
        """
        for i, j
            <> u = x[i,j]*w[j] + v[i]
            <> d = x[i+1,j]*w[j] + v[i+1]
            y[i,j] = tanh(u) - tanh(d)
            z[i,j] = d
        end
        """,
        [(2, 16)],
    ),
    "transposed": ("y[i,j] = exp(x[j,i]) - exp(x[j+1,i+1])", [(2, 16)]),
    "in both branches": (
        "y[i,j] = exp(x[i,j]) if x[i,j] < x[i+1,j] else exp(x[i+1,j])",
        [(2, 16)],
    ),
}


def rings(kernel):
    return sorted(t.shape for t in kernel.entry.temporary_variables.values() if t.shape)


@pytest.mark.parametrize(("text", "shapes"), CHAINS.values(), ids=CHAINS)
def test_each_stage_gets_a_ring(text, shapes):
    kernel = pf.make_kernel(PLANE, text)
    result = pf.buffer_rows(kernel, "i", "j")
    assert (rings(result), result.steps[-1].evidence) == (shapes, "proved")
    assert_same_results(kernel, result)


@pytest.mark.parametrize("tag", ["vec", "unr", "l.0"])
def test_tiles_with_tags_and_loops_that_start_anywhere(tag):
    text = "f(a,b) := exp(x[a,b]) \n y[i,j] = f(i-2,j) + f(i,j-3) - f(i+1,j+1)"
    kernel = pf.make_kernel("{[i,j]: 2<=i<n and 3<=j<m}", text)
    tiled = pf.split_iname(kernel, "i", 4, outer_tag="g.1")
    tiled = pf.split_iname(tiled, "j", 8, outer_tag="g.0", inner_tag=tag)
    tiled = pf.prioritize_loops(tiled, "i_outer,j_outer,i_inner,j_inner")
    function = pf.compile(pf.buffer_rows(tiled, "i_inner", "j_inner"))
    for shape in (4, 5), (6, 10), (15, 30):
        x = np.random.default_rng(0).random(shape)
        e = np.exp(x)
        expected = e[:-3, 3:-1] + e[2:-1, :-4] - e[3:, 4:]
        np.testing.assert_allclose(function(x=x)[2:, 3:], expected, rtol=1e-12)


def test_the_step_replays():
    kernel = pf.make_kernel(PLANE, CHAINS["three stages"][0])
    result = pf.buffer_rows(kernel, "i", "j")
    assert str(pf.replay(kernel, result.steps)) == str(result)


@pytest.mark.parametrize(
    "text",
    [
        "y[i,j] = x[i,j] + x[i+1,j]",
        "y[i,j] = exp(x[i,j]) + exp(w[i+1,j])",
        "y[i,j] = exp(x[i,j]*2) + exp(x[i+1,j]*2.0)",
        "y[i,j] = exp(x[i,j] + i) + exp(x[i+1,j] + i)",
        "y[i,j] = exp(x[i,j]*v[i]) + exp(x[i+1,j]*v[i])",
        "y[i,j] = exp(x[2*i,j]) + exp(x[2*i+1,j])",
        "y[i,j] = exp(x[i+j]) + exp(x[i+j+1])",
        "y[i,j] = exp(x[ix[i,j]]) + exp(x[ix[i+1,j]])",
        "y[i,j] = exp(x[i,j]) + (exp(x[i-1,j]) if i > 0 else 0)",
        "x[i,j] = exp(x[i,j]) + exp(x[i+1,j])",
    ],
)
def test_values_that_only_look_alike_or_that_may_not_move(text):
    with pytest.raises(pf.TransformError, match="share no value"):
        pf.buffer_rows(pf.make_kernel(PLANE, text), "i", "j")


def test_a_temporary_that_the_next_iteration_reads_stays():
    text = """
    for i, j
        y[i,j] = exp(x[i,j]) - exp(x[i+1,j]) + (t if j > 0 else 0) {dep=*}
        <> t = x[i,j]
    end
    """
    kernel = pf.make_kernel(PLANE, text)
    assert_same_results(kernel, pf.buffer_rows(kernel, "i", "j"))


def test_a_temporary_that_rounds_stays():
    text = """
    for i, j
        u = exp(x[i,j])
        d = exp(x[i+1,j])
        y[i,j] = u/3 - d/3
    end
    """
    narrow = [lp.TemporaryVariable(name, np.int32, shape=()) for name in "ud"]
    kernel = pf.add_dtypes(pf.make_kernel(PLANE, text, [*narrow, ...]), {"x": np.float64})
    result = pf.buffer_rows(kernel, "i", "j")
    assert str(result).count("exp(") == 1
    assert_same_results(kernel, result)


@pytest.mark.parametrize(
    ("domain", "loops", "problem"),
    [
        ("{[i,j]: 0<=i<n and 0<=j<m}", "ij", "no constant bound"),
        ("{[i,j]: 0<=i<6 and 0<=j<=i}", "ij", "one rectangle"),
        (PLANE, "ji", "must hold only"),
        (PLANE, "ii", "must hold only"),
        (PLANE, "ik", "iname"),
    ],
)
def test_loops_that_do_not_fit(domain, loops, problem):
    with pytest.raises(pf.TransformError, match=problem):
        pf.buffer_rows(pf.make_kernel(domain, "y[i,j] = exp(x[i,j]) - exp(x[i+1,j])"), *loops)


def test_parallel_rows_can_not_hand_values_on():
    kernel = pf.make_kernel(PLANE, "y[i,j] = exp(x[i,j]) - exp(x[i+1,j])")
    with pytest.raises(pf.IllegalTransform):
        pf.buffer_rows(pf.tag_inames(kernel, "i:g.0"), "i", "j")
