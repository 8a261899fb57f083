"""The built-in rules: which one fires, what it tags, and that the results stay right."""

import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from polyfuse.schedule.cpu import rules as cpu
from polyfuse.target import Strided
from tests.scheduled_kernels import ROWS, SOFTMAX

LINE = "{[i]: 0<=i<n}"
CUBE = "{[i,j,k]: 0<=i<n and 0<=j<m and 0<=k<p}"
BLOCKS = "j_outer:g.0 j_inner:vec"
TIME_STEPS = """
for t
    for i
        b[i,j] = a[i-1,j] + a[i+1,j] - a[i,j]  {dep=*}
    end
    for i
        a[i,j] = b[i,j]
    end
end
"""
COLUMN_SOFTMAX = SOFTMAX.replace("[i,j]", "[j,i]")

# Domain, text, input shapes, the rule, and the loops in order.
KERNELS = {
    "line": (LINE, "y[i] = 2*x[i]", {"x": (37,)}, "Elementwise", "i_outer:g.0 i_inner:vec"),
    "rows": (
        ROWS,
        "<> t = x[i,j] + b[j]\ny[i,j] = t*t",
        {"x": (3, 37), "b": (37,)},
        "Elementwise",
        f"i:g.1 {BLOCKS}",
    ),
    "short_rows": (
        "{[i,j]: 0<=i<n and 0<=j<8}",
        "y[i,j] = -x[i,j]",
        {"x": (3, 8)},
        "Elementwise",
        "i:g.0 j:vec",
    ),
    "triples": (
        "{[i,j]: 0<=i<n and 0<=j<3}",
        "y[i,j] = -x[i,j]",
        {"x": (37, 3)},
        "Elementwise",
        "i_outer:g.0 i_inner j:unr",
    ),
    "written_backwards": (
        ROWS,
        "y[j,i] = -x[j,i]",
        {"x": (3, 37)},
        "Elementwise",
        "j:g.1 i_outer:g.0 i_inner:vec",
    ),
    "transpose": (
        ROWS,
        "y[i,j] = x[j,i]",
        {"x": (37, 261)},
        "Transpose",
        "i_outer:g.1 j_outer:g.0 i_inner j_inner:vec",
    ),
    "triangle": (
        "{[i,j]: 0<=j<=i<n}",
        "y[i,j] = y[i,j]*x[j]",
        {"x": (19,), "y": (19, 19)},
        "Elementwise",
        f"i:g.1 {BLOCKS}",
    ),
    "softmax": (
        ROWS,
        SOFTMAX,
        {"x": (3, 37)},
        "RowReduction",
        "i:g.0 j:vec j_1:vec j_2:vec j_3:vec",
    ),
    "batched_dot": (
        CUBE,
        "c[i,j] = sum(k, a[i,j,k]*b[i,j,k])",
        {"a": (3, 2, 19), "b": (3, 2, 19)},
        "RowReduction",
        "i:g.1 j:g.0 k:vec",
    ),
    "row_update": (
        ROWS,
        "y[j] = y[j] + x[j,i]",
        {"x": (3, 37), "y": (3,)},
        "RowReduction",
        "j:g.0 i:vec",
    ),
    "column_sums": (
        ROWS,
        "y[j] = sum(i, x[i,j])",
        {"x": (3, 37)},
        "ColumnTotals",
        "i_outer:g.1 j_outer:g.0 i_inner_outer j_inner:vec i_inner_inner:unr i_inner_inner_rest "
        "j_inner_rest:vec j_0_outer:g.0 i_outer_0 j_0_inner:vec",
    ),
    "short_column_sums": (
        "{[i,j]: 0<=i<20 and 0<=j<m}",
        "y[j] = sum(i, x[i,j])",
        {"x": (20, 37)},
        "ColumnReduction",
        "j_outer:g.0 i j_inner:vec",
    ),
    "column_softmax": (
        ROWS,
        COLUMN_SOFTMAX,
        {"x": (3, 37)},
        "ColumnReduction",
        "i_outer:g.0 j j_1 j_2 j_3 i_inner:vec",
    ),
    "batched_columns": (
        CUBE,
        "c[i,j] = sum(k, a[i,k,j])",
        {"a": (3, 5, 19)},
        "ColumnReduction",
        "i:g.1 j_outer:g.0 k j_inner:vec",
    ),
    "filter": (
        "{[j,k]: 0<=j<n and 0<=k<5}",
        "y[j] = sum(k, w[k]*x[j+k])",
        {"x": (41,), "w": (5,)},
        "Convolution",
        "j_outer:g.0 k:unr j_inner:vec",
    ),
    "total": (LINE, "s = sum(i, x[i])", {"x": (37,)}, "FullReduction", "i_outer:g.0 i_inner:vec"),
    "matrix_maximum": (
        ROWS,
        "s = reduce(max, (i,j), x[i,j])",
        {"x": (3, 37)},
        "FullReduction",
        "i:g.0 j:vec",
    ),
    "time_steps": (
        "{[t,i,j]: 0<=t<3 and 1<=i<n-1 and 0<=j<m}",
        TIME_STEPS,
        {"a": (6, 19), "b": (5, 19)},
        "Polyhedral",
        "t i:g.0 j:vec i_1:g.0 j_1:vec t_0 i_2 j_2:vec i_3 j_3:vec",
    ),
    "substitution": (
        "{[i,j]: 0<=j<i<n}",
        "x[i] = x[i] - a[i,j]*x[j]",
        {"a": (12, 11), "x": (12,)},
        "Polyhedral",
        "i j:vec",
    ),
    "row_scans": (
        "{[i,j]: 0<=i<n and 1<=j<m}",
        "a[i,j] = a[i,j-1] + a[i,j]",
        {"a": (3, 9)},
        "Polyhedral",
        "i:g.0 j",
    ),
}


