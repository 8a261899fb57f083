"""The choice among rules by their estimated cycles."""

import re

import numpy as np

import polyfuse as pf

CORES = pf.Target(cores=4)
ROWS = "{[i,j,k]: 0<=i<n and 0<=j,k<m}"


def chosen(kernel):
    return re.findall(r"(\w+)(?:\(.*\))? applied|left as written", "\n".join(kernel.notes))


def points(value):
    text = f"for i\n <> r = sum(j, x[i,j]**2)\n y[i,k] = {value}\n end"
    return pf.add_dtypes(pf.fix_parameters(pf.make_kernel(ROWS, text), m=3), {"x": "f4"})


def test_lanes_go_across_elements_only_where_the_work_repays_their_loads():
    costly = pf.autoschedule(points("x[i,k] * sin(r) * exp(-r) / r"), CORES)
    assert chosen(costly) == ["AcrossElements"]
    assert chosen(pf.autoschedule(points("x[i,k] + r"), CORES)) != ["AcrossElements"]
    text = pf.explain(costly)
    assert re.search(r"estimated cycles at n=\d+: .*AcrossElements \d.*the written loops \d", text)
    pf.auto_test_vs_ref(points("x[i,k] * sin(r) * exp(-r) / r"), costly, parameters={"n": 300})


def test_few_rows_are_shared_by_blocks():
    text = "for i\n <> top = max(j, x[i,j])\n y[i] = sum(k, x[i,k] - top)\n end"
    kernel = pf.make_kernel(ROWS, text)
    assert chosen(pf.autoschedule(kernel, CORES)) == ["RowReduction"]
    few = pf.autoschedule(pf.fix_parameters(kernel, n=2), CORES)
    assert chosen(few) == ["LongRows"]
    x = np.arange(80_002.0).reshape(2, -1) % 77
    assert (pf.compile(few)(x=x) == (x - x.max(1, keepdims=True)).sum(1)).all()


def test_passes_down_few_columns_share_the_rows():
    text = "for j\n <> top = max(i, x[i,j])\n y[j] = sum(k, x[k,j] - top)\n end"
    kernel = pf.make_kernel("{[j,i,k]: 0<=j<20 and 0<=i,k<n}", text)
    scheduled = pf.autoschedule(kernel, CORES)
    assert chosen(scheduled) == ["ColumnPasses", "ColumnTotals", "ColumnTotals"]
    x = np.arange(100_020.0).reshape(-1, 20) % 77
    assert (pf.compile(scheduled)(x=x) == (x - x.max(0)).sum(0)).all()


def test_the_written_loops_stay_where_a_schedule_would_cost_more():
    text = "for t\n for i\n y[i] = y[i] * x[i] + sum(j, y[j])\n end\n end"
    kernel = pf.make_kernel("{[t,i,j]: 0<=t<steps and 0<=i,j<5}", text)
    assert "# g." not in str(pf.autoschedule(kernel, CORES))


def test_given_rules_are_not_second_guessed():
    rule = pf.schedule.cpu.rules.ColumnReduction
    assert chosen(pf.autoschedule(points("sin(r) * exp(r)"), CORES, [rule])) == ["ColumnReduction"]
