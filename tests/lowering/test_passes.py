"""The list of passes: each keeps the result, leaves its input alone, and can be printed."""

from itertools import islice

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import Interpreter
from polyfuse.analysis.types.inference import infer_types
from polyfuse.ir.listing import format_nest
from polyfuse.ir.nest import Nest
from polyfuse.lowering.lowered import Context
from polyfuse.lowering.passes import PASSES, lower, run_passes
from polyfuse.target import Target
from tests.scheduled_kernels import CASES, ROWS

NAMES = [each.name for each in PASSES]


def results(kernel):
    return dict(run_passes(Context(kernel.nest, Target(), infer_types(kernel.nest, {}))))


def interpreted_after(name, kernel, arguments):
    def lowered(nest, types):
        values = run_passes(Context(nest, Target(), types))
        return next(islice(values, NAMES.index(name), None))[1]

    return Interpreter(kernel, arguments, lowered=lowered).run()


@pytest.mark.parametrize("name", CASES)
def test_each_nest_gives_the_result_of_the_written_loops(name):
    case = CASES[name]()
    nests = [name for name, value in results(case.scheduled).items() if isinstance(value, Nest)]
    assert nests == NAMES[: NAMES.index("split_launches")]
    for pass_name in nests:
        case.check(interpreted_after(pass_name, case.scheduled, case.inputs()))


def typed(domain, text, **tags):
    kernel = pf.add_dtypes(pf.make_kernel(domain, text), {"x": np.float64, "y": np.float64})
    return pf.tag_inames(kernel, tags) if tags else kernel


REWRITTEN = {
    "zero_fill": lambda: typed(ROWS, "if x[i,j] > 0\n <> t[i,j] = x[i,j]\nend\n y[i,j] = t[i,j]"),
    "if_conversion": lambda: typed(
        ROWS, "if x[i,j] > 0\n y[i,j] = 1.0\nelse\n y[i,j] = 2.0\nend", j="vec"
    ),
    "parallel_reductions": lambda: typed(
        "{[i,j]: 0<=i<n and 0<=j<8}", "y[i] = sum(j, x[i,j])", j="l.0"
    ),
    "register_accumulators": lambda: typed(
        "{[k,i,j]: 0<=k<n and 0<=i<2 and 0<=j<8}", "y[i,j] = y[i,j] + i*x[k,j]", i="unr", j="vec"
    ),
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_a_pass_alone_rewrites_a_nest_and_leaves_its_input(name):
    kernel = REWRITTEN[name]()
    nest, x = kernel.nest, np.random.default_rng(0).normal(size=(3, 8))
    before, run = format_nest(nest), PASSES[NAMES.index(name)].run

    def alone(nest, types):
        return run(nest, Context(nest, Target(), types))

    assert format_nest(alone(nest, None)) != before
    assert format_nest(nest) == before
    expected = Interpreter(kernel, {"x": x}).run()["y"]
    found = Interpreter(kernel, {"x": x}, lowered=alone).run()["y"]
    np.testing.assert_allclose(found, expected, rtol=1e-14)


def test_a_variable_prints_the_code_after_each_pass(monkeypatch, capsys):
    nest = CASES["time_steps_across_groups"]().scheduled.nest
    lower(nest, Target())
    assert capsys.readouterr().err == ""
    monkeypatch.setenv("POLYFUSE_PRINT_PASSES", "1")
    lower(nest, Target())
    sections = capsys.readouterr().err.split(f"# {nest.kernel.name} after ")[1:]
    assert [section.split()[0] for section in sections] == NAMES
    assert all("a[t + 1, " in section for section in sections)
    assert "on the host" in sections[-1]