def loops(kernel):
    tags = kernel.nest.tags
    return " ".join(f"{iname}:{tags[iname]}" if tags[iname] else iname for iname in kernel.inames)


def check(plain, scheduled, shapes):
    arguments = {name: np.random.default_rng(0).normal(size=s) for name, s in shapes.items()}
    expected = interpret(plain, **arguments)
    outputs = pf.compile(scheduled)(**arguments)
    outputs = outputs._asdict() if len(expected) > 1 else dict.fromkeys(expected, outputs)
    for name, wanted in expected.items():
        np.testing.assert_allclose(outputs[name], wanted, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", KERNELS)
def test_the_rule_and_its_loops(name):
    domain, text, _, rule, expected = KERNELS[name]
    scheduled = pf.autoschedule(pf.make_kernel(domain, text), "cpu")
    assert loops(scheduled) == expected
    assert scheduled.notes[-2].splitlines()[1].strip().startswith(rule)


@pytest.mark.parametrize("name", KERNELS)
def test_results_with_several_ragged_blocks(name):
    domain, text, shapes, _, _ = KERNELS[name]
    blocked = [rule(block=16) for rule in (cpu.Elementwise, cpu.ColumnReduction, cpu.FullReduction)]
    plain = pf.make_kernel(domain, text)
    check(
        plain,
        pf.autoschedule(plain, "cpu", [cpu.Transpose, *blocked, cpu.RowReduction, cpu.CPUFallback]),
        shapes,
    )


def test_layouts_choose_the_vector_loop():
    fortran = {"x": Strided(unit_axis=0), "y": Strided(unit_axis=0)}
    copy = pf.autoschedule(pf.make_kernel(ROWS, "y[i,j] = x[i,j]"), "cpu", layouts=fortran)
    sums = pf.autoschedule(pf.make_kernel(ROWS, "y[i] = sum(j, x[i,j])"), "cpu", layouts=fortran)
    assert loops(copy) == "j:g.1 i_outer:g.0 i_inner:vec"
    assert loops(sums) == (
        "j_outer:g.1 i_outer:g.0 j_inner_outer i_inner:vec j_inner_inner:unr j_inner_inner_rest "
        "i_inner_rest:vec i_0_outer:g.0 j_outer_0 i_0_inner:vec"
    )


def test_a_declared_order_counts_as_a_layout():
    kernel = pf.make_kernel(
        ROWS, "x[i,j] = 2*x[i,j]", [lp.GlobalArg("x", shape="n,m", order="F"), ...]
    )
    assert loops(pf.autoschedule(kernel, "cpu")) == "j:g.1 i_outer:g.0 i_inner:vec"


def test_complex_loops_get_no_vectors():
    kernel = pf.add_dtypes(pf.make_kernel(ROWS, "y[i] = sum(j, x[i,j])"), {"x": np.complex64})
    assert loops(pf.autoschedule(kernel, "cpu")) == "i:g.0 j"


@pytest.mark.parametrize(
    "text",
    [
        "a[i+1] = a[i] + 1",
        "h[bins[i]] = h[bins[i]] + 1",
        "for i\nif i == 0\n<> s = 0\nend\ns = 2*s + x[i]\ny[i] = s\nend",
    ],
)
@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_sequential_loop_stays_as_written(text, target):
    kernel = pf.make_kernel(LINE, text)
    scheduled = pf.autoschedule(kernel, target)
    assert scheduled == kernel
    assert "left as written" in pf.explain(scheduled)
