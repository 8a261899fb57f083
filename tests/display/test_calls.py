"""`explain`, `profile` and the views of jitted functions, programs and pipelines."""

import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import polyfuse as pf
from polyfuse.logits import LogitsPipe, Softmax, Temperature
from polyfuse.pipeline import FunctionOperator, Operator, Pipeline

pytestmark = pytest.mark.usefixtures("known_ceilings")
SQUARE = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i]**2", name="square")
X = np.arange(1, 601, dtype=np.float32).reshape(20, 30)


def marks(text):
    """The launch column of the listing, by each line's text."""
    header, *rows = text.split("\n\n")[1].split("\n")
    found = ((row[: len(header)], re.fullmatch(r" +\d+ +(.*)", row[len(header) :])) for row in rows)
    return {code[1]: mark.strip() for mark, code in found if code}


def scaled(x):
    return x * 2


def shares(x):
    doubled = scaled(x)  # <b>$x$</b>
    total = doubled.sum()
    return doubled / total


def relax(u, steps, log):
    for _ in range(steps):
        new = u[2:] + u[:-2]
        half = new / 2
        u[1:-1] = half
        u -= 1
    log.append(np.sort(u)[0])


def test_each_traced_line_has_its_launch_and_a_stored_value_its_reason(page):
    found = pf.explain(pf.jit(shares), {"x": X})
    assert found.startswith("The latest call ran 2 kernels.\n  Launch 1, lines ")
    assert "`doubled.sum()` is stored, because the reduction must be complete before" in found
    assert marks(found) == {
        "def shares(x):": "",
        "doubled = scaled(x)  # <b>$x$</b>": "1 2",
        "total = doubled.sum()": "1",
        "return doubled / total": "2",
        "def scaled(x):": "",
        "return x * 2": "1 2",
    }
    last = found.launches[2]
    assert (last.sizes, last.kernel.steps, "__kernel" in last.source) == ({"ni": 600}, (), True)
    for shown in (page(found), page(found, trusted=False)):
        assert "# <b>$x$</b>" in shown.text and shown.tags.count("b") == 1
        assert last.loop_nest.splitlines()[0] in shown.text and "__kernel" in shown.text
    assert pickle.loads(pickle.dumps(found)) == found


def test_an_update_in_place_says_why_it_copies():
    def shift(u):
        u[1:] = u[:-1]

    found = pf.explain(pf.jit(shift), (X[0],))
    assert "saves old values" in found and marks(found)["u[1:] = u[:-1]"] == "1 2"
    assert X[0, 1] == 2


def test_a_segment_has_its_nests_and_python_its_lines(page):
    jitted, log = pf.jit(relax), []
    found = pf.explain(jitted, {"u": np.ones(100), "steps": 30, "log": log})
    assert found.startswith("The latest call ran 1 compiled segment, with 2 loop nests. Python ran")
    assert list(marks(found).values()) == ["", "native", "1", "1", "1", "2", "Python"]
    assert "is stored, because its operands may be overwritten before it is read" in found
    assert "[i] = (u[i + 2] + u[i]) / 2.0" in found.launches[1].loop_nest
    assert "left to Python, because it sorts" in page(jitted).text and log == []
    jitted(np.ones(100, np.float32), 30, [])
    assert "because the dtype of u went from float64 to float32." in pf.explain(jitted)


def test_a_line_that_calls_a_helper_in_a_segment_has_the_helpers_nests():
    def clear(u):
        u[0] = 0

    def repeat(u, steps):
        for _ in range(steps):
            clear(u)
            u[1] = u[2, ::-1]

    found = marks(pf.explain(pf.jit(repeat), (np.ones((3, 100)), 30)))
    assert (found["clear(u)"], found["u[0] = 0"], found["u[1] = u[2, ::-1]"]) == ("1", "1", "2")


def test_it_says_why_a_function_was_traced_again():
    factor = 2.0

    @pf.jit
    def scale(x, twice):
        return x * (factor if twice > 0 else 3.0)

    scale(X, 1)
    assert "again" not in pf.explain(scale)
    for arguments, reason in [
        ((X[:5], 1), "Traced again, for the same kernels, because the shape of x went from (20,"),
        ((X[:5], 0), "because twice went from 1 to 0."),
        ((X.astype(float), 0), "Compiled again, because the dtype of x went from float32 to"),
    ]:
        scale(*arguments)
        assert reason in pf.explain(scale).splitlines()[2]


