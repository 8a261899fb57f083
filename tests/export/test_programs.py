"""Exports of programs and of jitted functions."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import polyfuse as pf
from polyfuse.cli.main import main
from tests.export.running import Export, c_compiler

RNG = np.random.default_rng(0)
every = pytest.mark.parametrize("language", ["opencl", "cuda", "gcc", "clang"])
FILE = """
import numpy as np, polyfuse as pf

@pf.jit
def centre(x, gain):
    return (x - x.mean()) * gain + np.arange(3), x.max(0)
"""
MAIN = r"""
#include <stdio.h>
#include "centre.h"

int main(void)
{
  double x[2][3] = {{1, 2, 3}, {4, 5, 9}}, y[2][3], top[3];
  int status = centre_run(*x, *y, top);
  printf("%d %g %g %g\n", status, y[0][0], y[1][2], top[1]);
  puts(centre_message(centre_run(*x, *y, y[1])));
}
"""


def integers(*shape):
    return RNG.integers(-3, 4, shape).astype("f4")


def test_a_c_program_calls_a_function_that_the_command_exported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("model.py").write_text(FILE)
    Path("main.c").write_text(MAIN)
    options = "--target c --shape x=2,3 --dtype float64 --set gain=2.0 -o ."
    assert main(["emit", "model.py", *options.split()]) == 0
    subprocess.run([*c_compiler("gcc"), "main.c", "centre.c", "-lm"], check=True)
    lines = subprocess.check_output("./a.out", text=True).splitlines()
    assert lines == ["0 -6 12 5", "'result0' and 'result1' must not share memory."]


@every
def test_a_function_with_views_constants_and_a_written_argument(language, tmp_path):
    w, offsets = pf.constant(integers(37, 40)), integers(80)[::-2]

    def function(x, state, unused, scale):
        h = np.maximum(x[:, 1:] @ w + offsets, 0)
        state[1:] += state[:-1] * scale
        return {"joined": np.concatenate([h, -h[:, ::2]], 1).T, "total": (h - h.max()).sum()}

    arguments = {"x": integers(21, 38), "state": integers(9), "unused": integers(2), "scale": -2}
    run = Export(pf.jit(function), language, tmp_path, arguments)
    for _ in range(2):
        x, state = integers(21, 38), integers(9)
        results = {"result0": np.zeros((60, 21), "f4"), "result1": np.zeros(1, "f4")}
        expected = function(x, expected_state := state.copy(), None, -2)
        assert run(x=x, state=state, unused=integers(2), **results) == "No error."
        assert_array_equal(results["result0"], expected["joined"])
        assert results["result1"] == expected["total"]
        assert_array_equal(state, expected_state)


@every
def test_a_program_with_scalars_index_checks_and_unwritten_elements(language, tmp_path):
    gather = pf.make_kernel("{[i]: 0<=i<n}", "t[i] = alpha*x[ix[i]]", name="gather")
    shift = pf.make_kernel("{[i]: 1<=i<n}", "y[i] = t[i] + t[i-1] + beta", name="shift")
    program = pf.Program([gather, pf.Call(shift, beta=0.5)])
    x, ix, y = integers(5), np.array([4, 0, 2, 2, 1], "i4"), np.full(5, np.nan, "f4")
    run = Export(program, language, tmp_path, {"x": x, "ix": ix, "alpha": 1.0})
    assert run(x=x, ix=ix, alpha=3.0, y=y) == "No error."
    assert_allclose(y, program(x=x, ix=ix, alpha=3.0))
    assert "is out of bounds for 'x'" in run(x=x, ix=ix + 1, alpha=3.0, y=y)


def test_what_needs_python_is_refused_and_nothing_is_written(tmp_path):
    log, total, x = [], np.zeros(3), np.ones(3)
    functions = [
        lambda x: log.append(-x),
        lambda x: np.add(total, x, out=total),
        lambda x: print(x),
        lambda x: x * np.random.rand(),
    ]
    for function in functions:
        with pytest.raises(pf.TraceError, match="needs Python"):
            pf.export_code(pf.jit(function), tmp_path, {"x": x})
    with pytest.raises(pf.ArgumentError, match="'x' is a list"):
        pf.export_code(pf.jit(lambda x: -x[0]), tmp_path, {"x": [x]})
    large = np.ones(3 << 20)
    with pytest.raises(pf.LimitError, match="Make it an argument"):
        pf.export_code(pf.jit(lambda x: large * x[0]), tmp_path, {"x": x})
    assert not (log or total.any() or list(tmp_path.iterdir()))
