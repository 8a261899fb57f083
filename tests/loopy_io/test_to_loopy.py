import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from polyfuse.ir.tags import tag_name
from polyfuse.runtime.devices import get_device
from tests.scheduled_kernels import CASES, ROWS, SOFTMAX, spread

pytestmark = pytest.mark.filterwarnings("ignore::loopy.diagnostic.LoopyWarningBase")


def run_in_loopy(kernel, **arguments):
    unit, queue = lp.set_options(kernel.to_loopy(), return_dict=True), get_device("cpu").queue
    return unit.executor(queue.context)(queue, out_host=True, **arguments)[1]


# Loopy passes no buffer for an empty array.
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("empty")])
def test_loopy_runs_the_schedule(name):
    case = CASES[name]()
    case.check(run_in_loopy(case.scheduled, **case.inputs()))


@pytest.mark.parametrize(
    ("domain", "text", "shapes"),
    [
        (ROWS, SOFTMAX, {"x": (3, 5)}),
        ("{[i]: 0<=i<n}", "y[i] = max(x[i], 0.1)*sqrt(2.0) + M_PI", {"x": (4,)}),
        ("{[i]: 0<=i<n}", "y[i] = a[i] {id=old}\na[i] = 7 {dep=old}", {"a": (4,)}),
        ("{[i,j]: 0<=i<n and 0<=j<i}", "y[i] = 5 + sum(j, x[j])", {"x": (4,)}),
        ("{[t,i]: 1<=t<n and 0<=i<m}", "a[t,i] = a[t-1,i+1] + 1", {"a": (4, 5)}),
    ],
)
def test_loopy_runs_the_written_order(domain, text, shapes):
    arguments = {name: np.random.default_rng(1).normal(size=s) for name, s in shapes.items()}
    kernel = pf.add_dtypes(pf.make_kernel(domain, text), dict.fromkeys(shapes, np.float64))
    expected = interpret(kernel, **arguments)
    outputs = run_in_loopy(kernel, **arguments)
    for name, wanted in expected.items():
        np.testing.assert_allclose(outputs[name], wanted, rtol=1e-14)


def test_an_ordinary_schedule_keeps_its_names_rules_reductions_and_tags():
    kernel = pf.make_kernel(ROWS, "twice(v) := 2*v\ny[i] = sum(j, twice(x[i,j])) {id=rows}")
    entry = spread(kernel, "i", 4).to_loopy().default_entrypoint
    assert [insn.id for insn in entry.instructions] == ["rows"]
    assert entry.instructions[0].reduction_inames() == {"j"}
    assert set(entry.substitutions) == {"twice"}
    assert [tag_name(entry, iname) for iname in ("i_outer", "i_inner")] == ["g.0", "l.0"]


def test_exports_have_no_races_on_oclgrind(run_python, oclgrind):
    script = """
        from tests.loopy_io.test_to_loopy import CASES, run_in_loopy
        for name in ["time_steps_in_a_group", "softmax_in_a_group", "tiled_product"]:
            case = CASES[name]()
            case.check(run_in_loopy(case.scheduled, **case.inputs()))
    """
    assert "data race" not in run_python(script, **oclgrind).stderr


def test_vec_becomes_a_plain_or_an_unrolled_loop():
    kernel = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<4}", "y[i] = x[i]\nz[j] = 2")
    entry = pf.tag_inames(kernel, {"i": "vec", "j": "vec"}).to_loopy().default_entrypoint
    assert [tag_name(entry, iname) for iname in "ij"] == [None, "unr"]
