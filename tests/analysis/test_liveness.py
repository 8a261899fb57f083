"""A step may change the values that no output depends on, and no others."""

import islpy as isl
import loopy as lp
import pytest

import polyfuse as pf
from benchmarks.loops.catalogue import POLYBENCH
from polyfuse.analysis.accesses import Model
from polyfuse.analysis.checker.liveness import live_instances
from tests.kernel_zoo import assert_same_results


def in_one_loop(text):
    declarations = [lp.GlobalArg("x", shape="n"), lp.TemporaryVariable("t", shape="n+1"), ...]
    return pf.make_kernel("{[i,j]: 0<=i,j<n}", text, declarations, assumptions="n >= 4")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("t[i] = x[i] {id=it} \n y[j] = x[j]", "false"),
        ("t[i] = x[i] {id=it} \n y[j] = t[j//2]", "0 <= 2i < n"),
        ("y[0] = x[i] {id=it}", "i = n - 1"),
        ("t[0] = 0 \n t[i+1] = 2*t[i] + x[i] {id=it} \n y[0] = t[n-2]", "0 <= i < n - 2"),
        ("t[j] = 0 \n t[i%2] = t[i%2] + x[i] {id=it} \n y[0] = t[1]", "0 <= i < n and i mod 2 = 1"),
        ("t[i] = x[i] {id=it} \n y[0] = t[ix[0]]", "0 <= i < n"),
        ("t[i] = x[ix[i]] {id=it} \n y[j] = x[j]", "0 <= i < n"),
    ],
)
def test_the_instances_that_matter(text, expected):
    nest = in_one_loop(text).nest
    (statement,) = (s for s in nest.statements if s.id == "it")
    wanted = isl.Set(f"[n] -> {{[i]: n >= 4 and {expected}}}")
    assert live_instances(Model.of(nest))[statement].is_equal(wanted)


def test_stencils_that_feed_each_other_are_followed():
    nest = POLYBENCH["heat-3d"].kernel().nest
    model = Model.of(nest)
    assert all(live.is_equal(model.instances(s)) for s, live in live_instances(model).items())


def reversed_scan(use):
    text = f"t[j] = x[j] \n t[n] = 0 \n t[i+1] = 2*t[i] + x[i] \n {use}"
    return in_one_loop(text), lambda k: pf.map_domain(k, "{[i] -> [r]: r = -i}")


@pytest.mark.parametrize("use", ["y[0] = x[0]", "y[0] = t[1]"])
def test_an_unused_value_may_change(use):
    kernel, step = reversed_scan(use)
    assert step(kernel).steps[-1].evidence == "proved"
    assert_same_results(kernel, step(kernel))


@pytest.mark.parametrize("use", ["y[0] = t[2]", "y[0] = t[n]", "y[0] = x[0] if t[3] > 0 else 0"])
def test_a_used_value_may_not(use):
    kernel, step = reversed_scan(use)
    with pytest.raises(pf.IllegalTransform, match="changes the result"):
        step(kernel)


@pytest.mark.parametrize(
    "text",
    [
        "t[0] = 0 \n t[i+1] = 2*t[i] + x[i] \n y[0] = t[1]",
        "y[0] = 0 \n for i \n y[i+1] = x[i] \n t[i] = 2*y[i] \n end",
        "t[j] = 0 \n for i \n t[i+1] = i \n <> u = x[t[i]] \n end \n y[0] = x[0]",
    ],
    ids=["an unset temporary", "an output that was no input", "an index"],
)
def test_even_an_unused_value_must_be_safe_to_compute(text):
    with pytest.raises(pf.IllegalTransform):
        pf.map_domain(in_one_loop(text), "{[i] -> [r]: r = -i}")