def test_a_jitted_kernel_is_explained_by_its_latest_call():
    jitted = pf.jit(SQUARE)
    assert "Elementwise(" in pf.explain(jitted) and "has not run yet" in pf.explain(jitted)
    for x in (X[0], X[0], X[0], X[1, :7], X[0]):
        jitted(x=x)
        assert pf.explain(jitted).launches[1].sizes == {"n": len(x)}
    assert pf.explain(jitted) == pf.explain(jitted.variant(x=X[0]))
    with pytest.raises(pf.ArgumentError, match="Leave parameters out"):
        pf.explain(SQUARE, {"x": X})


def test_a_profile_has_each_launch_beside_its_line(launcher, page):
    jitted = pf.jit(shares)
    for _ in range(3):
        jitted(X)  # By now it has a shortcut, which has no Python between its launches.
    found = pf.profile(jitted, {"x": X})
    counts = {n: (each.runs, each.flops, each.bytes) for n, each in found.launches.items()}
    assert counts[1][::2] == (1, 2404) and counts[2] == (1, 1200, 4804)
    assert found.bytes == 7208 and all(each.seconds > 0 for each in found.launches.values())
    assert re.search(r" 2 +[\d.]+ .s +[\d.]+% +4.8 kB +[\d.]+% +\d+ +return doubled /", str(found))
    assert "svg" in page(found).tags and "img" in page(found, trusted=False).tags
    assert found.figure().axes[0].patches[1].get_width() == found.launches[2].seconds


def test_native_loops_are_counted_as_they_run():
    def halve(u, limit):
        for i in range(len(u)):
            while u[i] > limit:
                u[i] = u[i] / 2

    u = np.full(1000, 8.0)
    (launch,) = pf.profile(pf.jit(halve), (u[::2], 1.0)).launches.values()
    assert launch.flops == 3 * 500 and (u == 8).all()
    found = pf.profile(pf.jit(relax), {"u": np.ones(102), "steps": 30, "log": []})
    counts = [(each.runs, each.flops, each.bytes) for each in found.launches.values()]
    assert counts == [(30, 30 * 200, 30 * 8 * 402), (30, 30 * 102, 30 * 8 * 204)]
    assert found.python_seconds > 0 and found.flops is None


def test_a_profile_leaves_an_object_alone_and_finds_the_kernels_that_python_calls(capsys):
    square = pf.jit(SQUARE)

    class Solver:
        u, steps = None, 0

        @pf.jit
        def step(self):
            self.steps += 1
            self.u = self.u[self.steps :]
            self.u[...] = np.partition(square(x=np.partition(self.u, 0)), 0)

    solver = Solver()
    solver.u = X[0].copy()
    with pytest.warns(pf.PolyfuseWarning, match="Nothing of"):
        (launch,) = pf.profile(solver.step, {}).launches.values()
    assert (launch.flops, solver.steps) == (29, 0)
    assert launch.launch.lines[0].number == Solver.step.__wrapped__.__code__.co_firstlineno + 4
    assert_array_equal(solver.u, X[0])


def test_a_program_before_and_after_its_first_call(page):
    program = pf.Program([pf.Call(SQUARE, y="t"), pf.Call(SQUARE, x="t")])
    assert "not scheduled yet" in page(program).text and "square(y=t)" in page(program).text
    assert [each.bytes for each in pf.profile(program, {"x": X[0]}).launches.values()] == [240, 240]
    assert "Launch 2: a kernel, scheduled by Elementwise(" in pf.explain(program)


class RowSums(Operator):
    input_type = "rows"

    def lower(self):
        return pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i] = sum(j, x[i,j])")


def test_a_pipeline_has_each_operator_with_its_launch(page):
    fused = pf.explain(LogitsPipe([Temperature(), Softmax()]))
    assert re.findall(r"(\d) +\d\. (\w+)", fused) == [("1", "Temperature"), ("1", "Softmax")]
    pipeline = Pipeline([RowSums(), FunctionOperator(scaled, "rows")])
    found = pf.profile(pipeline, {"array": X})
    assert [each.flops for each in found.launches.values()] == [600, 20]
    assert "scaled is a function, which is compiled by itself" in page(pipeline).text
    assert marks(pf.explain(pipeline))["return x * 2"] == "2"
